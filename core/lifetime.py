"""Acting when an object goes, without running Python code.

Python discards an exception that is raised in a finalizer or a weak reference's callback. Ctrl-C can arrive in any
Python code, so it would now and then be lost there. What is dropped often therefore calls only builtins.
"""

import atexit
import functools
import itertools
import types
import weakref
from collections.abc import Callable
from typing import Any, Final, Generic, TypeVar

import numpy as np

Key = TypeVar("Key")
Value = TypeVar("Value")

calling: Final = types.MethodType
"""`calling(function, argument)` is a builtin like `partial`, and quicker to make, which every allocation does."""


class Lease:
    """A hold on memory. Set `__del__` on the instance, to a builtin such as `calling(queue.append, address)`."""

    __slots__ = ("__del__",)
    __del__: Callable[[], object]

    def __reduce__(self) -> str:
        # A copy would give the memory back twice, and an address means nothing in another process.
        raise TypeError("a storage cannot be copied or pickled; use its tensor")


def out_of_cycles(lease: Lease) -> object:
    """A holder that hides a lease from the garbage collector, so that it ends only when nothing can reach it.

    The collector finalizes every object in a cycle of garbage, even one that another finalizer puts back into use. It
    cannot see into a NumPy array, so a lease in there lasts until the array is really freed.
    """
    holder = np.empty(1, object)
    holder[0] = lease
    return holder


class WeakMap(Generic[Key, Value]):
    """As much of `WeakKeyDictionary` as xnpy needs, with a builtin for its callback."""

    def __init__(self) -> None:
        self._entries: dict[weakref.ref[Key], Value] = {}

    def __setitem__(self, key: Key, value: Value) -> None:
        self._entries[weakref.ref(key, self._entries.pop)] = value

    def __contains__(self, key: Key) -> bool:
        return weakref.ref(key) in self._entries

    def get(self, key: Key) -> Value | None:
        return self._entries.get(weakref.ref(key))

    def values(self) -> list[Value]:
        return list(self._entries.values())

    def clear(self) -> None:
        self._entries.clear()


def at_last(action: Callable[[], object]) -> None:
    """Run `action` at exit, after every `atexit` function: the interpreter drops their arguments once all have run."""
    atexit.register(setattr, Lease(), "__del__", action)


IS_RUNNING: Final = [True]
"""Emptied when the interpreter begins to tear libraries down."""
at_last(IS_RUNNING.clear)


def only_if(flag: list[bool], function: Callable[[Any], object], argument: object) -> Callable[[], object]:
    """A builtin that calls `function(argument)`, unless `flag` has been emptied by then."""
    return functools.partial(list, map(function, itertools.compress([argument], flag)))
