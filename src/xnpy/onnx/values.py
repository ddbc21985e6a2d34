"""The values in a graph: tensors on the device, and small NumPy arrays on the host, such as shapes.

An operator's annotations say where it wants each input. Beside the ones here, `Tensor` is on the device, and `Host`,
`int`, `float`, `bool`, `list[int]` and `list[float]` are on the host, for which a tensor is read back.
"""

import enum
import math
from typing import Annotated, Any, Final, TypeAlias

import numpy as np
from numpy.typing import NDArray

import xnpy
from xnpy import Backend, DType, Tensor

MOST_ON_HOST: Final = 256
"""Elements. A larger result moves to the device."""

FLOATS: Final = frozenset({xnpy.float16, xnpy.bfloat16, xnpy.float32, xnpy.float64})


class Place(enum.Enum):
    DEVICE = enum.auto()
    EXACT = enum.auto()
    EITHER = enum.auto()
    OPERAND = enum.auto()
    CHOICE = enum.auto()
    INDEX = enum.auto()
    ANYWHERE = enum.auto()


Host: TypeAlias = NDArray[Any]
Exact: TypeAlias = Annotated[Tensor[Any], Place.EXACT]
"""On the device, and not cast to the model's `dtype`."""
Array: TypeAlias = Annotated[Any, Place.EITHER]
"""NumPy arrays if all of a node's are, and else all tensors. The two libraries share the array API's names."""
Operand: TypeAlias = Annotated[Any, Place.OPERAND]
"""An `Array`, or a Python number beside a tensor of its dtype."""
Choice: TypeAlias = Annotated[Any, Place.CHOICE]
"""An `Operand` that may become the result, and so must be `narrowed` to its dtype."""
Index: TypeAlias = Annotated[Any, Place.INDEX]
"""An `Array`, or a Python integer for one of rank 0."""
Value: TypeAlias = Annotated[Any, Place.ANYWHERE]
"""Wherever it is. It may be a sequence too, which is a list of tensors."""


def namespace(*values: Operand) -> Any:
    return xnpy if Tensor in map(type, values) else np


def dtype_of(x: Array) -> DType:
    return x.dtype if isinstance(x, Tensor) else DType.from_numpy(x.dtype)


def cast(x: Array, dtype: DType) -> Array:
    return xnpy.astype(x, dtype, copy=False) if isinstance(x, Tensor) else x.astype(dtype.numpy, copy=False)


def widened(x: Array) -> Array:
    """Anything but float64 as float32."""
    return x if dtype_of(x) is xnpy.float64 else cast(x, xnpy.float32)


def distinct(x: Host) -> Host:
    """x with each broadcast axis cut to one entry."""
    return np.asarray(x[tuple(slice(None if stride else 1) for stride in x.strides)])


def narrowed(x: Host, dtype: DType) -> Host:
    """A cast in which a finite float stays finite, as a mask's -1e9 must, and an epsilon does not become 0."""
    if dtype not in FLOATS or dtype_of(x) not in FLOATS or dtype.itemsize >= x.itemsize:
        return x.astype(dtype.numpy)
    limits = xnpy.finfo(dtype)
    sizes = np.abs(x).clip(limits.smallest_normal * limits.eps, limits.max)
    return np.asarray(np.where(np.isfinite(x) & (x != 0), np.copysign(sizes, x), x), dtype.numpy)


def on_device(x: Array, device: Backend[Any], dtype: DType | None = None) -> Tensor[Any]:
    if isinstance(x, Tensor):
        return xnpy.astype(x, dtype or x.dtype, copy=False)
    frozen = np.array(narrowed(distinct(x), dtype) if dtype else distinct(x), order="C")
    # A compiled function may keep an upload only of an array that cannot change.
    frozen.flags.writeable = False
    tensor = xnpy.asarray(frozen, device=device)
    return tensor if tensor.shape == x.shape else xnpy.broadcast_to(tensor, x.shape)


def extremes(dtype: DType) -> tuple[float, float]:
    """The lowest and the highest value of a dtype."""
    if dtype is xnpy.bool:
        return False, True
    return (-math.inf, math.inf) if dtype.is_float else (xnpy.iinfo(dtype).min, xnpy.iinfo(dtype).max)


def axis_in(rank: int, axis: int) -> int:
    if not -rank <= axis < rank:
        raise xnpy.ArgumentError(f"an axis must be from {-rank} to {rank - 1}, got {axis}")
    return axis % rank


def along(x: Array, axis: int, key: int | slice) -> Array:
    return x[(*[slice(None)] * axis_in(x.ndim, axis), key)]


def spread_on(axis: int, vector: Array, rank: int) -> Array:
    """A vector in a shape that broadcasts along one axis of so many."""
    return vector.reshape((vector.size, *[1] * (rank - 1 - axis_in(rank, axis))))
