"""The ops that find positions."""

from xnpy.core.dtypes import COMPUTABLE, bool_, int64
from xnpy.core.layout import dense
from xnpy.core.op import Op
from xnpy.core.rules.checks import separate, target
from xnpy.core.storage import AnyBackend, Storage


def _nonzero(op: str, backend: AnyBackend, dst: Storage, mask: Storage, count: int, found: int) -> bool:
    target(op, "dst", backend, dst, (int64,), found)
    separate(op, "mask", backend, mask, (bool_,), count, dst, found)
    if not count:
        backend.fill(dst, value=0, count=found)
    return count * found > 0


def _search_sorted(
    op: str, backend: AnyBackend, dst: Storage, table: Storage, src: Storage, dim: int, count: int
) -> bool:
    target(op, "dst", backend, dst, (int64,), count)
    dtype = separate(op, "table", backend, table, COMPUTABLE, dim, dst, count)
    separate(op, "src", backend, src, (dtype,), count, dst, count)
    if not dim:
        backend.fill(dst, value=0, count=count)
    return dim * count > 0


OPS = (
    Op("nonzero", _nonzero, lambda count, found: [dense((found,)), dense((count,))], builds_on="cumulative_sum"),
    Op("search_sorted", _search_sorted, lambda dim, count: [dense((count,)), dense((dim,)), dense((count,))]),
)
