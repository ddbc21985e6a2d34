"""Where the elements of an n-dimensional array lie in a flat storage."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Final, TypeAlias

import numpy as np

from xnpy.core.errors import ArgumentError, needs
from xnpy.core.scalars import INT64_MAX, as_ints, as_size

Shape: TypeAlias = tuple[int, ...]

MAX_RANK: Final = 8
CACHE_SIZE: Final = 4096
"""The bound on each cache of shape arithmetic."""
FAR: Final = 2**31
"""A stride this long no longer fits the 32-bit integers of vendor libraries."""


@dataclass(frozen=True, slots=True, init=False, repr=False, eq=False)
class Layout:
    """Element `index` lies at `offset + sum(index * strides)`, counted in elements.

    A stride of 0 broadcasts and a negative one flips. Strides left out are those of a dense, row-major array. An axis
    of length 1 never takes a step, so a huge stride on it becomes 0: kernels may scale strides without overflow.
    """

    shape: Shape
    strides: Shape
    offset: int
    size: int
    """The number of elements."""
    start: int
    """The lowest position in use; 0 if there are no elements."""
    stop: int
    """One past the highest position in use; 0 if there are no elements."""
    is_contiguous: bool
    """Whether the elements are adjacent and in row-major order, from `offset` on."""
    _hash: int

    def __init__(self, shape: Sequence[int], strides: Sequence[int] | None = None, offset: int = 0) -> None:
        shape = as_ints("Layout", "shape", shape, 0)
        if len(shape) > MAX_RANK:
            raise ArgumentError(needs("Layout", "shape", f"of rank {MAX_RANK} at most", shape))
        strides = _dense_strides(shape) if strides is None else as_ints("Layout", "strides", strides)
        if len(strides) != len(shape):
            raise ArgumentError(needs("Layout", "strides", f"one for each axis of {shape}", strides))
        start = last = offset = as_size("Layout", "offset", offset)
        size, is_contiguous, has_idle_stride = 1, True, False
        for extent, stride in zip(shape[::-1], strides[::-1], strict=True):
            if extent != 1:
                is_contiguous &= stride == size
                size *= extent
                if stride < 0:
                    start += stride * (extent - 1)
                else:
                    last += stride * (extent - 1)
            elif not -FAR < stride < FAR and stride != size:
                has_idle_stride = True
        if has_idle_stride:
            strides = tuple(
                [0 if n == 1 and abs(step) >= FAR else step for n, step in zip(shape, strides, strict=True)]
            )
        if size == 0:
            start, last, is_contiguous = 0, -1, True
        if size > INT64_MAX:
            raise ArgumentError(needs("Layout", "shape", "of fewer than 2**63 elements", shape))
        assign = object.__setattr__
        assign(self, "shape", shape)
        assign(self, "strides", strides)
        assign(self, "offset", offset)
        assign(self, "size", size)
        assign(self, "start", start)
        assign(self, "stop", last + 1)
        assign(self, "is_contiguous", is_contiguous)
        assign(self, "_hash", hash((shape, strides, offset)))

    def __repr__(self) -> str:
        return f"Layout({self.shape}, {self.strides}, {self.offset})"

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Layout):
            return NotImplemented
        return self.shape == other.shape and self.strides == other.strides and self.offset == other.offset

    def __reduce__(self) -> tuple[type[Layout], tuple[Shape, Shape, int]]:
        return Layout, (self.shape, self.strides, self.offset)

    def _shifted(self, distance: int) -> Layout:
        """The same elements, `distance` positions further on."""
        return Layout(self.shape, self.strides, self.offset + distance) if distance else self

    def permute(self, axes: Sequence[int]) -> Layout:
        """The layout whose axis i is this one's `axes[i]`."""
        if sorted(axes) != list(range(len(self.shape))):
            raise ArgumentError(needs("permute", "axes", f"each axis of {self.shape} once", tuple(axes)))
        return Layout([self.shape[axis] for axis in axes], [self.strides[axis] for axis in axes], self.offset)

    def narrow(self, axis: int, start: int, count: int, step: int = 1) -> Layout:
        """Keep `count` entries of `axis`, every `step`th from `start` on."""
        shape, strides = list(self.shape), list(self.strides)
        if not -len(shape) <= axis < len(shape):
            raise ArgumentError(needs("narrow", "axis", f"an axis of {self.shape}", axis))
        if count and not (0 <= start < shape[axis] and 0 <= start + (count - 1) * step < shape[axis]):
            got = f"{count} from {start} in steps of {step}"
            raise ArgumentError(needs("narrow", "the entries", f"within an axis of {shape[axis]}", got))
        offset = self.offset + start * strides[axis] if count and self.size else self.offset
        shape[axis] = count
        strides[axis] *= step if count > 1 else 1
        return Layout(shape, strides, offset)

    def broadcast_to(self, shape: Shape) -> Layout:
        """Repeat the elements to fill `shape`, by NumPy's rules."""
        return broadcast_argument("broadcast_to", "x", self, shape)

    def reshape(self, shape: Shape) -> Layout | None:
        """The same elements in row-major order under `shape`, or None if no strides can describe that."""
        if math.prod(shape) != self.size:
            raise ArgumentError(needs("reshape", "shape", f"of {self.size} elements, like {self.shape}", shape))
        if self.is_contiguous:
            return Layout(shape, None, self.offset)
        (merged,) = coalesce(self)
        runs = list(zip(merged.shape, merged.strides, strict=True))
        strides, left, stride = [], 1, 1
        for extent in reversed(shape):
            if left == 1 and runs:
                left, stride = runs.pop()
            if left % extent:
                return None
            strides.append(stride)
            left, stride = left // extent, stride * extent
        return Layout(shape, strides[::-1], self.offset)


def _dense_strides(shape: Shape) -> Shape:
    strides, stride = [], 1
    for extent in reversed(shape):
        strides.append(stride)
        stride = min(stride * max(extent, 1), INT64_MAX)
    return tuple(reversed(strides))


@functools.lru_cache(maxsize=CACHE_SIZE)
def dense(shape: Shape) -> Layout:
    """`Layout(shape)`, cached, for shapes that are known to hold Python ints."""
    return Layout(shape)


@functools.lru_cache(maxsize=CACHE_SIZE)
def coalesce(*layouts: Layout) -> tuple[Layout, ...]:
    """Layouts of one shape, with as few axes as keep their row-major order; always at least one axis."""
    shape: list[int] = []
    columns: list[list[int]] = []
    for extent, *strides in zip(layouts[0].shape, *(layout.strides for layout in layouts), strict=True):
        if extent == 1:
            continue
        if shape and columns[-1] == [stride * extent for stride in strides]:
            shape[-1] *= extent
            columns[-1] = strides
        else:
            shape.append(extent)
            columns.append(strides)
    if not shape:
        shape, columns = [1], [[1] * len(layouts)]
    return tuple(Layout(shape, [column[i] for column in columns], layout.offset) for i, layout in enumerate(layouts))


def in_write_order(dst: Layout, *sources: Layout) -> tuple[Layout, ...]:
    """The operands of an elementwise op, coalesced, with the axes ordered so that dst is walked upward in memory."""
    layouts = [dst, *sources]
    for axis, stride in enumerate(dst.strides):
        if stride < 0:
            layouts = [layout.narrow(axis, dst.shape[axis] - 1, dst.shape[axis], -1) for layout in layouts]
    order = sorted(range(len(dst.shape)), key=lambda axis: -abs(dst.strides[axis]))
    return coalesce(*(layout.permute(order) for layout in layouts))


@functools.lru_cache(maxsize=CACHE_SIZE)
def overlaps_itself(layout: Layout) -> bool:
    """Whether two elements share a position."""
    if layout.is_contiguous:
        return False
    axes = sorted((abs(stride), n) for n, stride in zip(layout.shape, layout.strides, strict=True) if n > 1)
    reach = 0
    for stride, extent in axes:
        if stride <= reach:
            break
        reach += stride * (extent - 1)
    else:
        return False
    if axes[0][0] == 0 or layout.size > layout.stop - layout.start:
        return True
    # Axes that interleave may still miss each other, and only counting the positions can tell.
    positions = functools.reduce(np.add.outer, [np.arange(extent) * stride for stride, extent in axes])
    return np.unique(positions).size < layout.size


def broadcast_argument(op: str, name: str, layout: Layout, shape: Shape) -> Layout:
    """`Layout.broadcast_to`, with an error that names an op and its argument."""
    if shape == layout.shape:
        return layout
    added = len(shape) - len(layout.shape)
    if added < 0 or any(old not in (1, new) for old, new in zip(layout.shape, shape[added:], strict=True)):
        raise ArgumentError(needs(op, name, f"broadcastable to {shape}", f"shape {layout.shape}"))
    kept = [0 if extent == 1 else stride for extent, stride in zip(layout.shape, layout.strides, strict=True)]
    return Layout(shape, [0] * added + kept, layout.offset)


def broadcast_shapes(op: str, *shapes: Shape) -> Shape:
    """The shape that all of `shapes` broadcast to."""
    rank = max(map(len, shapes))
    result = []
    for extents in zip(*((1,) * (rank - len(shape)) + shape for shape in shapes), strict=True):
        distinct = set(extents) - {1}
        if len(distinct) > 1:
            raise ArgumentError(needs(op, "shapes", "broadcastable", " and ".join(map(str, shapes))))
        result.append(distinct.pop() if distinct else 1)
    return tuple(result)


def split_at(shape: Shape, axis: int) -> tuple[int, int, int]:
    """`shape` as (outer, dim, inner) around `axis`."""
    return math.prod(shape[:axis]), shape[axis], math.prod(shape[axis + 1 :])


permuted_layout: Final = functools.lru_cache(maxsize=CACHE_SIZE)(Layout.permute)


def dense_in(order: Sequence[int], shape: Shape) -> Layout:
    """A layout of `shape` without gaps, whose axes lie in memory in this order, the outermost first."""
    return dense(tuple([shape[axis] for axis in order])).permute([order.index(axis) for axis in range(len(order))])
