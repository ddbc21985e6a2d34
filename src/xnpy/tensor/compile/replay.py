"""Running a recording on the tensors of a call.

A backend's `capture` needs fixed addresses. So the tensors that stay from call to call are pinned into a schedule, and
only the others are its inputs. A schedule goes when one of its pinned tensors does, and so never keeps one alive.
"""

import collections
import functools
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Final, NamedTuple, TypeAlias

from xnpy.core import hooks, postponing
from xnpy.core.definition import method_of
from xnpy.core.graph import running
from xnpy.core.graph.graph import Buffer, Graph
from xnpy.core.graph.memory_plan import Arena, PerArena
from xnpy.core.graph.passes.staging import stage_small_ports
from xnpy.core.graph.schedule import Schedule, can_capture
from xnpy.core.spans import region_of
from xnpy.core.storage import Storage, is_host
from xnpy.tensor.compile import forms
from xnpy.tensor.compile.recording import Recording
from xnpy.tensor.compile.regulars import Party, Regulars
from xnpy.tensor.compile.signature import Signature
from xnpy.tensor.tensor import Tensor, wrap

Tensors: TypeAlias = Sequence[Tensor[Any]]

_MOST_DIRECT_CALLS: Final = 4
"""If more nodes than this use the inputs, it pays to pin those inputs that keep coming back."""

_MOST_BINDINGS: Final = 128


class _Binding(NamedTuple):
    """The graph with one set of pinned storages, and its schedule in each arena."""

    graph: Graph
    pinned: Mapping[Buffer, Storage]
    inputs: list[int]
    """Positions among the tensors that vary."""
    schedules: PerArena[Schedule]


def _own_view(storage: Storage, start: int, buffer: Buffer) -> Storage:
    """A storage of its own on the same memory, so that the user's storage can die while this one is held."""
    view: Storage = hooks.with_hook(None, lambda: storage.owner.slice(storage, offset=start, count=buffer.count))
    return view


class Replay:
    def __init__(
        self,
        signature: Signature,
        recording: Recording,
        steady: Mapping[int, Callable[[], Tensor[Any] | None]],
        ports: Sequence[int],
    ) -> None:
        """`steady` and `ports` name the steps of the tensors that stay, and of those that `run` is given."""
        self.signature, self.recording, self._steady = signature, recording, steady
        graph, positions = recording.graph, {step: position for position, step in enumerate(ports)}
        self._sources = dict(zip((value.buffer for value in graph.inputs), recording.sources, strict=True))
        steps = ((buffer, source) for buffer, source in self._sources.items() if isinstance(source, int))
        self._positions = {buffer: positions[step] for buffer, step in steps if step in positions}
        self._backend, self._slice = graph.backend, method_of(type(graph.backend), "slice").run
        self._bindings: dict[Party, _Binding] = {}
        self._watches: dict[Party, list[object]] = {}
        """Weak references that end a binding. If it held them itself, only the garbage collector could free it."""
        self._regulars: Regulars | None = None
        is_writing = any(graph.write_counts[buffer] for buffer in self._sources)
        tables = (storage for table in recording.tables if is_writing and (storage := table()))
        self._tables = region_of(tables) or None
        """The tables' memory, if the graph writes. The signature does not say whether an argument overlaps that."""

    def _memory(self, tensors: Tensors) -> dict[Buffer, tuple[Storage, int]] | None:
        """For each of the graph's inputs, its storage and where it starts in that. None if one has just died."""
        memory = {}
        for buffer, source in self._sources.items():
            if not isinstance(source, int):
                if not (table := source()):
                    return None
                memory[buffer] = table, 0
            elif (
                x := tensors[self._positions[buffer]] if buffer in self._positions else self._steady[source]()
            ) is None:
                return None
            else:
                memory[buffer] = x.storage, x.layout.start
        return memory

    def _bind(self, party: Party, tensors: Tensors) -> _Binding | None:
        if (memory := self._memory(tensors)) is None:
            return None
        graph, staying = self.recording.expanded, {position for position, _, _ in party}
        inputs = {buffer: position for buffer, position in self._positions.items() if position not in staying}
        pinned = {buffer: _own_view(*place, buffer) for buffer, place in memory.items() if buffer not in inputs}
        graph = graph.with_inputs([value for value in graph.inputs if value.buffer in inputs])
        graph = stage_small_ports(graph, self._unstageable())
        if not party and not self._regulars and can_capture(self._backend):
            users = sum(any(value.buffer in inputs for value in node.values) for node in graph.nodes)
            self._regulars = Regulars(list(inputs.values())) if users > _MOST_DIRECT_CALLS else None
        end = functools.partial(self._bindings.pop, party)
        self._watches = {known: each for known, each in list(self._watches.items()) if known in self._bindings}
        self._watches[party] = [weakref.ref(memory[buffer][0], end) for buffer in pinned]
        binding = self._bindings[party] = _Binding(graph, pinned, list(inputs.values()), PerArena())
        return binding

    def _unstageable(self) -> set[Buffer]:
        """The written inputs for which a copy, and a copy back at the end, would not do."""
        graph = self.recording.expanded
        sharers = collections.Counter(map(graph.memory_of, self._sources))
        written = {graph.memory_of(buffer) for buffer in graph.write_counts}
        # On the host a bad id ends the run at once, and the writes before it must have happened.
        may_stop = is_host(self._backend) and any(node.method.op.checks_on_device for node in graph.nodes)
        # Another thread may be writing the elements that the function leaves alone. An op with ids picks its own.
        writes = (value for node in graph.nodes if not node.method.op.checks_on_device for value in node.writes)
        overwritten = {value.buffer for value in writes if value.layout.size == value.buffer.count}
        return {
            buffer
            for buffer in self._positions
            if (memory := graph.memory_of(buffer)) in written
            if may_stop or sharers[memory] > 1 or buffer not in overwritten
        }

    def _binding_for(self, tensors: Tensors) -> _Binding | None:
        """None if only the function itself can serve the call."""
        if self._tables and any(self._tables.meets(forms.span(x)) for x in tensors):
            return None
        if (regulars := self._regulars) and (party := regulars.party_of(tensors)):
            if binding := self._bindings.get(party):
                return binding
            if regulars.is_worth_pinning(party, tensors) and len(self._bindings) < _MOST_BINDINGS:
                return self._bind(party, tensors)
        return self._bindings.get(()) or self._bind((), tensors)

    def _schedule(self, binding: _Binding, arena: Arena) -> Schedule:
        schedule = Schedule(binding.graph, self.recording.runner, wrap, binding.pinned, arena)
        arena.lend(binding.schedules, schedule)
        return schedule

    def _take_arena(self) -> Arena:
        try:
            return self.recording.arenas.pop()
        except IndexError:
            return Arena(self._backend)

    def prepare(self, tensors: Tensors) -> None:
        """Build the schedule now, so that the first replay need not."""
        if binding := self._bind((), tensors):
            arena = self._take_arena()
            try:
                self._schedule(binding, arena)
            finally:
                self.recording.arenas.append(arena)

    def run(self, args: tuple[Any, ...], kwargs: dict[str, Any], tensors: Tensors) -> Any:
        recording, backend = self.recording, self._backend
        binding = None if self._regulars or self._tables else self._bindings.get(())
        if not binding and not (binding := self._binding_for(tensors)):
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
        self.signature.replays += 1
        arena = self._take_arena()
        try:
            run = (binding.schedules.get(arena) or self._schedule(binding, arena)).run
            # The ops on arguments and results compile their kernels in the first replay, so that may postpone launches.
            parts = run(*storages) if self.signature.replays > 1 else postponing.allowed(run, *storages)
        finally:
            recording.arenas.append(arena)
        if recording.finders:
            parts += tuple([find(args, kwargs) for find in recording.finders])
        return recording.build_result(parts)

    def run_checked(self, args: tuple[Any, ...], kwargs: dict[str, Any], tensors: Tensors) -> Any:
        """`run`, but call by call instead of by a schedule, so that this thread's hook sees each kernel."""
        recording, graph = self.recording, self.recording.graph
        meets_a_table = self._tables and any(self._tables.meets(forms.span(x)) for x in tensors)
        if meets_a_table or (memory := self._memory(tensors)) is None:
            return recording.function(*args, **kwargs)
        given = running.with_new_results(graph, [_own_view(*place, buffer) for buffer, place in memory.items()])
        self.signature.replays += 1
        running.run_checked(graph, given)
        outputs = [wrap(given[value.buffer], value.layout) for value in graph.outputs]
        return recording.build_result([*outputs, *(find(args, kwargs) for find in recording.finders)])
