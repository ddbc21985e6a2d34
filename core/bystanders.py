"""What other threads tell a recording in progress, so that it can notice those that do a part of its work.

Most of their ops have nothing to do with the recording, and must not slow down. So a guard reports a call only if it
reads a storage in `pending`, or writes one that is not in `accounted_for`.
"""

import functools
import os
import threading
import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Final, TypeAlias, TypeVar

from xnpy.core.storage import Storage

Result = TypeVar("Result")

Storages: TypeAlias = dict[int, weakref.ref[Storage]]
"""Storages by their ids, which are quick to look up. An id may outlive its storage and pass to another object."""

pending: Final[Storages] = {}
"""Those that a recorded function has allocated or written. They do not hold the values that it gave them."""

accounted_for: Final[Storages] = {}
"""Those that other threads have allocated since the latest watcher began, or whose writes it has heard of."""


def _holds(storages: Storages, storage: Storage) -> bool:
    reference = storages.get(id(storage))
    return reference is not None and reference() is storage


class Watcher(ABC):
    """Belongs to the thread that makes it."""

    def __init__(self) -> None:
        self.thread = threading.get_ident()
        self.earlier_accounts: Storages = {}
        """What `accounted_for` held when a later watcher emptied it, or when this one ended."""

    def saw_made(self, storage: Storage) -> bool:
        """Whether another thread allocated this meanwhile, or wrote it and `sees_use` asked to hear no more."""
        return _holds(self.earlier_accounts, storage) or (self in watchers and _holds(accounted_for, storage))

    @abstractmethod
    def sees_use(self, storage: Storage, *, is_written: bool) -> bool:
        """Take note of another thread's op, and return whether later writes to this storage matter too."""


watchers: Final[list[Watcher]] = []


def watched(watcher: Watcher, work: Callable[[], Result]) -> Result:
    """Call `work` while `watcher` hears from the other threads."""
    try:
        # To a new watcher every storage is old.
        for earlier in tuple(watchers):
            earlier.earlier_accounts.update(accounted_for)
        accounted_for.clear()
        watchers.append(watcher)
        return work()
    finally:
        watcher.earlier_accounts.update(accounted_for)
        if watcher in watchers:
            watchers.remove(watcher)
        if not watchers:
            pending.clear()


def mark_pending(storage: Storage) -> None:
    key = id(storage)
    pending[key] = weakref.ref(storage, functools.partial(pending.pop, key))
    accounted_for.pop(key, None)


def report_use(storage: Storage, *, is_written: bool) -> None:
    key, me = id(storage), threading.get_ident()
    if key not in pending and (not is_written or key in accounted_for):
        return
    still_matters = [each.thread == me or each.sees_use(storage, is_written=is_written) for each in tuple(watchers)]
    if is_written and key not in pending and not any(still_matters):
        accounted_for[key] = weakref.ref(storage)


def report_view(storage: Storage, view: Storage) -> None:
    """A view is as new as the storage that it was cut from, whatever an earlier object with its id was."""
    report_use(storage, is_written=False)
    for storages in (accounted_for, *(watcher.earlier_accounts for watcher in tuple(watchers))):
        if _holds(storages, storage):
            storages[id(view)] = weakref.ref(view)
        else:
            storages.pop(id(view), None)


def _forget_other_threads() -> None:
    watchers[:] = [watcher for watcher in watchers if watcher.thread == threading.get_ident()]


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_other_threads)
