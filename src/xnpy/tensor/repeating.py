"""Copies that repeat entries."""

from __future__ import annotations

from xnpy.core.dtypes import INTEGERS
from xnpy.core.layout import MAX_RANK, broadcast_argument, split_at
from xnpy.core.scalars import as_size
from xnpy.core.storage import S
from xnpy.tensor import arguments
from xnpy.tensor.arguments import Ints
from xnpy.tensor.indexing import take
from xnpy.tensor.manipulation import broadcast_to, expand_dims, reshape
from xnpy.tensor.searching import repeated_positions
from xnpy.tensor.tensor import Tensor, wrap


def _repeated(x: Tensor[S], axis: int, times: int, *, each_entry: bool) -> Tensor[S]:
    """x with each entry of an axis, or the whole axis, `times` over."""
    shape = (*x.shape[:axis], x.shape[axis] * times, *x.shape[axis + 1 :])
    if x.ndim == MAX_RANK:
        # The repeats need an axis of their own.
        x, axis = reshape(x, split_at(x.shape, axis)), 1
    at = axis + each_entry
    return reshape(broadcast_to(expand_dims(x, at), (*x.shape[:at], times, *x.shape[at:])), shape, copy=True)


def repeat(x: Tensor[S], repeats: int | Tensor[S], /, *, axis: int | None = None) -> Tensor[S]:
    """A copy of `x` with each entry along `axis` repeated in a row. With `axis=None`, `x` is flattened first.

    `repeats` is one count, or an integer tensor with a count for each entry, whose sum is then read back.
    """
    arguments.tensor("repeat", "x", x)
    x, axis = (reshape(x, -1), 0) if axis is None else (x, arguments.axis_of("repeat", axis, x.ndim))
    if isinstance(repeats, Tensor):
        arguments.beside("repeat", "repeats", repeats, x, INTEGERS)
        counts = wrap(repeats.storage, broadcast_argument("repeat", "repeats", repeats.layout, (x.shape[axis],)))
        return take(x, repeated_positions(counts), axis=axis)
    return _repeated(x, axis, as_size("repeat", "repeats", repeats), each_entry=True)


def tile(x: Tensor[S], repetitions: Ints, /) -> Tensor[S]:
    """A copy with the whole of `x` repeated along each of its last axes, as many times as `repetitions` says.

    If there are more repetitions than axes, `x` first gets leading axes of length 1.
    """
    arguments.tensor("tile", "x", x)
    times = arguments.ints("tile", "repetitions", repetitions, 0)
    result = reshape(x, (1,) * (len(times) - x.ndim) + x.shape, copy=all(each == 1 for each in times) or None)
    for axis, each in enumerate(times, result.ndim - len(times)):
        result = result if each == 1 else _repeated(result, axis, each, each_entry=False)
    return result
