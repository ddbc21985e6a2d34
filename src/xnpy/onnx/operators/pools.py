"""Pools. Those that `xnpy.nn` lacks go one axis at a time, as both a sum and a max can."""

from typing import Any, Literal

import numpy as np

import xnpy
from xnpy import Tensor, nn
from xnpy.onnx.operators.convolutions import AutoPad, Sliding
from xnpy.onnx.operators.shapes import padded
from xnpy.onnx.table import operator
from xnpy.onnx.values import extremes, on_device, spread_on, widened


def windows(x: Tensor[Any], axis: int, count: int, taps: int, stride: int = 1, dilation: int = 1) -> Tensor[Any]:
    """A view with so many windows along the axis, and the taps of each along a new last one."""
    if (count - 1) * stride + (taps - 1) * dilation >= x.shape[axis] or min(count, taps, stride, dilation) < 1:
        raise xnpy.ArgumentError(f"a window of {taps} taps does not fit an axis of {x.shape[axis]}")
    shape, strides = [*x.shape, taps], [*x.layout.strides, x.layout.strides[axis] * dilation]
    shape[axis], strides[axis] = count, strides[axis] * stride
    return xnpy.as_strided(x, shape, strides)


def _counts(x: Tensor[Any], sliding: Sliding, ceil_mode: int) -> list[int]:
    counts = []
    for n, span, stride, (before, after) in zip(x.shape[2:], sliding.spans, sliding.strides, sliding.pads, strict=True):
        last = (n + before + after - span + (stride - 1) * ceil_mode) // stride
        # Rounding up adds no window that starts in the padding.
        counts.append(last + 1 - bool(ceil_mode and last * stride >= n + before))
    return counts


def _pooled(x: Tensor[Any], sliding: Sliding, ceil_mode: int, method: Literal["sum", "max"]) -> Tensor[Any]:
    each = zip(_counts(x, sliding, ceil_mode), sliding.spans, *sliding, strict=True)
    for axis, (count, span, taps, stride, dilation, (before, _)) in enumerate(each, 2):
        after = max((count - 1) * stride + span - before - x.shape[axis], 0)
        amounts = [(before, after), *[(0, 0)] * (x.ndim - 1 - axis)]
        x = padded(x, amounts, value=extremes(x.dtype)[0] if method == "max" else 0)
        x = getattr(windows(x, axis, count, taps, stride, dilation), method)(axis=-1)
    return x


def _usual(x: Tensor[Any], sliding: Sliding, ceil_mode: int) -> dict[str, Any] | None:
    """The options for `nn`'s pools, if those take it."""
    taps, strides, dilations, pads = sliding
    has_their_pads = all(before == after <= min(n // 2, 128) for (before, after), n in zip(pads, taps, strict=True))
    if len(taps) <= 2 and x.dtype.is_float and set(dilations) == {1} and has_their_pads:
        return {"kernel_size": taps, "stride": strides, "padding": [n for n, _ in pads], "ceil_mode": bool(ceil_mode)}
    return None


@operator("MaxPool")
def max_pool(
    x: Tensor[Any],
    *,
    kernel_shape: list[int],
    auto_pad: AutoPad = "NOTSET",
    ceil_mode: Literal[0, 1] = 0,
    dilations: list[int] | None = None,
    pads: list[int] | None = None,
    storage_order: int = 0,
    strides: list[int] | None = None,
) -> Tensor[Any]:
    """`storage_order` concerns only an output that is refused."""
    sliding = Sliding.of(kernel_shape, strides, dilations, pads).over(x.shape[2:], auto_pad)
    if options := _usual(x, sliding, ceil_mode):
        return (nn.max_pool1d if x.ndim == 3 else nn.max_pool2d)(x, **options)
    return _pooled(x, sliding, ceil_mode, "max")


def _is_disputed(options: dict[str, Any]) -> str | None:
    """onnx then counts the taps that rounding up has added, and onnxruntime does not."""
    has_all = options["ceil_mode"] and options["count_include_pad"] and max(options["dilations"] or [1]) > 1
    return "ceil_mode, count_include_pad and dilations together" if has_all else None


@operator("AveragePool", refuses=_is_disputed)
def average_pool(
    x: Tensor[Any],
    *,
    kernel_shape: list[int],
    auto_pad: AutoPad = "NOTSET",
    ceil_mode: Literal[0, 1] = 0,
    count_include_pad: int = 0,
    dilations: list[int] | None = None,
    pads: list[int] | None = None,
    strides: list[int] | None = None,
) -> Tensor[Any]:
    sliding = Sliding.of(kernel_shape, strides, dilations, pads).over(x.shape[2:], auto_pad)
    if options := _usual(x, sliding, ceil_mode):
        return (nn.avg_pool1d if x.ndim == 3 else nn.avg_pool2d)(
            x, **options, count_include_pad=bool(count_include_pad)
        )
    means = _pooled(widened(x), sliding, ceil_mode, "sum")
    for axis, (taps, stride, dilation, (before, after)) in enumerate(zip(*sliding, strict=True), 2):
        places = np.arange(means.shape[axis])[:, None] * stride + np.arange(taps) * dilation - before
        low, high = (-before, x.shape[axis] + after) if count_include_pad else (0, x.shape[axis])
        counted = ((low <= places) & (places < high)).sum(axis=1)
        means = means / on_device(spread_on(axis, counted, x.ndim), x.device, means.dtype)
    return xnpy.astype(means, x.dtype, copy=False)


@operator("LpPool", since=2)
def lp_pool(
    x: Tensor[Any],
    *,
    kernel_shape: list[int],
    auto_pad: AutoPad = "NOTSET",
    ceil_mode: Literal[0, 1] = 0,
    dilations: list[int] | None = None,
    p: int = 2,
    pads: list[int] | None = None,
    strides: list[int] | None = None,
) -> Tensor[Any]:
    sliding = Sliding.of(kernel_shape, strides, dilations, pads).over(x.shape[2:], auto_pad)
    return xnpy.astype(_pooled(abs(widened(x)) ** p, sliding, ceil_mode, "sum") ** (1 / p), x.dtype, copy=False)


@operator("GlobalAveragePool")
def global_average_pool(x: Tensor[Any]) -> Tensor[Any]:
    return xnpy.mean(x, axis=tuple(range(2, x.ndim)), keepdims=True)


@operator("GlobalMaxPool")
def global_max_pool(x: Tensor[Any]) -> Tensor[Any]:
    return xnpy.max(x, axis=tuple(range(2, x.ndim)), keepdims=True)


@operator("GlobalLpPool", since=2)
def global_lp_pool(x: Tensor[Any], *, p: int = 2) -> Tensor[Any]:
    sums = xnpy.sum(abs(widened(x)) ** p, axis=tuple(range(2, x.ndim)), keepdims=True)
    return xnpy.astype(sums ** (1 / p), x.dtype, copy=False)
