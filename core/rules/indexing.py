"""The five indexing ops, which share a rule."""

from typing import Any

from xnpy.core.dtypes import ALL, INTEGERS, NUMBERS
from xnpy.core.errors import IndexRangeError, needs
from xnpy.core.layout import Layout, dense
from xnpy.core.op import Op
from xnpy.core.rules.checks import DTypes, separate, target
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

    return Op(name, rule, layouts, checks_on_device="ids", **facts)


OPS = (
    _indexing("gather", ALL, reads_by_id=True, shares_ids=False),
    _indexing("index_select", ALL, reads_by_id=True, shares_ids=True),
    _indexing("scatter_set", ALL, reads_by_id=False, shares_ids=False),
    _indexing("scatter_add", NUMBERS, reads_by_id=False, shares_ids=False, runs_on_host=True),
    _indexing("index_add", NUMBERS, reads_by_id=False, shares_ids=True, builds_on="scatter_add"),
)
