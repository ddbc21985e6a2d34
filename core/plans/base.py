"""What all plans are made of."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import FrozenInstanceError
from typing import Any, Final

from xnpy.core.errors import ArgumentError, DTypeError, needs
from xnpy.core.layout import Layout, Shape
from xnpy.core.scalars import as_ints

MOST_PADDING: Final = 2**61
"""The bound on padding, so that every position in a padded axis is a 64-bit integer."""


def assign(plan: object, **fields: object) -> None:
    """Set fields while a plan is being made, although it is frozen."""
    vars(plan).update(fields)


class Plan:
    """A frozen value that compares by its fields.

    Its methods are written out, as those that a dataclass generates would slow the import, and hash anew each time.
    """

    __slots__ = ("__dict__", "_hash")
    _hash: int

    def __repr__(self) -> str:
        return f"{type(self).__name__}({', '.join(f'{name}={value!r}' for name, value in vars(self).items())})"

    def __eq__(self, other: object) -> bool:
        return type(other) is type(self) and vars(other) == vars(self)

    def __hash__(self) -> int:
        try:
            return self._hash
        except AttributeError:
            object.__setattr__(self, "_hash", hash(frozenset(vars(self).items())))
            return self._hash

    def __setattr__(self, name: str, value: object) -> None:
        raise FrozenInstanceError(f"cannot assign to {name!r}: a plan is frozen")

    def __getstate__(self) -> dict[str, Any]:
        return vars(self)


def shape_of(op: str, name: str, layout: Any, *axes: str) -> Shape:
    """The shape of an argument that must be a layout with the named axes."""
    if not isinstance(layout, Layout):
        raise DTypeError(needs(op, name, "a Layout", type(layout).__name__))
    if len(layout.shape) != len(axes):
        raise ArgumentError(needs(op, name, f"of shape ({', '.join(axes)})", layout.shape))
    return layout.shape


def per_axis(op: str, name: str, value: int | Sequence[int], rank: int, low: int) -> Shape:
    """One integer for all spatial axes, or one for each, as a tuple."""
    if type(value) is int and low <= value <= MOST_PADDING:
        return (value,) * rank
    if type(value) is tuple and len(value) == rank:
        for each in value:
            if type(each) is not int or not low <= each <= MOST_PADDING:
                break
        else:
            return value
    is_sequence = type(value) is tuple or (isinstance(value, Sequence) and not isinstance(value, str))
    values = as_ints(op, name, value if is_sequence else (value,) * rank, low)
    if len(values) != rank:
        raise ArgumentError(needs(op, name, f"one integer, or a sequence of {rank}", value))
    return values
