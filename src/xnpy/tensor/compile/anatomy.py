"""Where each kind of Python object keeps its state, so that a walk knows what to look at."""

import collections
import contextvars
import functools
import io
import threading
import weakref
from types import BuiltinFunctionType, MappingProxyType, MemberDescriptorType, MethodType, MethodWrapperType, ModuleType
from typing import Any, Final, NamedTuple

from xnpy.tensor.compile import steps
from xnpy.tensor.compile.steps import Access
from xnpy.tensor.reflection import CACHED_FUNCTION, library_of, slots_of
from xnpy.tensor.wrapper import Wrapper

MAPPINGS: Final = (collections.OrderedDict, dict, MappingProxyType)
_CONTAINERS: Final = (*MAPPINGS, tuple, list, collections.deque, set, frozenset)
_BUILT_FROM: Final = frozenset({"builtins", "abc", "typing", "types", "argparse", "_thread"})
"""Modules whose classes add no state of their own to a user's, other than as the containers above."""
_TRANSPARENT: Final = (
    "xnpy.nn", "xnpy.onnx.model", "xnpy.weights", "xnpy.tensor.quantized", "collections", "functools", "weakref",
)  # fmt: skip
"""Modules whose classes keep their state in attributes that only their own code names."""


class Anatomy(NamedTuple):
    """What a class's instances are made of."""

    container: type | None
    """The builtin container that the class derives from."""
    slots: dict[str, MemberDescriptorType]
    has_namespace: bool
    shows_its_state: bool
    """Whether those three hold all of an instance's state. If not, only the very same object counts as alike."""
    has_unnamed_attributes: bool
    """Whether a library's code reads its attributes. Then all of them count, and not only those that the user names."""


def anatomy_of(cls: type) -> Anatomy:
    modules = {module for base in cls.__mro__ if (module := library_of(base))} - _BUILT_FROM
    is_transparent = any(module.startswith(_TRANSPARENT) for module in modules) and cls is not CACHED_FUNCTION
    container = next((base for base in _CONTAINERS if issubclass(cls, base)), None)
    slots, has_namespace = dict(slots_of(cls)), bool(cls.__dictoffset__) or cls is threading.local
    is_only_attributes = not modules and not issubclass(cls, int | float | str | bytes | io.IOBase)
    shows_its_state = bool(container or is_transparent or (is_only_attributes and (has_namespace or slots)))
    return Anatomy(container, slots, has_namespace, shows_its_state, is_transparent or "enum" in modules)


def _attributes(*names: str) -> list[tuple[Access, Any, str]]:
    return [(steps.ATTRIBUTE, name, "" if name.startswith("__") else f".{name}") for name in names]


PARTS: Final[dict[type, list[tuple[Access, Any, str]]]] = {
    MethodType: [(steps.ATTRIBUTE, "__self__", ".self"), *_attributes("__func__")],
    functools.partial: [(steps.ATTRIBUTE, name, f".__{name}__") for name in ("func", "args", "keywords")],
    Wrapper: _attributes("__wrapped__"),
    BuiltinFunctionType: _attributes("__self__", "__name__"),
    MethodWrapperType: _attributes("__self__", "__name__"),
    property: [(steps.ATTRIBUTE, "fget", "")],
    functools.cached_property: [(steps.ATTRIBUTE, "func", "")],
    staticmethod: _attributes("__func__"),
    classmethod: _attributes("__func__"),
    weakref.ref: [(steps.REFERENT, None, "()")],
    contextvars.ContextVar: [(steps.CONTEXT, None, ".get()")],
}
"""The builtin objects that only refer to others. For each part: how to get it, its key, and its label."""


def is_builtin_function(value: Any) -> bool:
    """Whether it is a function such as `len`, and not a bound method such as `table.get`, which has the same type."""
    return type(value) is BuiltinFunctionType and issubclass(type(value.__self__), ModuleType | None)
