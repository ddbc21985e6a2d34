"""xnpy and PyTorch under one set of names, which are xnpy's. Two new libraries draw the same weights."""

import itertools
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any, TypeAlias

import xnpy
from xnpy import Backend, DType, nn

Library: TypeAlias = SimpleNamespace
Array: TypeAlias = Any
"""A tensor of either library."""
Layer: TypeAlias = Callable[..., Array]
Example: TypeAlias = tuple[Layer, tuple[Array, ...]]
"""A model, and the inputs to call it with."""

_SAME_IN_TORCH = ("float32", "clip", "cos", "exp", "reshape", "rsqrt", "sin", "tanh")
_SAME_IN_FUNCTIONAL = (
    *("batch_norm", "conv1d", "conv2d", "conv_transpose1d", "embedding", "gelu", "group_norm", "linear"),
    *("max_pool2d", "relu", "silu"),
)


def xnpy_library(device: Backend[Any], dtype: DType) -> Library:
    seeds = itertools.count()

    def normal(*shape: int, mean: float = 0, std: float = 1) -> Array:
        return xnpy.astype(xnpy.randn(shape, seed=next(seeds), device=device) * std + mean, dtype)

    return Library(
        **{name: getattr(xnpy, name) for name in (*_SAME_IN_TORCH, "astype", "concat", "mean", "permute_dims")},
        **{name: getattr(nn, name) for name in (*_SAME_IN_FUNCTIONAL, "attention", "layer_norm", "softmax")},
        upsample_nearest=nn.upsample_nearest,
        is_gpu=device.name.startswith("cuda"),
        normal=normal,
        asarray=lambda array: xnpy.asarray(array, device=device),
    )


def torch_library(device: Backend[Any], dtype: DType) -> Library:
    import torch

    ours = xnpy_library(device, dtype)
    return torch_functions(
        is_gpu=ours.is_gpu,
        normal=lambda *shape, **moments: torch.from_dlpack(ours.normal(*shape, **moments)).clone(),
        asarray=lambda array: torch.from_dlpack(ours.asarray(array)).clone(),
    )


def torch_functions(**of_the_device: object) -> Library:
    import torch
    import torch.nn.functional as F

    def attention(q: Array, k: Array, v: Array, mask: Array = None, *, causal: bool = False) -> Array:
        return F.scaled_dot_product_attention(q, k, v, mask, is_causal=causal, enable_gqa=q.shape[1] != k.shape[1])

    return Library(
        **{name: getattr(torch, name) for name in _SAME_IN_TORCH},
        **{name: getattr(F, name) for name in _SAME_IN_FUNCTIONAL},
        astype=lambda x, dtype: x.to(dtype),
        concat=lambda parts, axis: torch.cat(parts, axis),
        mean=lambda x, axis, keepdims=False: x.mean(axis, keepdims),
        permute_dims=torch.permute,
        attention=attention,
        layer_norm=lambda x, weight, bias: F.layer_norm(x, weight.shape, weight, bias),
        softmax=lambda x, axis: F.softmax(x, axis),
        upsample_nearest=F.interpolate,
        **of_the_device,
    )
