"""Indexing kernels. A bad id is skipped, and left in `fault` as (1, id) for the caller to raise.

They work on blocks: the ids along the indexed axis, by a strip of `walk.width` columns. The strips and the `outer` axes
number the blocks. No two blocks share an element, so threads that write different ones never meet at a duplicate id.
"""

from typing import Annotated, Any, TypeAlias

from xnpy.kernels.cpu.geometry import IndexedBlocks
from xnpy.kernels.cpu.lanes import wrapping_add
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

Ids: TypeAlias = Annotated[Pointer, Chosen("ids")]


def row_of(ids: Pointer, dim: int, fault: Pointer) -> Any:
    """The row that the first id names. A bad id is reported, and gives -1."""
    id = ids[0].to("int64")
    # From 2**63 on, a uint64 has the bits of a negative number.
    lowest = 0 if ids.dtype == "uint64" else -dim

    def report() -> Vec:
        fault[0], fault[1] = 1, id
        return as_vec(-1)

    return choose((id >= lowest) & (id < dim), lambda: select(id < 0, id + dim, id), report)


@helper
def block_at(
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


def move_line(kind: str, entry: Pointer, entry_stride: Any, picked: Pointer, picked_stride: Any, width: int) -> None:
    """Move `width` elements. This is no helper, as a call would cost a short line more than its elements do."""

    def in_vectors() -> None:
        with counting(0, width, LANES) as j:
            _move_lanes(kind, entry + j, picked + j, width - j)

    def one_by_one() -> None:
        with counting(0, width) as j:
            _move_one(kind, entry + j * entry_stride, picked + j * picked_stride)

    choose(as_vec(entry_stride).equals(1) & as_vec(picked_stride).equals(1), in_vectors, one_by_one)


@helper
def move_rows(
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
            row = row_of(ids + i * along.ids, walk.dim, fault)
            if row >= 0:
                _move_one(kind, table + row * step, picked + i * along.picked)
        return
    if columns.ids == 0:
        for i in range(count):
            row = row_of(ids + i * along.ids, walk.dim, fault)
            if row >= 0:
                move_line(kind, table + row * step, stride, picked + i * along.picked, columns.picked, width)
        return
    for i in range(count):
        line, line_ids = picked + i * along.picked, ids + i * along.ids
        if stride == 1 and columns.picked == 1 and columns.ids == 1:
            for j in range(width):
                row = row_of(line_ids + j, walk.dim, fault)
                if row >= 0:
                    _move_one(kind, table + (row * step + j), line + j)
            continue
        for j in range(width):
            row = row_of(line_ids + j * columns.ids, walk.dim, fault)
            if row >= 0:
                _move_one(kind, table + (row * step + j * stride), line + j * columns.picked)


@kernel
def gather(
    start: int,
    stop: int,
    scratch: Pointer,
    table: Data,
    picked: Data,
    ids: Ids,
    fault: Int64s,
    walk: IndexedBlocks,
    outer: Rest,
) -> None:
    """A work item is one id of a block."""
    along = walk.along
    number, i = divmod(start, along.extent)
    while start < stop:
        entries, lines, block_ids, width = block_at(number, table, picked, ids, walk, outer)
        count = min(along.extent - i, stop - start)
        lines, block_ids = lines + i * along.picked, block_ids + i * along.ids
        move_rows("gather", entries, walk.step, walk.columns.table, lines, block_ids, fault, walk, count, width)
        start, number, i = start + count, number + 1, 0


@kernel
def scatter(
    start: int,
    stop: int,
    scratch: Pointer,
    kind: str,
    table: Data,
    picked: Data,
    ids: Ids,
    fault: Int64s,
    walk: IndexedBlocks,
    outer: Rest,
) -> None:
    """A work item is a block."""
    count = walk.along.extent
    for number in range(start, stop):
        entries, lines, block_ids, width = block_at(number, table, picked, ids, walk, outer)
        move_rows(kind, entries, walk.step, walk.columns.table, lines, block_ids, fault, walk, count, width)
