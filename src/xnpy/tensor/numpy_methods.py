"""NumPy's methods, whose parameters differ from those of the standard's functions."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from xnpy.core.dtypes import DType
from xnpy.core.errors import ArgumentError, needs
from xnpy.tensor import arguments, casts, manipulation
from xnpy.tensor.tensor import Ints, Tensor

Function = Callable[..., Tensor]


def _spread(given: tuple[Any, ...]) -> Any:
    """Integers that came one by one, or in one sequence."""
    return given[0] if len(given) == 1 else given


def astype(x: Tensor, /, dtype: DType, *, copy: bool = True) -> Tensor:
    return casts.astype(x, dtype, copy=copy)


def reshape(x: Tensor, /, *shape: Ints, copy: bool | None = None) -> Tensor:
    return manipulation.reshape(x, _spread(shape), copy=copy)


def flatten(x: Tensor, /) -> Tensor:
    return manipulation.reshape(x, x.size, copy=True)


def ravel(x: Tensor, /) -> Tensor:
    return manipulation.reshape(x, x.size)


def transpose(x: Tensor, /, *axes: Ints) -> Tensor:
    order = _spread(axes or (None,))
    if len(axes) == 2 and x.ndim > 2:
        raise ArgumentError(needs("transpose", "axes", f"all {x.ndim} axes (swapaxes exchanges two)", axes))
    return manipulation.permute_dims(x, range(x.ndim)[::-1] if order is None else order)


def swapaxes(x: Tensor, /, axis1: int, axis2: int) -> Tensor:
    first, second = (arguments.axis_of("swapaxes", axis, x.ndim) for axis in (axis1, axis2))
    return manipulation.permute_dims(x, [{first: second, second: first}.get(axis, axis) for axis in range(x.ndim)])


def squeeze(x: Tensor, /, axis: Ints | None = None) -> Tensor:
    return manipulation.squeeze(x, [i for i, extent in enumerate(x.shape) if extent == 1] if axis is None else axis)


def along_axes(reduce: Function) -> Function:
    return lambda x, /, axis=None, *, keepdims=False: reduce(x, axis=axis, keepdims=keepdims)


def with_dtype(reduce: Function) -> Function:
    return lambda x, /, axis=None, dtype=None, *, keepdims=False: reduce(x, axis=axis, dtype=dtype, keepdims=keepdims)


def with_ddof(spread: Function) -> Function:
    return lambda x, /, axis=None, *, ddof=0, keepdims=False: spread(x, axis=axis, correction=ddof, keepdims=keepdims)


def running(scan: Function) -> Function:
    return lambda x, /, axis=None, dtype=None: scan(ravel(x) if axis is None else x, axis=axis, dtype=dtype)
