"""Reading and writing by ids. Negative ids count from the end; a bad one raises IndexError by the next read-back."""

from __future__ import annotations

import functools

from xnpy.core.dtypes import INTEGERS, NUMBERS
from xnpy.core.errors import ArgumentError, needs
from xnpy.core.layout import CACHE_SIZE, Layout, broadcast_argument, broadcast_shapes, dense
from xnpy.core.plans import Indexing
from xnpy.core.scalars import as_int
from xnpy.core.storage import S, spans_meet
from xnpy.tensor import arguments
from xnpy.tensor.creation import arange
from xnpy.tensor.elementwise import where
from xnpy.tensor.promotion import fitted
from xnpy.tensor.tensor import Tensor, wrap


def _along(vector: Layout, axis: int, rank: int) -> Layout:
    """A vector of ids that broadcasts over the axes after `axis`."""
    others = rank - 1 - axis
    return Layout((*vector.shape, *[1] * others), (*vector.strides, *[0] * others), vector.offset)


@functools.lru_cache(maxsize=CACHE_SIZE)
def _taking(x: Layout, ids: Layout, axis: int) -> tuple[Indexing | None, Layout]:
    """The plan and the result's layout. There is no plan if the ids need a copy to become a vector."""
    before, after, vector = x.shape[:axis], x.shape[axis + 1 :], ids.reshape((ids.size,))
    result, picked = dense((*before, *ids.shape, *after)), dense((*before, ids.size, *after))
    return Indexing(x, picked, _along(vector, axis, len(x.shape)), axis=axis) if vector else None, result


def take(x: Tensor[S], indices: Tensor[S], /, *, axis: int | None = None) -> Tensor[S]:
    """The entries of `x` along `axis` that the integers `indices` name. `axis` may be left out for a vector.

    `indices` may have any rank, and its axes take the place of `axis` in the result. A negative index counts from the
    end, and one that is out of range raises `IndexRangeError` by the next read-back.
    """
    arguments.tensor("take", "x", x)
    arguments.beside("take", "indices", indices, x, INTEGERS)
    table, rank = x.layout, len(x.layout.shape)
    if axis is None and rank != 1:
        raise ArgumentError(needs("take", "axis", f"given for shape {x.shape}", axis))
    plan, layout = _taking(table, indices.layout, arguments.axis_of("take", axis or 0, rank))
    if not plan:
        return take(x, indices.copy(), axis=axis)
    if layout.size >= table.size and not table.is_contiguous and table.strides[-1] not in (0, 1):
        # The table is transposed, and the result is as large. One dense copy costs less than reading across its rows.
        return take(x.copy(), indices, axis=axis)
    backend = x.storage.owner
    dst = backend.alloc_uninit(x.storage.dtype, count=layout.size)
    backend.gather_strided(dst, x.storage, indices.storage, plan=plan)
    return wrap(dst, layout)


@functools.lru_cache(maxsize=CACHE_SIZE)
def _taking_along(x: Layout, ids: Layout, axis: int) -> Indexing:
    op = "take_along_axis"
    if len(ids.shape) != len(x.shape):
        raise ArgumentError(needs(op, "indices", f"of x's rank {len(x.shape)}", f"shape {ids.shape}"))
    before = broadcast_shapes(op, x.shape[:axis], ids.shape[:axis])
    after = broadcast_shapes(op, x.shape[axis + 1 :], ids.shape[axis + 1 :])
    table = x.broadcast_to((*before, x.shape[axis], *after))
    return Indexing(table, dense((*before, ids.shape[axis], *after)), ids, axis=axis)


def take_along_axis(x: Tensor[S], indices: Tensor[S], /, *, axis: int = -1) -> Tensor[S]:
    """For each of the integers `indices`, the element of `x` at that position along `axis`.

    `indices` has the rank of `x`, and their other axes broadcast. A negative index counts from the end, and one that is
    out of range raises `IndexRangeError` by the next read-back.
    """
    op = "take_along_axis"
    arguments.tensor(op, "x", x)
    arguments.beside(op, "indices", indices, x, INTEGERS)
    plan, backend = _taking_along(x.layout, indices.layout, arguments.axis_of(op, axis, x.ndim)), x.storage.owner
    dst = backend.alloc_uninit(x.storage.dtype, count=plan.picked.size)
    backend.gather_strided(dst, x.storage, indices.storage, plan=plan)
    return wrap(dst, plan.picked)


def apart(x: Tensor[S], dst: Tensor[S]) -> Tensor[S]:
    """x, or a copy if writing to dst could change it."""
    meets = spans_meet(dst.storage, dst.layout.start, dst.layout.stop, x.storage, x.layout.start, x.layout.stop)
    return x.copy() if meets else x


@functools.lru_cache(maxsize=CACHE_SIZE)
def _writing(op: str, x: Layout, ids: Layout, src: Layout, axis: int) -> Indexing:
    shape, rank = x.shape, len(x.shape)
    if len(src.shape) != rank or (src.shape[:axis], src.shape[axis + 1 :]) != (shape[:axis], shape[axis + 1 :]):
        raise ArgumentError(needs(op, "src", f"of shape {shape} but for axis {axis}", src.shape))
    if op != "index_add":
        return Indexing(x, src, broadcast_argument(op, "ids", ids, src.shape), axis=axis)
    if ids.shape != (src.shape[axis],):
        raise ArgumentError(needs(op, "ids", f"of shape {(src.shape[axis],)}", ids.shape))
    return Indexing(x, src, _along(ids, axis, rank), axis=axis)


def _write_by_id(op: str, x: Tensor[S], ids: Tensor[S], src: Tensor[S], axis: int) -> None:
    adds = op != "scatter_set"
    arguments.tensor(op, "x", x, NUMBERS if adds else None)
    arguments.beside(op, "ids", ids, x, INTEGERS)
    ids, src = apart(ids, x), apart(fitted(op, "src", src, x), x)
    plan = _writing(op, x.layout, ids.layout, src.layout, arguments.axis_of(op, axis, len(x.layout.shape)))
    x.storage.owner.scatter_strided(x.storage, src.storage, ids.storage, plan=plan, add=adds)


def scatter_set(x: Tensor[S], ids: Tensor[S], src: Tensor[S], /, *, axis: int = 0) -> None:
    """Write each element of `src` into `x`, at the position along `axis` that its id names.

    For matrices and axis 0, that is `x[ids[i, j], j] = src[i, j]`. `src` has the shape of `x` but for `axis`, and the
    integers `ids` broadcast to it. If ids repeat, one of their values stays. A negative id counts from the end, and one
    that is out of range raises `IndexRangeError` by the next read-back.
    """
    _write_by_id("scatter_set", x, ids, src, axis)


def scatter_add(x: Tensor[S], ids: Tensor[S], src: Tensor[S], /, *, axis: int = 0) -> None:
    """Add each element of `src` to `x` in place, at the position along `axis` that its id names.

    For matrices and axis 0, that is `x[ids[i, j], j] += src[i, j]`. Shapes and ids are as in `scatter_set`, but if ids
    repeat, all their values are added.
    """
    _write_by_id("scatter_add", x, ids, src, axis)


def index_add(x: Tensor[S], ids: Tensor[S], src: Tensor[S], /, *, axis: int = 0) -> None:
    """Add each entry of `src` along `axis` to the entry of `x` that its id names, in place.

    For axis 0, that is `x[ids[i]] += src[i]`. `src` has the shape of `x` but for `axis`, and `ids` is a vector of
    integers. If ids repeat, all their entries are added. A negative id counts from the end, and one that is out of
    range raises `IndexRangeError` by the next read-back.
    """
    _write_by_id("index_add", x, ids, src, axis)


def _diagonals(op: str, x: Tensor[S], k: int) -> Tensor[S]:
    """How far above the k-th diagonal each element of a matrix is."""
    arguments.tensor(op, "x", x)
    arguments.least_rank(op, "x", x, 2)
    rows, columns = (arange(extent, device=x.device) for extent in x.shape[-2:])
    return columns - (rows + as_int(op, "k", k, -(2**62), 2**62))[:, None]


def tril(x: Tensor[S], /, *, k: int = 0) -> Tensor[S]:
    """A copy of `x` with zeros above diagonal `k` of its last two axes. A positive `k` lies above the main one."""
    return where(_diagonals("tril", x, k) <= 0, x, 0)


def triu(x: Tensor[S], /, *, k: int = 0) -> Tensor[S]:
    """A copy of `x` with zeros below diagonal `k` of its last two axes. A positive `k` lies above the main one."""
    return where(_diagonals("triu", x, k) >= 0, x, 0)
