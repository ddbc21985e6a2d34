"""The ops that a function calls, written down instead of run."""

import math
import weakref
from typing import Any, NamedTuple

from xnpy.core import diversion
from xnpy.core.capture.calls import Call, Piece, Temporary, users_line
from xnpy.core.capture.interceptor import Interceptor
from xnpy.core.diversion import Op
from xnpy.core.dtypes import DType
from xnpy.core.entropy import write_fresh_offset
from xnpy.core.errors import DeviceMismatchError, needs
from xnpy.core.layout import Layout, Shape
from xnpy.core.lifetime import WeakMap
from xnpy.core.rules.checks import AnyBackend
from xnpy.core.storage import Storage, same_device


class StridesMatter(NamedTuple):
    """A line at which an argument's strides change what the function does, unless they allow a view of `shape`."""

    line: str
    shape: Shape | None = None


class _ViewOrCopy(NamedTuple):
    """A result that is a view or a copy according to an argument's strides, and the argument's writes until then."""

    argument: Temporary
    writes: int
    where: StridesMatter


class Recording(Interceptor):
    """A handler for `diverted`. It holds no temporary, so recording takes no more memory than running would."""

    def __init__(self) -> None:
        super().__init__()
        self.backend: AnyBackend | None = None
        self.calls: list[Call] = []
        self.temporaries: list[Temporary] = []
        self.inputs: dict[Temporary, None] = {}
        """The dense stand-ins for the function's arguments, in order."""
        self.results: list[Piece | Storage] = []
        self.closed_over: dict[Storage, bool] = {}
        """The buffers in use that outlive a call, and whether each is written."""
        self.kept: dict[Temporary, Storage] = {}
        """The temporaries that the function has stored somewhere."""
        self.strides_matter: dict[Temporary, dict[StridesMatter, None]] = {}
        # A view's entry holds the storage that it was cut from, so keeping a view counts as keeping the temporary.
        self._pieces = WeakMap[Storage, tuple[Piece, Storage | None]]()
        self._views_or_copies = WeakMap[Storage, _ViewOrCopy]()

    def _join(self, op: str, backend: AnyBackend) -> None:
        self.backend = self.backend or backend
        if not same_device(backend, self.backend):
            raise DeviceMismatchError(
                needs("capture", "every op", f"on {self.backend.name}", f"{op} on {backend.name}")
            )

    def temporary_of(self, storage: Storage) -> Temporary | None:
        entry = self._pieces.get(storage)
        return entry[0].temporary if entry else None

    def constant(self, backend: AnyBackend, array: Any) -> Storage:
        storage: Storage = backend.from_numpy(array)
        return storage

    def allocate(self, backend: AnyBackend, dtype: DType, count: int) -> Storage:
        self._join("alloc_uninit", backend)
        storage: Storage = backend.alloc_uninit(dtype, count=count)
        self.temporaries.append(Temporary(dtype, count, weakref.ref(storage), users_line()))
        self._pieces[storage] = Piece(self.temporaries[-1], 0, count), None
        return storage

    def sliced(self, storage: Storage, view: Storage, offset: int) -> None:
        if entry := self._pieces.get(storage):
            piece, original = entry
            self._pieces[view] = Piece(piece.temporary, piece.offset + offset, view.length), original or storage
        if doubt := self._views_or_copies.get(storage):
            self._views_or_copies[view] = doubt

    def compute(self, op: Op, backend: AnyBackend, arguments: tuple[Any, ...], options: dict[str, Any]) -> None:
        self._join(op.name, backend)
        now = len(self.calls)
        named = {name: self._note(each, now) for name, each in options.items()}
        read = [self._note(each, now) for each in arguments[op.destinations :]]
        written = [self._note(each, now, is_written=True) for each in arguments[: op.destinations]]
        if op.run is write_fresh_offset:
            written[0].temporary.first = -math.inf
        self.calls.append(Call(op, (*written, *read), named, users_line()))

    def _note(self, value: Any, time: float, *, is_written: bool = False) -> Any:
        """An operand as it is recorded."""
        if not isinstance(value, Storage):
            return value
        if not (entry := self._pieces.get(value)):
            self.closed_over[value] = is_written or self.closed_over.get(value, False)
            return value
        # A view and a copy hold the same values until either side is written.
        if (doubt := self._views_or_copies.get(value)) and (is_written or doubt.argument.writes > doubt.writes):
            self.strides_matter.setdefault(doubt.argument, {})[doubt.where] = None
        temporary = entry[0].temporary
        temporary.first, temporary.last = min(temporary.first, time), max(temporary.last, time)
        temporary.writes += is_written
        return entry[0]

    def add_input(self, storage: Storage) -> None:
        temporary = self._note(storage, math.inf).temporary
        temporary.first, self.inputs[temporary] = -math.inf, None

    def add_result(self, storage: Storage) -> Piece | Storage:
        self.results.append(self._note(storage, math.inf))
        return self.results[-1]

    def argument_behind(self, storage: Storage) -> Temporary | None:
        """The input that a storage is a view of, or would be one of with other strides."""
        doubt, temporary = self._views_or_copies.get(storage), self.temporary_of(storage)
        return doubt.argument if doubt else temporary if temporary in self.inputs else None

    def note_view_or_copy(self, source: Storage, layout: Layout, result: Storage, shape: Shape | None) -> None:
        """`result` is a view of `source` or a copy, according to the strides. A reshape gives its new shape."""
        if argument := self.argument_behind(source):
            earlier = self._views_or_copies.get(source)
            is_whole = not earlier and layout.is_contiguous and layout.size == argument.count
            where = StridesMatter(users_line(), shape if is_whole else None)
            self._views_or_copies[result] = _ViewOrCopy(argument, (earlier or argument).writes, where)

    def note_use_of_strides(self, storage: Storage) -> None:
        """The function has picked elements by where they lie in memory."""
        if argument := self.argument_behind(storage):
            self.strides_matter.setdefault(argument, {})[StridesMatter(users_line())] = None

    def keeps_anything(self) -> bool:
        return any(each.original() for each in self.temporaries)

    def finish(self) -> None:
        """Call this after letting go of the function's arguments and results."""
        self.kept = {each: storage for each in self.temporaries if (storage := each.original())}
        self.closed_over |= {storage: bool(each.writes) for each, storage in self.kept.items()}
        self._pieces.clear()
        self._views_or_copies.clear()


def current_recording() -> Recording | None:
    """The recording that this thread's ops go to."""
    handler = diversion.this_thread.handler
    return handler if type(handler) is Recording else None
