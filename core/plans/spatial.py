"""Plans of the convolutions and pools."""

from __future__ import annotations

import copy
import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Final, Self, cast

from xnpy.core.errors import ArgumentError, needs
from xnpy.core.layout import CACHE_SIZE, Layout, Shape, dense
from xnpy.core.plans.base import MOST_PADDING, Plan, assign, per_axis, shape_of
from xnpy.core.scalars import as_flag, as_int

SMALL_PADDING: Final = 128
"""Padding or a step up to this is cheap to store or to walk through, however small the input."""


@dataclass(frozen=True, init=False, repr=False, eq=False)
class _Convolution(Plan):
    """What both directions share."""

    src: Layout
    weight: Layout
    stride: Shape
    padding: Shape
    dilation: Shape
    groups: int
    dst: Layout
    _is_far_flung: bool
    """Whether the steps or the padding dwarf the operands, which is the option "far_flung" of the convolutions."""

    def _read(
        self,
        family: str,
        src: Layout,
        weight: Layout,
        stride: int | Sequence[int],
        padding: int | Sequence[int],
        dilation: int | Sequence[int],
        groups: int,
    ) -> str:
        """Check and store what both directions share, and return the op's name."""
        axes = ("height", "width") if isinstance(src, Layout) and len(src.shape) > 3 else ("length",)
        op = f"{family}{len(axes)}d"
        channels = shape_of(op, "x", src, "batch", "channels", *axes)[1]
        kernel = shape_of(op, "weight", weight, "channels", "channels / groups", *axes)[2:]
        groups = as_int(op, "groups", groups, 1)
        if channels % groups or weight.shape[0] % groups:
            needed = f"a divisor of x's {channels} channels and weight's {weight.shape[0]}"
            raise ArgumentError(needs(op, "groups", needed, groups))
        if 0 in kernel:
            raise ArgumentError(needs(op, "weight", "at least 1 long on each spatial axis", weight.shape))
        assign(self, src=src, weight=weight, groups=groups, stride=per_axis(op, "stride", stride, len(axes), 1))
        assign(self, padding=per_axis(op, "padding", padding, len(axes), 0))
        assign(self, dilation=per_axis(op, "dilation", dilation, len(axes), 1))
        if max(self.padding) > MOST_PADDING:
            raise ArgumentError(needs(op, "padding", "at most 2**61", self.padding))
        return op

    def _set_result(self, op: str, channels: int, extents: Sequence[int]) -> None:
        if min(extents) < 1:
            got = f"{tuple(extents)} from x {self.src.shape} and weight {self.weight.shape}"
            raise ArgumentError(needs(op, "the output", "at least 1 long on each spatial axis", got))
        assign(self, dst=dense((self.src.shape[0], channels, *extents)))
        plane = [max(pair) for pair in zip(self.src.shape[2:], extents, strict=True)]
        axes = zip(plane, self.stride, self.padding, self.dilation, strict=True)
        assign(self, _is_far_flung=any(max(steps) > max(n, SMALL_PADDING) for n, *steps in axes))

    def _axes(self) -> list[tuple[int, int, int, int, int]]:
        """The input extent, kernel extent, stride, padding and dilation of each spatial axis."""
        return list(
            zip(self.src.shape[2:], self.weight.shape[2:], self.stride, self.padding, self.dilation, strict=True)
        )

    def _with_layouts(self, src: Layout, weight: Layout, dst: Layout) -> Self:
        """The same convolution on other layouts of the same shapes."""
        if src is self.src and weight is self.weight and dst is self.dst:
            return self
        plan = copy.copy(self)
        assign(plan, src=src, weight=weight, dst=dst)
        return plan

    def as_2d(self) -> Self:
        """A 1-D plan as a 2-D one of height 1; a 2-D plan as it is."""
        return self if len(self.stride) == 2 else cast(Self, self._with_height())

    @functools.lru_cache(maxsize=CACHE_SIZE)  # noqa: B019 (plans are small values)
    def _with_height(self) -> _Convolution:
        plan = object.__new__(type(self))
        for name, layout in (("src", self.src), ("weight", self.weight), ("dst", self.dst)):
            (*outer, width), (*outer_strides, step) = layout.shape, layout.strides
            assign(plan, **{name: Layout((*outer, 1, width), (*outer_strides, 0, step), layout.offset)})
        assign(plan, stride=(1, *self.stride), padding=(0, *self.padding), dilation=(1, *self.dilation))
        assign(plan, groups=self.groups, _is_far_flung=self._is_far_flung)
        return plan


class Conv(_Convolution):
    """A 1-D or 2-D convolution of a strided (batch, in, ...) input with a strided (out, in / groups, ...) weight."""

    def __init__(
        self,
        src: Layout,
        weight: Layout,
        *,
        stride: int | Sequence[int] = 1,
        padding: int | Sequence[int] = 0,
        dilation: int | Sequence[int] = 1,
        groups: int = 1,
    ) -> None:
        op = self._read("conv", src, weight, stride, padding, dilation, groups)
        if weight.shape[1] * self.groups != src.shape[1]:
            needed = f"of shape (out, {src.shape[1] // self.groups}, ...) for x {src.shape} in {groups} groups"
            raise ArgumentError(needs(op, "weight", needed, weight.shape))
        self._set_result(
            op, weight.shape[0], [(n + 2 * p - d * (k - 1) - 1) // s + 1 for n, k, s, p, d in self._axes()]
        )


class ConvTranspose(_Convolution):
    """A transposed convolution with an (in, out / groups, ...) weight."""

    def __init__(
        self,
        src: Layout,
        weight: Layout,
        *,
        stride: int | Sequence[int] = 1,
        padding: int | Sequence[int] = 0,
        output_padding: int | Sequence[int] = 0,
        dilation: int | Sequence[int] = 1,
        groups: int = 1,
    ) -> None:
        op = self._read("conv_transpose", src, weight, stride, padding, dilation, groups)
        if weight.shape[0] != src.shape[1]:
            needed = f"of shape ({src.shape[1]}, out / groups, ...) for x {src.shape}"
            raise ArgumentError(needs(op, "weight", needed, weight.shape))
        if 0 in src.shape[2:]:
            raise ArgumentError(needs(op, "x", "at least 1 long on each spatial axis", src.shape))
        extras = per_axis(op, "output_padding", output_padding, len(self.stride), 0)
        for s, d, extra in zip(self.stride, self.dilation, extras, strict=True):
            if extra >= max(s, d):
                raise ArgumentError(needs(op, "output_padding", f"less than stride {s} or dilation {d}", extra))
        extents = [plain + extra for plain, extra in zip(self._plain_lengths(), extras, strict=True)]
        self._set_result(op, weight.shape[1] * self.groups, extents)

    def _plain_lengths(self) -> list[int]:
        return [(n - 1) * s - 2 * p + d * (k - 1) + 1 for n, k, s, p, d in self._axes()]

    @property
    def output_padding(self) -> Shape:
        """What `dst` has beyond the plain length of each axis."""
        return tuple(actual - plain for actual, plain in zip(self.dst.shape[2:], self._plain_lengths(), strict=True))


@dataclass(frozen=True, init=False, repr=False, eq=False)
class Pool(Plan):
    """Windows over a dense (batch, channels, height, width) input. The stride is the window unless given.

    With `ceil_mode`, a last window that passes the padding counts too, if it starts within the input. A mean divides by
    the window's entries within the padding, or without `count_include_pad` by those within the input. Each of the two
    is an option, and is kept only if it changes the result.
    """

    src: Layout
    window: Shape
    stride: Shape
    padding: Shape
    dst: Layout
    ceil_mode: bool
    count_include_pad: bool

    def __init__(
        self,
        shape: Sequence[int],
        window: int | Sequence[int],
        *,
        stride: int | Sequence[int] | None = None,
        padding: int | Sequence[int] = 0,
        ceil_mode: bool = False,
        count_include_pad: bool = True,
    ) -> None:
        op, src = "pool2d", Layout(shape)
        batch, channels, *extents = shape_of(op, "x", src, "batch", "channels", "height", "width")
        window = per_axis(op, "window", window, 2, 1)
        stride = window if stride is None else per_axis(op, "stride", stride, 2, 1)
        padding = per_axis(op, "padding", padding, 2, 0)
        # With more padding, a window could hold no real element.
        if any(2 * p > w for p, w in zip(padding, window, strict=True)):
            raise ArgumentError(needs(op, "padding", f"at most half of the window {window}", padding))
        axes = list(zip(extents, window, stride, padding, strict=True))
        result = whole = [(n + 2 * p - w) // s + 1 for n, w, s, p in axes]
        if as_flag(op, "ceil_mode", ceil_mode):
            result = [min(-((w - n - 2 * p) // s), (n + p - 1) // s) + 1 for n, w, s, p in axes]
        if min(*result, *extents) < 1:
            raise ArgumentError(needs(op, "x", f"no smaller than the window {window} with its padding", src.shape))
        # The work grows with the padding and the window, and no buffer's length limits those.
        if any(p > max(n, SMALL_PADDING) for n, p in zip(extents, padding, strict=True)):
            raise ArgumentError(needs(op, "padding", f"at most {SMALL_PADDING} or the size of x {src.shape}", padding))
        if any(w > 2 * max(n + 2 * p, SMALL_PADDING) for n, w, _, p in axes):
            raise ArgumentError(needs(op, "window", f"at most {2 * SMALL_PADDING} or twice the padded x", window))
        # Any stride past the padded input gives the same single window.
        stride = tuple([min(s, n + 2 * p) for n, s, p in zip(extents, stride, padding, strict=True)])
        assign(self, src=src, window=window, stride=stride, padding=padding, dst=dense((batch, channels, *result)))
        counts_padding = as_flag(op, "count_include_pad", count_include_pad) or not any(padding)
        assign(self, ceil_mode=result != whole, count_include_pad=counts_padding)

    @property
    def is_global(self) -> bool:
        """Whether the one window is the whole plane, which makes this a plain reduction."""
        return self.window == self.src.shape[2:] and not any(self.padding)
