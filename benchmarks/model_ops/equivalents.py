"""PyTorch's functions in xnpy, under PyTorch's names and signatures. Options that no model here uses are left out."""

from collections.abc import Callable
from typing import Any

import xnpy
from xnpy import Tensor, nn

Function = Callable[..., Any]


def _same(function: Function) -> Function:
    return lambda x, inplace=False: function(x)


def _convolution(function: Function, *names: str) -> Function:
    """PyTorch takes the options that are named by position too."""

    def convolve(x: Tensor, weight: Tensor, bias: Tensor | None = None, *given: Any, **options: Any) -> Any:
        options.update(zip(names, given, strict=False))
        if isinstance(padding := options.get("padding"), str):
            options["padding"] = tuple(taps // 2 * (padding == "same") for taps in weight.shape[2:])
        return function(x, weight, bias, **options)

    return convolve


def _reduction(function: Function, **options: Any) -> Function:
    return lambda x, dim=None, keepdim=False: function(x, axis=dim, keepdims=keepdim, **options)


def _promoting(function: Function) -> Function:
    """PyTorch takes masks and integers beside floats."""

    def combine(x1: Any, x2: Any) -> Any:
        if isinstance(x2, Tensor) and x1.dtype is not x2.dtype:
            x1, x2 = (xnpy.astype(x, x1.dtype if x1.dtype.is_float else x2.dtype, copy=False) for x in (x1, x2))
        return function(x1, x2)

    return combine


def _attention(
    q: Tensor, k: Tensor, v: Tensor, attn_mask: Tensor | None, is_causal: bool = False, **options: Any
) -> Tensor:
    return nn.attention(q, k, v, attn_mask, causal=is_causal, scale=options.get("scale"))


def _index_add(x: Tensor, dim: int, ids: Tensor, src: Tensor) -> Tensor:
    xnpy.index_add(x, ids, src, axis=dim)
    return x


def _sort(x: Tensor, stable: bool) -> tuple[Tensor, Tensor]:
    order = xnpy.argsort(x)
    return xnpy.take_along_axis(x, order), order


EQUIVALENTS: dict[str, Function] = {
    **{name: getattr(xnpy, name) for name in ("add", "contiguous", "cos", "exp", "matmul", "pow", "reciprocal")},
    **{name: getattr(xnpy, name) for name in ("rsqrt", "sin", "tanh")},
    **{name: _same(getattr(nn, name)) for name in ("gelu", "relu", "sigmoid", "silu")},
    "addmm": lambda bias, x, weight: nn.linear(x, weight.mT, bias),
    "adaptive_avg_pool1d": lambda x, size: xnpy.mean(x, axis=-1, keepdims=True),
    "adaptive_avg_pool2d": lambda x, size: xnpy.mean(x, axis=(-2, -1), keepdims=True),
    "amax": _reduction(xnpy.max),
    "argmax": _reduction(xnpy.argmax),
    "avg_pool2d": lambda x, size, *_: nn.avg_pool2d(x, [min(size, side) for side in x.shape[2:]]),
    "batch_norm": lambda x, mean, var, weight, bias, eps, **_: nn.batch_norm(x, mean, var, weight, bias, eps=eps),
    "cat": lambda parts, dim=0: xnpy.concat([part for part in parts if part.size], axis=dim),
    "clamp": xnpy.clip,
    "conv1d": _convolution(nn.conv1d, "stride", "padding", "dilation", "groups"),
    "conv2d": _convolution(nn.conv2d, "stride", "padding", "dilation", "groups"),
    "conv_transpose1d": _convolution(nn.conv_transpose1d, "stride", "padding", "output_padding", "groups", "dilation"),
    "cumsum": lambda x, dim: xnpy.cumulative_sum(x, axis=dim),
    "embedding": lambda ids, weight, **_: nn.embedding(ids, weight),
    "group_norm": nn.group_norm,
    "hardtanh": lambda x, min_val, max_val, inplace: xnpy.clip(x, min_val, max_val),
    "index_add_": _index_add,
    "index_select": lambda x, dim, ids: xnpy.take(x, ids, axis=dim),
    "interpolate": lambda x, size, **_: nn.upsample_nearest(x, size),
    "layer_norm": lambda x, shape, weight, bias, eps: nn.layer_norm(x, weight, bias, eps=eps),
    "leaky_relu": lambda x, negative_slope, inplace: nn.leaky_relu(x, negative_slope=negative_slope),
    "linear": nn.linear,
    "log_softmax": lambda x, dim, **_: nn.log_softmax(x, axis=dim),
    "masked_fill": lambda x, mask, value: xnpy.where(mask, value, x),
    "max_pool2d": lambda x, size, stride, padding, **_: nn.max_pool2d(x, size, stride=stride, padding=padding),
    "mean": _reduction(xnpy.mean),
    "mul": _promoting(xnpy.multiply),
    "neg": xnpy.negative,
    "pad": lambda x, pad, mode, value: nn.pad(x, pad, mode=mode, value=value or 0),
    "scaled_dot_product_attention": _attention,
    "softmax": lambda x, dim, **_: nn.softmax(x, axis=dim),
    "sort": _sort,
    "sub": xnpy.subtract,
    "sum": _reduction(xnpy.sum),
    "topk": xnpy.top_k,
    "var": _reduction(xnpy.var, correction=1),
}

NEED_POSITIVE_VALUES = frozenset({"batch_norm", "reciprocal", "rsqrt"})
