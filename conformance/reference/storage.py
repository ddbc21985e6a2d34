"""fill, copy and casts."""

import math

import numpy as np

from xnpy.conformance.tolerance import Expected
from xnpy.core.dtypes import Array, DType, Scalar, bool_

__all__ = ["copy", "fill", "to_dtype"]


def fill(dtype: DType, dst: Array, *, value: Scalar, count: int) -> Expected:
    return Expected(np.full(count, value, dst.dtype))


def copy(dtype: DType, dst: Array, src: Array, *, count: int) -> Expected:
    return Expected(src[:count])


def _saturated(value: float, valid: range) -> int:
    return 0 if math.isnan(value) else int(min(max(value, valid[0]), valid[-1]))


def _with_precision(value: int, bits: int) -> float:
    """Round in integers, as a detour through float64 would round twice."""
    step = 1 << max(abs(value).bit_length() - bits, 0)
    quotient, remainder = divmod(value, step)
    return float((quotient + (2 * remainder > step or (2 * remainder == step and quotient % 2))) * step)


def to_dtype(dtype: DType, dst: Array, src: Array, *, count: int) -> Expected:
    from_float = src.dtype.kind == "f"
    if dtype is bool_ or from_float == dtype.is_float:
        return Expected(src[:count])
    if from_float:
        return Expected(np.array([_saturated(value, dtype.integer_range) for value in src[:count].tolist()], dst.dtype))
    return Expected(np.array([_with_precision(value, dtype.precision) for value in src[:count].tolist()], np.float64))
