"""Telling a recorded function's own worker threads, whose ops no replay would repeat, from unrelated threads."""

import sys
import threading
from collections.abc import Collection
from typing import Final

from xnpy.core.capture.calls import users_line
from xnpy.core.capture.recording import Recording
from xnpy.core.errors import CaptureError
from xnpy.core.lifetime import WeakMap
from xnpy.core.storage import Storage, meets_any

_POOLS: Final = frozenset({"concurrent.futures._base", "concurrent.futures.thread", "multiprocessing.pool"})


def refusal(line: str) -> CaptureError:
    return CaptureError(
        f"capture: another thread did a part of the function's work at {line}, and only the ops of the thread that "
        "captures are recorded; run them on that thread"
    )


class Workers:
    """A watcher for `diverted`. A thread is a worker if data passes between it and the function.

    It is one too if the function waits for it while it uses the function's state: the `named` storages, which the
    function can reach, and those that it has written.
    """

    def __init__(self, recording: Recording, named: Collection[Storage]) -> None:
        self._recording, self._named, self._thread = recording, named, threading.get_ident()
        self._made = WeakMap[Storage, str]()
        """What other threads have allocated meanwhile, and where."""
        self._written: dict[tuple[object, int, int], tuple[Storage, str]] = {}
        """What they have written of older tensors."""
        self._caught_at: str | None = None

    def sees_new(self, storage: Storage, *, view_of: Storage | None) -> None:
        if view_of is None or view_of in self._made:
            self._made[storage] = users_line()

    def sees_use(self, storage: Storage, *, is_written: bool) -> None:
        if self._recording.temporary_of(storage):
            self._caught_at = users_line()
            raise refusal(self._caught_at)
        if storage in self._made:
            return
        if is_written:
            self._written[storage.space, storage.byte_offset, storage.length] = storage, users_line()
        is_stale = self._recording.closed_over.get(storage)
        if not (is_stale or is_written) or not self._is_awaited():
            return
        if is_stale or meets_any(storage, self._named):
            self._caught_at = users_line()

    def _is_awaited(self) -> bool:
        """Whether the recorded thread is now starting or joining a thread, or waiting for a pool."""
        frame = sys._current_frames().get(self._thread)
        while frame and (module := frame.f_globals.get("__name__")) in (*_POOLS, "threading"):
            if module in _POOLS or frame.f_code.co_qualname.startswith("Thread."):
                return True
            frame = frame.f_back
        return False

    def refuse(self) -> None:
        """Raise if there was a worker. The function may have gone on without ever seeing the worker's own error."""
        if self._caught_at:
            raise refusal(self._caught_at)
        for written, line in list(self._written.values()):
            if meets_any(written, self._recording.closed_over):
                raise refusal(line)

    def made_an_operand_at(self) -> str | None:
        """Where another thread made a tensor that the function then used. Once, that may be a shared table."""
        return next(filter(None, map(self._made.get, self._recording.closed_over)), None)
