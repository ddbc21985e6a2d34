"""The hook that writes a function's ops down while they run."""

import bisect
import operator
from collections.abc import Hashable
from typing import Any, NamedTuple

import numpy as np

from xnpy.core.dtypes import Array
from xnpy.core.graph.graph import Buffer, Node, Value, whole
from xnpy.core.graph.shifting import with_layout
from xnpy.core.graph.tracing import Tracer, users_line
from xnpy.core.hooks import Call
from xnpy.core.layout import Layout
from xnpy.core.spans import Span, clusters, span_of
from xnpy.core.storage import AnyBackend, Storage
from xnpy.tensor.compile import forms
from xnpy.tensor.compile.doubt import Doubt, DoubtError
from xnpy.tensor.compile.observer import Observer
from xnpy.tensor.compile.snapshot import Snapshot


class Source(NamedTuple):
    """Memory that the function did not make: a tensor of the signature, or a table."""

    span: Span
    storage: Storage
    step: int | None


def _is_frozen(array: Array) -> bool:
    """Whether nothing can write to the array. `asarray` marks those that it makes of Python numbers so."""
    while isinstance(array.base, np.ndarray):
        array = array.base
    return array.base is None and not array.flags.writeable


class Recorder(Tracer):
    """At the first doubt it stops writing, and the function runs on as it would without it."""

    runs_calls = True

    def __init__(self, snapshot: Snapshot, observer: Observer) -> None:
        super().__init__()
        self.doubt: Doubt | None = None
        self.sources: dict[Buffer, Source] = {}
        self._observer, self._outer = observer, observer.pass_on
        tables = {span_of(storage): Source(span_of(storage), storage, None) for storage in snapshot.tables}
        sources = [*(Source(forms.span(x), x.storage, i) for i, x in snapshot.tensors.items()), *tables.values()]
        self._groups = [[sources[i] for i in group] for group in clusters([source.span for source in sources])]
        self._starts = [group[0].span[:2] for group in self._groups]
        self._buffers: dict[Hashable, Buffer] = {}
        self._first_of_group: dict[int, Buffer] = {}
        getters = {backend: operator.attrgetter(*names) for backend, names in snapshot.coverage.settings.items()}
        self._settings = {backend: (get, get(backend)) for backend, get in getters.items()}

    def __call__(self, call: Call) -> Any:
        return self._observer.starts.paused(self._take, call)

    def _take(self, call: Call) -> Any:
        if not self.doubt:
            name = call.method.op.name
            if name == "to_numpy":
                self.read_back()
            elif name == "upload" and not _is_frozen(call.arguments[1]):
                self._give_up("uploads an array that may change", "make the tensor beforehand, and pass it in")
            elif name != "slice":
                self._check_backend(call.backend)
        if self.doubt:
            return self._observer.pass_on(call)
        try:
            return super().__call__(call)
        except Exception:
            self._give_up("goes on after an op has failed", "catch the error outside the compiled function")
            raise

    def _give_up(self, what: str, remedy: str) -> None:
        self.doubt = self.doubt or Doubt(what, users_line(), remedy)

    def read_back(self) -> None:
        self._give_up(
            "reads a tensor back (numpy, item, a condition, an export or a move to another device)",
            "return the tensor and read it afterwards, or choose with xnpy.where",
        )

    def watched_inside(self, block: str) -> None:
        self._give_up(f"opens {block}()", "put the `with` around the compiled function")

    def _check_backend(self, backend: AnyBackend) -> None:
        """A recording is for the first backend that the function uses, with the settings that it had before."""
        if self.backend is None:
            self.backend = backend
        if backend is not self.backend:
            self._observer.backends[backend] = None
            self._give_up("computes on a second backend", "compile the part for each backend on its own")
        elif (settings := self._settings.get(backend)) and settings[0](backend) != settings[1]:
            self._give_up("has changed a setting of the backend", "set it outside the compiled function")

    def constant(self, backend: AnyBackend, array: Array) -> Storage:
        storage: Storage = backend.from_numpy(array.copy())
        return storage

    def compute(self, call: Call) -> None:
        try:
            super().compute(call)
            if any(value.offset < 0 for value in self.nodes[-1].values):
                self.nodes[-1] = _within_buffers(self.nodes[-1])
        except DoubtError as error:
            self.doubt = error.doubt
        # The backend gets untracked storages. Its queue or cache may hold on to them, and a tracked one would then
        # look as if the function had kept it.
        given = (*call.arguments, *call.keywords.values())
        others = {id(each): self.untracked(each) for each in given if isinstance(each, Storage)}
        arguments = tuple([others.get(id(each), each) for each in call.arguments])
        keywords = {name: others.get(id(each), each) for name, each in call.keywords.items()}
        self._observer.pass_on(Call(call.method, call.backend, arguments, keywords))

    def _value(self, storage: Storage, layout: Layout) -> Value:
        if self.has_made(storage) or storage in self.constants:
            return super()._value(storage, layout)
        if not layout.size:
            return Value(Buffer(storage.dtype, 0, users_line()), layout)
        group, source = self.source_of(storage, layout)
        size = storage.dtype.itemsize
        if not (buffer := self._buffers.get(name := (source.step, source.span))):
            buffer = self._buffers[name] = Buffer(
                storage.dtype, (source.span[2] - source.span[1]) // size, users_line()
            )
            buffer.overlaps, self.sources[buffer] = self._first_of_group.setdefault(group, buffer), source
            if buffer.overlaps is buffer:
                buffer.overlaps = None
            self.inputs[buffer] = whole(buffer)
        return Value(buffer, layout, (storage.byte_offset - source.span[1]) // size)

    def source_of(self, storage: Storage, layout: Layout) -> tuple[int, Source]:
        """The number of a group of overlapping sources, and one of them that holds these elements.

        Any one will do, since the signature fixes how far apart overlapping tensors lie. It says nothing of tables, so
        a group with both a table and a tensor is refused.
        """
        span = span_of(storage, layout.start, layout.stop)
        group = bisect.bisect_right(self._starts, span[:2]) - 1
        sources = self._groups[group] if group >= 0 else []
        if len({source.step is None for source in sources}) == 1 and (source := _holding(sources, storage, span)):
            return group, source
        raise DoubtError(
            "uses a tensor that is not within its arguments, attributes, closures or globals",
            users_line(),
            "pass that tensor in",
        )

    def note_use_of_strides(self, storage: Storage, *, leaves_the_tensor: bool = False) -> None:
        if leaves_the_tensor and not self.has_made(storage):
            self._give_up("views memory beyond a tensor's own", "pass the larger tensor in")


def _holding(sources: list[Source], storage: Storage, span: Span) -> Source | None:
    for source in sources:
        (space, start, stop), known = source.span, source.storage
        is_alike = known.dtype is storage.dtype and known.readonly == storage.readonly
        is_within = space == span[0] and start <= span[1] and span[2] <= stop
        if is_alike and is_within and (span[1] - start) % storage.dtype.itemsize == 0:
            return source
    return None


def _within_buffers(node: Node) -> Node:
    """The same call on storages that start within their buffers, so that it holds for a view at any other offset."""
    for position, value in enumerate(node.values):
        if value.offset < 0:
            if not (moved := with_layout(node, position, Value(value.buffer, value.layout._shifted(value.offset)))):
                raise DoubtError(
                    "calls an op at an offset before a tensor's start", node.line, "slice the storage first"
                )
            node = moved
    return node
