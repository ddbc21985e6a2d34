"""Choosing the two axes that a program's tiles span, and their size.

No choice depends on the number of threads, so the order of a sum does not either.
"""

import math
from collections.abc import Sequence
from typing import Final, NamedTuple

from xnpy.core.layout import Shape
from xnpy.kernels.cpu.target import LANES, STRIP_COLUMNS

_SHORT: Final = 6
"""If the innermost axis is shorter, vectors lie along a long axis: gathering beats filling so few lanes."""
_SHORT_BESIDE_ROWS: Final = 4
"""The same limit where reductions keep that axis. It is lower, as they fill the lanes from several lines."""
_WORTH_A_CALL: Final = 512
"""A tile of this many elements repays the calls on it."""
_TURNED_SIDE: Final = 64
"""The side of a tile in which an operand is transposed."""
_ROWS_AT_ONCE: Final = 128
"""Where each lane has a row of its own, a tile takes this many if it can, so that it reads memory in long runs."""


class Axis(NamedTuple):
    extent: int
    is_reduced: bool
    strides: tuple[int, ...]
    """One for each buffer."""


def merged_axes(shape: Shape, strides: Sequence[Shape], row_axes: int) -> list[Axis]:
    """The axes, merged where all buffers allow it, from the largest buffer's innermost outwards. None has length 1."""
    first_reduced, by_axis = len(shape) - row_axes, zip(*strides, strict=True)
    axes = [Axis(n, i >= first_reduced, each) for i, (n, each) in enumerate(zip(shape, by_axis, strict=True))]
    axes = [axis for axis in reversed(axes) if axis.extent > 1]
    if len(axes) < 2:
        return axes
    largest = max(range(len(strides)), key=lambda i: math.prod([axis.extent for axis in axes if axis.strides[i]]))
    axes.sort(key=lambda axis: abs(axis.strides[largest]) or math.inf)
    merged = axes[:1]
    for axis in axes[1:]:
        extent, is_reduced, inner = merged[-1]
        if axis.is_reduced is is_reduced and axis.strides == tuple([stride * extent for stride in inner]):
            merged[-1] = Axis(extent * axis.extent, is_reduced, inner)
        else:
            merged.append(axis)
    return merged


def padded(axes: list[Axis], buffers: int, *, reduces: bool) -> list[Axis]:
    """The axes, with ones of length 1 added until there are two, of which one is reduced if the program `reduces`."""
    if reduces and not any(axis.is_reduced for axis in axes):
        axes = [*axes, Axis(1, True, (0,) * buffers)]
    return axes + [Axis(1, False, (0,) * buffers)] * (2 - len(axes))


class Tiling(NamedTuple):
    axes: list[Axis]
    down: int
    across: int
    """The axis along which vectors lie."""
    height: int
    width: int

    @property
    def sizes(self) -> list[int]:
        """A tile's length along each axis."""
        sizes = [1] * len(self.axes)
        sizes[self.down], sizes[self.across] = self.height, self.width
        return sizes

    @property
    def counts(self) -> list[int]:
        """The number of tiles along each axis."""
        return [-(-axis.extent // size) for axis, size in zip(self.axes, self.sizes, strict=True)]

    @property
    def tiles_in_a_row(self) -> int:
        return math.prod([count for axis, count in zip(self.axes, self.counts, strict=True) if axis.is_reduced])


def pitch_of(width: int) -> int:
    """The distance between the rows of a tile in scratch. Short ones have no gaps, so a stage can take them as one."""
    return width if width < 4 * LANES else width + -width % LANES


def _even(extent: int, most: int, multiple: int = 1) -> int:
    """The length of the fewest equal pieces that are no longer than about `most`."""
    size = -(-extent // -(-extent // max(most, 1)))
    return min(extent, size + -size % multiple)


def _first_long(axes: list[Axis], candidates: list[int], long: float) -> int:
    """The first candidate that is at least `long`, or else the longest."""
    return max(candidates, key=lambda i: min(axes[i].extent, long))


def tiling_of(axes: list[Axis], usual: int, most: int) -> Tiling:
    """Tiles of about `usual` elements, or of up to `most` with their pitch if they then hold whole rows."""
    everything = list(range(len(axes)))
    is_kept = not axes[0].is_reduced and any(axis.is_reduced for axis in axes)
    is_short = axes[0].extent < (_SHORT_BESIDE_ROWS if is_kept else _SHORT)
    across = _first_long(axes, everything, LANES) if is_short else 0
    columns, others = axes[across], [i for i in everything if i != across]
    strided = [buffer for buffer, stride in enumerate(columns.strides) if stride not in (0, 1, 2)]
    turned = [i for i in others if axes[i].extent >= 8 and any(axes[i].strides[each] == 1 for each in strided)]
    reduced = [i for i in others if axes[i].is_reduced]
    # The elements along a short innermost axis share cache lines, so one tile takes them all.
    short = [0] if across else []
    down = _first_long(axes, reduced or short or turned or others, _WORTH_A_CALL / columns.extent)
    rows, usual = axes[down], min(usual, most)
    if columns.is_reduced and pitch_of(columns.extent) * (rows.extent if reduced else 1) <= most:
        height = rows.extent if reduced else _even(rows.extent, usual // pitch_of(columns.extent))
        return Tiling(axes, down, across, height, columns.extent)
    if reduced and not columns.is_reduced:
        if rows.extent * pitch_of(min(columns.extent, _ROWS_AT_ONCE)) <= most:
            widest = min(max(usual // rows.extent // LANES * LANES, _ROWS_AT_ONCE), STRIP_COLUMNS)
            return Tiling(axes, down, across, rows.extent, _even(columns.extent, widest, LANES))
        # Each tile leaves a line of partial results, so it should have many lines itself.
        widest, usual = STRIP_COLUMNS, min(most, _TURNED_SIDE * min(max(columns.extent, _ROWS_AT_ONCE), STRIP_COLUMNS))
    elif down in short:
        widest = max(usual // rows.extent, LANES)
    elif down in turned:
        widest, usual = _TURNED_SIDE, min(most, _TURNED_SIDE**2)
    else:
        widest = usual
    width = _even(columns.extent, min(widest, usual) // LANES * LANES, LANES)
    height = rows.extent if down in short else _even(rows.extent, usual // pitch_of(width))
    return Tiling(axes, down, across, height, width)
