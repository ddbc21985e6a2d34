"""The floats that a call reads and writes, without the parts of its buffers that may hold anything."""

from typing import Any, NamedTuple

from xnpy.core.defaults.view import View
from xnpy.core.definition import layouts_in, signatures
from xnpy.core.hooks import Call
from xnpy.core.storage import Storage


class Operand(NamedTuple):
    name: str
    view: View
    is_written: bool


def _for_each_entry(call: Call, value: int | Storage, batch: int) -> list[int]:
    """A `pos` or a `kv_len`, which may be on the device."""
    if isinstance(value, Storage):
        return list(map(int, call.backend.to_numpy(call.backend.slice(value, offset=0, count=batch))))
    return [value] * batch


def _steps(cache: View, entry: int, start: int, stop: int) -> View:
    """Of one batch entry. The op itself reports a range that does not fit."""
    start, stop = (min(max(each, 0), cache.shape[2]) for each in (start, stop))
    return cache.narrow(0, entry, 1).narrow(2, start, stop - start)


def _in_use(call: Call, named: dict[str, Any], name: str, view: View) -> list[View]:
    op = call.method.op.name
    if op == "attention" and name in ("k", "v") and named["kv_len"] is not None:
        lengths = _for_each_entry(call, named["kv_len"], view.shape[0])
        return [_steps(view, entry, 0, length) for entry, length in enumerate(lengths)]
    if op == "rope_and_cache" and name.endswith("_cache"):
        starts, steps = _for_each_entry(call, named["pos"], view.shape[0]), named["plan"].q.shape[2]
        return [_steps(view, entry, start, start + steps) for entry, start in enumerate(starts)]
    return [view]


def float_operands(call: Call) -> list[Operand]:
    """A cache gives one for each batch entry."""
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
