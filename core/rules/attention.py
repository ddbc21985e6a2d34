"""Attention and the causal mask."""

from typing import Final

from xnpy.core.dtypes import FLOATS, INTEGERS, bool_
from xnpy.core.errors import ArgumentError, needs
from xnpy.core.layout import Layout, dense
from xnpy.core.op import Op
from xnpy.core.plans import AnyAttention, ExtendedAttention
from xnpy.core.rules.checks import not_empty, separate, strided_separate, target
from xnpy.core.rules.parameters import FLOAT32_PARAMETERS, PARAMETER_DTYPES
from xnpy.core.scalars import as_int
from xnpy.core.storage import AnyBackend, Storage

ATTENTION_OPS: Final = "attention", "extended_attention"
MERGED_HEADS: Final = "merged_heads"
PACKED: Final = "packed"
PAGED: Final = "paged"
MASK_DTYPES: Final = {dtype: additive | {bool_} for dtype, additive in PARAMETER_DTYPES.items()}


def _causality_mask(
    op: str, backend: AnyBackend, dst: Storage, batch: int, queries: int, keys: int, offset: int
) -> tuple[int] | None:
    # Clamped to where it stops mattering, so that `query + offset` cannot overflow.
    offset = min(max(as_int(op, "offset", offset), -queries), keys)
    target(op, "dst", backend, dst, FLOATS, batch * queries * keys)
    return (offset,) if batch * queries * keys else None


def _attention(
    op: str,
    backend: AnyBackend,
    dst: Storage,
    q: Storage,
    k: Storage,
    v: Storage,
    mask: Storage | None,
    kv_len: Storage | None,
    plan: AnyAttention,
) -> bool:
    written = plan.dst
    same = (target(op, "dst", backend, dst, FLOATS, written.size),)
    strided_separate(op, "q", backend, q, same, plan.q, dst, written)
    strided_separate(op, "k", backend, k, same, plan.k, dst, written)
    strided_separate(op, "v", backend, v, same, plan.v, dst, written)
    if mask is not None and plan.mask is not None:
        strided_separate(op, "mask", backend, mask, MASK_DTYPES[dst.dtype], plan.mask, dst, written)
    elif mask is not None or plan.mask is not None:
        raise ArgumentError(needs(op, "mask", "given as both a buffer and a layout in the plan", "only one"))
    if kv_len is not None:
        separate(op, "kv_len", backend, kv_len, INTEGERS, plan.sequences, dst, written.size)
    if not written.size:
        return False
    not_empty(op, "the head dim of q and k", plan.q.shape[3:])
    if not (has_keys := plan.k.size * plan.sequences > 0):
        backend.fill(dst, value=0, count=written.size)
    return has_keys


def _extended_layouts(plan: ExtendedAttention) -> list[Layout | None]:
    lengths, *starts_and_table = (dense((count,)) for count in plan._bound_counts)
    return [plan.dst, plan.q, plan.k, plan.v, plan.mask, lengths, dense(plan.q.shape[1:2]), *starts_and_table]


def _extended_attention(
    op: str,
    backend: AnyBackend,
    dst: Storage,
    q: Storage,
    k: Storage,
    v: Storage,
    mask: Storage | None,
    kv_len: Storage | None,
    sinks: Storage | None,
    q_starts: Storage | None,
    kv_starts: Storage | None,
    block_table: Storage | None,
    plan: ExtendedAttention,
) -> bool:
    count = plan.dst.size
    dtype = target(op, "dst", backend, dst, FLOATS, count)
    if sinks is not None:
        separate(op, "sinks", backend, sinks, PARAMETER_DTYPES[dtype], plan.q.shape[1], dst, count)
    is_packed, is_paged = plan.packed_sequences is not None, plan.most_pages is not None
    bounds = (
        ("kv_len", kv_len, is_paged or (plan.is_batched and kv_len is not None)),
        ("q_starts", q_starts, is_packed),
        ("kv_starts", kv_starts, is_packed and not is_paged),
        ("block_table", block_table, is_paged),
    )
    for (name, storage, is_wanted), length in zip(bounds, plan._bound_counts, strict=True):
        if (storage is not None) != is_wanted:
            raise ArgumentError(needs(op, name, f"{'a buffer' if is_wanted else None} for this plan", storage))
        if storage is not None:
            separate(op, name, backend, storage, INTEGERS, length, dst, count)
    return _attention(op, backend, dst, q, k, v, mask, kv_len, plan)


OPS = (
    Op(
        "apply_causality_mask",
        _causality_mask,
        lambda batch, queries, keys: [dense((batch, queries, keys))],
        converts=("offset",),
    ),
    Op(
        "attention",
        _attention,
        lambda plan: [plan.dst, plan.q, plan.k, plan.v, plan.mask, dense(plan.dst.shape[:1])],
        options={
            FLOAT32_PARAMETERS: lambda dst, mask: mask is not None and mask.dtype.itemsize > dst.dtype.itemsize,
            MERGED_HEADS: lambda plan: not plan.dst.is_contiguous,
        },
        checks_on_device=("kv_len",),
    ),
    Op(
        "extended_attention",
        _extended_attention,
        _extended_layouts,
        options={
            PACKED: lambda plan: plan.packed_sequences is not None,
            PAGED: lambda plan: plan.most_pages is not None,
        },
        checks_on_device=("kv_len", "q_starts", "kv_starts", "block_table"),
        visits_host=lambda plan: not plan.is_batched,
    ),
)
