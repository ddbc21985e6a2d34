"""Elementwise kernels. A work item is one element, and `kind` names one of the `functions`."""

from typing import Annotated, Any, TypeAlias

from xnpy.kernels.cpu.functions import Function, function_named
from xnpy.kernels.cpu.lanes import splat, store, store_strided
from xnpy.kernels.cpu.language import Chosen, Data, Pointer, Rest, Result, Vec, costs, end_streaming, helper, kernel
from xnpy.kernels.cpu.target import LANES

_STREAMED_BYTES = 16 << 20
"""A result this large would not stay in the cache, so it is written past it."""


_Scalar: TypeAlias = Annotated[float, Chosen("scalar")]
_First: TypeAlias = Annotated[Pointer, Chosen("first")]


@kernel
def fill(start: int, stop: int, scratch: Pointer, dst: Data, bits: int) -> None:
    costs(function_named("copy").cycles)
    for i in range(start, stop, LANES):
        store(dst + i, stop - i, splat(dst, bits))


def _dense_result(function: Function, operands: tuple[Pointer, ...], count: int, scalars: tuple[float, ...]) -> Vec:
    vectors = [operand.load_part(count) for operand in operands[: function.vectors]]
    return function.apply(*vectors, *scalars[: function.scalars])


def _map_two_vectors(function: Function, dst: Pointer, src: Pointer) -> None:
    for i, half in enumerate(function.apply(src.load(2 * LANES)).halves()):
        (dst + i * LANES).store(half)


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
        paired = stop - (stop - start) % (2 * LANES)
        for i in range(start, paired, 2 * LANES):
            _map_two_vectors(function, dst + i, lhs + i)
        start = paired
    for i in range(start, stop, LANES):
        store(dst + i, stop - i, _dense_result(function, (lhs + i, rhs + i), stop - i, (first, second)))


def _strided_result(
    function: Function, operands: tuple[Pointer, ...], steps: tuple[int, ...], i: int, count: int
) -> Vec:
    used = zip(operands[: function.vectors], steps, strict=False)
    return function.apply(*[(operand + i * step).load_part(count, step) for operand, step in used])


def _adjacent_result(function: Function, operands: tuple[Pointer, ...], i: int) -> Vec:
    return function.apply(*[(operand + i).load() for operand in operands[: function.vectors]])


def _suits_streaming(dst: Pointer, src: Pointer, size: int) -> Any:
    """Whether to store past the cache.

    That gains nothing in place, where dst's lines have just been read. It also needs dst aligned to its elements, which
    borrowed memory may not be.
    """
    address = dst.address()
    return (
        address.differs(src.address())
        & (address & dst.itemsize - 1).equals(0)
        & (size >= _STREAMED_BYTES // dst.itemsize)
    )


def _to_alignment(dst: Pointer) -> Any:
    """The elements from dst up to the next address that is aligned to a whole vector."""
    element = dst.address() >> (dst.itemsize.bit_length() - 1)
    return LANES - (element & (LANES - 1))


@helper
def _map_adjacent(
    function: Function, dst: Pointer, operands: tuple[Pointer, ...], start: int, stop: int, streams: bool
) -> None:
    if streams:
        for i in range(start, stop, LANES):
            (dst + i).stream(_adjacent_result(function, operands, i))
    else:
        for i in range(start, stop, LANES):
            (dst + i).store(_adjacent_result(function, operands, i))


@kernel
def strided(
    start: int, stop: int, scratch: Pointer, kind: str, dst: Result, a: _First, b: Data, c: Data, rank: int, axes: Rest
) -> None:
    """`axes` holds (extent, and the strides of dst, a, b and c) for each axis, innermost first."""
    function = function_named(kind)
    costs(function.cycles)
    width, dst_step, steps = axes[0], axes[1], (axes[2], axes[3], axes[4])
    row, column, size = start // width, start % width, 1
    for axis in range(0, 5 * rank, 5):
        size *= axes[axis]
    adjacent = dst_step == steps[0] == steps[1] == steps[2] == 1
    streams = adjacent and width >= 16 * LANES and _suits_streaming(dst, a, size)
    while start < stop:
        to, from_a, from_b, from_c, rest = dst, a, b, c, row
        for axis in range(5, 5 * rank, 5):
            index = rest
            if axis < 5 * rank - 5:
                rest, index = divmod(rest, axes[axis])
            to += index * axes[axis + 1]
            from_a += index * axes[axis + 2]
            from_b += index * axes[axis + 3]
            from_c += index * axes[axis + 4]
        end = min(width, column + stop - start)
        start += end - column
        while column < end:
            # Only aligned vectors can stream, so the first may be short.
            count = min(end - column, _to_alignment(to + column) if streams else LANES)
            if count == LANES and adjacent:
                count = (end - column) // LANES * LANES
                _map_adjacent(function, to, (from_a, from_b, from_c), column, column + count, streams)
            else:
                result = _strided_result(function, (from_a, from_b, from_c), steps, column, count)
                store_strided(to + column * dst_step, count, dst_step, result)
            column += count
        row, column = row + 1, 0
    if streams:
        end_streaming()
