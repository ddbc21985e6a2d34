"""Resampling one axis after another, each entry as a weighted sum of neighbours. The host works out the weights."""

import functools
import math
from collections.abc import Callable, Hashable, Sequence
from typing import Any, Final, NamedTuple

import numpy as np

from xnpy.core.backend import Backend
from xnpy.core.dtypes import Array, DType
from xnpy.core.graph.current import current_tracer
from xnpy.core.layout import dense
from xnpy.core.storage import S
from xnpy.tensor import Tensor
from xnpy.tensor.creation import table
from xnpy.tensor.tensor import flat, wrap

_KEPT_TABLES: Final = 64


class Filter(NamedTuple):
    """`make(old, new, *options)` gives each new entry's first position, and weights of shape (taps, new)."""

    make: Callable[..., tuple[Array, Array]]
    old: int
    new: int
    options: tuple[Hashable, ...] = ()


def means(starts: Array, stops: Array, divisors: Array) -> tuple[Array, Array]:
    """For the sums of these stretches, over their divisors."""
    return starts, (np.arange((stops - starts).max())[:, None] < stops - starts) / divisors


@functools.lru_cache(maxsize=_KEPT_TABLES)
def _tables(device: Backend[Any], dtype: DType, filter: Filter) -> tuple[Tensor[Any], Tensor[Any]]:
    starts, weights = filter.make(filter.old, filter.new, *filter.options)
    return table(starts.astype(np.int64), device), table(weights.astype(dtype.numpy), device)


def filtered(x: Tensor[S], filters: Sequence[Filter | None]) -> Tensor[S]:
    """With a filter for each of the last axes that changes. A half type is rounded only by the last pass."""
    by_axis = {axis: each for axis, each in enumerate(filters, x.ndim - len(filters)) if each}
    # The last axis costs most for each result, so it goes after the axes that shrink, and before those that grow.
    order = sorted(by_axis, key=lambda axis: by_axis[axis].new / by_axis[axis].old if axis < x.ndim - 1 else 1)
    # A recording keeps tables of its own, which the cache cannot drop.
    tables = _tables.__wrapped__ if current_tracer() else _tables
    backend, dtype, shape, src = x.storage.owner, x.storage.dtype, list(x.layout.shape), flat(x)
    for axis in order:
        (_, old, new, _), (starts, weights) = by_axis[axis], tables(backend, dtype.compute, by_axis[axis])
        outer, shape[axis], inner = math.prod(shape[:axis]), new, math.prod(shape[axis + 1 :])
        dst = backend.alloc_uninit(dtype if axis == order[-1] else dtype.compute, count=outer * new * inner)
        taps = weights.layout.shape[0]
        backend.resample(
            dst, src, starts.storage, weights.storage, outer=outer, dim=old, inner=inner, size=new, taps=taps
        )
        src = dst
    return wrap(src, dense(tuple(shape))) if order else x.copy()
