"""Composing layouts: which element of one op's loop is at each point of another's."""

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

from xnpy.core.footprints import Footprint, bounds
from xnpy.core.layout import CACHE_SIZE, Shape


class Walk(NamedTuple):
    """A loop over `shape` that visits points of another loop, beginning at `origin`.

    Each of its axes has a move: the other loop's axis along which it goes, and by how much. A step of 0 stays put.
    """

    shape: Shape
    moves: tuple[tuple[int, int], ...]
    origin: Shape = ()
    """Left out, it is the first point."""

    def of(self, footprint: Footprint) -> Footprint:
        """The elements that this walk visits of a footprint in the other loop's shape."""
        _, strides, offset = footprint
        for index, stride in zip(self.origin, strides, strict=False):
            offset += index * stride
        return Footprint(self.shape, tuple([step and step * strides[axis] for axis, step in self.moves]), offset)


def packed(shape: Shape, axes: Sequence[int]) -> Footprint:
    """A footprint that counts the points of the given axes in their order, and is the same along the others."""
    strides, stride = [0] * len(shape), 1
    for axis in reversed(axes):
        strides[axis], stride = stride, stride * shape[axis]
    return Footprint(shape, tuple(strides))


def distinct_count(footprint: Footprint) -> int:
    """The number of its elements, not counting broadcast repeats. It is 0 if they may overlap in any other way."""
    axes = sorted(
        (abs(stride), n) for n, stride in zip(footprint.shape, footprint.strides, strict=True) if stride and n > 1
    )
    reach = 0
    for stride, extent in axes:
        if stride <= reach:
            return 0
        reach += stride * (extent - 1)
    return math.prod(extent for _, extent in axes)


def merged_axes(footprints: Sequence[Footprint], axes: Sequence[int]) -> Walk:
    """A walk over the given axes in their order, in which neighbours are one axis wherever all the footprints allow."""
    shape: list[int] = []
    moves: list[tuple[int, int]] = []
    for axis in axes:
        if (extent := footprints[0].shape[axis]) == 1:
            continue
        if shape and all(strides[moves[-1][0]] == strides[axis] * extent for _, strides, _ in footprints):
            shape[-1], moves[-1] = shape[-1] * extent, (axis, 1)
        else:
            shape.append(extent)
            moves.append((axis, 1))
    return Walk(tuple(shape), tuple(moves))


def outermost_first(footprint: Footprint, axes: Sequence[int]) -> list[int]:
    return sorted(axes, key=lambda axis: -abs(footprint.strides[axis]))


@functools.lru_cache(maxsize=CACHE_SIZE)
def locate(part: Footprint, whole: Footprint) -> tuple[Walk, Walk] | None:
    """Two walks of one shape that visit the same elements: one over all of `part`, and one within `whole`.

    A position in `whole` is a number with a digit for each axis. The axes of `part` are split until each of them
    changes one digit, without a carry. If that cannot be done, as when `part` has other elements, the result is None.
    """
    shape, strides, _ = whole
    digits = [axis for axis in outermost_first(whole, range(len(shape))) if shape[axis] > 1 and strides[axis]]
    origin, rest = [0] * len(shape), part.offset - bounds(whole)[0]
    for axis in digits:
        index, rest = divmod(rest, abs(strides[axis]))
        origin[axis] = index if strides[axis] > 0 else shape[axis] - 1 - index
    lowest, highest = origin.copy(), origin.copy()
    axes: list[tuple[int, tuple[int, int], tuple[int, int]]] = []
    for own_axis, (left, stride) in enumerate(zip(part.shape, part.strides, strict=True)):
        at, own_step = len(axes), 1
        if left == 1 or not stride:
            axes.append((left, (own_axis, 1), (0, 0)))
            continue
        while left > 1:
            digit = next((axis for axis in digits if stride * own_step % strides[axis] == 0), None)
            if digit is None:
                return None
            step = stride * own_step // strides[digit]
            extent = min(left, -(-shape[digit] // abs(step)))
            if extent == 1 or left % extent:
                return None
            (highest if step > 0 else lowest)[digit] += step * (extent - 1)
            axes.insert(at, (extent, (own_axis, own_step), (digit, step)))
            left, own_step = left // extent, own_step * extent
    if rest or any(low < 0 or high >= n for low, high, n in zip(lowest, highest, shape, strict=True)):
        return None
    extents, own_moves, moves = zip(*axes, strict=True) if axes else ((), (), ())
    return Walk(extents, own_moves), Walk(extents, moves, tuple(origin))


def in_shape_of(part: Footprint, whole: Footprint) -> Walk | None:
    """The walk within `whole` that `locate` gives, if it has the very shape of `part`."""
    found = locate(part, whole)
    return found[1] if found and found[1].shape == part.shape else None
