"""The parameters of an op, read from its one signature in `Backend`."""

import functools
from collections.abc import Callable
from inspect import CO_VARARGS
from typing import Any, Final, NamedTuple, get_args

from xnpy.core.errors import DTypeError, needs
from xnpy.core.rules.checks import one_of
from xnpy.core.scalars import as_flag, as_float, as_size
from xnpy.core.storage import Storage


def _or_buffer(convert: Callable[[str, str, Any], Any], op: str, name: str, value: Any) -> Any:
    return value if isinstance(value, Storage) else convert(op, name, value)


def _choice(choices: tuple[str, ...], op: str, name: str, value: Any) -> Any:
    one_of(op, name, value, choices)
    return value


def _instance(cls: type, op: str, name: str, value: Any) -> Any:
    if not isinstance(value, cls):
        raise DTypeError(needs(op, name, f"a {cls.__name__}", type(value).__name__))
    return value


class Keyword(NamedTuple):
    """The check that a keyword's annotation stands for."""

    usual_type: type
    """A value of exactly this type needs no converting."""
    convert: Callable[[str, str, Any], Any]
    """Takes the op's name, the keyword and any value, and returns what the backend is given."""
    choices: frozenset[str] = frozenset()


_NUMBERS: Final = {
    "int": Keyword(int, as_size),
    "int | S": Keyword(int, functools.partial(_or_buffer, as_size)),
    "float": Keyword(float, as_float),
    "float | S": Keyword(float, functools.partial(_or_buffer, as_float)),
    "bool": Keyword(bool, as_flag),
}


class Signature:
    """The names of a method's parameters, without `self`. `declared` is the method as `Backend` defines it."""

    def __init__(self, declared: Any) -> None:
        self.declared, code = declared, declared.__code__
        self.positional: tuple[str, ...] = code.co_varnames[1 : code.co_argcount]
        self.keywords: tuple[str, ...] = code.co_varnames[code.co_argcount :][: code.co_kwonlyargcount]
        self.names = (*self.positional, *self.keywords)
        self.rest: str | None = code.co_varnames[len(self.names) + 1] if code.co_flags & CO_VARARGS else None
        """The parameter that takes any number of buffers. An op with one has no other buffer."""
        self.passed = (f"*{self.rest}",) if self.rest else self.positional
        """The positional arguments, as they stand in a call."""

    @functools.cached_property
    def buffers(self) -> list[str]:
        """The parameters that are a storage, or may be one."""
        return [name for name in self.names if "S" in self.declared.__annotations__[name].split(" | ")]

    def is_size(self, name: str) -> bool:
        return bool(self.declared.__annotations__[name] == "int")

    def is_optional(self, buffer: str) -> bool:
        return bool(self.declared.__annotations__[buffer] != "S")

    def keyword(self, name: str) -> Keyword:
        annotation = self.declared.__annotations__[name]
        if annotation in _NUMBERS:
            return _NUMBERS[annotation]
        meaning = self.declared.__globals__[annotation]
        if choices := get_args(meaning):
            return Keyword(str, functools.partial(_choice, choices), frozenset(choices))
        return Keyword(meaning, functools.partial(_instance, meaning))


def wanted_by(function: Any) -> tuple[str, ...]:
    """The names of a function's parameters. A rule or a test is given the op's arguments of those names."""
    names: tuple[str, ...] = function.__code__.co_varnames[: function.__code__.co_argcount]
    return names
