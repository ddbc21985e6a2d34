"""Rotary embeddings and attention, on (batch, heads, steps, head_dim)."""

import functools
import math

from xnpy.core.dtypes import FLOATS, INTEGERS
from xnpy.core.errors import ArgumentError, DTypeError, needs
from xnpy.core.layout import CACHE_SIZE, Layout, Shape, broadcast_argument, dense
from xnpy.core.plans import Attention, Rope
from xnpy.core.rules.attention import MASK_DTYPES
from xnpy.core.rules.parameters import PARAMETER_DTYPES
from xnpy.core.scalars import as_flag, as_float
from xnpy.core.storage import S
from xnpy.tensor import Tensor, arguments
from xnpy.tensor.tensor import allocate, flat, wrap


def per_entry(op: str, name: str, integers: Tensor[S], x: Tensor[S]) -> S:
    arguments.beside(op, name, integers, x, INTEGERS)
    return flat(wrap(integers.storage, broadcast_argument(op, name, integers.layout, x.shape[:1])))


@functools.lru_cache(maxsize=CACHE_SIZE)
def rope_plan(shape: Shape, tables: Shape) -> Rope:
    batch, _, _, head_dim = Rope(shape, table_rows=0).shape
    if len(tables) < 2 or tables[:-2] not in ((), (1,), (batch,)) or tables[-1] != head_dim // 2:
        needed = f"of shape (rows, {head_dim // 2}) or ({batch}, rows, {head_dim // 2}) for x {shape}"
        raise ArgumentError(needs("rope", "cos and sin", needed, tables))
    return Rope(shape, table_rows=tables[-2], table_stride=0 if tables[:-2] in ((), (1,)) else tables[-2] * tables[-1])


def rope(
    x: Tensor[S], /, cos: Tensor[S], sin: Tensor[S], *, pos: int | Tensor[S] = 0, interleaved: bool = False
) -> Tensor[S]:
    """Rotate the pairs (j, j + head_dim / 2), or with `interleaved` (2j, 2j + 1).

    The tables are (rows, head_dim / 2) or (batch, rows, head_dim / 2), and step i uses row pos + i. Beside a half x
    they may be float32. `pos` may hold an integer for each batch entry.
    """
    arguments.tensor("rope", "x", x, FLOATS)
    arguments.beside("rope", "cos", cos, x, PARAMETER_DTYPES[x.storage.dtype])
    arguments.beside("rope", "sin", sin, cos)
    arguments.shaped("rope", "sin", sin, cos.layout.shape)
    plan, backend = rope_plan(x.layout.shape, cos.layout.shape), x.storage.owner
    result = allocate(backend, x.storage.dtype, dense(plan.shape))
    rotate = backend.rope_i if interleaved else backend.rope
    rotate(
        result.storage,
        flat(x),
        flat(cos),
        flat(sin),
        plan=plan,
        pos=per_entry("rope", "pos", pos, x) if isinstance(pos, Tensor) else pos,
    )
    return result


@functools.lru_cache(maxsize=CACHE_SIZE)
def _attention_plan(
    q: Layout, k: Layout, v: Layout, mask: Layout | None, causal: bool, scale: float | None
) -> Attention:
    return Attention(q, k, v, mask, causal=causal, scale=scale)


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
) -> Tensor[S]:
    """softmax(q @ k.mT * scale + mask) @ v, with scale 1 / sqrt(head_dim) by default. k and v may have fewer heads.

    `mask` is additive, and beside a half q may be float32, or it is bool with true for the keys to keep. `kv_len`
    limits the keys of each batch entry. `causal` aligns the last query with the last key in use. A query with no key
    gives zeros.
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
    scale = None if scale is None else as_float(op, "scale", scale)
    plan = _attention_plan(q.layout, k.layout, v.layout, mask_layout, as_flag(op, "causal", causal), scale)
    lengths = None if kv_len is None else per_entry(op, "kv_len", kv_len, q)
    result = allocate(q.storage.owner, q.storage.dtype, plan.dst)
    q.storage.owner.attention(result.storage, q.storage, k.storage, v.storage, mask_storage, lengths, plan=plan)
    return result


def apply_causality_mask(scores: Tensor[S], /, *, offset: int = 0) -> Tensor[S]:
    """A copy of (..., queries, keys) with -inf where key > query + offset."""
    arguments.tensor("apply_causality_mask", "scores", scores, FLOATS)
    arguments.least_rank("apply_causality_mask", "scores", scores, 2)
    result, (*batch, queries, keys) = scores.copy(), scores.shape
    scores.device.apply_causality_mask(
        result.storage, batch=math.prod(batch), queries=queries, keys=keys, offset=offset
    )
    return result
