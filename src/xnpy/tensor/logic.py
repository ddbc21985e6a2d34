"""Functions of bools, and of the bits of integers."""

from __future__ import annotations

from typing import Final

from xnpy.core.dtypes import INTEGERS, bool_
from xnpy.core.kinds import BitStepKind
from xnpy.core.programs import formulas
from xnpy.core.scalars import wrap
from xnpy.core.storage import S
from xnpy.tensor import arguments
from xnpy.tensor.composed import evaluate
from xnpy.tensor.elementwise import BOOL, equal, maximum, minimum, not_equal, subtract
from xnpy.tensor.operands import Operand, for_formula, pair, the_tensor
from xnpy.tensor.tensor import Tensor

_WITH_BITS: Final = INTEGERS | BOOL


def _logical(op: str, x1: Operand[S], x2: Operand[S]) -> tuple[Tensor[S], Tensor[S]]:
    arguments.tensor(op, "x", the_tensor(op, x1, x2), BOOL)
    return pair(op, x1, x2)


def logical_and(x1: Operand[S], x2: Operand[S], /) -> Tensor[S]:
    """Whether both of each pair of bools are true."""
    return minimum(*_logical("logical_and", x1, x2))


def logical_or(x1: Operand[S], x2: Operand[S], /) -> Tensor[S]:
    """Whether at least one of each pair of bools is true."""
    return maximum(*_logical("logical_or", x1, x2))


def logical_xor(x1: Operand[S], x2: Operand[S], /) -> Tensor[S]:
    """Whether exactly one of each pair of bools is true."""
    return not_equal(*_logical("logical_xor", x1, x2))


def logical_not(x: Tensor[S], /) -> Tensor[S]:
    """The opposite of each bool."""
    return equal(*_logical("logical_not", x, False))


def _on_bits(op: str, kind: BitStepKind, x1: Operand[S], x2: Operand[S]) -> Tensor[S]:
    return evaluate(op, formulas.applied, *for_formula(op, x1, x2, INTEGERS), kind)


def _is_bool(op: str, x1: Operand[S], x2: Operand[S]) -> bool:
    arguments.tensor(op, "x", x := the_tensor(op, x1, x2), _WITH_BITS)
    return x.storage.dtype is bool_


def bitwise_and(x1: Operand[S], x2: Operand[S], /) -> Tensor[S]:
    """`x1 & x2` for each pair of integers or bools."""
    op: Final = "bitwise_and"
    return logical_and(x1, x2) if _is_bool(op, x1, x2) else _on_bits(op, op, x1, x2)


def bitwise_or(x1: Operand[S], x2: Operand[S], /) -> Tensor[S]:
    """`x1 | x2` for each pair of integers or bools."""
    op: Final = "bitwise_or"
    return logical_or(x1, x2) if _is_bool(op, x1, x2) else _on_bits(op, op, x1, x2)


def bitwise_xor(x1: Operand[S], x2: Operand[S], /) -> Tensor[S]:
    """`x1 ^ x2` for each pair of integers or bools."""
    op: Final = "bitwise_xor"
    return logical_xor(x1, x2) if _is_bool(op, x1, x2) else _on_bits(op, op, x1, x2)


def bitwise_invert(x: Tensor[S], /) -> Tensor[S]:
    """`~x`: each integer with all its bits flipped, or the opposite of each bool."""
    return logical_not(x) if _is_bool("bitwise_invert", x, x) else subtract(wrap(-1, x.dtype), x)


def bitwise_left_shift(x1: Operand[S], x2: Operand[S], /) -> Tensor[S]:
    """`x1 << x2` for each pair of integers.

    A count that is negative, or the dtype's width or more, shifts every bit out.
    """
    return _on_bits("bitwise_left_shift", "shift_left", x1, x2)


def bitwise_right_shift(x1: Operand[S], x2: Operand[S], /) -> Tensor[S]:
    """`x1 >> x2` for each pair of integers, which keeps the sign.

    A count that is negative, or the dtype's width or more, shifts every bit out.
    """
    return _on_bits("bitwise_right_shift", "shift_right", x1, x2)
