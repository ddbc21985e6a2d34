"""Tensors that a function makes and keeps.

A table, which is the same for every call, is filled at once. State is refused, as no replay would rebind it.
"""

import collections
import dataclasses
import math
from collections.abc import Collection, Hashable, Iterable
from typing import NamedTuple, TypeAlias

from xnpy.core.errors import CaptureError
from xnpy.core.graph.graph import Buffer, Graph, Node, Value
from xnpy.core.graph.passes.pruning import nodes_behind, pruned
from xnpy.core.graph.running import run_checked
from xnpy.core.spans import Region, region_of, span_of
from xnpy.core.storage import Storage

STATE_ADVICE = "make the tensor before capturing and write to it in place, or return it"

Kept: TypeAlias = dict[Buffer, Storage]


class _Dependence(NamedTuple):
    runnable_now: list[Node]
    unknown: dict[Buffer, str]
    """The buffers that depend on an argument or on a write to an outside tensor, and the line from which they do."""


def _dependence(graph: Graph, kept: Collection[Buffer]) -> _Dependence:
    possible, unknown = list[Node](), {value.buffer: value.buffer.line for value in graph.inputs}

    def is_unknown(value: Value) -> bool:
        is_outside = value.buffer.storage is not None and value.buffer not in kept
        return value.version > 0 if is_outside else value.buffer in unknown

    for node in graph.nodes:
        if any(map(is_unknown, node.values)):
            unknown |= {value.buffer: node.line for value in node.writes if value.buffer not in unknown}
        else:
            possible.append(node)
    return _Dependence(possible, unknown)


def fill(graph: Graph, kept: Kept) -> None:
    """Give each kept tensor its values. If those are not known yet, it gets NaN or 0, and not what its memory held."""
    if not kept:
        return
    unknown = _dependence(graph, kept).unknown
    try:
        run_checked(pruned(graph, kept.keys() - unknown.keys()), {})
    finally:
        for buffer in kept.keys() & unknown.keys():
            graph.backend.fill(kept[buffer], value=math.nan if buffer.dtype.is_float else 0, count=buffer.count)


def refuse_state(graph: Graph, kept: Kept) -> None:
    """Raise if a kept tensor depends on the arguments, or on a tensor that the function has written."""
    unknown = _dependence(graph, kept).unknown if kept else {}
    inputs = {value.buffer for value in graph.inputs}
    for buffer in reversed(kept):
        if buffer in inputs:
            raise CaptureError(
                f"capture: the function that is captured at {buffer.line} keeps one of its arguments, "
                f"which a replay would not do; {STATE_ADVICE}"
            )
        if buffer in unknown:
            raise CaptureError(
                f"capture: the function keeps the tensor that it makes at {buffer.line}, which from {unknown[buffer]} "
                f"on depends on its arguments or its writes; {STATE_ADVICE}"
            )


def _outside(values: Iterable[Value], kept: Collection[Buffer]) -> list[Storage]:
    return [storage for value in values if (storage := value.buffer.storage) and value.buffer not in kept]


def refuse_change(first: Graph, first_kept: Kept, second: Graph, second_kept: Kept, named: Region) -> None:
    """Raise unless the second call does what the first did, and only reads what that one kept.

    `named` holds the tensors that the function could reach before its first call.
    """
    tables = region_of(first_kept.values())
    for node in second.nodes:
        for written in filter(tables.meets, map(span_of, _outside(node.writes, second_kept))):
            line = next(buffer.line for buffer, table in first_kept.items() if region_of([table]).meets(written))
            raise CaptureError(
                f"capture: the function keeps the tensor that it makes at {line}, and its next call "
                f"writes to it at {node.line}; {STATE_ADVICE}"
            )
    if second_kept and any(tables.meets(span_of(buffer.storage)) for buffer in second.buffers if buffer.storage):
        raise CaptureError(
            f"capture: each call of the function keeps a new tensor, made at {next(iter(second_kept)).line}, and uses "
            f"one that an earlier call kept; {STATE_ADVICE}"
        )
    before, after = _steps_of(first, first_kept, named), _steps_of(second, second_kept, named)
    if differing := (before - after) + (after - before):
        line = next(iter(differing)).line
        raise CaptureError(f"capture: the function's first and second call differ at {line}; call it once beforehand")


@dataclasses.dataclass(frozen=True)
class _Step:
    op: str
    operands: Hashable
    line: str = dataclasses.field(compare=False)


def _scalars(node: Node) -> str:
    """The node's numbers and names as text, in which NaN equals itself.

    The seed is left out, as a draw without one gets another in each call.
    """
    return repr([each for name, each in node.keywords.items() if type(each) in (int, float, str) and name != "seed"])


def _steps_of(graph: Graph, kept: Kept, named: Region) -> collections.Counter[_Step]:
    """What a call does besides making tables: each op on its arguments or on named memory, with that memory."""

    def places(values: Iterable[Value]) -> Hashable:
        return tuple((x.space, x.byte_offset) for x in _outside(values, kept) if named.meets(span_of(x)))

    visible = [value.buffer for value in (*graph.inputs, *graph.outputs)] + [x for x in graph.buffers if x.storage]
    constant = set(_dependence(graph, kept).runnable_now)
    steps = (
        _Step(node.method.op.name, (places(node.values), _scalars(node)), node.line)
        for node in nodes_behind(graph, visible, kept)
        if node not in constant or places(node.values)
    )
    return collections.Counter([*steps, _Step("return", places(graph.outputs), "what they return")])
