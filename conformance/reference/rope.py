"""Rotary embeddings."""

import numpy as np

from xnpy.conformance.reference.arrays import first
from xnpy.conformance.tolerance import Expected, unit
from xnpy.core.dtypes import Array, DType
from xnpy.core.plans import Rope

__all__ = ["rope", "rope_i"]


def _rotate(
    dtype: DType, src: Array, cos: Array, sin: Array, plan: Rope, pos: int | Array, u: Array, v: Array
) -> Expected:
    batch, _, steps, _ = plan.shape
    entry, _, step, pair = np.indices((batch, 1, steps, plan.table_width), sparse=True)
    start = first(pos, batch, 1, 1, 1).astype(np.int64) if isinstance(pos, np.ndarray) else pos
    angle = entry * plan.table_stride + (start + step) * plan.table_width + pair
    x = first(src, *plan.shape)
    y, magnitude = x.copy(), np.zeros_like(x)
    for member, other, sign in ((u, v, -1), (v, u, 1)):
        kept, turned = x[..., member] * cos[angle], sign * x[..., other] * sin[angle]
        y[..., member], magnitude[..., member] = kept + turned, np.abs(kept) + np.abs(turned)
    return Expected(y, 2 * unit(dtype) * magnitude)


def rope(dtype: DType, dst: Array, src: Array, cos: Array, sin: Array, *, plan: Rope, pos: int | Array = 0) -> Expected:
    j = np.arange(plan.table_width)
    return _rotate(dtype, src, cos, sin, plan, pos, j, j + j.size)


def rope_i(
    dtype: DType, dst: Array, src: Array, cos: Array, sin: Array, *, plan: Rope, pos: int | Array = 0
) -> Expected:
    j = np.arange(plan.table_width)
    return _rotate(dtype, src, cos, sin, plan, pos, 2 * j, 2 * j + 1)
