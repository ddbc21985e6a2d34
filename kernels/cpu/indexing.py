"""Indexing kernels. A bad id is skipped, and left in `fault` as (1, id) for the caller to raise.

They work on blocks: the ids along the indexed axis, by a strip of `walk.width` columns. The strips and the `outer` axes
number the blocks. No two blocks share an element, so threads that write different ones never meet at a duplicate id.
"""

from typing import Annotated, Any, TypeAlias

from xnpy.kernels.cpu.copies import copy_block
from xnpy.kernels.cpu.geometry import IndexedBlocks
from xnpy.kernels.cpu.lanes import workspace, wrapping_add
from xnpy.kernels.cpu.language import (
    Chosen,
    Data,
    Int64s,
    Pointer,
    Rest,
    Vec,
    as_vec,
    choose,
    counting,
    helper,
    kernel,
    select,
)
from xnpy.kernels.cpu.target import LANES

_Ids: TypeAlias = Annotated[Pointer, Chosen("ids")]

_NAMED_ELEMENT = 24
"""Converting an element that an id names costs as much as converting this many in vectors."""


def _row(ids: Pointer, dim: int, fault: Pointer) -> Any:
    """The row that the first id names, or -1."""
    id = ids[0].to("int64")
    # From 2**63 on, a uint64 has the bits of a negative number.
    lowest = 0 if ids.dtype == "uint64" else -dim

    def report() -> Vec:
        fault[0], fault[1] = 1, id
        return as_vec(-1)

    return choose((id >= lowest) & (id < dim), lambda: select(id < 0, id + dim, id), report)


@helper
def _block(
    number: int, table: Pointer, picked: Pointer, ids: Pointer, walk: IndexedBlocks, outer: Pointer
) -> tuple[Pointer, Pointer, Pointer, int]:
    """Where a block starts in each operand, and its width."""
    rest, strip = divmod(number, walk.strips) if walk.strips > 1 else (number, 0)
    columns, left = walk.columns, strip * walk.width
    table, picked, ids = table + left * columns.table, picked + left * columns.picked, ids + left * columns.ids
    for axis in range(0, 4 * walk.rank, 4):
        rest, index = divmod(rest, outer[axis]) if rest >= outer[axis] else (0, rest)
        table += index * outer[axis + 1]
        picked += index * outer[axis + 2]
        ids += index * outer[axis + 3]
    return table, picked, ids, min(walk.width, columns.extent - left)


def _move_one(kind: str, entry: Pointer, picked: Pointer) -> None:
    if kind == "gather":
        picked[0] = entry[0]
    else:
        entry[0] = wrapping_add(entry[0], picked[0]) if kind == "add" else picked[0]


def _move_lanes(kind: str, entry: Pointer, picked: Pointer, count: Any) -> None:
    if kind == "gather":
        picked.store_part(count, entry.load_part(count))
    else:
        entry.store_part(
            count, entry.load_part(count) + picked.load_part(count) if kind == "add" else picked.load_part(count)
        )


def _move_line(kind: str, entry: Pointer, entry_stride: Any, picked: Pointer, picked_stride: Any, width: int) -> None:
    """A plain function, as a call would cost a short line more than its elements do."""

    def in_vectors() -> None:
        with counting(0, width, LANES) as j:
            _move_lanes(kind, entry + j, picked + j, width - j)

    def one_by_one() -> None:
        with counting(0, width) as j:
            _move_one(kind, entry + j * entry_stride, picked + j * picked_stride)

    choose(as_vec(entry_stride).equals(1) & as_vec(picked_stride).equals(1), in_vectors, one_by_one)


@helper
def _move_block(
    kind: str,
    table: Pointer,
    step: int,
    stride: int,
    picked: Pointer,
    ids: Pointer,
    fault: Pointer,
    walk: IndexedBlocks,
    count: int,
    width: int,
) -> None:
    """Do "gather", "set" or "add" for `count` ids. The table's rows are `step` apart, and its columns `stride`."""
    along, columns = walk.along, walk.columns
    if width == 1:
        for i in range(count):
            row = _row(ids + i * along.ids, walk.dim, fault)
            if row >= 0:
                _move_one(kind, table + row * step, picked + i * along.picked)
        return
    if columns.ids == 0:
        for i in range(count):
            row = _row(ids + i * along.ids, walk.dim, fault)
            if row >= 0:
                _move_line(kind, table + row * step, stride, picked + i * along.picked, columns.picked, width)
        return
    for i in range(count):
        line, line_ids = picked + i * along.picked, ids + i * along.ids
        if stride == 1 and columns.picked == 1 and columns.ids == 1:
            for j in range(width):
                row = _row(line_ids + j, walk.dim, fault)
                if row >= 0:
                    _move_one(kind, table + (row * step + j), line + j)
            continue
        for j in range(width):
            row = _row(line_ids + j * columns.ids, walk.dim, fault)
            if row >= 0:
                _move_one(kind, table + (row * step + j * stride), line + j * columns.picked)


@kernel
def gather(
    start: int,
    stop: int,
    scratch: Pointer,
    table: Data,
    picked: Data,
    ids: _Ids,
    fault: Int64s,
    walk: IndexedBlocks,
    outer: Rest,
) -> None:
    """A work item is one id of a block."""
    along = walk.along
    number, i = divmod(start, along.extent)
    while start < stop:
        entries, lines, block_ids, width = _block(number, table, picked, ids, walk, outer)
        count, lines, block_ids = (
            min(along.extent - i, stop - start),
            lines + i * along.picked,
            block_ids + i * along.ids,
        )
        _move_block("gather", entries, walk.step, walk.columns.table, lines, block_ids, fault, walk, count, width)
        start, number, i = start + count, number + 1, 0


@kernel
def scatter(
    start: int,
    stop: int,
    scratch: Pointer,
    kind: str,
    table: Data,
    picked: Data,
    ids: _Ids,
    fault: Int64s,
    walk: IndexedBlocks,
    outer: Rest,
) -> None:
    """A work item is a block."""
    count = walk.along.extent
    for number in range(start, stop):
        entries, lines, block_ids, width = _block(number, table, picked, ids, walk, outer)
        _move_block(kind, entries, walk.step, walk.columns.table, lines, block_ids, fault, walk, count, width)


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
                row = _row(ids + (i * walk.along.ids + j * walk.columns.ids), walk.dim, fault)
                if row >= 0:
                    dst[row * dst_step + j * dst_stride] = src[row * src_step + j * src_stride]


@kernel
def add_through_totals(
    start: int,
    stop: int,
    scratch: Pointer,
    table: Data,
    picked: Data,
    ids: _Ids,
    fault: Int64s,
    memory: Int64s,
    walk: IndexedBlocks,
    outer: Rest,
) -> None:
    """Add into a half type and round once, with a float32 for each element of a block's part of the table.

    A work item is a block. Its totals lie in scratch, unless `memory` is given with room for every block's.
    """
    step, stride, totals = walk.step, walk.columns.table, workspace(scratch, table)
    if memory.is_given():
        totals = workspace(memory, table) + start * walk.dim * walk.width
    for number in range(start, stop):
        entries, lines, block_ids, width = _block(number, table, picked, ids, walk, outer)
        _convert_named(totals, width, 1, entries, step, stride, block_ids, fault, walk, width)
        _move_block("add", totals, width, 1, lines, block_ids, fault, walk, walk.along.extent, width)
        _convert_named(entries, step, stride, totals, width, 1, block_ids, fault, walk, width)


@helper
def _chain(rows: Pointer, following: Pointer, firsts: Pointer, count: int) -> None:
    """Link each row to the next that has its hash, which every duplicate has. `firsts` has room for `count` chains."""
    for i in range(count):
        firsts[i] = count
    for i in range(count - 1, -1, -1):
        bucket = _scrambled(rows[i]) % count
        following[i], firsts[bucket] = firsts[bucket], i


def _scrambled(row: Vec) -> Any:
    """So that evenly spaced rows do not share a chain."""
    return (row.to("uint64") * 0x9E3779B97F4A7C15 >> 32).to("int64")


@kernel
def add_by_chains(
    start: int,
    stop: int,
    scratch: Pointer,
    table: Data,
    picked: Data,
    ids: _Ids,
    fault: Int64s,
    memory: Int64s,
    walk: IndexedBlocks,
    outer: Rest,
) -> None:
    """Add into a half type and round once, by finding all the terms of a row first.

    A work item is a block whose columns share their ids. It has 3 words of `memory` for each id.
    """
    along, columns, count = walk.along, walk.columns, walk.along.extent
    totals, rows = workspace(scratch, table), memory + start * 3 * count
    following = rows + count
    for number in range(start, stop):
        entries, lines, block_ids, width = _block(number, table, picked, ids, walk, outer)
        for i in range(count):
            rows[i] = _row(block_ids + i * along.ids, walk.dim, fault)
        _chain(rows, following, following + count, count)
        for i in range(count):
            row, term = rows[i], i
            if row < 0:
                continue
            entry = entries + row * walk.step
            _move_line("gather", entry, columns.table, totals, 1, width)
            while term < count:
                if rows[term] == row:
                    rows[term] = -1
                    _move_line("add", totals, 1, lines + term * along.picked, columns.picked, width)
                term = following[term]
            _move_line("set", entry, columns.table, totals, 1, width)
