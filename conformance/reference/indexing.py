"""The indexing ops, as flat positions in the indexed buffer."""

import numpy as np

from xnpy.conformance.reference.arrays import first, places, read
from xnpy.conformance.tolerance import Expected, any_order_roundings, unit
from xnpy.core.dtypes import Array, DType
from xnpy.core.plans import Indexing

__all__ = ["gather", "gather_strided", "index_add", "index_select", "scatter_add", "scatter_set", "scatter_strided"]


def _targets(ids: Array, shared: bool, *, outer: int, dim: int, inner: int, id_count: int) -> Array:
    rows = first(ids, 1, id_count, 1) if shared else first(ids, outer, id_count, inner)
    before, _, after = np.indices((outer, 1, inner), sparse=True)
    return np.ravel((before * dim + np.where(rows < 0, rows + dim, rows)) * inner + after)


def _added(dtype: DType, dst: Array, src: Array, targets: Array) -> Expected:
    terms, totals, magnitudes = src[: targets.size], dst.copy(), np.abs(dst).astype(np.float64)
    np.add.at(totals, targets, terms)
    np.add.at(magnitudes, targets, np.abs(terms))
    touched, counts = np.unique(targets, return_counts=True)
    roundings = np.minimum(counts, any_order_roundings(int(counts.max(initial=0))))
    return Expected(totals[touched], unit(dtype) * roundings * magnitudes[touched], touched)


def gather(dtype: DType, dst: Array, src: Array, ids: Array, **sizes: int) -> Expected:
    return Expected(src[_targets(ids, False, **sizes)])


def index_select(dtype: DType, dst: Array, src: Array, ids: Array, **sizes: int) -> Expected:
    return Expected(src[_targets(ids, True, **sizes)])


def scatter_set(dtype: DType, dst: Array, src: Array, ids: Array, **sizes: int) -> Expected:
    targets = _targets(ids, False, **sizes)
    return Expected(src[: targets.size], None, targets)


def scatter_add(dtype: DType, dst: Array, src: Array, ids: Array, **sizes: int) -> Expected:
    return _added(dtype, dst, src, _targets(ids, False, **sizes))


def index_add(dtype: DType, dst: Array, src: Array, ids: Array, **sizes: int) -> Expected:
    return _added(dtype, dst, src, _targets(ids, True, **sizes))


def _strided_targets(ids: Array, plan: Indexing) -> Array:
    index, rows = list(np.indices(plan.picked.shape)), read(ids, plan.ids)
    index[plan.axis] = np.where(rows < 0, rows + plan.table.shape[plan.axis], rows)
    steps = (each * stride for each, stride in zip(index, plan.table.strides, strict=True))
    return np.ravel(sum(steps, plan.table.offset))


def gather_strided(dtype: DType, dst: Array, src: Array, ids: Array, *, plan: Indexing) -> Expected:
    return Expected(src[_strided_targets(ids, plan)], None, places(plan.picked))


def scatter_strided(dtype: DType, dst: Array, src: Array, ids: Array, *, plan: Indexing, add: bool = False) -> Expected:
    values, targets = read(src, plan.picked).ravel(), _strided_targets(ids, plan)
    return _added(dtype, dst, values, targets) if add else Expected(values, None, targets)
