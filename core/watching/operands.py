"""The floats that a call reads and writes, without the parts of its buffers that may hold anything."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from xnpy.core.defaults.view import View
from xnpy.core.definition import layouts_in, signatures
from xnpy.core.hooks import Call
from xnpy.core.storage import Storage


class Operand(NamedTuple):
    name: str
    view: View
    is_written: bool


def _for_each_entry(call: Call, value: int | Storage, batch: int) -> list[int]:
    """Integers such as a `pos` or a `kv_len`, which may be on the device."""
    if isinstance(value, Storage):
        return list(map(int, call.backend.to_numpy(call.backend.slice(value, offset=0, count=batch))))
    return [value] * batch


def _steps(cache: View, entry: int, start: int, stop: int) -> View:
    """A range of one batch entry's steps, clamped to the cache. The op itself reports a range that does not fit."""
    start, stop = (min(max(each, 0), cache.shape[2]) for each in (start, stop))
    return cache.narrow(0, entry, 1).narrow(2, start, stop - start)


def _slots_in_use(call: Call, named: dict[str, Any], pages: View) -> Iterator[View]:
    """The filled slots of each page that a query sees. A bad page is skipped, as the op itself reports it."""
    plan, size = named["plan"], pages.shape[2]
    (count, edges, _, entries), starts = plan._bound_counts, named["q_starts"]
    queries = [plan.q.shape[2]] * count if starts is None else np.diff(_for_each_entry(call, starts, edges))
    table = np.reshape(_for_each_entry(call, named["block_table"], entries), (count, plan.most_pages))
    for row, own, length in zip(table, queries, _for_each_entry(call, named["kv_len"], count), strict=True):
        first = max(length - int(own) - plan.reach[0], 0) // size
        for number, page in enumerate(row[first : -(-length // size)].tolist(), first):
            if own and 0 <= page < pages.shape[0]:
                yield _steps(pages, page, 0, length - number * size)


def _in_use(call: Call, named: dict[str, Any], name: str, view: View) -> list[View]:
    if name in ("q", "k", "v") and (starts := named.get("q_starts" if name == "q" else "kv_starts")) is not None:
        edges = _for_each_entry(call, starts, named["plan"].sequences + 1)
        return [_steps(view, 0, edges[0], max(edges))]
    if name in ("k", "v") and named.get("block_table") is not None:
        return list(_slots_in_use(call, named, view))
    if name in ("k", "v") and named.get("kv_len") is not None:
        lengths = _for_each_entry(call, named["kv_len"], view.shape[0])
        return [_steps(view, entry, 0, length) for entry, length in enumerate(lengths)]
    if call.method.op.name == "rope_and_cache" and name.endswith("_cache"):
        starts, steps = _for_each_entry(call, named["pos"], view.shape[0]), named["plan"].q.shape[2]
        return [_steps(view, entry, start, start + steps) for entry, start in enumerate(starts)]
    return [view]


def float_operands(call: Call) -> list[Operand]:
    """The call's operands that are floats. A cache gives one for each batch entry or page."""
    given, signature = (*call.arguments, *call.keywords.values()), signatures.get(call.method.op.name)
    names = signature.names if signature and not signature.rest else [f"buffer {i}" for i in range(len(given))]
    named = dict(zip(names, given, strict=True))
    return [
        Operand(names[i], view, i < call.writes)
        for i, layout in layouts_in(call)
        if given[i].dtype.is_float
        for view in _in_use(call, named, names[i], View(call.backend, given[i], layout))
        if view.layout.size
    ]
