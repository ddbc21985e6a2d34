"""Reading operands out of flat arrays."""

import math

import numpy as np

from xnpy.core.dtypes import Array
from xnpy.core.layout import Layout


def positions(layout: Layout) -> Array:
    """The position of each element of a layout."""
    grids = np.indices(layout.shape, sparse=True)
    return np.asarray(sum((grid * stride for grid, stride in zip(grids, layout.strides, strict=True)), layout.offset))


def read(flat: Array, layout: Layout) -> Array:
    """The elements of a layout."""
    return np.asarray(flat[positions(layout)])


def first(flat: Array, *shape: int) -> Array:
    """A dense operand."""
    return flat[: math.prod(shape)].reshape(shape)
