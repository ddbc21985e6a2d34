"""The strided copies."""

import numpy as np

from xnpy.conformance.reference.arrays import first, positions, read
from xnpy.conformance.tolerance import Expected
from xnpy.core.dtypes import Array, DType
from xnpy.core.layout import Layout, Shape

__all__ = ["copy2d", "copy_strided", "transpose"]


def copy_strided(dtype: DType, dst: Array, src: Array, *, dst_layout: Layout, src_layout: Layout) -> Expected:
    return Expected(read(src, src_layout), None, positions(dst_layout))


def transpose(dtype: DType, dst: Array, src: Array, *, shape: Shape, first_axis: int, second_axis: int) -> Expected:
    return Expected(first(src, *shape).swapaxes(first_axis, second_axis))


def copy2d(
    dtype: DType,
    dst: Array,
    src: Array,
    *,
    rows: int,
    cols: int,
    dst_stride: int,
    src_stride: int,
    dst_offset: int = 0,
    src_offset: int = 0,
) -> Expected:
    row, column = np.indices((rows, cols))
    return Expected(src[src_offset + row * src_stride + column], None, dst_offset + row * dst_stride + column)
