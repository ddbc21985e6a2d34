"""The names through which a function reaches its tensors, to notice when a call binds one of them to another tensor."""

import collections
import contextlib
import functools
import inspect
from collections.abc import Callable, Collection, Iterator
from types import CodeType, FunctionType, MemberDescriptorType, MethodType, ModuleType
from typing import Any, Final, NamedTuple

from xnpy.core.storage import Storage, storages_meet
from xnpy.tensor.tensor import Tensor

_MOST_HOLDERS: Final = 5000
"""A function may reach a whole application, so the search ends after the nearest objects."""

_LEAVES: Final = (str, bytes, int, float, type(None), ModuleType, Storage)


def _global_names(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for inner in code.co_consts:
        yield from _global_names(inner) if isinstance(inner, CodeType) else ()


def _members(holder: Any) -> dict[Any, Any]:
    """What an object refers to, by name, key or position. None of the object's own code runs."""
    cls = type(holder)
    if issubclass(cls, _LEAVES):
        return {}
    if issubclass(cls, dict):
        return dict(dict.items(holder))
    for sequence in (list, tuple, collections.deque):
        if issubclass(cls, sequence):
            return dict(enumerate(list(sequence.__iter__(holder))))
    if cls is MethodType:
        return {"self": holder.__self__, "__func__": holder.__func__}
    if cls is functools.partial:
        return {"func": holder.func, "args": holder.args, **holder.keywords}
    if cls is FunctionType:
        return _named_in(holder)
    if issubclass(cls, type):
        return {} if _is_ours(holder) else dict(vars(holder))
    return {"__class__": cls, **_attributes(holder)}


def _is_ours(definition: Any) -> bool:
    return str(definition.__module__).partition(".")[0] in ("xnpy", "builtins")


def _named_in(function: FunctionType) -> dict[str, Any]:
    if _is_ours(function):
        return {}
    code, module = function.__code__, function.__globals__
    members = {name: module[name] for name in _global_names(code) if name in module}
    for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
        with contextlib.suppress(ValueError):  # the variable has no value yet
            members[name] = cell.cell_contents
    return {**members, **vars(function), "__defaults__": function.__defaults__}


def _attributes(holder: object) -> dict[str, Any]:
    found: dict[str, Any] = {}
    with contextlib.suppress(AttributeError, TypeError):
        found.update(object.__getattribute__(holder, "__dict__"))
    for base in type(holder).__mro__:
        for name, slot in vars(base).items() if "__slots__" in vars(base) else ():
            if type(slot) is MemberDescriptorType:
                with contextlib.suppress(AttributeError):
                    found[name] = slot.__get__(holder)
    return found


class _Place(NamedTuple):
    path: tuple[Any, ...]
    tensor: Tensor[Any]


def _same_elements(x: Tensor[Any], y: object) -> bool:
    def identity(x: Tensor[Any]) -> object:
        return x.storage.space, x.storage.byte_offset, x.dtype, x.layout

    return type(y) is Tensor and identity(x) == identity(y)


class Names:
    """Made before a call: the closures, globals, attributes and entries that lead from the function to each tensor."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self._function, self._places = function, list[_Place]()
        holders: list[tuple[tuple[Any, ...], Any]] = [((), function)]
        seen = {id(function)}
        for path, holder in holders:
            for key, member in _members(holder).items():
                if type(member) is Tensor:
                    self._places.append(_Place((*path, key), member))
                elif len(seen) < _MOST_HOLDERS and not issubclass(type(member), _LEAVES) and id(member) not in seen:
                    seen.add(id(member))
                    holders.append(((*path, key), member))

    def first_rebound(self, used: Collection[Storage]) -> str | None:
        """After the call: a name that stood for one of the `used` storages, and now stands for something else."""
        members_at: dict[tuple[Any, ...], dict[Any, Any]] = {(): _members(self._function)}
        for path, tensor in self._places:
            for depth in range(1, len(path)):
                if path[:depth] not in members_at:
                    members_at[path[:depth]] = _members(members_at[path[: depth - 1]].get(path[depth - 1]))
            now = members_at[path[:-1]].get(path[-1])
            if not _same_elements(tensor, now) and any(storages_meet(tensor.storage, each) for each in used):
                name = "".join(f".{key}" if str(key).isidentifier() else f"[{key!r}]" for key in path)
                return f"{name.removeprefix('.')} (the function is at {_location(self._function)})"
        return None


def _location(function: Any) -> str:
    function = inspect.unwrap(getattr(function, "func", function))
    code = getattr(function, "__code__", None) or getattr(type(function).__call__, "__code__", None)
    return f"{code.co_filename}:{code.co_firstlineno}" if code else repr(function)
