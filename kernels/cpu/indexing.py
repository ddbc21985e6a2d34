"""Indexing kernels. A bad id is skipped, and left in `fault` as (1, id) for the caller to raise."""

from typing import Annotated, Any, TypeAlias

from xnpy.kernels.cpu.lanes import load, load_all, store, store_all, workspace, wrapping_add
from xnpy.kernels.cpu.language import Chosen, Data, Int64s, Pointer, Result, Vec, as_vec, choose, helper, kernel, select
from xnpy.kernels.cpu.target import LANES, STRIP_COLUMNS

_Ids: TypeAlias = Annotated[Pointer, Chosen("ids")]


def _row(ids: Pointer, dim: int, fault: Pointer) -> Any:
    """The row that the first id names, or -1."""
    id = ids[0].to("int64")
    # From 2**63 on, a uint64 has the bits of a negative number.
    lowest = 0 if ids.dtype == "uint64" else -dim

    def report() -> Vec:
        fault[0], fault[1] = 1, id
        return as_vec(-1)

    return choose((id >= lowest) & (id < dim), lambda: select(id < 0, id + dim, id), report)


@kernel
def index_select(
    start: int,
    stop: int,
    scratch: Pointer,
    dst: Result,
    src: Data,
    ids: _Ids,
    fault: Int64s,
    dim: int,
    inner: int,
    id_count: int,
) -> None:
    """A work item is one row of dst."""
    outer, i = start // id_count, start % id_count
    for item in range(start, stop):
        row = _row(ids + i, dim, fault)
        if row >= 0 and inner == 1:
            dst[item] = src[outer * dim + row]
        elif row >= 0:
            for j in range(0, inner, LANES):
                store(dst + (item * inner + j), inner - j, load(src + ((outer * dim + row) * inner + j), inner - j))
        outer, i = (outer, i + 1) if i + 1 < id_count else (outer + 1, 0)


@kernel
def gather(
    start: int,
    stop: int,
    scratch: Pointer,
    dst: Result,
    src: Data,
    ids: _Ids,
    fault: Int64s,
    dim: int,
    inner: int,
    id_count: int,
) -> None:
    """A work item is one row of dst."""
    outer, i = start // id_count, start % id_count
    for item in range(start, stop):
        for j in range(inner):
            row = _row(ids + (item * inner + j), dim, fault)
            if row >= 0:
                dst[item * inner + j] = src[(outer * dim + row) * inner + j]
        outer, i = (outer, i + 1) if i + 1 < id_count else (outer + 1, 0)


@kernel
def scatter(
    start: int,
    stop: int,
    scratch: Pointer,
    kind: str,
    dst: Result,
    src: Data,
    ids: _Ids,
    fault: Int64s,
    dim: int,
    inner: int,
    id_count: int,
) -> None:
    """A work item is a strip of the columns of one outer index, so no two threads meet at a duplicate id."""
    strips = (inner + STRIP_COLUMNS - 1) // STRIP_COLUMNS
    for item in range(start, stop):
        outer, left = item // strips, item % strips * STRIP_COLUMNS
        for i in range(outer * id_count, (outer + 1) * id_count):
            for j in range(left, min(left + STRIP_COLUMNS, inner)):
                row = _row(ids + (i * inner + j), dim, fault)
                if row >= 0:
                    to = dst + ((outer * dim + row) * inner + j)
                    if kind == "add":
                        to[0] = wrapping_add(to[0], src[i * inner + j])
                    else:
                        to[0] = src[i * inner + j]


@kernel
def index_add(
    start: int,
    stop: int,
    scratch: Pointer,
    dst: Result,
    src: Data,
    ids: _Ids,
    fault: Int64s,
    dim: int,
    inner: int,
    id_count: int,
) -> None:
    """Work items are those of `scatter`."""
    strips = (inner + STRIP_COLUMNS - 1) // STRIP_COLUMNS
    for item in range(start, stop):
        outer, left = item // strips, item % strips * STRIP_COLUMNS
        for i in range(id_count):
            row = _row(ids + i, dim, fault)
            to, terms = dst + (outer * dim + row) * inner, src + (outer * id_count + i) * inner
            if row >= 0 and inner == 1:
                to[0] = wrapping_add(to[0], terms[0])
            elif row >= 0:
                for j in range(left, min(left + STRIP_COLUMNS, inner), LANES):
                    store(to + j, inner - j, load(to + j, inner - j) + load(terms + j, inner - j))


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
def add_to_halves(
    start: int,
    stop: int,
    scratch: Pointer,
    dst: Data,
    src: Data,
    ids: _Ids,
    fault: Int64s,
    memory: Int64s,
    dim: int,
    inner: int,
    id_count: int,
    shares_ids: bool,
) -> None:
    """Sum all the terms of a row before rounding it, and touch no other row.

    A work item is a strip of columns that share their ids, or else one column. It has 3 words of `memory` for each id.
    """
    width = STRIP_COLUMNS if shares_ids else 1
    strips, totals, rows = (inner + width - 1) // width, workspace(scratch, dst), memory + start * 3 * id_count
    following = rows + id_count
    for item in range(start, stop):
        outer, left = item // strips, item % strips * width
        count, first = min(width, inner - left), outer * id_count * inner + left
        for i in range(id_count):
            rows[i] = _row(ids + (i if shares_ids else first + i * inner), dim, fault)
        _chain(rows, following, following + id_count, id_count)
        for i in range(id_count):
            row, term = rows[i], i
            if row < 0:
                continue
            to = dst + ((outer * dim + row) * inner + left)
            for j in range(0, count, LANES):
                store_all(totals + j, load(to + j, count - j))
            while term < id_count:
                if rows[term] == row:
                    rows[term] = -1
                    for j in range(0, count, LANES):
                        store_all(totals + j, load_all(totals + j) + load(src + (first + term * inner + j), count - j))
                term = following[term]
            for j in range(0, count, LANES):
                store(to + j, count - j, load_all(totals + j))
