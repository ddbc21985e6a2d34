"""Tensors that are made of shapes and numbers."""

import math
from typing import Any

import numpy as np

import xnpy
from xnpy import Backend, DType, Tensor
from xnpy.onnx.table import operator
from xnpy.onnx.values import Host, Value, dtype_of


@operator("ConstantOfShape")
def constant_of_shape(shape: list[int], value: Host | None = None) -> Host:
    return np.broadcast_to(np.float32(0) if value is None else value.reshape(()), shape)


@operator("Range")
def steps(start: Host, limit: Host, delta: Host, *, stash_type: int = 1) -> Host:
    """The steps are taken in 64 bits, whatever `stash_type` asks for."""
    first, last, step = start.item(), limit.item(), delta.item()
    count = math.ceil((last - first) / step) if isinstance(step, float) else -((first - last) // step)
    values: Host = first + np.arange(max(count, 0)) * step
    return values.astype(start.dtype, copy=False)


@operator("EyeLike")
def eye_like(x: Value, *, dtype: DType | None = None, k: int = 0, device: Backend[Any]) -> Tensor[Any]:
    rows, columns = x.shape
    return xnpy.eye(rows, columns, k=k, dtype=dtype or dtype_of(x), device=device)


@operator("RandomNormal", is_random=True)
def normal(
    *,
    shape: list[int],
    dtype: DType = xnpy.float32,
    mean: float = 0.0,
    scale: float = 1.0,
    seed: float | None = None,
    device: Backend[Any],
) -> Tensor[Any]:
    bits = None if seed is None else int(np.float32(seed).view(np.uint32))
    return xnpy.randn(shape, mean=mean, std=scale, seed=bits, dtype=dtype, device=device)


@operator("RandomNormalLike", is_random=True)
def normal_like(
    x: Value,
    *,
    dtype: DType | None = None,
    mean: float = 0.0,
    scale: float = 1.0,
    seed: float | None = None,
    device: Backend[Any],
) -> Tensor[Any]:
    return normal(shape=x.shape, dtype=dtype or dtype_of(x), mean=mean, scale=scale, seed=seed, device=device)
