"""Sending one thread's ops to a handler, after their rules have passed them.

Every rule calls a variable named `run`. That variable is swapped only while some thread is diverted, so ordinary calls
pay nothing.
"""

import contextlib
import functools
import os
import threading
import weakref
from collections.abc import Iterator
from types import CellType
from typing import Any, Final, NamedTuple, Protocol

from xnpy.core.rules import DESTINATIONS
from xnpy.core.rules.checks import AnyBackend, Method


class Op(NamedTuple):
    """A method with its rule and without, and how many of its first arguments it writes."""

    name: str
    checked: Method
    run: Method
    destinations: int


class Handler(Protocol):
    def __call__(self, op: Op, backend: AnyBackend, arguments: tuple[Any, ...], options: dict[str, Any], /) -> Any: ...


class _ThisThread(threading.local):
    handler: Handler | None = None


this_thread: Final = _ThisThread()


def dispatch(op: Op, backend: AnyBackend, arguments: tuple[Any, ...], options: dict[str, Any]) -> Any:
    """Give a call that has passed its rule to this thread's handler, or run it if there is none."""
    handler = this_thread.handler
    return handler(op, backend, arguments, options) if handler else op.run(backend, *arguments, **options)


class _Switch:
    def __init__(self) -> None:
        self.lock, self.users = threading.RLock(), 0
        self.methods: weakref.WeakKeyDictionary[Method, str] = weakref.WeakKeyDictionary()
        self.originals: list[tuple[CellType, Method]] = []

    def swap(self, checked: Any, name: str) -> None:
        cell = checked.__closure__[checked.__code__.co_freevars.index("run")]
        op = Op(name, checked, cell.cell_contents, DESTINATIONS.get(name, 1))

        def divertible(backend: AnyBackend, /, *arguments: Any, **options: Any) -> Any:
            return dispatch(op, backend, arguments, options)

        self.originals.append((cell, op.run))
        cell.cell_contents = divertible

    def add_users(self, count: int) -> None:
        with self.lock:
            for checked, name in [] if self.users else list(self.methods.items()):
                self.swap(checked, name)
            self.users += count
            while self.originals and not self.users:
                cell, run = self.originals.pop()
                cell.cell_contents = run


_switch: Final = _Switch()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_switch.lock._at_fork_reinit)  # type: ignore[attr-defined]


def register(name: str, checked: Method) -> None:
    """Make the method that a rule returned divertible."""
    with _switch.lock:
        _switch.methods[checked] = name
        if _switch.users:
            _switch.swap(checked, name)


@contextlib.contextmanager
def divert(handler: Handler | None) -> Iterator[None]:
    """Within the block this thread's ops, on every backend, go to `handler`. With None they run as usual."""
    previous = this_thread.handler
    _switch.add_users(1)
    try:
        this_thread.handler = handler
        yield
    finally:
        this_thread.handler = previous
        _switch.add_users(-1)


def call(name: str, run: Method, destinations: int, backend: AnyBackend, /, *arguments: Any) -> None:
    """Run work that is no op of the protocol, such as a host program's kernel, so that it can be diverted too."""
    if handler := this_thread.handler:
        handler(
            Op(f"the kernel {name}", functools.partial(call, name, run, destinations), run, destinations),
            backend,
            arguments,
            {},
        )
    else:
        run(backend, *arguments)
