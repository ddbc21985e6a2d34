"""The elementwise functions of a math library. They take floats, and those that round take integers too."""

from __future__ import annotations

import math

from xnpy.core.dtypes import FLOATS, NUMBERS
from xnpy.core.kinds import UnaryKind
from xnpy.core.programs import elementary, formulas
from xnpy.core.storage import S
from xnpy.tensor import arguments
from xnpy.tensor.composed import Formula, evaluate
from xnpy.tensor.creation import zeros_like
from xnpy.tensor.dispatch import apply
from xnpy.tensor.memory_order import unchanged
from xnpy.tensor.operands import Operand, for_formula, pair, the_tensor
from xnpy.tensor.tensor import Tensor


def of_floats(op: str, formula: Formula, x: Tensor[S], *numbers: float) -> Tensor[S]:
    arguments.tensor(op, "x", x, FLOATS)
    return evaluate(op, formula, x, *numbers)


def sqrt(x: Tensor[S], /) -> Tensor[S]:
    """The square root of each float."""
    return apply("sqrt", "sqrt", x)


def rsqrt(x: Tensor[S], /) -> Tensor[S]:
    """`1 / sqrt(x)` for each float."""
    return apply("rsqrt", "rsqrt", x)


def reciprocal(x: Tensor[S], /) -> Tensor[S]:
    """`1 / x` for each float."""
    return apply("reciprocal", "recip", x)


def exp(x: Tensor[S], /) -> Tensor[S]:
    """`e ** x` for each float."""
    return apply("exp", "exp", x)


def log(x: Tensor[S], /) -> Tensor[S]:
    """The natural logarithm of each float."""
    return apply("log", "log", x)


def sin(x: Tensor[S], /) -> Tensor[S]:
    """The sine of each float, which is an angle in radians."""
    return apply("sin", "sin", x)


def cos(x: Tensor[S], /) -> Tensor[S]:
    """The cosine of each float, which is an angle in radians."""
    return apply("cos", "cos", x)


def tanh(x: Tensor[S], /) -> Tensor[S]:
    """The hyperbolic tangent of each float."""
    return apply("tanh", "tanh", x)


def erf(x: Tensor[S], /) -> Tensor[S]:
    """The error function of each float."""
    return apply("erf", "erf", x)


def _to_whole(kind: UnaryKind, x: Tensor[S]) -> Tensor[S]:
    arguments.tensor(kind, "x", x, NUMBERS)
    return apply(kind, kind, x) if x.dtype.is_float else unchanged(kind, x)


def floor(x: Tensor[S], /) -> Tensor[S]:
    """Each element rounded down to a whole number, in the dtype of `x`."""
    return _to_whole("floor", x)


def ceil(x: Tensor[S], /) -> Tensor[S]:
    """Each element rounded up to a whole number, in the dtype of `x`."""
    return _to_whole("ceil", x)


def round(x: Tensor[S], /) -> Tensor[S]:
    """Each element rounded to the nearest whole number, halves to even, in the dtype of `x`."""
    return _to_whole("round", x)


def trunc(x: Tensor[S], /) -> Tensor[S]:
    """Each element rounded toward zero to a whole number, in the dtype of `x`."""
    arguments.tensor("trunc", "x", x, NUMBERS)
    return evaluate("trunc", elementary.trunc, x) if x.dtype.is_float else unchanged("trunc", x)


def log2(x: Tensor[S], /) -> Tensor[S]:
    """The logarithm to base 2 of each float. It is exact at the powers of 2."""
    return of_floats("log2", elementary.log_in_base, x, math.log2(math.e))


def log10(x: Tensor[S], /) -> Tensor[S]:
    """The logarithm to base 10 of each float. It is exact at the powers of 10."""
    return of_floats("log10", elementary.log_in_base, x, math.log10(math.e))


def expm1(x: Tensor[S], /) -> Tensor[S]:
    """`exp(x) - 1` for each float, accurate near 0."""
    return of_floats("expm1", elementary.expm1, x)


def log1p(x: Tensor[S], /) -> Tensor[S]:
    """`log(1 + x)` for each float, accurate near 0."""
    return of_floats("log1p", elementary.log1p, x)


def tan(x: Tensor[S], /) -> Tensor[S]:
    """The tangent of each float, which is an angle in radians."""
    return of_floats("tan", elementary.tan, x)


def asin(x: Tensor[S], /) -> Tensor[S]:
    """The inverse sine of each float, from `-pi / 2` to `pi / 2`."""
    return of_floats("asin", elementary.asin, x)


def acos(x: Tensor[S], /) -> Tensor[S]:
    """The inverse cosine of each float, from 0 to `pi`."""
    return of_floats("acos", elementary.acos, x)


def atan(x: Tensor[S], /) -> Tensor[S]:
    """The inverse tangent of each float, from `-pi / 2` to `pi / 2`."""
    return of_floats("atan", elementary.atan, x)


def sinh(x: Tensor[S], /) -> Tensor[S]:
    """The hyperbolic sine of each float."""
    return of_floats("sinh", elementary.sinh, x)


def cosh(x: Tensor[S], /) -> Tensor[S]:
    """The hyperbolic cosine of each float."""
    return of_floats("cosh", elementary.cosh, x)


def asinh(x: Tensor[S], /) -> Tensor[S]:
    """The inverse hyperbolic sine of each float."""
    return of_floats("asinh", elementary.asinh, x)


def acosh(x: Tensor[S], /) -> Tensor[S]:
    """The inverse hyperbolic cosine of each float."""
    return of_floats("acosh", elementary.acosh, x)


def atanh(x: Tensor[S], /) -> Tensor[S]:
    """The inverse hyperbolic tangent of each float."""
    return of_floats("atanh", elementary.atanh, x)


def signbit(x: Tensor[S], /) -> Tensor[S]:
    """Whether each float has its sign bit set, as negative numbers and -0.0 do."""
    return of_floats("signbit", elementary.signbit, x)


def atan2(x1: Operand[S], x2: Operand[S], /) -> Tensor[S]:
    """The angle of each point `(x2, x1)` of floats, from `-pi` to `pi`."""
    return evaluate("atan2", formulas.applied, *for_formula("atan2", x1, x2, FLOATS), "atan2")


def copysign(x1: Operand[S], x2: Operand[S], /) -> Tensor[S]:
    """The magnitude of `x1` with the sign of `x2`, for each pair of floats."""
    return evaluate("copysign", formulas.applied, *for_formula("copysign", x1, x2, FLOATS), "copysign")


def hypot(x1: Operand[S], x2: Operand[S], /) -> Tensor[S]:
    """`sqrt(x1**2 + x2**2)` for each pair of floats, without overflow on the way."""
    return evaluate("hypot", elementary.hypot, *for_formula("hypot", x1, x2, FLOATS))


def logaddexp(x1: Operand[S], x2: Operand[S], /) -> Tensor[S]:
    """`log(exp(x1) + exp(x2))` for each pair of floats, without overflow on the way."""
    return evaluate("logaddexp", elementary.logaddexp, *for_formula("logaddexp", x1, x2, FLOATS))


def nextafter(x1: Operand[S], x2: Operand[S], /) -> Tensor[S]:
    """For each float of `x1`, the next value of its dtype in the direction of `x2`."""
    arguments.tensor("nextafter", "x", the_tensor("nextafter", x1, x2), FLOATS)
    start, goal = pair("nextafter", x1, x2)
    return evaluate("nextafter", elementary.nextafter, start, goal, start.dtype.name)


def real(x: Tensor[S], /) -> Tensor[S]:
    """The real part, which is `x` itself, as xnpy has no complex dtypes."""
    arguments.tensor("real", "x", x)
    return x


def conj(x: Tensor[S], /) -> Tensor[S]:
    """The complex conjugate, which is a copy of `x`, as xnpy has no complex dtypes."""
    arguments.tensor("conj", "x", x)
    return unchanged("conj", x)


def imag(x: Tensor[S], /) -> Tensor[S]:
    """The imaginary part, which is all zeros, as xnpy has no complex dtypes."""
    arguments.tensor("imag", "x", x)
    return zeros_like(x)
