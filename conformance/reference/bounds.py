"""Interval arithmetic: what a step may give for any operands within their bounds.

Each step has the tolerance of its own op, and its bounds are rounded as its value is. So a chain of exact steps stays
exact, and a backend that fuses a product and a sum into one rounding is caught.
"""

import functools
import itertools
import operator
from collections.abc import Sequence
from typing import Final

import numpy as np

from xnpy.conformance.reference import elementwise, steps, storage
from xnpy.conformance.tolerance import Bounds, Expected, pairwise_roundings, round_to, unit
from xnpy.core.dtypes import Array, DType, bool_

_CURVED: Final = ("cos", "sin", "silu", "gelu_erf", "gelu_tanh")
"""Functions with a peak or trough away from 0. Their second derivative, at most 1, bounds how far they bulge."""
_WITH_SIGNED_ZEROS: Final = ("abs", "neg", "add", "sub", "mul", "div")


def exactly(values: Array) -> Bounds:
    return Bounds(values, values, np.zeros(values.shape, bool))


def _ends(x: Bounds) -> list[Array]:
    return [x.low] if x.low is x.high else [x.low, x.high]


def _meets_zero(x: Bounds) -> Array:
    """Whether 0 lies between the ends, and so is missed by looking at the ends alone."""
    return np.asarray(np.signbit(x.low) & ~np.signbit(x.high) & (x.low <= x.high))


def hull(results: Sequence[Array], dtype: DType, is_open: Array) -> Bounds:
    """The bounds of some results, each of which correct code may have before it rounds to `dtype`."""
    rounded = [round_to(each, dtype) for each in results]
    if len(rounded) == 1:
        return Bounds(rounded[0], rounded[0], is_open)
    low, high = (np.asarray(functools.reduce(extreme, rounded)) for extreme in (np.minimum, np.maximum))
    if not dtype.is_float:
        return Bounds(low, low, is_open | (low != high))
    signs = [np.signbit(each) for each in rounded]
    np.copysign(low, 0.5 - functools.reduce(np.logical_or, signs), out=low)
    np.copysign(high, 0.5 - functools.reduce(np.logical_and, signs), out=high)
    return Bounds(low, high, is_open | (np.isnan(low) & ~np.isnan(functools.reduce(np.fmin, rounded))))


def extremes(expected: Expected, keeps_signed_zeros: bool = False) -> list[Array]:
    """The ends of an op's tolerance."""
    values, slack = expected.values, expected.slack
    if slack is None or values.dtype.kind != "f" or (keeps_signed_zeros and not np.any(slack)):
        return [values]
    slack = np.where(np.isfinite(values) & np.isfinite(slack), slack, 0)
    if keeps_signed_zeros:
        return [np.copysign(np.maximum(np.abs(values) + each, 0), values) for each in (-slack, slack)]
    return [-(slack - values), values + slack]


def unary(dtype: DType, kind: str, x: Bounds, parameter: float) -> Bounds:
    points, is_open, results = _ends(x), x.is_open, []
    if (meets_zero := _meets_zero(x)).any():
        points.append(np.where(meets_zero, 0.0, x.low))
        is_open = is_open | meets_zero & (kind == "recip" or (kind == "pow" and parameter < 0))
    for point in points:
        flat = elementwise.unary(dtype, point, point.ravel(), kind=kind, count=point.size, parameter=parameter)
        results += [each.reshape(point.shape) for each in extremes(flat, kind in _WITH_SIGNED_ZEROS)]
    if kind in _CURVED and x.low is not x.high:
        bulge = np.where(x.low < x.high, (x.high - x.low) ** 2 / 8, 0)
        results = [each + side for each in results for side in (-bulge, bulge)]
    return hull(results, dtype, is_open)


def binary(dtype: DType, kind: str, x: Bounds, y: Bounds) -> Bounds:
    is_open, results = x.is_open | y.is_open, []
    for lhs, rhs in itertools.product(_ends(x), _ends(y)):
        ends = extremes(elementwise.combine(dtype, kind, *np.broadcast_arrays(lhs, rhs)), kind in _WITH_SIGNED_ZEROS)
        results += [np.reshape(each, is_open.shape) for each in ends]
    if kind == "div":
        is_open = is_open | _meets_zero(y) | _meets_zero(x) & ((y.low == 0) | (y.high == 0))
    elif kind == "mul":
        for one, other in ((x, y), (y, x)):
            is_open = is_open | _meets_zero(one) & (np.isinf(other.low) | np.isinf(other.high))
    return hull(results, dtype, is_open)


def step_only(dtype: DType, kind: str, x: Bounds, y: Bounds) -> Bounds:
    """A kind that no op has. These functions jump, so any result passes where an operand is not known exactly."""
    is_open = x.is_open | y.is_open | (x.low < x.high) | (y.low < y.high)
    ends = extremes(steps.combine(dtype, kind, *np.broadcast_arrays(x.low, y.low)), keeps_signed_zeros=True)
    return hull([np.reshape(each, is_open.shape) for each in ends], dtype, is_open)


def compare(kind: str, x: Bounds, y: Bounds) -> Bounds:
    outcomes = [np.asarray(getattr(operator, kind)(*pair)) for pair in itertools.product(_ends(x), _ends(y))]
    may_touch = (x.low <= y.high) & (y.low <= x.high) & ((x.low < x.high) | (y.low < y.high))
    return hull(outcomes, bool_, x.is_open | y.is_open | may_touch & (kind in ("eq", "ne")))


def where(condition: Bounds, x: Bounds, y: Bounds) -> Bounds:
    low, high, is_open = (np.where(condition.low, *pair) for pair in zip(x, y, strict=True))
    return Bounds(low, low if x.low is x.high and y.low is y.high else high, is_open | condition.is_open)


def cast(dtype: DType, x: Bounds) -> Bounds:
    if dtype is bool_:
        return compare("ne", x, exactly(np.zeros_like(x.low)))
    like = round_to(np.zeros(0), dtype)
    ends = [storage.to_dtype(dtype, like, end.ravel(), count=end.size).values.reshape(end.shape) for end in _ends(x)]
    return hull(ends, dtype, x.is_open)


def reduce(dtype: DType, kind: str, x: Bounds, row_axes: int) -> Bounds:
    """Reduce the last `row_axes` axes, and keep them with length 1."""
    outer = x.low.shape[: x.low.ndim - row_axes]
    shape, results = (*outer, *[1] * row_axes), []
    for end in _ends(x):
        rows = np.ascontiguousarray(end).reshape(*shape[:-1], -1)
        slack = unit(dtype) * pairwise_roundings(rows.shape[-1]) * np.abs(rows).sum(-1, keepdims=True)
        results += extremes(Expected(getattr(rows, kind)(-1, keepdims=True), slack if kind == "sum" else 0.0))
    return hull(results, dtype, np.asarray(x.is_open.reshape(*shape[:-1], -1).any(-1, keepdims=True)))
