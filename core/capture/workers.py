"""Telling a recorded function's own worker threads, whose ops no replay would repeat, from unrelated threads."""

import sys
import threading
from typing import Final

from xnpy.core.capture.calls import users_line
from xnpy.core.capture.recording import Recording
from xnpy.core.errors import CaptureError
from xnpy.core.lifetime import WeakMap
from xnpy.core.storage import Storage, storages_meet

_POOLS: Final = frozenset({"concurrent.futures._base", "concurrent.futures.thread", "multiprocessing.pool"})
_SIGNALS: Final = frozenset({"threading", "queue"})


def _refusal(line: str) -> CaptureError:
    return CaptureError(
        f"capture: another thread did a part of the function's work at {line}, and only the ops of the thread that "
        "captures are recorded; run them on that thread"
    )


class Workers:
    """A watcher for `diverted`. A thread counts as a worker if data passes between it and the function."""

    def __init__(self, recording: Recording) -> None:
        self._recording, self._thread = recording, threading.get_ident()
        self._made = WeakMap[Storage, str]()
        """What other threads have allocated meanwhile, and where."""
        self._written: dict[tuple[object, int, int], tuple[Storage, str]] = {}
        """What they have written of older tensors while the function was waiting."""
        self._caught_at: str | None = None

    def sees_new(self, storage: Storage, *, view_of: Storage | None) -> None:
        if view_of is None or view_of in self._made:
            self._made[storage] = users_line()

    def sees_use(self, storage: Storage, *, is_written: bool) -> None:
        if self._recording.temporary_of(storage):
            self._caught_at = self._caught_at or users_line()
            raise _refusal(users_line())
        if is_written and storage not in self._made and (waits := self._waits()):
            if any(module in _POOLS or function.startswith("Thread.") for module, function in waits):
                self._caught_at = self._caught_at or users_line()
            self._written[storage.space, storage.byte_offset, storage.length] = storage, users_line()

    def _waits(self) -> list[tuple[str, str]]:
        """The modules and functions of the standard library in which the recorded thread now waits for another."""
        frame, waits = sys._current_frames().get(self._thread), []
        while frame and (module := frame.f_globals.get("__name__", "")) in _POOLS | _SIGNALS:
            waits.append((module, frame.f_code.co_qualname))
            frame = frame.f_back
        return waits

    def refuse(self) -> None:
        """Raise if there was a worker. The function may have gone on without ever seeing the worker's own error."""
        if self._caught_at:
            raise _refusal(self._caught_at)
        for storage in self._recording.closed_over:
            if line := self._made.get(storage):
                raise _refusal(line)
            for written, line in list(self._written.values()):
                if storages_meet(storage, written):
                    raise _refusal(line)
