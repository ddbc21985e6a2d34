"""The rule that the five indexing ops share."""

import functools

from xnpy.core.dtypes import ALL, INTEGERS, NUMBERS
from xnpy.core.errors import IndexRangeError, needs
from xnpy.core.rules.checks import AnyBackend, Method, Rule, separate, target
from xnpy.core.scalars import as_size
from xnpy.core.storage import Storage


def indexed(op: str, run: Method) -> Method:
    reads_by_id = op in ("gather", "index_select")
    shares_ids = op in ("index_select", "index_add")
    dtypes = NUMBERS if op.endswith("_add") else ALL

    def checked(
        backend: AnyBackend,
        dst: Storage,
        src: Storage,
        ids: Storage,
        /,
        *,
        outer: int,
        dim: int,
        inner: int,
        id_count: int,
    ) -> None:
        outer, dim, inner = as_size(op, "outer", outer), as_size(op, "dim", dim), as_size(op, "inner", inner)
        id_count = as_size(op, "id_count", id_count)
        whole, picked = outer * dim * inner, outer * id_count * inner
        written, read = (picked, whole) if reads_by_id else (whole, picked)
        separate(op, "src", backend, src, (target(op, "dst", backend, dst, dtypes, written),), read, dst, written)
        separate(op, "ids", backend, ids, INTEGERS, id_count if shares_ids else picked, dst, written)
        if picked and not dim:
            raise IndexRangeError(needs(op, "ids", "empty for an empty axis", f"{id_count} of them"))
        if picked:
            run(backend, dst, src, ids, outer=outer, dim=dim, inner=inner, id_count=id_count)

    return checked


RULES: dict[str, Rule] = {
    op: functools.partial(indexed, op) for op in ("gather", "index_select", "scatter_set", "scatter_add", "index_add")
}
