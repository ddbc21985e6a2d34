"""A convolution's geometry, as the CPU's and the GPU's kernels see it."""

import functools
from typing import NamedTuple

from xnpy.core.layout import CACHE_SIZE
from xnpy.core.plans import Conv, ConvTranspose

FEW_OUTPUTS = 3
"""Up to this many output channels in a group, a direct loop beats unfolding the input for a product."""


class Axis(NamedTuple):
    """Output o and tap t read input o * stride + t * dilation + origin; transposed, input and output change places."""

    inputs: int
    outputs: int
    taps: int
    stride: int
    dilation: int
    origin: int
    src_stride: int
    dst_stride: int


@functools.lru_cache(maxsize=CACHE_SIZE)
def axes_of(plan: Conv | ConvTranspose) -> tuple[Axis, Axis]:
    """The vertical and the horizontal axis of a 2-D plan."""
    sizes = (layout.shape[2:] for layout in (plan.src, plan.dst, plan.weight))
    origins = [-padding for padding in plan.padding]
    down, across = map(Axis, *sizes, plan.stride, plan.dilation, origins, plan.src.strides[2:], plan.dst.strides[2:])
    return down, across
