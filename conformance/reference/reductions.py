"""The ops along one axis."""

import functools
import math
from collections.abc import Callable

import numpy as np

from xnpy.conformance.reference.arrays import first
from xnpy.conformance.tolerance import Expected, any_order_roundings, pairwise_roundings, unit
from xnpy.core.dtypes import Array, DType, float64

__all__ = [
    "arg_reduce", "cumulative_sum", "reduce", "reduce_argmax", "reduce_argmin", "reduce_max", "reduce_mean",
    "reduce_min", "reduce_sum", "sort", "top_k",
]  # fmt: skip


def _lines(src: Array, *, outer: int, dim: int, inner: int) -> Array:
    """One contiguous row for each result."""
    return np.ascontiguousarray(first(src, outer, dim, inner).swapaxes(1, 2)).reshape(outer * inner, dim)


def _winners(lines: Array, kind: str) -> Array:
    best = np.fmax.reduce(lines, axis=1) if kind == "max" else np.fmin.reduce(lines, axis=1)
    is_nan = lines != lines
    candidates = np.where(is_nan.any(axis=1, keepdims=True), is_nan, lines == best[:, None])
    return np.asarray(np.where(candidates, np.arange(lines.shape[1]), lines.shape[1]).min(axis=1))


def reduce(dtype: DType, dst: Array, src: Array, *, kind: str, **sizes: int) -> Expected:
    lines = _lines(src, **sizes)
    if kind != "sum":
        return Expected(lines[np.arange(len(lines)), _winners(lines, kind)], 0.0)
    return Expected(lines.sum(axis=1), unit(dtype) * pairwise_roundings(lines.shape[1]) * np.abs(lines).sum(axis=1))


def arg_reduce(dtype: DType, dst: Array, src: Array, *, kind: str, **sizes: int) -> Expected:
    return Expected(_winners(_lines(src, **sizes), kind))


reduce_sum = functools.partial(reduce, kind="sum")
reduce_max = functools.partial(reduce, kind="max")
reduce_min = functools.partial(reduce, kind="min")
reduce_argmax = functools.partial(arg_reduce, kind="max")
reduce_argmin = functools.partial(arg_reduce, kind="min")


def reduce_mean(dtype: DType, dst: Array, src: Array, **sizes: int) -> Expected:
    terms = _lines(src, **sizes)
    dim = terms.shape[1]
    return Expected(
        terms.sum(axis=1) / dim, unit(dtype) * (pairwise_roundings(dim) + 2) * np.abs(terms).sum(axis=1) / dim
    )


def cumulative_sum(dtype: DType, dst: Array, src: Array, *, outer: int, dim: int, inner: int) -> Expected:
    x = first(src, outer, dim, inner)
    # A float64 scan has no wider type to accumulate in, here or in a backend.
    roundings = any_order_roundings(dim) if dtype is float64 else pairwise_roundings(dim)
    return Expected(x.cumsum(axis=1), unit(dtype) * roundings * np.abs(x).cumsum(axis=1))


def _in_order(
    src: Array, outer: int, dim: int, inner: int, k: int, key: Callable[[float], tuple[int, float]]
) -> tuple[Expected, Expected]:
    def ranked(line: list[float]) -> list[int]:
        return sorted(range(dim), key=lambda i: key(line[i]))[:k]

    order = np.array([ranked(line) for line in _lines(src, outer=outer, dim=dim, inner=inner).tolist()], np.int64)
    order = order.reshape(outer, inner, k).swapaxes(1, 2)
    return Expected(np.take_along_axis(first(src, outer, dim, inner), order, axis=1), 0.0), Expected(order)


def top_k(
    dtype: DType, values: Array, indices: Array, src: Array, *, outer: int, dim: int, inner: int, k: int
) -> tuple[Expected, Expected]:
    return _in_order(src, outer, dim, inner, k, lambda x: (0, 0) if math.isnan(x) else (1, -x))


def sort(
    dtype: DType, values: Array, indices: Array, src: Array, *, outer: int, dim: int, inner: int
) -> tuple[Expected, Expected]:
    return _in_order(src, outer, dim, inner, dim, lambda x: (1, 0) if math.isnan(x) else (0, x))
