"""The strided copies."""

import numpy as np

from xnpy.conformance.reference.arrays import first, places, positions, read
from xnpy.conformance.tolerance import Expected
from xnpy.core.dtypes import Array, DType
from xnpy.core.layout import Layout, Shape
from xnpy.core.plans import Assembly

__all__ = ["assemble", "copy2d", "copy_strided", "transpose"]


def copy_strided(dtype: DType, dst: Array, src: Array, *, dst_layout: Layout, src_layout: Layout) -> Expected:
    return Expected(read(src, src_layout), None, places(dst_layout))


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


def assemble(dtype: DType, dst: Array, *sources: Array, plan: Assembly) -> Expected:
    whole, values, targets = positions(plan.layouts[0]), [], []
    for src, layout, corner in zip(sources, plan.layouts[1:], plan.corners, strict=True):
        values.append(read(src, layout).ravel())
        targets.append(np.ravel(whole[tuple(map(slice, corner, np.add(corner, layout.shape)))]))
    return Expected(np.concatenate(values), None, np.concatenate(targets))
