"""Pooling, upsampling and resampling. A work item is one output row."""

import math
from collections.abc import Callable
from typing import Any

from xnpy.kernels.cpu.geometry import Pool
from xnpy.kernels.cpu.lanes import fma, maximum, minimum, splat
from xnpy.kernels.cpu.language import (
    Data,
    Int64s,
    Parameters,
    Pointer,
    Result,
    Vec,
    helper,
    kernel,
    lane_numbers,
    select,
)
from xnpy.kernels.cpu.target import LANES
from xnpy.kernels.cpu.unfolding import inside


def _padding(kind: str) -> float:
    return -math.inf if kind == "max" else 0.0


def _join(kind: str, pooled: Vec, x: Vec) -> Vec:
    return maximum(pooled, x) if kind == "max" else pooled + x


@helper
def _whole_windows(
    kind: str, corner: Pointer, rows: int, columns: int, width: int, read: Callable[[Pointer], Vec]
) -> Vec:
    """Pool a vector of windows that lie away from the edges, where a load needs no tests."""
    pooled = splat(corner, _padding(kind))
    for x in range(columns):
        column = read(corner + x)
        for y in range(1, rows):
            column = _join(kind, column, read(corner + (y * width + x)))
        pooled = _join(kind, pooled, column)
    return pooled


def _every_other(src: Pointer) -> Vec:
    return src.load_part(LANES, 2)


def _within(positions: Vec, least: int, most: int) -> Vec:
    return minimum(maximum(positions, positions.aligned(least)[1]), positions.aligned(most)[1])


def _counted(starts: Any, window: int, length: int, margin: int) -> Vec:
    """How many entries of each window lie within the axis or its margins."""
    return _within(starts + window, -margin, length + margin) - _within(starts, -margin, length + margin)


@kernel
def pool(
    start: int, stop: int, scratch: Pointer, kind: str, dst: Data, src: Data, plan: Pool, counts_padding: int
) -> None:
    """In a "clipped avg", the divisor of a window depends on where it lies."""
    (_, _, height, width), (_, _, dst_height, dst_width) = plan.src.shape, plan.dst.shape
    (window_height, window_width), (stride_down, stride), (top, left) = plan.window, plan.stride, plan.padding
    for item in range(start, stop):
        first_row = item % dst_height * stride_down - top
        band = src + (item // dst_height * height + max(first_row, 0)) * width
        rows = min(first_row + window_height, height) - max(first_row, 0)
        for o in range(0, dst_width, LANES):
            first = o * stride - left
            is_inside = first >= 0 and first + (LANES - 1) * stride + window_width <= width
            pooled = splat(src, _padding(kind))
            if is_inside and stride == 1:
                pooled = _whole_windows(kind, band + first, rows, window_width, width, Pointer.load)
            elif is_inside and stride == 2:
                pooled = _whole_windows(kind, band + first, rows, window_width, width, _every_other)
            else:
                for x in range(first, first + window_width):
                    low, high = 0, LANES
                    if not is_inside:
                        low, high = inside(x, stride, width)
                    column = splat(src, _padding(kind))
                    for y in range(rows):
                        column = _join(
                            kind, column, (band + (y * width + x)).load_part(high, stride, _padding(kind), start=low)
                        )
                    pooled = _join(kind, pooled, column)
            if kind == "avg":
                pooled = pooled / (window_height * window_width)
            if kind == "clipped avg":
                down = _counted(first_row, window_height, height, top * counts_padding)
                across = _counted(lane_numbers("int64") * stride + first, window_width, width, left * counts_padding)
                pooled = pooled / (across * down).to(pooled.dtype)
            (dst + (item * dst_width + o)).store_part(dst_width - o, pooled)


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
        row = item % dst_height
        if (
            height < dst_height
            and item > start
            and row > 0
            and row * height // dst_height == (row - 1) * height // dst_height
        ):
            for j in range(item * dst_width, (item + 1) * dst_width, LANES):
                left = (item + 1) * dst_width - j
                (dst + j).store_part(left, (dst + (j - dst_width)).load_part(left))
            continue
        # x and `owed` are the quotient and remainder of j * width by dst_width, kept up without dividing.
        x, owed = (item // dst_height * height + row * height // dst_height) * width, 0
        for j in range(item * dst_width, (item + 1) * dst_width):
            dst[j] = src[x]
            carries = owed + fraction >= dst_width
            x, owed = x + whole + carries, owed + fraction - carries * dst_width


def _with_term(total: Vec, x: Vec, weight: Vec) -> Vec:
    """A term whose weight is 0 is left out, so that an infinity or a NaN there does not reach the result."""
    return select(weight.differs(0), fma(x, weight, total), total)


@kernel
def resample_lines(
    start: int,
    stop: int,
    scratch: Pointer,
    dst: Result,
    src: Data,
    starts: Int64s,
    weights: Parameters,
    dim: int,
    inner: int,
    size: int,
    taps: int,
) -> None:
    """For inner > 1. The lanes run along the inner axis."""
    for item in range(start, stop):
        plane, i = src + item // size * dim * inner, item % size
        first = min(max(starts[i], -taps), dim)
        for j in range(0, inner, LANES):
            total = splat(src, 0)
            for t in range(taps):
                line = plane + (min(max(first + t, 0), dim - 1) * inner + j)
                total = _with_term(total, line.load_part(inner - j), weights[t * size + i])
            (dst + (item * inner + j)).store_part(inner - j, total)


@kernel
def resample_last_axis(
    start: int,
    stop: int,
    scratch: Pointer,
    dst: Result,
    src: Data,
    starts: Int64s,
    weights: Parameters,
    dim: int,
    size: int,
    taps: int,
) -> None:
    """For inner = 1. The lanes run along the result, and gather their inputs."""
    for row in range(start, stop):
        for i in range(0, size, LANES):
            first, total = _within((starts + i).load_part(size - i), -taps, dim), splat(src, 0)
            for t in range(taps):
                x = (src + row * dim).gather(_within(first + t, 0, dim - 1))
                total = _with_term(total, x, (weights + (t * size + i)).load_part(size - i))
            (dst + (row * size + i)).store_part(size - i, total)
