"""Convolutions on (batch, channels, ...), with PyTorch's weight shapes and zero padding."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, Literal, TypeAlias

from xnpy.core.dtypes import FLOATS
from xnpy.core.errors import ArgumentError, needs
from xnpy.core.layout import CACHE_SIZE, Layout, Shape
from xnpy.core.plans import Conv, ConvTranspose, per_axis
from xnpy.core.rules.checks import one_of
from xnpy.core.scalars import as_int
from xnpy.core.storage import S
from xnpy.tensor import Tensor, arguments
from xnpy.tensor.arguments import Ints
from xnpy.tensor.padding import padded
from xnpy.tensor.tensor import allocate, flat

Padding: TypeAlias = Ints | Sequence[tuple[int, int]] | Literal["same", "valid"]
"""One amount, or for each axis an amount or a pair (before, after). "same" keeps the size, with any odd zero last."""


def _sides(op: str, padding: Padding, taps: Shape, stride: Shape, dilation: Shape) -> list[Shape]:
    if isinstance(padding, str):
        one_of(op, "padding", padding, ("valid",) if "transpose" in op else ("same", "valid"))
        if padding == "same" and max(stride) > 1:
            raise ArgumentError(needs(op, "stride", '1 for padding="same"', stride))
        totals = [(n - 1) * each if padding == "same" else 0 for n, each in zip(taps, dilation, strict=True)]
        return [(total // 2, total - total // 2) for total in totals]
    given: Sequence[Any] = padding if isinstance(padding, Sequence) else [padding] * len(taps)
    if len(given) != len(taps):
        raise ArgumentError(
            needs(op, "padding", f"one integer, or a sequence of {len(taps)} integers or pairs", padding)
        )
    return [per_axis(op, "padding", each, 2, 0) for each in given]


@functools.lru_cache(maxsize=CACHE_SIZE)
def _plan(
    x: Layout, weight: Layout, groups: int, stride: Shape, padding: Shape, dilation: Shape, output_padding: Shape | None
) -> Conv | ConvTranspose:
    if output_padding is None:
        return Conv(x, weight, stride=stride, padding=padding, dilation=dilation, groups=groups)
    return ConvTranspose(
        x, weight, stride=stride, padding=padding, output_padding=output_padding, dilation=dilation, groups=groups
    )


def _convolve(
    op: str,
    x: Tensor[S],
    weight: Tensor[S],
    bias: Tensor[S] | None,
    stride: Ints,
    padding: Padding,
    dilation: Ints,
    groups: int,
    output_padding: Ints = 0,
) -> Tensor[S]:
    arguments.tensor(op, "x", x, FLOATS)
    arguments.beside(op, "weight", weight, x)
    backend, axes, rank = x.storage.owner, 1 if op.endswith("1d") else 2, len(x.layout.shape)
    if rank == axes + 1:
        return _convolve(op, x[None], weight, bias, stride, padding, dilation, groups, output_padding)[0]
    if rank != axes + 2:
        raise ArgumentError(needs(op, "x", f"of rank {axes + 2}, or {axes + 1} without a batch", f"shape {x.shape}"))
    stride, dilation = per_axis(op, "stride", stride, axes, 0), per_axis(op, "dilation", dilation, axes, 0)
    if type(padding) is not int and not (type(padding) is tuple and {*map(type, padding)} == {int}):
        if weight.ndim != rank:
            raise ArgumentError(needs(op, "weight", f"of rank {rank}", f"shape {weight.shape}"))
        sides = _sides(op, padding, weight.shape[2:], stride, dilation)
        # The op pads both sides alike. The rest is added to x, or for a transposed one is cut from the result.
        padding, rest = tuple(map(min, sides)), tuple([(a - min(a, b), b - min(a, b)) for a, b in sides])
        if any(map(any, rest)) and "transpose" in op:
            result = _convolve(op, x, weight, bias, stride, padding, dilation, groups, output_padding)
            if any(sum(cut) >= extent for cut, extent in zip(rest, result.shape[2:], strict=True)):
                raise ArgumentError(needs(op, "padding", "short enough to leave a result", sides))
            return padded(result, tuple([(-before, -after) for before, after in rest]))
        x = padded(x, rest) if any(map(any, rest)) else x
    plan = _plan(
        x.layout,
        weight.layout,
        as_int(op, "groups", groups),
        stride,
        per_axis(op, "padding", padding, axes, 0),
        dilation,
        per_axis(op, "output_padding", output_padding, axes, 0) if "transpose" in op else None,
    )
    if bias is not None:
        arguments.beside(op, "bias", bias, x)
        arguments.shaped(op, "bias", bias, plan.dst.shape[1:2])
    result = allocate(backend, x.storage.dtype, plan.dst)
    method: Callable[..., None] = getattr(backend, op)
    method(result.storage, x.storage, weight.storage, None if bias is None else flat(bias), plan=plan)
    return result


def conv1d(
    x: Tensor[S],
    /,
    weight: Tensor[S],
    bias: Tensor[S] | None = None,
    *,
    stride: Ints = 1,
    padding: Padding = 0,
    dilation: Ints = 1,
    groups: int = 1,
) -> Tensor[S]:
    """The convolution of `x`, of shape `(batch, in, length)` or `(in, length)`, as PyTorch computes it.

    `weight` is `(out, in / groups, taps)` and `bias` is `(out,)`. `padding` adds zeros: one amount for both ends,
    `[(before, after)]`, `"valid"` for none, or `"same"` to keep the length, which needs a stride of 1.
    """
    return _convolve("conv1d", x, weight, bias, stride, padding, dilation, groups)


def conv_transpose1d(
    x: Tensor[S],
    /,
    weight: Tensor[S],
    bias: Tensor[S] | None = None,
    *,
    stride: Ints = 1,
    padding: Padding = 0,
    output_padding: Ints = 0,
    groups: int = 1,
    dilation: Ints = 1,
) -> Tensor[S]:
    """The transposed convolution of `x`, of shape `(batch, in, length)` or `(in, length)`, as in PyTorch.

    `weight` is `(in, out / groups, taps)` and `bias` is `(out,)`. `padding` cuts the result: one amount for both ends,
    or `[(before, after)]`. `output_padding` lengthens it at the end.
    """
    return _convolve("conv_transpose1d", x, weight, bias, stride, padding, dilation, groups, output_padding)


def conv2d(
    x: Tensor[S],
    /,
    weight: Tensor[S],
    bias: Tensor[S] | None = None,
    *,
    stride: Ints = 1,
    padding: Padding = 0,
    dilation: Ints = 1,
    groups: int = 1,
) -> Tensor[S]:
    """The convolution of `x`, of shape `(batch, in, height, width)`, as in PyTorch. The batch may be left out.

    `weight` is `(out, in / groups, kernel_height, kernel_width)` and `bias` is `(out,)`. `stride`, `dilation` and
    `padding` are one number, or one for each axis. `padding` adds zeros, and may also be a pair `(before, after)` for
    each axis, `"valid"` for none, or `"same"` to keep the size, which needs a stride of 1.
    """
    return _convolve("conv2d", x, weight, bias, stride, padding, dilation, groups)


def conv_transpose2d(
    x: Tensor[S],
    /,
    weight: Tensor[S],
    bias: Tensor[S] | None = None,
    *,
    stride: Ints = 1,
    padding: Padding = 0,
    output_padding: Ints = 0,
    groups: int = 1,
    dilation: Ints = 1,
) -> Tensor[S]:
    """The transposed convolution of `x`, of shape `(batch, in, height, width)` or without a batch, as in PyTorch.

    `weight` is `(in, out / groups, kernel_height, kernel_width)` and `bias` is `(out,)`. `stride`, `dilation` and the
    paddings are one number, or one for each axis. `padding` cuts the result at both ends, and may also be a pair
    `(before, after)` for each axis. `output_padding` lengthens it at the end.
    """
    return _convolve("conv_transpose2d", x, weight, bias, stride, padding, dilation, groups, output_padding)
