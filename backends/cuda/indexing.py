"""The indexing ops."""

from typing import Final

from typing_extensions import override

from xnpy.backends.accumulate import widened
from xnpy.backends.bits import NAMES, WORDS
from xnpy.backends.cuda.arguments import Struct
from xnpy.backends.cuda.faults import OP_CODES
from xnpy.backends.cuda.launch import (
    INTEGERS,
    NUMBERS,
    PACK_BYTES,
    WIDTHS,
    Template,
    each,
    grid_for,
    threads_and_turns,
    windows_per_row,
)
from xnpy.backends.cuda.memory import CudaOps, CudaStorage
from xnpy.backends.cuda.stream import Stream

_INDEX_SELECT: Final = Template("indexing.cu", "index_select", each(WIDTHS, INTEGERS))
_GATHER: Final = Template("indexing.cu", "gather", each(WIDTHS, INTEGERS))
_SCATTER_SET: Final = Template("indexing.cu", "scatter_set", each(WIDTHS, INTEGERS))
_SETTLE_DUPLICATES: Final = Template("indexing.cu", "settle_duplicates", each(WIDTHS, INTEGERS))
_SCATTER_ADD: Final = Template("indexing.cu", "scatter_add", each(NUMBERS, INTEGERS))
_PLAN: Final = Struct("indexing.cu", "Indexing")


def _by_element(
    stream: Stream,
    op: str,
    template: Template,
    dst: CudaStorage,
    src: CudaStorage,
    ids: CudaStorage,
    outer: int,
    dim: int,
    inner: int,
    id_count: int,
) -> None:
    total = outer * id_count * inner
    instance = (NAMES if template is _SCATTER_ADD else WORDS)[src.dtype], NAMES[ids.dtype]
    plan = _PLAN.of(
        fault=stream.fault_address(),
        op=OP_CODES[op],
        total=total,
        dim=dim,
        inner=inner,
        id_count=id_count,
        shares_ids=op.startswith("index"),
    )
    template.launch(
        stream, instance, grid_for(total), dst=dst.byte_offset, src=src.byte_offset, ids=ids.byte_offset, plan=plan
    )


class IndexingOps(CudaOps):
    @override
    def gather(
        self,
        dst: CudaStorage,
        src: CudaStorage,
        ids: CudaStorage,
        /,
        *,
        outer: int,
        dim: int,
        inner: int,
        id_count: int,
    ) -> None:
        _by_element(self._stream, "gather", _GATHER, dst, src, ids, outer, dim, inner, id_count)

    @override
    def index_select(
        self,
        dst: CudaStorage,
        src: CudaStorage,
        ids: CudaStorage,
        /,
        *,
        outer: int,
        dim: int,
        inner: int,
        id_count: int,
    ) -> None:
        stream, size = self._stream, dst.dtype.itemsize
        if inner * size < PACK_BYTES:
            _by_element(stream, "index_select", _GATHER, dst, src, ids, outer, dim, inner, id_count)
            return
        threads, turns = threads_and_turns(windows_per_row(dst.byte_offset, size, inner, inner))
        total = outer * id_count * threads
        plan = _PLAN.of(
            fault=stream.fault_address(),
            op=OP_CODES["index_select"],
            total=total,
            dim=dim,
            inner=inner,
            id_count=id_count,
            shares_ids=True,
        )
        _INDEX_SELECT.launch(
            stream,
            (WORDS[dst.dtype], NAMES[ids.dtype]),
            grid_for(total),
            dst=dst.byte_offset,
            src=src.byte_offset,
            ids=ids.byte_offset,
            threads=threads,
            turns=turns,
            plan=plan,
        )

    @override
    def scatter_set(
        self,
        dst: CudaStorage,
        src: CudaStorage,
        ids: CudaStorage,
        /,
        *,
        outer: int,
        dim: int,
        inner: int,
        id_count: int,
    ) -> None:
        _by_element(self._stream, "scatter_set", _SCATTER_SET, dst, src, ids, outer, dim, inner, id_count)
        if id_count > 1:
            _by_element(self._stream, "scatter_set", _SETTLE_DUPLICATES, dst, src, ids, outer, dim, inner, id_count)

    @override
    def scatter_add(
        self,
        dst: CudaStorage,
        src: CudaStorage,
        ids: CudaStorage,
        /,
        *,
        outer: int,
        dim: int,
        inner: int,
        id_count: int,
    ) -> None:
        with widened(self, dst, outer * dim * inner) as totals:
            _by_element(self._stream, "scatter_add", _SCATTER_ADD, totals, src, ids, outer, dim, inner, id_count)

    @override
    def index_add(
        self,
        dst: CudaStorage,
        src: CudaStorage,
        ids: CudaStorage,
        /,
        *,
        outer: int,
        dim: int,
        inner: int,
        id_count: int,
    ) -> None:
        with widened(self, dst, outer * dim * inner) as totals:
            _by_element(self._stream, "index_add", _SCATTER_ADD, totals, src, ids, outer, dim, inner, id_count)
