"""Finding positions. Where the data decides a result's shape, only its length is read back."""

from __future__ import annotations

import math
from typing import Generic, Literal, NamedTuple

from xnpy.core.dtypes import COMPUTABLE, INTEGERS, bool_, int64
from xnpy.core.errors import ArgumentError, needs
from xnpy.core.layout import Shape, dense
from xnpy.core.programs import formulas
from xnpy.core.rules.checks import one_of
from xnpy.core.storage import S
from xnpy.tensor import arguments, reductions
from xnpy.tensor.casts import astype
from xnpy.tensor.composed import evaluate
from xnpy.tensor.creation import ones
from xnpy.tensor.indexing import scatter_set, take
from xnpy.tensor.manipulation import reshape
from xnpy.tensor.operands import Operand, pair
from xnpy.tensor.sorting import ranked
from xnpy.tensor.tensor import Tensor, allocate, flat, wrap


def true_positions(mask: Tensor[S], *, with_end: bool = False) -> Tensor[S]:
    """The positions of the trues in the flattened mask. With `with_end`, the mask's length follows them."""
    backend, bools, count = mask.storage.owner, flat(mask), mask.layout.size
    trues = backend.alloc_uninit(int64, count=1)
    backend.reduce_sum(trues, bools, outer=1, dim=count, inner=1)
    found = backend.to_numpy(trues).item() + with_end
    positions = backend.alloc_uninit(int64, count=found)
    backend.nonzero(positions, bools, count=count, found=found)
    return wrap(positions, dense((found,)))


def unravelled(positions: Tensor[S], shape: Shape) -> tuple[Tensor[S], ...]:
    """Positions in a flattened tensor, as one for each of its axes."""
    if len(shape) == 1:
        return (positions,)
    places = [*(math.prod(shape[axis:]) for axis in range(1, len(shape))), None]
    return tuple(
        evaluate("nonzero", formulas.digit, positions, *each) for each in zip(places, (None, *shape[1:]), strict=True)
    )


def nonzero(x: Tensor[S], /) -> tuple[Tensor[S], ...]:
    """The positions of the elements that are not 0, in row-major order, as an int64 vector for each axis.

    Their number is read back.
    """
    arguments.tensor("nonzero", "x", x, COMPUTABLE)
    arguments.least_rank("nonzero", "x", x, 1)
    return unravelled(true_positions(astype(x, bool_, copy=False)), x.shape)


def searchsorted(
    x1: Tensor[S], x2: Operand[S], /, *, side: Literal["left", "right"] = "left", sorter: Tensor[S] | None = None
) -> Tensor[S]:
    """The int64 position at which each value of `x2` would go into the ascending vector `x1`.

    `side` says whether that is before equal values (`"left"`) or after them (`"right"`). NaN is the largest value. If
    `x1` is not sorted, `sorter` has the positions that sort it.
    """
    op = "searchsorted"
    arguments.tensor(op, "x1", x1, COMPUTABLE)
    arguments.shaped(op, "x1", x1, (x1.size,))
    one_of(op, "side", side, ("left", "right"))
    if sorter is not None:
        arguments.beside(op, "sorter", sorter, x1, INTEGERS)
        arguments.shaped(op, "sorter", sorter, x1.shape)
    table, values = pair(op, x1 if sorter is None else take(x1, sorter), x2)
    result = allocate(x1.device, int64, dense(values.shape))
    sizes = {"dim": table.size, "count": values.size}
    x1.device.search_sorted(result.storage, flat(table), flat(values), **sizes, right=side == "right")
    return result


def repeated_positions(counts: Tensor[S]) -> Tensor[S]:
    """Each position `i` of a vector, `counts[i]` times over."""
    counts = astype(counts, int64, copy=False)
    ends, total = reductions.cumulative_sum(counts), 0
    if counts.size:
        total = int(reductions.min(evaluate("repeat", formulas.checked_total, counts, ends, ends[-1])))
    if total < 0:
        raise ArgumentError(needs("repeat", "repeats", "at least 0, with a sum below 2**63", "others"))
    return searchsorted(ends, reductions.cumulative_sum(ones(total, dtype=bool_, device=counts.device)))


class UniqueAll(NamedTuple, Generic[S]):
    values: Tensor[S]
    indices: Tensor[S]
    inverse_indices: Tensor[S]
    counts: Tensor[S]


class UniqueCounts(NamedTuple, Generic[S]):
    values: Tensor[S]
    counts: Tensor[S]


class UniqueInverse(NamedTuple, Generic[S]):
    values: Tensor[S]
    inverse_indices: Tensor[S]


class _Runs(Generic[S]):
    """The runs of equal values in the sorted elements."""

    def __init__(self, op: str, x: Tensor[S]) -> None:
        arguments.tensor(op, "x", x, COMPUTABLE)
        self._shape, (values, self._order) = x.shape, ranked(op, reshape(x, x.size))
        self._is_first = ones(x.size, dtype=bool_, device=x.device)
        self._is_first[1:] = values[1:] != values[:-1]
        self._bounds = true_positions(self._is_first, with_end=True)
        self.values = take(values, self._bounds[:-1])

    def indices(self) -> Tensor[S]:
        return take(self._order, self._bounds[:-1])

    def counts(self) -> Tensor[S]:
        return self._bounds[1:] - self._bounds[:-1]

    def inverse_indices(self) -> Tensor[S]:
        result = allocate(self._order.device, int64, self._order.layout)
        scatter_set(result, self._order, reductions.cumulative_sum(self._is_first) - 1)
        return reshape(result, self._shape)


def unique_values(x: Tensor[S], /) -> Tensor[S]:
    """The distinct values of `x`, as an ascending vector. Each NaN is distinct, and 0.0 equals -0.0.

    Their number is read back.
    """
    return _Runs("unique_values", x).values


def unique_counts(x: Tensor[S], /) -> UniqueCounts[S]:
    """The named tuple `(values, counts)`: the `unique_values` of `x`, and how often each occurs, as int64."""
    runs = _Runs("unique_counts", x)
    return UniqueCounts(runs.values, runs.counts())


def unique_inverse(x: Tensor[S], /) -> UniqueInverse[S]:
    """The named tuple `(values, inverse_indices)`, where `values` are the `unique_values` of `x`.

    `inverse_indices` has the shape of `x`, and for each element its int64 position in `values`.
    """
    runs = _Runs("unique_inverse", x)
    return UniqueInverse(runs.values, runs.inverse_indices())


def unique_all(x: Tensor[S], /) -> UniqueAll[S]:
    """The named tuple `(values, indices, inverse_indices, counts)`, where `values` are the `unique_values` of `x`.

    The others are int64. `indices` says where each value first occurs in the flattened `x`, and `counts` how often it
    occurs. `inverse_indices` has the shape of `x`, and for each element its position in `values`.
    """
    runs = _Runs("unique_all", x)
    return UniqueAll(runs.values, runs.indices(), runs.inverse_indices(), runs.counts())
