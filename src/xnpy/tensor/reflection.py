"""Looking into a user's functions and objects without running their code. `capture` and `compile` both need it."""

import functools
import inspect
import sys
from collections.abc import Iterator
from types import CodeType, MemberDescriptorType
from typing import Any, Final

CACHED_FUNCTION: Final = type(functools.cache(id))
"""The type of what `functools.lru_cache` returns, which has no public name."""

_HEAP_TYPE: Final = 1 << 9
_LIBRARIES: Final = sys.stdlib_module_names | {"xnpy", "numpy", "ml_dtypes", "torch"}


def is_library(module: object) -> bool:
    """Whether the module of this name is Python's or an array library's, and so has no state of the user's model."""
    return str(module).partition(".")[0] in _LIBRARIES


def library_of(cls: type) -> str | None:
    """The module of a library's class, or None for a class of the user's.

    A user's class that is made at run time may give one of Python's modules as its own, so those are asked.
    """
    module = str(cls.__module__)
    if module in ("abc", "builtins", "types") and cls.__flags__ & _HEAP_TYPE:
        return module if vars(sys.modules[module]).get(cls.__name__) is cls else None
    return module if is_library(module) else None


def is_model_class(cls: type) -> bool:
    """Whether the class is the user's, or one of xnpy's layers."""
    return not (library := library_of(cls)) or library.startswith("xnpy.nn")


def slots_of(cls: type) -> Iterator[tuple[str, MemberDescriptorType]]:
    for base in cls.__mro__:
        for name, slot in vars(base).items() if "__slots__" in vars(base) else ():
            if type(slot) is MemberDescriptorType:
                yield name, slot


def code_within(code: CodeType) -> Iterator[CodeType]:
    """The code itself, and that of the functions, lambdas and comprehensions in it."""
    yield code
    for constant in code.co_consts:
        yield from code_within(constant) if type(constant) is CodeType else ()


def location(function: Any) -> str:
    """The file and line at which a callable is defined."""
    function = inspect.unwrap(getattr(function, "func", function))
    code = getattr(function, "__code__", None) or getattr(type(function).__call__, "__code__", None)
    return f"{code.co_filename}:{code.co_firstlineno}" if code else repr(function)
