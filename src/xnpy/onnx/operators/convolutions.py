"""Convolutions. One on three axes or more is a sum of those on the later axes."""

from collections.abc import Callable, Sequence
from typing import Any, Literal, NamedTuple, Self, TypeAlias

import xnpy
from xnpy import Tensor, nn
from xnpy.onnx.operators.shapes import padded
from xnpy.onnx.table import operator
from xnpy.onnx.values import spread_on

AutoPad: TypeAlias = Literal["NOTSET", "SAME_UPPER", "SAME_LOWER", "VALID"]


class Sliding(NamedTuple):
    """How a window moves, with an entry for each axis."""

    taps: Sequence[int]
    strides: Sequence[int]
    dilations: Sequence[int]
    pads: Sequence[tuple[int, int]]

    @classmethod
    def of(
        cls, taps: Sequence[int], strides: list[int] | None, dilations: list[int] | None, pads: list[int] | None
    ) -> Self:
        axes = len(taps)
        sides = list(zip(pads[:axes], pads[axes:], strict=True)) if pads else [(0, 0)] * axes
        return cls(taps, strides or [1] * axes, dilations or [1] * axes, sides)

    @property
    def spans(self) -> list[int]:
        return [(n - 1) * dilation + 1 for n, dilation in zip(self.taps, self.dilations, strict=True)]

    def with_total_pads(self, totals: Sequence[int], auto_pad: AutoPad) -> Self:
        befores = [(total + (auto_pad != "SAME_UPPER")) // 2 for total in totals]
        return self._replace(pads=[(before, total - before) for before, total in zip(befores, totals, strict=True)])

    def over(self, sizes: Sequence[int], auto_pad: AutoPad) -> Self:
        if auto_pad == "NOTSET":
            return self
        each = zip(sizes, self.strides, self.spans, strict=True)
        totals = [max((-(-n // stride) - 1) * stride + span - n, 0) * (auto_pad != "VALID") for n, stride, span in each]
        return self.with_total_pads(totals, auto_pad)

    @property
    def later(self) -> "Sliding":
        """Without the first axis."""
        return Sliding(self.taps[1:], self.strides[1:], self.dilations[1:], self.pads[1:])


def _with_bias(x: Tensor[Any], bias: Tensor[Any] | None) -> Tensor[Any]:
    return x if bias is None else x + spread_on(1, bias, x.ndim)


def _on_each_slice(x: Tensor[Any], function: Callable[..., Tensor[Any]], *arguments: Any) -> Tensor[Any]:
    """With the first axis after the channels as a part of the batch."""
    batch, channels, depth, *rest = x.shape
    result = function(xnpy.moveaxis(x, 2, 1).reshape((batch * depth, channels, *rest)), *arguments)
    return xnpy.moveaxis(result.reshape((batch, depth, *result.shape[1:])), 1, 2)


def convolve(
    x: Tensor[Any], weight: Tensor[Any], bias: Tensor[Any] | None, sliding: Sliding, groups: int
) -> Tensor[Any]:
    taps, strides, dilations, pads = sliding
    if len(taps) <= 2:
        function = nn.conv1d if len(taps) == 1 else nn.conv2d
        padding = tuple([before for before, _ in pads]) if all(a == b for a, b in pads) else pads
        return function(x, weight, bias, stride=strides, padding=padding, dilation=dilations, groups=groups)
    x = padded(x, [pads[0], *[(0, 0)] * (len(taps) - 1)])
    reach = x.shape[2] - sliding.spans[0] + 1
    slices = (x[:, :, tap * dilations[0] :][:, :, : max(reach, 0) : strides[0]] for tap in range(taps[0]))
    terms = (
        _on_each_slice(each, convolve, weight[:, :, tap], None, sliding.later, groups)
        for tap, each in enumerate(slices)
    )
    return _with_bias(sum(terms, next(terms)), bias)


@operator("Conv")
def conv(
    x: Tensor[Any],
    weight: Tensor[Any],
    bias: Tensor[Any] | None = None,
    *,
    auto_pad: AutoPad = "NOTSET",
    dilations: list[int] | None = None,
    group: int = 1,
    kernel_shape: list[int] | None = None,
    pads: list[int] | None = None,
    strides: list[int] | None = None,
) -> Tensor[Any]:
    """`kernel_shape` repeats the weight's."""
    sliding = Sliding.of(weight.shape[2:], strides, dilations, pads).over(x.shape[2:], auto_pad)
    return convolve(x, weight, bias, sliding, group)


def _spread_whole(x: Tensor[Any], weight: Tensor[Any], sliding: Sliding, groups: int) -> Tensor[Any]:
    """A transposed convolution with nothing cut off."""
    taps, strides, dilations, _ = sliding
    if len(taps) <= 2:
        function = nn.conv_transpose1d if len(taps) == 1 else nn.conv_transpose2d
        return function(x, weight, stride=strides, dilation=dilations, groups=groups)
    sizes = [(n - 1) * stride + span for n, stride, span in zip(x.shape[2:], strides, sliding.spans, strict=True)]
    result = xnpy.zeros((x.shape[0], weight.shape[1] * groups, *sizes), dtype=x.dtype, device=x.device)
    for tap in range(taps[0]):
        reached = result[:, :, tap * dilations[0] :: strides[0]][:, :, : x.shape[2]]
        reached += _on_each_slice(x, _spread_whole, weight[:, :, tap], sliding.later, groups)
    return result


@operator("ConvTranspose")
def conv_transpose(
    x: Tensor[Any],
    weight: Tensor[Any],
    bias: Tensor[Any] | None = None,
    *,
    auto_pad: AutoPad = "NOTSET",
    dilations: list[int] | None = None,
    group: int = 1,
    kernel_shape: list[int] | None = None,
    output_padding: list[int] | None = None,
    output_shape: list[int] | None = None,
    pads: list[int] | None = None,
    strides: list[int] | None = None,
) -> Tensor[Any]:
    sliding, axes = Sliding.of(weight.shape[2:], strides, dilations, pads), x.ndim - 2
    extra, stretched = (
        output_padding or [0] * axes,
        [n * step for n, step in zip(x.shape[2:], sliding.strides, strict=True)],
    )
    if output_shape or auto_pad.startswith("SAME"):
        each = zip(stretched, sliding.strides, sliding.spans, extra, (output_shape or stretched)[-axes:], strict=True)
        sliding = sliding.with_total_pads(
            [n - step + span + more - wanted for n, step, span, more, wanted in each], auto_pad
        )
        # A result that is longer than the whole grows at its end.
        sliding = sliding._replace(pads=[(a, b) if a + b >= 0 else (0, a + b) for a, b in sliding.pads])
    is_even = all(
        0 <= a == b and more < step for (a, b), more, step in zip(sliding.pads, extra, sliding.strides, strict=True)
    )
    if axes <= 2 and is_even:
        function = nn.conv_transpose1d if axes == 1 else nn.conv_transpose2d
        return function(
            x,
            weight,
            bias,
            stride=sliding.strides,
            padding=tuple([before for before, _ in sliding.pads]),
            output_padding=extra,
            dilation=sliding.dilations,
            groups=group,
        )
    amounts = [(-before, more - after) for (before, after), more in zip(sliding.pads, extra, strict=True)]
    return _with_bias(padded(_spread_whole(x, weight, sliding, group), amounts), bias)
