"""Objects whose use no signature can describe: they change unseen, or do the function's work on another thread."""

import functools
import importlib
import io
import operator
import sys
import threading
from collections.abc import Iterator, MappingView
from types import BuiltinFunctionType, FunctionType, ModuleType
from typing import Any, Final, NamedTuple

import numpy as np

from xnpy.tensor.reflection import library_of


class Hazard(NamedTuple):
    kind: str
    remedy: str


ARRAY_VALUES: Final = Hazard("a NumPy array that may change", "make a tensor of it beforehand")

LOCK: Final = Hazard("a lock that a replay of its writes would not take", "take it around the compiled function")

_RANDOM: Final = Hazard(
    "a source of random numbers", "draw with xnpy.randn or xnpy.rand_uniform, or pass the numbers in"
)
_THREADS: Final = Hazard("a way to other threads", "compile the part that each thread runs")
_MOVING: Final = Hazard("an object that changes as it is used", "take the value beforehand, and pass it in")
_OPAQUE: Final = Hazard("an object that may change unseen", _MOVING.remedy)
_UNNAMED: Final = Hazard("which hides the name of what it reads", "spell the attribute or variable out")
_FOREIGN: Final = Hazard("an array that may change", ARRAY_VALUES.remedy)

_LOCKS: Final = (type(threading.Lock()), type(threading.RLock()), threading.Condition, threading.Semaphore)

_BY_STRING: Final = (globals, eval, exec, __import__, importlib.import_module, sys.modules)

_BY_MODULE: Final = {
    "random": _RANDOM, "_random": _RANDOM, "secrets": _RANDOM, "numpy.random": _RANDOM,
    "concurrent.futures": _THREADS, "multiprocessing": _THREADS, "queue": _THREADS, "_queue": _THREADS,
    "unittest.mock": _OPAQUE,
}  # fmt: skip


@functools.lru_cache(maxsize=1024)
def _of_module(name: str) -> Hazard | None:
    return next((hazard for module, hazard in _BY_MODULE.items() if f"{name}.".startswith(f"{module}.")), None)


def _of_class(cls: type) -> Hazard | None:
    for base in cls.__mro__:
        if hazard := _of_module(str(base.__module__)):
            return hazard
        if base is threading.Thread:
            return _THREADS
    return None


def hazard_of(value: Any) -> Hazard | None:
    cls = type(value)
    if any(value is each for each in _BY_STRING):
        return _UNNAMED
    if cls in (dict, list, tuple):
        return None
    if cls is FunctionType or cls is BuiltinFunctionType:
        return _of_module(str(value.__module__))
    if cls in (operator.attrgetter, operator.methodcaller):
        return _UNNAMED
    if cls in _LOCKS:
        return LOCK
    if issubclass(cls, ModuleType):
        return _of_module(str(vars(value).get("__name__")))
    if issubclass(cls, type):
        return _of_class(value)
    if library_of(cls) and not issubclass(cls, io.IOBase | np.ndarray):
        if issubclass(cls, Iterator) or (cls.__name__.endswith("ProxyType") and cls.__module__ == "weakref"):
            return _MOVING
        if issubclass(cls, MappingView | threading.Event):
            return _OPAQUE
        if hasattr(cls, "__array__") or cls in (bytearray, memoryview) or cls.__module__ in ("array", "mmap"):
            return _FOREIGN
    return _of_class(cls)
