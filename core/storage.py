"""The base class of every backend's buffers."""

from __future__ import annotations

import typing
from collections.abc import Hashable
from typing import TYPE_CHECKING, Any, TypeAlias

from xnpy.core.dlpack_codes import HOST
from xnpy.core.dtypes import DType

if TYPE_CHECKING:
    from typing_extensions import TypeVar

    from xnpy.core.backend import Backend
else:

    def TypeVar(name: str, *, bound: type, default: object) -> typing.TypeVar:
        # Only checkers read the default, and typing_extensions is slow to import.
        return typing.TypeVar(name, bound=bound)


AnyBackend: TypeAlias = "Backend[Any]"


class Storage:
    """A flat buffer of `length` elements. A backend subclasses it to add its handle on the memory.

    Two storages overlap if their `space` is equal and their bytes meet, counted from `byte_offset`. Where memory has
    addresses, `space` names all of it and `byte_offset` is the address. Where it has none, as in OpenCL, each
    allocation is a space of its own.
    """

    __slots__ = (
        "__weakref__", "_accounted_at", "_is_pending", "byte_offset", "dtype", "length", "owner", "readonly", "space"
    )  # fmt: skip

    def __init__(
        self, owner: Backend[Any], dtype: DType, length: int, space: Hashable, byte_offset: int, readonly: bool = False
    ) -> None:
        self.owner = owner
        self.dtype = dtype
        self.length = length
        self.space = space
        self.byte_offset = byte_offset
        self.readonly = readonly
        # See `core.bystanders`.
        self._accounted_at, self._is_pending = 0, False

    def __len__(self) -> int:
        return self.length

    def __bool__(self) -> bool:
        # An empty buffer is still a buffer: `if bias:` must not mistake it for None.
        return True

    def __repr__(self) -> str:
        return f"<{type(self).__name__} of {self.length} {self.dtype} on {self.owner.name}>"


S = TypeVar("S", bound=Storage, default=Any)
"""A backend's storage class. It is `Any` where a backend is chosen by name, which no checker can see through."""

U = TypeVar("U", bound=Storage, default=Any)
"""The storage class of a second backend, as in a move between devices."""


def same_device(first: Backend[Any], second: Backend[Any]) -> bool:
    """Whether two backends accept each other's storage."""
    return first is second or (type(first) is type(second) and first.name == second.name)


def spans_meet(
    first: Storage, first_start: int, first_stop: int, second: Storage, second_start: int, second_stop: int
) -> bool:
    """Whether two ranges of elements share a byte."""
    first_size, second_size = first.dtype.itemsize, second.dtype.itemsize
    gap = second.byte_offset - first.byte_offset
    return (
        gap + second_start * second_size < first_stop * first_size
        and first_start * first_size < gap + second_stop * second_size
        and first_start < first_stop
        and second_start < second_stop
        and first.space == second.space
    )


def is_host(backend: AnyBackend) -> bool:
    """Whether to treat a backend as a processor and not a GPU. One that names no DLPack device counts as such."""
    return backend.dlpack_device in (None, HOST)
