"""Pools over the last axis or two of (batch, channels, ...). The batch may be left out."""

import functools
import operator
from collections.abc import Sequence
from typing import Any, cast

import numpy as np

from xnpy.core.dtypes import FLOATS, Array, DType
from xnpy.core.errors import ArgumentError, needs
from xnpy.core.layout import CACHE_SIZE, Layout, Shape, dense
from xnpy.core.plans import Pool, per_axis
from xnpy.core.scalars import as_flag
from xnpy.core.storage import S, is_host
from xnpy.nn.filters import Filter, filtered
from xnpy.tensor import Tensor, arguments, reductions
from xnpy.tensor.arguments import Ints
from xnpy.tensor.indexing import take
from xnpy.tensor.kept_tables import kept_tables
from xnpy.tensor.tensor import flat, wrap


def _extents(op: str, x: Tensor[S]) -> Shape:
    axes = 1 if op.endswith("1d") else 2
    arguments.tensor(op, "x", x, FLOATS)
    if len(shape := x.layout.shape) - axes not in (1, 2):
        raise ArgumentError(needs(op, "x", f"of rank {axes + 2}, or {axes + 1} without a batch", f"shape {shape}"))
    return shape[-axes:]


@functools.lru_cache(maxsize=CACHE_SIZE)
def _plan(
    shape: Shape, window: Shape, stride: Shape, padding: Shape, ceil_mode: bool, counts_padding: bool
) -> tuple[Pool, Layout]:
    """The plan, and the result's layout. A 1-D pool is a 2-D one of height 1."""
    axes, height = len(window), (1,) * (2 - len(window))
    plan = Pool(
        (*(1, *shape[:-axes])[-2:], *height, *shape[-axes:]),
        height + window,
        stride=height + stride,
        padding=(0, *padding)[-2:],
        ceil_mode=ceil_mode,
        count_include_pad=counts_padding,
    )
    return plan, dense((*shape[:-axes], *plan.dst.shape[-axes:]))


def _run(is_max: bool, x: Tensor[S], plan: Pool, layout: Layout) -> Tensor[S]:
    backend = x.storage.owner
    dst = backend.alloc_uninit(x.storage.dtype, count=layout.size)
    (backend.max_pool2d if is_max else backend.avg_pool2d)(dst, flat(x), plan=plan)
    return wrap(dst, layout)


def _pool(
    op: str, x: Tensor[S], kernel_size: Ints, stride: Ints | None, padding: Ints, ceil_mode: bool, counts_padding: bool
) -> Tensor[S]:
    rank = len(_extents(op, x))
    window = per_axis(op, "kernel_size", kernel_size, rank, 1)
    steps = window if stride is None else per_axis(op, "stride", stride, rank, 1)
    flags = as_flag(op, "ceil_mode", ceil_mode), as_flag(op, "count_include_pad", counts_padding)
    return _run(
        "max" in op, x, *_plan(x.layout.shape, window, steps, per_axis(op, "padding", padding, rank, 0), *flags)
    )


def max_pool1d(
    x: Tensor[S], /, kernel_size: Ints, *, stride: Ints | None = None, padding: Ints = 0, ceil_mode: bool = False
) -> Tensor[S]:
    """The largest float in each window along the last axis of `(batch, channels, length)` or `(channels, length)`.

    `stride` is `kernel_size` by default. `padding` is at most half a window, and is never the largest. With
    `ceil_mode`, a last window that is cut short counts too.
    """
    return _pool("max_pool1d", x, kernel_size, stride, padding, ceil_mode, True)


def max_pool2d(
    x: Tensor[S], /, kernel_size: Ints, *, stride: Ints | None = None, padding: Ints = 0, ceil_mode: bool = False
) -> Tensor[S]:
    """The largest float in each window of `(batch, channels, height, width)`. The batch may be left out.

    Each size is one number, or one for each axis. `stride` is `kernel_size` by default. `padding` is at most half a
    window, and is never the largest. With `ceil_mode`, a last window that is cut short counts too.
    """
    return _pool("max_pool2d", x, kernel_size, stride, padding, ceil_mode, True)


def avg_pool1d(
    x: Tensor[S],
    /,
    kernel_size: Ints,
    *,
    stride: Ints | None = None,
    padding: Ints = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
) -> Tensor[S]:
    """The mean of each window along the last axis of `(batch, channels, length)` or `(channels, length)`.

    `stride` is `kernel_size` by default. `padding` is at most half a window, and with `count_include_pad` counts as
    zeros. With `ceil_mode`, a last window that is cut short counts too.
    """
    return _pool("avg_pool1d", x, kernel_size, stride, padding, ceil_mode, count_include_pad)


def avg_pool2d(
    x: Tensor[S],
    /,
    kernel_size: Ints,
    *,
    stride: Ints | None = None,
    padding: Ints = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
) -> Tensor[S]:
    """The mean of each window of `(batch, channels, height, width)`. The batch may be left out.

    Each size is one number, or one for each axis. `stride` is `kernel_size` by default. `padding` is at most half a
    window, and with `count_include_pad` counts as zeros. With `ceil_mode`, a last window that is cut short counts too.
    """
    return _pool("avg_pool2d", x, kernel_size, stride, padding, ceil_mode, count_include_pad)


def _shares(old: int, new: int) -> tuple[Array, Array]:
    """The start and the stop of each window of an adaptive pool."""
    return np.arange(new) * old // new, -(-np.arange(1, new + 1) * old // new)


def share_means(old: int, new: int, dtype: DType) -> tuple[Array, Array]:
    """The filter that averages each window of an adaptive pool."""
    starts, stops = _shares(old, new)
    return starts, (np.arange((stops - starts).max())[:, None] < stops - starts) / (stops - starts)


def _share_positions(old: int, new: int) -> tuple[Array]:
    """The positions in each window of an adaptive pool, as (taps, new). A shorter window repeats its last one."""
    starts, stops = _shares(old, new)
    return (np.minimum(starts + np.arange((stops - starts).max())[:, None], stops - 1),)


def _adaptive(op: str, x: Tensor[S], output_size: int | Sequence[int | None]) -> Tensor[S]:
    extents, given = _extents(op, x), cast(Any, output_size)
    if type(given) is not int and isinstance(given, Sequence) and len(given) == len(extents):
        given = tuple([old if new is None else new for old, new in zip(extents, given, strict=True)])
    sizes = per_axis(op, "output_size", given, len(extents), 1)
    if 0 in extents:
        raise ArgumentError(needs(op, "x", "not empty along the axes that are pooled", f"shape {x.shape}"))
    window, is_max = tuple(map(operator.floordiv, extents, sizes)), "max" in op
    # On a host, windows that lie far apart take less time one axis after the other.
    is_sparse = not is_max and window[-1] > 2 and sizes[-1] > 1 and is_host(x.storage.owner)
    if not is_sparse and not any(map(operator.mod, extents, sizes)):
        return _run(is_max, x, *_plan(x.layout.shape, window, window, (0,) * len(window), False, True))
    if not is_max:
        return filtered(x, tuple([Filter(share_means, *each) for each in zip(extents, sizes, strict=True)]))
    for axis, each in enumerate(zip(extents, sizes, strict=True), x.ndim - len(sizes)):
        x = reductions.max(take(x, *kept_tables(x.device, _share_positions, *each), axis=axis), axis=axis)
    return x


def adaptive_avg_pool1d(x: Tensor[S], /, output_size: int | Sequence[int | None]) -> Tensor[S]:
    """The means of `output_size` windows along the last axis of `(batch, channels, length)` or `(channels, length)`.

    The windows share the axis evenly, and overlap where they must.
    """
    return _adaptive("adaptive_avg_pool1d", x, output_size)


def adaptive_avg_pool2d(x: Tensor[S], /, output_size: int | Sequence[int | None]) -> Tensor[S]:
    """The means of windows that bring `(batch, channels, height, width)` to `output_size`. The batch may be left out.

    The windows share each axis evenly, and overlap where they must. `output_size` is one number, or a pair in which
    `None` keeps an axis as it is.
    """
    return _adaptive("adaptive_avg_pool2d", x, output_size)


def adaptive_max_pool1d(x: Tensor[S], /, output_size: int | Sequence[int | None]) -> Tensor[S]:
    """The largest float in each of `output_size` windows along `(batch, channels, length)` or `(channels, length)`.

    The windows share the last axis evenly, and overlap where they must.
    """
    return _adaptive("adaptive_max_pool1d", x, output_size)


def adaptive_max_pool2d(x: Tensor[S], /, output_size: int | Sequence[int | None]) -> Tensor[S]:
    """The largest float in each of the windows that bring `(batch, channels, height, width)` to `output_size`.

    The batch may be left out. The windows share each axis evenly, and overlap where they must. `output_size` is one
    number, or a pair in which `None` keeps an axis as it is.
    """
    return _adaptive("adaptive_max_pool2d", x, output_size)
