"""softmax and the norms."""

import numpy as np

from xnpy.conformance.reference.arrays import first
from xnpy.conformance.tolerance import ROUNDINGS_PER_FUNCTION, Expected, pairwise_roundings, smallest_normal, unit
from xnpy.core.dtypes import Array, DType

__all__ = ["layer_norm", "rms_norm", "softmax"]


def _row_mean(x: Array) -> Array:
    return np.asarray(x.sum(axis=1, keepdims=True) / x.shape[1])


def softmax(dtype: DType, dst: Array, src: Array, *, rows: int, cols: int) -> Expected:
    x = first(src, rows, cols)
    shifted = x - x.max(axis=1, keepdims=True, initial=-np.inf)
    y = np.exp(shifted) / np.exp(shifted).sum(axis=1, keepdims=True)
    # A rounding of the argument of exp becomes a relative error of that size in its result.
    roundings = 3 * np.abs(shifted) + 2 * ROUNDINGS_PER_FUNCTION + pairwise_roundings(cols)
    return Expected(y, np.where(np.isinf(shifted), 0, unit(dtype) * roundings * y + 2 * smallest_normal(dtype)))


def rms_norm(dtype: DType, dst: Array, src: Array, weight: Array, *, rows: int, cols: int, eps: float) -> Expected:
    x = first(src, rows, cols)
    y = x / np.sqrt(_row_mean(x * x) + eps) * weight[:cols]
    return Expected(y, unit(dtype) * (pairwise_roundings(cols) / 2 + ROUNDINGS_PER_FUNCTION) * np.abs(y))


def layer_norm(
    dtype: DType,
    dst: Array,
    src: Array,
    weight: Array,
    bias: Array,
    *,
    rows: int,
    cols: int,
    eps: float,
    remove_mean: bool = True,
) -> Expected:
    x = first(src, rows, cols)
    centred = x - _row_mean(x)
    centred -= _row_mean(centred)
    variance = _row_mean(centred * centred) + eps
    gain = weight[:cols] / np.sqrt(variance)
    scaled = (centred if remove_mean else x) * gain
    is_constant = (x == x[:, :1]).all(axis=1, keepdims=True)
    mean_error = np.where(is_constant, 0, unit(dtype) * (pairwise_roundings(cols) + 2) * _row_mean(np.abs(x)))
    relative = unit(dtype) * (pairwise_roundings(cols) / 2 + ROUNDINGS_PER_FUNCTION) + mean_error / np.sqrt(variance)
    slack = relative * np.abs(scaled) + remove_mean * mean_error * np.abs(gain) + unit(dtype) * np.abs(bias[:cols])
    return Expected(scaled + bias[:cols], slack)
