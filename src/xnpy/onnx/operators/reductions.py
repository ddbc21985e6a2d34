"""Reductions, running totals and ranking."""

import math
from collections.abc import Callable
from typing import Any, Literal, TypeAlias

import numpy as np

import xnpy
from xnpy import Tensor
from xnpy.onnx.operators.arithmetic import divide
from xnpy.onnx.table import operator
from xnpy.onnx.values import Array, along, cast, dtype_of, extremes, namespace, widened

Axes: TypeAlias = tuple[int, ...]
Reduction: TypeAlias = Callable[[Array, Axes], Array]
"""It keeps the axes."""


def _reduction(name: str, function: Reduction) -> None:
    @operator(f"Reduce{name}")
    def reduce(x: Array, axes: list[int] | None = None, *, keepdims: int = 1, noop_with_empty_axes: int = 0) -> Array:
        chosen = tuple(axes or (() if noop_with_empty_axes else range(x.ndim)))
        result = cast(function(x, chosen), dtype_of(x))
        return result if keepdims else result.squeeze(chosen)


def _sum(x: Array, axes: Axes) -> Array:
    return x.sum(axis=axes, keepdims=True)


def _mean(x: Array, axes: Axes) -> Array:
    if dtype_of(x).is_float and x.size:
        return x.mean(axis=axes, keepdims=True)
    return divide(_sum(x, axes), math.prod(x.shape[axis] for axis in axes))


def _extreme(x: Array, axes: Axes, name: Literal["max", "min"] = "max") -> Array:
    if x.size:
        return getattr(x, name)(axis=axes, keepdims=True)
    dtype = dtype_of(x)
    return np.full(_sum(x, axes).shape, extremes(dtype)[name == "min"], dtype.numpy)


def _log_sum_exp(x: Array, axes: Axes) -> Array:
    xp, x = namespace(x), widened(x)
    peak = _extreme(x, axes) if x.size else _sum(x, axes)
    peak = xp.where(xp.isfinite(peak), peak, 0.0)
    return xp.log(_sum(xp.exp(x - peak), axes)) + peak


def _squares(x: Array, axes: Axes) -> Array:
    x = widened(x) if dtype_of(x).is_float else x
    return _sum(x * x, axes)


_reduction("Sum", _sum)
_reduction("Mean", _mean)
_reduction("Max", _extreme)
_reduction("Min", lambda x, axes: _extreme(x, axes, "min"))
_reduction("Prod", lambda x, axes: x.prod(axis=axes, keepdims=True))
_reduction("SumSquare", _squares)
_reduction("L1", lambda x, axes: _sum(abs(x), axes))
_reduction("L2", lambda x, axes: namespace(x).sqrt(widened(_squares(x, axes))))
_reduction("LogSum", lambda x, axes: namespace(x).log(_sum(widened(x), axes)))
_reduction("LogSumExp", _log_sum_exp)


def _position_of(name: str, function: Callable[..., Tensor[Any]]) -> None:
    @operator(name)
    def position(x: Tensor[Any], *, axis: int = 0, keepdims: int = 1, select_last_index: int = 0) -> Tensor[Any]:
        found = function(xnpy.flip(x, axis=axis) if select_last_index else x, axis=axis, keepdims=bool(keepdims))
        return x.shape[axis] - 1 - found if select_last_index else found


_position_of("ArgMax", xnpy.argmax)
_position_of("ArgMin", xnpy.argmin)


def _running(name: str, function: str) -> None:
    @operator(name)
    def running(x: Array, axis: int, *, exclusive: int = 0, reverse: int = 0) -> Array:
        order = slice(None, None, -1 if reverse else 1)
        totals = getattr(namespace(x), function)(along(x, axis, order), axis=axis, include_initial=bool(exclusive))
        return cast(along(along(totals, axis, slice(x.shape[axis])), axis, order), dtype_of(x))


_running("CumSum", "cumulative_sum")
_running("CumProd", "cumulative_prod")


@operator("TopK", most_outputs=2)
def top_k(x: Tensor[Any], k: int, *, axis: int = -1, largest: int = 1, sorted: int = 1) -> tuple[Tensor[Any], ...]:
    """It always sorts."""
    if largest:
        return tuple(xnpy.top_k(x, k, axis=axis))
    _, positions = xnpy.top_k(-x if x.dtype.is_float else ~x, k, axis=axis)
    return xnpy.take_along_axis(x, positions, axis=axis), positions


@operator("Unique", most_outputs=4)
def unique(x: Tensor[Any], *, sorted: int = 1) -> tuple[Tensor[Any], ...]:
    values, firsts, inverse, counts = xnpy.unique_all(x.reshape((-1,)))
    if sorted:
        return values, firsts, inverse, counts
    order = xnpy.argsort(firsts)
    return values[order], firsts[order], xnpy.argsort(order)[inverse], counts[order]
