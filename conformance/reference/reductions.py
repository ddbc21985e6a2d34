"""The ops along one axis."""

import functools

import numpy as np

from xnpy.conformance.reference.arrays import first
from xnpy.conformance.tolerance import Expected, any_order_roundings, pairwise_roundings, smallest_normal, unit
from xnpy.core.dtypes import Array, DType, float64

__all__ = [
    "arg_reduce", "cumulative_prod", "cumulative_sum", "reduce", "reduce_argmax", "reduce_argmin", "reduce_max",
    "reduce_mean", "reduce_min", "reduce_prod", "reduce_sum", "sort", "top_k",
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


def _with_slack_of_products(dtype: DType, products: Array, factors: int) -> Expected:
    """Each factor costs a rounding, however they are grouped."""
    return Expected(products, unit(dtype) * any_order_roundings(factors) * np.abs(products) + smallest_normal(dtype))


def cumulative_prod(dtype: DType, dst: Array, src: Array, *, outer: int, dim: int, inner: int) -> Expected:
    return _with_slack_of_products(dtype, first(src, outer, dim, inner).cumprod(axis=1), dim)


def reduce_prod(dtype: DType, dst: Array, src: Array, **sizes: int) -> Expected:
    factors = _lines(src, **sizes)
    return _with_slack_of_products(dtype, factors.prod(axis=1), factors.shape[1])


def _in_order(x: Array, keys: Array, goes_last: Array, k: int) -> tuple[Expected, Expected]:
    """lexsort is stable, and its last key counts most."""
    order = np.lexsort((np.where(np.isnan(x), keys.dtype.type(0), keys), goes_last), axis=1)[:, :k]
    return Expected(np.take_along_axis(x, order, axis=1), 0.0), Expected(order)


def top_k(
    dtype: DType, values: Array, indices: Array, src: Array, *, outer: int, dim: int, inner: int, k: int
) -> tuple[Expected, Expected]:
    x = first(src, outer, dim, inner)
    # Negating would wrap the least integer, and every unsigned one.
    return _in_order(x, -x if dtype.is_float else ~x, ~np.isnan(x), k)


def sort(
    dtype: DType, values: Array, indices: Array, src: Array, *, outer: int, dim: int, inner: int
) -> tuple[Expected, Expected]:
    x = first(src, outer, dim, inner)
    return _in_order(x, x, np.isnan(x), dim)
