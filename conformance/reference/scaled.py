"""Products with a scaled weight."""

import numpy as np

from xnpy.conformance.reference.arrays import first
from xnpy.conformance.tolerance import Expected, any_order_roundings, round_to, unit
from xnpy.core.dtypes import Array, DType, float8_e4m3fn, float8_e5m2, float16, int8
from xnpy.core.plans import ScaledGemm

__all__ = ["scaled_gemm"]

_LARGEST = {int8: 127, float8_e4m3fn: 448, float8_e5m2: 57344}

_FLOAT8_SUM_ERROR = 2.0**-8
"""Tensor cores add runs of 128 float8 products with about 14 bits, and truncate."""


def _moved_by_rounding(x: Array, codes: DType, block: int) -> Array:
    magnitudes = np.abs(x)
    peaks = np.maximum.reduceat(magnitudes, np.arange(0, x.shape[1], block), axis=1).repeat(block, axis=1)
    peaks = peaks[:, : x.shape[1]]
    step = peaks / _LARGEST[codes]
    rounded = np.rint(x / step) if codes is int8 else round_to(x / step, codes)
    # A backend may round to e4m3 in place of e5m2. That is finer, except among e4m3's subnormals.
    subnormal = peaks / 448 * 2.0**-10 if codes is float8_e5m2 else 0
    return np.where(step > 0, np.abs(rounded * step - x) + subnormal, 0)


def scaled_gemm(
    dtype: DType,
    dst: Array,
    src: Array,
    weight: Array,
    scale: Array | None = None,
    *,
    plan: ScaledGemm,
    codes: DType | None = None,
) -> Expected:
    """`codes` is the weight's dtype, which matters only with `round_input`."""
    m, n, k = plan.m, plan.n, plan.k
    if not m * n * k:
        return Expected(np.zeros((m, n)), 0.0)
    scales = np.ones(plan.scales.shape) if scale is None else first(scale, *plan.scales.shape)
    scales = scales[np.arange(n)[:, None] // plan.block_rows, np.arange(k) // plan.block_cols]
    x, w = first(src, m, k), first(weight, n, k) * scales
    # The 8 further roundings are for the weight's scale, the input's scale, and the products with them.
    relative, weight_error, moved = unit(dtype) * (any_order_roundings(k) + 8), np.zeros_like(w), np.zeros_like(x)
    if dtype.is_half:
        is_exact = np.abs(np.frexp(scales)[0]) == 0.5
        weight_error += np.where(is_exact, 0, 2.0**-dtype.precision * np.abs(w))
    if dtype is float16:
        # A row may be brought into float16's range as a whole, where its smallest values are subnormal.
        weight_error += 2.0**-24 * np.abs(scales).max(axis=1, keepdims=True)
    if plan.round_input and codes in _LARGEST:
        moved = np.max([_moved_by_rounding(x, codes, block) for block in (32, 128, k)], axis=0)
        relative += 0 if codes is int8 else _FLOAT8_SUM_ERROR
    return Expected(x @ w.T, moved @ np.abs(w).T + (np.abs(x) + moved) @ (weight_error + relative * np.abs(w)).T)
