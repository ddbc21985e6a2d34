"""Pools over the last axis or two of (batch, channels, ...). The batch may be left out."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from xnpy.core.dtypes import FLOATS, Array
from xnpy.core.errors import ArgumentError, needs
from xnpy.core.layout import CACHE_SIZE, Shape, dense
from xnpy.core.plans import Pool, per_axis
from xnpy.core.scalars import as_flag
from xnpy.core.storage import S
from xnpy.nn.filters import Filter, filtered, means
from xnpy.tensor import Tensor, arguments, reductions
from xnpy.tensor.arguments import Ints
from xnpy.tensor.creation import table
from xnpy.tensor.indexing import take
from xnpy.tensor.padding import padded
from xnpy.tensor.tensor import flat, wrap


def _extents(op: str, x: Tensor[S], axes: int) -> Shape:
    arguments.tensor(op, "x", x, FLOATS)
    if len(shape := x.layout.shape) - axes not in (1, 2):
        raise ArgumentError(needs(op, "x", f"of rank {axes + 2}, or {axes + 1} without a batch", f"shape {shape}"))
    return shape[-axes:]


@functools.lru_cache(maxsize=CACHE_SIZE)
def _plan(shape: Shape, window: Shape, stride: Shape, padding: Shape) -> Pool:
    """A 1-D pool is one of height 1."""
    axes, height = len(window), (1,) * (2 - len(window))
    planes = (1, *shape[:-axes])[-2:]
    return Pool((*planes, *height, *shape[-axes:]), height + window, stride=height + stride, padding=(0, *padding)[-2:])


def _by_op(kind: str, x: Tensor[S], window: Shape, stride: Shape, padding: Shape) -> Tensor[S]:
    plan, backend, axes = _plan(x.layout.shape, window, stride, padding), x.storage.owner, len(window)
    dst = backend.alloc_uninit(x.storage.dtype, count=plan.dst.size)
    method: Callable[..., None] = backend.max_pool2d if kind == "max" else backend.avg_pool2d
    method(dst, flat(x), plan=plan)
    return wrap(dst, dense((*x.layout.shape[:-axes], *plan.dst.shape[-axes:])))


class _Axis(NamedTuple):
    length: int
    window: int
    stride: int
    padding: int

    def windows(self, ceil_mode: bool) -> int:
        """With `ceil_mode` the last may pass the padding, if it starts within the axis."""
        spare = self.length + 2 * self.padding - self.window
        if not ceil_mode:
            return spare // self.stride + 1
        return min(-(-spare // self.stride), (self.length + self.padding - 1) // self.stride) + 1

    def overhang(self, windows: int) -> int:
        return max((windows - 1) * self.stride + self.window - self.padding - self.length, 0)


def _window_means(old: int, new: int, axis: _Axis, counts_padding: bool) -> tuple[Array, Array]:
    starts = np.arange(new) * axis.stride - axis.padding
    firsts, stops = np.maximum(starts, 0), np.minimum(starts + axis.window, old)
    divisors = np.minimum(starts + axis.window, old + axis.padding) - starts if counts_padding else stops - firsts
    return means(firsts, stops, divisors)


def _pool(
    op: str, x: Tensor[S], kernel_size: Ints, stride: Ints | None, padding: Ints, ceil_mode: bool, counts_padding: bool
) -> Tensor[S]:
    kind, rank = op[:3], int(op[-2])
    extents, window = _extents(op, x, rank), per_axis(op, "kernel_size", kernel_size, rank, 1)
    steps = window if stride is None else per_axis(op, "stride", stride, rank, 1)
    sides = per_axis(op, "padding", padding, rank, 0)
    ceil_mode, counts_padding = as_flag(op, "ceil_mode", ceil_mode), as_flag(op, "count_include_pad", counts_padding)
    if not ceil_mode and (counts_padding or not any(sides)):
        return _by_op(kind, x, window, steps, sides)
    axes = list(map(_Axis, extents, window, steps, sides))
    counts = [each.windows(ceil_mode) for each in axes]
    if counts == [each.windows(False) for each in axes] and (counts_padding or not any(sides)):
        return _by_op(kind, x, window, steps, sides)
    if min(*counts, *extents) < 1 or any(2 * each.padding > each.window for each in axes):
        needed = f"no smaller than the window {window} with its padding {sides}, which is at most half of that"
        raise ArgumentError(needs(op, "x", needed, f"shape {x.shape}"))
    if kind == "avg":
        return filtered(
            x,
            [
                Filter(_window_means, each.length, n, (each, counts_padding))
                for each, n in zip(axes, counts, strict=True)
            ],
        )
    amounts = tuple([(each.padding, each.overhang(n)) for each, n in zip(axes, counts, strict=True)])
    return _by_op(kind, padded(x, amounts, value=-math.inf), window, steps, (0,) * rank)


def max_pool1d(
    x: Tensor[S], /, kernel_size: Ints, *, stride: Ints | None = None, padding: Ints = 0, ceil_mode: bool = False
) -> Tensor[S]:
    """`max_pool2d` for (batch, channels, length)."""
    return _pool("max_pool1d", x, kernel_size, stride, padding, ceil_mode, True)


def max_pool2d(
    x: Tensor[S], /, kernel_size: Ints, *, stride: Ints | None = None, padding: Ints = 0, ceil_mode: bool = False
) -> Tensor[S]:
    """The max of each window of (batch, channels, height, width). The stride is the window by default.

    With `ceil_mode`, a last window that is cut short counts too.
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
    """`avg_pool2d` for (batch, channels, length)."""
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
    """The mean of each window, as in `max_pool2d`. With `count_include_pad`, the padding counts as zeros."""
    return _pool("avg_pool2d", x, kernel_size, stride, padding, ceil_mode, count_include_pad)


def _shares(old: int, new: int) -> tuple[Array, Array]:
    """The start and the stop of each window of an adaptive pool."""
    return np.arange(new) * old // new, -(-np.arange(1, new + 1) * old // new)


def share_means(old: int, new: int) -> tuple[Array, Array]:
    starts, stops = _shares(old, new)
    return means(starts, stops, stops - starts)


def _adaptive(op: str, x: Tensor[S], output_size: int | Sequence[int | None]) -> Tensor[S]:
    kind, rank = op.split("_")[1], int(op[-2])
    extents = _extents(op, x, rank)
    given = list(output_size) if isinstance(output_size, Sequence) else [output_size] * rank
    if len(given) == rank:
        given = [old if new is None else new for old, new in zip(extents, given, strict=True)]
    sizes = list(zip(extents, per_axis(op, "output_size", given, rank, 1), strict=True))  # type: ignore[arg-type]
    if 0 in extents:
        raise ArgumentError(needs(op, "x", "not empty along the axes that are pooled", f"shape {x.shape}"))
    if not any(old % new for old, new in sizes):
        window = tuple([old // new for old, new in sizes])
        return _by_op(kind, x, window, window, (0,) * rank)
    if kind == "avg":
        return filtered(x, [Filter(share_means, old, new) for old, new in sizes])
    for axis, (old, new) in enumerate(sizes, x.ndim - rank):
        starts, stops = _shares(old, new)
        # A shorter window repeats its last entry.
        ids = np.minimum(starts + np.arange((stops - starts).max())[:, None], stops - 1)
        x = reductions.max(take(x, table(ids, x.device), axis=axis), axis=axis)
    return x


def adaptive_avg_pool1d(x: Tensor[S], /, output_size: int | Sequence[int | None]) -> Tensor[S]:
    """The means of so many windows that share the last axis evenly, and overlap where they must."""
    return _adaptive("adaptive_avg_pool1d", x, output_size)


def adaptive_avg_pool2d(x: Tensor[S], /, output_size: int | Sequence[int | None]) -> Tensor[S]:
    """`adaptive_avg_pool1d` on the last two axes. A size of None keeps an axis."""
    return _adaptive("adaptive_avg_pool2d", x, output_size)


def adaptive_max_pool1d(x: Tensor[S], /, output_size: int | Sequence[int | None]) -> Tensor[S]:
    """`adaptive_avg_pool1d` with the max of each window."""
    return _adaptive("adaptive_max_pool1d", x, output_size)


def adaptive_max_pool2d(x: Tensor[S], /, output_size: int | Sequence[int | None]) -> Tensor[S]:
    """`adaptive_avg_pool2d` with the max of each window."""
    return _adaptive("adaptive_max_pool2d", x, output_size)
