"""Replacing values anywhere in a model. What leads to a replaced value is copied, and all the rest is shared."""

import collections
import copy
import functools
from collections.abc import Callable
from types import CellType, FunctionType, MappingProxyType, MethodType, SimpleNamespace
from typing import Any, Final, NamedTuple, TypeAlias

from xnpy.core.backend import Backend
from xnpy.core.errors import ArgumentError
from xnpy.core.messages import shown
from xnpy.tensor.reflection import CACHED_FUNCTION, is_model_class, library_of, slots_of
from xnpy.tensor.wrapper import Wrapper

Replace: TypeAlias = Callable[[Any, Any, Any, str], Any]
"""Takes a holder, a part's key or name, the part and its path. It gives the part's replacement, or the part itself."""

_NAMED_PARTS: Final[dict[type, tuple[str, ...]]] = {
    MethodType: ("__func__", "__self__"),
    functools.partial: ("func", "args", "keywords"),
    FunctionType: ("__closure__", "__defaults__", "__kwdefaults__", "__dict__"),
    CACHED_FUNCTION: ("__wrapped__",),
    Wrapper: ("__wrapped__",),
}
"""The holders that cannot be changed, and their parts. Like tuples and proxies, they are made anew from those.

Any other holder is copied first and filled afterwards, which lets a cycle close.
"""


class _Parts(NamedTuple):
    items: dict[Any, Any]
    attributes: dict[str, Any]


def _is_compiled(holder: Any) -> bool:
    cls = type(holder)
    return cls is Wrapper or (cls is FunctionType and holder.__globals__.get("__name__") == "xnpy.tensor.compile")


def _attributes(holder: Any, path: str) -> dict[str, Any]:
    cls = type(holder)
    if cls is CellType:
        # Only an empty cell equals an empty one.
        return {} if holder == CellType() else {"cell_contents": holder.cell_contents}
    if names := ("__wrapped__",) if _is_compiled(holder) else _NAMED_PARTS.get(cls):
        return {name: getattr(holder, name) for name in names}
    if (library := library_of(cls) or "").startswith("xnpy.tensor.capture"):
        raise ArgumentError(f"convert: {shown(path)} would go on replaying the old tensors; capture it afterwards")
    if library.startswith("xnpy.onnx.model"):
        remedy = "`xnpy.onnx.load` takes a device and a dtype, and runs a file that is quantized already"
        raise ArgumentError(f"convert: {shown(path)} is an ONNX model; {remedy}")
    is_open = is_model_class(cls) or cls is SimpleNamespace or library == "collections"
    if not is_open or isinstance(holder, type | Backend):
        return {}
    slots = {name: getattr(holder, name) for name, _ in slots_of(cls) if hasattr(holder, name)}
    return {**slots, **getattr(holder, "__dict__", {})}


def _parts(holder: Any, path: str) -> _Parts:
    items = dict(holder.items()) if isinstance(holder, dict | MappingProxyType) else {}
    items |= enumerate(holder) if isinstance(holder, list | tuple | collections.deque) else ()
    return _Parts(items, _attributes(holder, path))


def _made_of(holder: Any, items: dict[Any, Any], named: dict[str, Any]) -> Any:
    if isinstance(holder, tuple):
        return tuple.__new__(type(holder), items.values())
    if type(holder) is MappingProxyType:
        return MappingProxyType(items)
    if type(holder) is MethodType:
        return MethodType(*named.values())
    if type(holder) is functools.partial:
        return functools.partial(named["func"], *named["args"], **named["keywords"])
    if _is_compiled(holder):
        from xnpy.tensor.compile import compile

        return compile(named["__wrapped__"])
    if type(holder) is not FunctionType:
        return functools.lru_cache(**holder.cache_parameters())(named["__wrapped__"])
    function = FunctionType(holder.__code__, holder.__globals__, None, named["__defaults__"], named["__closure__"])
    function.__kwdefaults__ = named["__kwdefaults__"]
    for name in functools.WRAPPER_ASSIGNMENTS:
        setattr(function, name, getattr(holder, name))
    # A dict that was copied is taken itself, as it is not filled yet if it leads back to this function.
    function.__dict__ = dict(vars(holder)) if named["__dict__"] is vars(holder) else named["__dict__"]
    return function


def _to_copy(root: Any, replace: Replace) -> dict[int, _Parts]:
    """By their ids, the holders that lead to a replaced value, with the new values among their parts."""
    found, holders, changed = dict[int, _Parts](), collections.defaultdict[int, list[int]](list), []
    waiting = [(root, "model")]
    for holder, path in waiting:
        found[id(holder)] = parts = _parts(holder, path)
        for group, spelt in zip(parts, ("{}[{!r}]", "{}.{}"), strict=True):
            for key, part in [each for each in group.items() if type(each[1]) not in (str, int, float)]:
                group[key] = replace(holder, key, part, own_path := spelt.format(path, key))
                if group[key] is not part:
                    changed.append(id(holder))
                    continue
                if id(part) not in holders and part is not root:
                    waiting.append((part, own_path))
                holders[id(part)].append(id(holder))
    to_copy = {}
    for each in changed:
        to_copy[each] = found[each]
        changed += holders.pop(each, ())
    return to_copy


def replaced(root: Any, replace: Replace) -> Any:
    """A copy of `root` with values replaced. No `__init__` runs, and methods and closures are bound to the copies."""
    to_copy, copies = _to_copy(root, replace), dict[int, Any]()

    def new(holder: Any) -> Any:
        if id(holder) in copies or id(holder) not in to_copy:
            return copies.get(id(holder), holder)
        if not (is_fixed := type(holder) in _NAMED_PARTS or isinstance(holder, tuple | MappingProxyType)):
            copies[id(holder)] = CellType() if type(holder) is CellType else copy.copy(holder)
        items, attributes = ({key: new(part) for key, part in each.items()} for each in to_copy[id(holder)])
        if is_fixed:
            return copies.setdefault(id(holder), _made_of(holder, items, attributes))
        for key, part in items.items():
            copies[id(holder)][key] = part
        for name, part in attributes.items():
            object.__setattr__(copies[id(holder)], name, part)
        return copies[id(holder)]

    return new(root)
