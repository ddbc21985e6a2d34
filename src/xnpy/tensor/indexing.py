"""Reading and writing by ids. Negative ids count from the end; a bad one raises IndexError by the next read-back."""

from __future__ import annotations

from collections.abc import Callable

from xnpy.core.dtypes import INTEGERS, NUMBERS
from xnpy.core.errors import ArgumentError, needs
from xnpy.core.layout import broadcast_argument, broadcast_shapes, dense, split_at
from xnpy.core.scalars import as_int
from xnpy.core.storage import S, spans_meet
from xnpy.tensor import arguments
from xnpy.tensor.creation import arange
from xnpy.tensor.elementwise import where
from xnpy.tensor.manipulation import broadcast_to
from xnpy.tensor.promotion import fitted
from xnpy.tensor.tensor import Tensor, allocate, flat, wrap, write


def take(x: Tensor[S], indices: Tensor[S], /, *, axis: int | None = None) -> Tensor[S]:
    """The entries of an axis that ids of any rank name. `axis` may be left out for a vector."""
    arguments.tensor("take", "x", x)
    arguments.beside("take", "indices", indices, x, INTEGERS)
    if axis is None and x.ndim != 1:
        raise ArgumentError(needs("take", "axis", f"given for shape {x.shape}", axis))
    axis = arguments.axis_of("take", axis or 0, x.ndim)
    outer, dim, inner = split_at(x.shape, axis)
    result = allocate(x.device, x.dtype, dense((*x.shape[:axis], *indices.shape, *x.shape[axis + 1 :])))
    x.device.index_select(
        result.storage, flat(x), flat(indices), outer=outer, dim=dim, inner=inner, id_count=indices.size
    )
    return result


def take_along_axis(x: Tensor[S], indices: Tensor[S], /, *, axis: int = -1) -> Tensor[S]:
    """One element of `axis` for each id. The ids have x's rank, and the other axes broadcast."""
    op = "take_along_axis"
    arguments.tensor(op, "x", x)
    arguments.beside(op, "indices", indices, x, INTEGERS)
    axis = arguments.axis_of(op, axis, x.ndim)
    if indices.ndim != x.ndim:
        raise ArgumentError(needs(op, "indices", f"of x's rank {x.ndim}", f"shape {indices.shape}"))
    before = broadcast_shapes(op, x.shape[:axis], indices.shape[:axis])
    after = broadcast_shapes(op, x.shape[axis + 1 :], indices.shape[axis + 1 :])
    x, ids = (broadcast_to(each, (*before, each.shape[axis], *after)) for each in (x, indices))
    (outer, dim, inner), result = split_at(x.shape, axis), allocate(x.device, x.dtype, dense(ids.shape))
    x.device.gather(result.storage, flat(x), flat(ids), outer=outer, dim=dim, inner=inner, id_count=ids.shape[axis])
    return result


def _apart(x: Tensor[S], dst: Tensor[S]) -> S:
    """`flat(x)`, or a copy if writing to dst could change x."""
    meets = spans_meet(dst.storage, dst.layout.start, dst.layout.stop, x.storage, x.layout.start, x.layout.stop)
    return x.copy().storage if meets else flat(x)


def _write_by_id(op: str, x: Tensor[S], ids: Tensor[S], src: Tensor[S], axis: int) -> None:
    arguments.tensor(op, "x", x, None if op == "scatter_set" else NUMBERS)
    arguments.beside(op, "ids", ids, x, INTEGERS)
    src = fitted(op, "src", src, x)
    axis = arguments.axis_of(op, axis, x.ndim)
    if src.ndim != x.ndim or (src.shape[:axis], src.shape[axis + 1 :]) != (x.shape[:axis], x.shape[axis + 1 :]):
        raise ArgumentError(needs(op, "src", f"of shape {x.shape} but for axis {axis}", src.shape))
    if op == "index_add":
        arguments.shaped(op, "ids", ids, (src.shape[axis],))
    else:
        ids = wrap(ids.storage, broadcast_argument(op, "ids", ids.layout, src.shape))
    dst, (outer, dim, inner) = x if x.layout.is_contiguous else x.copy(), split_at(x.shape, axis)
    method: Callable[..., None] = getattr(x.device, op)
    method(flat(dst), _apart(src, dst), _apart(ids, dst), outer=outer, dim=dim, inner=inner, id_count=src.shape[axis])
    if dst is not x:
        write(x, dst)


def scatter_set(x: Tensor[S], ids: Tensor[S], src: Tensor[S], /, *, axis: int = 0) -> None:
    """In place, x[..., ids[..., i, ...], ...] = src[..., i, ...]. The ids broadcast to src; of duplicates, one wins."""
    _write_by_id("scatter_set", x, ids, src, axis)


def scatter_add(x: Tensor[S], ids: Tensor[S], src: Tensor[S], /, *, axis: int = 0) -> None:
    """Like `scatter_set`, but adding, and every duplicate counts."""
    _write_by_id("scatter_add", x, ids, src, axis)


def index_add(x: Tensor[S], ids: Tensor[S], src: Tensor[S], /, *, axis: int = 0) -> None:
    """In place, x[..., ids[i], ...] += src[..., i, ...] for a vector of ids. Every duplicate counts."""
    _write_by_id("index_add", x, ids, src, axis)


def _diagonals(op: str, x: Tensor[S], k: int) -> Tensor[S]:
    """How far above the k-th diagonal each element of a matrix is."""
    arguments.tensor(op, "x", x)
    arguments.least_rank(op, "x", x, 2)
    rows, columns = (arange(extent, device=x.device) for extent in x.shape[-2:])
    return columns - (rows + as_int(op, "k", k, -(2**62), 2**62))[:, None]


def tril(x: Tensor[S], /, *, k: int = 0) -> Tensor[S]:
    """x with zeros above the k-th diagonal."""
    return where(_diagonals("tril", x, k) <= 0, x, 0)


def triu(x: Tensor[S], /, *, k: int = 0) -> Tensor[S]:
    """x with zeros below the k-th diagonal."""
    return where(_diagonals("triu", x, k) >= 0, x, 0)
