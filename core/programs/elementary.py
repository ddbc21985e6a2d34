"""The functions of C's math library that are no steps. Each keeps that library's special values and signed zeros."""

import math

from xnpy.core.dtypes import DType
from xnpy.core.programs.builder import Term
from xnpy.core.scalars import largest, spacing

_LOG_2 = math.log(2)
_TOO_LARGE_TO_SQUARE = 2.0**30
"""From here on, adding 1 to a square changes nothing."""


def _with_sign_of(x: Term, size: Term) -> Term:
    """`size` with the sign of x, for a size that is 0 where x is. It avoids copysign, which a backend may lack."""
    return size * x.apply("sign")


def expm1(x: Term) -> Term:
    return (x * 0.5).apply("tanh") * (x.apply("exp") + 1)


def log1p(x: Term) -> Term:
    """What the rounding of 1 + x loses is added back. It is tiny, so 1 - x serves for the slope 1 / (1 + x)."""
    near = x.apply("minimum", 1)
    lost = near - (near + 1 - 1)
    return ((x + 1).apply("log") + lost * (1 - near)).unless(x.equals(0), x)


def log_in_base(x: Term, log_of_e: Term) -> Term:
    """A result within rounding of a whole number is that number, so powers of the base come out exact."""
    result = x.apply("log") * log_of_e
    whole = result.apply("round")
    return whole.keep(abs(result - whole) < abs(whole) * 2.0 ** (1.25 - x.dtype.precision), result)


def logaddexp(x1: Term, x2: Term) -> Term:
    # The difference of equal infinities would be NaN.
    gap = (-abs(x1 - x2)).unless(x1.equals(x2), 0)
    return x1.apply("maximum", x2) + log1p(gap.apply("exp"))


def tan(x: Term) -> Term:
    return x.apply("sin") / x.apply("cos")


def _other_leg(x: Term) -> Term:
    return ((1 - x) * (x + 1)).apply("sqrt")


def asin(x: Term) -> Term:
    return x.apply("atan2", _other_leg(x))


def acos(x: Term) -> Term:
    return _other_leg(x).apply("atan2", x)


def atan(x: Term) -> Term:
    return x.apply("atan2", 1)


def cosh(x: Term) -> Term:
    # exp(x) itself would overflow before the result does.
    root = (abs(x) * 0.5).apply("exp")
    half = root * 0.5 * root
    return half + half.apply("recip") * 0.25


def sinh(x: Term) -> Term:
    return x.apply("tanh") * cosh(x)


def _log1p_or_log_of_twice(small: Term, x: Term) -> Term:
    is_large = x > _TOO_LARGE_TO_SQUARE
    result = log1p((x - 1).keep(is_large, small))
    return (result + _LOG_2).keep(is_large, result)


def asinh(x: Term) -> Term:
    size, square = abs(x), x * x
    return _with_sign_of(
        x, _log1p_or_log_of_twice(size + square * ((square + 1).apply("sqrt") + 1).apply("recip"), size)
    )


def acosh(x: Term) -> Term:
    excess = x - 1
    return _log1p_or_log_of_twice(excess + (excess * (x + 1)).apply("sqrt"), x).unless(x < 1, math.nan)


def atanh(x: Term) -> Term:
    size = abs(x)
    return _with_sign_of(x, log1p((size + size) * (1 - size).apply("recip")) * 0.5)


def hypot(x1: Term, x2: Term) -> Term:
    """Scaled by a power of two, which is exact, so that the squares stay in range."""
    first, second = abs(x1), abs(x2)
    larger, far = first.apply("maximum", second), 2.0 ** (50 if x1.dtype is DType.float32 else 400)
    one, is_huge, is_tiny = x1.builder.scalar(1, x1.dtype), larger > far, larger < 1 / far
    scale, back = (one.unless(is_huge, far**-power).unless(is_tiny, far**power) for power in (2, -2))
    length = ((first * scale).apply("sqr") + (second * scale).apply("sqr")).apply("sqrt") * back
    return length.unless(first.equals(math.inf) | second.equals(math.inf), math.inf)


def trunc(x: Term) -> Term:
    return x.apply("ceil").keep(x < 0, x.apply("floor"))


def signbit(x: Term) -> Term:
    return x.builder.scalar(1, x.dtype).apply("copysign", x) < 0


def nextafter(x1: Term, x2: Term, dtype_name: str) -> Term:
    """A step of just over half a unit in the last place rounds to the neighbour (Rump and others, 2009).

    Small values are scaled up meanwhile, so that the step does not underflow.
    """
    dtype, size = DType[dtype_name], abs(x1)
    unit, up = 2.0**-dtype.precision, 2.0**64
    is_small = size < 1
    scaled = (x1 * up).keep(is_small, x1)
    step = abs(scaled) * (unit + 2 * unit**2)
    step = step.apply("maximum", spacing(0.0, dtype) * up).keep(is_small, step)
    moved = scaled + step.keep(x2 > x1, -step)
    moved = (moved * (1 / up)).keep(is_small, moved).cast(dtype)
    moved = moved.unless(moved.equals(0), x1 * 0).unless(size.equals(math.inf), x1.apply("sign") * largest(dtype))
    # Operands that are equal give x2, and a NaN in either gives NaN.
    return moved.keep((x1 < x2) | (x1 > x2), x2.keep(x1.equals(x1), x1))


def _floored_rest(x1: Term, x2: Term) -> tuple[Term, Term]:
    """C's remainder, and where it lacks the sign of x2."""
    rest = x1.apply("fmod", x2)
    return rest, (rest * x2.apply("sign")) < 0


def remainder(x1: Term, x2: Term) -> Term:
    rest, has_other_sign = _floored_rest(x1, x2)
    return (rest + x2).keep(has_other_sign, rest).apply("copysign", x2)


def floor_divide(x1: Term, x2: Term) -> Term:
    """From the exact remainder, as in Python: the rounded quotient of 1 and 0.1 is 10, but the true one is below."""
    rest, has_other_sign = _floored_rest(x1, x2)
    quotient, whole = x1 / x2, ((x1 - rest) / x2).apply("round") - has_other_sign.cast(x1.dtype)
    return whole.apply("copysign", quotient).keep(rest.equals(rest) & (abs(x2) < math.inf), quotient)
