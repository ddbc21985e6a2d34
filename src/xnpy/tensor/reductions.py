"""Functions along one axis, several, or all."""

from __future__ import annotations

import builtins
import functools
import math
from collections.abc import Callable

from xnpy.core.dtypes import COMPUTABLE, FLOATS, UNSIGNED, DType, bool_, int64, uint64
from xnpy.core.errors import ArgumentError, needs
from xnpy.core.layout import CACHE_SIZE, Layout, Shape, dense, split_at
from xnpy.core.programs import formulas
from xnpy.core.scalars import as_float, as_int, as_size
from xnpy.core.storage import S
from xnpy.tensor import arguments
from xnpy.tensor.arguments import Ints
from xnpy.tensor.casts import astype
from xnpy.tensor.composed import Formula, evaluate, first_along
from xnpy.tensor.creation import full
from xnpy.tensor.manipulation import concat, narrow, permute_dims, reshape
from xnpy.tensor.tensor import Tensor, allocate, flat, wrap


@functools.lru_cache(maxsize=CACHE_SIZE)
def _route(shape: Shape, axes: Shape, keepdims: bool) -> tuple[Layout, Shape | None, int, int, int]:
    """The result's layout, the order that makes the axes adjacent if they are not, and outer, dim and inner."""
    kept = [each for each in range(len(shape)) if each not in axes]
    result = dense(tuple(1 if each in axes else shape[each] for each in (range(len(shape)) if keepdims else kept)))
    dim, axes = math.prod(shape[each] for each in axes), tuple(sorted(axes))
    if axes and axes[-1] - axes[0] == len(axes) - 1:
        return result, None, math.prod(shape[: axes[0]]), dim, math.prod(shape[axes[-1] + 1 :])
    # The reduced axes move to the end and merge. Reducing them one by one would round a half type several times.
    return result, (*kept, *axes), result.size, dim, 1


@functools.lru_cache(maxsize=CACHE_SIZE)
def _in_memory_order(layout: Layout, axes: Shape) -> tuple[Layout, Layout, int, int, int] | None:
    """How to reduce a permuted x without a copy: its layout in memory order, the result's, and outer, dim and inner.

    None if x is not contiguous in that order, or if the reduced axes are not adjacent in it.
    """
    order = sorted(range(len(layout.shape)), key=lambda axis: -layout.strides[axis])
    turned, back = layout.permute(order), list(map(order.index, range(len(order))))
    result, reordering, outer, dim, inner = _route(turned.shape, tuple([back[axis] for axis in axes]), True)
    return (turned, result.permute(back), outer, dim, inner) if turned.is_contiguous and not reordering else None


def _dtype_of_sum(terms: S) -> DType:
    return uint64 if terms.dtype in UNSIGNED and uint64 in terms.owner.dtypes else terms.dtype.summed


def _reduce(op: str, x: Tensor[S], axis: Ints | None, keepdims: bool) -> Tensor[S]:
    arguments.tensor(op, "x", x, FLOATS if op == "mean" else COMPUTABLE)
    backend, shape = x.storage.owner, x.layout.shape
    axes = arguments.axes_of(op, axis, len(shape))
    layout, order, outer, dim, inner = _route(shape, axes, bool(keepdims))
    if dim == 0 and op not in ("sum", "prod", "mean"):
        raise ArgumentError(needs(op, "x", "not empty along the axes that are reduced", f"shape {shape}"))
    results = layout
    # argmax and argmin over several axes count positions in row-major order, so those axes must keep their order.
    may_turn = not x.layout.is_contiguous and (len(axes) == 1 or not op.startswith("arg"))
    if may_turn and (turned := _in_memory_order(x.layout, axes)):
        # x is reduced where it lies. Reordering the result afterwards costs less than copying x.
        terms, results, outer, dim, inner = turned
        x = wrap(x.storage, terms)
    elif order is not None:
        x = permute_dims(x, order)
    dtype = _dtype_of_sum(x.storage) if op in ("sum", "prod") else int64 if op.startswith("arg") else x.storage.dtype
    dst = backend.alloc_uninit(dtype, count=layout.size)
    method: Callable[..., None] = getattr(backend, f"reduce_{op}")
    method(dst, flat(x), outer=outer, dim=dim, inner=inner)
    return wrap(dst if results.is_contiguous else wrap(dst, results).copy().storage, layout)


def _in_dtype(total: Callable[[Tensor[S]], Tensor[S]], x: Tensor[S], dtype: DType | None) -> Tensor[S]:
    return total(x) if dtype is None else astype(total(astype(x, dtype, copy=False)), dtype, copy=False)


def sum(x: Tensor[S], /, *, axis: Ints | None = None, dtype: DType | None = None, keepdims: bool = False) -> Tensor[S]:
    """The sum along one axis, several, or by default all. `keepdims` keeps those axes with length 1.

    Floats keep their dtype. Integers and bool give int64, but unsigned integers give uint64 on a backend that has it.
    With `dtype`, `x` is converted first, and the result has that dtype.
    """
    return _in_dtype(lambda terms: _reduce("sum", terms, axis, keepdims), x, dtype)


def prod(x: Tensor[S], /, *, axis: Ints | None = None, dtype: DType | None = None, keepdims: bool = False) -> Tensor[S]:
    """The product along one axis, several, or by default all. `keepdims` keeps those axes with length 1.

    The dtypes are those of `sum`. The factors may be grouped in any way.
    """
    return _in_dtype(lambda factors: _reduce("prod", factors, axis, keepdims), x, dtype)


def count_nonzero(x: Tensor[S], /, *, axis: Ints | None = None, keepdims: bool = False) -> Tensor[S]:
    """How many elements are not 0 along one axis, several, or by default all, as int64."""
    arguments.tensor("count_nonzero", "x", x, COMPUTABLE)
    return sum(astype(x, bool_, copy=False), axis=arguments.axes_of("count_nonzero", axis, x.ndim), keepdims=keepdims)


def mean(x: Tensor[S], /, *, axis: Ints | None = None, keepdims: bool = False) -> Tensor[S]:
    """The mean of floats along one axis, several, or by default all. `keepdims` keeps those axes with length 1."""
    return _reduce("mean", x, axis, keepdims)


def max(x: Tensor[S], /, *, axis: Ints | None = None, keepdims: bool = False) -> Tensor[S]:
    """The largest element along one axis, several, or by default all. It is NaN if any of them is."""
    return _reduce("max", x, axis, keepdims)


def min(x: Tensor[S], /, *, axis: Ints | None = None, keepdims: bool = False) -> Tensor[S]:
    """The smallest element along one axis, several, or by default all. It is NaN if any of them is."""
    return _reduce("min", x, axis, keepdims)


def argmax(x: Tensor[S], /, *, axis: int | None = None, keepdims: bool = False) -> Tensor[S]:
    """The int64 position of the largest element along `axis`, or by default in the flattened tensor.

    It is that of the first NaN if there is one, and of the first in a tie.
    """
    return _reduce("argmax", x, axis if axis is None else as_int("argmax", "axis", axis), keepdims)


def argmin(x: Tensor[S], /, *, axis: int | None = None, keepdims: bool = False) -> Tensor[S]:
    """The int64 position of the smallest element along `axis`, or by default in the flattened tensor.

    It is that of the first NaN if there is one, and of the first in a tie.
    """
    return _reduce("argmin", x, axis if axis is None else as_int("argmin", "axis", axis), keepdims)


def any(x: Tensor[S], /, *, axis: Ints | None = None, keepdims: bool = False) -> Tensor[S]:
    """Whether any element is true or not 0, along one axis, several, or by default all."""
    arguments.tensor("any", "x", x, COMPUTABLE)
    return count_nonzero(x, axis=arguments.axes_of("any", axis, x.ndim), keepdims=keepdims) != 0


def all(x: Tensor[S], /, *, axis: Ints | None = None, keepdims: bool = False) -> Tensor[S]:
    """Whether every element is true or not 0, along one axis, several, or by default all."""
    arguments.tensor("all", "x", x, COMPUTABLE)
    return sum(x == 0, axis=arguments.axes_of("all", axis, x.ndim), keepdims=keepdims) == 0


def _spread(op: str, formula: Formula, x: Tensor[S], axis: Ints | None, correction: float, keepdims: bool) -> Tensor[S]:
    arguments.tensor(op, "x", x, FLOATS)
    axes = arguments.axes_of(op, axis, len(x.layout.shape))
    layout, _, _, count, _ = _route(x.layout.shape, axes, bool(keepdims))
    freedom = builtins.max(count - as_float(op, "correction", correction), 0)
    if not count:
        return wrap(x.device.cst(x.dtype, value=0 if freedom else math.nan, count=layout.size), layout)
    if not axes:
        x, axes = reshape(x, (x.size, 1)), (1,)
    return wrap(
        evaluate(op, formula, x, first_along(x, axes), count, freedom, along=axes, per_row=True).storage, layout
    )


def var(x: Tensor[S], /, *, axis: Ints | None = None, correction: float = 0.0, keepdims: bool = False) -> Tensor[S]:
    """The variance of floats along one axis, several, or by default all.

    The squared distances from the mean are summed, and divided by their count less `correction`.
    """
    return _spread("var", formulas.var, x, axis, correction, keepdims)


def std(x: Tensor[S], /, *, axis: Ints | None = None, correction: float = 0.0, keepdims: bool = False) -> Tensor[S]:
    """The standard deviation of floats along one axis, several, or by default all: the square root of `var`.

    The squared distances from the mean are divided by their count less `correction`.
    """
    return _spread("std", formulas.std, x, axis, correction, keepdims)


def _running(op: str, x: Tensor[S], axis: int | None, dtype: DType | None, initial: int | None) -> Tensor[S]:
    arguments.tensor(op, "x", x)
    if axis is None and x.ndim > 1:
        raise ArgumentError(needs(op, "axis", f"given for shape {x.shape}", axis))
    x = x if x.ndim else reshape(x, 1)
    along = arguments.axis_of(op, axis or 0, x.ndim)
    outer, dim, inner = split_at(x.shape, along)

    def scan(terms: Tensor[S]) -> Tensor[S]:
        arguments.tensor(op, "x", terms, COMPUTABLE)
        totals = allocate(x.device, _dtype_of_sum(terms.storage), dense(x.shape))
        getattr(x.device, op)(totals.storage, flat(terms), outer=outer, dim=dim, inner=inner)
        return totals

    result = _in_dtype(scan, x, dtype)
    if initial is None:
        return result
    first = full((*x.shape[:along], 1, *x.shape[along + 1 :]), initial, dtype=result.dtype, device=x.device)
    return concat([first, result], axis=along)


def cumulative_sum(
    x: Tensor[S], /, *, axis: int | None = None, dtype: DType | None = None, include_initial: bool = False
) -> Tensor[S]:
    """The running sums along `axis`, which may be left out for a vector.

    The dtypes are those of `sum`. `include_initial` puts a 0 first, which makes the axis one longer.
    """
    return _running("cumulative_sum", x, axis, dtype, 0 if include_initial else None)


def cumulative_prod(
    x: Tensor[S], /, *, axis: int | None = None, dtype: DType | None = None, include_initial: bool = False
) -> Tensor[S]:
    """The running products along `axis`, which may be left out for a vector.

    The dtypes are those of `sum`. `include_initial` puts a 1 first, which makes the axis one longer.
    """
    return _running("cumulative_prod", x, axis, dtype, 1 if include_initial else None)


def diff(
    x: Tensor[S], /, *, axis: int = -1, n: int = 1, prepend: Tensor[S] | None = None, append: Tensor[S] | None = None
) -> Tensor[S]:
    """Each entry along `axis` less the one before it, `n` times over. For bools, whether the two differ.

    `prepend` and `append` are first joined to `x` along that axis.
    """
    arguments.tensor("diff", "x", x, COMPUTABLE)
    axis, n = arguments.axis_of("diff", axis, x.ndim), as_size("diff", "n", n)
    if not n:
        return x.copy()
    if len(parts := [each for each in (prepend, x, append) if each is not None]) > 1:
        x = concat(parts, axis=axis)
    for length in range(x.shape[axis] - 1, -1, -1)[:n]:
        later, earlier = narrow(x, axis, 1, length), narrow(x, axis, 0, length)
        x = later != earlier if x.dtype is bool_ else later - earlier
    return x
