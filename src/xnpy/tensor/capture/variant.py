"""One recording, ready to run on storages that are laid out as its inputs were."""

import functools
from collections.abc import Collection, Iterable, Sequence
from typing import Any

from xnpy.core import bystanders, hooks
from xnpy.core.graph import passes, running
from xnpy.core.graph.current import current_tracer
from xnpy.core.graph.graph import Graph, Value
from xnpy.core.graph.passes.staging import stage_small_ports
from xnpy.core.graph.schedule import Schedule
from xnpy.core.spans import Region, Span, clusters, span_of
from xnpy.core.storage import AnyBackend, Storage
from xnpy.tensor.capture.recording import Recording
from xnpy.tensor.tensor import wrap


def _outside_memory(values: Iterable[Value]) -> Region:
    """The bytes that the values take of storages that outlive a call."""
    return Region(
        {span_of(x, value.layout.start, value.layout.stop) for value in values if (x := value.buffer.storage)}
    )


class Variant:
    """A captured function has one for dense arguments, and may have another for its examples' strides."""

    def __init__(self, recording: Recording, runner: AnyBackend) -> None:
        self._graph = graph = passes.prepared(recording.graph)
        self._runner, self.build_result = runner, recording.build_result
        self.layouts = [value.layout for value in graph.inputs]
        self.is_written = [graph.write_counts[value.buffer] > 0 for value in graph.inputs]
        self.forms = list(zip((x.buffer.dtype for x in graph.inputs), self.layouts, self.is_written, strict=True))
        self.strides_matter = [recording.strides_matter.get(value.buffer, {}) for value in graph.inputs]
        self.outside = [buffer.storage for buffer in graph.buffers if buffer.storage]
        self._written = [buffer.storage for buffer in graph.write_counts if buffer.storage]
        self._memory = _outside_memory(value for node in graph.nodes for value in node.values)
        self._written_memory = _outside_memory(value for node in graph.nodes for value in node.writes)
        has_other_operands = len(graph.inputs) > 1 or bool(self._memory)
        self.may_entangle = bool(self._written) or (any(self.is_written) and has_other_operands)
        """Whether `entangled` can ever find anything."""

    @functools.cached_property
    def schedule(self) -> Schedule:
        return Schedule(self._staged, self._runner, wrap)

    @functools.cached_property
    def _staged(self) -> Graph:
        return stage_small_ports(passes.expanded(self._graph))

    @functools.cached_property
    def _schedule_for_aliases(self) -> Schedule:
        graph = passes.expanded(self._graph, inputs_may_alias=True)
        return self.schedule if graph is self._staged else Schedule(graph, self._runner, wrap)

    def entangled(self, spans: list[Span]) -> list[int]:
        """The arguments that share memory with another operand, where one of the two is written.

        A copy cannot stand in for such an argument, as the write would no longer show in the other operand.
        """
        found = []
        for group in clusters(spans) if len(spans) > 1 else ():
            if len(group) > 1:
                written = Region(spans[i] for i in group if self.is_written[i])
                found += [i for i in group if written.meets(spans[i])]
        if self._memory:
            for i, span in enumerate(spans):
                if (self._memory if self.is_written[i] else self._written_memory).meets(span):
                    found.append(i)
        return found

    def run(self, storages: list[Storage], entangled: Collection[int]) -> Any:
        if tracer := current_tracer():
            for storage, strides_matter in zip(storages, self.strides_matter, strict=True):
                if strides_matter:
                    tracer.note_use_of_strides(storage)
        if hooks.this_thread.hook:
            return self._run_checked(storages)
        if bystanders.watchers:
            self._report(storages)
        schedule = self._schedule_for_aliases if entangled else self.schedule
        if entangled:
            schedule.check(storages, entangled)
        return self.build_result(schedule.run(*storages))

    def _run_checked(self, storages: Sequence[Storage]) -> Any:
        """Run call by call instead of by a schedule, so that this thread's hook sees each call."""
        given = running.with_new_results(self._graph, storages)
        running.run_checked(self._graph, given)
        return self.build_result([wrap(given[value.buffer], value.layout) for value in self._graph.outputs])

    def _report(self, storages: Sequence[Storage]) -> None:
        """Tell the recordings of other threads what this replay uses. Guards do that, but a schedule passes none."""
        for storage, is_written in zip(storages, self.is_written, strict=True):
            bystanders.report_use(storage, is_written=is_written)
        for storage in self._written:
            bystanders.report_state_updated(storage)
