"""The elementwise functions for arithmetic, comparison and choice."""

from __future__ import annotations

from typing import Final

from xnpy.core.dtypes import COMPUTABLE, FLOATS, NUMBERS, bool_, int64, uint64
from xnpy.core.errors import ArgumentError, needs
from xnpy.core.programs import elementary, formulas
from xnpy.core.scalars import nearest
from xnpy.core.storage import S, is_host
from xnpy.tensor import arguments
from xnpy.tensor.composed import evaluate
from xnpy.tensor.creation import full, natural_dtype
from xnpy.tensor.dispatch import apply, combine, compare
from xnpy.tensor.memory_order import broadcast, unchanged
from xnpy.tensor.operands import Operand, for_formula, number, pair, the_tensor
from xnpy.tensor.promotion import fitted
from xnpy.tensor.tensor import Tensor, allocate, wrap

BOOL: Final = frozenset({bool_})

_WORTH_A_CALL: Final = 1 << 15
"""On a host, widening so many elements takes as long as one more call."""
_STEPS_OF_WHERE: Final = frozenset({"load", "scalar", "where", "store"})


def _chooses_by_program(condition: Tensor[S], x: Tensor[S]) -> bool:
    """Whether `where` with a scalar should be a program, which takes the scalar as an argument.

    The op needs it in memory, which is one more call. But a program widens a half type, and on a host that costs a
    large x more than the call does.
    """
    backend, dtype = x.storage.owner, x.storage.dtype
    if dtype not in FLOATS or not backend.step_kinds >= _STEPS_OF_WHERE:
        return False
    return not (dtype.is_half and is_host(backend) and max(x.layout.size, condition.layout.size) >= _WORTH_A_CALL)


def where(condition: Tensor[S], x1: Operand[S], x2: Operand[S], /) -> Tensor[S]:
    """The elements of `x1` where the bool `condition` is true, and of `x2` elsewhere. All three broadcast.

    `x1` and `x2` may be scalars. If both are, the result has the dtype that `asarray` gives them together.
    """
    if not (isinstance(x1, Tensor) or isinstance(x2, Tensor)):
        arguments.tensor("where", "condition", condition, BOOL)
        x1 = full((), x1, dtype=natural_dtype(x1, x2), device=condition.device)
    x = the_tensor("where", x1, x2)
    arguments.beside("where", "condition", condition, x, BOOL)
    backend, dtype = x.storage.owner, x.storage.dtype
    if type(x1) is not type(x2) and _chooses_by_program(condition, x):
        formula, scalar = (formulas.kept_where, x2) if x is x1 else (formulas.replaced_where, x1)
        return evaluate("where", formula, x, condition, nearest(number("where", scalar, dtype), dtype))
    first, second = pair("where", x1, x2)
    layout, written, chooser, left, right = broadcast("where", condition.layout, first.layout, second.layout)
    result = allocate(backend, first.storage.dtype, layout)
    backend.where(
        result.storage,
        condition.storage,
        first.storage,
        second.storage,
        dst_layout=written,
        condition_layout=chooser,
        true_layout=left,
        false_layout=right,
    )
    return result


def _bound(name: str, value: Operand[S], x: Tensor[S]) -> Operand[S]:
    return fitted("clip", name, value, x) if isinstance(value, Tensor) else number("clip", value, x.storage.dtype)


def clip(x: Tensor[S], /, min: Operand[S] | None = None, max: Operand[S] | None = None) -> Tensor[S]:
    """`x` with each element raised to at least `min` and lowered to at most `max`. NaN stays.

    Each bound is a number, a tensor that broadcasts with `x`, or `None`. The result has the dtype of `x`.
    """
    arguments.tensor("clip", "x", x, NUMBERS)
    if min is None:
        return unchanged("clip", x) if max is None else combine("clip", "minimum", x, _bound("max", max, x))
    if max is None:
        return combine("clip", "maximum", x, _bound("min", min, x))
    return evaluate("clip", formulas.clip, x, _bound("min", min, x), _bound("max", max, x))


def pow(x1: Operand[S], x2: Operand[S], /) -> Tensor[S]:
    """`x1 ** x2` for each pair of elements.

    Integers wrap. A negative power of integers is an error if `x2` is a scalar, and is truncated if it is a tensor.
    """
    if isinstance(x2, Tensor) or not isinstance(x1, Tensor):
        return evaluate("pow", formulas.applied, *for_formula("pow", x1, x2, NUMBERS), "power")
    arguments.tensor("pow", "x1", x1, NUMBERS)
    if x1.dtype.is_float:
        return apply("pow", "pow", x1, number("pow", x2, x1.dtype))
    exponent = int(number("pow", x2, uint64 if x1.dtype is uint64 and x2 > 0 else int64))
    if exponent < 0:
        raise ArgumentError(needs("pow", "x2", "at least 0 for integers", x2))
    if exponent == 0:
        return wrap(x1.device.cst(x1.dtype, value=1, count=x1.size), broadcast("pow", x1.layout)[0])
    if exponent == 1:
        return unchanged("pow", x1)
    result = x1
    for bit in f"{exponent:b}"[1:]:
        result = evaluate("pow", formulas.square_times, result, x1) if bit == "1" else square(result)
    return result


def floor_divide(x1: Operand[S], x2: Operand[S], /) -> Tensor[S]:
    """`x1

    x2` for each pair of elements, rounded down as in Python. For integers, `x

    0` is 0.
    """
    op = "floor_divide"
    family = elementary if the_tensor(op, x1, x2).dtype.is_float else formulas
    return evaluate(op, family.floor_divide, *for_formula(op, x1, x2, NUMBERS))


def remainder(x1: Operand[S], x2: Operand[S], /) -> Tensor[S]:
    """`x1 % x2` for each pair of elements, with the sign of `x2` as in Python. For integers, `x % 0` is 0."""
    op = "remainder"
    family = elementary if the_tensor(op, x1, x2).dtype.is_float else formulas
    return evaluate(op, family.remainder, *for_formula(op, x1, x2, NUMBERS))


def isnan(x: Tensor[S], /) -> Tensor[S]:
    """Whether each element is NaN."""
    return compare("isnan", "ne", x, x)


def isinf(x: Tensor[S], /) -> Tensor[S]:
    """Whether each element is infinite."""
    arguments.tensor("isinf", "x", x, COMPUTABLE)
    return evaluate("isinf", formulas.isinf, x) if x.dtype.is_float else x != x


def isfinite(x: Tensor[S], /) -> Tensor[S]:
    """Whether each element is neither infinite nor NaN."""
    arguments.tensor("isfinite", "x", x, COMPUTABLE)
    return evaluate("isfinite", formulas.isfinite, x) if x.dtype.is_float else x == x


def positive(x: Tensor[S], /) -> Tensor[S]:
    """`+x`, which is a copy of `x`."""
    arguments.tensor("positive", "x", x, NUMBERS)
    return unchanged("positive", x)


def add(x1: Operand[S], x2: Operand[S], /) -> Tensor[S]:
    """`x1 + x2` for each pair of elements. Integers wrap."""
    return combine("add", "add", x1, x2)


def subtract(x1: Operand[S], x2: Operand[S], /) -> Tensor[S]:
    """`x1 - x2` for each pair of elements. Integers wrap."""
    return combine("subtract", "sub", x1, x2)


def multiply(x1: Operand[S], x2: Operand[S], /) -> Tensor[S]:
    """`x1 * x2` for each pair of elements. Integers wrap."""
    return combine("multiply", "mul", x1, x2)


def divide(x1: Operand[S], x2: Operand[S], /) -> Tensor[S]:
    """`x1 / x2` for each pair of floats. For integers, use `floor_divide`."""
    return combine("divide", "div", x1, x2)


def maximum(x1: Operand[S], x2: Operand[S], /) -> Tensor[S]:
    """The larger of each pair of elements, or NaN if either is NaN."""
    return combine("maximum", "maximum", x1, x2)


def minimum(x1: Operand[S], x2: Operand[S], /) -> Tensor[S]:
    """The smaller of each pair of elements, or NaN if either is NaN."""
    return combine("minimum", "minimum", x1, x2)


def equal(x1: Operand[S], x2: Operand[S], /) -> Tensor[S]:
    """`x1 == x2` for each pair of elements, as bool."""
    return compare("equal", "eq", x1, x2)


def not_equal(x1: Operand[S], x2: Operand[S], /) -> Tensor[S]:
    """`x1 != x2` for each pair of elements, as bool."""
    return compare("not_equal", "ne", x1, x2)


def less(x1: Operand[S], x2: Operand[S], /) -> Tensor[S]:
    """`x1 < x2` for each pair of elements, as bool."""
    return compare("less", "lt", x1, x2)


def less_equal(x1: Operand[S], x2: Operand[S], /) -> Tensor[S]:
    """`x1 <= x2` for each pair of elements, as bool."""
    return compare("less_equal", "le", x1, x2)


def greater(x1: Operand[S], x2: Operand[S], /) -> Tensor[S]:
    """`x1 > x2` for each pair of elements, as bool."""
    return compare("greater", "gt", x1, x2)


def greater_equal(x1: Operand[S], x2: Operand[S], /) -> Tensor[S]:
    """`x1 >= x2` for each pair of elements, as bool."""
    return compare("greater_equal", "ge", x1, x2)


def abs(x: Tensor[S], /) -> Tensor[S]:
    """The absolute value of each element. The least value of a signed integer dtype wraps to itself."""
    return apply("abs", "abs", x)


def negative(x: Tensor[S], /) -> Tensor[S]:
    """`-x` for each element. Integers wrap."""
    return apply("negative", "neg", x)


def sign(x: Tensor[S], /) -> Tensor[S]:
    """-1, 0 or 1 for each element that is negative, zero or positive, in the dtype of `x`. NaN and -0.0 stay."""
    return apply("sign", "sign", x)


def square(x: Tensor[S], /) -> Tensor[S]:
    """`x * x` for each element. Integers wrap."""
    return apply("square", "sqr", x)
