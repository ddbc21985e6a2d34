"""Running a graph fast, many times, on other inputs and into new results each time.

A backend's `capture` fixes the addresses of what it records. So a node that uses an input or a result is called
directly, on the buffers of that run, and the stretches of nodes between those go to `capture`.
"""

import functools
import itertools
import operator
import os
import threading
import weakref
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from typing import Any, Final, NamedTuple

from xnpy.core import hooks
from xnpy.core.backend import Backend
from xnpy.core.definition import method_of
from xnpy.core.entropy import write_fresh_offset
from xnpy.core.errors import CaptureError
from xnpy.core.graph import running
from xnpy.core.graph.graph import Buffer, Graph, Node, Value
from xnpy.core.graph.memory_plan import plan_memory
from xnpy.core.graph.scratch import Scratch
from xnpy.core.hooks import Call
from xnpy.core.storage import AnyBackend, Storage

CALLS_PER_REPLAY: Final = 2
"""Starting a backend's replay costs about as much as this many direct calls."""


def can_capture(backend: AnyBackend) -> bool:
    return type(backend).capture is not Backend.capture


def ports_of(graph: Graph) -> list[Buffer]:
    """The buffers that differ from run to run: the inputs, then those of the results."""
    return list(dict.fromkeys(value.buffer for value in (*graph.inputs, *graph.outputs)))


def stretches(nodes: Sequence[Node], ports: Collection[Buffer]) -> Iterator[tuple[bool, list[Node]]]:
    """The nodes in groups, and for each whether it is worth capturing, and possible."""

    def is_fixed(node: Node) -> bool:
        return node.method.run is not write_fresh_offset and not any(value.buffer in ports for value in node.values)

    for are_fixed, grouped in itertools.groupby(nodes, is_fixed):
        group = list(grouped)
        yield are_fixed and (len(group) > CALLS_PER_REPLAY or len(group) == len(nodes)), group


class _Step(NamedTuple):
    """Stands for `run(*pick(operands), **keywords)`."""

    run: Callable[..., Any]
    pick: Callable[[list[Any]], Sequence[Any]]
    keywords: dict[str, Any]


def _with_last_as_keywords(run: Callable[..., Any], names: list[str], /, *arguments: Any, **keywords: Any) -> None:
    run(*arguments[: -len(names)], **keywords, **dict(zip(names, arguments[-len(names) :], strict=True)))


def _dispatch_all(calls: list[Call], backend: AnyBackend) -> None:
    for method, _, arguments, keywords in calls:
        hooks.dispatch(method, backend, arguments, keywords)


class Schedule:
    """It holds every buffer that its steps use. The graph's results must have buffers of their own.

    A run has one list of operands: the ports, then what never changes and the views of ports, as the steps need them.
    """

    def __init__(self, graph: Graph, runner: AnyBackend) -> None:
        """`runner` is the graph's backend with its settings frozen."""
        self._graph, self._runner = graph, runner
        self._ports = {buffer: i for i, buffer in enumerate(ports_of(graph))}
        self._results = list(self._ports)[len(graph.inputs) :]
        self.outputs = [(self._ports[value.buffer], value.layout) for value in graph.outputs]
        """For each result, its storage's position in what `run` returns, and its layout."""
        self._fixed: list[Any] = []
        self._views: list[tuple[int, int, int, int]] = []
        """The position of each view of a port, the port's position, and the view's offset and length."""
        self._slice = method_of(type(runner), "slice").run
        storages = (buffer.storage for buffer in graph.buffers)
        self._foreign = [each for each in storages if each and each.owner is not graph.backend]
        self._steps: list[_Step] = []
        self._lock = threading.Lock()
        _schedules.add(self)
        hooks.with_hook(Call.run, self._prepare)

    def _prepare(self) -> None:
        self._memory, self._scratch = plan_memory(self._graph, self._ports), Scratch(self._graph.backend)
        for is_captured, nodes in stretches(self._graph.nodes, self._ports):
            replay = self._capture(nodes) if is_captured and can_capture(self._runner) else None
            self._steps += [replay] if replay else map(self._direct, nodes)

    def _capture(self, nodes: list[Node]) -> _Step | None:
        calls = [running.bound(node, self._graph.backend, self._memory) for node in nodes]
        work = functools.partial(_dispatch_all, calls)
        try:
            replay = hooks.with_hook(self._scratch, lambda: self._runner.capture(work))
        except CaptureError:
            # A default that goes through the host can only be run afresh.
            return None
        # The backend may have noted only addresses.
        self._add_operand(calls)
        return _Step(replay, operator.itemgetter(slice(0)), {})

    def _direct(self, node: Node) -> _Step:
        names = [name for name, each in node.keywords.items() if type(each) is Value]
        operands = (self._runner, *node.arguments, *(node.keywords[name] for name in names))
        run = functools.partial(_with_last_as_keywords, node.method.run, names) if names else node.method.run
        keywords = {name: each for name, each in node.keywords.items() if name not in names}
        return _Step(run, operator.itemgetter(*map(self._position, operands)), keywords)

    def _position(self, operand: Any) -> int:
        if type(operand) is not Value:
            return self._add_operand(operand)
        if operand.buffer not in self._ports:
            return self._add_operand(running.storage_of(operand, self._graph.backend, self._memory))
        if not operand.offset:
            return self._ports[operand.buffer]
        position = self._add_operand(None)
        self._views.append((position, self._ports[operand.buffer], operand.offset, operand.layout.stop))
        return position

    def _add_operand(self, operand: Any) -> int:
        self._fixed.append(operand)
        return len(self._ports) + len(self._fixed) - 1

    def check(self, inputs: list[Storage], suspects: Iterable[int]) -> None:
        """Raise if the numbered inputs overlap other operands in a way that an op refuses."""
        buffers = {self._graph.inputs[i].buffer for i in suspects}
        nodes = [node for node in self._graph.nodes if any(value.buffer in buffers for value in node.values)]
        ports = [*inputs, *(self._graph.backend.alloc_uninit(each.dtype, count=each.count) for each in self._results)]
        running.check(nodes, self._graph.backend, self._memory | dict(zip(self._ports, ports, strict=True)))

    def run(self, operands: list[Any]) -> list[Any]:
        """Run on the inputs' storages. The list grows to hold all operands, and is returned."""
        backend = self._graph.backend
        for buffer in self._results:
            operands.append(backend.alloc_uninit(buffer.dtype, count=buffer.count))
        operands += self._fixed
        for position, port, offset, count in self._views:
            operands[position] = self._slice(backend, operands[port], offset=offset, count=count)
        with self._lock:
            for storage in self._foreign:
                backend.adopt(storage)
            for run, pick, keywords in self._steps:
                run(*pick(operands), **keywords)
        return operands


_schedules: Final[weakref.WeakSet[Schedule]] = weakref.WeakSet()


def _renew_locks() -> None:
    """A forked child inherits a held lock without the thread that would release it."""
    for schedule in _schedules:
        schedule._lock = threading.Lock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_renew_locks)
