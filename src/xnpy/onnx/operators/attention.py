"""The Attention operator. Its rarer options come from its function."""

import math
from typing import Any, Literal

import xnpy
from xnpy import Tensor
from xnpy.onnx.graph import Body
from xnpy.onnx.masking import attend
from xnpy.onnx.operators.shapes import padded
from xnpy.onnx.table import operator


def _by_heads(x: Tensor[Any], heads: int) -> Tensor[Any]:
    return x if x.ndim == 4 else x.reshape((*x.shape[:2], heads, x.shape[2] // heads)).swapaxes(1, 2)


def _hiding(mask: Tensor[Any] | None, is_seen: Tensor[Any]) -> Tensor[Any]:
    if mask is None:
        return is_seen
    return mask & is_seen if mask.dtype is xnpy.bool else xnpy.where(is_seen, mask, -math.inf)


@operator("Attention", most_outputs=3)
def attention(
    q: Tensor[Any],
    k: Tensor[Any],
    v: Tensor[Any],
    mask: Tensor[Any] | None = None,
    past_key: Tensor[Any] | None = None,
    past_value: Tensor[Any] | None = None,
    *,
    is_causal: int = 0,
    q_num_heads: int = 1,
    kv_num_heads: int = 1,
    scale: float | None = None,
    softcap: float = 0.0,
    softmax_precision: Literal[1] = 1,
    qk_matmul_output_mode: int = 0,
    left_window_size: Literal[-1] = -1,
    right_window_size: Literal[-1] = -1,
    mask_parts: Body | None = None,
) -> tuple[Tensor[Any], ...]:
    rank, past = q.ndim, 0
    q, k, v = _by_heads(q, q_num_heads), _by_heads(k, kv_num_heads), _by_heads(v, kv_num_heads)
    if past_key is not None and past_value is not None:
        k, v, past = xnpy.concat([past_key, k], axis=2), xnpy.concat([past_value, v], axis=2), past_key.shape[2]
    queries, keys = q.shape[2], k.shape[2]
    parts = None
    if mask is not None:
        parts = mask_parts()[0] if mask_parts and not is_causal and mask.shape[-1] == keys else None
        mask = mask if mask.dtype is xnpy.bool else xnpy.astype(mask, q.dtype, copy=False)
        mask = padded(mask, [(0, max(keys - mask.shape[-1], 0))], value=-math.inf if mask.dtype.is_float else False)
    # The first query follows the past. `nn.attention` puts the last one at the last key, which may differ.
    is_aligned = past + queries == keys
    if is_causal and not is_aligned:
        mask = _hiding(mask, xnpy.tril(xnpy.ones((queries, keys), dtype=xnpy.bool, device=q.device), k=past))
    values = xnpy.astype(v, q.dtype, copy=False)
    order = {"causal": True} if is_causal and is_aligned else {}
    result = attend(q, k, values, mask, parts, scale=scale, softcap=softcap or None, **order)
    merged = q.shape[0], queries, q.shape[1] * v.shape[3]
    return result if rank == 4 else result.swapaxes(1, 2).reshape(merged), k, v
