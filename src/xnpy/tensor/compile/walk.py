"""A walk over all that a call's signature covers: the arguments, and the state that the function's code names."""

import builtins
import collections
import functools
import inspect
import sys
from collections.abc import Callable, Collection, Iterator
from types import FunctionType, MethodType, ModuleType
from typing import Any, Final, TypeAlias

import numpy as np

from xnpy.core.backend import Backend
from xnpy.core.storage import Storage
from xnpy.tensor.compile import forms, steps
from xnpy.tensor.compile.anatomy import MAPPINGS, PARTS, anatomy_of, is_builtin_function
from xnpy.tensor.compile.coverage import Coverage, names_in
from xnpy.tensor.compile.doubt import DoubtError
from xnpy.tensor.compile.hazards import ARRAY_VALUES, Hazard, hazard_of
from xnpy.tensor.compile.snapshot import Snapshot
from xnpy.tensor.compile.steps import MISSING, Access, Step
from xnpy.tensor.quantized import QuantizedTensor
from xnpy.tensor.reflection import CACHED_FUNCTION, is_library, is_model_class, library_of
from xnpy.tensor.tensor import Tensor

_MOST_ARRAY_BYTES: Final = 64 << 10
_BYTES_PER_STEP: Final = 256
"""Comparing this much of an array takes about as long as a step."""
_STEPS_PER_MEMBER: Final = 4
"""Comparing one member of a set takes about as long as this many steps."""

_Arrival: TypeAlias = tuple[int, Access, Any, str]
"""The first fields of a step."""

_Visit: TypeAlias = Callable[[Any], object]


def take_snapshot(
    function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any], coverage: Coverage, most_work: int
) -> Snapshot:
    """The signature of a call. It raises a `DoubtError` as soon as the work exceeds `most_work`."""
    snapshot = Snapshot(function, coverage, most_work)
    _Walk(snapshot).start(args, kwargs)
    snapshot.overlaps = forms.overlaps(snapshot.tensors, list(snapshot.tensors.values()))
    return snapshot


class _Walk:
    """It runs none of the user's code. A method that visits a value notes one step, and queues the value's parts."""

    def __init__(self, snapshot: Snapshot) -> None:
        self._found, self._coverage = snapshot, snapshot.coverage
        self._classes: set[int] = set()
        self._waiting: collections.deque[tuple[_Arrival, Any, _Visit]] = collections.deque()

    def start(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self._add(-1, steps.ARGS, None, "", args, self._arguments)
        self._add(-1, steps.KWARGS, None, "", kwargs, self._keywords)
        self._constant(self._found.function, "", self._visit)
        named: dict[int, tuple[dict[str, Any], dict[str, None]]] = {}
        for (identity, code), namespace in self._coverage.code.items():
            names = names_in(code)
            named.setdefault(identity, (namespace, {}))[1].update(dict.fromkeys(names.globals))
            for name in names.imports:
                for imported in (name, name.partition(".")[0], f"{namespace.get('__package__')}.{name}".rstrip(".")):
                    if module := sys.modules.get(imported):
                        self._constant(module, imported, self._visit)
        for namespace, globals_ in named.values():
            self._constant(namespace, "", functools.partial(self._globals, globals_))
        for backend in self._coverage.settings:
            self._constant(backend, backend.name, self._settings)
        # Breadth first, so that each object goes by its shortest name, and a long chain needs no deep recursion.
        while self._waiting:
            self._arrival, value, visit = self._waiting.popleft()
            visit(value)

    def _add(self, parent: int, access: Access, key: Any, label: str, value: Any, visit: _Visit) -> None:
        self._waiting.append(((parent, access, key, label), value, visit))
        self._count(1, parent, label)

    def _count(self, work: int, step: int, label: str = "") -> None:
        found = self._found
        found.work += work
        if found.work > found.most_work:
            raise DoubtError(
                f"can reach more objects than are worth checking in each call, such as {found.name(step)}{label},",
                found.line(step, self._coverage),
                "look up what it needs beforehand, or compile a larger function",
            )

    def _constant(self, value: Any, label: str, visit: _Visit) -> None:
        """Queue an object that the walk starts from, and that a later call need not look up again."""
        self._add(-1, steps.CONSTANT, value, label, value, visit)

    def _part(self, parent: int, access: Access, key: Any, label: str, visit: _Visit | None = None) -> None:
        self._add(parent, access, key, label, access.get(self._found.values[parent], key), visit or self._visit)

    def _step(self, value: Any, test: str, *expected: Any) -> int:
        """Note how the walk has arrived at a value, and what a later call must find there."""
        (parent, access, key, label), i = self._arrival, len(self._found.steps)
        if access is steps.CONSTANT:
            self._found.constants[i], key = key, label or id(key)
        self._found.steps.append(Step(parent, access, key, label, test, expected))
        self._found.values.append(value)
        return i

    def _identity(self, value: Any) -> int:
        return self._step(value, steps.IDENTITY, id(value))

    def _arguments(self, args: tuple[Any, ...]) -> None:
        i, names = self._step(args, steps.SIZE, len(args)), _parameters(self._found.function)
        for position in range(len(args)):
            self._part(i, steps.ITEM, position, names[position] if position < len(names) else f"args[{position}]")

    def _keywords(self, kwargs: dict[str, Any]) -> None:
        i = self._step(kwargs, steps.NAMED, tuple(kwargs)) if kwargs else self._step(kwargs, steps.SIZE, 0)
        for name in kwargs:
            self._part(i, steps.ITEM, name, name)

    def _globals(self, names: Collection[str], namespace: dict[str, Any]) -> None:
        i = self._step(namespace, steps.ANY)
        for name in names:
            self._part(i, steps.ITEM if name in namespace else steps.ENTRY, name, name)
        if inherited := [name for name in names if name not in namespace and name in vars(builtins)]:
            self._constant(vars(builtins), "", functools.partial(self._globals, inherited))

    def _settings(self, backend: Any) -> None:
        i = self._identity(backend)
        for name in self._coverage.settings[backend]:
            self._part(i, steps.ATTRIBUTE, name, f".{name}")

    def _visit(self, value: Any) -> None:
        cls = type(value)
        if cls is Tensor:
            i = self._step(value, steps.TENSOR)
            self._found.forms[i], self._found.tensors[i] = forms.tensor_form(value), value
            self._found.views[i] = id(value.storage), value.layout
            self._found.step_of.setdefault(id(value), i)
        elif form := forms.plain_form(value):
            self._found.forms[self._step(value, steps.PLAIN)] = form
        elif value is MISSING:
            self._identity(value)
        elif (earlier := self._found.step_of.get(id(value))) is not None:
            self._step(value, steps.SAME, earlier)
        else:
            self._found.step_of[id(value)] = i = len(self._found.steps)
            if hazard := hazard_of(value):
                self._step(value, steps.TYPE, cls)
                self._found.hazards[i] = hazard
            else:
                self._visit_holder(value, cls)

    def _visit_holder(self, value: Any, cls: type) -> None:
        if cls is FunctionType:
            self._function(value)
        elif cls in (tuple, list):
            self._items(value)
        elif cls is dict and all(type(key) is str for key in value):
            i = self._step(value, steps.NAMED, tuple(value))
            for key in self._found.steps[i].expected[0]:
                self._part(i, steps.ITEM, key, f"[{key!r}]")
        elif cls in PARTS and not is_builtin_function(value):
            i = self._step(value, steps.TYPE, cls)
            for access, key, label in PARTS[cls]:
                self._part(i, access, key, label)
        elif issubclass(cls, np.ndarray):
            self._array(value)
        elif issubclass(cls, set | frozenset) and (form := forms.data_form(value)):
            self._count(_STEPS_PER_MEMBER * len(value), i := self._step(value, steps.DATA))
            self._found.forms[i] = form
        elif issubclass(cls, ModuleType):
            self._module(value)
        elif issubclass(cls, type):
            self._identity(value)
            self._class(value)
        else:
            self._object(value, cls)

    def _items(self, items: tuple[Any, ...] | list[Any]) -> None:
        i, items = self._step(items, steps.SIZED, type(items), len(items)), tuple(items)
        for position, item in enumerate(items):
            self._add(i, steps.ITEM, position, f"[{position}]", item, self._visit)

    def _function(self, function: FunctionType) -> None:
        code, is_of_library = function.__code__, is_library(function.__globals__.get("__name__"))
        i = self._step(function, steps.CODE, code, id(code))
        if is_of_library and "__wrapped__" in vars(function):
            self._part(i, steps.ATTRIBUTE, "__wrapped__", "")
            if "registry" in vars(function):
                # `functools.singledispatch` keeps its implementations there.
                self._part(i, steps.ATTRIBUTE, "registry", "")
        elif is_of_library or code in self._coverage.ran:
            for position, name in enumerate(code.co_freevars):
                self._part(i, steps.CELL, position, name)
            for name in ("__defaults__", "__kwdefaults__"):
                if getattr(function, name) and not is_of_library:
                    self._part(i, steps.ATTRIBUTE, name, f".{name}")
        if not is_of_library and (vars(function) or code.co_name in self._coverage.names):
            self._part(i, steps.NAMESPACE, None, "", self._named_attributes)

    def _array(self, array: Any) -> None:
        is_small = array.nbytes <= _MOST_ARRAY_BYTES and not array.dtype.hasobject
        if is_small and self._coverage.has_array_values:
            self._count(array.nbytes // _BYTES_PER_STEP, i := self._step(array, steps.DATA))
            self._found.forms[i] = forms.data_form(array)
        else:
            i = self._step(array, steps.TYPE, type(array))
            self._found.hazards[i] = ARRAY_VALUES if is_small else Hazard("a large NumPy array", ARRAY_VALUES.remedy)

    def _module(self, module: ModuleType) -> None:
        i, namespace = self._identity(module), vars(module)
        if not is_library(module_name := str(namespace.get("__name__"))):
            self._part(i, steps.NAMESPACE, None, "", self._module_attributes)
            return
        # Of a library, only hazards count, and xnpy's own functions, as a user may put others in their place.
        exported = namespace.get("__all__", ()) if module_name in ("xnpy", "xnpy.nn") else ()
        for name in sorted(self._coverage.names & namespace.keys()):
            if name in exported or hazard_of(namespace[name]):
                self._part(i, steps.ATTRIBUTE, name, f".{name}")

    def _class(self, cls: type) -> None:
        for base in (*cls.__mro__, *type(cls).__mro__):
            if id(base) not in self._classes and is_model_class(base):
                self._classes.add(id(base))
                self._constant(vars(base), base.__name__, self._named_attributes)
                # Python lets only a class with a base of its own change its bases.
                if base.__bases__ != (object,):
                    self._constant(base, base.__name__, self._bases)

    def _bases(self, cls: type) -> None:
        self._part(self._step(cls, steps.ANY), steps.ATTRIBUTE, "__bases__", ".__bases__", self._identity)

    def _object(self, value: Any, cls: Any) -> None:
        anatomy = anatomy_of(cls)
        if anatomy.shows_its_state:
            i = self._step(value, steps.TYPE, cls)
        else:
            self._note_tables(i := self._identity(value), value)
            if library_of(cls) or Backend in cls.__mro__:
                return
        self._class(cls)
        if anatomy.container in MAPPINGS:
            self._part(i, steps.KEYS, anatomy.container, ".keys()", self._items)
            self._part(i, steps.VALUES, anatomy.container, ".values()", self._items)
        elif anatomy.container:
            self._part(i, steps.ITEMS, anatomy.container, "", self._items)
        takes_all = anatomy.has_unnamed_attributes or self._coverage.reflects
        for name, slot in anatomy.slots.items():
            if takes_all or name in self._coverage.names:
                self._part(i, steps.SLOT, slot, f".{name}")
        if anatomy.has_namespace:
            access = steps.HIDDEN_NAMESPACE if type(cls.__getattribute__) is FunctionType else steps.NAMESPACE
            self._part(i, access, None, "", self._all_attributes if takes_all else self._named_attributes)

    def _note_tables(self, i: int, value: Any) -> None:
        """An `lru_cache` and a captured function hold tensors to which no name leads."""
        if type(value) is CACHED_FUNCTION:
            self._part(i, steps.ATTRIBUTE, "__wrapped__", "")
            self._found.tables += _storages_in(list(steps.cached_by(value)))
            if steps.objects_cached_by(value):
                self._part(i, steps.CACHED, None, "()")
        elif type(value).__module__ == "xnpy.tensor.capture.replay":
            self._found.tables += value.outside_storages()

    def _all_attributes(self, namespace: dict[str, Any]) -> None:
        i = self._step(namespace, steps.SIZE, len(namespace))
        for name in list(namespace):
            self._part(i, steps.ITEM, name, f".{name}")

    def _named_attributes(self, namespace: dict[str, Any]) -> None:
        """The step holds every name in the namespace, since a new one may hide an attribute of a class."""
        self._used_parts(self._step(namespace, steps.SPELT, tuple(namespace)), namespace)

    def _module_attributes(self, namespace: dict[str, Any]) -> None:
        self._used_parts(self._step(namespace, steps.SIZE, len(namespace)), namespace)

    def _used_parts(self, i: int, namespace: dict[str, Any]) -> None:
        """Queue the attributes that the user's code may use."""
        coverage = self._coverage
        for name, value in list(namespace.items()):
            if str(name).startswith("__"):
                # Python calls a special method without naming it, so one counts if its code has run. That does not
                # show for a decorated one, whose code lies within the wrapper, so those always count.
                is_function = type(value) is FunctionType
                is_decorated = type(value) in PARTS or (is_function and "__wrapped__" in vars(value))
                has_run = is_function and value.__code__ in coverage.ran
                is_used = is_decorated or has_run or name == "__call__" or name in coverage.names
            else:
                is_used = coverage.reflects or name in coverage.names
            if is_used:
                self._part(i, steps.ITEM, name, f".{name}")


def _storages_in(value: Any) -> Iterator[Storage]:
    if type(value) is Tensor or type(value) is QuantizedTensor:
        yield (value if type(value) is Tensor else value.packed).storage
    for each in value if issubclass(type(value), tuple | list) else ():
        yield from _storages_in(each)


def _parameters(function: Any) -> tuple[str, ...]:
    """The names of the positional parameters, without a bound method's `self`."""
    code = getattr(inspect.unwrap(function) if type(function) is FunctionType else function, "__code__", None)
    return code.co_varnames[type(function) is MethodType : code.co_argcount] if code else ()
