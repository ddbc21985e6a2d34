"""Pooling and upsampling. A work item is one output row."""

import math

from xnpy.kernels.cpu.geometry import Pool
from xnpy.kernels.cpu.lanes import load_between, maximum, splat, store
from xnpy.kernels.cpu.language import Data, Pointer, Vec, kernel
from xnpy.kernels.cpu.target import LANES
from xnpy.kernels.cpu.unfolding import inside


def _padding(kind: str) -> float:
    return 0.0 if kind == "avg" else -math.inf


def _join(kind: str, pooled: Vec, x: Vec) -> Vec:
    return pooled + x if kind == "avg" else maximum(pooled, x)


def _finish(kind: str, pooled: Vec, area: int) -> Vec:
    return pooled / area if kind == "avg" else pooled


@kernel
def pool(start: int, stop: int, scratch: Pointer, kind: str, dst: Data, src: Data, plan: Pool) -> None:
    (_, _, height, width), (_, _, dst_height, dst_width) = plan.src.shape, plan.dst.shape
    (window_height, window_width), (stride_down, stride), (top, left) = plan.window, plan.stride, plan.padding
    for item in range(start, stop):
        plane, first_row = src + item // dst_height * height * width, item % dst_height * stride_down - top
        for o in range(0, dst_width, LANES):
            pooled = splat(src, _padding(kind))
            for x in range(o * stride - left, o * stride - left + window_width):
                low, high = inside(x, stride, width)
                column = splat(src, _padding(kind))
                for y in range(max(first_row, 0), min(first_row + window_height, height)):
                    column = _join(
                        kind, column, load_between(plane + (y * width + x), low, high, stride, _padding(kind))
                    )
                pooled = _join(kind, pooled, column)
            store(dst + (item * dst_width + o), dst_width - o, _finish(kind, pooled, window_height * window_width))


@kernel
def upsample(
    start: int,
    stop: int,
    scratch: Pointer,
    dst: Data,
    src: Data,
    height: int,
    width: int,
    dst_height: int,
    dst_width: int,
) -> None:
    whole, fraction = divmod(width, dst_width)
    for item in range(start, stop):
        # x and `owed` are the quotient and remainder of j * width by dst_width, kept up without dividing.
        x, owed = (item // dst_height * height + item % dst_height * height // dst_height) * width, 0
        for j in range(item * dst_width, (item + 1) * dst_width):
            dst[j] = src[x]
            carries = owed + fraction >= dst_width
            x, owed = x + whole + carries, owed + fraction - carries * dst_width
