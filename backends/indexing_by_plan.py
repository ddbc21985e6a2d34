"""The dense indexing ops as strided ones, so that one set of kernels serves both."""

import functools
from abc import abstractmethod

from typing_extensions import override

from xnpy.core.backend import Backend
from xnpy.core.layout import CACHE_SIZE, dense
from xnpy.core.plans import Indexing
from xnpy.core.storage import S


@functools.lru_cache(maxsize=CACHE_SIZE)
def _dense_plan(outer: int, dim: int, inner: int, id_count: int, shares_ids: bool) -> Indexing:
    """The plan that does what a dense op does with these sizes."""
    picked = dense((outer, id_count, inner))
    return Indexing(dense((outer, dim, inner)), picked, dense((id_count, 1)) if shares_ids else picked, axis=1)


class IndexingByPlan(Backend[S]):
    """Gives all the indexing ops to two methods. Their `op` is the name under which a bad id is reported."""

    @abstractmethod
    def _gather(self, op: str, dst: S, src: S, ids: S, plan: Indexing) -> None: ...

    @abstractmethod
    def _scatter(self, op: str, dst: S, src: S, ids: S, plan: Indexing, add: bool) -> None: ...

    @override
    def gather_strided(self, dst: S, src: S, ids: S, /, *, plan: Indexing) -> None:
        self._gather("gather_strided", dst, src, ids, plan)

    @override
    def scatter_strided(self, dst: S, src: S, ids: S, /, *, plan: Indexing, add: bool = False) -> None:
        self._scatter("scatter_strided", dst, src, ids, plan, add)

    @override
    def gather(self, dst: S, src: S, ids: S, /, *, outer: int, dim: int, inner: int, id_count: int) -> None:
        self._gather("gather", dst, src, ids, _dense_plan(outer, dim, inner, id_count, False))

    @override
    def index_select(self, dst: S, src: S, ids: S, /, *, outer: int, dim: int, inner: int, id_count: int) -> None:
        self._gather("index_select", dst, src, ids, _dense_plan(outer, dim, inner, id_count, True))

    @override
    def scatter_set(self, dst: S, src: S, ids: S, /, *, outer: int, dim: int, inner: int, id_count: int) -> None:
        self._scatter("scatter_set", dst, src, ids, _dense_plan(outer, dim, inner, id_count, False), False)

    @override
    def scatter_add(self, dst: S, src: S, ids: S, /, *, outer: int, dim: int, inner: int, id_count: int) -> None:
        self._scatter("scatter_add", dst, src, ids, _dense_plan(outer, dim, inner, id_count, False), True)

    @override
    def index_add(self, dst: S, src: S, ids: S, /, *, outer: int, dim: int, inner: int, id_count: int) -> None:
        self._scatter("index_add", dst, src, ids, _dense_plan(outer, dim, inner, id_count, True), True)
