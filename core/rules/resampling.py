"""Pooling, upsampling and resampling."""

import math
from typing import Final

from xnpy.core.dtypes import ALL, FLOATS, int64
from xnpy.core.layout import Layout, Shape, dense
from xnpy.core.op import Op
from xnpy.core.plans import Pool
from xnpy.core.rules.checks import not_empty, separate, target
from xnpy.core.storage import AnyBackend, Storage

_RESAMPLED_FROM: Final = {
    dst: frozenset(src for src in FLOATS if src in (dst, dst.compute) or src.compute is dst) for dst in FLOATS
}


def _pool(op: str, backend: AnyBackend, dst: Storage, src: Storage, plan: Pool) -> bool:
    dtype = target(op, "dst", backend, dst, FLOATS, plan.dst.size)
    separate(op, "src", backend, src, (dtype,), plan.src.size, dst, plan.dst.size)
    return plan.dst.size > 0


def _upsample(op: str, backend: AnyBackend, dst: Storage, src: Storage, planes: int, old: Shape, new: Shape) -> bool:
    written = planes * math.prod(new)
    dtype = target(op, "dst", backend, dst, ALL, written)
    separate(op, "src", backend, src, (dtype,), planes * math.prod(old), dst, written)
    if written:
        not_empty(op, "the size of src", old)
    return written > 0


def _upsample1d(
    op: str, backend: AnyBackend, dst: Storage, src: Storage, rows: int, width: int, dst_width: int
) -> bool:
    return _upsample(op, backend, dst, src, rows, (width,), (dst_width,))


def _upsample2d(
    op: str,
    backend: AnyBackend,
    dst: Storage,
    src: Storage,
    planes: int,
    height: int,
    width: int,
    dst_height: int,
    dst_width: int,
) -> bool:
    return _upsample(op, backend, dst, src, planes, (height, width), (dst_height, dst_width))


def _upsample2d_layouts(planes: int, height: int, width: int, dst_height: int, dst_width: int) -> list[Layout]:
    return [dense((planes, dst_height, dst_width)), dense((planes, height, width))]


def _resample(
    op: str,
    backend: AnyBackend,
    dst: Storage,
    src: Storage,
    starts: Storage,
    weights: Storage,
    outer: int,
    dim: int,
    inner: int,
    size: int,
    taps: int,
) -> bool:
    written = outer * size * inner
    dtype = target(op, "dst", backend, dst, FLOATS, written)
    separate(op, "src", backend, src, _RESAMPLED_FROM[dtype], outer * dim * inner, dst, written)
    separate(op, "starts", backend, starts, (int64,), size, dst, written)
    separate(op, "weights", backend, weights, (dtype.compute,), taps * size, dst, written)
    if written:
        not_empty(op, "dim and taps", (dim, taps))
    return written > 0


def _resample_layouts(outer: int, dim: int, inner: int, size: int, taps: int) -> list[Layout]:
    return [dense((outer, size, inner)), dense((outer, dim, inner)), dense((size,)), dense((taps, size))]


_CEIL_MODE: Final = {"ceil_mode": lambda plan: plan.ceil_mode}
_EXCLUDED_PADDING: Final = {"excluded_padding": lambda plan: not plan.count_include_pad}

OPS = (
    Op("avg_pool2d", _pool, lambda plan: [plan.dst, plan.src], options=_CEIL_MODE | _EXCLUDED_PADDING),
    Op("max_pool2d", _pool, lambda plan: [plan.dst, plan.src], options=_CEIL_MODE),
    Op(
        "upsample_nearest1d",
        _upsample1d,
        lambda rows, width, dst_width: [dense((rows, dst_width)), dense((rows, width))],
        hands_to="upsample_nearest2d",
    ),
    Op("upsample_nearest2d", _upsample2d, _upsample2d_layouts),
    Op("resample", _resample, _resample_layouts),
)
