"""softmax and the norms."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from xnpy.conformance import data
from xnpy.conformance.case import Buffer, Call, Case, Within, call, label, ordered, out
from xnpy.core.dtypes import FLOATS, Array, DType, float16

_SHAPES = (
    (0, 5), (5, 0), (3, 1), (9, 7), (5, 33), (67, 64), (33, 128), (5, 257), (1, 576), (9, 896), (3, 1025), (3, 2048),
    (3, 3583), (33, 4096), (2, 8193), (2, 16_384), (2, 32_769), (2, 131_075), (1, 2**19 + 9), (70_001, 3),
)  # fmt: skip


def row_op(
    op: str,
    dtype: DType,
    name: str,
    rows: int,
    cols: int,
    values: data.Data,
    *,
    shifts: tuple[int, int] = (0, 0),
    in_place: bool = False,
    weight: data.Data = data.TYPICAL,
    bias: data.Data = data.TYPICAL,
    **options: Any,
) -> Call:
    """A call of `softmax`, `rms_norm` or `layer_norm`."""
    x = Buffer(dtype, rows * cols, values, shifts[1])
    buffers: list[Buffer | Within] = [x, Within(0)] if in_place else [out(dtype, rows * cols, shifts[0]), x]
    if op != "softmax":
        options.setdefault("eps", 1e-5)
        buffers.append(Buffer(dtype, cols, weight, shifts[1]))
    if op == "layer_norm":
        buffers.append(Buffer(dtype, cols, bias, shifts[0]))
    return call(op, dtype, name, *buffers, rows=rows, cols=cols, **options)


def _constant_rows(cols: int, dtype: DType) -> data.Data:
    """Constant rows, whose mean no sum gives exactly, between ordinary ones. The last one's sum overflows float32."""
    levels = np.array([987.654, 0.1, -31_337.7, 60_001.3 if dtype is float16 else 1.1e38])

    def draw(random: data.Random, _: DType, count: int) -> Array:
        row = np.arange(count) // cols
        return np.where(row % 2, levels[row // 2 % len(levels)], random.normal(0.5, 2.0, count))

    return data.Data("constant rows", draw)


def cases() -> Iterator[Case]:
    off_centre = data.normal(2.0, 0.5)
    for dtype in ordered(FLOATS):
        for op in ("softmax", "rms_norm", "layer_norm"):
            for rows, cols in _SHAPES:
                yield row_op(op, dtype, label((rows, cols)), rows, cols, off_centre)
            for rows, cols in ((5, 24), (3, 1024), (2, 40_000)):
                shape = label((rows, cols))
                for shifts in ((0, 1), (1, 0), (3, 3)):
                    yield row_op(op, dtype, label(shape, shifts=shifts), rows, cols, off_centre, shifts=shifts)
                yield row_op(op, dtype, f"{shape},in-place", rows, cols + 1, off_centre, in_place=True)
                specials = data.sprinkled(off_centre, 0.5 / cols, math.nan, math.inf, -math.inf)
                yield row_op(op, dtype, f"{shape},specials", 8, cols, specials)
            # Equal terms make the errors of a sum in order add up.
            yield row_op(op, dtype, "long-sum", 1, 1 << 19, data.values(0.1, 0.7, 0.7, 0.7))
            yield row_op(op, dtype, "zeros", 2, 33, data.values(0.0))
        for cols in (7, 300, 768, 5001, 40_000, 300_001):
            yield row_op("layer_norm", dtype, label("constant-rows", cols), 8, cols, _constant_rows(cols, dtype))
        for cols in (5, 300, 40_000):
            yield row_op("softmax", dtype, label("wide-range", cols), 3, cols, data.normal(60.0))
            yield row_op("softmax", dtype, label("far-from-zero", cols), 3, cols, data.normal(3.0, -20_000.0))
            yield row_op("softmax", dtype, label("masked", cols), 9, cols, data.sprinkled(off_centre, 0.7, -math.inf))
            yield row_op("softmax", dtype, label("all-masked", cols), 2, cols, data.values(-math.inf))
            late = data.computed("-inf but for the last two", lambda i: np.where(i < i.size - 2, -np.inf, 1.0))
            yield row_op("softmax", dtype, label("masked-prefix", cols), 1, cols, late)
            for op in ("rms_norm", "layer_norm"):
                for eps in (0.0, 0.5):
                    yield row_op(op, dtype, label(cols, eps=eps), 3, cols, off_centre, eps=eps)
                yield row_op(op, dtype, label("small", cols), 3, cols, data.normal(1e-3))
                yield row_op(op, dtype, label("large", cols), 3, cols, data.normal(1e4))
            yield row_op("layer_norm", dtype, label("large-mean", cols), 3, cols, data.normal(4.0, 10_000.0))
            yield row_op(
                "layer_norm", dtype, label("keep-mean", cols), 3, cols, data.normal(1.0, 2.0), remove_mean=False
            )
