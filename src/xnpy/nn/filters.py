"""Resampling one axis after another, each entry as a weighted sum of neighbours. The host works out the weights."""

import functools
import math
from collections.abc import Callable, Hashable
from typing import NamedTuple

import numpy as np

from xnpy.core.dtypes import Array, DType
from xnpy.core.layout import CACHE_SIZE, Layout, Shape, dense
from xnpy.core.storage import S
from xnpy.tensor import Tensor
from xnpy.tensor.kept_tables import kept_tables
from xnpy.tensor.tensor import flat, wrap


class Filter(NamedTuple):
    """How an axis goes from `old` entries to `new`.

    `make(old, new, compute type, *options)` gives each new entry's first position, and weights of shape (taps, new).
    """

    make: Callable[..., tuple[Array, Array]]
    old: int
    new: int
    options: tuple[Hashable, ...] = ()


def _tables(filter: Filter, dtype: DType) -> tuple[Array, Array]:
    starts, weights = filter.make(filter.old, filter.new, dtype, *filter.options)
    return starts.astype(np.int64), weights.astype(dtype.numpy)


@functools.lru_cache(maxsize=CACHE_SIZE)
def _passes(shape: Shape, filters: tuple[Filter | None, ...]) -> tuple[list[tuple[Filter, int, int]], Layout]:
    """The filters in the order in which to run them, each with its `outer` and `inner`, and the result's layout."""
    by_axis = {axis: each for axis, each in enumerate(filters, len(shape) - len(filters)) if each}
    extents, passes = list(shape), []
    # The last axis costs most for each result, so it goes after the axes that shrink, and before those that grow.
    for axis in sorted(by_axis, key=lambda i: by_axis[i].new / by_axis[i].old if i < len(shape) - 1 else 1):
        passes.append((by_axis[axis], math.prod(extents[:axis]), math.prod(extents[axis + 1 :])))
        extents[axis] = by_axis[axis].new
    return passes, dense(tuple(extents))


def filtered(x: Tensor[S], filters: tuple[Filter | None, ...]) -> Tensor[S]:
    """x resampled by a filter for each of its last axes, or None to keep one. Only the last pass rounds a half type."""
    backend, dtype, (passes, layout) = x.storage.owner, x.storage.dtype, _passes(x.layout.shape, filters)
    if not passes:
        return x.copy()
    src = flat(x)
    for each in passes:
        filter, outer, inner = each
        starts, weights = kept_tables(backend, _tables, filter, dtype.compute)
        (taps, size), dim = weights.layout.shape, filter.old
        dst = backend.alloc_uninit(dtype if each is passes[-1] else dtype.compute, count=outer * size * inner)
        backend.resample(
            dst, src, starts.storage, weights.storage, outer=outer, dim=dim, inner=inner, size=size, taps=taps
        )
        src = dst
    return wrap(src, layout)
