"""Sets of strided elements: the geometry of a `Layout` without its checks, for code that makes thousands of them."""

import functools
from typing import NamedTuple

from xnpy.core.layout import CACHE_SIZE, Layout, Shape


class Footprint(NamedTuple):
    """Where elements lie, as in a `Layout`. It must hold at least one element."""

    shape: Shape
    strides: Shape
    offset: int = 0


def footprint_of(layout: Layout, offset: int = 0) -> Footprint:
    return Footprint(layout.shape, layout.strides, layout.offset + offset)


def bounds(footprint: Footprint) -> tuple[int, int]:
    """The lowest position, and one past the highest."""
    start = last = footprint.offset
    for extent, stride in zip(footprint.shape, footprint.strides, strict=True):
        if stride < 0:
            start += stride * (extent - 1)
        else:
            last += stride * (extent - 1)
    return start, last + 1


def bounds_meet(first: Footprint, second: Footprint) -> bool:
    (start, stop), (other_start, other_stop) = bounds(first), bounds(second)
    return start < other_stop and other_start < stop


def _reach(footprint: Footprint, period: int) -> int:
    """How far the positions get from the lowest, if whole periods are not counted."""
    return sum((n - 1) * (abs(stride) % period) for n, stride in zip(footprint.shape, footprint.strides, strict=True))


@functools.lru_cache(maxsize=CACHE_SIZE)
def may_share(first: Footprint, second: Footprint) -> bool:
    """Whether two footprints of one buffer may share an element. The left and right halves of all rows do not."""
    if not bounds_meet(first, second):
        return False
    distance = bounds(second)[0] - bounds(first)[0]
    periods = {abs(stride) for stride in first.strides + second.strides if stride}
    return not any(_reach(first, period) < distance % period < period - _reach(second, period) for period in periods)
