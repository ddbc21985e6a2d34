"""Attention with a mask whose parts are known, so that kernels skip the future and read one row of padding."""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Final, NamedTuple

import xnpy
from xnpy import Tensor, nn

_LEAST_QUERIES: Final = 32
"""With fewer, the parts gain little, and a decoder would find the order anew for each token."""
_LEAST_QUERIES_TO_MEND: Final = 384
"""`_with_mean_where_blind` takes two more kernels. From so many queries on, the causal kernel makes up for them on a
CPU, and on a GPU for a batch or over 1,000 queries."""
_TENSOR_CORE_STEP: Final = 16


def is_low(fill: float, dtype: xnpy.DType) -> bool:
    """Whether a mask's fill is so low that adding a score to it changes nothing."""
    return fill <= xnpy.finfo(dtype).min / 2


class Order(NamedTuple):
    """The part of a mask that follows from shapes. It is causal, or hides nothing."""

    is_causal: bool
    fill: float
    """What is added to a hidden score."""


@dataclass
class MaskParts:
    """A query sees a key if the order and the padding both let it. All layers share it."""

    find_order: Callable[[], Order | None]
    """It remembers its answer for each shape."""
    is_key: Tensor[Any] | None
    """False where a key is padding. It has one row for all queries."""

    @functools.cached_property
    def has_key_so_far(self) -> Tensor[Any]:
        assert self.is_key is not None
        return xnpy.cumulative_sum(xnpy.astype(self.is_key, xnpy.int32), axis=-1).mT > 0


def _with_mean_where_blind(result: Tensor[Any], v: Tensor[Any], parts: MaskParts) -> Tensor[Any]:
    """Under a finite fill, a query that sees no key weighs all keys the same, as happens with padding on the left."""
    (batch, heads, queries, width), groups = result.shape, v.shape[1]
    has_key = xnpy.broadcast_to(parts.has_key_so_far[..., -queries:, :], (batch, heads, queries, 1))
    has_key, result = (x.reshape((batch, groups, heads // groups, *x.shape[2:])) for x in (has_key, result))
    means = xnpy.mean(v, axis=2, keepdims=True)[:, :, None]
    return xnpy.where(has_key, result, means).reshape((batch, heads, queries, width))


def attend(
    q: Tensor[Any], k: Tensor[Any], v: Tensor[Any], mask: Tensor[Any] | None, parts: MaskParts | None, **options: Any
) -> Tensor[Any]:
    """`nn.attention`, with the parts in place of the mask where they are faster and give the same."""
    if q.dtype is xnpy.float16 and q.shape[-1] < _TENSOR_CORE_STEP:
        # Tensor cores round the softmax to float16, which just misses the tolerance of ONNX's own cases. float32 takes
        # up to four times as long, so it is kept to heads that are narrower than nearly any model's.
        q, k, v = (xnpy.astype(x, xnpy.float32) for x in (q, k, v))
        mask = xnpy.astype(mask, xnpy.float32) if mask is not None and mask.dtype.is_float else mask
        return xnpy.astype(nn.attention(q, k, v, mask, **options), xnpy.float16)
    queries = q.shape[2]
    if parts and queries >= _LEAST_QUERIES and (order := parts.find_order()) and is_low(order.fill, q.dtype):
        if parts.is_key is None or order.fill == -math.inf:
            return nn.attention(q, k, v, parts.is_key, causal=order.is_causal, **options)
        if not order.is_causal:
            assert mask is not None
            return nn.attention(q, k, v, mask[..., :1, :], **options)
        if queries >= _LEAST_QUERIES_TO_MEND and parts.is_key.shape[-1] == k.shape[2]:
            result = nn.attention(q, k, v, parts.is_key, causal=True, **options)
            return _with_mean_where_blind(result, v, parts)
    return nn.attention(q, k, v, mask, **options)
