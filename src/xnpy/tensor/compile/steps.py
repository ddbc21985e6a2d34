"""The steps that lead from a call to all that its signature covers.

Each is written as Python source. A walk evaluates them one by one, and a reader joins them into one function.
"""

import functools
import gc
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, Final, NamedTuple

from xnpy.tensor.compile.forms import data_form, plain_form
from xnpy.tensor.reflection import is_model_class
from xnpy.tensor.tensor import Tensor

MISSING: Final = object()


def cached_by(function: Any) -> Iterator[Any]:
    """The results in an `lru_cache`, among other objects. Only the garbage collector can list them."""
    is_bounded = function.cache_info().maxsize is not None
    for each in gc.get_referents(function):
        if type(each) is not dict:
            yield each
        elif each is not vars(function):
            # An unbounded cache has its results in its dict. A bounded one has links there, and the results beside it.
            values = list(each.values())
            if not is_bounded:
                yield from values
            elif values and type(values[0]).__name__ != "_lru_list_elem":
                yield each


def objects_cached_by(function: Any) -> list[Any]:
    """The results in an `lru_cache` that may have state, such as a model. They are sorted, as a hit reorders them."""
    return sorted((each for each in cached_by(function) if type(each) is dict or is_model_class(type(each))), key=id)


def _cell(function: Any, index: int) -> object:
    try:
        return function.__closure__[index].cell_contents
    except ValueError:
        return MISSING


def _slot(holder: object, slot: Any) -> object:
    try:
        return slot.__get__(holder)
    except AttributeError:
        return MISSING


HELPERS: Final[dict[str, Any]] = {
    "MISSING": MISSING, "Tensor": Tensor, "cell": _cell, "slot": _slot, "objects_cached_by": objects_cached_by,
    "plain_form": plain_form, "data_form": data_form,
}  # fmt: skip
"""What the sources may name."""


class Access:
    """How to get from `{holder}` to one of its parts, by `{key}`."""

    def __init__(self, source: str) -> None:
        self.source = source

    @functools.cached_property
    def get(self) -> Callable[[Any, Any], Any]:
        getter: Callable[[Any, Any], Any] = eval(
            "lambda holder, key: " + self.source.format(holder="holder", key="key"), dict(HELPERS)
        )
        return getter


ARGS, KWARGS, CONSTANT = Access("args"), Access("kwargs"), Access("{key}")
ITEM, ENTRY = Access("{holder}[{key}]"), Access("{holder}.get({key}, MISSING)")
ATTRIBUTE, CELL, SLOT = (
    Access("getattr({holder}, {key})"),
    Access("cell({holder}, {key})"),
    Access("slot({holder}, {key})"),
)
NAMESPACE, HIDDEN_NAMESPACE = Access("{holder}.__dict__"), Access("object.__getattribute__({holder}, '__dict__')")
ITEMS, KEYS, VALUES = (Access(f"[*{{key}}.{method}({{holder}})]") for method in ("__iter__", "keys", "values"))
"""These take the builtin class as their key, so that a subclass's own methods do not run."""
REFERENT, CONTEXT, CACHED = Access("{holder}()"), Access("{holder}.get(MISSING)"), Access("objects_cached_by({holder})")

# What must hold of a `{value}`. The first three are leaves, whose forms are no part of the structure.
TENSOR, PLAIN, DATA = "tensor", "plain", "data"
ANY: Final = ""
TYPE: Final = "type({value}) is {0}"
SIZED: Final = "type({value}) is {0} and len({value}) == {1}"
NAMED: Final = "type({value}) is dict and tuple({value}) == {0}"
SIZE: Final = "len({value}) == {0}"
SPELT: Final = "tuple({value}) == {0}"
CODE: Final = "{value}.__code__ is {0}"
IDENTITY: Final = "id({value}) == {0}"
SAME: Final = "{value} is v{0}"
"""The object that an earlier step has reached."""


class Step(NamedTuple):
    parent: int
    """The step that gives the holder, or -1."""
    access: Access
    key: Hashable
    """A constant is held beside the steps, and this is its id."""
    label: str
    """How a message spells the step: a variable's name, ".weight" or "[0]"."""
    test: str
    expected: tuple[Any, ...]


def route(structure: Sequence[Step], i: int) -> list[int]:
    """The steps that lead to this one, and itself."""
    found = []
    while i >= 0:
        found.append(i)
        i = structure[i].parent
    return found[::-1]


def name(structure: Sequence[Step], i: int) -> str:
    """What a step reaches, as the function's code spells it."""
    spelt = ""
    for step in map(structure.__getitem__, route(structure, i)):
        spelt = step.label if step.access is CELL else spelt + step.label
    return spelt.removeprefix(".") or "the function"


def words(structure: Sequence[Step], i: int) -> list[str]:
    """The attributes and variables on the way to a step, from the last to the first, without an argument's name."""
    on_the_way = map(structure.__getitem__, reversed(route(structure, i)))
    labels = (step.label.removeprefix(".") for step in on_the_way if step.parent > 1 and step.key != "__self__")
    return [label for label in labels if label.isidentifier() and not label.startswith("__")]
