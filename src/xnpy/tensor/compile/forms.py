"""What a signature holds of each tensor and plain value. Two are alike if their forms are equal."""

import enum
import struct
from collections.abc import Iterable, Sequence
from typing import Any, Final, NamedTuple, TypeAlias

import numpy as np

from xnpy.core.dtypes import DType
from xnpy.core.layout import Layout, Shape
from xnpy.core.spans import Span, clusters, span_of
from xnpy.tensor.reflection import library_of
from xnpy.tensor.tensor import Tensor

ALIGNMENT: Final = 16

_BY_EQUALITY: Final = frozenset({type(None), bool, int, str, bytes, type(...), DType, Layout})
_bits: Final = struct.Struct("d").pack


class TensorForm(NamedTuple):
    dtype: DType
    backend_id: int
    shape: Shape
    strides: Shape
    misalignment: int
    readonly: bool


def tensor_form(x: Tensor[Any]) -> TensorForm:
    storage, layout = x.storage, x.layout
    misalignment = (storage.byte_offset + layout.start * storage.dtype.itemsize) % ALIGNMENT
    return TensorForm(storage.dtype, id(storage.owner), layout.shape, layout.strides, misalignment, storage.readonly)


def plain_form(value: Any) -> tuple[Any, ...] | None:
    """The type and bits of a value that cannot change, or None for any other."""
    cls = type(value)
    if cls in _BY_EQUALITY:
        return cls, value
    if cls is float:
        return cls, _bits(value)
    if cls is tuple or cls is frozenset:
        forms = [plain_form(each) for each in value]
        return None if None in forms else (cls, *forms)
    if cls is slice or cls is range:
        return (bounds := plain_form((value.start, value.stop, value.step))) and (cls, bounds)
    if cls is complex:
        return cls, _bits(value.real), _bits(value.imag)
    # A member of the user's enum may have attributes and methods, as any other object.
    if issubclass(cls, enum.Enum | np.dtype) and library_of(cls):
        return cls, value
    if issubclass(cls, np.generic) and cls is not np.void:
        return cls, value.tobytes()
    if cls.__module__ in ("decimal", "fractions", "datetime") or cls.__module__.startswith("pathlib"):
        return cls, repr(value)
    return None


def data_form(value: Any) -> tuple[Any, ...] | None:
    """The contents of a NumPy array or of a set of plain values, as they are now."""
    if issubclass(type(value), np.ndarray):
        return type(value), value.dtype, value.shape, value.tobytes()
    is_set = issubclass(type(value), set | frozenset)
    return (type(value), members) if is_set and (members := plain_form(tuple(value))) else None


def span(x: Tensor[Any]) -> Span:
    return span_of(x.storage, x.layout.start, x.layout.stop)


class Overlap(NamedTuple):
    """A tensor that shares memory with others. Tensors are named by their steps in the walk."""

    step: int
    first: int
    """The one of them that starts lowest."""
    distance: int
    """In bytes, from that one."""
    same_as: int
    """The first that is the very same object, since a function may ask `key is query`."""


Overlaps: TypeAlias = frozenset[Overlap]


def overlaps(steps: Iterable[int], tensors: Sequence[Tensor[Any]]) -> Overlaps:
    numbers, spans, found = list(steps), list(map(span, tensors)), list[Overlap]()
    for group in clusters(spans):
        first, objects = group[0], dict[int, int]()
        for i in group if len(group) > 1 else ():
            same_as = objects.setdefault(id(tensors[i]), numbers[i])
            found.append(Overlap(numbers[i], numbers[first], spans[i][1] - spans[first][1], same_as))
    return frozenset(found)
