"""Reading operands out of flat arrays."""

import math

import numpy as np

from xnpy.core.dtypes import Array
from xnpy.core.layout import Layout


def positions(layout: Layout) -> Array:
    """The position of each element of a layout."""
    if layout.is_contiguous:
        return np.arange(layout.offset, layout.offset + layout.size).reshape(layout.shape)
    grids = np.indices(layout.shape, sparse=True)
    return np.asarray(sum((grid * stride for grid, stride in zip(grids, layout.strides, strict=True)), layout.offset))


def places(layout: Layout) -> Array | None:
    """The `positions` of an `Expected`: those of the layout, or None if it is dense from element 0 on."""
    return None if layout.is_contiguous and not layout.offset else positions(layout)


def read(flat: Array, layout: Layout) -> Array:
    """The elements of a layout, as a view. NumPy checks that they lie within `flat`."""
    if not layout.size:
        return np.empty(layout.shape, flat.dtype)
    strides, start = [stride * flat.itemsize for stride in layout.strides], layout.offset * flat.itemsize
    return np.ndarray(layout.shape, flat.dtype, flat, start, strides)


def first(flat: Array, *shape: int) -> Array:
    """The first elements of `flat`, as a dense array of this shape."""
    return flat[: math.prod(shape)].reshape(shape)
