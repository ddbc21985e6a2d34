"""The indexing ops. The five dense ones share a rule."""

from typing import Any

from xnpy.core.dtypes import ALL, INTEGERS, NUMBERS
from xnpy.core.errors import IndexRangeError, needs
from xnpy.core.layout import Layout, dense
from xnpy.core.op import Op
from xnpy.core.plans import Indexing
from xnpy.core.rules.checks import DTypes, separate, strided_separate, strided_target, target
from xnpy.core.storage import AnyBackend, Storage


def _indexing(name: str, dtypes: DTypes, *, reads_by_id: bool, shares_ids: bool, **facts: Any) -> Op:
    def rule(
        backend: AnyBackend, dst: Storage, src: Storage, ids: Storage, outer: int, dim: int, inner: int, id_count: int
    ) -> bool:
        whole, picked = outer * dim * inner, outer * id_count * inner
        written, read = (picked, whole) if reads_by_id else (whole, picked)
        separate(name, "src", backend, src, (target(name, "dst", backend, dst, dtypes, written),), read, dst, written)
        separate(name, "ids", backend, ids, INTEGERS, id_count if shares_ids else picked, dst, written)
        if picked and not dim:
            raise IndexRangeError(needs(name, "ids", "empty for an empty axis", f"{id_count} of them"))
        return picked > 0

    def layouts(outer: int, dim: int, inner: int, id_count: int) -> list[Layout]:
        whole, picked = dense((outer, dim, inner)), dense((outer, id_count, inner))
        return [*((picked, whole) if reads_by_id else (whole, picked)), dense((id_count,)) if shares_ids else picked]

    return Op(name, rule, layouts, checks_on_device=("ids",), **facts)


def _has_ids(op: str, backend: AnyBackend, ids: Storage, plan: Indexing, dst: Storage, written: Layout) -> bool:
    strided_separate(op, "ids", backend, ids, INTEGERS, plan.ids, dst, written)
    if plan.picked.size and not plan.table.size:
        raise IndexRangeError(needs(op, "ids", "empty for an empty axis", f"{plan.ids.shape[plan.axis]} of them"))
    return plan.picked.size > 0


def _gather_strided(op: str, backend: AnyBackend, dst: Storage, src: Storage, ids: Storage, plan: Indexing) -> bool:
    dtype = strided_target(op, backend, dst, ALL, plan.picked)
    strided_separate(op, "src", backend, src, (dtype,), plan.table, dst, plan.picked)
    return _has_ids(op, backend, ids, plan, dst, plan.picked)


def _scatter_strided(
    op: str, backend: AnyBackend, dst: Storage, src: Storage, ids: Storage, plan: Indexing, add: bool
) -> bool:
    dtype = strided_target(op, backend, dst, NUMBERS if add else ALL, plan.table)
    strided_separate(op, "src", backend, src, (dtype,), plan.picked, dst, plan.table)
    return _has_ids(op, backend, ids, plan, dst, plan.table)


OPS = (
    _indexing("gather", ALL, reads_by_id=True, shares_ids=False),
    _indexing("index_select", ALL, reads_by_id=True, shares_ids=True),
    _indexing("scatter_set", ALL, reads_by_id=False, shares_ids=False),
    _indexing("scatter_add", NUMBERS, reads_by_id=False, shares_ids=False, runs_on_host=True),
    _indexing("index_add", NUMBERS, reads_by_id=False, shares_ids=True, builds_on="scatter_add"),
    Op("gather_strided", _gather_strided, lambda plan: [plan.picked, plan.table, plan.ids], checks_on_device=("ids",)),
    Op(
        "scatter_strided",
        _scatter_strided,
        lambda plan: [plan.table, plan.picked, plan.ids],
        checks_on_device=("ids",),
        builds_on="scatter_add",
    ),
)
