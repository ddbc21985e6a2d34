"""A kernel's declaration, and the entry point that unpacks its arguments."""

import inspect
import typing
from collections.abc import Iterator, Mapping
from types import FunctionType
from typing import Annotated, Any, Final, NamedTuple

from xnpy.kernels.cpu.frontend.helpers import Helpers
from xnpy.kernels.cpu.frontend.source import Source
from xnpy.kernels.cpu.frontend.statements import Body
from xnpy.kernels.cpu.frontend.values import Value, is_record, require_immutable, tuple_like
from xnpy.kernels.cpu.language import ir
from xnpy.kernels.cpu.language.declarations import REST, Chosen, role_of
from xnpy.kernels.cpu.language.encodings import ENCODINGS
from xnpy.kernels.cpu.language.pointers import Pointer
from xnpy.kernels.cpu.language.vectors import Vec
from xnpy.kernels.cpu.signature import Signature, Slot
from xnpy.kernels.cpu.target import Target

_NUMBERS: Final = (int, bool, float)
_NUMBER_DTYPES: Final = {"int64": int, "float64": float}
_LEADING: Final = 3
"""(start, stop, scratch) come before a kernel's own parameters."""


class Translation(NamedTuple):
    ir: str
    signature: Signature
    cycles: float
    """What the kernel has said that a work item `costs`."""


def translate(function: FunctionType, choices: Mapping[str, object], target: Target, symbol: str) -> Translation:
    """The kernel as `void symbol(block, start, stop, scratch)`.

    `choices` holds the kernel's constants and its `Chosen` dtypes, by name.
    """
    source = Source(function)
    try:
        declaration = _Declaration(function, choices)
        signature = declaration.signature()
    except (NameError, TypeError) as error:
        raise source.refusal(str(error)) from None
    module = ir.Module(target)
    helpers = Helpers(module)
    with ir.writing(module) as entry:
        block, scratch = Pointer(entry.new_name(), "int64"), Pointer(entry.new_name(), "uint8")
        start, stop = Vec(entry.new_name(), "int64"), Vec(entry.new_name(), "int64")
        result = Body(source, helpers.call).translate([start, stop, scratch, *declaration.unpack(block)])
    if result is not None:
        raise source.refusal("a kernel cannot return a value")
    helpers.define()
    entry.define(f"void @{symbol}({block.typed}, {start.typed}, {stop.typed}, {scratch.typed})")
    return Translation(str(module), signature, module.cycles)


class _Declaration:
    """A kernel's own parameters, sorted by what their annotations say."""

    def __init__(self, function: FunctionType, choices: Mapping[str, object]) -> None:
        if role_of(function) != "kernel":
            raise TypeError(f"`{function.__name__}` is not marked @kernel")
        self._names = list(inspect.signature(function).parameters)[_LEADING:]
        self._choices, self._unused = choices, set(choices)
        self._constants: dict[str, object] = {}
        self._addresses: dict[str, str] = {}
        self._numbers: dict[str, Any] = {}
        self._rest: str | None = None
        annotations = typing.get_type_hints(function, include_extras=True)
        for name in self._names:
            if name not in annotations:
                raise TypeError(f"the parameter `{name}` needs an annotation")
            self._declare(name, annotations[name])
        if self._unused:
            raise TypeError(f"the kernel has no choice named `{min(self._unused)}`")

    def _choice(self, name: str) -> Any:
        if name not in self._choices:
            raise TypeError(f"the kernel needs a choice of `{name}`")
        self._unused.discard(name)
        require_immutable(self._choices[name])
        return self._choices[name]

    def _declare(self, name: str, annotation: Any) -> None:
        if typing.get_origin(annotation) is Annotated:
            base, detail = typing.get_args(annotation)
            dtype = self._choice(detail.name) if isinstance(detail, Chosen) else detail
            if dtype not in (_NUMBER_DTYPES if base is not Pointer else (*ENCODINGS, REST)):
                raise TypeError(f"{dtype!r} is not a dtype that `{name}` can have")
            if base is not Pointer:
                self._numbers[name] = _NUMBER_DTYPES[dtype]
            elif detail != REST:
                self._addresses[name] = dtype
            elif name == self._names[-1]:
                self._rest = name
            else:
                raise TypeError(f"`{name}` is a Rest, so it must be the last parameter")
        elif annotation is Pointer:
            raise TypeError(f"the pointer `{name}` needs a dtype: annotate it with Data, Int64s or the like")
        elif annotation in _NUMBERS or _members(annotation):
            self._numbers[name] = annotation
        else:
            self._constants[name] = self._choice(name)

    def signature(self) -> Signature:
        slots = [slot for name, annotation in self._numbers.items() for slot in _slots(name, annotation)]
        return Signature(tuple(self._addresses), tuple(slots), self._rest)

    def unpack(self, block: Pointer) -> list[Value]:
        """Emit the loads of the arguments, in the order in which `Signature` lays them out."""
        values, reader = dict(self._constants), _Reader(block)
        for name, dtype in self._addresses.items():
            values[name] = Pointer(ir.compute(f"load ptr, {reader.take().typed}, align 1"), dtype)
        for name, annotation in self._numbers.items():
            values[name] = reader.load(annotation)
        if self._rest:
            values[self._rest] = reader.take()
        return [values[name] for name in self._names]


class _Reader:
    """Takes a block's 8-byte slots, one after another."""

    def __init__(self, block: Pointer) -> None:
        self._block, self._taken = block, 0

    def take(self) -> Pointer:
        self._taken += 1
        return self._block + (self._taken - 1)

    def load(self, annotation: Any) -> Value:
        if members := _members(annotation):
            return tuple_like(typing.get_origin(annotation) or annotation, map(self.load, members.values()))
        number = self.take().viewed("float64" if annotation is float else "int64").read(1)
        return number.to("mask") if annotation is bool else number


def _members(annotation: Any) -> dict[str, Any]:
    """The annotations inside a tuple or a record, by the Python syntax that picks each. Empty for any other."""
    if typing.get_origin(annotation) is tuple:
        return {f"[{position}]": item for position, item in enumerate(typing.get_args(annotation))}
    if is_record(annotation):
        return {f".{field}": item for field, item in typing.get_type_hints(annotation).items()}
    return {}


def _slots(parameter: str, annotation: Any, path: str = "") -> Iterator[Slot]:
    if annotation in _NUMBERS:
        yield Slot(parameter, path, annotation is float)
    elif members := _members(annotation):
        for pick, member in members.items():
            yield from _slots(parameter, member, path + pick)
    else:
        raise TypeError(f"`{parameter}{path}` must be a number, or a fixed count of them")
