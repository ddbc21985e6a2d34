"""Putting an axis in order. All of it is stable, and NaN counts as the largest value."""

from __future__ import annotations

from xnpy.core.dtypes import COMPUTABLE, int64
from xnpy.core.layout import dense, split_at
from xnpy.core.scalars import as_flag, as_int
from xnpy.core.storage import S
from xnpy.tensor import arguments
from xnpy.tensor.tensor import Tensor, allocate, flat


def top_k(x: Tensor[S], k: int, /, *, axis: int = -1) -> tuple[Tensor[S], Tensor[S]]:
    """The `k` largest elements along `axis` in descending order, and their int64 positions.

    NaN is the largest value, and of equal elements the earlier comes first.
    """
    arguments.tensor("top_k", "x", x, COMPUTABLE)
    axis = arguments.axis_of("top_k", axis, x.ndim)
    outer, dim, inner = split_at(x.shape, axis)
    layout = dense((*x.shape[:axis], as_int("top_k", "k", k, 0, dim), *x.shape[axis + 1 :]))
    values, indices = allocate(x.device, x.dtype, layout), allocate(x.device, int64, layout)
    x.device.top_k(values.storage, indices.storage, flat(x), outer=outer, dim=dim, inner=inner, k=k)
    return values, indices


def ranked(
    op: str, x: Tensor[S], axis: int = -1, descending: bool = False, stable: bool = True
) -> tuple[Tensor[S], Tensor[S]]:
    """The sorted values, and their positions."""
    arguments.tensor(op, "x", x, COMPUTABLE)
    as_flag(op, "stable", stable)
    outer, dim, inner = split_at(x.shape, arguments.axis_of(op, axis, x.ndim))
    if as_flag(op, "descending", descending):
        return top_k(x, dim, axis=axis)
    values, indices = allocate(x.device, x.dtype, dense(x.shape)), allocate(x.device, int64, dense(x.shape))
    x.device.sort(values.storage, indices.storage, flat(x), outer=outer, dim=dim, inner=inner)
    return values, indices


def sort(x: Tensor[S], /, *, axis: int = -1, descending: bool = False, stable: bool = True) -> Tensor[S]:
    """A copy of `x` in order along `axis`. NaN is the largest value.

    Equal elements keep their order, whatever `stable` says.
    """
    return ranked("sort", x, axis, descending, stable)[0]


def argsort(x: Tensor[S], /, *, axis: int = -1, descending: bool = False, stable: bool = True) -> Tensor[S]:
    """The int64 positions that would put `x` in order along `axis`. NaN is the largest value.

    Equal elements keep their order, whatever `stable` says.
    """
    return ranked("argsort", x, axis, descending, stable)[1]
