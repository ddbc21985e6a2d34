"""Quantizing, dequantizing, and products of codes."""

from collections.abc import Callable
from typing import Any, Final, Literal

import xnpy
from xnpy import DType, Tensor, nn
from xnpy.onnx.operators.arithmetic import convert
from xnpy.onnx.operators.convolutions import AutoPad, conv
from xnpy.onnx.table import operator
from xnpy.onnx.values import Array, Exact, along, axis_in, spread_on, widened

_EXACT_TERMS: Final = 512
"""So many products of a code's distance from its zero point and an int8 stay under 2**24, where float32 is exact."""


def _for_each_element(x: Tensor[Any], given: Tensor[Any], axis: int, block_size: int = 0) -> Array:
    """Scales or zero points as floats, in a shape that broadcasts to x's."""
    given = widened(given)
    if given.size == 1:
        return given.reshape(())
    if block_size:
        return along(xnpy.repeat(given, block_size, axis=axis), axis, slice(x.shape[axis]))
    return given if given.ndim > 1 else spread_on(axis_in(x.ndim, axis), given, x.ndim)


def _codes(steps: Tensor[Any], zero: Tensor[Any] | None, dtype: DType) -> Tensor[Any]:
    """A cast to an integer saturates."""
    steps = steps if dtype.is_float else xnpy.round(steps)
    codes: Tensor[Any] = convert(steps if zero is None else steps + zero, to=dtype)
    return codes


@operator("QuantizeLinear")
def quantize(
    x: Tensor[Any],
    scale: Exact,
    zero: Exact | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: DType | None = None,
    precision: Literal[0] = 0,
    saturate: Literal[1] = 1,
) -> Tensor[Any]:
    steps = widened(x) / _for_each_element(x, scale, axis, block_size)
    steps = widened(xnpy.astype(steps, scale.dtype)) if scale.dtype.is_half else steps
    if zero is None:
        return _codes(steps, None, output_dtype or xnpy.uint8)
    return _codes(steps, _for_each_element(x, zero, axis, block_size), zero.dtype)


def _centred(x: Tensor[Any], zero: Tensor[Any] | None, axis: int, block_size: int = 0) -> Tensor[Any]:
    wide: Tensor[Any] = widened(x)
    return wide if zero is None else wide - _for_each_element(x, zero, axis, block_size)


@operator("DequantizeLinear")
def dequantize(
    x: Tensor[Any],
    scale: Exact,
    zero: Exact | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: DType | None = None,
) -> Tensor[Any]:
    values = _centred(x, zero, axis, block_size) * _for_each_element(x, scale, axis, block_size)
    return xnpy.astype(values, output_dtype or scale.dtype, copy=False)


@operator("DynamicQuantizeLinear", most_outputs=3)
def quantize_dynamically(x: Tensor[Any]) -> tuple[Tensor[Any], ...]:
    x = widened(x)
    ends = x if x.size else xnpy.zeros((), device=x.device)
    low, high = xnpy.minimum(xnpy.min(ends), 0.0), xnpy.maximum(xnpy.max(ends), 0.0)
    scale = xnpy.where(high == low, 1.0, (high - low) / 255)
    zero = xnpy.round(xnpy.clip(-low / scale, 0, 255))
    return _codes(x / scale, zero, xnpy.uint8), scale, xnpy.astype(zero, xnpy.uint8)


def _exact_sum(terms: int, at_once: int, part: Callable[[slice], Tensor[Any]]) -> Tensor[Any]:
    """As int32, from parts that are short enough for float32."""
    starts = range(0, max(terms, 1), at_once)
    parts = (xnpy.astype(xnpy.round(part(slice(start, start + at_once))), xnpy.int32) for start in starts)
    return sum(parts, next(parts))


@operator("MatMulInteger")
def matmul_codes(
    a: Tensor[Any], b: Tensor[Any], a_zero: Tensor[Any] | None = None, b_zero: Tensor[Any] | None = None
) -> Tensor[Any]:
    rows = _centred(a, a_zero, -2)
    if b.ndim != 2 or b.dtype is not xnpy.int8:
        columns = _centred(b, b_zero, -1)
        return _exact_sum(a.shape[-1], _EXACT_TERMS // 2, lambda k: rows[..., k] @ along(columns, -min(b.ndim, 2), k))
    one = xnpy.ones((), device=b.device)
    products = _exact_sum(a.shape[-1], _EXACT_TERMS, lambda k: nn.linear(rows[..., k], b[k].mT, scale=one))
    if b_zero is None:
        return products
    return products - xnpy.astype(xnpy.sum(rows, axis=-1, keepdims=True), xnpy.int32) * b_zero


@operator("ConvInteger")
def convolve_codes(
    x: Tensor[Any],
    weight: Tensor[Any],
    x_zero: Tensor[Any] | None = None,
    weight_zero: Tensor[Any] | None = None,
    *,
    auto_pad: AutoPad = "NOTSET",
    dilations: list[int] | None = None,
    group: int = 1,
    kernel_shape: list[int] | None = None,
    pads: list[int] | None = None,
    strides: list[int] | None = None,
) -> Tensor[Any]:
    (batch, _, *sizes), channels, taps = x.shape, weight.shape[1], weight[0, 0].size
    groups, kernels = _centred(x, x_zero, 1).reshape((batch, group, channels, *sizes)), _centred(weight, weight_zero, 0)

    def part(k: slice) -> Tensor[Any]:
        inputs = groups[:, :, k].reshape((batch, -1, *sizes))
        return conv(
            inputs, kernels[:, k], auto_pad=auto_pad, dilations=dilations, group=group, pads=pads, strides=strides
        )

    return _exact_sum(channels, max(_EXACT_TERMS // 2 // taps, 1), part)


@operator("QLinearMatMul")
def matmul_to_codes(
    a: Tensor[Any],
    a_scale: Exact,
    a_zero: Exact,
    b: Tensor[Any],
    b_scale: Exact,
    b_zero: Exact,
    scale: Exact,
    zero: Exact,
) -> Tensor[Any]:
    if a.dtype.is_float or b.dtype.is_float:
        sums = _centred(a, a_zero, -2) @ _centred(b, b_zero, -1)
    else:
        sums = widened(matmul_codes(a, b, a_zero, b_zero))
    factor = _for_each_element(a, a_scale, -2) * _for_each_element(b, b_scale, -1) / _for_each_element(sums, scale, -2)
    return _codes(sums * factor, _for_each_element(sums, zero, -2), zero.dtype)


@operator("QLinearConv")
def convolve_to_codes(
    x: Tensor[Any],
    x_scale: Exact,
    x_zero: Tensor[Any],
    weight: Tensor[Any],
    weight_scale: Exact,
    weight_zero: Tensor[Any],
    scale: Exact,
    zero: Tensor[Any],
    bias: Tensor[Any] | None = None,
    *,
    auto_pad: AutoPad = "NOTSET",
    dilations: list[int] | None = None,
    group: int = 1,
    kernel_shape: list[int] | None = None,
    pads: list[int] | None = None,
    strides: list[int] | None = None,
) -> Tensor[Any]:
    sums = convolve_codes(
        x, weight, x_zero, weight_zero, auto_pad=auto_pad, dilations=dilations, group=group, pads=pads, strides=strides
    )
    sums = widened(sums if bias is None else sums + spread_on(1, bias, sums.ndim))
    of_x, of_weight, of_result = (_for_each_element(sums, each, 1) for each in (x_scale, weight_scale, scale))
    return _codes(sums * (of_x * of_weight / of_result), _for_each_element(sums, zero, 1), zero.dtype)
