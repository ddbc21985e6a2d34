"""The small vector steps that the kernel families share."""

import math
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

from xnpy.kernels.cpu.language import Operand, Pointer, Vec, as_vec, lane_numbers, select

Sums: TypeAlias = tuple[Vec, ...]
"""Running sums that a loop keeps in registers."""


def store_each(dst: Pointer, vectors: Sequence[Vec]) -> None:
    """Store the vectors end to end."""
    for i, x in enumerate(vectors):
        (dst + i * x.lanes).store(x)


def splat(like: Pointer, value: Operand) -> Vec:
    """`value` in every lane, in the type that `like` computes in."""
    return as_vec(value).to(like.compute).splat()


def first_lanes(x: Vec, count: int, fill: Operand) -> Vec:
    """x with `fill` from lane `count` on. The count must fit in an int32."""
    return select(lane_numbers("int32") < count, x, fill)


def workspace(scratch: Pointer, like: Pointer) -> Pointer:
    """The scratch memory as elements of the type that `like` computes in."""
    return scratch.viewed(like.compute)


def wrapping_add(a: Any, b: Any) -> Any:
    """Add two scalars of data. A kernel's own `+` is for indices, and assumes that they do not overflow."""
    return a + b


def fma(a: Vec, b: Operand, c: Operand) -> Vec:
    """a * b + c, fused where the processor can."""
    return a.intrinsic("fmuladd", b, c) if a.is_float else a * b + c


def reciprocal(scale: Vec) -> Vec:
    """1 / scale, or 0 for the scale of a block of zeros."""
    return select(scale.equals(0), 0.0, 1.0 / scale)


def maximum(a: Vec, b: Vec) -> Vec:
    """NaN wins."""
    return select(a.differs(a), a, larger(a, b))


def minimum(a: Vec, b: Vec) -> Vec:
    """NaN wins."""
    return select(a.differs(a), a, select(a < b, a, b))


def larger(a: Vec, b: Operand) -> Vec:
    """One instruction, where `maximum` takes three: `b` wins if either is NaN."""
    return select(a > b, a, b)


def lane_max(x: Vec) -> Any:
    return x.fold(larger)


def lane_sum(x: Vec) -> Any:
    return x.fold(Vec.__add__)


def lane_folds(vectors: Sequence[Vec], combine: Callable[[Vec, Vec], Vec]) -> Vec:
    """The fold of each of four vectors, in four lanes. It takes half the work of four folds."""

    def in_quads(x: Vec) -> Vec:
        return x if x.lanes == 4 else in_quads(combine(*x.halves()))

    def in_pairs(x: Vec, y: Vec) -> Vec:
        return combine(x.shuffle([0, 4, 1, 5], y), x.shuffle([2, 6, 3, 7], y))

    a, b, c, d = map(in_quads, vectors)
    first, second = in_pairs(a, b), in_pairs(c, d)
    return combine(first.shuffle([0, 1, 4, 5], second), first.shuffle([2, 3, 6, 7], second))


def lane_sums(vectors: Sequence[Vec]) -> Vec:
    return lane_folds(vectors, Vec.__add__)


def add_compensated(total: Vec, excess: Vec, term: Vec) -> tuple[Vec, Vec]:
    """Kahan's step: the new total, and the excess that its rounding gave it, which is taken off the next term.

    Adding up the excesses apart from the total would be a plain sum again, and lose digits past some 10**5 terms.
    """
    if not total.is_float:
        return total + term, excess
    wanted = term - excess
    rounded = total + wanted
    gained = rounded - total
    # An infinite total would leave a NaN excess.
    return rounded, select(abs(gained) < math.inf, gained - wanted, 0.0)
