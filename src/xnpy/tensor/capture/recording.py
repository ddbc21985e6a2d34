"""Calling a function under a tracer, and making sure that each later call would do the same."""

import contextlib
import gc
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from xnpy.core import bystanders, hooks, registry
from xnpy.core.definition import signatures
from xnpy.core.dtypes import DType
from xnpy.core.errors import CaptureError, DTypeError, XnpyError, needs, type_name
from xnpy.core.graph.graph import Buffer, Graph
from xnpy.core.graph.strides import StridesMatter
from xnpy.core.graph.tracing import Tracer
from xnpy.core.layout import Layout, dense
from xnpy.tensor.capture import kept
from xnpy.tensor.capture.names import Names
from xnpy.tensor.capture.workers import Workers, refusal
from xnpy.tensor.results import Builder, container_builder
from xnpy.tensor.tensor import Tensor, wrap


class Recording(NamedTuple):
    graph: Graph
    build_result: Builder
    strides_matter: dict[Buffer, dict[StridesMatter, None]]
    kept: kept.Kept
    complaint: CaptureError | None
    """The error for something that only a first call may do. It is raised if the second call does it too."""


def _builder_for(result: Any, tracer: Tracer) -> Builder:
    """Adds the tensors in `result` to the tracer's outputs."""
    if isinstance(result, Tensor):
        return operator.itemgetter(tracer.add_output(result.storage, result.layout))
    if result is None or isinstance(result, int | float | str | DType):
        return lambda outputs: result
    if builder := container_builder(result, lambda each: _builder_for(each, tracer)):
        return builder
    needed = "tensors or plain values, alone or in tuples, lists and dicts"
    raise DTypeError(needs("capture", "the function's results", needed, type_name(result)))


def _finish(tracer: Tracer) -> tuple[Graph, kept.Kept]:
    """The graph, in which the tensors that the function has kept are memory that outlives a call."""
    still_alive = tracer.kept()
    for buffer, storage in still_alive.items():
        buffer.storage = storage
    backend = tracer.backend or registry.backend("cpu")
    return Graph(backend, tracer.nodes, list(tracer.inputs.values()), tracer.outputs), still_alive


def _record(
    function: Callable[..., Any], examples: Sequence[Tensor[Any]], layouts: list[Layout], tracer: Tracer, names: Names
) -> Recording:
    workers, complaint = Workers(tracer, names.memory), None

    def call() -> Builder:
        pairs = zip(examples, layouts, strict=True)
        stand_ins = [wrap(x.device.alloc_uninit(x.dtype, count=layout.stop), layout) for x, layout in pairs]
        for x in stand_ins:
            tracer.add_input(x.storage, x.layout)
        return _builder_for(function(*stand_ins), tracer)

    try:
        build_result = bystanders.watched(workers, lambda: hooks.with_hook(tracer, call))
        if tracer.kept():
            # The tensors may be alive only in a cycle of garbage.
            gc.collect()
        graph, tables = _finish(tracer)
        workers.raise_if_found()
        kept.fill(graph, tables)
    except BaseException as error:
        # The function may have cached a table before it failed, and the program will go on to use that.
        with contextlib.suppress(XnpyError):
            kept.fill(*_finish(tracer))
        if isinstance(error, Exception) and not isinstance(error, CaptureError):
            workers.raise_if_found()
        raise
    finally:
        tracer.close()
    kept.refuse_state(graph, tables)
    if name := names.first_rebound(tracer.outside):
        complaint = CaptureError(
            f"capture: the function rebinds {name}, and a replay would go on using the old tensor; {kept.STATE_ADVICE}"
        )
    elif line := workers.made_an_operand_at():
        complaint = refusal(line)
    return Recording(graph, build_result, tracer.strides.where_they_matter, tables, complaint)


def _record_steadily(function: Callable[..., Any], examples: Sequence[Tensor[Any]], layouts: list[Layout]) -> Recording:
    """A recording that holds for every call. Only a second call can tell a cached table from state that moves on."""
    tracer, names = Tracer(), Names(function)
    try:
        first = _record(function, examples, layouts, tracer, names)
        if not (first.kept or first.complaint or names.has_set_a_flag()):
            return first
        second = _record(function, examples, layouts, Tracer(), Names(function))
        if second.complaint:
            raise second.complaint
        kept.refuse_change(first.graph, first.kept, second.graph, second.kept, names.memory)
    except BaseException:
        # The names get their old tensors back, so that the program can go on without the capture.
        names.restore(tracer.outside)
        raise
    return second


def own_layout(x: Tensor[Any]) -> Layout:
    """x's layout in a storage that starts at its lowest element."""
    layout = x.layout
    return dense(x.shape) if layout.is_contiguous else Layout(x.shape, layout.strides, layout.offset - layout.start)


def _frozen_values(graph: Graph) -> set[str | bytes]:
    """The host data and the numbers other than sizes. Two recordings differ in them if each call picks its own."""
    data = [buffer.storage for buffer in graph.buffers if buffer.is_constant]
    arrays = hooks.with_hook(hooks.Call.run, lambda: list(map(graph.backend.to_numpy, data)))
    numbers = (
        repr(value)
        for node in graph.nodes
        for name, value in node.keywords.items()
        if type(value) in (int, float, bool) and not signatures[node.method.op.name].is_size(name)
    )
    return {*(array.tobytes() for array in arrays), *numbers}


def record(function: Callable[..., Any], examples: Sequence[Tensor[Any]]) -> list[Recording]:
    """The recordings for a capture. The last is for dense arguments, which any others can be copied to.

    If an example is not contiguous, one for the examples' own strides may come before it.
    """
    for_dense = _record_steadily(function, examples, [dense(x.shape) for x in examples])
    if for_dense.kept or all(x.layout.is_contiguous for x in examples):
        return [for_dense]
    try:
        strided = _record_steadily(function, examples, list(map(own_layout, examples)))
    except Exception:
        # A function that cannot take these strides is still served by the dense recording.
        return [for_dense]
    # This reads back, which raises any bad id that earlier ops left pending. So it stays outside the `try`.
    return [strided, for_dense] if _frozen_values(strided.graph) == _frozen_values(for_dense.graph) else [for_dense]
