"""Copying several parts into one buffer."""

from xnpy.kernels.cpu.copies import move_block
from xnpy.kernels.cpu.language import Data, Pointer, Rest, counting, helper, kernel, pointer_at

_NARROW = 4
"""Rows up to this long are copied an element at a time, with no loop along them."""


def _copy_narrow(dst: Pointer, src: Pointer, axes: Pointer, rows: int, columns: int) -> None:
    dst_column, src_column, dst_row, src_row = axes[1], axes[2], axes[4], axes[5]
    with counting(0, rows) as i:
        for j in range(columns):
            dst[i * dst_row + j * dst_column] = src[i * src_row + j * src_column]


@helper
def _copy_rows(dst: Pointer, src: Pointer, axes: Pointer, rows: int, columns: int) -> None:
    if columns > _NARROW:
        move_block(dst, axes[4], axes[1], src, axes[5], axes[2], rows, columns)
    elif columns == 4:
        _copy_narrow(dst, src, axes, rows, 4)
    elif columns == 3:
        _copy_narrow(dst, src, axes, rows, 3)
    elif columns == 2:
        _copy_narrow(dst, src, axes, rows, 2)
    else:
        _copy_narrow(dst, src, axes, rows, 1)


@helper
def _copy_pieces(dst: Pointer, src: Pointer, width: int, rank: int, axes: Pointer, first: int, last: int) -> None:
    """Rows are cut into pieces of `width`, which are numbered through the whole part."""
    columns, rows, planes = axes[0], axes[3], axes[6]
    across = (columns + width - 1) // width
    while first < last:
        rest, piece = divmod(first, across)
        rest, row = divmod(rest, rows)
        rest, plane = divmod(rest, planes)
        to, source = dst + piece * width * axes[1], src + piece * width * axes[2]
        for axis in range(9, 3 * rank, 3):
            rest, index = divmod(rest, axes[axis])
            to += index * axes[axis + 1]
            source += index * axes[axis + 2]
        while first < last and plane < planes:
            count, length = min(rows - row, last - first) if across == 1 else 1, min(width, columns - piece * width)
            _copy_rows(
                to + (row * axes[4] + plane * axes[7]), source + (row * axes[5] + plane * axes[8]), axes, count, length
            )
            first, row, plane = first + count, 0, plane + 1 if across == 1 else planes


@kernel
def assemble(start: int, stop: int, scratch: Pointer, dst: Data, shares: int, table: Rest) -> None:
    """A work item is one of `shares` equal shares of every part, so parts that lie side by side meet in the cache.

    The table starts with the place in it of the buffers' addresses, which end it. Between those, each part has: the
    number of its pieces, their width, its source's number, its offsets in dst and in that, its rank of at least 3, and
    each axis as (extent, dst's stride, the source's stride), the innermost first.
    """
    addresses = table + table[0]
    for share in range(start, stop):
        at = 1
        while at < table[0]:
            part = table + at
            each, spare = divmod(part[0], shares)
            first, last = share * each + share * spare // shares, (share + 1) * each + (share + 1) * spare // shares
            src = pointer_at(addresses[part[2]], dst.dtype)
            _copy_pieces(dst + part[3], src + part[4], part[1], part[5], part + 6, first, last)
            at += 6 + 3 * part[5]
