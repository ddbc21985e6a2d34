"""Views, and the copies that join tensors."""

from __future__ import annotations

import functools
import itertools
import math
import operator
from collections.abc import Sequence
from typing import Literal, TypeVar

from xnpy.core.errors import ArgumentError, DTypeError, needs
from xnpy.core.graph.current import current_tracer
from xnpy.core.hooks import this_thread
from xnpy.core.layout import CACHE_SIZE, Layout, Shape, broadcast_shapes, dense, permuted_layout
from xnpy.core.plans import MOST_PARTS, Assembly
from xnpy.core.rules.checks import one_of
from xnpy.core.scalars import as_int
from xnpy.core.storage import S, Storage
from xnpy.tensor import arguments
from xnpy.tensor.arguments import Ints
from xnpy.tensor.assembling import assemble, plans_for
from xnpy.tensor.promotion import promote
from xnpy.tensor.tensor import Tensor, wrap

# With S, whose default is Any, mypy would accept a list that mixes two backends.
Shared = TypeVar("Shared", bound=Storage)

_narrowed = functools.lru_cache(maxsize=CACHE_SIZE)(Layout.narrow)


@functools.lru_cache(maxsize=CACHE_SIZE)
def _reshaped(layout: Layout, shape: Shape) -> tuple[Shape, Layout | None]:
    if -1 in shape:
        known = -math.prod(shape)
        if shape.count(-1) > 1 or not known or layout.size % known:
            raise ArgumentError(needs("reshape", "shape", f"of {layout.size} elements, with one -1 at most", shape))
        shape = tuple(layout.size // known if extent == -1 else extent for extent in shape)
    return shape, layout.reshape(shape)


def _merges_axes(old: Shape, new: Shape) -> bool:
    """Whether a reshape does more than split axes, which any strides allow."""
    return not {*itertools.accumulate(old, operator.mul)} <= {1, *itertools.accumulate(new, operator.mul)}


def _view_or_copy(x: Tensor[S], result: Tensor[S], shape: Shape | None = None) -> Tensor[S]:
    """`result`, which x's strides made a view or a copy. A capture is told, as a replay's x may have other strides."""
    if (tracer := current_tracer()) and tracer.argument_behind(x.storage):
        # A storage of its own, so that the tracer can tell a use of the result from a use of x.
        result = wrap(x.device.slice(result.storage, offset=0, count=result.storage.length), result.layout)
        tracer.note_view_or_copy(x.storage, x.layout, result.storage, shape)
    return result


def reshape(x: Tensor[S], /, shape: Ints, *, copy: bool | None = None) -> Tensor[S]:
    """The elements of `x` in row-major order under a new `shape`, in which one length may be -1 to fill the rest.

    It is a view if the strides allow one, and else a copy. `copy=True` always copies, and `copy=False` refuses to.
    """
    arguments.tensor("reshape", "x", x)
    shape, layout = _reshaped(x.layout, arguments.ints("reshape", "shape", shape, -1))
    if layout is None and copy is False:
        raise ArgumentError(needs("reshape", "x", f"viewable as {shape} for copy=False", x.layout))
    result = wrap(x.copy().storage, dense(shape)) if layout is None or copy else wrap(x.storage, layout)
    if this_thread.hook and not copy and _merges_axes(x.shape, shape):
        return _view_or_copy(x, result, shape)
    return result


def contiguous(x: Tensor[S], /) -> Tensor[S]:
    """`x` itself if its elements are adjacent and in row-major order, and else a copy in which they are."""
    arguments.tensor("contiguous", "x", x)
    result = x if x.layout.is_contiguous else x.copy()
    return _view_or_copy(x, result) if this_thread.hook else result


def as_strided(x: Tensor[S], /, shape: Ints, strides: Ints, *, offset: int = 0) -> Tensor[S]:
    """A view of the storage of `x` with any `shape` and `strides`, which must stay within that storage.

    It starts `offset` past the first element of `x`. Strides and offset count elements, and may be negative.
    """
    op = "as_strided"
    arguments.tensor(op, "x", x)
    first = x.layout.offset + as_int(op, "offset", offset, -x.layout.offset)
    layout = Layout(arguments.ints(op, "shape", shape, 0), arguments.ints(op, "strides", strides), first)
    if layout.start < 0 or layout.stop > x.storage.length:
        got = f"elements {layout.start} to {layout.stop - 1}"
        raise ArgumentError(needs(op, "the view", f"within the storage's {x.storage.length} elements", got))
    if tracer := current_tracer():
        is_outside = layout.start < x.layout.start or layout.stop > x.layout.stop
        tracer.note_use_of_strides(x.storage, leaves_the_tensor=is_outside)
    return wrap(x.storage, layout)


def permute_dims(x: Tensor[S], /, axes: Sequence[int]) -> Tensor[S]:
    """A view of `x` with its axes reordered: axis `i` of the result is axis `axes[i]` of `x`."""
    arguments.tensor("permute_dims", "x", x)
    return wrap(x.storage, permuted_layout(x.layout, arguments.axes_of("permute_dims", axes, len(x.layout.shape))))


def matrix_transpose(x: Tensor[S], /) -> Tensor[S]:
    """A view of `x` with its last two axes exchanged."""
    arguments.tensor("matrix_transpose", "x", x)
    arguments.least_rank("matrix_transpose", "x", x, 2)
    return wrap(x.storage, permuted_layout(x.layout, (*range(x.ndim - 2), x.ndim - 1, x.ndim - 2)))


def moveaxis(x: Tensor[S], source: Ints, destination: Ints, /) -> Tensor[S]:
    """A view of `x` with the axes `source` moved to the places `destination`. The others keep their order."""
    arguments.tensor("moveaxis", "x", x)
    old, new = arguments.axes_of("moveaxis", source, x.ndim), arguments.axes_of("moveaxis", destination, x.ndim)
    if len(old) != len(new):
        raise ArgumentError(needs("moveaxis", "destination", f"one axis for each of {source}", destination))
    order = [axis for axis in range(x.ndim) if axis not in old]
    for place, axis in sorted(zip(new, old, strict=True)):
        order.insert(place, axis)
    return permute_dims(x, order)


def broadcast_to(x: Tensor[S], /, shape: Ints) -> Tensor[S]:
    """A view that repeats `x` to fill `shape`. If it repeats an element, it cannot be written."""
    arguments.tensor("broadcast_to", "x", x)
    return wrap(x.storage, x.layout.broadcast_to(arguments.ints("broadcast_to", "shape", shape, 0)))


def broadcast_arrays(*arrays: Tensor[S]) -> tuple[Tensor[S], ...]:
    """A view of each tensor, broadcast to the shape that they have together."""
    for x in arrays:
        arguments.tensor("broadcast_arrays", "each array", x)
    shape = broadcast_shapes("broadcast_arrays", (), *(x.shape for x in arrays))
    return tuple(broadcast_to(x, shape) for x in arrays)


def expand_dims(x: Tensor[S], /, axis: Ints = 0) -> Tensor[S]:
    """A view of `x` with a new axis of length 1 at each place in the result that `axis` names."""
    op = "expand_dims"
    arguments.tensor(op, "x", x)
    rank = x.ndim + (1 if type(axis) is int else len(arguments.ints(op, "axis", axis)))
    axes = arguments.axes_of(op, axis, rank)
    return x[*[None if each in axes else slice(None) for each in range(rank)]]


def squeeze(x: Tensor[S], /, axis: Ints) -> Tensor[S]:
    """A view of `x` without the axes that `axis` names, which must have length 1."""
    arguments.tensor("squeeze", "x", x)
    axes = arguments.axes_of("squeeze", axis, x.ndim)
    if any(x.shape[each] != 1 for each in axes):
        raise ArgumentError(needs("squeeze", f"axis {axis}", "of length 1", f"shape {x.shape}"))
    return x[*(0 if each in axes else slice(None) for each in range(x.ndim))]


def flip(x: Tensor[S], /, *, axis: Ints | None = None) -> Tensor[S]:
    """A view of `x` that runs backward along the axes that `axis` names, by default all."""
    arguments.tensor("flip", "x", x)
    axes = arguments.axes_of("flip", axis, x.ndim)
    return x[*(slice(None, None, -1 if each in axes else 1) for each in range(x.ndim))]


def narrow(x: Tensor[S], axis: int, start: int, count: int, step: int = 1) -> Tensor[S]:
    return wrap(x.storage, _narrowed(x.layout, axis, start, count, step))


def unstack(x: Tensor[S], /, *, axis: int = 0) -> tuple[Tensor[S], ...]:
    """A view of each entry of `x` along `axis`, without that axis."""
    arguments.tensor("unstack", "x", x)
    return tuple(moveaxis(x, arguments.axis_of("unstack", axis, x.ndim), 0))


def split(x: Tensor[S], /, indices_or_sections: Ints, axis: int = 0) -> list[Tensor[S]]:
    """Views of the parts of `x` along `axis`.

    `indices_or_sections` is a number of equal parts, which must divide the axis, or the positions to cut at.
    """
    op = "split"
    arguments.tensor(op, "x", x)
    axis = arguments.axis_of(op, axis, x.ndim)
    length, cuts = x.shape[axis], indices_or_sections
    if isinstance(cuts, Sequence) or getattr(cuts, "ndim", None):
        bounds = [0, *arguments.ints(op, "indices_or_sections", cuts), length]
    elif length % (count := as_int(op, "indices_or_sections", cuts, 1)):
        raise ArgumentError(needs(op, "indices_or_sections", f"a divisor of the axis' length {length}", count))
    else:
        bounds = [i * length // count for i in range(count + 1)]
    return [wrap(x.storage, each) for each in _cut(x.layout, axis, *bounds)]


@functools.lru_cache(maxsize=CACHE_SIZE // 16)
def _cut(layout: Layout, axis: int, *bounds: int) -> list[Layout]:
    parts = (range(layout.shape[axis])[start:stop] for start, stop in itertools.pairwise(bounds))
    return [layout.narrow(axis, part.start, len(part)) for part in parts]


def meshgrid(*arrays: Tensor[Shared], indexing: Literal["xy", "ij"] = "xy") -> list[Tensor[Shared]]:
    """Grids of coordinates: for each vector, a view that has it along one axis and repeats it along the others.

    With `indexing="ij"`, vector `i` lies along axis `i`. With `"xy"`, the first two axes are exchanged.
    """
    one_of("meshgrid", "indexing", indexing, ("xy", "ij"))
    vectors = [reshape(x, -1) for x in (joinable("meshgrid", arrays) if arrays else ())]
    axes = list(range(len(vectors)))
    if indexing == "xy":
        axes[:2] = reversed(axes[:2])
    return list(
        broadcast_arrays(*(x[:, *[None] * (len(axes) - 1 - axis)] for x, axis in zip(vectors, axes, strict=True)))
    )


def joinable(op: str, arrays: Sequence[Tensor[S]]) -> Sequence[Tensor[S]]:
    """The tensors to join, checked and in one dtype."""
    if not isinstance(arrays, Sequence):
        raise DTypeError(needs(op, "arrays", "a list or tuple of tensors", type(arrays).__name__))
    if not arrays:
        raise ArgumentError(needs(op, "arrays", "at least one tensor", "none"))
    for x in arrays:
        if type(x) is not Tensor or x.storage.dtype is not arrays[0].storage.dtype:
            return promote(op, "each array", arrays)
        if x.storage.owner is not arrays[0].storage.owner:
            arguments.beside(op, "each array", x, arrays[0])
    return arrays


@functools.lru_cache(maxsize=CACHE_SIZE)
def _joined(axis: int, *layouts: Layout) -> tuple[Layout, list[Assembly]]:
    """The result's layout, and the plans that fill it."""
    first = layouts[0].shape
    before, after, length, parts = first[:axis], first[axis + 1 :], 0, []
    for layout in layouts:
        shape = layout.shape
        if len(shape) != len(first) or (shape[:axis], shape[axis + 1 :]) != (before, after):
            raise ArgumentError(needs("concat", "each array", f"of shape {first} but for axis {axis}", shape))
        parts.append(((0,) * axis + (length,) + (0,) * len(after), layout))
        length += shape[axis]
    result = dense((*before, length, *after))
    return result, plans_for(result, parts)


def concat(arrays: Sequence[Tensor[Shared]], /, *, axis: int | None = 0) -> Tensor[Shared]:
    """Join tensors along `axis`, on which alone their shapes may differ. With `axis=None`, join them flattened."""
    arrays = joinable("concat", arrays)
    if axis is None:
        return concat([reshape(x, -1) for x in arrays])
    first, layouts = arrays[0].storage, [x.layout for x in arrays]
    # Only short lists are cached, so that the cache stays small.
    place = _joined if len(layouts) <= MOST_PARTS else _joined.__wrapped__
    layout, plans = place(arguments.axis_of("concat", axis, len(layouts[0].shape)), *layouts)
    dst = first.owner.alloc_uninit(first.dtype, count=layout.size)
    assemble(dst, [x.storage for x in arrays], plans)
    return wrap(dst, layout)


def stack(arrays: Sequence[Tensor[Shared]], /, *, axis: int = 0) -> Tensor[Shared]:
    """Join tensors of one shape along a new axis, which is `axis` of the result."""
    arrays = joinable("stack", arrays)
    for x in arrays:
        arguments.shaped("stack", "each array", x, arrays[0].shape)
    axis = arguments.axis_of("stack", axis, arrays[0].ndim + 1)
    return concat([expand_dims(x, axis) for x in arrays], axis=axis)
