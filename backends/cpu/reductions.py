"""The ops along one axis."""

from typing_extensions import override

from xnpy.backends.bits import NAMES
from xnpy.backends.cpu.launch import Kernel, kernel, kernel_of_kind, piece_size
from xnpy.backends.cpu.memory import CpuStorage
from xnpy.core.backend import Backend
from xnpy.core.kinds import ArgReduceKind, ReduceKind
from xnpy.kernels.cpu.target import LANES, STRIP_COLUMNS


def _run_strips(chosen: Kernel, dst: CpuStorage, src: CpuStorage, outer: int, dim: int, inner: int) -> None:
    width = piece_size(inner, STRIP_COLUMNS, LANES, outer)
    chosen.run(outer * -(-inner // width), dim * (4 + width / 4), dst.byte_offset, src.byte_offset, dim, inner, width)


def _reduce(family: str, kind: str, dst: CpuStorage, src: CpuStorage, outer: int, dim: int, inner: int) -> None:
    dtypes = NAMES[dst.dtype], NAMES[src.dtype]
    if inner == 1:
        rows = kernel_of_kind(f"reductions.{family}_rows", kind, *dtypes, int)
        rows.run(outer, 50 + dim / 4, dst.byte_offset, src.byte_offset, dim)
    else:
        _run_strips(
            kernel_of_kind(f"reductions.{family}_columns", kind, *dtypes, int, int, int), dst, src, outer, dim, inner
        )


class ReductionOps(Backend[CpuStorage]):
    @override
    def reduce(
        self, dst: CpuStorage, src: CpuStorage, /, *, kind: ReduceKind, outer: int, dim: int, inner: int
    ) -> None:
        _reduce("sum" if kind == "sum" else "extreme", kind, dst, src, outer, dim, inner)

    @override
    def arg_reduce(
        self, dst: CpuStorage, src: CpuStorage, /, *, kind: ArgReduceKind, outer: int, dim: int, inner: int
    ) -> None:
        _reduce("extreme", "arg" + kind, dst, src, outer, dim, inner)

    @override
    def reduce_mean(self, dst: CpuStorage, src: CpuStorage, /, *, outer: int, dim: int, inner: int) -> None:
        _reduce("sum", "mean", dst, src, outer, dim, inner)

    @override
    def cumulative_sum(self, dst: CpuStorage, src: CpuStorage, /, *, outer: int, dim: int, inner: int) -> None:
        scan = kernel("reductions.cumulative_sum", NAMES[dst.dtype], NAMES[src.dtype], int, int, int)
        _run_strips(scan, dst, src, outer, dim, inner)

    @override
    def top_k(
        self, values: CpuStorage, indices: CpuStorage, src: CpuStorage, /, *, outer: int, dim: int, inner: int, k: int
    ) -> None:
        select = kernel("reductions.top_k", NAMES[src.dtype], "int64", NAMES[src.dtype], int, int, int)
        select.run(
            outer * inner, 2 * dim + 200 * k, values.byte_offset, indices.byte_offset, src.byte_offset, dim, inner, k
        )
