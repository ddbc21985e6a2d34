"""Running a recording on the tensors of a call.

A backend's `capture` needs fixed addresses. So the tensors that stay from call to call are pinned into a schedule, and
only the others are its inputs. A schedule goes when one of its pinned tensors does, and so never keeps one alive.
"""

import collections
import functools
import weakref
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

from xnpy.core import hooks
from xnpy.core.definition import method_of
from xnpy.core.graph import running
from xnpy.core.graph.graph import Buffer, Graph
from xnpy.core.graph.memory_plan import Arena, PerArena
from xnpy.core.graph.passes.staging import is_host, stage_small_ports
from xnpy.core.graph.schedule import Schedule
from xnpy.core.spans import region_of
from xnpy.core.storage import Storage
from xnpy.tensor.compile import forms
from xnpy.tensor.compile.recording import Recording
from xnpy.tensor.compile.signature import Signature
from xnpy.tensor.tensor import Tensor, wrap


class _Gone(Exception):
    """A tensor that the recording needs has died since the call was read."""


def _own_view(storage: Storage, start: int, count: int) -> Storage:
    """It holds the memory, but lets the user's storage die."""
    view: Storage = hooks.with_hook(None, lambda: storage.owner.slice(storage, offset=start, count=count))
    return view


class _Binding:
    """The schedules, one for each arena, with one set of pinned storages."""

    def __init__(self, graph: Graph, pinned: Mapping[Buffer, Storage], inputs: list[int]) -> None:
        self.graph, self.pinned, self.inputs = graph, pinned, inputs
        """`inputs` are positions among the tensors that vary."""
        self.schedules = PerArena[Schedule]()


class Replay:
    def __init__(
        self,
        signature: Signature,
        recording: Recording,
        steady: Mapping[int, Callable[[], Tensor[Any] | None]],
        ports: Sequence[int],
    ) -> None:
        """`steady` and `ports` name the steps of the tensors that stay, and of those that `run` is given."""
        self.signature, self._recording, self._steady = signature, recording, steady
        self._position = {step: position for position, step in enumerate(ports)}
        self._backend, self._arenas = recording.graph.backend, recording.arenas
        self._slice = method_of(type(self._backend), "slice").run
        self._bindings: dict[Hashable, _Binding] = {}
        self._watches: dict[Hashable, list[object]] = {}
        """Weak references that end a binding. If it held them itself, only the garbage collector could free it."""
        self._tables = None
        if recording.tables and any(recording.graph.write_counts[value.buffer] for value in recording.graph.inputs):
            self._tables = region_of(storage for table in recording.tables if (storage := table()))

    def _memory(self, tensors: Sequence[Tensor[Any]]) -> list[tuple[Storage, int]]:
        """For each of the graph's inputs, its storage and where it starts in that."""
        found: list[tuple[Storage, int] | None] = []
        for source in self._recording.sources:
            if isinstance(source, int):
                x = tensors[self._position[source]] if source in self._position else self._steady[source]()
                found.append(None if x is None else (x.storage, x.layout.start))
            else:
                found.append((table, 0) if (table := source()) else None)
        if None in found or not all(table() for table in self._recording.tables):
            raise _Gone
        return [each for each in found if each]

    def _bind(self, key: Hashable, tensors: Sequence[Tensor[Any]]) -> _Binding:
        recording, pinned, inputs = self._recording, dict[Buffer, Storage](), list[int]()
        watched = [storage for table in recording.tables if (storage := table())]
        memory = self._memory(tensors)
        for value, source, (storage, start) in zip(recording.graph.inputs, recording.sources, memory, strict=True):
            if isinstance(source, int) and source in self._position:
                inputs.append(self._position[source])
            else:
                pinned[value.buffer] = _own_view(storage, start, value.buffer.count)
                watched.append(storage)
        graph = recording.graph.with_inputs([value for value in recording.graph.inputs if value.buffer not in pinned])
        binding = _Binding(stage_small_ports(graph, self._unstageable(tensors)), pinned, inputs)
        end = functools.partial(self._bindings.pop, key)
        self._watches[key], self._bindings[key] = [weakref.ref(storage, end) for storage in watched], binding
        return binding

    def _unstageable(self, tensors: Sequence[Tensor[Any]]) -> set[Buffer]:
        """The written inputs for which a copy, and a copy back at the end, would not do."""
        graph, found = self._recording.graph, set[Buffer]()
        sharers = collections.Counter(graph.memory_of(value.buffer) for value in graph.inputs)
        # On the host a bad id ends the run at once, and the writes before it must have happened.
        may_stop = is_host(self._backend) and any(node.method.op.checks_on_device for node in graph.nodes)
        for value, source in zip(graph.inputs, self._recording.sources, strict=True):
            if isinstance(source, int) and source in self._position and graph.final(value).version:
                has_gaps = not tensors[self._position[source]].layout.is_contiguous
                if may_stop or has_gaps or sharers[graph.memory_of(value.buffer)] > 1:
                    found.add(value.buffer)
        return found

    def _schedule(self, binding: _Binding, arena: Arena) -> Schedule:
        schedule = Schedule(binding.graph, self._recording.runner, wrap, binding.pinned, arena)
        arena.lend(binding.schedules, schedule)
        return schedule

    def prepare(self, tensors: Sequence[Tensor[Any]]) -> None:
        """Do now what the first replay would have to."""
        arena = self._arenas.pop() if self._arenas else Arena(self._backend)
        try:
            self._schedule(self._bind(None, tensors), arena)
        finally:
            self._arenas.append(arena)

    def run(self, args: tuple[Any, ...], kwargs: dict[str, Any], tensors: Sequence[Tensor[Any]]) -> Any:
        recording, backend, arenas = self._recording, self._backend, self._arenas
        if self._tables and any(self._tables.meets(forms.span(x)) for x in tensors):
            return recording.function(*args, **kwargs)
        try:
            binding = self._bindings.get(None) or self._bind(None, tensors)
        except _Gone:
            return recording.function(*args, **kwargs)
        storages = []
        for position in binding.inputs:
            x = tensors[position]
            storage, layout = x.storage, x.layout
            if storage.owner is not backend:
                backend.adopt(storage)
            if layout.start:
                storage = self._slice(backend, storage, offset=layout.start, count=layout.stop - layout.start)
            storages.append(storage)
        try:
            arena = arenas.pop()
        except IndexError:
            arena = Arena(backend)
        try:
            parts = (binding.schedules.get(arena) or self._schedule(binding, arena)).run(*storages)
        finally:
            arenas.append(arena)
        self.signature.replays += 1
        if recording.finders:
            parts += tuple([find(args, kwargs) for find in recording.finders])
        return recording.build_result(parts)

    def run_checked(self, args: tuple[Any, ...], kwargs: dict[str, Any], tensors: Sequence[Tensor[Any]]) -> Any:
        """So that this thread's hook sees each kernel."""
        recording, graph = self._recording, self._recording.graph
        if self._tables and any(self._tables.meets(forms.span(x)) for x in tensors):
            return recording.function(*args, **kwargs)
        try:
            memory = zip(self._memory(tensors), graph.inputs, strict=True)
        except _Gone:
            return recording.function(*args, **kwargs)
        given = running.with_new_results(graph, [_own_view(*place, value.buffer.count) for place, value in memory])
        running.run_checked(graph, given)
        self.signature.replays += 1
        outputs = [wrap(given[value.buffer], value.layout) for value in graph.outputs]
        return recording.build_result([*outputs, *(find(args, kwargs) for find in recording.finders)])
