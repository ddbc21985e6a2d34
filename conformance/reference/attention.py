"""Attention, one head at a time."""

import itertools

import numpy as np

from xnpy.conformance.reference.arrays import places, read
from xnpy.conformance.tolerance import ROUNDINGS_PER_FUNCTION, Expected, any_order_roundings, unit
from xnpy.core.dtypes import Array, DType, float16
from xnpy.core.plans import Attention

__all__ = ["apply_causality_mask", "attention"]


def apply_causality_mask(dtype: DType, dst: Array, *, batch: int, queries: int, keys: int, offset: int = 0) -> Expected:
    _, query, key = np.indices((batch, queries, keys))
    masked = np.flatnonzero(key - query > offset)
    return Expected(np.full(masked.size, -np.inf), None, masked)


def _head(dtype: DType, q: Array, k: Array, v: Array, bias: Array, scale: float) -> tuple[Array, Array]:
    """The result of one head and its slack, with every mask given as an additive `bias`."""
    scores = np.where(bias == -np.inf, -np.inf, q @ k.T * scale + bias)
    peak = scores.max(axis=1, keepdims=True, initial=-np.inf)
    weights = np.exp(scores - peak)
    weights = np.where(peak == -np.inf, 0, weights / weights.sum(axis=1, keepdims=True))
    products = any_order_roundings(q.shape[1]) * abs(scale) * (np.abs(q) @ np.abs(k).T)
    score_error = np.where(weights > 0, unit(dtype) * (products + 3 * np.abs(scores) + 3 * np.abs(peak)), 0)
    shared = (weights * score_error).sum(axis=1, keepdims=True)
    shared += unit(dtype) * (2 * ROUNDINGS_PER_FUNCTION + any_order_roundings(len(k)))
    error = weights * (score_error + shared)
    if dtype.is_half:
        # The probabilities may be rounded, where float16 runs out of exponent early.
        error += weights * 2.0 ** (1 - dtype.precision) + (weights > 0) * (2.0**-25 if dtype is float16 else 0)
    return weights @ v, error @ np.abs(v)


def attention(
    dtype: DType,
    dst: Array,
    q: Array,
    k: Array,
    v: Array,
    mask: Array | None = None,
    kv_len: Array | None = None,
    *,
    plan: Attention,
) -> Expected:
    q, k, v = read(q, plan.q), read(k, plan.k), read(v, plan.v)
    batch, heads, queries, _ = q.shape
    biases = np.zeros((batch, heads, queries, k.shape[2]))
    if mask is not None and plan.mask is not None:
        given = read(mask, plan.mask)
        biases = given if given.dtype.kind == "f" else np.where(given, 0.0, -np.inf)
    y, slack = np.zeros((2, batch, heads, queries, v.shape[3]))
    for entry, head in itertools.product(range(batch), range(heads)):
        used, shared = k.shape[2] if kv_len is None else int(kv_len[entry]), head // (heads // k.shape[1])
        bias = biases[entry, head, :, :used]
        if plan.causal:
            bias = np.where(np.arange(used) - used > np.arange(queries)[:, None] - queries, -np.inf, bias)
        y[entry, head], slack[entry, head] = _head(
            dtype, q[entry, head], k[entry, shared, :used], v[entry, shared, :used], bias, plan.scale
        )
    return Expected(y, slack, places(plan.dst))
