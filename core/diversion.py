"""Sending one thread's ops to a handler, after their rules have passed them.

Every rule calls a variable named `run`. That variable is swapped only while some thread is diverted, so ordinary calls
pay nothing.
"""

import functools
import os
import threading
import weakref
from collections.abc import Callable
from typing import Any, Final, NamedTuple, Protocol, TypeVar

from xnpy.core.errors import captured_read_back
from xnpy.core.rules import DESTINATIONS
from xnpy.core.rules.checks import AnyBackend, Method
from xnpy.core.storage import Storage

Result = TypeVar("Result")


class Op(NamedTuple):
    """A method with its rule and without, and how many of its first arguments it writes."""

    name: str
    checked: Method
    run: Method
    destinations: int


class Handler(Protocol):
    def __call__(self, op: Op, backend: AnyBackend, arguments: tuple[Any, ...], options: dict[str, Any], /) -> Any: ...


class Watcher(Protocol):
    """Sees what the threads that are not diverted to its handler do meanwhile."""

    def sees_use(self, storage: Storage, *, is_written: bool) -> None: ...

    def sees_new(self, storage: Storage, *, view_of: Storage | None) -> None: ...


class _ThisThread(threading.local):
    handler: Handler | None = None


this_thread: Final = _ThisThread()

_diversions: Final[dict[object, tuple[int, Watcher | None]]] = {}
"""The thread and the watcher of each diversion in progress."""


def _watchers() -> list[Watcher]:
    me = threading.get_ident()
    return [watcher for thread, watcher in list(_diversions.values()) if watcher and thread != me]


def dispatch(op: Op, backend: AnyBackend, arguments: tuple[Any, ...], options: dict[str, Any]) -> Any:
    """Give a call that has passed its rule to this thread's handler, or run it if there is none."""
    handler, watchers = this_thread.handler, _watchers() if _diversions else ()
    for watcher in watchers:
        for i, each in enumerate((*arguments, *options.values())):
            if isinstance(each, Storage):
                watcher.sees_use(each, is_written=i < op.destinations and not handler)
    result = handler(op, backend, arguments, options) if handler else op.run(backend, *arguments, **options)
    for watcher in watchers if isinstance(result, Storage) else ():
        watcher.sees_new(result, view_of=arguments[0] if op.name == "slice" else None)
    return result


def check_read_back(storage: Storage) -> None:
    """Call this before showing a storage's memory to another library, which is no op."""
    if this_thread.handler:
        raise captured_read_back()
    for watcher in _watchers() if _diversions else ():
        watcher.sees_use(storage, is_written=False)


class _Switch:
    """Points each rule's `run` at the backend's method, or at `dispatch` while there is a diversion."""

    def __init__(self) -> None:
        self.lock = threading.RLock()
        self.methods: weakref.WeakSet[Any] = weakref.WeakSet()
        self.is_on: bool | None = False
        """None while some rules may point either way, as they do if Ctrl-C stops `update` half way."""

    def update(self) -> None:
        with self.lock:
            if self.is_on is not (wanted := bool(_diversions)):
                self.is_on = None
                for checked in self.methods:
                    cell, direct, divertible = checked._xnpy_routes
                    cell.cell_contents = divertible if wanted else direct
                self.is_on = wanted


_switch: Final = _Switch()


def _forget_other_threads() -> None:
    _switch.lock = threading.RLock()
    for token, (thread, _) in list(_diversions.items()):
        if thread != threading.get_ident():
            del _diversions[token]


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_other_threads)


def register(name: str, checked: Any) -> None:
    """Make the method that a rule returned divertible."""
    cell = checked.__closure__[checked.__code__.co_freevars.index("run")]
    op = Op(name, checked, cell.cell_contents, DESTINATIONS.get(name, 1))

    def divertible(backend: AnyBackend, /, *arguments: Any, **options: Any) -> Any:
        if not _diversions:
            _switch.update()
        return dispatch(op, backend, arguments, options)

    checked._xnpy_routes = cell, op.run, divertible
    with _switch.lock:
        _switch.methods.add(checked)
        if _switch.is_on:
            cell.cell_contents = divertible


def diverted(handler: Handler | None, work: Callable[[], Result], watcher: Watcher | None = None) -> Result:
    """Call `work` with this thread's ops, on every backend, going to `handler`. With None they run as usual.

    This is no context manager, as Ctrl-C could stop one's `__exit__` before it had put the old handler back.
    """
    previous, token = this_thread.handler, object()
    try:
        if handler:
            _diversions[token] = threading.get_ident(), watcher
            _switch.update()
        this_thread.handler = handler
        return work()
    finally:
        this_thread.handler = previous
        if _diversions.pop(token, None):
            _switch.update()


def call(name: str, run: Method, destinations: int, backend: AnyBackend, /, *arguments: Any) -> None:
    """Run work that is no op of the protocol, such as a host program's kernel, so that it can be diverted too."""
    if _diversions:
        dispatch(Op(name, functools.partial(call, name, run, destinations), run, destinations), backend, arguments, {})
    else:
        run(backend, *arguments)
