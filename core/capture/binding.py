"""Recorded calls on real buffers."""

import dataclasses
import functools
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from xnpy.core import diversion
from xnpy.core.capture.calls import Call, Piece, Temporary
from xnpy.core.capture.scratch import Scratch
from xnpy.core.dtypes import DType
from xnpy.core.errors import CaptureError
from xnpy.core.rules.checks import AnyBackend
from xnpy.core.storage import Storage


@dataclasses.dataclass(eq=False)
class _Slot:
    """A buffer that temporaries use in turn, and the last call that needs it so far."""

    dtype: DType
    count: int = 0
    busy_until: float = 0


def share_memory(backend: AnyBackend, temporaries: Iterable[Temporary]) -> dict[Temporary, Storage]:
    """A buffer for each temporary that is in use. Those that are never needed together get the same one."""
    slots, slot_of = list[_Slot](), dict[Temporary, _Slot]()
    for each in sorted((each for each in temporaries if each.first <= each.last), key=lambda each: each.first):
        free = [slot for slot in slots if slot.busy_until < each.first and slot.dtype is each.dtype]
        if not free:
            slots.append(_Slot(each.dtype))
        # The smallest that is large enough, or else the one that must grow least. Of equals, the one still in cache.
        slot = slot_of[each] = min(
            free or slots[-1:], key=lambda slot: (max(each.count - slot.count, 0), slot.count, -slot.busy_until)
        )
        slot.count, slot.busy_until = max(slot.count, each.count), each.last
    buffers = {slot: backend.alloc_uninit(slot.dtype, count=slot.count) for slot in slots}
    return {each: buffers[slot] for each, slot in slot_of.items()}


class Binding:
    def __init__(self, backend: AnyBackend, calls: list[Call], buffers: Mapping[Temporary, Storage]) -> None:
        self.backend, self._buffers = backend, buffers
        bound = [
            Call(op, tuple(map(self.resolve, arguments)), {k: self.resolve(v) for k, v in options.items()}, line)
            for op, arguments, options, line in calls
        ]
        self._draws = [each for each in bound if each.is_draw]
        self._calls = [each for each in bound if not each.is_draw]

    def resolve(self, value: Any) -> Any:
        if type(value) is not Piece:
            return value
        return self.backend.slice(self._buffers[value.temporary], offset=value.offset, count=value.length)

    def run_checked(self) -> None:
        for op, arguments, options, _ in (*self._draws, *self._calls):
            op.checked(self.backend, *arguments, **options)

    def check(self) -> None:
        """Raise what a rule would, before any call has written anything."""

        def skip(op: diversion.Op, backend: AnyBackend, arguments: tuple[Any, ...], options: dict[str, Any]) -> Any:
            return None if op.destinations else op.run(backend, *arguments, **options)

        diversion.diverted(skip, self.run_checked)

    def _run(self, backend: AnyBackend) -> None:
        for op, arguments, options, _ in self._calls:
            diversion.dispatch(op, backend, arguments, options)

    def prepare(self) -> Callable[[], None]:
        """The backend's fastest way to run the calls. It holds every buffer that they use."""
        scratch = Scratch(self.backend)
        try:
            replay = diversion.diverted(scratch, lambda: self.backend.capture(self._run))
        except CaptureError:
            # A default that goes through the host can only be run afresh.
            return functools.partial(self._replay, functools.partial(self._run, self.backend), None)
        return functools.partial(self._replay, replay, scratch)

    def _replay(self, replay: Callable[[], None], _keeps_alive: Scratch | None) -> None:
        for draw in self._draws:
            draw.op.run(self.backend, *draw.arguments)
        replay()
