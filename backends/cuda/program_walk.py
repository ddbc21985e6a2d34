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
    are_rows_interleaved: bool
    """Whether neighbouring rows lie closer than a row's own elements."""


def size_of(axes: Sequence[Axis]) -> int:
    return math.prod(axis.extent for axis in axes)


def _merged(plan: ProgramPlan, layouts: Sequence[Layout], axes: range, lead: int) -> list[Axis]:
    """Some of the plan's axes, as few as can be, from the innermost in the buffer `lead` on."""
    order = sorted(axes, key=lambda axis: -abs(layouts[lead].strides[axis]) or -math.inf)
    parts = coalesce(*(Layout([plan.shape[i] for i in order], [each.strides[i] for i in order]) for each in layouts))
    scaled = [[stride * dtype.itemsize for stride in x.strides] for x, dtype in zip(parts, plan.dtypes, strict=True)]
    found = [Axis(n, tuple(strides)) for n, *strides in zip(parts[0].shape, *scaled, strict=True) if n > 1]
    return found[::-1] or [Axis(1, (0,) * len(layouts))]


def lanes_along(axis: Axis, others: Sequence[Axis], sizes: Sequence[int], aligned: int, count: int) -> Lanes:
    """How `count` adjacent lanes would lie. `aligned` has a bit for each buffer whose first element is."""
    packed = bits(
        axis.strides[b] == size and not any(other.strides[b] % min(PACK_BYTES, count * size) for other in others)
        for b, size in enumerate(sizes)
    )
    shared = bits(stride == 0 for stride in axis.strides)
    return Lanes(count, packed & aligned if axis.extent % count == 0 else 0, shared)


def _crossing(axes: Sequence[Axis], along: Axis, sizes: Sequence[int]) -> int | None:
    """The axis on which a large buffer's elements are adjacent, if its lanes each lie in a sector of their own."""
    for b, size in enumerate(sizes):
        for i, axis in enumerate(axes):
            if abs(along.strides[b]) >= _SECTOR_BYTES and abs(axis.strides[b]) == size:
                return i
    return None


def walk_of(plan: ProgramPlan, aligned: int) -> Walk:
    layouts, sizes = [each.broadcast_to(plan.shape) for each in plan.layouts], [each.itemsize for each in plan.dtypes]
    spans = [math.prod(n for n, stride in zip(x.shape, x.strides, strict=True) if stride) for x in layouts]
    # A row is read more often than it is written, so there a source sets the order.
    lead = max(range(plan.writes, len(layouts)), key=spans.__getitem__, default=0) if plan.row_axes else 0
    outer = len(plan.shape) - plan.row_axes if plan.row_axes else 0
    axes, rows = _merged(plan, layouts, range(outer, len(plan.shape)), lead), _merged(plan, layouts, range(outer), lead)
    count = 8 if min(size for size, span in zip(sizes, spans, strict=True) if span == max(spans)) <= 2 else 4
    lanes, place, lane_step = lanes_along(axes[0], [*axes[1:], *rows], sizes, aligned, count), 0, 1
    if lanes.packed >> lead & 1:
        along = axes.pop(0)._replace(column=1)
        windows = along.every(count, along.extent // count)
    else:
        # Each access of a warp is then to neighbouring elements, and a thread's own lanes lie far apart.
        place = max(range(len(axes)), key=lambda i: min(axes[i].extent, _LONG_ENOUGH))
        along = axes.pop(place)._replace(column=1)
        lanes = Lanes(_SCATTERED_LANES, 0, bits(stride == 0 for stride in along.strides))
        lane_step = -(-along.extent // _SCATTERED_LANES)
        lane_step = min(lane_step + -lane_step % 4, along.extent)
        windows = along.every(1, lane_step)
    is_full = [span == max(spans) for span in spans]
    crossing = _crossing(axes[place:], along._replace(strides=tuple(map(int.__mul__, along.strides, is_full))), sizes)
    if crossing is None:
        axes.insert(place, windows)
    else:
        # A warp takes a tile that is whole sectors in both orders.
        width = math.gcd(windows.extent, 2 if lanes.packed else 4)
        tile = [windows.every(1, width), axes.pop(place + crossing), windows.every(width, windows.extent // width)]
        axes[place:place] = tile
    if not plan.row_axes:
        # A destination is SHARED only along an axis of length 1.
        return Walk(lanes, along, lane_step, axes, [], False)
    are_interleaved = 0 < abs(rows[0].strides[lead]) < abs(along.strides[lead]) and rows[0].extent > 1
    return Walk(lanes, along, lane_step, axes, rows, are_interleaved)
