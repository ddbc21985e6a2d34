"""The indexing ops."""

from typing import Final

from typing_extensions import override

from xnpy.backends.accumulate import widened
from xnpy.backends.bits import NAMES, WORDS
from xnpy.backends.cuda.faults import OP_CODES
from xnpy.backends.cuda.launch import (
    INTEGERS,
    NUMBERS,
    PACK_BYTES,
    WIDTHS,
    Template,
    blocks_for,
    each,
    threads_and_turns,
    windows_per_row,
)
from xnpy.backends.cuda.memory import CudaOps, CudaStorage
from xnpy.backends.cuda.stream import Stream

_INDEX_SELECT: Final = Template("indexing.cu", "index_select", "5q7q", each(WIDTHS, INTEGERS))
_GATHER: Final = Template("indexing.cu", "gather", "3q7q", each(WIDTHS, INTEGERS))
_SCATTER_SET: Final = Template("indexing.cu", "scatter_set", "3q7q", each(WIDTHS, INTEGERS))
_SETTLE_DUPLICATES: Final = Template("indexing.cu", "settle_duplicates", "3q7q", each(WIDTHS, INTEGERS))
_SCATTER_ADD: Final = Template("indexing.cu", "scatter_add", "3q7q", each(NUMBERS, INTEGERS))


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
    total, instance = (
        outer * id_count * inner,
        ((NAMES if template is _SCATTER_ADD else WORDS)[src.dtype], NAMES[ids.dtype]),
    )
    plan = stream.fault_address(), OP_CODES[op], total, dim, inner, id_count, op.startswith("index")
    template.launch(stream, instance, blocks_for(total), dst.byte_offset, src.byte_offset, ids.byte_offset, *plan)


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
        total, buffers = outer * id_count * threads, (dst.byte_offset, src.byte_offset, ids.byte_offset)
        plan = stream.fault_address(), OP_CODES["index_select"], total, dim, inner, id_count, True
        _INDEX_SELECT.launch(
            stream, (WORDS[dst.dtype], NAMES[ids.dtype]), blocks_for(total), *buffers, threads, turns, *plan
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
