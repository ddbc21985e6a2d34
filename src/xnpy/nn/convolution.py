"""Convolutions on (batch, channels, ...), with PyTorch's weight shapes and zero padding."""

import functools
from collections.abc import Callable

from xnpy.core.dtypes import FLOATS
from xnpy.core.errors import ArgumentError, needs
from xnpy.core.layout import CACHE_SIZE, Layout, Shape
from xnpy.core.plans import Conv, ConvTranspose, per_axis
from xnpy.core.scalars import as_int
from xnpy.core.storage import S
from xnpy.tensor import Tensor, arguments
from xnpy.tensor.arguments import Ints
from xnpy.tensor.tensor import allocate, flat


@functools.lru_cache(maxsize=CACHE_SIZE)
def _plan(
    transposed: bool, x: Layout, weight: Layout, groups: int, steps: tuple[tuple[str, Shape], ...]
) -> Conv | ConvTranspose:
    return (ConvTranspose if transposed else Conv)(x, weight, groups=groups, **dict(steps))


def _convolve(
    op: str, x: Tensor[S], weight: Tensor[S], bias: Tensor[S] | None, groups: int, **geometry: Ints
) -> Tensor[S]:
    arguments.tensor(op, "x", x, FLOATS)
    arguments.beside(op, "weight", weight, x)
    rank = 3 if op.endswith("1d") else 4
    if x.ndim == rank - 1:
        return _convolve(op, x[None], weight, bias, groups, **geometry)[0]
    if x.ndim != rank:
        raise ArgumentError(needs(op, "x", f"of rank {rank}, or {rank - 1} without a batch", f"shape {x.shape}"))
    steps = tuple((name, per_axis(op, name, value, rank - 2, 0)) for name, value in geometry.items())
    plan = _plan("transpose" in op, x.layout, weight.layout, as_int(op, "groups", groups), steps)
    if bias is not None:
        arguments.beside(op, "bias", bias, x)
        arguments.shaped(op, "bias", bias, plan.dst.shape[1:2])
    result = allocate(x.device, x.dtype, plan.dst)
    method: Callable[..., None] = getattr(x.device, op)
    method(result.storage, x.storage, weight.storage, None if bias is None else flat(bias), plan=plan)
    return result


def conv1d(
    x: Tensor[S],
    /,
    weight: Tensor[S],
    bias: Tensor[S] | None = None,
    *,
    stride: Ints = 1,
    padding: Ints = 0,
    dilation: Ints = 1,
    groups: int = 1,
) -> Tensor[S]:
    """x is (batch, in, length) and the weight (out, in / groups, taps)."""
    return _convolve("conv1d", x, weight, bias, groups, stride=stride, padding=padding, dilation=dilation)


def conv_transpose1d(
    x: Tensor[S],
    /,
    weight: Tensor[S],
    bias: Tensor[S] | None = None,
    *,
    stride: Ints = 1,
    padding: Ints = 0,
    output_padding: Ints = 0,
    groups: int = 1,
    dilation: Ints = 1,
) -> Tensor[S]:
    """x is (batch, in, length) and the weight (in, out / groups, taps)."""
    geometry = {"stride": stride, "padding": padding, "output_padding": output_padding, "dilation": dilation}
    return _convolve("conv_transpose1d", x, weight, bias, groups, **geometry)


def conv2d(
    x: Tensor[S],
    /,
    weight: Tensor[S],
    bias: Tensor[S] | None = None,
    *,
    stride: Ints = 1,
    padding: Ints = 0,
    dilation: Ints = 1,
    groups: int = 1,
) -> Tensor[S]:
    """x is (batch, in, height, width) and the weight (out, in / groups, height, width)."""
    return _convolve("conv2d", x, weight, bias, groups, stride=stride, padding=padding, dilation=dilation)


def conv_transpose2d(
    x: Tensor[S],
    /,
    weight: Tensor[S],
    bias: Tensor[S] | None = None,
    *,
    stride: Ints = 1,
    padding: Ints = 0,
    output_padding: Ints = 0,
    groups: int = 1,
    dilation: Ints = 1,
) -> Tensor[S]:
    """x is (batch, in, height, width) and the weight (in, out / groups, height, width)."""
    geometry = {"stride": stride, "padding": padding, "output_padding": output_padding, "dilation": dilation}
    return _convolve("conv_transpose2d", x, weight, bias, groups, **geometry)
