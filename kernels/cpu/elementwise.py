"""Elementwise kernels on dense operands. A work item is one element, and `kind` names one of the `functions`."""

from typing import Annotated, TypeAlias

from xnpy.kernels.cpu.functions import Function, function_named
from xnpy.kernels.cpu.lanes import splat
from xnpy.kernels.cpu.language import Chosen, Data, Pointer, Result, Vec, costs, kernel, target
from xnpy.kernels.cpu.target import LANES

_Scalar: TypeAlias = Annotated[float, Chosen("scalar")]


@kernel
def fill(start: int, stop: int, scratch: Pointer, dst: Data, bits: int) -> None:
    costs(function_named("copy").cycles)
    for i in range(start, stop, LANES):
        (dst + i).store_part(stop - i, splat(dst, bits))


def _dense_result(function: Function, operands: tuple[Pointer, ...], count: int, scalars: tuple[float, ...]) -> Vec:
    vectors = [operand.load_part(count) for operand in operands[: function.vectors]]
    return function.apply(*vectors, *scalars[: function.scalars])


def _side_by_side() -> int:
    """The lanes that a long chain of steps takes at once: enough to fill its waits, and few enough for registers."""
    return (4 if target().has("avx512f") else 2) * LANES


def _map_side_by_side(function: Function, dst: Pointer, src: Pointer) -> None:
    dst.store(function.apply(src.load(_side_by_side())))


@kernel
def dense(
    start: int,
    stop: int,
    scratch: Pointer,
    kind: str,
    dst: Result,
    lhs: Data,
    rhs: Data,
    first: _Scalar,
    second: _Scalar,
) -> None:
    """A function ignores the operands and scalars that it has no use for. The store converts, so "copy" also casts."""
    function = function_named(kind)
    costs(function.cycles)
    if function.is_one_chain and lhs.compute == "float32":
        whole = stop - (stop - start) % _side_by_side()
        for i in range(start, whole, _side_by_side()):
            _map_side_by_side(function, dst + i, lhs + i)
        start = whole
    for i in range(start, stop, LANES):
        (dst + i).store_part(stop - i, _dense_result(function, (lhs + i, rhs + i), stop - i, (first, second)))
