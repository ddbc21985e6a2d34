"""The indexing ops beyond gather and scatter_set."""

import numpy as np

from xnpy.core.defaults.through_host import fetch, send, warn_once
from xnpy.core.defaults.view import View
from xnpy.core.host import checked_ids
from xnpy.core.layout import Layout, split_at
from xnpy.core.plans import Indexing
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


def _as_dense(
    backend: AnyBackend, ids: Storage, plan: Indexing, *, may_share: bool
) -> tuple[bool, Storage, dict[str, int]]:
    """Whether the ids differ only along the axis, and a dense op's ids and sizes."""
    (outer, dim, inner), layout = split_at(plan.table.shape, plan.axis), plan.ids
    count = layout.shape[plan.axis]
    moving = [axis for axis, extent in enumerate(layout.shape) if extent > 1 and layout.strides[axis]]
    if shares_ids := may_share and moving in ([], [plan.axis]):
        layout = Layout((count,), (layout.strides[plan.axis],), layout.offset)
    sizes = {"outer": outer, "dim": dim, "inner": inner, "id_count": count}
    return shares_ids, View(backend, ids, layout).contiguous().storage, sizes


def gather_strided(backend: AnyBackend, dst: Storage, src: Storage, ids: Storage, plan: Indexing) -> None:
    shares_ids, ids, sizes = _as_dense(backend, ids, plan, may_share=True)
    picked = View(backend, dst, plan.picked)
    result = picked.contiguous() if plan.picked.is_contiguous else picked.new(picked.shape)
    table = View(backend, src, plan.table).contiguous()
    (backend.index_select if shares_ids else backend.gather)(result.storage, table.storage, ids, **sizes)
    if not plan.picked.is_contiguous:
        picked.assign(result)


def scatter_strided(backend: AnyBackend, dst: Storage, src: Storage, ids: Storage, plan: Indexing, add: bool) -> None:
    shares_ids, ids, sizes = _as_dense(backend, ids, plan, may_share=add)
    table = View(backend, dst, plan.table)
    result, picked = table.contiguous(), View(backend, src, plan.picked).contiguous()
    op = backend.index_add if shares_ids else backend.scatter_add if add else backend.scatter_set
    op(result.storage, picked.storage, ids, **sizes)
    if not plan.table.is_contiguous:
        table.assign(result)
