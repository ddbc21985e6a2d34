"""Copies of 2-D blocks, which also pack the operands of products."""

from xnpy.kernels.cpu.lanes import minimum
from xnpy.kernels.cpu.language import Data, Pointer, Rest, Vec, as_vec, counting, helper, kernel
from xnpy.kernels.cpu.target import LANES

_SIDE = 8
_FEW_ROWS = 8
"""Fewer rows cannot be transposed in registers. Single elements then move faster than by gathers and scatters."""


def _row_starts(first: Pointer, stride: int) -> list[Pointer]:
    """A square's rows. Each address comes from the one before, as there are too few registers for all the offsets."""
    starts = [first]
    while len(starts) < _SIDE:
        starts.append(starts[-1] + stride)
    return starts


def _transpose_square(dst: Pointer, dst_stride: int, src: Pointer, src_stride: int) -> None:
    rows = [start.load(_SIDE) for start in _row_starts(src, src_stride)]
    # Interleaving is one instruction within 128 bits, and transposes squares of that size.
    side = min(_SIDE, 128 // rows[0].bits)
    woven = [lane - lane % side + lane % side // 2 + lane % 2 * _SIDE for lane in range(_SIDE)]
    for _ in range(side.bit_length() - 1):
        rows = [
            rows[pick % _SIDE].shuffle([lane + i % 2 * side // 2 for lane in woven], rows[pick % _SIDE + side // 2])
            for i, pick in enumerate(woven)
        ]
    # Each further round exchanges one bit of the row number with the same bit of the lane number.
    for bit in (bit for bit in (2, 4) if bit >= side):
        low = [lane - bit + _SIDE if lane & bit else lane for lane in range(_SIDE)]
        high = [lane + _SIDE if lane & bit else lane + bit for lane in range(_SIDE)]
        rows = [
            rows[i ^ bit].shuffle(high, rows[i]) if i & bit else rows[i].shuffle(low, rows[i ^ bit])
            for i in range(_SIDE)
        ]
    for start, row in zip(_row_starts(dst, dst_stride), rows, strict=True):
        start.store(row)


@helper
def copy_block(
    dst: Pointer, dst_row: int, dst_column: int, src: Pointer, src_row: int, src_column: int, rows: int, columns: int
) -> None:
    """dst[i * dst_row + j * dst_column] = src[i * src_row + j * src_column], converted."""
    if dst_column != 1 and dst_row == 1:
        rows, columns, dst_row, dst_column, src_row, src_column = columns, rows, dst_column, 1, src_column, src_row
    if dst_column == 1 and src_row == 1 and src_column != 1 and min(rows, columns) >= _SIDE:
        # The last square on each side steps back, and writes some elements again.
        for left in range(0, columns, _SIDE):
            j = min(left, columns - _SIDE)
            for top in range(0, rows, _SIDE):
                i = min(top, rows - _SIDE)
                _transpose_square(dst + (i * dst_row + j), dst_row, src + (j * src_column + i), src_column)
        return
    whole = columns - columns % LANES if src_column == dst_column == 1 else 0
    for i in range(rows):
        to, source = dst + i * dst_row, src + i * src_row
        for j in range(0, whole, LANES):
            (to + j).store((source + j).load())
        for j in range(whole, columns, LANES):
            x = (source + j * src_column).load_part(columns - j, src_column)
            (to + j * dst_column).store_part(columns - j, x, dst_column)


@helper
def _copy_rows(dst: Pointer, dst_row: int, src: Pointer, src_row: int, rows: int, columns: int) -> None:
    """`copy_block` for adjacent columns, with less to do for each row."""
    whole = columns - columns % LANES
    for _ in range(rows):
        for j in range(0, whole, LANES):
            (dst + j).store((src + j).load())
        if whole < columns:
            (dst + whole).store_part(columns - whole, (src + whole).load_part(columns - whole))
        dst, src = dst + dst_row, src + src_row


@kernel
def transpose(start: int, stop: int, scratch: Pointer, dst: Data, src: Data, side: int, rank: int, axes: Rest) -> None:
    """A work item is a square tile of the first two `axes`, each (extent, dst's stride, src's stride).

    dst is adjacent along the first and src along the second. The tile passes through scratch, so that both are
    streamed in whole cache lines even when their strides are powers of two.
    """
    columns, src_column, rows, dst_row = axes[0], axes[2], axes[3], axes[4]
    across, down = (columns + side - 1) // side, (rows + side - 1) // side
    tile, pitch = scratch.viewed(dst.dtype), side + LANES
    for item in range(start, stop):
        j, i, rest = item % across * side, item // across % down * side, item // (across * down)
        to, source = dst + (i * dst_row + j), src + (j * src_column + i)
        for axis in range(6, 3 * rank, 3):
            rest, index = divmod(rest, axes[axis])
            to += index * axes[axis + 1]
            source += index * axes[axis + 2]
        height, width = min(side, rows - i), min(side, columns - j)
        copy_block(tile, pitch, 1, source, 1, src_column, height, width)
        _copy_rows(to, dst_row, tile, pitch, height, width)


def _backward_from(src: Pointer) -> Vec:
    return (src + (1 - LANES)).load().shuffle(range(LANES - 1, -1, -1))


def _copy_in_vectors(
    dst: Pointer, dst_row: int, src: Pointer, src_row: int, rows: int, columns: int, lanes: int
) -> None:
    """Copy rows of at least `lanes` elements. A row's last vector steps back over the one before it."""
    with counting(0, rows) as i, counting(0, columns, lanes) as left:
        j = minimum(left, as_vec(columns) - lanes)
        (dst + (i * dst_row + j)).write((src + (i * src_row + j)).read(lanes))


@helper
def move_block(
    dst: Pointer, dst_row: int, dst_column: int, src: Pointer, src_row: int, src_column: int, rows: int, columns: int
) -> None:
    """`copy_block` within one dtype, with faster ways for short and for reversed rows."""
    if dst_column == 1 and src_column == 1 and columns * dst.itemsize >= 32:
        _copy_in_vectors(dst, dst_row, src, src_row, rows, columns, 32 // dst.itemsize)
    elif dst_column == 1 and src_column == 1 and columns * dst.itemsize >= 8:
        _copy_in_vectors(dst, dst_row, src, src_row, rows, columns, 8 // dst.itemsize)
    elif dst_column == 1 and src_column == -1 and columns >= LANES:
        for i in range(rows):
            for left in range(0, columns, LANES):
                j = min(left, columns - LANES)
                (dst + (i * dst_row + j)).store(_backward_from(src + (i * src_row - j)))
    elif rows < _FEW_ROWS and (dst_column != 1 or src_column > 2):
        for i in range(rows):
            to, source = dst + i * dst_row, src + i * src_row
            for j in range(columns):
                to[j * dst_column] = source[j * src_column]
    else:
        copy_block(dst, dst_row, dst_column, src, src_row, src_column, rows, columns)
