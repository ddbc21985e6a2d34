"""Checks on the arguments of the array functions, so that an error names the function that the user called."""

from __future__ import annotations

from typing import Any

from xnpy.core.dtypes import DType, describe
from xnpy.core.errors import ArgumentError, AxisError, DeviceMismatchError, DTypeError, needs, type_name
from xnpy.core.layout import Shape
from xnpy.core.scalars import INT64_MAX, as_int, as_ints
from xnpy.core.storage import same_device
from xnpy.tensor.tensor import Ints as Ints
from xnpy.tensor.tensor import Tensor


def tensor(op: str, name: str, x: object, dtypes: frozenset[DType] | None = None) -> None:
    """Check that x is a tensor, and of one of `dtypes`."""
    if type(x) is not Tensor:
        raise DTypeError(needs(op, name, "a Tensor (xnpy.asarray makes one)", type_name(x)))
    if dtypes is not None and x.storage.dtype not in dtypes:
        raise DTypeError(needs(op, name, f"{describe(dtypes)} (xnpy.astype converts)", x.dtype))


def beside(op: str, name: str, x: Tensor[Any], like: Tensor[Any], dtypes: frozenset[DType] | None = None) -> None:
    """Check that x is a tensor on the device of `like`, with its dtype or else one of `dtypes`."""
    tensor(op, name, x, dtypes)
    if x.storage.owner is not like.storage.owner and not same_device(x.storage.owner, like.storage.owner):
        show = repr if x.device.name == like.device.name else lambda device: device.name
        raise DeviceMismatchError(
            needs(op, name, f"on {show(like.device)} (to_device moves it)", f"a tensor on {show(x.device)}")
        )
    if dtypes is None and x.storage.dtype is not like.storage.dtype:
        raise DTypeError(needs(op, name, f"{like.dtype} too (xnpy.astype converts)", x.dtype))


def shaped(op: str, name: str, x: Tensor[Any], shape: Shape) -> None:
    if x.layout.shape != shape:
        raise ArgumentError(needs(op, name, f"of shape {shape}", x.shape))


def least_rank(op: str, name: str, x: Tensor[Any], rank: int) -> None:
    if len(x.layout.shape) < rank:
        raise ArgumentError(needs(op, name, f"of rank {rank} or more", f"shape {x.shape}"))


def ints(op: str, name: str, value: Ints, low: int = -INT64_MAX) -> Shape:
    """One integer or a sequence of them, as a tuple."""
    return as_ints(op, name, value if type(value) is tuple or hasattr(value, "__len__") else (value,), low)


def axis_of(op: str, axis: int, rank: int) -> int:
    """An axis, counted from the end if it is negative."""
    if type(axis) is int and -rank <= axis < rank:
        return axis % rank
    if not -rank <= as_int(op, "axis", axis) < rank:
        raise AxisError(needs(op, "axis", f"an axis of a tensor of rank {rank}", axis))
    return int(axis) % rank


def axes_of(op: str, axes: Ints | None, rank: int) -> Shape:
    """Distinct axes in the order given; None means all."""
    if axes is None:
        return tuple(range(rank))
    if type(axes) is int:
        return (axis_of(op, axes, rank),)
    result = tuple([axis_of(op, axis, rank) for axis in ints(op, "axis", axes)])
    if len(set(result)) < len(result):
        raise ArgumentError(needs(op, "axis", "without repeats", axes))
    return result
