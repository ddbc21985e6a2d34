"""Building what the function returns: new tensors, views of older ones, and the objects around them."""

import collections
import enum
import operator
import weakref
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any, Final, TypeAlias

from xnpy.core.backend import Backend
from xnpy.core.graph.graph import Value
from xnpy.core.layout import Layout
from xnpy.core.storage import Storage
from xnpy.tensor.compile import forms, steps
from xnpy.tensor.compile.doubt import DoubtError
from xnpy.tensor.compile.recorder import Recorder
from xnpy.tensor.compile.snapshot import Snapshot
from xnpy.tensor.reflection import library_of, location, slots_of
from xnpy.tensor.results import Builder, container_builder
from xnpy.tensor.tensor import Tensor, wrap

Finder: TypeAlias = Callable[[tuple[Any, ...], dict[str, Any]], Any]
"""Takes a call's arguments, and gives something that was there before the call, or a view of it."""

_BASES: Final[tuple[Any, ...]] = (collections.OrderedDict, dict, list, tuple, SimpleNamespace, object)


def _finder(snapshot: Snapshot, i: int) -> Finder:
    root, *route = steps.route(snapshot.steps, i)
    constant, moves = (
        snapshot.constants.get(root),
        [(snapshot.steps[j].access.get, snapshot.steps[j].key) for j in route],
    )
    start = snapshot.steps[root].access

    def find(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        value = args if start is steps.ARGS else kwargs if start is steps.KWARGS else constant
        for get, key in moves:
            value = get(value, key)
        return value

    return find


def _view_finder(find: Finder, layout: Layout) -> Finder:
    """`layout` counts from the lowest element of the tensor that is found."""

    def find_view(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Tensor[Any]:
        x = find(args, kwargs)
        return wrap(x.storage, layout._shifted(x.layout.start))

    return find_view


class Results:
    """Adds the new tensors in a result to the recorder's outputs.

    A builder's parts are those outputs, followed by what each finder finds, from the last to the first.
    """

    def __init__(self, snapshot: Snapshot, recorder: Recorder) -> None:
        self._snapshot, self._recorder = snapshot, recorder
        self.finders: list[Finder] = []
        self.tables: list[Storage] = []
        self._tensors: list[Tensor[Any]] = []
        """The tensors in the result that the function has made."""
        self._builders: dict[int, Builder] = {}
        self._containers: set[int] = set()

    def builder_for(self, result: Any) -> Builder:
        if forms.plain_form(result):
            return lambda parts: result
        if builder := self._builders.get(id(result)):
            return builder
        if (step := self._snapshot.step_of.get(id(result))) is not None:
            return self._builders.setdefault(id(result), self._found_by(_finder(self._snapshot, step)))
        if type(result) is Tensor:
            return self._builders.setdefault(id(result), self._tensor(result))
        if isinstance(result, type | enum.Enum) or Backend in type(result).__mro__:
            return lambda parts: result
        if id(result) in self._containers and not isinstance(result, tuple):
            raise self._doubt(f"one {type(result).__name__} twice")
        self._containers.add(id(result))
        is_container = library_of(type(result)) or (not hasattr(result, "__dict__") and hasattr(result, "_make"))
        return (is_container and container_builder(result, self.builder_for)) or self._object(result)

    def take_parts(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Any]:
        """The parts for this call's own result. Each new tensor is replaced by an untracked one on the same memory."""
        tensors, self._tensors = self._tensors, []
        return [
            *(wrap(self._recorder.untracked(x.storage), x.layout) for x in tensors),
            *(find(args, kwargs) for find in self.finders),
        ]

    def _doubt(self, what: str) -> DoubtError:
        remedy = "return tensors and plain values, in tuples, lists, dicts or dataclasses"
        return DoubtError(f"returns {what}, which a replay cannot make,", location(self._snapshot.function), remedy)

    def _found_by(self, finder: Finder) -> Builder:
        self.finders.insert(0, finder)
        return operator.itemgetter(-len(self.finders))

    def _tensor(self, x: Tensor[Any]) -> Builder:
        recorder, storage, layout = self._recorder, x.storage, x.layout
        if recorder.has_made(storage) or not layout.size:
            if storage.owner is not recorder.backend or storage.readonly:
                raise self._doubt("a tensor that is read-only or of a second backend")
            recorder.add_output(storage, layout)
            value = recorder.outputs[-1]
            recorder.outputs[-1] = Value(value.buffer, layout._shifted(value.offset) if layout.size else layout)
            self._tensors.append(x)
            return operator.itemgetter(len(self._tensors) - 1)
        _, source = recorder.source_of(storage, layout)
        if storage.owner is not source.storage.owner:
            raise self._doubt("a view for a second backend")
        layout = layout._shifted((storage.byte_offset - source.span[1]) // storage.dtype.itemsize)
        if source.step is not None:
            return self._found_by(_view_finder(_finder(self._snapshot, source.step), layout))
        table: Callable[[], Any] = weakref.ref(source.storage)
        self.tables.append(source.storage)
        return self._found_by(lambda args, kwargs: wrap(table(), layout))

    def _object(self, result: Any) -> Builder:
        """An object whose state is all in its items and attributes. Its `__init__` does not run again."""
        cls = type(result)
        base = next(each for each in _BASES if issubclass(cls, each))
        others = {each.__module__ for each in cls.__mro__ if each not in base.__mro__ and library_of(each)}
        if hasattr(cls, "__del__") or any(not name.startswith(("abc", "typing", "xnpy.nn")) for name in others):
            raise self._doubt(f"a {cls.__name__}")
        if cls is object:
            raise self._doubt("a bare object")
        is_mapping = issubclass(base, dict)
        entries = (
            dict(base.items(result)) if is_mapping else list(base.__iter__(result)) if base in (list, tuple) else []
        )
        items = container_builder(entries, self.builder_for)
        attributes = container_builder(dict(getattr(result, "__dict__", {})), self.builder_for)
        values = ((slot, steps.SLOT.get(result, slot)) for _, slot in slots_of(cls))
        slots = [(slot, self.builder_for(value)) for slot, value in values if value is not steps.MISSING]
        assert items and attributes

        def build(parts: Any) -> Any:
            made = tuple.__new__(cls, items(parts)) if base is tuple else base.__new__(cls)
            if base is list:
                list.extend(made, items(parts))
            for key, value in items(parts).items() if is_mapping else ():
                base.__setitem__(made, key, value)
            if named := attributes(parts):
                vars(made).update(named)
            for slot, builder in slots:
                slot.__set__(made, builder(parts))
            return made

        return build
