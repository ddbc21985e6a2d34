"""The order in which a kernel's threads visit a program's elements."""

import math
from collections.abc import Sequence
from typing import Final, NamedTuple

from xnpy.backends.cuda.generated import Lanes, bits
from xnpy.backends.cuda.launch import PACK_BYTES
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
    """The axes that number the windows of a row, or all windows if there are no rows, fastest first."""
    rows: list[Axis]
    lead: int
    """The buffer in whose order the axes are."""

    @property
    def place(self) -> int:
        """The place of the lanes' axis among `windows`."""
        return next(i for i, axis in enumerate(self.windows) if axis.column)

    @property
    def are_rows_interleaved(self) -> bool:
        """Whether neighbouring rows lie closer than a row's own elements."""
        return 0 < abs(self.rows[0].strides[self.lead]) < abs(self.along.strides[self.lead])


def size_of(axes: Sequence[Axis]) -> int:
    return math.prod(axis.extent for axis in axes)


def axes_of(plan: ProgramPlan) -> list[Axis]:
    """The plan's axes. A destination with one element for each row gets a stride of 0 along the row."""
    buffers = [(x.shape, x.strides, dtype.itemsize) for x, dtype in zip(plan.layouts, plan.dtypes, strict=True)]
    return [
        Axis(extent, tuple([strides[i] * size * (shape[i] > 1) for shape, strides, size in buffers]))
        for i, extent in enumerate(plan.shape)
    ]


def _merged(axes: Sequence[Axis], lead: int, buffers: int) -> list[Axis]:
    """As few axes as can be, from the innermost in the buffer `lead` on."""
    merged: list[Axis] = []
    last_first = axes[::-1]
    for axis in sorted(last_first, key=lambda axis: abs(axis.strides[lead]) or math.inf):
        if merged and merged[-1].every(merged[-1].extent, axis.extent) == axis:
            merged[-1] = merged[-1].every(1, merged[-1].extent * axis.extent)
        elif axis.extent > 1:
            merged.append(axis)
    return merged or [Axis(1, (0,) * buffers)]


def _axes_and_rows(plan: ProgramPlan, axes: Sequence[Axis], lead: int) -> tuple[list[Axis], list[Axis]]:
    buffers = len(plan.layouts)
    if not plan.row_axes:
        return _merged(axes, lead, buffers), []
    return _merged(axes[-plan.row_axes :], lead, buffers), _merged(axes[: -plan.row_axes], lead, buffers)


def _stepping(axis: Axis, others: Sequence[Axis], sizes: Sequence[int], length: int, step: int) -> int:
    """A bit for each buffer whose lanes are `step` elements apart, and whose windows are aligned if its first is."""
    return bits(
        axis.extent % length == 0
        and axis.strides[b] == step * size
        and not any(other.strides[b] % min(PACK_BYTES, length * step * size) for other in others)
        for b, size in enumerate(sizes)
    )


def lanes_along(axis: Axis, others: Sequence[Axis], sizes: Sequence[int], aligned: int, length: int) -> Lanes:
    """How `length` adjacent lanes would lie. `aligned` has a bit for each buffer whose first element is aligned."""
    return Lanes(length, _stepping(axis, others, sizes, length, 1) & aligned, bits(not step for step in axis.strides))


def odd_among(plan: ProgramPlan, addresses: Sequence[int]) -> int:
    """A bit for each buffer that starts an element past an aligned address. A destination's twin must start there."""
    before = [address - dtype.itemsize for address, dtype in zip(addresses, plan.dtypes, strict=True)]
    return bits(
        start % PACK_BYTES == 0 and (b >= plan.writes or (b ^ 1 < plan.writes and addresses[b ^ 1] == start))
        for b, start in enumerate(before)
    )


def _in_packs(plan: ProgramPlan, unmerged: Sequence[Axis], lead: int, length: int, aligned: int, odd: int) -> Walk:
    """Each thread takes neighbouring elements of the buffer `lead`."""
    (along, *axes), rows = _axes_and_rows(plan, unmerged, lead)
    others, sizes, dtypes = [*axes, *rows], [dtype.itemsize for dtype in plan.dtypes], plan.dtypes
    stepped = _stepping(along, others, sizes, length, 2)
    for b in range(plan.writes):
        is_twin = (odd >> b | odd >> (b ^ 1)) & 1 and b ^ 1 < plan.writes and dtypes[b] is dtypes[b ^ 1]
        if not is_twin or any(axis.strides[b] != axis.strides[b ^ 1] for axis in (along, *others)):
            stepped &= ~(1 << b)
    lanes = lanes_along(along, others, sizes, aligned, length)._replace(even=stepped & aligned, odd=stepped & odd)
    along = along._replace(column=1)
    return Walk(lanes, along, 1, [along.every(length, along.extent // length), *axes], rows, lead)


def _is_efficient(walk: Walk, writes: int) -> bool:
    """False if the lead is not read in packs, or a thread would write near elements one by one and so waste sectors."""
    near = bits(0 < abs(stride) < _SECTOR_BYTES for stride in walk.along.strides[:writes])
    return not (near | 1 << walk.lead) & ~walk.lanes.in_packs


def _scattered(plan: ProgramPlan, unmerged: Sequence[Axis], lead: int) -> Walk:
    """Each access of a warp is to neighbouring elements, and a thread's own lanes lie far apart."""
    axes, rows = _axes_and_rows(plan, unmerged, lead)
    place = max(range(len(axes)), key=lambda i: min(axes[i].extent, _LONG_ENOUGH))
    along, lane_step = axes[place]._replace(column=1), -(-axes[place].extent // _SCATTERED_LANES)
    lane_step = min(lane_step + -lane_step % 4, along.extent)
    axes[place], lanes = along.every(1, lane_step), Lanes(_SCATTERED_LANES, 0, bits(not step for step in along.strides))
    return Walk(lanes, along, lane_step, axes, rows, lead)


def _tiled(walk: Walk, large: Sequence[int], sizes: Sequence[int]) -> Walk:
    """Where a large buffer lies in another order, a warp takes a tile that is whole sectors in both."""
    before, (windows, *after) = walk.windows[: walk.place], walk.windows[walk.place :]
    apart = [b for b in large if abs(walk.along.strides[b]) >= _SECTOR_BYTES]
    crossing = next((i for b in apart for i, axis in enumerate(after) if abs(axis.strides[b]) == sizes[b]), None)
    if crossing is None:
        return walk
    width = math.gcd(windows.extent, 2 if walk.lanes.in_packs else 4)
    tile = windows.every(1, width), after.pop(crossing), windows.every(width, windows.extent // width)
    return walk._replace(windows=[*before, *tile, *after])


def walk_of(plan: ProgramPlan, aligned: int, odd: int = 0) -> Walk:
    axes, sizes = axes_of(plan), [each.itemsize for each in plan.dtypes]
    spans = [math.prod([axis.extent for axis in axes if axis.strides[b]]) for b in range(len(sizes))]
    large = [b for b, span in enumerate(spans) if span == max(spans)]
    length = 8 if min(sizes[b] for b in large) <= 2 else 4
    # A row is read more often than it is written, so there a source comes first.
    large.sort(key=lambda b: bool(plan.row_axes) and b < plan.writes)
    packed = (_in_packs(plan, axes, lead, length, aligned, odd) for lead in large)
    walk = next((each for each in packed if _is_efficient(each, plan.writes)), None)
    return _tiled(walk or _scattered(plan, axes, large[0]), large, sizes)


def most_axes(plan: ProgramPlan) -> int:
    """The most axes that a walk can have, whichever buffer leads. That includes the one that a tile adds."""
    axes = axes_of(plan)
    return 1 + max(sum(map(len, _axes_and_rows(plan, axes, lead))) for lead in range(len(plan.layouts)))
