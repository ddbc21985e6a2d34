"""Attention: on a batch, on packed sequences, and on a paged cache."""

import functools
import math
from typing import Any

from xnpy.core.dtypes import FLOATS, INTEGERS
from xnpy.core.errors import ArgumentError, DTypeError, needs
from xnpy.core.layout import CACHE_SIZE, Layout, dense
from xnpy.core.plans import Attention, ExtendedAttention
from xnpy.core.rules.attention import MASK_DTYPES
from xnpy.core.rules.parameters import PARAMETER_DTYPES
from xnpy.core.scalars import as_flag, as_float, as_int
from xnpy.core.storage import S
from xnpy.nn.rotary import per_entry
from xnpy.tensor import Tensor, arguments
from xnpy.tensor.tensor import allocate, flat


@functools.lru_cache(maxsize=CACHE_SIZE)
def _attention_plan(
    q: Layout, k: Layout, v: Layout, mask: Layout | None, causal: bool, scale: float | None
) -> Attention:
    return Attention(q, k, v, mask, causal=causal, scale=scale)


@functools.lru_cache(maxsize=CACHE_SIZE)
def _extended_plan(q: Layout, k: Layout, v: Layout, mask: Layout | None, **options: Any) -> ExtendedAttention:
    return ExtendedAttention(q, k, v, mask, **options)


def _scoring(op: str, causal: bool, scale: float | None, window: int | None, softcap: float | None) -> dict[str, Any]:
    """The options that decide the scores, checked, and as plain values that can be a cache's key."""
    return {
        "causal": as_flag(op, "causal", causal),
        "scale": None if scale is None else as_float(op, "scale", scale),
        "window": None if window is None else as_int(op, "window", window, 1),
        "softcap": None if softcap is None else as_float(op, "softcap", softcap),
    }


def _sinks_for(op: str, sinks: Tensor[S] | None, q: Tensor[S]) -> S | None:
    if sinks is None:
        return None
    arguments.beside(op, "sinks", sinks, q, PARAMETER_DTYPES[q.storage.dtype])
    arguments.shaped(op, "sinks", sinks, q.layout.shape[1:2])
    return flat(sinks)


def attention(
    q: Tensor[S],
    k: Tensor[S],
    v: Tensor[S],
    /,
    mask: Tensor[S] | None = None,
    *,
    causal: bool = False,
    scale: float | None = None,
    kv_len: Tensor[S] | None = None,
    window: int | None = None,
    softcap: float | None = None,
    sinks: Tensor[S] | None = None,
) -> Tensor[S]:
    """Scaled dot-product attention: `softmax(q @ k.mT * scale + mask) @ v`.

    `q` is `(batch, heads, queries, dim)`, `k` is `(batch, kv_heads, keys, dim)` and `v` is
    `(batch, kv_heads, keys, v_dim)`, where `kv_heads` divides `heads`. The result is `(batch, heads, queries, v_dim)`.
    A query that sees no key gives zeros.

    - `mask` broadcasts to `(batch, heads, queries, keys)`. It is bool, with true for the keys to keep, or it is added
      to the scores. Beside a half `q` it may be float32.
    - `causal` hides the keys after a query's position. The last query stands at the last key in use.
    - `scale` is `1 / sqrt(dim)` by default.
    - `kv_len` has an integer for each batch entry: how many of its keys are in use.
    - With `window`, a query at position `p` sees key `j` only if `abs(p - j) < window`.
    - With `softcap`, a scaled score `s` becomes `softcap * tanh(s / softcap)` before the mask.
    - `sinks` is `(heads,)`: one more logit in each softmax, whose value is zero.
    """
    op = "attention"
    arguments.tensor(op, "q", q, FLOATS)
    arguments.beside(op, "k", k, q)
    arguments.beside(op, "v", v, q)
    if mask is not None:
        if isinstance(mask, Tensor) and mask.dtype in INTEGERS:
            # Cast to floats, a tokenizer's ones and zeros would be added to the scores and hide nothing.
            needed = f"bool (mask != 0 keeps the keys that a tokenizer marks with 1) or additive {q.dtype}"
            raise DTypeError(needs(op, "mask", needed, mask.dtype))
        arguments.beside(op, "mask", mask, q, MASK_DTYPES[q.storage.dtype])
    mask_layout, mask_storage = (None, None) if mask is None else (mask.layout, mask.storage)
    backend = q.storage.owner
    if window is not None or softcap is not None or sinks is not None:
        extended = _extended_plan(
            q.layout, k.layout, v.layout, mask_layout, **_scoring(op, causal, scale, window, softcap)
        )
        further = None if kv_len is None else per_entry(op, "kv_len", kv_len, q), _sinks_for(op, sinks, q)
        result = allocate(backend, q.storage.dtype, extended.dst)
        backend.extended_attention(
            result.storage, q.storage, k.storage, v.storage, mask_storage, *further, plan=extended
        )
        return result
    scale = None if scale is None else as_float(op, "scale", scale)
    plan = _attention_plan(q.layout, k.layout, v.layout, mask_layout, as_flag(op, "causal", causal), scale)
    lengths = None if kv_len is None else per_entry(op, "kv_len", kv_len, q)
    result = allocate(backend, q.storage.dtype, plan.dst)
    backend.attention(result.storage, q.storage, k.storage, v.storage, mask_storage, lengths, plan=plan)
    return result


@functools.lru_cache(maxsize=CACHE_SIZE)
def _by_head(tokens: Layout) -> Layout:
    """(tokens, heads, dim) as a batch of one, or (pages, page_size, heads, dim) as a batch of pages."""
    return (tokens if len(tokens.shape) == 4 else tokens.broadcast_to((1, *tokens.shape))).permute((0, 2, 1, 3))


@functools.lru_cache(maxsize=CACHE_SIZE)
def _one_each(tokens: Layout) -> Layout:
    """(tokens, heads, dim) as a batch with one query in each entry."""
    return _by_head(tokens).permute((2, 1, 0, 3))


def _check_tokens(op: str, q: Tensor[S], cached: dict[str, Tensor[S]], *axes: str) -> None:
    """Check packed queries. `cached` has the keys and the values by name, and `axes` names those before their heads."""
    arguments.tensor(op, "q", q, FLOATS)
    if len(q.layout.shape) != 3:
        raise ArgumentError(needs(op, "q", "of shape (tokens, heads, dim)", q.shape))
    for name, x in cached.items():
        arguments.beside(op, name, x, q)
    keys, values = (x.layout.shape for x in cached.values())
    if len(keys) != len(axes) + 2 or keys[-1] != q.layout.shape[2] or keys[:-1] != values[:-1]:
        needed = f"of shape ({', '.join(axes)}, kv_heads, {q.shape[2]}), but for the values' last axis"
        raise ArgumentError(needs(op, " and ".join(cached), needed, f"{keys} and {values}"))


def _integers(op: str, name: str, x: Tensor[S], q: Tensor[S], *shape: int) -> S:
    arguments.beside(op, name, x, q, INTEGERS)
    arguments.shaped(op, name, x, shape)
    return flat(x)


def packed_attention(
    q: Tensor[S],
    k: Tensor[S],
    v: Tensor[S],
    /,
    q_starts: Tensor[S],
    kv_starts: Tensor[S] | None = None,
    *,
    causal: bool = False,
    scale: float | None = None,
    window: int | None = None,
    softcap: float | None = None,
    sinks: Tensor[S] | None = None,
) -> Tensor[S]:
    """`attention` within each of several sequences that lie end to end, without padding.

    `q` and the result are `(tokens, heads, dim)`, and `k` and `v` are `(kv_tokens, kv_heads, dim)`. The integers
    `q_starts` are `(sequences + 1,)`: sequence `s` has the queries `q[q_starts[s]:q_starts[s + 1]]`. `kv_starts` gives
    it its keys likewise, and is `q_starts` by default. The other options are those of `attention`.

    A query of no sequence gives zeros. Starts that decrease or pass the end raise by the next read-back.
    """
    op = "packed_attention"
    _check_tokens(op, q, {"k": k, "v": v}, "tokens")
    arguments.beside(op, "q_starts", q_starts, q, INTEGERS)
    if len(shape := q_starts.layout.shape) != 1 or not shape[0]:
        raise ArgumentError(needs(op, "q_starts", "of shape (sequences + 1,)", shape))
    of_queries, scoring = flat(q_starts), _scoring(op, causal, scale, window, softcap)
    of_keys = of_queries if kv_starts is None else _integers(op, "kv_starts", kv_starts, q, *shape)
    layouts = _by_head(q.layout), _by_head(k.layout), _by_head(v.layout)
    plan = _extended_plan(*layouts, None, merge_heads=True, packed_sequences=shape[0] - 1, **scoring)
    result = allocate(q.storage.owner, q.storage.dtype, dense((*q.shape[:2], v.shape[2])))
    buffers = result.storage, q.storage, k.storage, v.storage, None, None, _sinks_for(op, sinks, q)
    q.storage.owner.extended_attention(*buffers, of_queries, of_keys, plan=plan)
    return result


def paged_attention(
    q: Tensor[S],
    k_pages: Tensor[S],
    v_pages: Tensor[S],
    /,
    block_table: Tensor[S],
    kv_len: Tensor[S],
    *,
    q_starts: Tensor[S] | None = None,
    scale: float | None = None,
    window: int | None = None,
    softcap: float | None = None,
    sinks: Tensor[S] | None = None,
) -> Tensor[S]:
    """Causal `attention` of packed queries to the keys and values in a paged cache.

    `q` and the result are `(tokens, heads, dim)`. The pages are `(pages, page_size, kv_heads, dim)`, and `page_size` is
    a multiple of 16. `scale`, `window`, `softcap` and `sinks` are those of `attention`.

    - `block_table` is `(sequences, most_pages)`, and lists each sequence's pages in order.
    - `kv_len` is `(sequences,)`: how many keys each sequence has, those of its queries included.
    - `q_starts` is `(sequences + 1,)`, as in `packed_attention`. Without it, each sequence has one query.

    Slots and table entries that are not in use may hold anything, as may those of pages before the window. A bad page
    or length raises by the next read-back.
    """
    op = "paged_attention"
    _check_tokens(op, q, {"k_pages": k_pages, "v_pages": v_pages}, "pages", "page_size")
    arguments.beside(op, "block_table", block_table, q, INTEGERS)
    if len(shape := block_table.layout.shape) != 2 or (q_starts is None and shape[0] != q.shape[0]):
        needed = f"of shape ({q.shape[0] if q_starts is None else 'sequences'}, most_pages)"
        raise ArgumentError(needs(op, "block_table", needed, shape))
    (sequences, most_pages), scoring = shape, _scoring(op, True, scale, window, softcap)
    starts = None if q_starts is None else _integers(op, "q_starts", q_starts, q, sequences + 1)
    queries, packed = (_one_each(q.layout), None) if starts is None else (_by_head(q.layout), sequences)
    layouts = queries, _by_head(k_pages.layout), _by_head(v_pages.layout)
    plan = _extended_plan(*layouts, None, merge_heads=True, packed_sequences=packed, most_pages=most_pages, **scoring)
    further = _integers(op, "kv_len", kv_len, q, sequences), _sinks_for(op, sinks, q), starts, None, flat(block_table)
    result = allocate(q.storage.owner, q.storage.dtype, dense((*q.shape[:2], v_pages.shape[3])))
    buffers = result.storage, q.storage, k_pages.storage, v_pages.storage
    q.storage.owner.extended_attention(*buffers, None, *further, plan=plan)
    return result


def apply_causality_mask(scores: Tensor[S], /, *, offset: int = 0) -> Tensor[S]:
    """A copy of `scores`, of shape `(..., queries, keys)`, with `-inf` wherever `key > query + offset`."""
    arguments.tensor("apply_causality_mask", "scores", scores, FLOATS)
    arguments.least_rank("apply_causality_mask", "scores", scores, 2)
    result, (*batch, queries, keys) = scores.copy(), scores.shape
    scores.device.apply_causality_mask(
        result.storage, batch=math.prod(batch), queries=queries, keys=keys, offset=offset
    )
    return result
