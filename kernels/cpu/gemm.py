"""Matrix products: two kernels that stream a weight past a few rows, and a tiled one for the rest."""

import functools
from typing import Any, NamedTuple, TypeAlias

from xnpy.kernels.cpu.copies import copy_block
from xnpy.kernels.cpu.geometry import Product
from xnpy.kernels.cpu.lanes import fma, load, load_all, splat, store_all, store_strided, workspace
from xnpy.kernels.cpu.language import Data, Pointer, Rest, Vec, choose, constant, helper, kernel, target
from xnpy.kernels.cpu.streams import at_each, four_apart, start_streams, store_sums
from xnpy.kernels.cpu.target import (
    AHEAD_BYTES,
    LANES,
    LINE_BYTES,
    STRIP_COLUMNS,
    SUMS_PITCH,
    TILE_DEPTH,
    TILE_ROWS,
    TILE_SUMS,
)
from xnpy.kernels.cpu.walks import run_after

Sums: TypeAlias = tuple[Vec, ...]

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
    """Both in elements."""
    rows: int


def ahead_of(first: Pointer, stride: int, length: int, rows: int) -> Ahead:
    return Ahead(first, stride, length, rows)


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


def _add_outer_product(totals: Sums, lhs: Pointer, rhs: Pointer, rhs_rows: int | Pointer, p: int) -> Sums:
    columns = (rhs + (rhs_rows[p] if isinstance(rhs_rows, Pointer) else rhs_rows * p)).load(totals[0].lanes)
    return tuple(fma(columns, (lhs + p)[row * LHS_PITCH], total) for row, total in enumerate(totals))


def _add_outer_products(totals: Sums, lhs: Pointer, rhs: Pointer, rhs_rows: int | Pointer, p: int) -> Sums:
    for step in range(_UNROLLED):
        totals = _add_outer_product(totals, lhs, rhs, rhs_rows, p + step)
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
) -> None:
    """sums += lhs (rows, depth) @ rhs (depth, `panel_columns`), or = if `fresh`.

    Rows are rounded up, into `pad_rows`. `rhs_rows` is the distance between the rows of rhs, or a table of where each
    starts.
    """
    whole, tall, top = depth - depth % _UNROLLED, target().panel_rows, 0
    row, column, burst = 0, 0, 0
    if ahead is not None:
        # In even bursts, since many misses at once would fill the processor's queue and stall it.
        line, bursts = LINE_BYTES // ahead.first.itemsize, max(rows // tall * (whole // _BETWEEN_BURSTS), 1)
        burst = min((ahead.rows * ((ahead.length + line - 1) // line) + bursts - 1) // bursts, _BETWEEN_BURSTS)
    while _padded(rows) - top >= tall and rows - top > _LAST_ROWS:
        totals, left = _read_sums(sums + top * SUMS_PITCH, tall, fresh), lhs + top * LHS_PITCH
        for first in range(0, whole, _BETWEEN_BURSTS):
            if ahead is not None:
                row, column = _fetch(ahead, row, column, burst)
            for p in range(first, min(first + _BETWEEN_BURSTS, whole), _UNROLLED):
                totals = _add_outer_products(totals, left, rhs, rhs_rows, p)
        for p in range(whole, depth):
            totals = _add_outer_product(totals, left, rhs, rhs_rows, p)
        _write_sums(sums + top * SUMS_PITCH, totals)
        top += tall
    while top < rows:
        last = _read_sums(sums + top * SUMS_PITCH, _LAST_ROWS, fresh)
        for p in range(depth):
            last = _add_outer_product(last, lhs + top * LHS_PITCH, rhs, rhs_rows, p)
        _write_sums(sums + top * SUMS_PITCH, last)
        top += _LAST_ROWS


def _padded(rows: Any) -> Any:
    """Enough for the last panel, whichever height it has."""
    return rows + (_LAST_ROWS - 1)


@helper
def pad_rows(lhs: Pointer, rows: int) -> None:
    """Clear the rows that `multiply_panel` reads past the end: leftovers could be subnormal, and those are slow."""
    for i in range(rows * LHS_PITCH, min(_padded(rows), rows + -rows % target().panel_rows) * LHS_PITCH, LANES):
        store_all(lhs + i, splat(lhs, 0))


@helper
def pack_panel(panel: Pointer, rhs: Pointer, rhs_row: int, rhs_column: int, columns: int, depth: int) -> None:
    """Widen the first `panel_columns` of a strided rhs, with zeros if it has fewer."""
    width = panel_columns(panel)
    if columns < width:
        for i in range(0, depth * width, LANES):
            store_all(panel + i, splat(panel, 0))
    copy_block(panel, width, 1, rhs, rhs_row, rhs_column, depth, min(width, columns))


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
            ahead = (
                ahead_of(first, rhs_column, depth, width) if rhs_row == 1 else ahead_of(first, rhs_row, width, depth)
            )
            multiply_panel(sums + j, lhs, panel, width, rows, depth, fresh, ahead)


def _first_elements(plan: Product, dst: Pointer, lhs: Pointer, rhs: Pointer) -> tuple[Pointer, Pointer, Pointer]:
    return dst + plan.dst.offset, lhs + plan.lhs.offset, rhs + plan.rhs.offset


@kernel
def tiled(
    start: int,
    stop: int,
    scratch: Pointer,
    dst: Data,
    lhs: Data,
    rhs: Data,
    plan: Product,
    height: int,
    width: int,
    after: Rest,
) -> None:
    """A work item is a tile of dst. Its sums stay in scratch until the last of k, and are rounded once.

    Without a dst, the sums go to the table of calls `after`.
    """
    is_fused = not dst.is_given()
    dst, lhs, rhs = _first_elements(plan, dst, lhs, rhs)
    m, n, k = plan.m, plan.n, plan.k
    dst_batch, dst_row, dst_column = plan.dst.strides
    lhs_batch, lhs_row, lhs_column = plan.lhs.strides
    rhs_batch, rhs_row, rhs_column = plan.rhs.strides
    sums, packed, panel = tile_spaces(scratch, dst)
    down, across = (m + height - 1) // height, (n + width - 1) // width
    for item in range(start, stop):
        batch, i, j = item // (down * across), item % down * height, item // down % across * width
        rows, columns = min(height, m - i), min(width, n - j)
        pad_rows(packed, rows)
        for p in range(0, k, TILE_DEPTH):
            depth = min(TILE_DEPTH, k - p)
            left = lhs + (batch * lhs_batch + i * lhs_row + p * lhs_column)
            copy_block(packed, LHS_PITCH, 1, left, lhs_row, lhs_column, rows, depth)
            right = rhs + (batch * rhs_batch + p * rhs_row + j * rhs_column)
            following = right + (depth * rhs_row if p + depth < k else columns * rhs_column - p * rhs_row)
            multiply_tile(sums, packed, panel, right, rhs_row, rhs_column, rows, columns, depth, p == 0, following)
        if is_fused:
            run_after(after, batch, i, j, rows, columns, scratch)
        else:
            corner = dst + (batch * dst_batch + i * dst_row + j * dst_column)
            copy_block(corner, dst_row, dst_column, sums, SUMS_PITCH, 1, rows, columns)


def add_dots(totals: Sums, x: Pointer, columns: tuple[Pointer, ...], p: int) -> Sums:
    terms = (x + p).load()
    return tuple(fma(terms, (column + p).load(), total) for column, total in zip(columns, totals, strict=True))


def add_last_dots(totals: Sums, x: Pointer, columns: tuple[Pointer, ...], p: int, count: int) -> Sums:
    terms = (x + p).load_part(count)
    return tuple(
        fma(terms, (column + p).load_part(count), total) for column, total in zip(columns, totals, strict=True)
    )


def _two_vectors(src: Pointer, partner: Pointer) -> tuple[Vec, Vec]:
    """Their lanes match the partner's. bfloat16 widens fastest as the odd elements and the even ones."""
    if src.itemsize == 1:
        return src.load(2 * LANES).halves()
    if src.dtype != "bfloat16" or partner.dtype != "bfloat16":
        return src.load(), (src + LANES).load()
    pairs = src.viewed("uint32").read(LANES)
    return (pairs << 16).bitcast("float32"), (pairs & 0xFFFF0000).bitcast("float32")


def add_double_dots(totals: Sums, x: Pointer, columns: tuple[Pointer, ...], p: int) -> Sums:
    (first, second), results = _two_vectors(x + p, columns[0]), []
    for column, total in zip(columns, totals, strict=True):
        for line in range(0, 2 * LANES * column.itemsize, LINE_BYTES):
            ((column + p).viewed("uint8") + (AHEAD_BYTES + line)).prefetch()
        low, high = _two_vectors(column + p, x)
        results.append(fma(second, high, fma(first, low, total)))
    return tuple(results)


@kernel
def dots(start: int, stop: int, scratch: Pointer, dst: Data, lhs: Data, rhs: Data, plan: Product, length: int) -> None:
    """Both operands are adjacent along k. A work item is `length` columns of dst, which go four at a time."""
    dst, lhs, rhs = _first_elements(plan, dst, lhs, rhs)
    m, n, k = plan.m, plan.n, plan.k
    dst_batch, dst_row, dst_column = plan.dst.strides
    lhs_batch, lhs_row, _ = plan.lhs.strides
    rhs_batch, _, rhs_column = plan.rhs.strides
    start, stop = start * length, min(stop * length, plan.batch * n)
    zero, whole = splat(dst, 0), k - k % (2 * LANES)
    while start < stop:
        batch, first = start // n, start % n
        last = min(n, first + stop - start) - 1
        quarter, weights = (last - first) // 4 + 1, rhs + batch * rhs_batch
        start_streams(at_each(weights, four_apart(first, quarter, last), rhs_column))
        for j in range(first, first + quarter):
            js = four_apart(j, quarter, last)
            columns = at_each(weights, js, rhs_column)
            for i in range(m):
                x, y = lhs + (batch * lhs_batch + i * lhs_row), dst + (batch * dst_batch + i * dst_row)
                totals: Sums = (zero, zero, zero, zero)
                for p in range(0, whole, 2 * LANES):
                    totals = add_double_dots(totals, x, columns, p)
                for p in range(whole, k, LANES):
                    totals = add_last_dots(totals, x, columns, p, k - p)
                store_sums(at_each(y, js, dst_column), totals)
        start += last + 1 - first


@kernel
def scaled_rows(
    start: int, stop: int, scratch: Pointer, dst: Data, lhs: Data, rhs: Data, plan: Product, width: int
) -> None:
    """rhs is adjacent along n. A work item is a strip of `width` columns, for all of the few rows."""
    dst, lhs, rhs = _first_elements(plan, dst, lhs, rhs)
    m, n, k = plan.m, plan.n, plan.k
    dst_batch, dst_row, dst_column = plan.dst.strides
    lhs_batch, lhs_row, lhs_column = plan.lhs.strides
    rhs_batch, rhs_row, _ = plan.rhs.strides
    sums, strips = workspace(scratch, dst), (n + width - 1) // width
    for item in range(start, stop):
        batch, left = item // strips, item % strips * width
        count, weights = min(width, n - left), rhs + (batch * rhs_batch + left)
        for top in range(0, k, 4):
            for i in range(m):
                x, totals = lhs + (batch * lhs_batch + i * lhs_row), sums + i * STRIP_COLUMNS
                for j in range(0, count, LANES):
                    total = load_all(totals + j) if top else splat(dst, 0)
                    for p in range(top, min(top + 4, k)):
                        total = fma(load(weights + (p * rhs_row + j), count - j), x[p * lhs_column], total)
                    store_all(totals + j, total)
        for i in range(m):
            y = dst + (batch * dst_batch + i * dst_row + left * dst_column)
            for j in range(0, count, LANES):
                store_strided(y + j * dst_column, count - j, dst_column, load_all(sums + (i * STRIP_COLUMNS + j)))
