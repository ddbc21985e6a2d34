"""Attention and the causal mask."""

from typing import Final

from xnpy.core.dtypes import FLOATS, INTEGERS, bool_
from xnpy.core.errors import ArgumentError, needs
from xnpy.core.layout import dense
from xnpy.core.op import Op
from xnpy.core.plans import Attention
from xnpy.core.rules.checks import not_empty, separate, strided_separate, target
from xnpy.core.rules.parameters import FLOAT32_PARAMETERS, PARAMETER_DTYPES
from xnpy.core.scalars import as_int
from xnpy.core.storage import AnyBackend, Storage

MERGED_HEADS: Final = "merged_heads"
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
    plan: Attention,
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
        separate(op, "kv_len", backend, kv_len, INTEGERS, written.shape[0], dst, written.size)
    if not written.size:
        return False
    not_empty(op, "the head dim of q and k", plan.q.shape[3:])
    if not plan.k.size:
        backend.fill(dst, value=0, count=written.size)
    return plan.k.size > 0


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
        checks_on_device="kv_len",
    ),
)
