"""The indexing ops."""

from typing_extensions import override

from xnpy.backends.accumulate import widened
from xnpy.backends.bits import NAMES, WORDS
from xnpy.backends.cpu.entry import Signature, this_thread
from xnpy.backends.cpu.launch import Kernel, kernel, kernel_of_kind, raise_if_faulted
from xnpy.backends.cpu.memory import CpuStorage
from xnpy.core.backend import Backend
from xnpy.core.errors import bad_id
from xnpy.kernels.cpu.target import STRIP_COLUMNS


def _moving(src: CpuStorage, ids: CpuStorage) -> tuple[Signature, ...]:
    return WORDS[src.dtype], WORDS[src.dtype], NAMES[ids.dtype], "int64", int, int, int


def _adding(src: CpuStorage, ids: CpuStorage) -> tuple[Signature, ...]:
    return NAMES[src.dtype.compute], NAMES[src.dtype], NAMES[ids.dtype], "int64", int, int, int


def _run(
    op: str, chosen: Kernel, buffers: tuple[CpuStorage, ...], outer: int, dim: int, inner: int, id_count: int
) -> None:
    items = outer * (id_count if op in ("gather", "index_select") else -(-inner // STRIP_COLUMNS))
    cycles = outer * id_count * (10 + inner * (0.3 if op.startswith("index") else 4))
    chosen.run(
        items, cycles / items, *[each.byte_offset for each in buffers], this_thread.fault.address, dim, inner, id_count
    )
    raise_if_faulted(lambda id: bad_id(op, id, dim))


class IndexingOps(Backend[CpuStorage]):
    @override
    def gather(
        self, dst: CpuStorage, src: CpuStorage, ids: CpuStorage, /, *, outer: int, dim: int, inner: int, id_count: int
    ) -> None:
        _run("gather", kernel("indexing.gather", *_moving(src, ids)), (dst, src, ids), outer, dim, inner, id_count)

    @override
    def index_select(
        self, dst: CpuStorage, src: CpuStorage, ids: CpuStorage, /, *, outer: int, dim: int, inner: int, id_count: int
    ) -> None:
        _run(
            "index_select",
            kernel("indexing.index_select", *_moving(src, ids)),
            (dst, src, ids),
            outer,
            dim,
            inner,
            id_count,
        )

    @override
    def scatter_set(
        self, dst: CpuStorage, src: CpuStorage, ids: CpuStorage, /, *, outer: int, dim: int, inner: int, id_count: int
    ) -> None:
        scatter = kernel_of_kind("indexing.scatter", "set", *_moving(src, ids))
        _run("scatter_set", scatter, (dst, src, ids), outer, dim, inner, id_count)

    @override
    def scatter_add(
        self, dst: CpuStorage, src: CpuStorage, ids: CpuStorage, /, *, outer: int, dim: int, inner: int, id_count: int
    ) -> None:
        scatter = kernel_of_kind("indexing.scatter", "add", *_adding(src, ids))
        with widened(self, dst, outer * dim * inner) as totals:
            _run("scatter_add", scatter, (totals, src, ids), outer, dim, inner, id_count)

    @override
    def index_add(
        self, dst: CpuStorage, src: CpuStorage, ids: CpuStorage, /, *, outer: int, dim: int, inner: int, id_count: int
    ) -> None:
        with widened(self, dst, outer * dim * inner) as totals:
            _run(
                "index_add",
                kernel("indexing.index_add", *_adding(src, ids)),
                (totals, src, ids),
                outer,
                dim,
                inner,
                id_count,
            )
