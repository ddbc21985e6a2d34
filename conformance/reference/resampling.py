"""Pooling, upsampling and resampling."""

import numpy as np

from xnpy.conformance.reference.arrays import first
from xnpy.conformance.tolerance import Expected, any_order_roundings, unit
from xnpy.core.dtypes import Array, DType
from xnpy.core.plans import Pool

__all__ = ["avg_pool2d", "max_pool2d", "resample", "upsample_nearest1d", "upsample_nearest2d"]


def _windows(x: Array, plan: Pool, padding: float, beyond: float) -> Array:
    x = np.pad(x, [(0, 0), (0, 0), *((p, p) for p in plan.padding)], constant_values=padding)
    x = np.pad(x, [(0, 0), (0, 0), *((0, w * plan.ceil_mode) for w in plan.window)], constant_values=beyond)
    windows = np.lib.stride_tricks.sliding_window_view(x, plan.window, (2, 3))
    return windows[:, :, :: plan.stride[0], :: plan.stride[1]][:, :, : plan.dst.shape[2], : plan.dst.shape[3]]


def avg_pool2d(dtype: DType, dst: Array, src: Array, *, plan: Pool) -> Expected:
    windows, area = _windows(first(src, *plan.src.shape), plan, 0, 0), plan.window[0] * plan.window[1]
    counts = _windows(np.ones((1, 1, *plan.src.shape[2:])), plan, plan.count_include_pad, 0).sum(axis=(4, 5))
    slack = unit(dtype) * any_order_roundings(area) * np.abs(windows).sum(axis=(4, 5)) / counts
    return Expected(windows.sum(axis=(4, 5)) / counts, slack)


def max_pool2d(dtype: DType, dst: Array, src: Array, *, plan: Pool) -> Expected:
    return Expected(_windows(first(src, *plan.src.shape), plan, -np.inf, -np.inf).max(axis=(4, 5)), 0.0)


def upsample_nearest1d(dtype: DType, dst: Array, src: Array, *, rows: int, width: int, dst_width: int) -> Expected:
    return Expected(first(src, rows, width)[:, [i * width // dst_width for i in range(dst_width)]])


def upsample_nearest2d(
    dtype: DType, dst: Array, src: Array, *, planes: int, height: int, width: int, dst_height: int, dst_width: int
) -> Expected:
    rows = first(src, planes, height, width)[:, [i * height // dst_height for i in range(dst_height)]]
    return Expected(rows[:, :, [j * width // dst_width for j in range(dst_width)]])


def resample(
    dtype: DType,
    dst: Array,
    src: Array,
    starts: Array,
    weights: Array,
    *,
    outer: int,
    dim: int,
    inner: int,
    size: int,
    taps: int,
) -> Expected:
    positions = np.clip(np.clip(starts[:size], -taps, dim) + np.arange(taps)[:, None], 0, dim - 1)
    factors = first(weights, taps, size, 1)
    terms = np.where(factors != 0, first(src, outer, dim, inner)[:, positions] * factors, 0)
    return Expected(terms.sum(axis=1), unit(dtype) * any_order_roundings(taps) * np.abs(terms).sum(axis=1))
