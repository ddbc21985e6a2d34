"""Which of the backend's own ways suit a convolution."""

import functools
import math
from typing import Final, NamedTuple

from xnpy.backends.conv_axes import FEW_OUTPUTS
from xnpy.backends.cuda import gathered
from xnpy.backends.cuda.device import Device
from xnpy.core.dtypes import DType, float16
from xnpy.core.layout import CACHE_SIZE, Layout
from xnpy.core.plans import Conv, ConvTranspose, Gemm

# The GPU's time for the other ways, in microseconds on an H100, to compare with the estimate in gathered.py. The host's
# time is left out: a capture has none, and must make the same choice so that it gives the same bits.
_CUDNN_POINTWISE, _CUDNN = 8, 20
_CUDNN_POINTWISE_WITHOUT_TENSOR_CORES, _CUDNN_WITHOUT_TENSOR_CORES = 20, 60
_UNFOLDING, _UNFOLDING_WITHOUT_TENSOR_CORES = 38, 60
_BIAS_LAUNCH, _FURTHER_PRODUCT = 5, 10
_WEIGHTS_TURNED: Final = 300_000
"""The weights that cuDNN transposes in a microsecond. Its tensor cores want the channels innermost, and in packs."""
_COST_OF_SPREAD_PIXELS, _COST_OF_SPREAD_HALVES = 6, 2
"""Factors on the gathering kernel's estimate, where the pixels that a warp loads are not adjacent."""
_FEW_TERMS: Final = 1 << 23
"""Up to this many terms, a transposed convolution writes and folds them in less time than a call of cuDNN takes."""
_LONGEST_ROW: Final = 1 << 30
"""The depthwise kernel counts columns in 32 bits."""
_SMALL_GROUP: Final = 48
"""Up to this many filters in a group, gathering the input is faster than unfolding it, at any size."""
_BFLOAT16_AND_TF32_FROM: Final = 8, 0
"""The tensor cores of earlier cards take neither, but do take float16."""


class Ways(NamedTuple):
    """The ways that suit a convolution. If none does, im2col.py unfolds the input or folds the result in pieces."""

    beat_cudnn: bool
    direct: bool
    in_one_launch: gathered.Gathered | None = None
    as_product: Gemm | None = None
    """The weight times each image. For a transposed one, that gives the terms to fold."""
    in_rows: bool = False
    """Whether the depthwise kernel takes it, given adjacent columns."""


def _as_product(plan: Conv) -> Gemm | None:
    """For a pointwise convolution of a dense input whose planes are whole packs."""
    (images, channels, *sides), (filters, _, *taps) = plan.src.shape, plan.weight.shape
    is_pointwise = (*taps, *plan.stride, plan.groups) == (1,) * 5 and not any(plan.padding)
    if not (is_pointwise and plan.src.is_contiguous) or math.prod(sides) % 8:
        return None
    weights = Layout((images, filters, channels), (0, channels, 1), plan.weight.offset)
    return Gemm(weights, Layout((images, channels, math.prod(sides)), None, plan.src.offset))


def _as_terms(plan: ConvTranspose) -> Gemm | None:
    (images, channels, *sides), rows = plan.src.shape, math.prod(plan.weight.shape[1:])
    pixels = math.prod(sides)
    if plan.groups > 1 or not plan.src.is_contiguous:
        return None
    terms = Layout((images, rows, pixels + -pixels % 8))
    weights = Layout((images, rows, channels), (0, 1, rows), plan.weight.offset)
    image = Layout((images, channels, pixels), None, plan.src.offset)
    return Gemm(weights, image, terms.narrow(2, 0, pixels)) if terms.size <= _FEW_TERMS else None


def _cudnn_microseconds(plan: Conv, has_tensor_cores: bool) -> float:
    is_pointwise = plan.weight.shape[2:] == (1, 1)
    if not has_tensor_cores:
        return _CUDNN_POINTWISE_WITHOUT_TENSOR_CORES if is_pointwise else _CUDNN_WITHOUT_TENSOR_CORES
    time = (_CUDNN_POINTWISE if is_pointwise else _CUDNN) + plan.weight.size / _WEIGHTS_TURNED
    return 2 * time if plan.src.shape[1] < 8 else time


def _unfolding_microseconds(plan: Conv, has_tensor_cores: bool) -> float:
    # cuBLAS has one batch axis, so it takes a call for each of the other.
    further = _FURTHER_PRODUCT * (min(plan.src.shape[0], plan.groups) - 1)
    return further + (_UNFOLDING if has_tensor_cores else _UNFOLDING_WITHOUT_TENSOR_CORES)


@functools.lru_cache(maxsize=CACHE_SIZE)
def ways_of(
    device: Device, plan: Conv | ConvTranspose, dtype: DType, allows_reduced_precision: bool, has_bias: bool
) -> Ways:
    """The plan's weight must be dense."""
    inputs, outputs = plan.src.shape[1] // plan.groups, plan.dst.shape[1] // plan.groups
    # With many inputs for each output, even one output channel is better served by a product.
    direct = outputs <= FEW_OUTPUTS and inputs <= 32
    is_offered = dtype is float16 or device.capability >= _BFLOAT16_AND_TF32_FROM
    has_tensor_cores = is_offered and (dtype.is_half or allows_reduced_precision)
    if isinstance(plan, ConvTranspose):
        terms = None if direct else _as_terms(plan)
        # Off the tensor cores, cuDNN's repeatable transposed engines are up to 60 times slower than a product.
        return Ways(direct or terms is not None or not has_tensor_cores, direct, as_product=terms)
    if inputs == outputs == plan.stride[1] == 1 and plan.src.shape[3] + 2 * plan.padding[1] <= _LONGEST_ROW:
        return Ways(True, True, in_rows=True)

    def gathered_within(microseconds: float) -> gathered.Gathered | None:
        return gathered.best_for(device, plan, dtype, most_microseconds=microseconds)

    if direct or (plan.groups > 1 and outputs <= _SMALL_GROUP):
        return Ways(True, direct, gathered_within(math.inf))
    if dtype.is_half and (product := _as_product(plan)):
        return Ways(True, False, gathered_within(_BIAS_LAUNCH * has_bias), product)
    is_spread = plan.src.shape[3] > 1 and abs(plan.src.strides[3]) > 1
    cost = 1 if not is_spread else _COST_OF_SPREAD_HALVES if dtype.is_half else _COST_OF_SPREAD_PIXELS
    # cuDNN's engines for groups do not keep the contract.
    cudnn = _cudnn_microseconds(plan, has_tensor_cores) + _BIAS_LAUNCH * has_bias if plan.groups == 1 else 0
    if in_one_launch := gathered_within(cudnn / cost):
        return Ways(True, False, in_one_launch)
    return Ways(plan.groups > 1, False, gathered_within(_unfolding_microseconds(plan, has_tensor_cores) / cost))
