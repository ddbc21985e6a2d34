"""Matrix products: two kernels that stream a weight past a few rows, and a tiled one for the rest."""

from xnpy.kernels.cpu.copies import copy_block
from xnpy.kernels.cpu.geometry import Product
from xnpy.kernels.cpu.lanes import Sums, fma, splat, workspace
from xnpy.kernels.cpu.language import Data, Pointer, Rest, Vec, kernel
from xnpy.kernels.cpu.pairs import goes_in_pairs, multiply_tile_in_pairs, pack_lhs_in_pairs
from xnpy.kernels.cpu.panels import LHS_PITCH, multiply_tile, pad_rows, tile_spaces
from xnpy.kernels.cpu.streams import add_double_dots, add_last_dots, at_each, four_apart, start_streams, store_sums
from xnpy.kernels.cpu.target import LANES, STRIP_COLUMNS, SUMS_PITCH, TILE_DEPTH
from xnpy.kernels.cpu.walks import run_after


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
    deepest = 2 * TILE_DEPTH if goes_in_pairs(lhs) else TILE_DEPTH
    for item in range(start, stop):
        batch, i, j = item // (down * across), item % down * height, item // down % across * width
        rows, columns = min(height, m - i), min(width, n - j)
        pad_rows(packed, rows)
        may_underflow = False
        for p in range(0, k, deepest):
            depth = min(deepest, k - p)
            left = lhs + (batch * lhs_batch + i * lhs_row + p * lhs_column)
            right = rhs + (batch * rhs_batch + p * rhs_row + j * rhs_column)
            following = right + (depth * rhs_row if p + depth < k else columns * rhs_column - p * rhs_row)
            if goes_in_pairs(lhs):
                pairs = pack_lhs_in_pairs(packed, left, lhs_row, lhs_column, rows, depth)
                may_underflow = multiply_tile_in_pairs(
                    sums, pairs, panel, right, rhs_row, rhs_column, columns, depth, p == 0, following, may_underflow
                )
            else:
                copy_block(packed, LHS_PITCH, 1, left, lhs_row, lhs_column, rows, depth)
                multiply_tile(sums, packed, panel, right, rhs_row, rhs_column, rows, columns, depth, p == 0, following)
        if is_fused:
            run_after(after, batch, i, j, rows, columns, scratch)
        else:
            corner = dst + (batch * dst_batch + i * dst_row + j * dst_column)
            copy_block(corner, dst_row, dst_column, sums, SUMS_PITCH, 1, rows, columns)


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


def _four_from(x: Pointer, stride: int) -> tuple[Vec, ...]:
    return tuple(x[i * stride] for i in range(4))


def _add_scaled(total: Vec, rows: Pointer, pitch: int, factors: tuple[Vec, ...]) -> Vec:
    """Add the rows times their factors. It prefetches the next rows, as a strip is too short for the hardware to."""
    for i, factor in enumerate(factors):
        (rows + (i + len(factors)) * pitch).prefetch()
        total = fma((rows + i * pitch).load(), factor, total)
    return total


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
            # A narrow strip does not repay keeping the factors in registers.
            whole = count & -LANES if top + 4 <= k and count > 2 * LANES else 0
            for i in range(m):
                x, totals = lhs + (batch * lhs_batch + i * lhs_row), sums + i * STRIP_COLUMNS
                if whole:
                    factors = _four_from(x + top * lhs_column, lhs_column)
                    for j in range(0, whole, LANES):
                        total = (totals + j).load() if top else splat(dst, 0)
                        (totals + j).store(_add_scaled(total, weights + (top * rhs_row + j), rhs_row, factors))
                for j in range(whole, count, LANES):
                    total = (totals + j).load() if top else splat(dst, 0)
                    for p in range(top, min(top + 4, k)):
                        total = fma((weights + (p * rhs_row + j)).load_part(count - j), x[p * lhs_column], total)
                    (totals + j).store(total)
        for i in range(m):
            y = dst + (batch * dst_batch + i * dst_row + left * dst_column)
            for j in range(0, count, LANES):
                (y + j * dst_column).store_part(count - j, (sums + (i * STRIP_COLUMNS + j)).load(), dst_column)
