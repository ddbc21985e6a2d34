"""The strided copies."""

import math
from collections.abc import Iterator

from xnpy.conformance import data
from xnpy.conformance.case import Buffer, Case, Within, call, label, out
from xnpy.conformance.cases.choices import dtypes_among, pairs
from xnpy.conformance.cases.layouts import VIEWS, WRITABLE_VIEWS, holding, view
from xnpy.core.dtypes import ALL, DType
from xnpy.core.layout import Layout

_SHAPES = ((), (4, 0), (1025,), (33, 65), (3, 17, 1, 16), (2, 3, 2, 1, 2, 3, 2, 3), (3, 130, 72))
_TRANSPOSES = (
    ((1, 1), 0, 1), ((33, 65), 0, 1), ((128, 192), 1, 0), ((144, 272), 0, 1), ((257, 520), 0, 1),
    ((3, 0, 2), 0, 2), ((2, 5, 3, 64), 1, 2), ((3, 40, 2, 35), 3, 1), ((4, 5, 6), 0, 2), ((4, 5), 1, 1),
    ((70_001, 2, 2), 1, 2), ((2, 70_001), 0, 1),
)  # fmt: skip
_ROWS = ((0, 5, 5, 5), (1, 9, 0, 0), (7, 33, 40, 35), (5, 64, 128, 64), (6, 3, -3, 0), (70_001, 2, 3, 2))


def cases() -> Iterator[Case]:
    for each in pairs(dtype=dtypes_among(ALL), shape=_SHAPES, dst=WRITABLE_VIEWS, src=VIEWS):
        dtype, shape = each.pop("dtype"), each.pop("shape")
        dst, src = view(shape, each["dst"]), view(shape, each["src"])
        buffers = holding(dtype, dst, None), holding(dtype, src, data.MIXED)
        yield call("copy_strided", dtype, label(shape, **each), *buffers, dst_layout=dst, src_layout=src)
    for dtype in DType:
        woven, windows = Layout((3, 2), (2, 3)), Layout((3, 2), (1, 1))
        buffers = holding(dtype, woven, None), holding(dtype, windows)
        yield call("copy_strided", dtype, "interleaved-axes", *buffers, dst_layout=woven, src_layout=windows)
        halves = {"dst_layout": Layout((4, 5), (1, 4)), "src_layout": Layout((4, 5), None, 20)}
        yield call("copy_strided", dtype, "within-one-buffer", Buffer(dtype, 40), Within(0), **halves)
        for shape, first, second in _TRANSPOSES:
            buffers = out(dtype, math.prod(shape), first), Buffer(dtype, math.prod(shape), data.MIXED, first)
            yield call(
                "transpose",
                dtype,
                label(shape, axes=(first, second)),
                *buffers,
                shape=shape,
                first_axis=first,
                second_axis=second,
            )
        for rows, cols, dst_stride, src_stride in _ROWS:
            dst, src = Layout((rows, cols), (dst_stride, 1), 16), Layout((rows, cols), (src_stride, 1), rows % 2)
            yield call(
                "copy2d",
                dtype,
                label((rows, cols), strides=(dst_stride, src_stride)),
                out(dtype, dst.stop + 5),
                holding(dtype, src, data.MIXED),
                rows=rows,
                cols=cols,
                dst_stride=dst_stride,
                src_stride=src_stride,
                dst_offset=dst.offset,
                src_offset=src.offset,
            )
