"""The ops that find positions."""

import numpy as np

from xnpy.conformance.tolerance import Bounds, Expected
from xnpy.core.dtypes import Array, DType

__all__ = ["nonzero", "search_sorted"]


def nonzero(dtype: DType, dst: Array, mask: Array, *, count: int, found: int) -> Expected:
    return Expected(np.concatenate([np.flatnonzero(mask[:count]), np.full(found, count)])[:found])


def search_sorted(
    dtype: DType, dst: Array, table: Array, src: Array, *, dim: int, count: int, right: bool = False
) -> Expected:
    places = np.searchsorted(entries := table[:dim], src[:count], "right" if right else "left")
    if np.array_equal(np.sort(entries), entries, equal_nan=True):
        return Expected(places)
    return Expected(places, None, np.arange(count), Bounds(places, places, is_open=np.ones(count, bool)))
