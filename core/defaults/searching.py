"""A binary search with one lookup for each halving, and `nonzero` as such a search."""

from xnpy.core.defaults.view import View
from xnpy.core.dtypes import int64
from xnpy.core.storage import AnyBackend, Storage


def nonzero(backend: AnyBackend, dst: Storage, mask: Storage, count: int, found: int) -> None:
    result = View.dense(backend, dst, found)
    trues, wanted = result.new((count,)), result.new((found,))
    backend.cumulative_sum(trues.storage, mask, outer=1, dim=count, inner=1)
    backend.cumulative_sum(wanted.storage, result.full((found,), 1).storage, outer=1, dim=found, inner=1)
    backend.search_sorted(dst, trues.storage, wanted.storage, dim=count, count=found)


def search_sorted(
    backend: AnyBackend, dst: Storage, table: Storage, src: Storage, dim: int, count: int, right: bool
) -> None:
    entries, values, result = (
        View.dense(backend, table, dim),
        View.dense(backend, src, count),
        View.dense(backend, dst, count),
    )
    is_number = values.compare("eq", values)

    def comes_before(positions: View) -> View:
        entry = entries.take(0, positions)
        before_nan = is_number.full((), True) if right else entry.compare("eq", entry)
        return entry.compare("le" if right else "lt", values).keep(is_number, before_nan)

    # The answer lies from `first` to `first + left`.
    first, left = result.full((count,), 0), dim
    while half := left // 2:
        first, left = first + comes_before(first + (half - 1)).astype(int64) * half, left - half
    result.assign(first + comes_before(first).astype(int64))
