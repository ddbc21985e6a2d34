"""Attention, one head at a time."""

from collections.abc import Iterator

import numpy as np

from xnpy.conformance.reference.arrays import places, read
from xnpy.conformance.tolerance import ROUNDINGS_PER_FUNCTION, Expected, any_order_roundings, unit
from xnpy.core.dtypes import Array, DType, float16
from xnpy.core.plans import AnyAttention

__all__ = ["apply_causality_mask", "attention", "extended_attention"]

_MANY_SEQUENCES = 1000
"""A larger batch is worked out all at once, as a loop over it would take seconds."""


def apply_causality_mask(dtype: DType, dst: Array, *, batch: int, queries: int, keys: int, offset: int = 0) -> Expected:
    _, query, key = np.indices((batch, queries, keys))
    masked = np.flatnonzero(key - query > offset)
    return Expected(np.full(masked.size, -np.inf), None, masked)


def _head(
    dtype: DType, q: Array, k: Array, v: Array, bias: Array, scale: float, softcap: float | None
) -> tuple[Array, Array]:
    """The result of one head and its slack, with every mask given as an additive `bias`. A batch may lead."""
    scaled = q @ k.swapaxes(-1, -2) * scale
    products = any_order_roundings(q.shape[-1]) * abs(scale) * (np.abs(q) @ np.abs(k).swapaxes(-1, -2))
    if softcap:
        scaled = softcap * np.tanh(scaled / softcap)
        products += (ROUNDINGS_PER_FUNCTION + 4) * np.abs(scaled)
    scores = np.where(bias == -np.inf, -np.inf, scaled + bias)
    peak = scores.max(axis=-1, keepdims=True, initial=-np.inf)
    weights = np.exp(scores - peak)
    weights = np.where(peak == -np.inf, 0, weights / weights.sum(axis=-1, keepdims=True))
    score_error = np.where(weights > 0, unit(dtype) * (products + 3 * np.abs(scores) + 3 * np.abs(peak)), 0)
    shared = (weights * score_error).sum(axis=-1, keepdims=True)
    shared += unit(dtype) * (2 * ROUNDINGS_PER_FUNCTION + any_order_roundings(k.shape[-2]))
    error = weights * (score_error + shared)
    if dtype.is_half:
        # The probabilities may be rounded to the half type. In float16 the small ones are then subnormal.
        error += weights * 2.0 ** (1 - dtype.precision) + (weights > 0) * (2.0**-25 if dtype is float16 else 0)
    return weights @ v, error @ np.abs(v)


def _sequence(
    dtype: DType, q: Array, k: Array, v: Array, bias: Array | None, sinks: Array | None, plan: AnyAttention
) -> Iterator[tuple[Array, Array]]:
    """Each head's result and slack. q, k and v are (..., heads, steps, dim), and hold only the keys in use."""
    (heads, queries, _), (kv_heads, keys, _) = q.shape[-3:], k.shape[-3:]
    distance = np.arange(keys - queries, keys)[:, None] - np.arange(keys)
    is_hidden = (plan.causal & (distance < 0)) | (np.abs(distance) >= (plan.window or np.inf))
    for head in range(heads):
        own_k, own_v = (x[..., head // (heads // kv_heads), :, :] for x in (k, v))
        masked = np.where(is_hidden, -np.inf, 0.0 if bias is None else bias[..., head, :, :keys])
        if sinks is not None:
            # A sink is a key of zeros with a value of zeros, and its logit as the bias.
            own_k, own_v = (np.insert(x, keys, 0, axis=-2) for x in (own_k, own_v))
            masked = np.insert(masked, keys, sinks[head], axis=-1)
        yield _head(dtype, q[..., head, :, :], own_k, own_v, masked, plan.scale, plan.softcap)


def extended_attention(
    dtype: DType,
    dst: Array,
    q: Array,
    k: Array,
    v: Array,
    mask: Array | None = None,
    kv_len: Array | None = None,
    sinks: Array | None = None,
    q_starts: Array | None = None,
    kv_starts: Array | None = None,
    block_table: Array | None = None,
    *,
    plan: AnyAttention,
) -> Expected:
    q, k, v, biases = read(q, plan.q), read(k, plan.k), read(v, plan.v), None
    if mask is not None and plan.mask is not None:
        given = read(mask, plan.mask)
        biases = given if given.dtype.kind == "f" else np.where(given, 0.0, -np.inf)

    def in_use(x: Array, s: int, queries: int) -> Array:
        if kv_starts is not None:
            return x[0, :, kv_starts[s] : kv_starts[s + 1]]
        used, page_size = x.shape[2] if kv_len is None else int(kv_len[s]), x.shape[2]
        if block_table is None:
            return x[s, :, :used]
        j = np.arange(max(used - queries + 1 - plan.window, 0) if plan.window else 0, used)
        return np.moveaxis(x[block_table[s * (plan.most_pages or 0) + j // page_size], :, j % page_size], 0, 1)

    y, slack = np.zeros((2, *plan.dst.shape))
    if plan.sequences > _MANY_SEQUENCES and kv_len is None and q_starts is None:
        for head, result in enumerate(_sequence(dtype, q, k, v, biases, sinks, plan)):
            y[:, head], slack[:, head] = result
        return Expected(y, slack, places(plan.dst))
    for s in range(plan.sequences if k.size else 0):
        entry, steps = (s, slice(None)) if q_starts is None else (0, slice(q_starts[s], q_starts[s + 1]))
        if queries := (own := q[entry, :, steps]).shape[1]:
            keys, values, bias = in_use(k, s, queries), in_use(v, s, queries), None if biases is None else biases[s]
            for head, result in enumerate(_sequence(dtype, own, keys, values, bias, sinks, plan)):
                y[entry, head, steps], slack[entry, head, steps] = result
    return Expected(y, slack, places(plan.dst))


attention = extended_attention
