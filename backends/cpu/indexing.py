"""The indexing ops."""

import functools

from typing_extensions import override

from xnpy.backends.accumulate import widened
from xnpy.backends.bits import NAMES, WORDS
from xnpy.backends.cpu.entry import this_thread
from xnpy.backends.cpu.launch import Kernel, kernel, raise_if_faulted
from xnpy.backends.cpu.memory import CpuStorage
from xnpy.core.backend import Backend
from xnpy.core.dtypes import DType
from xnpy.kernels.cpu.target import STRIP_COLUMNS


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
        scatter = _adding("indexing.scatter", src.dtype, ids.dtype, kind="add")
        with widened(self, dst, outer * dim * inner) as totals:
            _run("scatter_add", scatter, (totals, src, ids), outer, dim, inner, id_count)

    @override
    def index_add(
        self, dst: CpuStorage, src: CpuStorage, ids: CpuStorage, /, *, outer: int, dim: int, inner: int, id_count: int
    ) -> None:
        add = _adding("indexing.index_add", src.dtype, ids.dtype)
        with widened(self, dst, outer * dim * inner) as totals:
            _run("index_add", add, (totals, src, ids), outer, dim, inner, id_count)
