"""Softmax and the norms."""

import math
from collections.abc import Callable
from typing import Any, Literal

import xnpy
from xnpy import Tensor, nn
from xnpy.onnx.operators.pools import windows
from xnpy.onnx.operators.shapes import flatten, padded
from xnpy.onnx.table import operator
from xnpy.onnx.values import axis_in, cast, spread_on, widened


def _hardmax(x: Tensor[Any], *, axis: int) -> Tensor[Any]:
    places = spread_on(axis, xnpy.arange(x.shape[axis], device=x.device), x.ndim)
    return xnpy.astype(places == xnpy.argmax(x, axis=axis, keepdims=True), x.dtype)


def log_softmax(x: Tensor[Any], *, axis: int) -> Tensor[Any]:
    """`nn.log_softmax` rounds the largest to 0 where the others are tiny, but ONNX asks for all its digits."""
    if not x.size:
        return x
    shifted = widened(x) - widened(xnpy.max(x, axis=axis, keepdims=True))
    powers, is_peak = xnpy.exp(shifted), shifted == 0
    peaks, others = (xnpy.sum(xnpy.where(each, powers, 0.0), axis=axis, keepdims=True) for each in (is_peak, ~is_peak))
    return xnpy.astype(shifted - xnpy.log1p(others + (peaks - 1)), x.dtype, copy=False)


def _along_an_axis(name: str, function: Callable[..., Tensor[Any]]) -> None:
    @operator(name, since=13)
    def along_one(x: Tensor[Any], *, axis: int = -1) -> Tensor[Any]:
        return function(x, axis=axis)

    @operator(name)
    def along_all_from(x: Tensor[Any], *, axis: int = 1) -> Tensor[Any]:
        return function(flatten(x, axis=axis_in(x.ndim, axis)), axis=-1).reshape(x.shape)


_along_an_axis("Softmax", nn.softmax)
_along_an_axis("LogSoftmax", log_softmax)
_along_an_axis("Hardmax", _hardmax)


def _from_axis(
    norm: Callable[..., Tensor[Any]], x: Tensor[Any], axis: int, eps: float, scale: Tensor[Any], *bias: Tensor[Any]
) -> Tensor[Any]:
    axis, vectors = axis_in(x.ndim, axis), (scale, *bias)
    if all(each.shape == x.shape[axis:] and each.dtype is x.dtype for each in vectors):
        if axis == x.ndim - 1:
            return norm(x, *vectors, eps=eps)
        return norm(flatten(x, axis=axis), *(each.reshape((-1,)) for each in vectors), eps=eps).reshape(x.shape)
    return sum(bias, xnpy.astype(norm(flatten(x, axis=axis), eps=eps).reshape(x.shape), scale.dtype) * scale)


@operator("LayerNormalization")
def layer_norm(
    x: Tensor[Any],
    scale: Tensor[Any],
    bias: Tensor[Any] | None = None,
    *,
    axis: int = -1,
    epsilon: float = 1e-5,
    stash_type: Literal[1] = 1,
) -> Tensor[Any]:
    return _from_axis(nn.layer_norm, x, axis, epsilon, scale, *(() if bias is None else (bias,)))


@operator("RMSNormalization")
def rms_norm(
    x: Tensor[Any], scale: Tensor[Any], *, axis: int = -1, epsilon: float = 1e-5, stash_type: Literal[1] = 1
) -> Tensor[Any]:
    return _from_axis(nn.rms_norm, x, axis, epsilon, scale)


@operator("BatchNormalization", since=7)
def batch_norm(
    x: Tensor[Any],
    scale: Tensor[Any],
    bias: Tensor[Any],
    mean: Tensor[Any],
    variance: Tensor[Any],
    *,
    epsilon: float = 1e-5,
    momentum: float = 0.9,
    spatial: Literal[1] = 1,
    training_mode: Literal[0] = 0,
) -> Tensor[Any]:
    vectors = mean, variance, scale, bias
    dtype = x.dtype if all(each.dtype is x.dtype for each in vectors) else x.dtype.compute
    return nn.batch_norm(
        x if x.ndim > 1 else x[:, None], *(cast(each, dtype) for each in vectors), eps=epsilon
    ).reshape(x.shape)


@operator("InstanceNormalization")
def instance_norm(x: Tensor[Any], scale: Tensor[Any], bias: Tensor[Any], *, epsilon: float = 1e-5) -> Tensor[Any]:
    return nn.instance_norm(x, weight=scale, bias=bias, eps=epsilon)


@operator("GroupNormalization", since=21)
def group_norm(
    x: Tensor[Any],
    scale: Tensor[Any],
    bias: Tensor[Any],
    *,
    num_groups: int,
    epsilon: float = 1e-5,
    stash_type: Literal[1] = 1,
) -> Tensor[Any]:
    return nn.group_norm(x, num_groups, scale, bias, eps=epsilon)


@operator("LpNormalization")
def lp_norm(x: Tensor[Any], *, axis: int = -1, p: Literal[1, 2] = 2) -> Tensor[Any]:
    return nn.normalize(x, p=p, axis=axis, eps=xnpy.finfo(x.dtype.compute).smallest_normal)


@operator("LRN")
def local_response_norm(
    x: Tensor[Any], *, size: int, alpha: float = 1e-4, beta: float = 0.75, bias: float = 1.0
) -> Tensor[Any]:
    wide = widened(x)
    squares = padded(wide * wide, [((size - 1) // 2, math.ceil((size - 1) / 2)), *[(0, 0)] * (x.ndim - 2)])
    sums = windows(squares, 1, x.shape[1], size).sum(axis=-1)
    return xnpy.astype(wide / (bias + alpha / size * sums) ** beta, x.dtype, copy=False)
