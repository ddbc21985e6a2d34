"""`fused_product`: which library or kernel takes a product together with its programs."""

import functools
from collections.abc import Callable
from typing import Final, TypeAlias

from typing_extensions import override

from xnpy.backends.cuda import addend, channels_last, fused_matvec
from xnpy.backends.cuda.convolution import ConvolutionOps, uses_cudnn
from xnpy.backends.cuda.cudnn import ConvAlgorithm
from xnpy.backends.cuda.device import Device
from xnpy.backends.cuda.generated import has_room_for_scalars
from xnpy.backends.cuda.memory import CudaStorage
from xnpy.core.accepting import accepts
from xnpy.core.defaults import programs as by_parts
from xnpy.core.defaults.view import View
from xnpy.core.dtypes import DType
from xnpy.core.layout import CACHE_SIZE, FAR, Layout
from xnpy.core.plans import Conv, ConvTranspose, Gemm
from xnpy.core.programs.plans import FusedProduct, ProgramPlan

_FEW_TERMS, _MANY_TERMS = 640, 2048
"""The most terms of a sum for which our kernels beat a library, whose loop is faster but needs a second pass.

The larger bound holds for a convolution with enough tiles to fill the card.
"""

Buffers: TypeAlias = tuple[CudaStorage, ...]
Way: TypeAlias = Callable[["ProductOps", Buffers, FusedProduct], bool]
"""Does the work, or returns False if a library has no kernel for it after all."""


def _is_transposed(matrices: Layout) -> bool:
    return matrices.permute((0, 2, 1)).is_contiguous


def _is_linear(plan: Gemm) -> bool:
    """Whether it is rows times a dense weight or its transpose, in whole packs, unless the mat-vec kernel is better."""
    (_, pitch, step), is_transposed = plan.lhs.strides, _is_transposed(plan.rhs)
    has_rows = step == 1 and (not is_transposed if plan.m == 1 else plan.k <= pitch < FAR and pitch % 8 == 0)
    return plan.batch == 1 and has_rows and (is_transposed or plan.rhs.is_contiguous) and plan.k % 8 == plan.n % 8 == 0


def _with_own_kernel(
    convolution: Conv | ConvTranspose, after: ProgramPlan, backend: "ProductOps", buffers: Buffers, plan: FusedProduct
) -> bool:
    _, src, weight, destinations, sources = plan.split(buffers)
    channels_last.convolve(backend, convolution, after, src, weight, (*destinations, destinations[0], *sources))
    return True


def _as_convolution(gemm: Gemm, after: ProgramPlan) -> tuple[Conv, ProgramPlan]:
    """The rows become the pixels of one image."""

    def as_image(matrix: Layout) -> Layout:
        (_, rows, columns), (_, row, column) = matrix.shape, matrix.strides
        return Layout((1, columns, 1, rows), (0, column, 0, row), matrix.offset)

    plan = Conv(as_image(gemm.lhs), as_image(gemm.rhs).permute((1, 3, 0, 2)))
    return plan, ProgramPlan(after.program, plan.dst.shape, list(map(as_image, after.layouts)), after.scalars)


_reading_first: Final = functools.lru_cache(maxsize=CACHE_SIZE)(ProgramPlan._reading_first)


def _with_cudnn(convolution: Conv | ConvTranspose, backend: "ProductOps", buffers: Buffers, plan: FusedProduct) -> bool:
    _, src, weight, destinations, sources = plan.split(buffers)
    x, w = (
        channels_last.in_packs(View(backend, *each).permute(0, 2, 3, 1), is_dense=True).permute(0, 3, 1, 2)
        for each in zip((src, weight), plan.operands, strict=True)
    )
    images, channels, height, width = convolution.dst.shape
    result = backend.alloc_uninit(plan.dtype, count=convolution.dst.size)
    y = View.dense(backend, result, images, height, width, channels).permute(0, 3, 1, 2)
    laid_out = convolution._with_layouts(x.layout, w.layout, y.layout)
    if is_done := backend._call_cudnn("cudnn", laid_out, plan.dtype, y.address, x.address, w.address):
        backend.run_program(*destinations, result, *sources, plan=_reading_first(plan.after, y.layout))
    return is_done


def _is_for_cudnn(algorithm: ConvAlgorithm, plan: Conv | ConvTranspose, dtype: DType) -> bool:
    """Whether cuDNN is in use, and its tensor cores can take the channels without padding."""
    is_plain = plan.groups == 1 and dtype.is_half and not plan._is_far_flung
    return is_plain and plan.src.shape[1] % 8 == plan.dst.shape[1] % 8 == 0 and uses_cudnn(algorithm)


def _is_for_own_kernel(device: Device, algorithm: ConvAlgorithm, plan: Conv | ConvTranspose, dtype: DType) -> bool:
    return algorithm in ("auto", "own") and channels_last.suits(device, plan, dtype)


def _fills(device: Device, plan: Conv | ConvTranspose) -> bool:
    """Whether the tiles fill the card. A processor needs two blocks, so that they hide each other's waits."""
    return channels_last.tiles_of(plan) >= 1.4 * device.processors


def _way_of_linear(device: Device, plan: FusedProduct, gemm: Gemm) -> Way | None:
    if added := addend.addend_of(plan.after):
        return addend.Addend(device, plan, gemm, is_bias=added == "bias", is_transposed=_is_transposed(gemm.rhs))
    convolution, after = _as_convolution(gemm, plan.after)
    if not channels_last.suits(device, convolution, plan.dtype) or not has_room_for_scalars(after):
        return None
    pays = _is_transposed(gemm.rhs) and gemm.k <= _FEW_TERMS and _fills(device, convolution)
    return functools.partial(_with_own_kernel, convolution, after) if pays else None


def _way_of_convolution(
    device: Device, algorithm: ConvAlgorithm, plan: Conv | ConvTranspose, after: ProgramPlan, dtype: DType
) -> Way | None:
    library = functools.partial(_with_cudnn, plan) if _is_for_cudnn(algorithm, plan, dtype) else None
    if not _is_for_own_kernel(device, algorithm, plan, dtype) or not has_room_for_scalars(after):
        return library
    if library and channels_last.depth_of(plan) > (_MANY_TERMS if _fills(device, plan) else _FEW_TERMS):
        return library
    return functools.partial(_with_own_kernel, plan, after)


@functools.lru_cache(maxsize=CACHE_SIZE)
def _way(device: Device, algorithm: ConvAlgorithm, plan: FusedProduct) -> Way | None:
    product, after, dtype = plan.product, plan.after, plan.dtype
    if matvec := fused_matvec.as_matvec(device, plan):
        return functools.partial(fused_matvec.multiply, matvec)
    if plan.before:
        return None
    if not isinstance(product, Gemm):
        return _way_of_convolution(device, algorithm, product, after, dtype)
    return _way_of_linear(device, plan, product) if _is_linear(product) else None


class ProductOps(ConvolutionOps):
    @override
    @accepts(when=lambda backend, plan: _way(backend._stream.device, backend._conv_algorithm, plan) is not None)
    def fused_product(self, /, *buffers: CudaStorage, plan: FusedProduct) -> None:
        way = _way(self._stream.device, self._conv_algorithm, plan)
        if not (way and way(self, buffers, plan)):
            by_parts.fused_product(self, buffers, plan)

    @override
    def prefers_channels_last(self, plan: Conv | ConvTranspose, dtype: DType, /) -> bool:
        device, algorithm = self._stream.device, self.conv_algorithm
        return _is_for_own_kernel(device, algorithm, plan, dtype) or _is_for_cudnn(algorithm, plan, dtype)
