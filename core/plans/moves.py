"""Plans of the ops that move elements."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar, Final

from xnpy.core.errors import ArgumentError, DTypeError, needs
from xnpy.core.layout import CACHE_SIZE, Layout, Shape, broadcast_argument
from xnpy.core.plans.base import Plan, assign
from xnpy.core.scalars import as_int, as_ints

MOST_PARTS: Final = 16
"""The most parts in one `Assembly`."""


@dataclass(frozen=True, init=False, repr=False, eq=False)
class Assembly(Plan):
    """Up to 16 parts of dst that share no element. Each is given as its corner in dst, and its source's layout."""

    layouts: tuple[Layout, ...]
    """The layouts of dst, and then of the sources."""
    corners: tuple[Shape, ...]
    writes: ClassVar[int] = 1

    def __init__(self, dst: Layout, parts: Sequence[tuple[Sequence[int], Layout]]) -> None:
        op = "assemble"
        are_pairs = isinstance(parts, tuple | list) and all(type(each) is tuple and len(each) == 2 for each in parts)
        if not are_pairs or not all(isinstance(each, Layout) for each in (dst, *(part[1] for part in parts))):
            raise DTypeError(needs(op, "the arguments", "a Layout and a list of (corner, Layout)", (dst, parts)))
        as_int(op, "the number of parts", len(parts), 1, MOST_PARTS)
        corners, boxes = tuple([as_ints(op, "a corner", corner, 0) for corner, _ in parts]), []
        for corner, (_, layout) in zip(corners, parts, strict=True):
            box = [(start, start + extent) for start, extent in zip(corner, layout.shape, strict=False)]
            has_rank = len(corner) == len(layout.shape) == len(dst.shape)
            if not has_rank or any(stop > extent for (_, stop), extent in zip(box, dst.shape, strict=True)):
                raise ArgumentError(needs(op, "each part", f"within {dst.shape}", f"{layout.shape} at {corner}"))
            boxes += [box] * (layout.size > 0)
        for one, other in itertools.combinations(boxes, 2):
            if all(a[0] < b[1] and b[0] < a[1] for a, b in zip(one, other, strict=True)):
                raise ArgumentError(needs(op, "the parts", "apart", f"the ranges {one} and {other}"))
        assign(self, layouts=(dst, *(layout for _, layout in parts)), corners=corners)

    def copies(self) -> tuple[tuple[Layout, Layout], ...]:
        """The layouts of each part in dst, and in its source."""
        return _copies_of(self)


@functools.lru_cache(maxsize=CACHE_SIZE)
def _copies_of(plan: Assembly) -> tuple[tuple[Layout, Layout], ...]:
    def placed(corner: Shape, src: Layout) -> Layout:
        distance = sum(start * stride for start, stride in zip(corner, dst.strides, strict=True))
        return Layout(src.shape, dst.strides, dst.offset + distance if src.size else 0)

    dst, *sources = plan.layouts
    return tuple([(placed(corner, src), src) for corner, src in zip(plan.corners, sources, strict=True)])


@dataclass(frozen=True, init=False, repr=False, eq=False)
class Indexing(Plan):
    """Elements of a table that ids pick along `axis`. On every other axis, `picked` is as long as the table.

    `ids` is stored broadcast to the shape of `picked`.
    """

    table: Layout
    picked: Layout
    ids: Layout
    axis: int

    def __init__(self, table: Layout, picked: Layout, ids: Layout, *, axis: int) -> None:
        op = "Indexing"
        for name, layout in ("table", table), ("picked", picked), ("ids", ids):
            if not isinstance(layout, Layout):
                raise DTypeError(needs(op, name, "a Layout", type(layout).__name__))
        shape, other, axis = table.shape, picked.shape, as_int(op, "axis", axis, 0, len(table.shape) - 1)
        if len(other) != len(shape) or (other[:axis], other[axis + 1 :]) != (shape[:axis], shape[axis + 1 :]):
            raise ArgumentError(needs(op, "picked", f"of shape {shape} but for axis {axis}", other))
        assign(self, table=table, picked=picked, ids=broadcast_argument(op, "ids", ids, other), axis=axis)
