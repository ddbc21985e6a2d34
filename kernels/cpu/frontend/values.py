"""What an expression can give, and its type.

A value is a `Vec` or a `Pointer`, which exist at run time; a tuple of values; or any Python object, which is a constant
that exists only while compiling. A Python number becomes a `Vec` when it has to be stored or passed. Any other constant
that is stored or passed must be immutable, since a change to it would not follow the kernel's loops and branches.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, fields, is_dataclass
from enum import Enum
from types import ModuleType
from typing import Any, TypeAlias

from xnpy.kernels.cpu.language.pointers import Pointer
from xnpy.kernels.cpu.language.vectors import Vec, as_vec

Value: TypeAlias = Any
Part: TypeAlias = Vec | Pointer
"""What fits in one of LLVM's values."""


@dataclass(frozen=True)
class VecType:
    dtype: str
    lanes: int = 1

    def build(self, names: Iterator[str]) -> Value:
        """The value of this type whose parts have the next `names`."""
        return Vec(next(names), self.dtype, self.lanes)


@dataclass(frozen=True)
class PointerType:
    dtype: str

    def build(self, names: Iterator[str]) -> Value:
        return Pointer(next(names), self.dtype)


@dataclass(frozen=True)
class TupleType:
    kind: type[tuple[Any, ...]]
    """`tuple`, or a NamedTuple."""
    items: tuple["Type", ...]

    def build(self, names: Iterator[str]) -> Value:
        return tuple_like(self.kind, [item.build(names) for item in self.items])


@dataclass(frozen=True)
class ConstantType:
    """Each constant that is not a number is a type of its own, with no parts."""

    value: object

    def build(self, names: Iterator[str]) -> Value:
        return self.value


Type: TypeAlias = VecType | PointerType | TupleType | ConstantType


def is_number(value: Value) -> bool:
    return isinstance(value, Vec | int | float)


def is_constant(value: Value) -> bool:
    return all(map(is_constant, value)) if isinstance(value, tuple) else not isinstance(value, Part)


def is_record(kind: object) -> bool:
    """Whether it is a NamedTuple class."""
    return isinstance(kind, type) and issubclass(kind, tuple) and hasattr(kind, "_fields")


def require_immutable(value: Value) -> None:
    if isinstance(value, tuple):
        for item in value:
            require_immutable(item)
    elif not isinstance(value, Part) and not _is_immutable_constant(value):
        raise TypeError(f"a kernel cannot keep or pass this {type(value).__name__}, which can change: use a tuple")


def _is_immutable_constant(value: Value) -> bool:
    if isinstance(value, tuple):
        return all(map(_is_immutable_constant, value))
    if is_dataclass(type(value)) and value.__dataclass_params__.frozen:
        return all(_is_immutable_constant(getattr(value, field.name)) for field in fields(value))
    return callable(value) or isinstance(value, int | float | str | range | frozenset | Enum | ModuleType | None)


def tuple_like(kind: type[tuple[Any, ...]], items: Iterable[Value]) -> Value:
    return tuple.__new__(kind, items)


def type_of(value: Value) -> Type:
    if is_number(value):
        number = as_vec(value)
        return VecType(number.dtype, number.lanes)
    if isinstance(value, Pointer):
        return PointerType(value.dtype)
    if isinstance(value, tuple):
        return TupleType(type(value), tuple(map(type_of, value)))
    require_immutable(value)
    return ConstantType(value)


def parts_of(value: Value) -> list[Part]:
    """What must be stored or passed for the value, in the order in which its type's `build` takes it."""
    if is_number(value):
        return [as_vec(value)]
    if isinstance(value, tuple):
        return [part for item in value for part in parts_of(item)]
    return [value] if isinstance(value, Pointer) else []


def describe(value: Value) -> str:
    """The value's type, for an error message."""
    if isinstance(value, tuple):
        return f"({', '.join(map(describe, value))})"
    if is_number(value):
        return str(as_vec(value))
    return str(value) if isinstance(value, Pointer) else repr(value)
