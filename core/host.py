"""The contract's number rules on NumPy arrays, for data that is on the host anyway."""

import sys

import numpy as np

from xnpy.core.dtypes import FLOAT8S, Array, DType, bfloat16, bool_
from xnpy.core.errors import DTypeError, needs, out_of_range
from xnpy.core.layout import Layout
from xnpy.core.scalars import largest


def refuse_masked(op: str, cls: type) -> None:
    """Refuse NumPy's masked arrays: a tensor has no mask, so the hidden values would become data."""
    # NumPy loads this module only on first use, so without it there is no masked array.
    if (masked := sys.modules.get("numpy.ma.core")) and issubclass(cls, getattr(masked, "MaskedArray", ())):
        raise DTypeError(needs(op, "the array", "without a mask (its filled method gives one)", "a masked array"))


def strided(flat: Array, layout: Layout) -> Array:
    """A view of a 1-D array through a layout that lies within it."""
    strides = [s * flat.itemsize if n > 1 else 0 for n, s in zip(layout.shape, layout.strides, strict=True)]
    return np.ndarray(layout.shape, flat.dtype, flat.view(np.uint8), layout.offset * flat.itemsize, strides)


def widen(array: Array) -> Array:
    """Narrower floats as float32; any other array as it is."""
    return array.astype(np.float32) if array.itemsize < 4 and array.dtype.kind in "fV" else array


def cast(array: Array, dtype: DType) -> Array:
    """Convert as `to_dtype` does. The result may be `array` itself."""
    if array.dtype == dtype.numpy:
        return array
    with np.errstate(all="ignore"):
        array = widen(array)
        if (dtype is bfloat16 or dtype in FLOAT8S) and array.dtype != np.float32:
            array = _to_odd_float32(array)
        if dtype in FLOAT8S:
            array = np.where(np.isinf(array), array, np.clip(array, -largest(dtype), largest(dtype)))
        elif array.dtype.kind == "f" and not dtype.is_float and dtype is not bool_:
            return _saturate(array.astype(np.float64), dtype)
        return array.astype(dtype.numpy)


def _saturate(values: Array, dtype: DType) -> Array:
    valid = dtype.integer_range
    too_large = values >= float(valid.stop)
    inside = np.where(too_large | np.isnan(values), 0, np.maximum(values, valid.start)).astype(dtype.numpy)
    return np.where(too_large, dtype.numpy.type(valid[-1]), inside)


def _to_odd_float32(values: Array) -> Array:
    """Round inexact values to their odd neighbour, so that rounding to fewer bits is as good as rounding once."""
    if values.dtype.kind in "iu" and values.itemsize == 8:
        # float64 has too few bits for these integers, so the lowest 11 are folded into the one above them.
        sticky = (values >> 11 | ((values & 0x7FF) != 0)) << 11
        values = np.where(np.abs(values.astype(np.float64)) >= 2.0**53, sticky, values)
    wide = values.astype(np.float64)
    narrow = wide.astype(np.float32)
    toward_zero = narrow.view(np.uint32) - (np.abs(narrow) > np.abs(wide))
    return np.asarray(toward_zero | (narrow != wide), np.uint32).view(np.float32)


def require_within(op: str, argument: str, integers: Array, low: int, high: int) -> Array:
    """The integers as int64, once each is known to be from `low` to `high`."""
    if (outside := integers[(integers < low) | (integers > high)]).size:
        raise out_of_range(op, argument, int(outside[0]), low, high)
    return integers.astype(np.int64)


def checked_ids(op: str, ids: Array, dim: int) -> Array:
    """`ids` as int64, once each is known to be from -dim to dim - 1."""
    return require_within(op, "ids", ids, -dim, dim - 1)
