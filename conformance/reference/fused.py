"""The fused ops, from the formulas of their steps."""

import numpy as np

from xnpy.conformance.reference import elementwise, norms, rope
from xnpy.conformance.reference.arrays import first, positions, read
from xnpy.conformance.tolerance import Expected, round_to, smallest_normal, unit
from xnpy.core.dtypes import Array, DType
from xnpy.core.layout import Layout
from xnpy.core.plans import RopeCache

__all__ = ["add_rms_norm", "gated_activation", "rope_and_cache"]


def add_rms_norm(
    dtype: DType, dst: Array, total: Array, lhs: Array, rhs: Array, weight: Array, *, rows: int, cols: int, eps: float
) -> tuple[Expected, ...]:
    summed = elementwise.binary(dtype, total, lhs, rhs, kind="add", count=rows * cols)
    return norms.rms_norm(dtype, dst, round_to(summed.values, dtype), weight, rows=rows, cols=cols, eps=eps), summed


def gated_activation(
    dtype: DType,
    dst: Array,
    gate: Array,
    up: Array,
    *,
    kind: str,
    rows: int,
    cols: int,
    gate_stride: int,
    up_stride: int,
) -> Expected:
    gates = read(gate, Layout((rows, cols), (gate_stride, 1))).ravel()
    factors = read(up, Layout((rows, cols), (up_stride, 1))).ravel()
    activated = elementwise.unary(dtype, dst, gates, kind=kind, count=rows * cols)
    y, slack = activated.values * factors, 0.0 if activated.slack is None else activated.slack
    return Expected(y, slack * np.abs(factors) + unit(dtype) * np.abs(y) + smallest_normal(dtype))


def rope_and_cache(
    dtype: DType,
    dst: Array,
    k_cache: Array,
    v_cache: Array,
    q: Array,
    k: Array,
    v: Array,
    cos: Array,
    sin: Array,
    *,
    plan: RopeCache,
    pos: int | Array = 0,
) -> tuple[Expected, ...]:
    def rotated(x: Array, layout: Layout) -> Expected:
        shape = plan.rope._for_shape(layout.shape)
        rotate = rope.rope_i if plan.interleaved else rope.rope
        return rotate(dtype, dst, read(x, layout).ravel(), cos, sin, plan=shape, pos=pos)

    def slots(cache: Layout) -> Array:
        batch, _, steps, _ = plan.k.shape
        start = first(pos, batch, 1, 1, 1) if isinstance(pos, np.ndarray) else pos
        return np.asarray(positions(cache.narrow(2, 0, steps)) + start * cache.shape[3])

    keys = rotated(k, plan.k)
    return (
        rotated(q, plan.q),
        Expected(keys.values, keys.slack, slots(plan.k_cache)),
        Expected(read(v, plan.v), None, slots(plan.v_cache)),
    )
