"""The inner loops of every tiled product: a packed lhs times a panel, which is a few columns of rhs."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

from xnpy.kernels.cpu.copies import copy_block
from xnpy.kernels.cpu.lanes import Sums, fma, splat, workspace
from xnpy.kernels.cpu.language import Pointer, Vec, choose, constant, helper, target
from xnpy.kernels.cpu.target import LANES, LINE_BYTES, SUMS_PITCH, TILE_DEPTH, TILE_ROWS, TILE_SUMS

MultiplyAdd: TypeAlias = Callable[[Vec, Vec, Vec], Vec]
"""Takes a row of a panel, one element of lhs, and the sums."""

_UNROLLED = 4
_BETWEEN_BURSTS = 16
"""The steps along k from one round of prefetches to the next."""
_LAST_ROWS = 4
"""The rows that are left over from whole panels go this many at a time."""

LHS_PITCH = TILE_DEPTH + LANES


class Ahead(NamedTuple):
    """Rows of memory that are needed next. Fetching them during a product hides the wait for a weight."""

    first: Pointer
    stride: int
    length: int
    """The distance between the rows and their length, in elements."""
    rows: int


def tile_spaces(scratch: Pointer, like: Pointer) -> tuple[Pointer, Pointer, Pointer]:
    """Where a tile's sums, its packed lhs and its packed rhs go."""
    sums = workspace(scratch, like)
    return sums, sums + TILE_SUMS, sums + (TILE_SUMS + TILE_ROWS * LHS_PITCH)


def panel_columns(like: Pointer) -> int:
    return target().panel_columns if like.compute == "float32" else LANES


def _read_sums(sums: Pointer, rows: int, fresh: bool) -> Sums:
    zero = constant(0, sums.dtype, panel_columns(sums))
    starts = (sums + row * SUMS_PITCH for row in range(rows))
    return tuple(choose(fresh, lambda: zero, functools.partial(start.load, zero.lanes)) for start in starts)


def _add_outer_products(
    totals: Sums, lhs: Pointer, rhs: Pointer, rhs_rows: int | Pointer, first: int, count: int, add: MultiplyAdd
) -> Sums:
    for p in (first + step for step in range(count)):
        columns = (rhs + (rhs_rows[p] if isinstance(rhs_rows, Pointer) else rhs_rows * p)).load(totals[0].lanes)
        totals = tuple(add(columns, (lhs + p)[row * LHS_PITCH], total) for row, total in enumerate(totals))
    return totals


def _write_sums(sums: Pointer, totals: Sums) -> None:
    for row, total in enumerate(totals):
        (sums + row * SUMS_PITCH).store(total)


@helper
def _fetch(ahead: Ahead, row: int, column: int, lines: int) -> tuple[int, int]:
    """Prefetch up to `lines` cache lines from (row, column) on, and say where to go on."""
    line = LINE_BYTES // ahead.first.itemsize
    while lines > 0 and row < ahead.rows:
        (ahead.first + (row * ahead.stride + column)).prefetch()
        row, column = (row, column + line) if column + line < ahead.length else (row + 1, 0)
        lines -= 1
    return row, column


@helper
def multiply_panel(
    sums: Pointer,
    lhs: Pointer,
    rhs: Pointer,
    rhs_rows: int | Pointer,
    rows: int,
    depth: int,
    fresh: bool,
    ahead: Ahead | None = None,
    add: MultiplyAdd = fma,
) -> None:
    """sums += lhs (rows, depth) @ rhs (depth, `panel_columns`), or = if `fresh`.

    It may run over a few more rows, which `pad_rows` clears. `rhs_rows` is the distance between the rows of rhs, or a
    table of where each starts.
    """
    whole, tall, top = depth - depth % _UNROLLED, target().panel_rows, 0
    row, column, burst = 0, 0, 0
    if ahead is not None:
        # The prefetches go in even bursts, since many misses at once would fill the processor's queue and stall it.
        line, bursts = LINE_BYTES // ahead.first.itemsize, max(rows // tall * (whole // _BETWEEN_BURSTS), 1)
        burst = min((ahead.rows * ((ahead.length + line - 1) // line) + bursts - 1) // bursts, _BETWEEN_BURSTS)
    while _padded(rows) - top >= tall and rows - top > _LAST_ROWS:
        totals, left = _read_sums(sums + top * SUMS_PITCH, tall, fresh), lhs + top * LHS_PITCH
        for first in range(0, whole, _BETWEEN_BURSTS):
            if ahead is not None:
                row, column = _fetch(ahead, row, column, burst)
            for p in range(first, min(first + _BETWEEN_BURSTS, whole), _UNROLLED):
                totals = _add_outer_products(totals, left, rhs, rhs_rows, p, _UNROLLED, add)
        for p in range(whole, depth):
            totals = _add_outer_products(totals, left, rhs, rhs_rows, p, 1, add)
        _write_sums(sums + top * SUMS_PITCH, totals)
        top += tall
    while top < rows:
        last = _read_sums(sums + top * SUMS_PITCH, _LAST_ROWS, fresh)
        for p in range(depth):
            last = _add_outer_products(last, lhs + top * LHS_PITCH, rhs, rhs_rows, p, 1, add)
        _write_sums(sums + top * SUMS_PITCH, last)
        top += _LAST_ROWS


def _padded(rows: Any) -> Any:
    """The most rows that `multiply_panel` may run over."""
    return rows + (_LAST_ROWS - 1)


@helper
def pad_rows(lhs: Pointer, rows: int) -> None:
    """Clear the rows that `multiply_panel` reads past the end: leftovers could be subnormal, and those are slow."""
    for i in range(rows * LHS_PITCH, min(_padded(rows), rows + -rows % target().panel_rows) * LHS_PITCH, LANES):
        (lhs + i).store(splat(lhs, 0))


@helper
def pack_panel(panel: Pointer, rhs: Pointer, rhs_row: int, rhs_column: int, columns: int, depth: int) -> None:
    """Widen the first `panel_columns` of a strided rhs, with zeros if it has fewer."""
    width = panel_columns(panel)
    if columns < width:
        for i in range(0, depth * width, LANES):
            (panel + i).store(splat(panel, 0))
    copy_block(panel, width, 1, rhs, rhs_row, rhs_column, depth, min(width, columns))


@helper
def panel_ahead(rhs: Pointer, rhs_row: int, rhs_column: int, depth: int) -> Ahead:
    width = panel_columns(rhs)
    return Ahead(rhs, rhs_column, depth, width) if rhs_row == 1 else Ahead(rhs, rhs_row, width, depth)


@helper
def multiply_tile(
    sums: Pointer,
    lhs: Pointer,
    panel: Pointer,
    rhs: Pointer,
    rhs_row: int,
    rhs_column: int,
    rows: int,
    columns: int,
    depth: int,
    fresh: bool,
    following: Pointer | None = None,
) -> None:
    """A packed lhs times a strided rhs, which is widened into `panel` a few columns at a time.

    `following` is where the next call's rhs begins. With it, each panel is fetched during the one before.
    """
    width = panel_columns(sums)
    for j in range(0, columns, width):
        pack_panel(panel, rhs + j * rhs_column, rhs_row, rhs_column, columns - j, depth)
        if following is None:
            multiply_panel(sums + j, lhs, panel, width, rows, depth, fresh)
        else:
            first = rhs + (j + width) * rhs_column if j + width < columns else following
            ahead = panel_ahead(first, rhs_row, rhs_column, depth)
            multiply_panel(sums + j, lhs, panel, width, rows, depth, fresh, ahead)
