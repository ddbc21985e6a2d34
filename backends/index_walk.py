"""The axes along which the indexing kernels walk."""

from typing import NamedTuple

from xnpy.core.layout import Layout, coalesce
from xnpy.core.plans import Indexing


class IndexedAxis(NamedTuple):
    """An axis's length, and each operand's stride along it."""

    extent: int
    table: int
    picked: int
    ids: int


class IndexWalk(NamedTuple):
    dim: int
    step: int
    """The table's length and stride along the axis that the ids index."""
    along: IndexedAxis
    """The indexed axis. The table's stride along it is 0, as only the ids choose the table's row."""
    inner: list[IndexedAxis]
    outer: list[IndexedAxis]
    """The axes inside and outside the indexed one in the picked operand's memory, each list innermost first."""


def _merged(plan: Indexing, axes: list[int]) -> list[IndexedAxis]:
    if not axes:
        return []
    shape, layouts = [plan.picked.shape[axis] for axis in axes], (plan.table, plan.picked, plan.ids)
    merged = coalesce(*(Layout(shape, [layout.strides[axis] for axis in axes]) for layout in layouts))
    return [IndexedAxis(*each) for each in zip(merged[0].shape, *(x.strides for x in merged), strict=True)][::-1]


def walk_of(plan: Indexing) -> IndexWalk:
    """This is slow, so cache it with whatever is derived from it."""
    axis, shape, strides = plan.axis, plan.picked.shape, plan.picked.strides
    count = shape[axis]
    # Where the picked operand repeats, its memory suggests no order, so the axes keep theirs.
    is_ordered = all(stride or extent == 1 for extent, stride in zip(shape, strides, strict=True))
    order = sorted(range(len(shape)), key=lambda each: -abs(strides[each]) * is_ordered)
    order = [each for each in order if shape[each] > 1 or each == axis]
    place = order.index(axis) if count > 1 else 0
    outer, inner = ([each for each in side if each != axis] for side in (order[:place], order[place:]))
    along = IndexedAxis(count, 0, strides[axis], plan.ids.strides[axis])
    return IndexWalk(
        plan.table.shape[axis], plan.table.strides[axis], along, _merged(plan, inner), _merged(plan, outer)
    )
