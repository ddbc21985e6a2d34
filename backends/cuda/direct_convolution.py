"""Convolutions with few outputs in a group, in which each thread sums its own results."""

import functools
from typing import Final

from xnpy.backends.bits import NAMES
from xnpy.backends.conv_axes import axes_of
from xnpy.backends.cuda import im2col
from xnpy.backends.cuda.declarations import constant
from xnpy.backends.cuda.launch import BOTH, FLOATS, Template, each, grid_for, grid_of, windows_per_row
from xnpy.backends.cuda.memory import CudaStorage
from xnpy.backends.cuda.stream import Stream
from xnpy.core.defaults.view import View
from xnpy.core.layout import CACHE_SIZE, Layout
from xnpy.core.plans import Conv, ConvTranspose

_DIRECT: Final = Template("convolution.cu", "direct", each(BOTH, FLOATS))
_DEPTHWISE: Final = Template("convolution.cu", "depthwise", each(FLOATS))
_TURNS, _DEPTHWISE_THREADS = constant("convolution.cu", "TURNS"), constant("convolution.cu", "DEPTHWISE_THREADS")


@functools.lru_cache(maxsize=CACHE_SIZE)
def _reading(plan: Conv | ConvTranspose, src: Layout) -> Conv | ConvTranspose:
    return plan._with_layouts(src, plan.weight, plan.dst)


def convolve(
    stream: Stream, y: View, x: View, w: View, bias: CudaStorage | None, plan: Conv | ConvTranspose, in_rows: bool
) -> None:
    if in_rows and x.layout.strides[3] != 1:
        # Each input is read for many taps, which repays a copy.
        x = x.copy()
        plan = _reading(plan, x.layout)
    (down, across), dtype, transposed = axes_of(plan), NAMES[y.dtype], isinstance(plan, ConvTranspose)
    bias_address, geometry = bias.byte_offset if bias else 0, im2col.geometry(plan, down, across)
    if in_rows:
        windows = windows_per_row(y.address, y.dtype.itemsize, across.outputs, across.outputs)
        threads = -(-windows // _TURNS)
        total = y.layout.size // across.outputs * threads
        _DEPTHWISE.launch(
            stream,
            (dtype,),
            grid_of(-(-total // _DEPTHWISE_THREADS), _DEPTHWISE_THREADS),
            dst=y.address,
            src=x.address,
            weight=w.address,
            bias=bias_address,
            threads=threads,
            total=total,
            g=geometry,
        )
    else:
        _DIRECT.launch(
            stream,
            (transposed, dtype),
            grid_for(y.layout.size),
            dst=y.address,
            src=x.address,
            weight=w.address,
            bias=bias_address,
            total=y.layout.size,
            g=geometry,
        )
