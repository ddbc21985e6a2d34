"""The indexing ops."""

import functools
from typing import Final

from typing_extensions import override

from xnpy.backends.accumulate import widened
from xnpy.backends.bits import NAMES, WORDS
from xnpy.backends.cpu.entry import this_thread
from xnpy.backends.cpu.launch import Kernel, kernel, raise_if_faulted
from xnpy.backends.cpu.memory import CpuStorage
from xnpy.core.backend import Backend
from xnpy.core.dtypes import DType, int64
from xnpy.kernels.cpu.target import STRIP_COLUMNS

_CHAINED_ID: Final = 100
"""Finding the duplicates of an id costs as much as widening and rounding this many elements."""


@functools.cache
def _moving(name: str, dtype: DType, ids: DType, **kind: str) -> Kernel:
    return kernel(name, result=WORDS[dtype], dtype=WORDS[dtype], ids=NAMES[ids], **kind)


@functools.cache
def _adding(name: str, dtype: DType, ids: DType, **kind: str) -> Kernel:
    return kernel(name, result=NAMES[dtype.compute], dtype=NAMES[dtype], ids=NAMES[ids], **kind)


def _run(
    op: str, chosen: Kernel, buffers: tuple[CpuStorage, ...], outer: int, dim: int, inner: int, id_count: int
) -> None:
    items = outer * (id_count if op in ("gather", "index_select") else -(-inner // STRIP_COLUMNS))
    cycles = outer * id_count * (10 + inner * (0.3 if op.startswith("index") else 4))
    dst, src, ids = buffers
    chosen.run(
        items,
        cycles / items,
        dst=dst.byte_offset,
        src=src.byte_offset,
        ids=ids.byte_offset,
        fault=this_thread.fault.address,
        dim=dim,
        inner=inner,
        id_count=id_count,
    )
    raise_if_faulted(op, "ids", ids.dtype, -dim, dim - 1)


def _add(
    op: str, dst: CpuStorage, src: CpuStorage, ids: CpuStorage, outer: int, dim: int, inner: int, id_count: int
) -> None:
    """The terms for an element of a half type are rounded once. Only many ids repay widening all of dst."""
    backend, shares_ids = dst.owner, op == "index_add"
    width = min(inner, STRIP_COLUMNS) if shares_ids else 1
    if not dst.dtype.is_half or id_count * _CHAINED_ID >= dim * width:
        kind = {} if shares_ids else {"kind": "add"}
        add = _adding("indexing.index_add" if shares_ids else "indexing.scatter", src.dtype, ids.dtype, **kind)
        with widened(backend, dst, outer * dim * inner) as totals:
            _run(op, add, (totals, src, ids), outer, dim, inner, id_count)
        return
    items = outer * -(-inner // width)
    memory = backend.alloc_uninit(int64, count=items * 3 * id_count)
    kernel("indexing.add_to_halves", dtype=NAMES[dst.dtype], ids=NAMES[ids.dtype]).run(
        items,
        id_count * (_CHAINED_ID + width),
        dst=dst.byte_offset,
        src=src.byte_offset,
        ids=ids.byte_offset,
        fault=this_thread.fault.address,
        memory=memory.byte_offset,
        dim=dim,
        inner=inner,
        id_count=id_count,
        shares_ids=shares_ids,
    )
    raise_if_faulted(op, "ids", ids.dtype, -dim, dim - 1)


class IndexingOps(Backend[CpuStorage]):
    @override
    def gather(
        self, dst: CpuStorage, src: CpuStorage, ids: CpuStorage, /, *, outer: int, dim: int, inner: int, id_count: int
    ) -> None:
        gather = _moving("indexing.gather", src.dtype, ids.dtype)
        _run("gather", gather, (dst, src, ids), outer, dim, inner, id_count)

    @override
    def index_select(
        self, dst: CpuStorage, src: CpuStorage, ids: CpuStorage, /, *, outer: int, dim: int, inner: int, id_count: int
    ) -> None:
        select = _moving("indexing.index_select", src.dtype, ids.dtype)
        _run("index_select", select, (dst, src, ids), outer, dim, inner, id_count)

    @override
    def scatter_set(
        self, dst: CpuStorage, src: CpuStorage, ids: CpuStorage, /, *, outer: int, dim: int, inner: int, id_count: int
    ) -> None:
        scatter = _moving("indexing.scatter", src.dtype, ids.dtype, kind="set")
        _run("scatter_set", scatter, (dst, src, ids), outer, dim, inner, id_count)

    @override
    def scatter_add(
        self, dst: CpuStorage, src: CpuStorage, ids: CpuStorage, /, *, outer: int, dim: int, inner: int, id_count: int
    ) -> None:
        _add("scatter_add", dst, src, ids, outer, dim, inner, id_count)

    @override
    def index_add(
        self, dst: CpuStorage, src: CpuStorage, ids: CpuStorage, /, *, outer: int, dim: int, inner: int, id_count: int
    ) -> None:
        _add("index_add", dst, src, ids, outer, dim, inner, id_count)
