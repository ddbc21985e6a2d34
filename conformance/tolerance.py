"""How a result is judged.

The reference gives each element's exact value and a slack: the error that correct code may have made before its one
final rounding. A result passes if it lies between the roundings of value - slack and value + slack. So a half type
is held to the accuracy of float32 arithmetic, and rounding twice or truncating is caught.
"""

import math
from dataclasses import dataclass

import numpy as np

from xnpy.core.dtypes import Array, DType, bool_, float16, float64

ROUNDINGS_PER_FUNCTION = 8
"""What exp, log, sin and their like may lose: 4 units in the last place."""


@dataclass(frozen=True)
class Expected:
    """What an op writes to one destination."""

    values: Array
    slack: Array | float | None = None
    """None for moved data and integers, where even the sign of a zero must match."""
    positions: Array | None = None
    """Where the values go, if not from 0 on. A position that is listed twice may hold either value."""


def unit(dtype: DType) -> float:
    """The relative error of one rounding in the compute type. In float64 the reference's own counts too."""
    return 2.0**-dtype.compute.precision * (2 if dtype is float64 else 1)


def smallest_normal(dtype: DType) -> float:
    """Results of inexact ops below this may be flushed to 0."""
    return 2.0**-1022 if dtype is float64 else 2.0**-126


def pairwise_roundings(terms: int) -> float:
    """The roundings that a term of a pairwise sum goes through, with runs of 16 added in order."""
    return min(max(terms - 1, 0), math.log2(max(terms, 1)) + 16)


def any_order_roundings(terms: int) -> float:
    """The effective roundings of a sum of products in any order: their errors add up like a random walk."""
    return 2 * math.sqrt(terms) + 4


def round_to(values: Array, dtype: DType) -> Array:
    """float64 values rounded to a float dtype, halves to even, or int64 values wrapped to an integer dtype."""
    if dtype is bool_:
        return np.asarray(values != 0).astype(np.int64)
    if not dtype.is_float:
        return values.astype(np.int64).astype(dtype.numpy).astype(np.int64)
    values = values.astype(np.float64)
    if dtype is float64:
        return values
    lowest, highest = (-13, 16) if dtype is float16 else (-125, 128)
    last_place = np.maximum(np.frexp(values)[1], lowest) - dtype.precision
    rounded = np.ldexp(np.rint(np.ldexp(values, -last_place)), last_place)
    return np.where(np.abs(rounded) >= 2.0**highest, np.copysign(np.inf, values), rounded)


def widen(array: Array) -> Array:
    """A backend's array as float64 or int64."""
    return array.astype(np.int64 if array.dtype.kind in "biu" else np.float64)


def worst_mismatch(result: Array, expected: Expected, dtype: DType) -> str | None:
    """Describe the element that is furthest out of tolerance, if any is."""
    wanted = expected.values.ravel()
    positions = np.arange(wanted.size) if expected.positions is None else expected.positions.ravel()
    got = widen(result[positions])
    if expected.slack is None or not dtype.is_float:
        low = high = round_to(wanted, dtype)
        passes = (got == low) & (np.signbit(got) == np.signbit(low))
    else:
        slack = np.broadcast_to(expected.slack, expected.values.shape).ravel()
        slack = np.where(np.isfinite(wanted) & np.isfinite(slack), slack, 0)
        low, high = round_to(wanted - slack, dtype), round_to(wanted + slack, dtype)
        passes = (low <= got) & (got <= high)
    passes |= np.isnan(got) & np.isnan(low)
    if not passes.all() and expected.positions is not None:
        passes = np.isin(positions, positions[passes])
    if passes.all():
        return None
    distance = np.abs(got.astype(np.float64) - wanted) / np.maximum(high - low, np.finfo(np.float64).tiny)
    worst = int(np.argmax(np.where(passes, -1, np.where(np.isnan(distance), np.inf, distance))))
    exact = low[worst] == high[worst] or np.isnan(low[worst])
    allowed = f"exactly {low[worst].item()!r}" if exact else f"{low[worst].item()!r} to {high[worst].item()!r}"
    return (
        f"{np.count_nonzero(~passes)} of {passes.size} elements are wrong. The worst is element {positions[worst]}: "
        f"got {got[worst].item()!r}, expected {wanted[worst].item()!r}, tolerance {allowed}"
    )
