"""NumPy's basic indexing, as arithmetic on a layout."""

import functools
import operator
from types import EllipsisType
from typing import Any, Final, TypeAlias

from xnpy.core.errors import ArgumentError, DTypeError, IndexRangeError, needs
from xnpy.core.layout import CACHE_SIZE, Layout

Bounds: TypeAlias = tuple[int | None, int | None, int | None]
"""A slice's start, stop and step. A slice itself has no hash before Python 3.12, so it cannot be a cache's key."""
Part: TypeAlias = int | Bounds | EllipsisType | None

WHOLE: Final[Bounds] = (None, None, None)

_PLAIN: Final = (int, type(None))
_ALLOWED: Final = "an integer, a slice, ..., None, or a tensor or list of integers or bools"


def as_part(given: Any) -> Part:
    """A basic part of a key, checked, and with Python's integers in place of any others."""
    if type(given) is slice:
        start, stop, step = bounds = given.start, given.stop, given.step
        if type(start) in _PLAIN and type(stop) in _PLAIN and type(step) in _PLAIN:
            return bounds
        try:
            start, stop, step = (each if each is None else operator.index(each) for each in bounds)
        except TypeError:
            raise DTypeError(needs("indexing", "a slice", "of integers", given)) from None
        return start, stop, step
    if given is None or given is ...:
        return given
    try:
        if type(given) is bool:
            raise TypeError
        return operator.index(given)
    except TypeError:
        raise DTypeError(needs("indexing", "an index", _ALLOWED, type(given).__name__)) from None


@functools.lru_cache(maxsize=CACHE_SIZE)
def select(layout: Layout, *key: Part) -> Layout:
    """The layout of `x[key]`."""
    parts, rank = list(key), len(layout.shape)
    count, ellipses = len(parts) - parts.count(None) - parts.count(...), parts.count(...)
    if count > rank or ellipses > 1:
        got = f"one for {count} and {ellipses}"
        raise IndexRangeError(needs("indexing", "the key", f"for {rank} axes and one ... at most", got))
    at = parts.index(...) if ellipses else len(parts)
    parts[at : at + 1] = [WHOLE] * (rank - count)

    shape, strides, offset, axes = [], [], layout.offset, zip(layout.shape, layout.strides, strict=True)
    for part in parts:
        extent, stride = (1, 0) if part is None else next(axes)
        if isinstance(part, int):
            if not -extent <= part < extent:
                raise IndexRangeError(needs("indexing", "an index", f"from {-extent} to {extent - 1}", part))
            offset += stride * (part % extent)
            continue
        bounds = part if isinstance(part, tuple) else WHOLE
        if bounds[2] == 0:
            raise ArgumentError(needs("indexing", "a slice's step", "other than 0", 0))
        picked = range(extent)[slice(*bounds)]
        shape.append(len(picked))
        strides.append(stride * picked.step if len(picked) > 1 else stride)
        offset += stride * picked.start
    return Layout(tuple(shape), tuple(strides), 0 if 0 in shape else offset)
