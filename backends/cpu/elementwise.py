"""The elementwise ops."""

import functools

from typing_extensions import override

from xnpy.backends.as_programs import one_step
from xnpy.backends.bits import NAMES
from xnpy.backends.cpu.launch import Kernel
from xnpy.backends.cpu.memory import CpuStorage
from xnpy.backends.cpu.programs.launches import Run, launcher
from xnpy.core.backend import Backend
from xnpy.core.dtypes import DType
from xnpy.core.kinds import MIRRORED, BinaryKind, CompareKind, UnaryKind
from xnpy.core.layout import CACHE_SIZE, Layout
from xnpy.core.programs.program import StepKind
from xnpy.core.scalars import as_signed


@functools.cache
def dense_kernel(kind: str, result: str, dtype: str, scalar: str = "float64") -> Kernel:
    return Kernel("elementwise.dense", kind=kind, result=result, dtype=dtype, scalar=scalar)


@functools.cache
def _function(kind: str, dtype: DType) -> Kernel:
    """The dense kernel whose result has its operands' dtype, under the key that is cheapest to look up."""
    return dense_kernel(kind, dtype.name, dtype.name)


@functools.lru_cache(maxsize=CACHE_SIZE)
def strided(kind: StepKind | None, dtype: DType, *layouts: Layout) -> Run:
    """The launch of one step, or without one of a copy. Strided operands are a program's work."""
    return launcher(one_step(kind, dtype), layouts[0].shape, layouts, 0)


class ElementwiseOps(Backend[CpuStorage]):
    @override
    def unary(
        self, dst: CpuStorage, src: CpuStorage, /, *, kind: UnaryKind, count: int, parameter: float = 0.0
    ) -> None:
        apply = _function("sqr" if kind == "pow" and parameter == 2 else kind, dst.dtype)
        apply.run(count, apply.cycles, dst=dst.byte_offset, lhs=src.byte_offset, rhs=0, first=parameter, second=0)

    @override
    def binary(self, dst: CpuStorage, lhs: CpuStorage, rhs: CpuStorage, /, *, kind: BinaryKind, count: int) -> None:
        apply = _function(kind, dst.dtype)
        apply.run(count, apply.cycles, dst=dst.byte_offset, lhs=lhs.byte_offset, rhs=rhs.byte_offset, first=0, second=0)

    @override
    def scale_add(self, dst: CpuStorage, src: CpuStorage, /, *, scale: float, add: float, count: int) -> None:
        dtype = NAMES[dst.dtype]
        if dtype == "uint64":
            scale, add = as_signed(int(scale)), as_signed(int(add))
        apply = dense_kernel("scale_add", dtype, dtype, "int64" if isinstance(scale, int) else "float64")
        apply.run(count, apply.cycles, dst=dst.byte_offset, lhs=src.byte_offset, rhs=0, first=scale, second=add)

    @override
    def broadcast_binary(
        self,
        dst: CpuStorage,
        lhs: CpuStorage,
        rhs: CpuStorage,
        /,
        *,
        kind: BinaryKind,
        dst_layout: Layout,
        lhs_layout: Layout,
        rhs_layout: Layout,
    ) -> None:
        strided(kind, dst.dtype, dst_layout, lhs_layout, rhs_layout)(b"", (dst, lhs, rhs))

    @override
    def compare(
        self,
        dst: CpuStorage,
        lhs: CpuStorage,
        rhs: CpuStorage,
        /,
        *,
        kind: CompareKind,
        dst_layout: Layout,
        lhs_layout: Layout,
        rhs_layout: Layout,
    ) -> None:
        if kind in MIRRORED:
            kind, lhs, rhs, lhs_layout, rhs_layout = MIRRORED[kind], rhs, lhs, rhs_layout, lhs_layout
        strided(kind, lhs.dtype, dst_layout, lhs_layout, rhs_layout)(b"", (dst, lhs, rhs))

    @override
    def where(
        self,
        dst: CpuStorage,
        condition: CpuStorage,
        on_true: CpuStorage,
        on_false: CpuStorage,
        /,
        *,
        dst_layout: Layout,
        condition_layout: Layout,
        true_layout: Layout,
        false_layout: Layout,
    ) -> None:
        run = strided("where", dst.dtype, dst_layout, condition_layout, true_layout, false_layout)
        run(b"", (dst, condition, on_true, on_false))
