"""The elementwise ops."""

import functools
import itertools
from typing import Final

from typing_extensions import override

from xnpy.backends.bits import NAMES, WORDS
from xnpy.backends.cpu.entry import int64s
from xnpy.backends.cpu.launch import Kernel
from xnpy.backends.cpu.memory import CpuStorage
from xnpy.backends.strided_walk import MIRRORED, Walk, walk_of
from xnpy.core.backend import Backend
from xnpy.core.dtypes import DType
from xnpy.core.kinds import BinaryKind, CompareKind, UnaryKind
from xnpy.core.layout import CACHE_SIZE, Layout
from xnpy.core.scalars import as_signed

_GATHER_CYCLES: Final = 2.7
"""What an element costs extra if it cannot be read or written as part of a vector."""

_ROW_CYCLES: Final = 50


@functools.cache
def dense_kernel(kind: str, result: str, dtype: str, scalar: str = "float64") -> Kernel:
    return Kernel("elementwise.dense", kind=kind, result=result, dtype=dtype, scalar=scalar)


@functools.cache
def _function(kind: str, dtype: DType) -> Kernel:
    """The dense kernel whose result has its operands' dtype, under the key that is cheapest to look up."""
    return dense_kernel(kind, dtype.name, dtype.name)


@functools.cache
def _strided_kernel(kind: str, result: str, first: str, dtype: str) -> Kernel:
    return Kernel("elementwise.strided", kind=kind, result=result, first=first, dtype=dtype)


@functools.lru_cache(maxsize=CACHE_SIZE)
def _packed_walk(*layouts: Layout) -> tuple[Walk, bytes, float]:
    """The walk, its axes as the kernel reads them, and the cycles that it adds to each element."""
    walk = walk_of(*layouts)
    width, *steps = walk.axes[0]
    is_vectorised = all(step in (0, 1) for step in steps)
    cycles = _ROW_CYCLES / width + (0 if is_vectorised else _GATHER_CYCLES)
    return walk, int64s(*itertools.chain(*walk.axes)), cycles


def map_strided(kind: str, dtypes: tuple[str, str, str], buffers: tuple[CpuStorage, ...], *layouts: Layout) -> None:
    """`dtypes` are those of the result, of the first source and of the others, as the kernel sees them.

    `buffers` has four entries, of which a kind ignores those that it has no layout for.
    """
    strided = _strided_kernel(kind, *dtypes)
    walk, axes, cycles = _packed_walk(*layouts)
    dst, a, b, c = walk.addresses(buffers)
    strided.run(layouts[0].size, strided.cycles + cycles, dst=dst, a=a, b=b, c=c, rank=len(walk.axes), axes=axes)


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
        dtype = NAMES[dst.dtype]
        map_strided(kind, (dtype, dtype, dtype), (dst, lhs, rhs, rhs), dst_layout, lhs_layout, rhs_layout)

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
        dtype = NAMES[lhs.dtype]
        map_strided(kind, ("bool", dtype, dtype), (dst, lhs, rhs, rhs), dst_layout, lhs_layout, rhs_layout)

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
        word, buffers = WORDS[dst.dtype], (dst, condition, on_true, on_false)
        map_strided("where", (word, "bool", word), buffers, dst_layout, condition_layout, true_layout, false_layout)
