"""Reading and writing by position."""

import math
from typing import Any, Literal, TypeAlias

import numpy as np

import xnpy
from xnpy import Tensor
from xnpy.onnx.table import operator
from xnpy.onnx.values import Array, Index, along, axis_in, cast, dtype_of, namespace, spread_on

Reduction: TypeAlias = Literal["none", "add"]


def _positions(x: Array, count: int) -> Array:
    return xnpy.arange(count, device=x.device) if isinstance(x, Tensor) else np.arange(count)


@operator("Slice")
def sliced(
    x: Array, starts: list[int], ends: list[int], axes: list[int] | None = None, steps: list[int] | None = None
) -> Array:
    key, count = [slice(None)] * x.ndim, len(starts)
    for axis, start, end, step in zip(axes or range(count), starts, ends, steps or [1] * count, strict=True):
        # Going backward from before the axis, Python takes nothing and ONNX the first entry.
        key[axis] = slice(max(start, -x.shape[axis]), end, step)
    return x[tuple(key)]


@operator("Gather")
def gather(x: Array, indices: Index, *, axis: int = 0) -> Array:
    if isinstance(indices, int):
        return along(x, axis, indices)
    return xnpy.take(x, indices, axis=axis) if isinstance(x, Tensor) else x.take(indices, axis)


def _reached_by(indices: Array, x: Array, axis: int) -> Array:
    """The indices may be shorter than x on the other axes."""
    axis = axis_in(x.ndim, axis)
    return x[tuple(slice(None if i == axis else n) for i, n in enumerate(indices.shape))]


@operator("GatherElements")
def gather_elements(x: Array, indices: Array, *, axis: int = 0) -> Array:
    return namespace(x).take_along_axis(_reached_by(indices, x, axis), indices, axis=axis)


def _columns(indices: Array) -> tuple[Array, ...]:
    return tuple(indices[..., i] for i in range(indices.shape[-1]))


@operator("GatherND")
def gather_nd(x: Array, indices: Array, *, batch_dims: int = 0) -> Array:
    entries = [spread_on(axis, _positions(x, x.shape[axis]), indices.ndim - 1) for axis in range(batch_dims)]
    return x[(*entries, *_columns(indices))]


@operator("ScatterElements", "Scatter")
def scatter_elements(
    x: Tensor[Any], indices: Tensor[Any], updates: Tensor[Any], *, axis: int = 0, reduction: Reduction = "none"
) -> Tensor[Any]:
    result, scatter = x.copy(), xnpy.scatter_add if reduction == "add" else xnpy.scatter_set
    scatter(_reached_by(indices, result, axis), indices, updates, axis=axis)
    return result


@operator("ScatterND")
def scatter_nd(x: Array, indices: Array, updates: Array, *, reduction: Reduction = "none") -> Array:
    result, key, depth = x.copy(), _columns(indices), indices.shape[-1]
    if not key:
        rows = updates.reshape((-1, *x.shape))
        result[...] = cast(x + rows.sum(axis=0), dtype_of(x)) if reduction == "add" else rows[-1] if len(rows) else x
    elif reduction == "none":
        result[key] = updates
    elif isinstance(x, Tensor):
        count, width = math.prod(x.shape[:depth]), math.prod(x.shape[depth:])
        rows = _positions(x, count).reshape(x.shape[:depth])[key].reshape((-1,))
        xnpy.index_add(result.reshape((count, width)), rows, updates.reshape((rows.size, width)))
    else:
        np.add.at(result, key, updates)
    return result


@operator("TensorScatter")
def update_cache(
    cache: Tensor[Any],
    update: Tensor[Any],
    starts: Tensor[Any] | None = None,
    *,
    axis: int = -2,
    mode: Literal["linear", "circular"] = "linear",
) -> Tensor[Any]:
    result, places = cache.copy(), spread_on(axis, _positions(cache, update.shape[axis]), cache.ndim)
    places = places if starts is None else places + spread_on(0, starts, cache.ndim)
    xnpy.scatter_set(result, places % cache.shape[axis] if mode == "circular" else places, update, axis=axis)
    return result


@operator("NonZero")
def nonzero(x: Array) -> Array:
    xp = namespace(x)
    found = xp.stack(xp.nonzero(x if x.ndim else x[None]))
    return found if x.ndim else found[:0]


@operator("Compress")
def compress(x: Array, condition: Array, *, axis: int | None = None) -> Array:
    return gather(x.reshape((-1,)) if axis is None else x, nonzero(condition)[0], axis=axis or 0)


@operator("OneHot", since=11)
def one_hot(indices: Tensor[Any], depth: int, values: Tensor[Any], *, axis: int = -1) -> Tensor[Any]:
    ids = xnpy.expand_dims(cast(indices, xnpy.int64), axis)
    is_hot = xnpy.where(ids < 0, ids + depth, ids) == spread_on(axis, _positions(ids, depth), ids.ndim)
    return xnpy.where(is_hot, values[1], values[0])


@operator("ReverseSequence")
def reverse_sequences(x: Tensor[Any], lengths: Tensor[Any], *, batch_axis: int = 1, time_axis: int = 0) -> Tensor[Any]:
    steps = spread_on(time_axis, _positions(x, x.shape[time_axis]), x.ndim)
    ends = spread_on(batch_axis, cast(lengths, xnpy.int64), x.ndim)
    places = xnpy.where(steps < ends, ends - 1 - steps, steps)
    return xnpy.take_along_axis(x, xnpy.broadcast_to(places, x.shape), axis=time_axis)
