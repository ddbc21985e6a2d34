"""Pooling as a reduction over windows, and upsampling and resampling as lookups."""

import math

import numpy as np

from xnpy.core.defaults.view import Operand, View, pieces
from xnpy.core.dtypes import Array
from xnpy.core.plans import Pool
from xnpy.core.storage import AnyBackend, Storage


def _counted(plan: Pool, axis: int) -> Array:
    """How many entries of each window on an axis count toward its mean."""
    padding, length = plan.padding[axis], plan.src.shape[2 + axis]
    starts, margin = np.arange(plan.dst.shape[2 + axis]) * plan.stride[axis] - padding, padding * plan.count_include_pad
    return np.asarray(np.minimum(starts + plan.window[axis], length + margin) - np.maximum(starts, -margin))


def pool2d(backend: AnyBackend, dst: Storage, src: Storage, plan: Pool, *, average: bool) -> None:
    batch, channels, height, width = plan.dst.shape
    planes, area = batch * channels, math.prod(plan.window)
    result = View.dense(backend, dst, planes, height * width, 1)
    images = View.dense(backend, src, planes, *plan.src.shape[2:])
    divisors: Operand = area
    if average and (plan.ceil_mode or not plan.count_include_pad):
        counts = np.outer(_counted(plan, 0), _counted(plan, 1)).reshape(-1, 1)
        divisors = View.of(backend, counts.astype(src.dtype.compute.numpy))
    # With `ceil_mode` the last window may reach past the padding. Both sides get more, and the front's is cut off.
    spare = [each - 1 if plan.ceil_mode else 0 for each in plan.window]
    margins = tuple([each + more for each, more in zip(plan.padding, spare, strict=True)])
    for start, count in pieces(planes, height * width * area):
        padded = images.narrow(0, start, count).widened().padded(margins, 0.0 if average else -math.inf)
        for axis, skipped in enumerate(spare, 1):
            padded = padded.narrow(axis, skipped, padded.shape[axis] - skipped)
        windows = padded.windows(plan.window, plan.stride, (1, 1), (height, width)).reshape(count, height * width, area)
        pooled = windows.reduce("sum", 2) / divisors if average else windows.reduce("max", 2)
        result.narrow(0, start, count).assign(pooled)


def upsample_nearest2d(
    backend: AnyBackend,
    dst: Storage,
    src: Storage,
    planes: int,
    height: int,
    width: int,
    dst_height: int,
    dst_width: int,
) -> None:
    x = View.dense(backend, src, planes, height, width)
    for axis, size in ((2, dst_width), (1, dst_height)):
        if size != x.shape[axis]:
            x = x.take(axis, View.of(backend, np.arange(size, dtype=np.int64) * x.shape[axis] // size))
    View.dense(backend, dst, *x.shape).assign(x)


def resample(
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
) -> None:
    x, result = View.dense(backend, src, outer, dim, inner), View.dense(backend, dst, outer, size, inner)
    first = View.dense(backend, starts, size).binary("maximum", -taps).binary("minimum", dim)
    positions = (first + first.arange(0, taps).reshape(taps, 1)).binary("maximum", 0).binary("minimum", dim - 1)
    factors = View.dense(backend, weights, taps, size, 1)
    counts = factors.compare("ne", 0)
    for start, count in pieces(outer, taps * size * inner):
        terms = x.narrow(0, start, count).take(1, positions).widened() * factors
        result.narrow(0, start, count).assign(terms.keep(counts, 0).reduce("sum", 1).reshape(count, size, inner))
