"""The order in which a kernel's threads visit a program's elements."""

import math
from collections.abc import Sequence
from typing import Final, NamedTuple

from xnpy.backends.cuda.generated import Lanes, bits
from xnpy.backends.cuda.launch import PACK_BYTES
from xnpy.core.layout import Layout, coalesce
from xnpy.core.programs.plans import ProgramPlan

_SCATTERED_LANES: Final = 8
_SECTOR_BYTES: Final = 32
_LONG_ENOUGH: Final = 128
"""An axis this long gives half a warp adjacent elements for each of its scattered lanes."""


class Axis(NamedTuple):
    extent: int
    strides: tuple[int, ...]
    """In bytes, for each buffer."""
    column: int = 0
    """The step along the lanes' axis."""

    def every(self, step: int, extent: int) -> "Axis":
        return Axis(extent, tuple([stride * step for stride in self.strides]), self.column * step)


class Walk(NamedTuple):
    lanes: Lanes
    along: Axis
    """The lanes' axis, whole."""
    lane_step: int
    windows: list[Axis]
    """Those that number the windows of a row, or all windows if there are no rows, fastest first."""
    rows: list[Axis]
    lead: int
    """The buffer in whose order the axes are."""

    @property
    def place(self) -> int:
        """That of the lanes' axis among `windows`."""
        return next(i for i, axis in enumerate(self.windows) if axis.column)

    @property
    def are_rows_interleaved(self) -> bool:
        """Whether neighbouring rows lie closer than a row's own elements."""
        return 0 < abs(self.rows[0].strides[self.lead]) < abs(self.along.strides[self.lead])


def size_of(axes: Sequence[Axis]) -> int:
    return math.prod(axis.extent for axis in axes)


def _merged(plan: ProgramPlan, layouts: Sequence[Layout], axes: range, lead: int) -> list[Axis]:
    """Some of the plan's axes, as few as can be, from the innermost in the buffer `lead` on."""
    order = sorted(axes, key=lambda axis: -abs(layouts[lead].strides[axis]) or -math.inf)
    parts = coalesce(*(Layout([plan.shape[i] for i in order], [each.strides[i] for i in order]) for each in layouts))
    scaled = [[stride * dtype.itemsize for stride in x.strides] for x, dtype in zip(parts, plan.dtypes, strict=True)]
    found = [Axis(n, tuple(strides)) for n, *strides in zip(parts[0].shape, *scaled, strict=True) if n > 1]
    return found[::-1] or [Axis(1, (0,) * len(layouts))]


def _axes_and_rows(plan: ProgramPlan, layouts: Sequence[Layout], lead: int) -> tuple[list[Axis], list[Axis]]:
    rank = len(plan.shape)
    outer = rank - plan.row_axes if plan.row_axes else 0
    return _merged(plan, layouts, range(outer, rank), lead), _merged(
        plan, layouts, range(outer), lead
    ) if plan.row_axes else []


def lanes_along(axis: Axis, others: Sequence[Axis], sizes: Sequence[int], aligned: int, count: int) -> Lanes:
    """How `count` adjacent lanes would lie. `aligned` has a bit for each buffer whose first element is."""
    packed = bits(
        axis.strides[b] == size and not any(other.strides[b] % min(PACK_BYTES, count * size) for other in others)
        for b, size in enumerate(sizes)
    )
    shared = bits(stride == 0 for stride in axis.strides)
    return Lanes(count, packed & aligned if axis.extent % count == 0 else 0, shared)


def _crossing(axes: Sequence[Axis], along: Axis, large: Sequence[int], sizes: Sequence[int]) -> int | None:
    """The axis on which a large buffer's elements are adjacent, if its lanes each lie in a sector of their own."""
    apart = [b for b in large if abs(along.strides[b]) >= _SECTOR_BYTES]
    return next((i for b in apart for i, axis in enumerate(axes) if abs(axis.strides[b]) == sizes[b]), None)


def _in_packs(plan: ProgramPlan, layouts: Sequence[Layout], lead: int, aligned: int, count: int) -> Walk | None:
    """The walk along the adjacent elements of the buffer `lead`, if those are whole aligned packs."""
    (along, *axes), rows = _axes_and_rows(plan, layouts, lead)
    lanes = lanes_along(along, [*axes, *rows], [dtype.itemsize for dtype in plan.dtypes], aligned, count)
    along = along._replace(column=1)
    return (
        Walk(lanes, along, 1, [along.every(count, along.extent // count), *axes], rows, lead)
        if lanes.packed >> lead & 1
        else None
    )


def _scattered(plan: ProgramPlan, layouts: Sequence[Layout], lead: int) -> Walk:
    """Each access of a warp is to neighbouring elements, and a thread's own lanes lie far apart."""
    axes, rows = _axes_and_rows(plan, layouts, lead)
    place = max(range(len(axes)), key=lambda i: min(axes[i].extent, _LONG_ENOUGH))
    along, lane_step = axes[place]._replace(column=1), -(-axes[place].extent // _SCATTERED_LANES)
    lane_step = min(lane_step + -lane_step % 4, along.extent)
    axes[place] = along.every(1, lane_step)
    return Walk(
        Lanes(_SCATTERED_LANES, 0, bits(not stride for stride in along.strides)), along, lane_step, axes, rows, lead
    )


def _writes_whole_sectors(walk: Walk, writes: int) -> bool:
    """Not if a thread would write near elements one by one, as each of its neighbours then writes other sectors."""
    return all(walk.lanes.packed >> b & 1 or not 0 < abs(walk.along.strides[b]) < _SECTOR_BYTES for b in range(writes))


def walk_of(plan: ProgramPlan, aligned: int) -> Walk:
    layouts, sizes = [each.broadcast_to(plan.shape) for each in plan.layouts], [each.itemsize for each in plan.dtypes]
    spans = [math.prod(n for n, stride in zip(x.shape, x.strides, strict=True) if stride) for x in layouts]
    large = [b for b, span in enumerate(spans) if span == max(spans)]
    count = 8 if min(sizes[b] for b in large) <= 2 else 4
    # A row is read more often than it is written, so there a source comes first.
    large.sort(key=lambda b: bool(plan.row_axes) and b < plan.writes)
    packed = (_in_packs(plan, layouts, lead, aligned, count) for lead in large)
    walk = next((each for each in packed if each and _writes_whole_sectors(each, plan.writes)), None) or _scattered(
        plan, layouts, large[0]
    )
    place = walk.place
    windows, *axes = walk.windows[place:]
    if (crossing := _crossing(axes, walk.along, large, sizes)) is not None:
        # A warp takes a tile that is whole sectors in both orders.
        width = math.gcd(windows.extent, 2 if walk.lanes.packed else 4)
        tile = [windows.every(1, width), axes.pop(crossing), windows.every(width, windows.extent // width)]
        walk.windows[place:] = *tile, *axes
    return walk
