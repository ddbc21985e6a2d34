"""NumPy's basic indexing, as arithmetic on a layout."""

from typing import Any

from xnpy.core.errors import ArgumentError, DTypeError, IndexRangeError, needs
from xnpy.core.layout import Layout

_ALLOWED = "an integer, a slice, ..., None, or a tensor or list of integers or bools"


def select(layout: Layout, key: Any) -> Layout:
    """The layout of `x[key]`."""
    parts = list(key) if type(key) is tuple else [key]
    spare = len(layout.shape) - sum(part is not None and part is not ... for part in parts)
    ellipses = [i for i, part in enumerate(parts) if part is ...]
    if spare < 0 or len(ellipses) > 1:
        raise IndexRangeError(needs("indexing", "the key", f"for {len(layout.shape)} axes and one ... at most", key))
    at = ellipses[0] if ellipses else len(parts)
    parts[at : at + 1] = [slice(None)] * spare

    shape, strides, offset, axes = [], [], layout.offset, zip(layout.shape, layout.strides, strict=True)
    for part in parts:
        extent, stride = (1, 0) if part is None else next(axes)
        if part is None or type(part) is slice:
            picked = _range(part or slice(None), extent)
            shape.append(len(picked))
            strides.append(stride * picked.step if len(picked) > 1 else stride)
            offset += stride * picked.start
        else:
            offset += stride * _position(part, extent)
    return Layout(shape, strides, 0 if 0 in shape else offset)


def _range(part: slice, extent: int) -> range:
    try:
        return range(extent)[part]
    except TypeError:
        raise DTypeError(needs("indexing", "a slice", "of integers", part)) from None
    except ValueError:
        raise ArgumentError(needs("indexing", "a slice's step", "other than 0", 0)) from None


def _position(part: Any, extent: int) -> int:
    try:
        if type(part) is bool:
            raise TypeError
        position: int = range(extent)[part]
    except TypeError:
        raise DTypeError(needs("indexing", "an index", _ALLOWED, type(part).__name__)) from None
    except IndexError:
        raise IndexRangeError(needs("indexing", "an index", f"from {-extent} to {extent - 1}", part)) from None
    return position
