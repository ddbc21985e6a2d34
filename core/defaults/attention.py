"""Attention as two products around a softmax, a piece of the queries at a time."""

import math

from xnpy.core.defaults.view import View, pieces
from xnpy.core.dtypes import bool_
from xnpy.core.plans import AnyAttention, Attention
from xnpy.core.storage import AnyBackend, Storage


def apply_causality_mask(backend: AnyBackend, dst: Storage, batch: int, queries: int, keys: int, offset: int) -> None:
    scores = View.dense(backend, dst, batch, queries, keys)
    scores.assign(scores.keep(scores.arange(0, keys) <= scores.arange(offset, queries).reshape(queries, 1), -math.inf))


def _in_float32(result: View, operands: list[View], mask: Storage, kv_len: Storage | None, plan: Attention) -> None:
    """Half operands with a float32 mask go to the backend's float32 attention, which may be tuned."""
    (q, k, v), wide = (each.widened() for each in operands), result.new(result.shape, mask.dtype)
    plan = Attention(q.layout, k.layout, v.layout, plan.mask, causal=plan.causal, scale=plan.scale)
    result.backend.attention(wide.storage, q.storage, k.storage, v.storage, mask, kv_len, plan=plan)
    result.assign(wide)


def _softmax(scores: View, sinks: Storage | None) -> View:
    """The softmax of each row. A head's sink joins in as one more column, which the result leaves out."""
    (batch, heads, queries, keys), logits = scores.shape, scores
    if sinks is not None:
        logits = scores.new((batch, heads, queries, keys + 1))
        logits.narrow(3, 0, keys).assign(scores)
        logits.narrow(3, keys, 1).assign(View.dense(scores.backend, sinks, heads, 1, 1))
    scores.backend.softmax(logits.storage, logits.storage, rows=batch * heads * queries, cols=logits.shape[3])
    return logits.narrow(3, 0, keys)


def attention(
    backend: AnyBackend,
    dst: Storage,
    q: Storage,
    k: Storage,
    v: Storage,
    mask: Storage | None,
    kv_len: Storage | None,
    plan: AnyAttention,
    sinks: Storage | None = None,
) -> None:
    """Serves `attention`, and `extended_attention` if that is neither packed nor paged."""
    batch, heads, queries, dim = plan.q.shape
    _, kv_heads, keys, value_dim = plan.v.shape
    result, (behind, ahead) = View(backend, dst, plan.dst), plan.reach
    if isinstance(plan, Attention) and mask is not None and mask.dtype.itemsize > dst.dtype.itemsize:
        operands = [View(backend, q, plan.q), View(backend, k, plan.k), View(backend, v, plan.v)]
        _in_float32(result, operands, mask, kv_len, plan)
        return
    # The query heads that share a key head become more rows of one product.
    products, ratio = batch * kv_heads, heads // kv_heads
    key_columns = View(backend, k, plan.k).widened().reshape(products, keys, dim).permute(0, 2, 1)
    values = View(backend, v, plan.v).widened()
    in_use: View | int = keys
    if kv_len is not None:
        in_use = View.dense(backend, kv_len, batch, 1, 1, 1).from_zero(keys)
        # Values past `kv_len` may be NaN, which even a weight of 0 would pass on.
        values = values.keep(result.arange(0, keys).reshape(keys, 1) < in_use, 0.0)
    values = values.reshape(products, keys, value_dim)

    for start, count in pieces(queries, batch * heads * keys):
        rows = View(backend, q, plan.q).narrow(2, start, count).widened().reshape(products, ratio * count, dim)
        scores = (rows @ key_columns).reshape(batch, heads, count, keys) * plan.scale
        if plan.softcap:
            scores = (scores / plan.softcap).unary("tanh") * plan.softcap
        if mask is not None and plan.mask is not None:
            given = View(backend, mask, plan.mask).narrow(2, start, count)
            scores = scores.keep(given, -math.inf) if given.dtype is bool_ else scores + given.widened()
        # Positions count from the end of the keys in use, where the last query is.
        first = start - queries
        if ahead < queries - 1:
            limit = result.arange(first + ahead + 1, count).reshape(count, 1)
            limit = limit if plan.causal else limit.binary("minimum", 0)
            scores = scores.keep(result.arange(0, keys) < limit + in_use, -math.inf)
        elif kv_len is not None:
            scores = scores.keep(result.arange(0, keys) < in_use, -math.inf)
        if behind < keys - 1:
            earliest = result.arange(first - behind, count).reshape(count, 1) + in_use
            scores = scores.keep(result.arange(0, keys) >= earliest, -math.inf)
        has_keys = scores.reduce("max", 3).compare("ne", -math.inf)
        weights = _softmax(scores, sinks).reshape(products, ratio * count, keys)
        mixed = (weights @ values).reshape(batch, heads, count, value_dim)
        result.narrow(2, start, count).assign(mixed.keep(has_keys, 0.0))
