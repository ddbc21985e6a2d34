"""Recognising a strided copy that transposes, which needs tiles to use whole cache lines on both sides."""

import functools

from xnpy.core.layout import CACHE_SIZE, Layout, in_write_order

_SHORTEST_SIDE = 8


@functools.lru_cache(maxsize=CACHE_SIZE)
def as_transposition(dst: Layout, src: Layout) -> tuple[Layout, Layout] | None:
    """Both layouts, reordered so that dst is adjacent along axis 0 and src along axis 1.

    None if there are no two such axes, or one is short.
    """
    dst, src = in_write_order(dst, src)
    last = len(dst.shape) - 1
    if dst.strides[last] != 1 or src.strides[last] in (0, 1) or 1 not in src.strides:
        return None
    other = src.strides.index(1)
    if min(dst.shape[last], dst.shape[other]) < _SHORTEST_SIDE:
        return None
    order = [last, other, *(axis for axis in reversed(range(last)) if axis != other)]
    return dst.permute(order), src.permute(order)
