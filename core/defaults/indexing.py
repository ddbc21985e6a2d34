"""The indexing ops beyond gather and scatter_set."""

import numpy as np

from xnpy.core.defaults.through_host import fetch, send, warn_once
from xnpy.core.defaults.view import View
from xnpy.core.host import checked_ids
from xnpy.core.storage import AnyBackend, Storage


def _for_every_element(backend: AnyBackend, ids: Storage, outer: int, id_count: int, inner: int) -> Storage:
    return View.dense(backend, ids, id_count, 1).broadcast_to((outer, id_count, inner)).contiguous().storage


def index_select(
    backend: AnyBackend, dst: Storage, src: Storage, ids: Storage, outer: int, dim: int, inner: int, id_count: int
) -> None:
    ids = _for_every_element(backend, ids, outer, id_count, inner)
    backend.gather(dst, src, ids, outer=outer, dim=dim, inner=inner, id_count=id_count)


def index_add(
    backend: AnyBackend, dst: Storage, src: Storage, ids: Storage, outer: int, dim: int, inner: int, id_count: int
) -> None:
    ids = _for_every_element(backend, ids, outer, id_count, inner)
    backend.scatter_add(dst, src, ids, outer=outer, dim=dim, inner=inner, id_count=id_count)


def scatter_add(
    backend: AnyBackend, dst: Storage, src: Storage, ids: Storage, outer: int, dim: int, inner: int, id_count: int
) -> None:
    warn_once(backend, "scatter_add")
    rows = checked_ids("scatter_add", fetch(backend, ids, outer, id_count, inner), dim)
    totals, terms = fetch(backend, dst, outer, dim, inner), fetch(backend, src, outer, id_count, inner)
    with np.errstate(all="ignore"):
        np.add.at(totals, (np.arange(outer)[:, None, None], rows, np.arange(inner)), terms)
    send(backend, dst, totals)
