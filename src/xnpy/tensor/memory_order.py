"""The layout of an elementwise result. It keeps its operands' permutation, so that no element has to be transposed."""

from __future__ import annotations

import functools

from xnpy.core.layout import CACHE_SIZE, Layout, Shape, broadcast_shapes, dense, dense_in
from xnpy.core.storage import S
from xnpy.tensor.tensor import Tensor, allocate, flat, wrap, write


def _repeats(layout: Layout) -> bool:
    return any(extent > 1 and not stride for extent, stride in zip(layout.shape, layout.strides, strict=True))


def _permutation(layout: Layout) -> Shape | None:
    """The order of axes in which a layout is contiguous, if it is not so already. An axis of length 1 stays put."""
    if layout.is_contiguous:
        return None
    moving = [axis for axis, extent in enumerate(layout.shape) if extent > 1]
    moved = dict(zip(moving, sorted(moving, key=lambda axis: -layout.strides[axis]), strict=True))
    order = tuple([moved.get(axis, axis) for axis in range(len(layout.shape))])
    return order if layout.permute(order).is_contiguous else None


def laid_out_like(layout: Layout, shape: Shape) -> Layout:
    """The layout for a result of `shape`: with the operand's permutation if it has one, and else contiguous."""
    order = None if _repeats(layout) else _permutation(layout)
    return dense(shape) if order is None else dense_in(order, shape)


@functools.lru_cache(maxsize=CACHE_SIZE)
def broadcast(op: str, *layouts: Layout) -> tuple[Layout, ...]:
    """The result's layout, and then the layouts for the backend: the result's, and each operand's in the same shape.

    Those for the backend have their axes in the order of the result's memory, so that it always writes contiguously.
    """
    shape = broadcast_shapes(op, *(layout.shape for layout in layouts))
    operands = [layout.broadcast_to(shape) for layout in layouts]
    orders = {_permutation(layout) for layout in operands if not _repeats(layout)}
    if len(orders) != 1 or (order := orders.pop()) is None:
        return dense(shape), dense(shape), *operands
    result = dense_in(order, shape)
    return result, dense(result.permute(order).shape), *(layout.permute(order) for layout in operands)


def lone_operand(op: str, x: Tensor[S]) -> tuple[S, Layout]:
    """x as a dense op reads it, which is a copy only if it has to be, and the layout that the op's result then has."""
    if x.layout is dense(x.layout.shape):
        return x.storage, x.layout
    result, _, read = broadcast(op, x.layout)
    return flat(x if read is x.layout else wrap(x.storage, read)), result


def unchanged(op: str, x: Tensor[S]) -> Tensor[S]:
    """A copy of x, laid out as an elementwise result. It serves a function that leaves each element as it is."""
    layout, written, read = broadcast(op, x.layout)
    result = allocate(x.storage.owner, x.storage.dtype, layout)
    write(wrap(result.storage, written), wrap(x.storage, read))
    return result
