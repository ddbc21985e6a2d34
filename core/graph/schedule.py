"""Running a graph fast, many times, on other inputs and into new results each time.

A backend's `capture` fixes the addresses of what it records. So a node that uses an input or a result is called
directly, on the buffers of that run, and the stretches of nodes between those go to `capture`. A loop over such steps
would cost more than a short function saves, so they are written out as a function, in which `k` names a constant:

    def run_schedule(port0, port1):
        port2 = allocate(k0, count=k12)
        k1(runner, k2, port0, kind=k3, count=k4, parameter=k5)
        k6()
        k7(runner, port2, k8, port1, kind=k9, count=k10)
        return (finish(port2, k11),)
"""

import functools
import itertools
import traceback
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from types import MappingProxyType
from typing import Any, Final

from xnpy.core import hooks
from xnpy.core.backend import Backend
from xnpy.core.definition import method_of
from xnpy.core.entropy import write_fresh_offset
from xnpy.core.errors import CaptureError
from xnpy.core.generating import define
from xnpy.core.graph import running
from xnpy.core.graph.graph import Buffer, Graph, Node, Value
from xnpy.core.graph.memory_plan import Arena, plan_memory
from xnpy.core.graph.scratch import Scratch
from xnpy.core.hooks import Call
from xnpy.core.layout import Layout
from xnpy.core.storage import AnyBackend, Storage

CALLS_PER_REPLAY: Final = 2
"""Starting a backend's replay costs about as much as this many direct calls."""

_RUN: Final = "run_schedule"


def is_running() -> bool:
    """Whether this thread is inside a schedule. It looks at the stack, so that a run need not set a flag."""
    return any(frame.f_code.co_name == _RUN for frame, _ in traceback.walk_stack(None))


def can_capture(backend: AnyBackend) -> bool:
    return type(backend).capture is not Backend.capture


def stretches(nodes: Sequence[Node], ports: Collection[Buffer]) -> Iterator[tuple[bool, list[Node]]]:
    """The nodes in groups, and for each whether it can be captured and is worth it."""

    def is_fixed(node: Node) -> bool:
        return node.method.run is not write_fresh_offset and not [each for each in node.values if each.buffer in ports]

    for are_fixed, grouped in itertools.groupby(nodes, is_fixed):
        group = list(grouped)
        yield are_fixed and (len(group) > CALLS_PER_REPLAY or len(group) == len(nodes)), group


def _dispatch_all(calls: list[Call], backend: AnyBackend) -> None:
    for method, _, arguments, keywords in calls:
        hooks.dispatch(method, backend, arguments, keywords)


class Schedule:
    """A graph as a function. Keep it for as long as `run`: it holds buffers that a backend knows only by address."""

    run: Callable[..., tuple[Any, ...]]
    """Takes the storage of each input, and returns what `finish` makes of each result's storage and layout."""

    def __init__(
        self,
        graph: Graph,
        runner: AnyBackend,
        finish: Callable[[Storage, Layout], Any],
        pinned: Mapping[Buffer, Storage] = MappingProxyType({}),
        arena: Arena | None = None,
    ) -> None:
        """The graph's results must have buffers of their own. `runner` is its backend with the settings frozen.

        `pinned` has memory that is the same in every run. The temporaries lie in `arena`, if there is one.
        """
        self._graph, self._runner = graph, runner
        self._ports = {buffer: f"port{i}" for i, buffer in enumerate(graph.ports)}
        self._captured: list[Call] = []
        self._names: dict[str, Any] = {
            "runner": runner,
            "allocate": graph.backend.alloc_uninit,
            "view": method_of(type(runner), "slice").run,
            "finish": finish,
        }
        inputs = ", ".join(self._ports[value.buffer] for value in graph.inputs)
        self.run = define(inputs, hooks.with_hook(Call.run, lambda: self._body(pinned, arena)), self._names, name=_RUN)
        self.writes_only_results = not self._captured and graph.write_counts.keys() <= set(graph.results)
        """If so, several threads may run it at once."""

    def _body(self, pinned: Mapping[Buffer, Storage], arena: Arena | None) -> list[str]:
        graph, name = self._graph, self._name_for
        self._memory = {**pinned, **plan_memory(graph, self._ports.keys() | pinned.keys(), arena)}
        self._scratch = Scratch(graph.backend, arena.scratch if arena else [])
        outside = (buffer.storage or pinned.get(buffer) for buffer in graph.buffers)
        foreign = [storage for storage in outside if storage and storage.owner is not graph.backend]
        steps = [f"runner.adopt({name(storage)})" for storage in foreign]
        for is_captured, nodes in stretches(graph.nodes, self._ports):
            replay = self._capture(nodes) if is_captured and can_capture(self._runner) else None
            steps += [f"{name(replay)}()"] if replay else map(self._direct_call, nodes)
        allocations = [f"{self._ports[x]} = allocate({name(x.dtype)}, count={name(x.count)})" for x in graph.results]
        outputs = "".join(f"finish({self._ports[value.buffer]}, {name(value.layout)}), " for value in graph.outputs)
        return [*allocations, *steps, f"return ({outputs})"]

    def _capture(self, nodes: list[Node]) -> Callable[[], None] | None:
        calls = [running.bound(node, self._graph.backend, self._memory) for node in nodes]
        self._captured += calls
        try:
            return hooks.with_hook(self._scratch, lambda: self._runner.capture(functools.partial(_dispatch_all, calls)))
        except CaptureError:
            # A default that goes through the host can only be run afresh.
            return None

    def _direct_call(self, node: Node) -> str:
        keywords = (f"{keyword}={self._operand(each)}" for keyword, each in node.keywords.items())
        operands = ", ".join(["runner", *map(self._operand, node.arguments), *keywords])
        return f"{self._name_for(node.method.run)}({operands})"

    def _operand(self, operand: object) -> str:
        if type(operand) is not Value:
            return self._name_for(operand)
        if not (port := self._ports.get(operand.buffer)):
            return self._name_for(running.storage_of(operand, self._graph.backend, self._memory))
        return f"view(runner, {port}, offset={operand.offset}, count={operand.layout.stop})" if operand.offset else port

    def _name_for(self, value: object) -> str:
        name = f"k{len(self._names)}"
        self._names[name] = value
        return name

    def check(self, inputs: Sequence[Storage], suspects: Iterable[int]) -> None:
        """Raise if the numbered inputs overlap other operands in a way that an op refuses."""
        graph, buffers = self._graph, {self._graph.inputs[i].buffer for i in suspects}
        nodes = [node for node in graph.nodes if any(value.buffer in buffers for value in node.values)]
        running.check(nodes, graph.backend, self._memory | running.with_new_results(graph, inputs))
