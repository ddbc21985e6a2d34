"""Native libraries that must not be running when the process forks or ends."""

import os
import threading
import weakref
from typing import Any

from xnpy.core.lifetime import at_last


class Gate:
    """Lets any number of threads through, and holds a fork or the exit back until they have left.

    Each thread holds a lock of its own while it is inside, and closing the gate takes all those locks. A count of the
    threads inside would be simpler, but Ctrl-C could skip its decrement, and the exit would then wait for ever.
    """

    def __init__(self) -> None:
        self._reset()
        at_last(self._close)
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(before=self._close, after_in_parent=self._open, after_in_child=self._reset)

    def _reset(self) -> None:
        self._door, self._local = threading.RLock(), threading.local()
        self._passes: weakref.WeakSet[Any] = weakref.WeakSet()
        self._held: list[Any] = []

    def passage(self) -> Any:
        """For `with`, around a call into the library."""
        with self._door:
            if not hasattr(self._local, "lock"):
                self._passes.add(lock := threading.RLock())
                self._local.lock = lock
        return self._local.lock

    def _close(self) -> None:
        self._hold(self._door)
        for lock in list(self._passes):
            self._hold(lock)

    def _hold(self, lock: Any) -> None:
        lock.acquire()
        self._held.append(lock)

    def _open(self) -> None:
        held, self._held = self._held, []
        for lock in reversed(held):
            lock.release()
