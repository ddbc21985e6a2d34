"""Elementwise kernels. A work item is one element, and `kind` names the function."""

import math
import operator
from collections.abc import Callable
from typing import Any

from xnpy.kernels.cpu import functions
from xnpy.kernels.cpu.inline import inline
from xnpy.kernels.cpu.lanes import fma, maximum, minimum, store, store_strided
from xnpy.kernels.cpu.simd import Pointer, Vec, address_of, as_vec, choose, end_streaming, libm, select
from xnpy.kernels.cpu.target import LANES

_STREAMED_BYTES = 16 << 20
"""A result this large would not stay in the cache, so it is written past it."""


def _divide(lhs: Vec, rhs: Vec) -> Vec:
    if lhs.is_float:
        return lhs / rhs
    # The processor traps on x / 0 and on MIN / -1.
    negates = rhs.equals(-1) & lhs.is_signed
    return select(rhs.equals(0), 0, select(negates, -lhs, lhs / select(rhs.equals(0) | negates, 1, rhs)))


UNARY: dict[str, Callable[[Vec], Vec]] = {
    "copy": lambda x: x,
    "cos": lambda x: functions.sine(x, cosine=True),
    "sin": lambda x: functions.sine(x, cosine=False),
    "sqr": lambda x: x * x,
    "sqrt": lambda x: x.intrinsic("sqrt"),
    "rsqrt": lambda x: 1.0 / x.intrinsic("sqrt"),
    "abs": abs,
    "neg": operator.neg,
    "recip": lambda x: 1.0 / x,
    "sign": lambda x: select(x > 0, 1, select(x < 0, -1, x)),
    "exp": functions.exp,
    "log": functions.log,
    "erf": functions.erf,
    "tanh": functions.tanh,
    "sigmoid": lambda x: functions.times_sigmoid(1.0, x),
    "relu": lambda x: select(x < 0, 0.0, x),
    "silu": lambda x: functions.times_sigmoid(x, x),
    "gelu_erf": lambda x: x * functions.normal_cdf(x),
    "gelu_tanh": lambda x: functions.times_sigmoid(x, x * fma(x * x, 0.044715, 1.0) * math.sqrt(8 / math.pi)),
    "floor": lambda x: x.intrinsic("floor"),
    "ceil": lambda x: x.intrinsic("ceil"),
    "round": lambda x: x.intrinsic("rint"),
}
_WITH_SCALARS: dict[str, Callable[[Vec, Vec, Vec], Vec]] = {
    "elu": lambda x, alpha, _: select(x > 0, x, functions.expm1(x) * alpha),
    "pow": lambda x, exponent, _: libm("pow", x, exponent),
    "scale_add": fma,
}
_BINARY: dict[str, Callable[[Vec, Vec], Vec]] = {
    "add": operator.add, "sub": operator.sub, "mul": operator.mul, "div": _divide, "maximum": maximum,
    "minimum": minimum,
    "eq": Vec.equals, "ne": Vec.differs, "lt": operator.lt, "le": operator.le,
}  # fmt: skip


@inline
def _dense_result(kind: str, lhs: Pointer, rhs: Pointer, count: int, first: float, second: float) -> Vec:
    if kind == "fill":
        return as_vec(first).splat()
    x = lhs.load_part(count)
    if kind in _BINARY:
        return _BINARY[kind](x, rhs.load_part(count))
    return UNARY[kind](x) if kind in UNARY else _WITH_SCALARS[kind](x, as_vec(first), as_vec(second))


@inline
def _is_long(kind: str, src: Pointer) -> bool:
    """Whether each step waits for the last for so long that two vectors take little more time than one."""
    return kind in ("gelu_erf", "gelu_tanh", "silu", "sigmoid", "tanh") and src.compute == "float32"


@inline
def _map_pair(kind: str, dst: Pointer, src: Pointer) -> None:
    if _is_long(kind, src):
        for i, half in enumerate(UNARY[kind](src.load(2 * LANES)).halves()):
            (dst + i * LANES).store(half)


def dense(
    start: int,
    stop: int,
    scratch: Pointer,
    kind: str,
    dst: Pointer,
    lhs: Pointer,
    rhs: Pointer,
    first: float,
    second: float,
) -> None:
    """A kind ignores the operands and scalars that it has no use for. The store converts, so "copy" also casts."""
    paired = stop - (stop - start) % (2 * LANES) if _is_long(kind, lhs) else start
    for i in range(start, paired, 2 * LANES):
        _map_pair(kind, dst + i, lhs + i)
    for i in range(paired, stop, LANES):
        store(dst + i, stop - i, _dense_result(kind, lhs + i, rhs + i, stop - i, first, second))


def _combined(kind: str, operand: Callable[[int], Vec]) -> Vec:
    if kind == "where":
        return select(operand(0).differs(0), operand(1), operand(2))
    return operand(0) if kind == "copy" else _BINARY[kind](operand(0), operand(1))


@inline
def _strided_result(kind: str, operands: tuple[Pointer, ...], steps: tuple[int, ...], i: int, count: int) -> Vec:
    return _combined(kind, lambda index: (operands[index] + i * steps[index]).load_part(count, steps[index]))


@inline
def _adjacent_result(kind: str, operands: tuple[Pointer, ...], i: int) -> Vec:
    return _combined(kind, lambda index: (operands[index] + i).load())


@inline
def _suits_streaming(dst: Pointer, src: Pointer, size: int) -> Any:
    """In place, dst's lines have been read anyway. Borrowed memory may not even be aligned to its elements."""
    address = address_of(dst)
    return (
        address.differs(address_of(src))
        & (address & dst.itemsize - 1).equals(0)
        & (size >= _STREAMED_BYTES // dst.itemsize)
    )


@inline
def _to_alignment(dst: Pointer) -> Any:
    return LANES - (address_of(dst) >> dst.itemsize.bit_length() - 1 & LANES - 1)


@inline
def _store(dst: Pointer, x: Vec, streams: bool) -> None:
    choose(as_vec(streams), lambda: dst.stream(x), lambda: dst.store(x))


_end_streaming = inline(end_streaming)


def strided(
    start: int,
    stop: int,
    scratch: Pointer,
    kind: str,
    dst: Pointer,
    a: Pointer,
    b: Pointer,
    c: Pointer,
    rank: int,
    axes: Pointer,
) -> None:
    """`axes` holds (extent, and the strides of dst, a, b and c) for each axis, innermost first."""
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
                while column <= end - LANES:
                    _store(to + column, _adjacent_result(kind, (from_a, from_b, from_c), column), streams)
                    column += LANES
            else:
                result = _strided_result(kind, (from_a, from_b, from_c), steps, column, count)
                store_strided(to + column * dst_step, count, dst_step, result)
                column += count
        row, column = row + 1, 0
    if streams:
        _end_streaming()
