"""The constants that give `rand_uniform` the same bits on every backend."""

import functools
import math
from typing import NamedTuple

from xnpy.core.dtypes import DType
from xnpy.core.errors import ArgumentError, needs
from xnpy.core.scalars import largest, nearest, spacing


class UniformRange(NamedTuple):
    """A sample is `start + u * width` in the compute type, without fused multiply-add, clamped to [least, most]."""

    start: float
    width: float
    least: float
    most: float


@functools.lru_cache(maxsize=64)
def uniform_range(dtype: DType, lo: float, up: float) -> UniformRange:
    """The constants for [lo, up) in a float dtype."""
    start = nearest(lo, dtype.compute)
    width = nearest(nearest(up, dtype.compute) - start, dtype.compute)
    if not (math.isfinite(width) and max(abs(lo), abs(up)) <= largest(dtype)):
        raise ArgumentError(needs("rand_uniform", "lo, up and their distance", f"finite in {dtype}", (lo, up)))
    step = spacing(lo, dtype)
    least = math.ceil(lo / step) * step
    below = math.nextafter(up, -math.inf)
    step = spacing(below, dtype)
    most = math.floor(below / step) * step if math.isfinite(below) else below
    if least > most:
        raise ArgumentError(needs("rand_uniform", "[lo, up)", f"a range that holds a {dtype} value", (lo, up)))
    # Adding 0.0 drops the sign of a zero, which the cache does not tell apart.
    return UniformRange(start + 0.0, width + 0.0, least, most)
