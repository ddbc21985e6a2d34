"""The user's code that a function has been seen to run. The names in that code are what its signature covers."""

import collections
import dis
import functools
from collections.abc import Iterable, Iterator, Sequence
from types import CodeType
from typing import Any, Final, NamedTuple, TypeAlias

from xnpy.core.rules import OPS
from xnpy.core.storage import AnyBackend
from xnpy.tensor.reflection import code_within

Code: TypeAlias = dict[tuple[int, CodeType], dict[str, Any]]
"""The globals of each piece of code, by their id and that code."""

Settings: TypeAlias = dict[AnyBackend, tuple[str, ...]]
"""The names of each backend's settings."""

_REFLECTION: Final = frozenset(
    {"getattr", "hasattr", "setattr", "delattr", "vars", "__dict__", "__getattribute__", "__match_args__"}
    | {"attrgetter", "methodcaller", "asdict", "astuple", "deepcopy"}
)
_REFLECTING_GLOBALS: Final = frozenset({"copy", "replace", "dataclasses"})
"""These are also common names of methods, which do not count."""

_MUTATORS: Final = frozenset(
    {"add", "append", "appendleft", "clear", "discard", "extend", "insert", "pop", "popitem", "popleft", "remove"}
    | {"reverse", "rotate", "setattr", "setdefault", "sort", "truncate", "update"}
)

_MOST_BACKENDS: Final = 32


class Names(NamedTuple):
    """What one piece of code mentions."""

    globals: tuple[str, ...]
    imports: tuple[str, ...]
    all: frozenset[str]
    """Attributes and variables of every kind."""
    reflects: bool
    """Whether it may reach an attribute without spelling its name."""


@functools.lru_cache(maxsize=4096)
def names_in(code: CodeType) -> Names:
    instructions = list(dis.get_instructions(code))

    def operands(suffix: str) -> tuple[str, ...]:
        return tuple(dict.fromkeys(each.argval for each in instructions if each.opname.endswith(suffix)))

    globals_, names = operands("_GLOBAL"), frozenset(code.co_names + code.co_freevars)
    reflects = bool(names & _REFLECTION or _REFLECTING_GLOBALS.intersection(globals_) or operands("MATCH_CLASS"))
    return Names(globals_, operands("IMPORT_NAME"), names, reflects)


class _Line(NamedTuple):
    place: str
    names: set[object]
    stored: set[object]
    may_change: bool
    """Whether it looks as if it changed a container."""


def _lines_in(code: CodeType) -> Iterator[_Line]:
    by_line = collections.defaultdict[int, list[dis.Instruction]](list)
    for each in dis.get_instructions(code):
        if each.positions and each.positions.lineno and each.opname.startswith(("LOAD", "STORE", "DELETE")):
            by_line[each.positions.lineno] += [] if each.opname in ("LOAD_CONST", "LOAD_CLOSURE") else [each]
    for number, instructions in by_line.items():
        # From Python 3.13 on, one instruction may name two variables.
        names = {name for x in instructions for name in (x.argval if type(x.argval) is tuple else [x.argval])}
        writes = [each for each in instructions if not each.opname.startswith("LOAD") and "_FAST" not in each.opname]
        yield _Line(
            f"{code.co_filename}:{number}", names, {x.argval for x in writes}, bool(writes or names & _MUTATORS)
        )


def _settings_of(backend: AnyBackend) -> Iterator[str]:
    """The names of a backend's flags and modes, such as `reduced_precision_f32`."""
    for name in (each for each in dir(backend) if each.isidentifier() and each[0] != "_" and each not in OPS):
        declared = getattr(type(backend), name, None)
        can_be_set = not isinstance(declared, property) or declared.fset
        if can_be_set and type(getattr(backend, name, None)) in (bool, str):
            yield name


class Coverage:
    """It never changes, as other threads may be using it: a wider one takes its place."""

    def __init__(self, code: Code, settings: Settings | None = None, *, has_array_values: bool = False) -> None:
        # A branch that has not run yet may hold a comprehension or a lambda.
        code = {(key, inner): found for (key, outer), found in code.items() for inner in code_within(outer)}
        self.code = code
        self.has_array_values = has_array_values
        self.settings = settings or {}
        self.ran = {each for _, each in code}
        self.names = frozenset[str]().union(*(names_in(each).all for each in self.ran))
        self.reflects = any(names_in(each).reflects for each in self.ran)

    def including(self, code: Code, backends: Iterable[AnyBackend], *, has_array_values: bool = False) -> "Coverage":
        new_backends = [backend for backend in backends if backend not in self.settings]
        if code.keys() <= self.code.keys() and not new_backends and has_array_values <= self.has_array_values:
            return self
        has_array_values |= self.has_array_values
        settings = [*self.settings.items(), *((backend, tuple(_settings_of(backend))) for backend in new_backends)]
        return Coverage(self.code | code, dict(settings[-_MOST_BACKENDS:]), has_array_values=has_array_values)

    def merged(self, other: "Coverage") -> "Coverage":
        return self.including(other.code, other.settings, has_array_values=other.has_array_values)

    def line_of(self, names: Sequence[str], *, is_changed: bool = False) -> str | None:
        """A line that mentions one of the names, which are tried in order.

        With `is_changed`, a line that looks as if it changes that name goes first.
        """
        lines = [each for _, code in self.code for each in _lines_in(code)]
        stores = [line for name in names for line in lines if name in line.stored]
        uses = [line for name in names for line in lines if name in line.names]
        likely = [*stores, *(line for line in uses if line.may_change)] if is_changed else []
        return next((line.place for line in (*likely, *uses)), None)
