"""Adding picked elements into a table of a half type. Each element is summed in float32, and rounded once.

A work item is a block, as in `indexing`. A long table cannot be widened whole for a few ids, so there are two ways.
"""

from typing import Any

from xnpy.kernels.cpu.copies import copy_block
from xnpy.kernels.cpu.geometry import IndexedBlocks
from xnpy.kernels.cpu.indexing import Ids, block_at, move_line, move_rows, row_of
from xnpy.kernels.cpu.lanes import workspace
from xnpy.kernels.cpu.language import Data, Int64s, Pointer, Rest, Vec, helper, kernel

_NAMED_ELEMENT = 24
"""Converting an element that an id names costs as much as converting this many in vectors."""


@helper
def _convert_named(
    dst: Pointer,
    dst_step: int,
    dst_stride: int,
    src: Pointer,
    src_step: int,
    src_stride: int,
    ids: Pointer,
    fault: Pointer,
    walk: IndexedBlocks,
    width: int,
) -> None:
    """Copy the elements that a block's ids name. With many ids, it costs less to copy all in vectors."""
    copies_all = walk.along.extent * _NAMED_ELEMENT >= walk.dim
    if copies_all and width == 1:
        copy_block(dst, 0, dst_step, src, 0, src_step, 1, walk.dim)
    elif copies_all and dst_step == width * dst_stride and src_step == width * src_stride:
        copy_block(dst, 0, dst_stride, src, 0, src_stride, 1, walk.dim * width)
    elif copies_all:
        copy_block(dst, dst_step, dst_stride, src, src_step, src_stride, walk.dim, width)
    else:
        for i in range(walk.along.extent):
            for j in range(width):
                row = row_of(ids + (i * walk.along.ids + j * walk.columns.ids), walk.dim, fault)
                if row >= 0:
                    dst[row * dst_step + j * dst_stride] = src[row * src_step + j * src_stride]


@kernel
def add_through_totals(
    start: int,
    stop: int,
    scratch: Pointer,
    table: Data,
    picked: Data,
    ids: Ids,
    fault: Int64s,
    memory: Int64s,
    walk: IndexedBlocks,
    outer: Rest,
) -> None:
    """Keeps a float32 total for each element of the block's part of the table.

    The totals lie in scratch, unless `memory` is given with room for every block's.
    """
    step, stride, totals = walk.step, walk.columns.table, workspace(scratch, table)
    if memory.is_given():
        totals = workspace(memory, table) + start * walk.dim * walk.width
    for number in range(start, stop):
        entries, lines, block_ids, width = block_at(number, table, picked, ids, walk, outer)
        _convert_named(totals, width, 1, entries, step, stride, block_ids, fault, walk, width)
        move_rows("add", totals, width, 1, lines, block_ids, fault, walk, walk.along.extent, width)
        _convert_named(entries, step, stride, totals, width, 1, block_ids, fault, walk, width)


@helper
def _chain(rows: Pointer, following: Pointer, firsts: Pointer, count: int) -> None:
    """Link each id to the next whose row has the same hash, so duplicates share a chain. `firsts` is work space."""
    for i in range(count):
        firsts[i] = count
    for i in range(count - 1, -1, -1):
        bucket = _scrambled(rows[i]) % count
        following[i], firsts[bucket] = firsts[bucket], i


def _scrambled(row: Vec) -> Any:
    """A hash under which evenly spaced rows do not share a chain."""
    return (row.to("uint64") * 0x9E3779B97F4A7C15 >> 32).to("int64")


@kernel
def add_by_chains(
    start: int,
    stop: int,
    scratch: Pointer,
    table: Data,
    picked: Data,
    ids: Ids,
    fault: Int64s,
    memory: Int64s,
    walk: IndexedBlocks,
    outer: Rest,
) -> None:
    """Finds all the ids that name a row, and then sums that row, so it needs totals for only one.

    A block's columns must share their ids. It takes 3 words of `memory` for each id.
    """
    along, columns, count = walk.along, walk.columns, walk.along.extent
    totals, rows = workspace(scratch, table), memory + start * 3 * count
    following = rows + count
    for number in range(start, stop):
        entries, lines, block_ids, width = block_at(number, table, picked, ids, walk, outer)
        for i in range(count):
            rows[i] = row_of(block_ids + i * along.ids, walk.dim, fault)
        _chain(rows, following, following + count, count)
        for i in range(count):
            row, term = rows[i], i
            if row < 0:
                continue
            entry = entries + row * walk.step
            move_line("gather", entry, columns.table, totals, 1, width)
            while term < count:
                if rows[term] == row:
                    rows[term] = -1
                    move_line("add", totals, 1, lines + term * along.picked, columns.picked, width)
                term = following[term]
            move_line("set", entry, columns.table, totals, 1, width)
