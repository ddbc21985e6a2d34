"""Running one call under a recorder, and making sure that a replay would do the same."""

import dataclasses
import gc
import weakref
from collections.abc import Callable, MutableMapping
from typing import Any, Final, NamedTuple

from xnpy.core import hooks
from xnpy.core.graph import passes
from xnpy.core.graph.graph import Graph
from xnpy.core.graph.memory_plan import Arena
from xnpy.core.storage import AnyBackend, Storage
from xnpy.tensor.compile import steps
from xnpy.tensor.compile.coverage import Coverage
from xnpy.tensor.compile.doubt import NO_OPS, Doubt, DoubtError
from xnpy.tensor.compile.hazards import ARRAY_VALUES, LOCK
from xnpy.tensor.compile.observer import Observer
from xnpy.tensor.compile.recorder import Recorder
from xnpy.tensor.compile.results import Finder, Results
from xnpy.tensor.compile.snapshot import Snapshot
from xnpy.tensor.compile.walk import take_snapshot
from xnpy.tensor.reflection import library_of, location
from xnpy.tensor.results import Builder

_CATCHES_BAD_IDS: Final = frozenset({"IndexRangeError", "IndexError", "LookupError", "XnpyError", "Exception"})

_IN_PLACE: Final = "keep what changes in a tensor and write to it in place, or change it outside the compiled function"
_FOR_CACHES: Final = {
    "xnpy.nn.kv_cache": "use a StaticCache",
    "xnpy.nn.static_cache": "its first keys allocate it, so keep one cache, and truncate() it for each request",
}


class Arenas(list[Arena]):
    """A function's idle arenas on one backend. A thread takes one for a replay, so that none waits for another."""


@dataclasses.dataclass(eq=False)
class Recording:
    """It holds none of the user's tensors, so it serves whichever a call brings."""

    function: Callable[..., Any]
    graph: Graph
    expanded: Graph
    """What a schedule runs. `explain` and hooks get `graph`, in which a default may still be one node."""
    ops: int
    """How many calls the function made."""
    runner: AnyBackend
    sources: list[int | weakref.ref[Storage]]
    """For each of the graph's inputs, the step that reaches it, or the table that it is."""
    tables: list[weakref.ref[Storage]]
    build_result: Builder
    finders: list[Finder]
    arenas: Arenas
    owners: list[AnyBackend]
    """The backends of the signature's tensors. The signature holds only their ids, so they must stay alive."""


class Outcome(NamedTuple):
    result: Any
    coverage: Coverage
    observer: Observer
    verdict: Recording | Doubt | None
    """None if the next call may fare better: this one has widened the coverage, or has filled an `lru_cache`."""


def _check_state(before: Snapshot, after: Snapshot, ran: Coverage) -> None:
    if change := before.first_change(after):
        snapshot, step = change
        holders = (type(snapshot.values[i]) for i in steps.route(snapshot.steps, step))
        remedy = next((_FOR_CACHES[name] for cls in holders if (name := library_of(cls)) in _FOR_CACHES), _IN_PLACE)
        raise DoubtError(f"changes {snapshot.name(step)}", snapshot.line(step, ran, is_changed=True), remedy)


def _check_hazards(snapshot: Snapshot, ran: Coverage, *, writes_outside: bool) -> bool:
    """Returns whether the function may read numbers from an array that the signature does not hold yet."""
    used = {i: each for i, each in snapshot.hazards.items() if ran.reflects or ran.names.issuperset(snapshot.words(i))}
    for i, hazard in used.items():
        if hazard is not ARRAY_VALUES and (hazard is not LOCK or writes_outside):
            raise DoubtError(f"uses {snapshot.name(i)}, {hazard.kind},", snapshot.line(i, ran), hazard.remedy)
    return ARRAY_VALUES in used.values()


def _check_bad_ids(snapshot: Snapshot, recorder: Recorder, ran: Coverage) -> None:
    if (caught := ran.names & _CATCHES_BAD_IDS) and any(node.method.op.checks_on_device for node in recorder.nodes):
        raise DoubtError(
            "may catch the error for a bad id",
            ran.line_of(sorted(caught)) or location(snapshot.function),
            "catch it outside",
        )


def _check_nothing_kept(recorder: Recorder) -> None:
    if recorder.kept():
        # The tensors may be alive only in a cycle of garbage.
        gc.collect()
    for buffer in recorder.kept():
        raise DoubtError("keeps the tensor that it makes", buffer.line, "return it, or make it beforehand")


def _checked_coverage(
    before: Snapshot, after: Snapshot, recorder: Recorder, ran: Coverage, coverage: Coverage
) -> Coverage:
    """What a signature has to cover for a replay to stand in for this call. Raises if no signature can."""
    if recorder.doubt:
        raise DoubtError(*recorder.doubt)
    if not recorder.nodes:
        raise DoubtError(*NO_OPS)
    _check_state(before, after, ran)
    writes_outside = not recorder.inputs.keys().isdisjoint(recorder.write_counts)
    reads_arrays = _check_hazards(before, ran, writes_outside=writes_outside)
    _check_bad_ids(before, recorder, ran)
    return coverage.including({}, (), has_array_values=reads_arrays)


def record(
    snapshot: Snapshot, args: tuple[Any, ...], kwargs: dict[str, Any], arenas: MutableMapping[AnyBackend, Arenas]
) -> Outcome:
    """Call the function. Only its own errors are raised."""
    observer = Observer()
    recorder = Recorder(snapshot, observer)
    try:
        result = observer.run(recorder, snapshot.function, args, kwargs)
        ran, coverage = Coverage(observer.code), snapshot.coverage.including(observer.code, observer.backends)
        verdict: Recording | Doubt | None = None
        try:
            after = take_snapshot(snapshot.function, args, kwargs, snapshot.coverage, 2 * snapshot.most_work)
            if is_repeatable := set(after.tables) <= set(snapshot.tables):
                coverage = _checked_coverage(snapshot, after, recorder, ran, coverage)
            if is_repeatable and coverage is snapshot.coverage:
                results = Results(snapshot, recorder)
                build_result = results.builder_for(result)
                # The caller gets a result like a replay's, so that the function's own tensors die unless it keeps them.
                result = build_result(results.take_parts(args, kwargs))
                _check_nothing_kept(recorder)
                verdict = _finish(snapshot, recorder, results, build_result, arenas)
        except DoubtError as error:
            verdict = error.doubt
        except Exception as error:
            verdict = failure(snapshot.function, error)
        return Outcome(result, coverage, observer, verdict)
    finally:
        recorder.close()


def failure(function: Callable[..., Any], error: Exception) -> Doubt:
    """The doubt for an error in preparing a replay, such as a lack of memory.

    The error is not raised, since the call has already had its effects.
    """
    return Doubt(f"could not be compiled ({error!r})", location(function), "call it uncompiled, and report this")


def _finish(
    snapshot: Snapshot,
    recorder: Recorder,
    results: Results,
    build_result: Builder,
    arenas: MutableMapping[AnyBackend, Arenas],
) -> Recording:
    backend, sources = recorder.backend, recorder.sources.values()
    assert backend, "there are nodes"
    traced = Graph(backend, recorder.nodes, list(recorder.inputs.values()), recorder.outputs)
    tables = [*results.tables, *(source.storage for source in sources if source.step is None)]
    graph = hooks.with_hook(None, lambda: passes.compiled(traced))
    return Recording(
        function=snapshot.function,
        graph=graph,
        expanded=passes.expanded(graph),
        ops=len(traced.nodes),
        runner=backend.with_settings_frozen(),
        sources=[weakref.ref(source.storage) if source.step is None else source.step for source in sources],
        tables=list(map(weakref.ref, tables)),
        build_result=build_result,
        finders=results.finders,
        arenas=arenas.setdefault(backend, Arenas()),
        owners=list({x.device for x in snapshot.tensors.values()}),
    )
