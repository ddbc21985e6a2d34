"""Putting an axis in order. All of it is stable, and NaN counts as the largest value."""

from __future__ import annotations

import functools

from xnpy.core.dtypes import COMPUTABLE, int64
from xnpy.core.layout import CACHE_SIZE, Layout, dense, split_at
from xnpy.core.programs import formulas
from xnpy.core.scalars import as_flag, as_int
from xnpy.core.storage import S
from xnpy.tensor import arguments
from xnpy.tensor.composed import evaluate
from xnpy.tensor.tensor import Tensor, allocate, flat, wrap


def top_k(x: Tensor[S], k: int, /, *, axis: int = -1) -> tuple[Tensor[S], Tensor[S]]:
    """The k largest along an axis and their int64 positions: NaN first, then descending, the earlier of a tie first."""
    arguments.tensor("top_k", "x", x, COMPUTABLE)
    axis = arguments.axis_of("top_k", axis, x.ndim)
    outer, dim, inner = split_at(x.shape, axis)
    layout = dense((*x.shape[:axis], as_int("top_k", "k", k, 0, dim), *x.shape[axis + 1 :]))
    values, indices = allocate(x.device, x.dtype, layout), allocate(x.device, int64, layout)
    x.device.top_k(values.storage, indices.storage, flat(x), outer=outer, dim=dim, inner=inner, k=k)
    return values, indices


@functools.lru_cache(maxsize=CACHE_SIZE)
def _backward(layout: Layout, axis: int) -> Layout:
    extent = layout.shape[axis]
    return layout.narrow(axis, extent - 1, extent, -1) if extent else layout


def _reversed(x: Tensor[S], axis: int) -> Tensor[S]:
    return wrap(x.storage, _backward(x.layout, int(axis) % x.ndim))


def _ranked(op: str, x: Tensor[S], axis: int, descending: bool, stable: bool) -> tuple[Tensor[S], Tensor[S]]:
    """`top_k` of a whole axis. For an ascending order it is reversed first, so that ties are in order read backward."""
    arguments.tensor(op, "x", x, COMPUTABLE)
    as_flag(op, "stable", stable)
    extent = x.shape[arguments.axis_of(op, axis, x.ndim)]
    return top_k(x if as_flag(op, "descending", descending) else _reversed(x, axis), extent, axis=axis)


def sort(x: Tensor[S], /, *, axis: int = -1, descending: bool = False, stable: bool = True) -> Tensor[S]:
    """The values in order along an axis. Equal ones keep their order, whatever `stable` says."""
    values, _ = _ranked("sort", x, axis, descending, stable)
    return values if descending else _reversed(values, axis).copy()


def argsort(x: Tensor[S], /, *, axis: int = -1, descending: bool = False, stable: bool = True) -> Tensor[S]:
    """The int64 positions that `sort` takes its values from."""
    _, positions = _ranked("argsort", x, axis, descending, stable)
    if descending:
        return positions
    return evaluate("argsort", formulas.applied, max(x.shape[axis] - 1, 0), _reversed(positions, axis), "sub")
