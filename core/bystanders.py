"""What other threads tell a recording in progress, so that it can notice those that do a part of its work.

Most of their ops have nothing to do with the recording, and must not slow down. So a guard reports a call only if one
of two marks on its storages says that it may matter:

- A read is reported if the storage `_is_pending`: a recorded function has allocated or written it. Recording runs
  nothing, so it does not hold the values that it should.
- A write is reported if the storage's `_accounted_at` is older than the latest watcher. It is set to the current `era`
  when a storage is allocated, and after a first write that no watcher needs to hear of again.
"""

import os
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Final, TypeVar

from xnpy.core.storage import Storage

Result = TypeVar("Result")

era: Final = [0]
"""How many watchers have begun. The number is in a list, so that every guard sees it change."""


class Watcher(ABC):
    """Hears of other threads' ops, on behalf of a recording on the thread that makes it."""

    def __init__(self) -> None:
        era[0] += 1
        self.thread, self._first_era = threading.get_ident(), era[0]

    def has_accounted_for(self, storage: Storage) -> bool:
        """Whether another thread has allocated this since the watcher began, or has written it and been dismissed."""
        return storage._accounted_at >= self._first_era

    @abstractmethod
    def sees_use(self, storage: Storage, *, is_written: bool) -> bool:
        """Take note of another thread's op. Return False to dismiss its further writes to this storage."""

    @abstractmethod
    def sees_state_updated(self, storage: Storage) -> None:
        """Take note that a replay on another thread writes a tensor that its function closes over."""


watchers: Final[list[Watcher]] = []


def watched(watcher: Watcher, work: Callable[[], Result]) -> Result:
    """Call `work` while `watcher` hears from the other threads."""
    try:
        watchers.append(watcher)
        return work()
    finally:
        if watcher in watchers:
            watchers.remove(watcher)


def report_use(storage: Storage, *, is_written: bool) -> None:
    if storage._is_pending or (is_written and storage._accounted_at < era[0]):
        me, now = threading.get_ident(), era[0]
        matters = [each.thread == me or each.sees_use(storage, is_written=is_written) for each in tuple(watchers)]
        if is_written and not any(matters):
            storage._accounted_at = now


def report_state_updated(storage: Storage) -> None:
    for watcher in tuple(watchers):
        if watcher.thread != threading.get_ident():
            watcher.sees_state_updated(storage)


def _forget_other_threads() -> None:
    watchers[:] = [watcher for watcher in watchers if watcher.thread == threading.get_ident()]


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_other_threads)
