"""The ops along one axis."""

import functools

from typing_extensions import override

from xnpy.backends.bits import NAMES
from xnpy.backends.cpu.launch import Kernel, kernel, kernel_for, piece_size
from xnpy.backends.cpu.memory import CpuStorage
from xnpy.backends.cpu.threads import pool
from xnpy.core.backend import Backend
from xnpy.core.dtypes import DType, int64
from xnpy.core.kinds import ArgReduceKind, ReduceKind
from xnpy.kernels.cpu.target import LANES, SCRATCH_BYTES, STRIP_COLUMNS


def _run_strips(chosen: Kernel, dst: CpuStorage, src: CpuStorage, outer: int, dim: int, inner: int) -> None:
    width = piece_size(inner, STRIP_COLUMNS, LANES, outer)
    strips, cycles = outer * -(-inner // width), dim * (4 + width / 4)
    chosen.run(strips, cycles, dst=dst.byte_offset, src=src.byte_offset, dim=dim, inner=inner, width=width)


@functools.cache
def _reducer(kind: str, along: str, result: DType, dtype: DType, **choices: int) -> Kernel:
    # A sum or a product of integers has the same bits as int64 and as uint64, so one kernel serves both.
    dtypes = {"result": NAMES[dtype.summed if kind in ("sum", "prod") else result], "dtype": NAMES[dtype]}
    if kind == "prod":
        return Kernel(f"reductions.product_{along}", **dtypes)
    family = "reductions.sum" if kind in ("sum", "mean") else "extremes.extreme"
    return Kernel(f"{family}_{along}", kind=kind, **dtypes, **choices)


def _scanner(kind: str, dtype: DType) -> Kernel:
    return kernel("scans.scan", kind=kind, result=NAMES[dtype.summed], dtype=NAMES[dtype])


def _reduce(kind: str, dst: CpuStorage, src: CpuStorage, outer: int, dim: int, inner: int) -> None:
    if inner == 1:
        rows = _reducer(kind, "rows", dst.dtype, src.dtype)
        rows.run(outer, 50 + dim / 4, dst=dst.byte_offset, src=src.byte_offset, dim=dim)
    elif kind in ("sum", "mean"):
        # Prefetchers lose track of many long rows. With few short ones, each step would wait for the one before.
        height = 16 if inner <= 4 * LANES and dim >= 16 else 4
        _run_strips(_reducer(kind, "columns", dst.dtype, src.dtype, height=height), dst, src, outer, dim, inner)
    else:
        _run_strips(_reducer(kind, "columns", dst.dtype, src.dtype), dst, src, outer, dim, inner)


class ReductionOps(Backend[CpuStorage]):
    @override
    def reduce(
        self, dst: CpuStorage, src: CpuStorage, /, *, kind: ReduceKind, outer: int, dim: int, inner: int
    ) -> None:
        _reduce(kind, dst, src, outer, dim, inner)

    @override
    def arg_reduce(
        self, dst: CpuStorage, src: CpuStorage, /, *, kind: ArgReduceKind, outer: int, dim: int, inner: int
    ) -> None:
        _reduce("arg" + kind, dst, src, outer, dim, inner)

    @override
    def reduce_mean(self, dst: CpuStorage, src: CpuStorage, /, *, outer: int, dim: int, inner: int) -> None:
        _reduce("mean", dst, src, outer, dim, inner)

    @override
    def reduce_prod(self, dst: CpuStorage, src: CpuStorage, /, *, outer: int, dim: int, inner: int) -> None:
        _reduce("prod", dst, src, outer, dim, inner)

    @override
    def cumulative_sum(self, dst: CpuStorage, src: CpuStorage, /, *, outer: int, dim: int, inner: int) -> None:
        _run_strips(_scanner("sum", src.dtype), dst, src, outer, dim, inner)

    @override
    def cumulative_prod(self, dst: CpuStorage, src: CpuStorage, /, *, outer: int, dim: int, inner: int) -> None:
        _run_strips(_scanner("prod", src.dtype), dst, src, outer, dim, inner)

    @override
    def top_k(
        self, values: CpuStorage, indices: CpuStorage, src: CpuStorage, /, *, outer: int, dim: int, inner: int, k: int
    ) -> None:
        self._rank(values, indices, src, outer, dim, inner, k, is_ascending=False)

    @override
    def sort(
        self, values: CpuStorage, indices: CpuStorage, src: CpuStorage, /, *, outer: int, dim: int, inner: int
    ) -> None:
        self._rank(values, indices, src, outer, dim, inner, dim, is_ascending=True)

    def _rank(
        self,
        values: CpuStorage,
        indices: CpuStorage,
        src: CpuStorage,
        outer: int,
        dim: int,
        inner: int,
        k: int,
        is_ascending: bool,
    ) -> None:
        room, length = min(dim, 3 * k + 2 * LANES), -(-outer * inner // (2 * pool.size))
        # An item has two buffers of `room` entries, each of two int64s.
        items, words = -(-outer * inner // length), 4 * room
        memory = self.alloc_uninit(int64, count=items * words) if words * int64.itemsize > SCRATCH_BYTES else None
        kernel_for("sorting.top_k", src.dtype).run(
            items,
            length * (dim / 2 + 40 * room),
            values=values.byte_offset,
            indices=indices.byte_offset,
            src=src.byte_offset,
            memory=memory.byte_offset if memory else 0,
            outer=outer,
            dim=dim,
            inner=inner,
            k=k,
            room=room,
            length=length,
            is_ascending=is_ascending,
        )
