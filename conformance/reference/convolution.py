"""Convolutions, one tap at a time."""

import itertools
import math
from typing import Any

import numpy as np

from xnpy.conformance.reference.arrays import read
from xnpy.conformance.tolerance import Expected, any_order_roundings, unit
from xnpy.core.dtypes import Array, DType, float16
from xnpy.core.plans import Conv, ConvTranspose

__all__ = ["conv1d", "conv2d", "conv_transpose1d", "conv_transpose2d"]


def _sums(x: Array, w: Array, plan: Conv | ConvTranspose) -> Array:
    """Either direction links position i of one side to position i * stride + tap * dilation - padding of the other."""
    transposed, groups = isinstance(plan, ConvTranspose), plan.groups
    y = np.zeros(plan.dst.shape)
    near, far = (x, y) if transposed else (y, x)
    for number, tap in enumerate(itertools.product(*map(range, w.shape[2:]))):
        here, there = [], []
        for axis, t in enumerate(tap):
            linked = np.arange(near.shape[2 + axis]) * plan.stride[axis] + t * plan.dilation[axis] - plan.padding[axis]
            start, stop = np.searchsorted(linked, (0, far.shape[2 + axis]))
            here.append(slice(start, stop))
            there.append(slice(linked[start], linked[stop - 1] + 1, plan.stride[axis]) if start < stop else slice(0))
        reads: Any
        writes: Any
        reads, writes = ((..., *side) for side in ((here, there) if transposed else (there, here)))
        inputs = x[reads]
        matrices = w.reshape(*w.shape[:2], math.prod(w.shape[2:]))[..., number].reshape(
            groups, w.shape[0] // groups, w.shape[1]
        )
        grouped = inputs.reshape(len(x), groups, x.shape[1] // groups, math.prod(inputs.shape[2:]))
        terms = (matrices.swapaxes(1, 2) if transposed else matrices) @ grouped
        y[writes] += terms.reshape(*y.shape[:2], *inputs.shape[2:])
    return y


def conv1d(
    dtype: DType, dst: Array, src: Array, weight: Array, bias: Array | None = None, *, plan: Conv | ConvTranspose
) -> Expected:
    x, w = read(src, plan.src), read(weight, plan.weight)
    y = _sums(x, w, plan)
    terms = x.shape[1] // plan.groups * math.prod(w.shape[2:])
    relative = unit(dtype) * any_order_roundings(terms)
    slack = relative * _sums(np.abs(x), np.abs(w), plan)
    if bias is None:
        return Expected(y, slack)
    shift = bias[: y.shape[1]].reshape(y.shape[1], *[1] * (y.ndim - 2))
    rounded_before_bias = 2.0**-dtype.precision * np.abs(y) + (2.0**-25 if dtype is float16 else 0)
    return Expected(y + shift, slack + rounded_before_bias + relative * np.abs(shift))


conv2d = conv_transpose1d = conv_transpose2d = conv1d
