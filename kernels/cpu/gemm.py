"""Matrix products: two kernels that stream a weight past a few rows, and a tiled one for the rest."""

import functools
from typing import TypeAlias

from xnpy.kernels.cpu.copies import copy_block
from xnpy.kernels.cpu.geometry import Product
from xnpy.kernels.cpu.lanes import fma, load, load_all, splat, store_all, store_strided, workspace
from xnpy.kernels.cpu.language import Data, Pointer, Vec, choose, constant, helper, kernel, target
from xnpy.kernels.cpu.streams import at_each, four_apart, start_streams, store_sums
from xnpy.kernels.cpu.target import AHEAD_BYTES, LANES, LINE_BYTES, STRIP_COLUMNS, TILE_COLUMNS, TILE_DEPTH, TILE_ROWS

Sums: TypeAlias = tuple[Vec, ...]

_UNROLLED = 4

# Padded, or rows a power of two apart would share cache sets.
LHS_PITCH = TILE_DEPTH + LANES
SUMS_PITCH = TILE_COLUMNS + LANES


def tile_spaces(scratch: Pointer, like: Pointer) -> tuple[Pointer, Pointer, Pointer]:
    """Where a tile's sums, its packed lhs and its packed rhs go."""
    sums = workspace(scratch, like)
    return sums, sums + TILE_ROWS * SUMS_PITCH, sums + TILE_ROWS * (SUMS_PITCH + LHS_PITCH)


def panel_columns(like: Pointer) -> int:
    return target().panel_columns if like.compute == "float32" else LANES


def _read_sums(sums: Pointer, fresh: bool) -> Sums:
    zero = constant(0, sums.dtype, panel_columns(sums))
    rows = (sums + row * SUMS_PITCH for row in range(target().panel_rows))
    return tuple(choose(fresh, lambda: zero, functools.partial(row.load, zero.lanes)) for row in rows)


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
def multiply_panel(
    sums: Pointer, lhs: Pointer, rhs: Pointer, rhs_rows: int | Pointer, rows: int, depth: int, fresh: bool
) -> None:
    """sums += lhs (rows, depth) @ rhs (depth, `panel_columns`), or = if `fresh`.

    Rows are rounded up, into `pad_rows`. `rhs_rows` is the distance between the rows of rhs, or a table of where each
    starts.
    """
    whole = depth - depth % _UNROLLED
    for top in range(0, rows, target().panel_rows):
        totals, left = _read_sums(sums + top * SUMS_PITCH, fresh), lhs + top * LHS_PITCH
        for p in range(0, whole, _UNROLLED):
            totals = _add_outer_products(totals, left, rhs, rhs_rows, p)
        for p in range(whole, depth):
            totals = _add_outer_product(totals, left, rhs, rhs_rows, p)
        _write_sums(sums + top * SUMS_PITCH, totals)


@helper
def pad_rows(lhs: Pointer, rows: int) -> None:
    """Clear the rows that `multiply_panel` reads past the end: leftovers could be subnormal, and those are slow."""
    for i in range(rows * LHS_PITCH, (rows + -rows % target().panel_rows) * LHS_PITCH, LANES):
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
) -> None:
    """A packed lhs times a strided rhs, which is widened into `panel` a few columns at a time."""
    width = panel_columns(sums)
    for j in range(0, columns, width):
        pack_panel(panel, rhs + j * rhs_column, rhs_row, rhs_column, columns - j, depth)
        multiply_panel(sums + j, lhs, panel, width, rows, depth, fresh)


def _first_elements(plan: Product, dst: Pointer, lhs: Pointer, rhs: Pointer) -> tuple[Pointer, Pointer, Pointer]:
    return dst + plan.dst.offset, lhs + plan.lhs.offset, rhs + plan.rhs.offset


@kernel
def tiled(
    start: int, stop: int, scratch: Pointer, dst: Data, lhs: Data, rhs: Data, plan: Product, height: int, width: int
) -> None:
    """A work item is a tile of dst. Its sums stay in scratch until the last of k, and are rounded once."""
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
            multiply_tile(sums, packed, panel, right, rhs_row, rhs_column, rows, columns, depth, p == 0)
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
