"""Pooling, upsampling and resampling."""

import dataclasses
import math
from collections.abc import Iterator

from xnpy.conformance import data
from xnpy.conformance.case import Buffer, Call, Case, call, label, ordered, out
from xnpy.conformance.cases.choices import pairs
from xnpy.core.dtypes import FLOATS, DType, float32, int64
from xnpy.core.layout import Shape
from xnpy.core.plans import Pool

_POOLED = {
    "typical": data.TYPICAL,
    "negative": data.uniform(-9, -1),
    "specials": data.sprinkled(data.TYPICAL, 0.05, math.nan, -math.inf, math.inf),
}
_WINDOWS = (((1, 1), 0), ((2, 2), 0), ((2, 2), 1), ((3, 3), 1), ((2, 5), (0, 2)), ((7, 7), 0))
_WHOLE = (((0, 2, 4, 4), 2), ((2, 16, 112, 112), 3), ((1, 3, 60, 60), 60), ((70_001, 1, 2, 2), 2))
# The last two have source indices that a float scale gets wrong.
_WIDTHS = ((3, 0), (1, 5), (7, 7), (7, 14), (5, 33), (33, 5), (3, 70_001), (14, 46), (26, 22))


def resample(dtype: DType, src: DType, sizes: Shape, contents: str = "typical", shift: int = 0) -> Call:
    """Some of its windows pass the ends of the axis, and some weights are 0."""
    options = dict(zip(("outer", "dim", "inner", "size", "taps"), sizes, strict=True))
    outer, dim, inner, size, taps = sizes
    starts = data.sprinkled(data.integers(-taps, dim), 0.1 * (contents == "specials"), 2**63 - 1, -(2**63), 2**32)
    if contents == "rising":
        starts = data.computed("rising", lambda i: i * dim // size - taps // 2)
    buffers = (
        out(dtype, outer * size * inner, shift),
        Buffer(src, outer * dim * inner, _POOLED.get(contents, data.TYPICAL), shift),
        Buffer(int64, size, starts),
        Buffer(dtype.compute, taps * size, data.sprinkled(data.TYPICAL, 0.2, 0.0)),
    )
    return call("resample", dtype, label(sizes, contents, src=src), *buffers, **options)


def _filters() -> Iterator[Case]:
    mixes = [(dtype, dtype) for dtype in ordered(FLOATS)]
    mixes += [mix for half in ordered(FLOATS) if half.is_half for mix in ((half, float32), (float32, half))]
    for dtype, src in mixes:
        for turn, sizes in enumerate(((11, 20, 1, 37, 4), (3, 37, 1, 9, 11), (2, 9, 3, 5, 2), (2, 7, 70, 12, 3))):
            for contents in ("rising", "specials"):
                yield resample(dtype, src, sizes, contents, turn % 2)
    for sizes in (
        (0, 3, 2, 3, 2), (2, 3, 2, 0, 2), (1, 1, 1, 1, 1), (70_001, 2, 1, 3, 2), (1, 900, 1, 70_001, 2),
        (3, 5000, 2, 2, 3000), (40, 32, 64, 64, 2), (9, 640, 1, 224, 6), (9, 16, 1, 64, 2), (9, 33, 1, 32, 4),
    ):  # fmt: skip
        yield resample(float32, float32, sizes, "rising")
    yield resample(float32, float32, (9, 300, 1, 100, 3))
    for sizes in ((2, 0, 2, 3, 2), (2, 3, 2, 3, 0)):
        yield dataclasses.replace(resample(float32, float32, sizes), raises=ValueError)
    for dtype, src in ((DType.float16, DType.bfloat16), (float32, DType.float64)):
        yield dataclasses.replace(resample(dtype, src, (2, 3, 2, 3, 2)), raises=TypeError)


def _pool_options(op: str, dtype: DType) -> Iterator[Case]:
    shapes = (2, 3, 8, 39), (1, 2, 2, 6)
    counts = (True, False) if op == "avg_pool2d" else (True,)
    for each in pairs(shape=shapes, window=(2, 3, 4), stride=(2, 3), ceil_mode=(True, False), counts=counts):
        shape, window, stride, ceil_mode, counts_padding = each.values()
        options = {"stride": stride, "padding": 1 + window // 4, "ceil_mode": ceil_mode}
        plan = Pool(shape, window, **options, count_include_pad=counts_padding)
        buffers = out(dtype, plan.dst.size), Buffer(dtype, plan.src.size, _POOLED["negative"])
        yield call(op, dtype, label(shape, window=window, **options, counts=counts_padding), *buffers, plan=plan)
    plan = Pool((1, 2, 2, 40), 3, stride=2, ceil_mode=True)
    yield call(op, dtype, "window-past-the-input", out(dtype, plan.dst.size), Buffer(dtype, plan.src.size), plan=plan)


def cases() -> Iterator[Case]:
    yield from _filters()
    for op in ("avg_pool2d", "max_pool2d"):
        for dtype in ordered(FLOATS):
            for each in pairs(
                shape=((1, 1, 7, 7), (2, 3, 9, 38)),
                window=range(len(_WINDOWS)),
                stride=(None, 1, 2, (3, 2)),
                values=list(_POOLED),
            ):
                window, padding = _WINDOWS[each["window"]]
                plan = Pool(each["shape"], window, stride=each["stride"], padding=padding)
                name = label(each["shape"], each["values"], window=window, stride=each["stride"], padding=padding)
                src = Buffer(dtype, plan.src.size, _POOLED[each["values"]], 1)
                yield call(op, dtype, name, out(dtype, plan.dst.size), src, plan=plan)
            yield from _pool_options(op, dtype)
            for shape, side in _WHOLE:
                plan = Pool(shape, side)
                src = Buffer(dtype, plan.src.size, data.uniform(0, 100))
                yield call(op, dtype, label(shape, window=side), out(dtype, plan.dst.size), src, plan=plan)
    many = out(float32, 70_001 * 3), Buffer(float32, 70_001 * 2)
    yield call("upsample_nearest1d", float32, "many-rows", *many, rows=70_001, width=2, dst_width=3)
    sizes = {"planes": 70_001, "height": 2, "width": 1, "dst_height": 3, "dst_width": 1}
    yield call("upsample_nearest2d", float32, "many-planes", *many, **sizes)
    for dtype in DType:
        for turn, (width, dst_width) in enumerate(_WIDTHS):
            buffers = out(dtype, 3 * dst_width, turn % 2), Buffer(dtype, 3 * width, data.MIXED)
            yield call(
                "upsample_nearest1d",
                dtype,
                f"{width}-to-{dst_width}",
                *buffers,
                rows=3,
                width=width,
                dst_width=dst_width,
            )
            height, dst_height = _WIDTHS[-1 - turn % 2] if dst_width < 100 else (2, 1)
            buffers = out(dtype, 2 * dst_height * dst_width), Buffer(dtype, 2 * height * width, data.MIXED)
            yield call(
                "upsample_nearest2d",
                dtype,
                f"{height}x{width}-to-{dst_height}x{dst_width}",
                *buffers,
                planes=2,
                height=height,
                width=width,
                dst_height=dst_height,
                dst_width=dst_width,
            )
