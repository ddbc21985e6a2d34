"""The names through which a function reaches its tensors and flags, to notice what a call has changed."""

import collections
import contextlib
import functools
import threading
from collections.abc import Callable, Collection, Iterable, Iterator
from types import FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any, Final, NamedTuple

from xnpy.core.spans import region_of, span_of
from xnpy.core.storage import Storage
from xnpy.tensor.reflection import code_within, is_library, location, slots_of
from xnpy.tensor.tensor import Tensor
from xnpy.tensor.wrapper import Wrapper

_MOST_HOLDERS, _MOST_FROM_ONE = 5000, 256
"""A function may reach a whole application or a vocabulary, so the search ends after the nearest objects."""

_PLAIN_VALUES: Final[frozenset[type]] = frozenset({str, bytes, int, float, type(None)})
_LEAVES: Final[tuple[type, ...]] = (*_PLAIN_VALUES, ModuleType, Storage, Tensor)


def _cells(function: FunctionType) -> dict[str, Any]:
    return dict(zip(function.__code__.co_freevars, function.__closure__ or (), strict=True))


def _variables(function: FunctionType) -> dict[str, Any]:
    names = {name for code in code_within(function.__code__) for name in code.co_names}
    found = {name: function.__globals__[name] for name in names if name in function.__globals__}
    for name, cell in _cells(function).items():
        with contextlib.suppress(ValueError):  # the variable has no value yet
            found[name] = cell.cell_contents
    for module in [each for each in found.values() if type(each) is ModuleType]:
        found |= {f"{module.__name__}.{name}": vars(module)[name] for name in names & vars(module).keys()}
    return {**found, **vars(function), "__defaults__": function.__defaults__, "__kwdefaults__": function.__kwdefaults__}


def _attributes(holder: object) -> dict[str, Any]:
    found: dict[str, Any] = {}
    with contextlib.suppress(AttributeError, TypeError):
        owner: Any = threading.local if issubclass(type(holder), threading.local) else object
        found.update(owner.__getattribute__(holder, "__dict__"))
    for name, slot in slots_of(type(holder)):
        with contextlib.suppress(AttributeError):
            found[name] = slot.__get__(holder)
    return found


def _without_plain_values(entries: Iterable[tuple[Any, Any]]) -> dict[Any, Any]:
    """Numbers and strings are left out, as a container may hold a whole corpus of them."""
    return {key: value for key, value in entries if type(value) not in _PLAIN_VALUES}


def _members(holder: Any) -> dict[Any, Any]:
    """What an object refers to, by name, key or position. None of the object's own code runs."""
    cls = type(holder)
    if issubclass(cls, dict):
        return _without_plain_values(list(dict.items(holder)))
    for sequence in (list, tuple, collections.deque):
        if issubclass(cls, sequence):
            return _without_plain_values(enumerate(list(sequence.__iter__(holder))))
    if cls is MethodType:
        return {"self": holder.__self__, "__func__": holder.__func__}
    if cls is functools.partial:
        return {"func": holder.func, "args": holder.args, **holder.keywords}
    if cls is Wrapper:
        return {"function": holder.__wrapped__}
    if cls is FunctionType or issubclass(cls, type):
        return (
            {} if is_library(holder.__module__) else _variables(holder) if cls is FunctionType else dict(vars(holder))
        )
    if is_library(cls.__module__) and cls not in (SimpleNamespace, threading.local):
        return {}
    return {"__class__": cls, **_attributes(holder)}


def _bind(holder: Any, key: Any, value: Any) -> None:
    if isinstance(holder, dict | list | collections.deque):
        holder[key] = value
    elif type(holder) is FunctionType and key in _cells(holder):
        _cells(holder)[key].cell_contents = value
    elif type(holder) is FunctionType and key in holder.__globals__:
        holder.__globals__[key] = value
    else:
        setattr(holder, key, value)


class _Holder(NamedTuple):
    """An object as it was before the call, and the holder and key through which it was found."""

    value: Any
    members: dict[Any, Any]
    place: "tuple[_Holder, Any] | None"

    def route(self, key: Any) -> "list[tuple[_Holder, Any]]":
        steps = [(self, key)]
        while place := steps[-1][0].place:
            steps.append(place)
        return steps[::-1]


def _is_same_view(x: Tensor[Any], y: object) -> bool:
    def identity(x: Tensor[Any]) -> object:
        return x.storage.space, x.storage.byte_offset, x.dtype, x.layout

    return type(y) is Tensor and identity(x) == identity(y)


class Names:
    """Made before a call: the closures, globals, attributes and entries that the function can reach."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self._holders, seen = [_Holder(function, _members(function), None)], {id(function)}
        self._places: list[tuple[_Holder, Any]] = []
        for holder in self._holders:
            room = min(len(self._holders) + _MOST_FROM_ONE, _MOST_HOLDERS)
            for key, member in holder.members.items():
                if type(member) is Tensor:
                    self._places.append((holder, key))
                elif len(self._holders) < room and not issubclass(type(member), _LEAVES) and id(member) not in seen:
                    seen.add(id(member))
                    if (members := _members(member)) or issubclass(type(member), dict):
                        self._holders.append(_Holder(member, members, (holder, key)))
        self.memory = region_of(holder.members[key].storage for holder, key in self._places)

    def has_set_a_flag(self) -> bool:
        """Whether the call has flipped a bool or stored a tensor under a new name, as a first call may."""
        for holder in self._holders:
            for key, now in _members(holder.value).items() if type(holder.value) is not list else ():
                before = holder.members.get(key)
                if (type(now) is bool and now is not before) or (type(now) is Tensor and before is None):
                    return True
        return False

    def _rebound(self, used: Collection[Storage]) -> Iterator[list[tuple[_Holder, Any]]]:
        in_use = region_of(used)
        members_now: dict[int, tuple[Any, dict[Any, Any]]] = {}
        for holder, key in self._places:
            now, tensor = self._holders[0].value, holder.members[key]
            if not in_use.meets(span_of(tensor.storage)):
                continue
            for _, step in (route := holder.route(key)):
                if id(now) not in members_now:
                    members_now[id(now)] = now, _members(now)
                now = members_now[id(now)][1].get(step)
            if not _is_same_view(tensor, now):
                yield route

    def first_rebound(self, used: Collection[Storage]) -> str | None:
        """A name that stood for one of the `used` storages, and now stands for something else."""
        for route in self._rebound(used):
            name = "".join(f".{key}" if str(key).isidentifier() else f"[{key!r}]" for _, key in route)
            return f"{name.removeprefix('.')} (the function is at {location(self._holders[0].value)})"
        return None

    def restore(self, used: Collection[Storage]) -> None:
        """Bind those names to their old tensors again."""
        for route in list(self._rebound(used)):
            for holder, key in route:
                if _members(holder.value).get(key) is not holder.members[key]:
                    with contextlib.suppress(AttributeError, LookupError, TypeError):
                        _bind(holder.value, key, holder.members[key])
