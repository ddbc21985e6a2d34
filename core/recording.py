"""The ops that a function calls, written down instead of run, and the buffers for running them later."""

from __future__ import annotations

import dataclasses
import functools
import inspect
import math
import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

from xnpy.core import diversion
from xnpy.core.backend import Backend
from xnpy.core.diversion import Op
from xnpy.core.dtypes import DType
from xnpy.core.errors import CaptureError, DeviceMismatchError, captured_read_back, needs
from xnpy.core.rules.checks import AnyBackend
from xnpy.core.storage import Storage, same_device


@dataclasses.dataclass(eq=False)
class Temporary:
    """A buffer that the function allocated, and the numbers of the first and last call that need it."""

    dtype: DType
    count: int
    original: weakref.ref[Storage]
    first: float = math.inf
    last: float = -math.inf
    is_written: bool = False


class Piece(NamedTuple):
    """Stands in a recorded call for a view of a temporary."""

    temporary: Temporary
    offset: int
    length: int


class Call(NamedTuple):
    op: Op
    arguments: tuple[Any, ...]
    options: dict[str, Any]


def _temporaries_in(*operands: object) -> set[Temporary]:
    return {each.temporary for each in operands if isinstance(each, Piece)}


class _Interceptor(ABC):
    """Reduces everything to allocations, slices and ops on the device. Host data is frozen into a constant."""

    def __call__(self, op: Op, backend: AnyBackend, arguments: tuple[Any, ...], options: dict[str, Any]) -> Any:
        if op.name == "to_numpy":
            raise captured_read_back()
        if op.name in ("cst", "from_numpy"):
            return inspect.unwrap(getattr(Backend, op.name))(backend, *arguments, **options)
        if op.name == "upload":
            with diversion.divert(None):
                constant = self.constant(backend, arguments[1])
            return backend.copy(arguments[0], constant, count=constant.length)
        if op.name not in ("alloc_uninit", "slice", "storage_len", "storage_is_empty"):
            return self.compute(op, backend, arguments, options)
        with diversion.divert(None):
            if op.name == "alloc_uninit":
                return self.allocate(backend, arguments[0], options["count"])
            result = op.run(backend, *arguments, **options)
        if op.name == "slice" and result is not arguments[0]:
            self.sliced(arguments[0], result, options["offset"])
        return result

    @abstractmethod
    def constant(self, backend: AnyBackend, array: Any) -> Storage: ...

    @abstractmethod
    def allocate(self, backend: AnyBackend, dtype: DType, count: int) -> Storage: ...

    @abstractmethod
    def sliced(self, storage: Storage, view: Storage, offset: int) -> None: ...

    @abstractmethod
    def compute(self, op: Op, backend: AnyBackend, arguments: tuple[Any, ...], options: dict[str, Any]) -> None: ...


class Recording(_Interceptor):
    """A handler for `divert`. It holds no temporary, so recording takes no more memory than running would."""

    def __init__(self) -> None:
        self.backend: AnyBackend | None = None
        self.calls: list[Call] = []
        self.closed_over: dict[Storage, bool] = {}
        """The other buffers in use, and whether each is written."""
        self._temporaries: list[Temporary] = []
        # A view holds its original, so an original that is still alive is one that the function has kept.
        self._pieces: weakref.WeakKeyDictionary[Storage, tuple[Piece, Storage | None]] = weakref.WeakKeyDictionary()
        self._kept: dict[Temporary, Storage] = {}

    def _join(self, op: str, backend: AnyBackend) -> None:
        self.backend = self.backend or backend
        if not same_device(backend, self.backend):
            raise DeviceMismatchError(
                needs("capture", "every op", f"on {self.backend.name}", f"{op} on {backend.name}")
            )

    def constant(self, backend: AnyBackend, array: Any) -> Storage:
        storage: Storage = backend.from_numpy(array)
        return storage

    def allocate(self, backend: AnyBackend, dtype: DType, count: int) -> Storage:
        self._join("alloc_uninit", backend)
        storage: Storage = backend.alloc_uninit(dtype, count=count)
        self._temporaries.append(Temporary(dtype, count, weakref.ref(storage)))
        self._pieces[storage] = Piece(self._temporaries[-1], 0, count), None
        return storage

    def sliced(self, storage: Storage, view: Storage, offset: int) -> None:
        if storage in self._pieces:
            piece, original = self._pieces[storage]
            self._pieces[view] = Piece(piece.temporary, piece.offset + offset, view.length), original or storage

    def compute(self, op: Op, backend: AnyBackend, arguments: tuple[Any, ...], options: dict[str, Any]) -> None:
        self._join(op.name, backend)
        now = len(self.calls)
        noted = tuple(self.note(each, now, is_written=i < op.destinations) for i, each in enumerate(arguments))
        self.calls.append(Call(op, noted, {name: self.note(each, now) for name, each in options.items()}))

    def note(self, value: Any, time: float, *, is_written: bool = False) -> Any:
        """An argument as it is recorded. A time of -inf or inf keeps a buffer from the start or to the end."""
        if not isinstance(value, Storage):
            return value
        if value not in self._pieces:
            self.closed_over[value] = is_written or self.closed_over.get(value, False)
            return value
        piece = self._pieces[value][0]
        temporary = piece.temporary
        temporary.first, temporary.last = min(temporary.first, time), max(temporary.last, time)
        temporary.is_written |= is_written
        return piece

    def finish(self) -> None:
        """Call this after letting go of the function's arguments and results."""
        self._kept = {each: storage for each in self._temporaries if (storage := each.original())}
        self.closed_over |= {storage: each.is_written for each, storage in self._kept.items()}
        self._pieces.clear()

    def calls_for_kept(self, inputs: Iterable[Temporary]) -> list[Call]:
        """Those that fill what the function kept, such as a cached table, where its arguments play no part."""
        unknown, possible = set(inputs), []
        for call in self.calls if self._kept else ():
            written = call.arguments[: call.op.destinations]
            if _temporaries_in(*call.arguments, *call.options.values()) & unknown or any(
                isinstance(each, Storage) for each in written
            ):
                unknown |= _temporaries_in(*written)
            else:
                possible.append(call)
        needed, chosen = self._kept.keys() - unknown, []
        for call in reversed(possible):
            if _temporaries_in(*call.arguments[: call.op.destinations]) & needed:
                needed |= _temporaries_in(*call.arguments, *call.options.values())
                chosen.append(call)
        return chosen[::-1]

    def bind(self, backend: AnyBackend, given: Mapping[Temporary, Storage]) -> Binding:
        """Allocate the temporaries that are not `given`. Those that are never needed together share memory."""
        buffers, pool = {**self._kept, **given}, list[tuple[float, Storage]]()
        wanted = (each for each in self._temporaries if each not in buffers and each.first <= each.last)
        for each in sorted(wanted, key=lambda each: each.first):
            free = [
                (storage.length, -until, i)
                for i, (until, storage) in enumerate(pool)
                if until < each.first and storage.dtype is each.dtype and storage.length >= each.count
            ]
            buffers[each] = pool.pop(min(free)[2])[1] if free else backend.alloc_uninit(each.dtype, count=each.count)
            pool.append((each.last, buffers[each]))
        return Binding(backend, self.calls, buffers)


class Binding:
    """Recorded calls on real buffers."""

    def __init__(self, backend: AnyBackend, calls: list[Call], buffers: dict[Temporary, Storage]) -> None:
        self.backend, self._buffers = backend, buffers
        self._calls = [
            Call(op, tuple(map(self.resolve, arguments)), {name: self.resolve(each) for name, each in options.items()})
            for op, arguments, options in calls
        ]

    def resolve(self, value: Any) -> Any:
        if type(value) is not Piece:
            return value
        return self.backend.slice(self._buffers[value.temporary], offset=value.offset, count=value.length)

    def of_only(self, calls: list[Call]) -> Binding:
        return Binding(self.backend, calls, self._buffers)

    def run_checked(self) -> None:
        for op, arguments, options in self._calls:
            op.checked(self.backend, *arguments, **options)

    def run(self, backend: AnyBackend) -> None:
        for op, arguments, options in self._calls:
            diversion.dispatch(op, backend, arguments, options)

    def prepare(self) -> Callable[[], None]:
        """The backend's fastest way to run the calls. It holds every buffer that they use."""
        scratch = _Scratch(self.backend)
        try:
            with diversion.divert(scratch):
                replay = self.backend.capture(self.run)
        except CaptureError:
            # A default that goes through the host can only be run afresh.
            return functools.partial(self.run, self.backend)
        return functools.partial(_holding, replay, self, scratch)


def _holding(replay: Callable[[], None], *buffers: object) -> None:
    replay()


class _Scratch(_Interceptor):
    """Keeps what ops allocate while a backend captures them, and hands it out again once they have dropped it."""

    def __init__(self, backend: AnyBackend) -> None:
        self._backend, self._constants = backend, list[Storage]()
        self._buffers: list[Storage] = []
        self._views: weakref.WeakKeyDictionary[Storage, Storage] = weakref.WeakKeyDictionary()

    def _free(self, dtype: DType, count: int) -> Iterator[Storage]:
        in_use = set(self._views.values())
        return (each for each in self._buffers if each.dtype is dtype and each.length > count and each not in in_use)

    def constant(self, backend: AnyBackend, array: Any) -> Storage:
        self._constants.append(self._backend.from_numpy(array))
        return self._constants[-1]

    def allocate(self, backend: AnyBackend, dtype: DType, count: int) -> Storage:
        buffer = min(self._free(dtype, count), key=len, default=None)
        if buffer is None:
            # One longer, so that the view is never the buffer itself.
            self._buffers.append(buffer := self._backend.alloc_uninit(dtype, count=count + 1))
        view: Storage = backend.slice(buffer, offset=0, count=count)
        self._views[view] = buffer
        return view

    def sliced(self, storage: Storage, view: Storage, offset: int) -> None:
        if storage in self._views:
            self._views[view] = self._views[storage]

    def compute(self, op: Op, backend: AnyBackend, arguments: tuple[Any, ...], options: dict[str, Any]) -> None:
        op.run(backend, *arguments, **options)
