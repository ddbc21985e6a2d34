"""Indexing kernels. A bad id is skipped, and left in `fault` as (1, id) for the caller to raise."""

from typing import Annotated, Any, TypeAlias

from xnpy.kernels.cpu.lanes import load, store, wrapping_add
from xnpy.kernels.cpu.language import Chosen, Data, Int64s, Pointer, Result, Vec, as_vec, choose, kernel, select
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
