"""How a result is judged.

The reference gives each element's exact value and a slack: the error that correct code may have made before its one
final rounding. A result passes if it lies between the roundings of value - slack and value + slack. So a half type
is held to the accuracy of float32 arithmetic, and rounding twice or truncating is caught.
"""

import functools
import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from xnpy.conformance.data import wide_type
from xnpy.core.dtypes import FLOAT8S, Array, DType, bfloat16, bool_, float8_e4m3fn, float8_e5m2, float16, float64

ROUNDINGS_PER_FUNCTION = 8
"""What exp, log, sin and their like may lose: 4 units in the last place."""

# The exponent of the smallest normal value, and the largest finite value.
_NARROW_FLOATS = {
    float8_e4m3fn: (-6, 448.0), float8_e5m2: (-14, 57344.0), float16: (-14, 65504.0), bfloat16: (-126, 255 * 2.0**120),
}  # fmt: skip


class Bounds(NamedTuple):
    """The least and the greatest value that correct code may hold, with -0 below +0. Both are NaN for a NaN."""

    low: Array
    high: Array
    is_open: Array
    """Where any value is right, as after a comparison of numbers that are equal within their errors."""


@dataclass(frozen=True)
class Expected:
    """What an op writes to one destination."""

    values: Array
    slack: Array | float | None = None
    """None for moved data and integers, where even the sign of a zero must match."""
    positions: Array | None = None
    """Where the values go, if not from 0 on. A position that is listed twice may hold either value."""
    bounds: Bounds | None = None
    """In place of a slack, for a result whose error has come through many steps."""


def unit(dtype: DType) -> float:
    """The relative error of one rounding in the compute type. Twice that for float64, as the reference rounds too."""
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


def model_error(dtype: DType, *, is_quantized: bool = False) -> float:
    """The root mean square of the errors that a small model may make, as a share of that of its result.

    Errors come through too many steps to be bounded, so this is about three times the most that built-in backends make.
    """
    share = 24 * 2.0**-dtype.precision if dtype.is_half else 128 * unit(dtype)
    return share + 0.1 * is_quantized


def round_to(values: Array, dtype: DType) -> Array:
    """float64 values rounded to a float dtype, halves to even, or integers wrapped to an integer dtype."""
    if dtype is bool_:
        return np.asarray(values != 0).astype(np.int64)
    if not dtype.is_float:
        return values.astype(wide_type(dtype)).astype(dtype.numpy).astype(wide_type(dtype))
    values = np.asarray(values, np.float64)
    if dtype in _NARROW_FLOATS:
        return _round_to_narrow(values.ravel(), dtype).reshape(values.shape)
    return values.astype(dtype.numpy, copy=False).astype(np.float64, copy=False)


def _round_to_narrow(values: Array, dtype: DType) -> Array:
    """Round by adding and subtracting a number whose last place is `dtype`'s. ml_dtypes' casts would round twice."""
    lowest, largest = _NARROW_FLOATS[dtype]
    binade = (values.view(np.int64) & 0x7FF << 52).view(np.float64)
    np.clip(binade, 2.0**lowest, 2.0**128, out=binade)
    binade *= 2.0 ** (53 - dtype.precision)
    rounded = np.abs(values)
    rounded += binade
    rounded -= binade
    rounded[rounded > largest] = largest if dtype in FLOAT8S else np.inf
    if dtype in FLOAT8S:
        rounded[np.isinf(values)] = np.nan if dtype is float8_e4m3fn else np.inf
    return np.copysign(rounded, values, out=rounded)


def narrow(values: Array, dtype: DType) -> Array:
    """Wide values as an array of `dtype`, rounded once."""
    if dtype is bfloat16 or dtype in FLOAT8S:
        # float32 holds the rounded values exactly, and ml_dtypes casts from it far faster.
        return round_to(values, dtype).astype(np.float32).astype(dtype.numpy)
    return values.astype(dtype.numpy)


def widen(array: Array) -> Array:
    """A backend's array in its `wide_type`. A bool keeps its byte, so that a true other than 1 shows."""
    dtype = DType.from_numpy(array.dtype)
    if dtype in FLOAT8S:
        return _every_value(dtype)[array.view(np.uint8)]
    return (array.view(np.uint8) if dtype is bool_ else array).astype(wide_type(dtype))


@functools.cache
def _every_value(float8: DType) -> Array:
    return np.arange(256, dtype=np.uint8).view(float8.numpy).astype(np.float64)


def worst_mismatch(result: Array, expected: Expected, dtype: DType, is_poison: Array | None = None) -> str | None:
    """Describe the element that is furthest out of tolerance, if any is, and the wrong ones that hold the poison."""
    wanted = expected.values.ravel()
    positions = None if expected.positions is None else expected.positions.ravel()
    got = widen(result[: wanted.size] if positions is None else result[positions])
    if expected.bounds:
        low, high, is_open = (each.ravel() for each in expected.bounds)
        has_a_right_sign = (np.signbit(got) == np.signbit(low)) | (np.signbit(got) == np.signbit(high))
        passes = is_open | (low <= got) & (got <= high) & has_a_right_sign
    elif expected.slack is None or not dtype.is_float or not np.any(expected.slack):
        low = high = round_to(wanted, dtype)
        passes = got == low
        if dtype.is_float and expected.slack is None:
            passes &= np.signbit(got) == np.signbit(low)
    else:
        slack = np.broadcast_to(expected.slack, expected.values.shape).ravel()
        slack = np.where(np.isfinite(wanted) & np.isfinite(slack), slack, 0)
        low, high = round_to(wanted - slack, dtype), round_to(wanted + slack, dtype)
        passes = (low <= got) & (got <= high)
    if dtype.is_float:
        passes |= np.isnan(got) & np.isnan(low)
    if positions is not None and not passes.all():
        satisfied = np.zeros(result.size, bool)
        satisfied[positions[passes]] = True
        passes = satisfied[positions]
    if passes.all():
        return None
    positions = np.arange(wanted.size) if positions is None else positions
    distance = np.abs(got.astype(np.float64) - wanted) / np.maximum(high - low, np.finfo(np.float64).tiny)
    worst = int(np.argmax(np.where(passes, -1, np.where(np.isnan(distance), np.inf, distance))))
    exact = low[worst] == high[worst] or np.isnan(low[worst])
    allowed = f"exactly {low[worst].item()!r}" if exact else f"{low[worst].item()!r} to {high[worst].item()!r}"
    stale = positions[:0] if is_poison is None else np.unique(positions[~passes & is_poison[positions]])
    hint = f"\nthe poison is still in {len(stale)} of them, first in element {stale[0]}" if len(stale) else ""
    return (
        f"{np.count_nonzero(~passes)} of {passes.size} elements are wrong. The worst is element {positions[worst]}: "
        f"got {got[worst].item()!r}, expected {wanted[worst].item()!r}, tolerance {allowed}{hint}"
    )
