"""The functions that are composed of steps. An operand that is None is left out."""

import functools
import math

from xnpy.core.dtypes import int64
from xnpy.core.programs import elementary
from xnpy.core.programs.builder import Term
from xnpy.core.programs.program import StepKind


def applied(x1: Term, x2: Term, kind: StepKind) -> Term:
    return x1.apply(kind, x2)


def function(x: Term, kind: StepKind, parameter: Term | None) -> Term:
    return x.apply(kind) if parameter is None else x.apply(kind, parameter)


def scale_add(x: Term, scale: Term, add: Term) -> Term:
    return x * scale + add


def clip(x: Term, least: Term, most: Term) -> Term:
    return x.apply("maximum", least).apply("minimum", most)


def leaky_relu(x: Term, slope: Term) -> Term:
    return x.keep(x > 0, x * slope)


def softplus(x: Term, beta: Term, threshold: Term) -> Term:
    scaled = x * beta
    return x.keep(scaled > threshold, elementary.log1p(scaled.apply("exp")) * beta.apply("recip"))


def hardsigmoid(x: Term) -> Term:
    ramp = (x + 3).apply("relu") * (1 / 6)
    return ramp.unless(ramp > 1, 1)


def hardswish(x: Term) -> Term:
    return x * hardsigmoid(x)


def mish(x: Term) -> Term:
    """tanh(log(1 + e)) is n / (n + 2), where n = e (e + 2)."""
    power = x.apply("minimum", 30).apply("exp")
    n = power * (power + 2)
    return x * (n / (n + 2))


def position(first: Term, outside: Term, *axes: Term) -> Term:
    """Where ids lead in a table, or `outside` if one is out of range. Each axis gives its ids, length and step."""
    zero, total, checks = first.builder.scalar(0, int64), first, []
    for ids, length, step in zip(axes[0::3], axes[1::3], axes[2::3], strict=True):
        counted = (ids + length).keep(ids < zero, ids)
        checks.append(counted.apply("ge", zero) & (counted < length))
        total = total + counted * step
    return total.keep(functools.reduce(Term.__and__, checks), outside)


def from_zero(ids: Term, length: Term) -> Term:
    """The ids with each negative one replaced by `length`, so that a lookup refuses it."""
    return ids.unless(ids < 0, length)


def checked_total(count: Term, running: Term, total: Term) -> Term:
    """The total of some counts, or -1 at a count that is negative, or at which their running sum has wrapped."""
    return total.unless(count.apply("minimum", running) < 0, -1)


def digit(number: Term, place: Term | None, base: Term | None) -> Term:
    """number // place % base, of a number from 0 on."""
    rest = number if place is None else number / place
    return rest if base is None else rest - rest / base * base


def kept_where(x: Term, condition: Term, otherwise: Term) -> Term:
    return x.keep(condition, otherwise)


def replaced_where(x: Term, condition: Term, replacement: Term) -> Term:
    return replacement.keep(condition, x)


def isinf(x: Term) -> Term:
    return x.apply("eq", math.inf) | x.apply("eq", -math.inf)


def isfinite(x: Term) -> Term:
    return (x > -math.inf) & (x < math.inf)


def square_times(x: Term, factor: Term) -> Term:
    return x.apply("sqr") * factor


def _truncated_division(x1: Term, x2: Term) -> tuple[Term, Term, Term]:
    """The quotient and remainder of a division that rounds toward zero, and where that was upward."""
    quotient = x1 / x2
    rest = (x1 - quotient * x2).keep(x2.apply("ne", 0), 0)
    return quotient, rest, rest.apply("ne", 0) & (rest < 0).apply("ne", x2 < 0)


def floor_divide(x1: Term, x2: Term) -> Term:
    quotient, _, is_too_high = _truncated_division(x1, x2)
    return quotient - is_too_high.cast(quotient.dtype)


def remainder(x1: Term, x2: Term) -> Term:
    _, rest, is_too_high = _truncated_division(x1, x2)
    return (rest + x2).keep(is_too_high, rest)


def gated_activation(gate: Term, up: Term, kind: StepKind) -> Term:
    return gate.apply(kind) * up


def _affine(x: Term, weight: Term | None, bias: Term | None) -> Term:
    x = x if weight is None else x * weight
    return x if bias is None else x + bias


def batch_norm(x: Term, mean: Term, variance: Term, weight: Term | None, bias: Term | None, eps: Term) -> Term:
    return _affine(x - mean, _affine((variance + eps).apply("rsqrt"), weight, None), bias)


# Along rows, each of `count` elements


def softmax(x: Term) -> Term:
    powers = (x - x.apply("max")).apply("exp")
    return powers / powers.apply("sum")


def log_softmax(x: Term) -> Term:
    shifted = x - x.apply("max")
    return shifted - shifted.apply("exp").apply("sum").apply("log")


def dot(x1: Term, x2: Term) -> Term:
    return (x1 * x2).apply("sum")


def normalize(x: Term, eps: Term, p: Term | str) -> Term:
    """A `p` that needs no power comes as its name."""
    if isinstance(p, Term):
        norm = abs(x).apply("pow", p).apply("sum").apply("power", p.apply("recip"))
    else:
        norm = dot(x, x).apply("sqrt") if p == "2" else abs(x).apply("sum" if p == "1" else "max")
    return x / norm.apply("maximum", eps)


def _mean_square(x: Term, count: Term) -> Term:
    return x.apply("sqr").apply("sum") / count


def _centred(x: Term, first: Term, count: Term) -> Term:
    """x less its mean.

    The row's first value is taken off first. So equal values give exactly 0, and close ones lose no digits to the
    rounding of a large mean.
    """
    near = x - first
    return near - near.apply("sum") / count


def var(x: Term, first: Term, count: Term, freedom: Term) -> Term:
    return _mean_square(_centred(x, first, count), freedom)


def std(x: Term, first: Term, count: Term, freedom: Term) -> Term:
    return var(x, first, count, freedom).apply("sqrt")


def rms_norm(x: Term, weight: Term | None, count: Term, eps: Term) -> Term:
    return _affine(x * (_mean_square(x, count) + eps).apply("rsqrt"), weight, None)


def layer_norm(x: Term, first: Term, weight: Term | None, bias: Term | None, count: Term, eps: Term) -> Term:
    return _affine(rms_norm(_centred(x, first, count), None, count, eps), weight, bias)


def standardised(x: Term, count: int, eps: float) -> Term:
    """`layer_norm` without weights, for an x that is not in memory, so that its row's first value cannot be loaded.

    A rough mean is taken off instead, whose sum cannot overflow. What is left has too small a mean to cancel much of
    its mean square, so the two need only one more pass together.
    """
    near = x - (x * (1 / count)).apply("sum")
    mean, square = near.apply("sum") / count, near.apply("sqr").apply("sum") / count
    # Rounding must not make the variance negative, and one that has overflowed must stay infinite.
    variance = square - (mean * mean).keep(square > mean * mean, 0)
    return (near - mean) * (variance + eps).apply("rsqrt")
