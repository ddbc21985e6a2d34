"""The hook that writes a function's ops down instead of running them."""

import collections
import functools
import sys
import weakref
from types import FrameType
from typing import Any, NamedTuple

from xnpy.core import hooks
from xnpy.core.definition import layouts_in
from xnpy.core.dtypes import Array, DType
from xnpy.core.errors import CaptureError, DeviceMismatchError, needs
from xnpy.core.graph.graph import Buffer, Node, Value
from xnpy.core.graph.interceptor import Interceptor
from xnpy.core.graph.strides import StrideNotes
from xnpy.core.hooks import Call
from xnpy.core.layout import Layout, Shape
from xnpy.core.lifetime import WeakMap
from xnpy.core.storage import AnyBackend, Storage, same_device


def users_line() -> str:
    """The file and line from which the program called xnpy."""
    frame: FrameType = sys._getframe(1)
    while frame.f_back and frame.f_globals.get("__name__", "").startswith("xnpy."):
        frame = frame.f_back
    return f"{frame.f_code.co_filename}:{frame.f_lineno}"


class _Place(NamedTuple):
    """Where a storage that the function made lies in its buffer."""

    buffer: Buffer
    offset: int
    allocation: Storage | None
    """For a view, the storage that it was cut from. The view keeps that alive, so that `kept` finds the buffer."""
    memory: Storage
    """What the backend allocated for the buffer. The function never gets this one."""


class Tracer(Interceptor):
    """Turns calls into nodes. It keeps no temporary alive, so tracing takes no more memory than running would."""

    is_tracer = True
    runs_calls = False
    """Whether it also runs each call, so that the function's tensors hold their values as usual."""

    def __init__(self) -> None:
        super().__init__()
        self.backend: AnyBackend | None = None
        self.nodes: list[Node] = []
        self.inputs: dict[Buffer, Value] = {}
        self.outputs: list[Value] = []
        self.outside: dict[Storage, Buffer] = {}
        """The storages in use that the function did not make."""
        self.write_counts: collections.Counter[Buffer] = collections.Counter()
        self.strides = StrideNotes(self.write_counts)
        self._allocations: dict[Buffer, weakref.ref[Storage]] = {}
        self._places = WeakMap[Storage, _Place]()

    def _join(self, op: str, backend: AnyBackend) -> None:
        self.backend = self.backend or backend
        if not same_device(backend, self.backend):
            raise DeviceMismatchError(
                needs("capture", "every op", f"on {self.backend.name}", f"{op} on {backend.name}")
            )

    def watched_inside(self, block: str) -> None:
        """The function is about to profile or check its own ops."""
        raise CaptureError(f"{block}: no op runs during a capture; put the block around the replay")

    def has_made(self, storage: Storage) -> bool:
        return storage in self._places

    def constant(self, backend: AnyBackend, array: Array) -> Storage:
        storage: Storage = backend.from_numpy(array)
        return storage

    def allocate(self, backend: AnyBackend, dtype: DType, count: int) -> Storage:
        self._join("alloc_uninit", backend)
        # The function gets a view: a backend may hold on to its allocations, which must not count as kept.
        memory = backend.alloc_uninit(dtype, count=count)
        storage: Storage = backend.slice(memory, offset=0, count=count)
        buffer = Buffer(dtype, count, users_line())
        self._allocations[buffer], self._places[storage] = weakref.ref(storage), _Place(buffer, 0, None, memory)
        storage._is_pending = not self.runs_calls
        return storage

    def sliced(self, storage: Storage, view: Storage, offset: int) -> None:
        if place := self._places.get(storage):
            self._places[view] = place._replace(offset=place.offset + offset, allocation=place.allocation or storage)
        view._is_pending = storage._is_pending
        self.strides.sliced(storage, view)

    def compute(self, call: Call) -> None:
        op = call.method.op
        self._join(op.name, call.backend)
        operands: list[Any] = [*call.arguments, *call.keywords.values()]
        writes = call.writes
        for i, layout in layouts_in(call):
            self.strides.used(storage := operands[i], is_written=i < writes)
            operands[i] = self._value(storage, layout)
        for storage, value in zip(call.arguments[:writes], operands, strict=False):
            self.write_counts[value.buffer] += 1
            storage._is_pending |= not self.runs_calls
        count = len(call.arguments)
        keywords = dict(zip(call.keywords, operands[count:], strict=True))
        self.nodes.append(Node(call.method, tuple(operands[:count]), keywords, users_line()))

    def untracked(self, storage: Storage) -> Storage:
        """Another storage on the same memory, which can be held without making the buffer count as kept."""
        if not (place := self._places.get(storage)):
            return storage
        cut = functools.partial(place.memory.owner.slice, place.memory, offset=place.offset, count=storage.length)
        other: Storage = hooks.with_hook(None, cut)
        other.readonly = storage.readonly
        return other

    def _value(self, storage: Storage, layout: Layout) -> Value:
        if place := self._places.get(storage):
            return Value(place.buffer, layout, place.offset)
        if storage not in self.outside:
            is_constant = storage in self.constants
            self.outside[storage] = Buffer(storage.dtype, storage.length, users_line(), storage, is_constant)
        return Value(self.outside[storage], layout)

    def add_input(self, storage: Storage, layout: Layout) -> None:
        value = self._value(storage, layout)
        self.inputs[value.buffer] = value

    def add_output(self, storage: Storage, layout: Layout) -> int:
        """Note one of the function's results, and return its number."""
        self._join("a result", storage.owner)
        self.strides.used(storage, is_written=False)
        self.outputs.append(self._value(storage, layout))
        return len(self.outputs) - 1

    def argument_behind(self, storage: Storage) -> Buffer | None:
        """The input that a storage is a view of, or would be one of with other strides."""
        place = self._places.get(storage)
        return self.strides.argument_behind(storage) or (
            place.buffer if place and place.buffer in self.inputs else None
        )

    def note_view_or_copy(self, source: Storage, layout: Layout, result: Storage, shape: Shape | None) -> None:
        """`result` is a view of `source` or a copy, according to the strides. A reshape gives its new shape."""
        if argument := self.argument_behind(source):
            self.strides.view_or_copy(argument, source, layout, result, shape, users_line())

    def note_use_of_strides(self, storage: Storage, *, leaves_the_tensor: bool = False) -> None:
        """The function has picked elements by where they lie in memory, perhaps beyond the tensor's own."""
        if argument := self.argument_behind(storage):
            self.strides.relied_on(argument, users_line())

    def close(self) -> None:
        """Forget the function's storages, so that those that it kept can go without the garbage collector."""
        self._places.clear()
        self.strides.close()

    def kept(self) -> dict[Buffer, Storage]:
        """The buffers that the function made and that are still alive. Drop its arguments and results first."""
        return {buffer: storage for buffer, allocation in self._allocations.items() if (storage := allocation())}
