"""Tiled bfloat16 products with an instruction that adds two terms to each sum, which doubles their rate.

A pair is two bfloat16 in one uint32. Both operands are packed as pairs along k, and `multiply_panel` takes a pair as it
takes an element. The instruction flushes subnormal operands and sums to 0. So the operands' least exponents are noted,
and from where a tile could meet a subnormal, plain multiply-adds do the same steps.
"""

from typing import Any, NamedTuple, TypeAlias

from xnpy.kernels.cpu.copies import copy_block
from xnpy.kernels.cpu.lanes import fma, minimum, splat
from xnpy.kernels.cpu.language import Pointer, Vec, add_pair_products, constant, helper, target
from xnpy.kernels.cpu.panels import LHS_PITCH, Ahead, multiply_panel, panel_ahead, panel_columns
from xnpy.kernels.cpu.target import LANES, TILE_DEPTH

Size: TypeAlias = tuple[int, int]
"""Rows and columns."""

NO_EXPONENT = 255
"""What counts as the least exponent where there are only zeros, or no numbers."""
_SAFE_EXPONENTS = 2 * (127 + 7) - 126
"""If two biased exponents add up to at least this, even the product of the numbers' last bits is not subnormal. So no
sum of such products is either."""


class PackedRows(NamedTuple):
    """An lhs in pairs."""

    first: Pointer
    rows: int
    least_exponent: int


def goes_in_pairs(operand: Pointer) -> bool:
    return operand.dtype == "bfloat16" and target().has_fast_pair_products


def _add_without_flushing(columns: Vec, factor: Vec, total: Vec) -> Vec:
    """The instruction's steps as plain multiply-adds, in its order, so that the sums have the same bits either way."""
    high = fma((columns & 0xFFFF0000).bitcast("float32"), (factor & 0xFFFF0000).bitcast("float32"), total)
    return fma((columns << 16).bitcast("float32"), (factor << 16).bitcast("float32"), high)


def _joined(lows: Vec, highs: Vec) -> Vec:
    return lows.bitcast("uint32") >> 16 | highs.bitcast("uint32")


def _no_magnitudes() -> Vec:
    return constant(0xFFFF, "uint16", 2 * LANES)


def _lesser_magnitudes(least: Vec, pairs: Vec) -> Vec:
    """Update the least magnitudes other than 0. The shift drops the sign, and subtracting 1 makes zero the largest."""
    return minimum(least, (pairs.bitcast("uint16") << 1) - 1)


def _exponent_of(least: Vec) -> Any:
    return (least.fold(minimum) >> 8).to("int64")


@helper
def _least_exponent(pairs: Pointer, pitch: int, rows: int, count: int) -> int:
    least = _no_magnitudes()
    for row in range(rows):
        for i in range(0, count, LANES):
            least = _lesser_magnitudes(least, (pairs + (row * pitch + i)).load_part(count - i))
    exponent: int = _exponent_of(least)
    return exponent


@helper
def could_underflow(first_exponent: int, second_exponent: int) -> bool:
    return min(first_exponent, second_exponent) == 0 or first_exponent + second_exponent < _SAFE_EXPONENTS


@helper
def join_halves(
    dst: Pointer, dst_pitch: int, src: Pointer, src_pitch: int, size: Size, apart: int, with_partner: Size
) -> int:
    """Pair each bfloat16 of a block, which may be widened, with the one `apart` after it. dst may be src.

    Those outside the corner `with_partner` are paired with 0. Gives the least exponent.
    """
    (rows, count), least = size, _no_magnitudes()
    for row in range(rows):
        to, low = dst + row * dst_pitch, src + row * src_pitch
        partners = with_partner[1] if row < with_partner[0] else 0
        whole = partners & -LANES
        for i in range(0, whole, LANES):
            pairs = _joined((low + i).load(), (low + (apart + i)).load())
            (to + i).store(pairs)
            least = _lesser_magnitudes(least, pairs)
        for i in range(whole, count, LANES):
            pairs = _joined((low + i).load_part(count - i), (low + (apart + i)).load_part(partners - i))
            (to + i).store_part(count - i, pairs)
            least = _lesser_magnitudes(least, pairs)
    exponent: int = _exponent_of(least)
    return exponent


@helper
def multiply_pairs(
    sums: Pointer,
    lhs: PackedRows,
    rhs: Pointer,
    rhs_rows: int | Pointer,
    depth: int,
    fresh: bool,
    ahead: Ahead,
    may_underflow: bool,
) -> None:
    """`multiply_panel`, where `depth` counts pairs."""
    if may_underflow:
        multiply_panel(sums, lhs.first, rhs, rhs_rows, lhs.rows, depth, fresh, ahead, _add_without_flushing)
    else:
        multiply_panel(sums, lhs.first, rhs, rhs_rows, lhs.rows, depth, fresh, ahead, add_pair_products)


@helper
def pack_lhs_in_pairs(space: Pointer, lhs: Pointer, lhs_row: int, lhs_column: int, rows: int, depth: int) -> PackedRows:
    """Pack the lhs, with neighbours along k paired. An odd last one is paired with 0."""
    halves, pairs = space.viewed("uint16"), space.viewed("uint32")
    copy_block(halves, 2 * LHS_PITCH, 1, lhs.viewed("uint16"), lhs_row, lhs_column, rows, depth)
    for row in range(rows * (depth % 2)):
        halves[2 * row * LHS_PITCH + depth] = 0
    return PackedRows(pairs, rows, _least_exponent(pairs, LHS_PITCH, rows, (depth + 1) // 2))


@helper
def _pack_panel(panel: Pointer, rhs: Pointer, rhs_row: int, rhs_column: int, columns: int, depth: int) -> int:
    """Pack a panel of the rhs in the same way. Gives its least exponent."""
    width, pairs = panel_columns(rhs), (depth + 1) // 2
    if columns < width:
        for i in range(0, pairs * width, LANES):
            (panel + i).store(splat(panel, 0))
    columns = min(columns, width)
    if rhs_row == 1 and (rhs_column | depth) % 2 == 0:
        copy_block(panel, width, 1, rhs.viewed("uint32"), 1, rhs_column // 2, pairs, columns)
        return _least_exponent(panel, 0, 1, pairs * width)
    if rhs_column != 1:
        copy = (panel + TILE_DEPTH * width).viewed("bfloat16")
        copy_block(copy.viewed("uint16"), width, 1, rhs.viewed("uint16"), rhs_row, rhs_column, depth, columns)
        rhs, rhs_row = copy, width
    return join_halves(panel, width, rhs, 2 * rhs_row, (pairs, columns), rhs_row, (depth // 2, columns))


@helper
def multiply_tile_in_pairs(
    sums: Pointer,
    lhs: PackedRows,
    space: Pointer,
    rhs: Pointer,
    rhs_row: int,
    rhs_column: int,
    columns: int,
    depth: int,
    fresh: bool,
    following: Pointer,
    may_underflow: bool,
) -> bool:
    """As `multiply_tile`. Says whether the sums may be subnormal now, which the tile's next call must know."""
    width, panel = panel_columns(rhs), space.viewed("uint32")
    for j in range(0, columns, width):
        least_exponent = _pack_panel(panel, rhs + j * rhs_column, rhs_row, rhs_column, columns - j, depth)
        may_underflow = may_underflow or could_underflow(lhs.least_exponent, least_exponent)
        first = rhs + (j + width) * rhs_column if j + width < columns else following
        ahead = panel_ahead(first, rhs_row, rhs_column, depth)
        multiply_pairs(sums + j, lhs, panel, width, (depth + 1) // 2, fresh, ahead, may_underflow)
    return may_underflow
