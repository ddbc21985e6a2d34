"""The elementwise ops."""

import functools
from typing import Final

from typing_extensions import override

from xnpy.backends.bits import NAMES, WORDS
from xnpy.backends.cpu.entry import REST, int64s
from xnpy.backends.cpu.launch import kernel_of_kind
from xnpy.backends.cpu.memory import CpuStorage
from xnpy.core.backend import Backend
from xnpy.core.kinds import BinaryKind, CompareKind, UnaryKind
from xnpy.core.layout import CACHE_SIZE, Layout, in_write_order

_CYCLES: Final = {
    **dict.fromkeys(
        ("exp", "log", "tanh", "sigmoid", "silu", "elu", "erf", "gelu_erf", "gelu_tanh", "sin", "cos"), 2.0
    ),
    "pow": 30.0,
}
_CHEAP: Final = 0.3


def map_dense(
    kind: str,
    result: str,
    operand: str,
    count: int,
    dst: CpuStorage,
    lhs: CpuStorage,
    rhs: CpuStorage,
    first: float = 0,
    second: float = 0,
) -> None:
    """`result` and `operand` are the dtypes that the kernel sees. The scalars are of the type of `first`."""
    scalar = type(first)
    kernel = kernel_of_kind("elementwise.dense", kind, result, operand, operand, scalar, scalar)
    kernel.run(count, _CYCLES.get(kind, _CHEAP), dst.byte_offset, lhs.byte_offset, rhs.byte_offset, first, second)


@functools.lru_cache(maxsize=CACHE_SIZE)
def _walk(*layouts: Layout) -> tuple[list[int], int, bytes, float]:
    """The offsets, rank, axes and cycles per element for the strided kernel, which always takes three sources."""
    ordered = in_write_order(*layouts)
    ordered += ordered[-1:] * (4 - len(ordered))
    shape = ordered[0].shape
    axes = [
        number for axis in zip(shape, *(each.strides for each in ordered), strict=True) for number in reversed(axis)
    ]
    vectorised = all(each.strides[-1] in (0, 1) for each in ordered)
    return (
        [each.offset for each in ordered],
        len(shape),
        int64s(*reversed(axes)),
        (_CHEAP if vectorised else 3) + 50 / shape[-1],
    )


def map_strided(kind: str, dtypes: tuple[str, ...], buffers: tuple[CpuStorage, ...], *layouts: Layout) -> None:
    """`dtypes` and `buffers` have four entries, of which a kind ignores those that it has no layout for."""
    offsets, rank, axes, cycles = _walk(*layouts)
    addresses = [each.byte_offset + offset * each.dtype.itemsize for each, offset in zip(buffers, offsets, strict=True)]
    kernel_of_kind("elementwise.strided", kind, *dtypes, int, REST).run(
        layouts[0].size, cycles, *addresses, rank, rest=axes
    )


class ElementwiseOps(Backend[CpuStorage]):
    @override
    def unary(
        self, dst: CpuStorage, src: CpuStorage, /, *, kind: UnaryKind, count: int, parameter: float = 0.0
    ) -> None:
        dtype = NAMES[dst.dtype]
        map_dense("sqr" if kind == "pow" and parameter == 2 else kind, dtype, dtype, count, dst, src, src, parameter)

    @override
    def binary(self, dst: CpuStorage, lhs: CpuStorage, rhs: CpuStorage, /, *, kind: BinaryKind, count: int) -> None:
        dtype = NAMES[dst.dtype]
        map_dense(kind, dtype, dtype, count, dst, lhs, rhs)

    @override
    def scale_add(self, dst: CpuStorage, src: CpuStorage, /, *, scale: float, add: float, count: int) -> None:
        dtype = NAMES[dst.dtype]
        map_dense("scale_add", dtype, dtype, count, dst, src, src, scale, add)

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
        map_strided(kind, (NAMES[dst.dtype],) * 4, (dst, lhs, rhs, rhs), dst_layout, lhs_layout, rhs_layout)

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
        if kind in ("gt", "ge"):
            kind, lhs, rhs, lhs_layout, rhs_layout = "lt" if kind == "gt" else "le", rhs, lhs, rhs_layout, lhs_layout
        map_strided(kind, ("bool", *[NAMES[lhs.dtype]] * 3), (dst, lhs, rhs, rhs), dst_layout, lhs_layout, rhs_layout)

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
        map_strided(
            "where", (word, "bool", word, word), buffers, dst_layout, condition_layout, true_layout, false_layout
        )
