"""Convolutions. A transposed one is a plain one for each phase of its output, so it needs no buffer of sums."""

import itertools
import math
from collections.abc import Iterator

from typing_extensions import override

from xnpy.backends.bits import NAMES
from xnpy.backends.conv_axes import FEW_OUTPUTS, Axis, axes_of, geometry
from xnpy.backends.cpu.entry import REST, int64s
from xnpy.backends.cpu.gemm import tile_shape
from xnpy.backends.cpu.launch import kernel
from xnpy.backends.cpu.memory import CpuStorage
from xnpy.core.backend import Backend
from xnpy.core.defaults.view import View
from xnpy.core.layout import Layout
from xnpy.core.plans import Conv, ConvTranspose
from xnpy.kernels.cpu.target import LANES, STRIP_COLUMNS


def _phases(plan: ConvTranspose, axis: int) -> Iterator[tuple[Axis, int, int, int]]:
    """For each residue of the output position by the stride: its axis, offset in dst, first tap and tap step."""
    stride, padding, dilation = plan.stride[axis], plan.padding[axis], plan.dilation[axis]
    inputs, outputs, taps = (layout.shape[2 + axis] for layout in (plan.src, plan.dst, plan.weight))
    common, dst_stride = math.gcd(stride, dilation), plan.dst.strides[2 + axis]
    for phase in range(min(stride, outputs)):
        used = [tap for tap in range(taps) if (phase + padding - tap * dilation) % stride == 0]
        first, count = used[0] if used else 0, len(range(phase, outputs, stride))
        origin = (phase + padding - first * dilation) // stride
        strides = plan.src.strides[2 + axis], dst_stride * stride if count > 1 else 1
        yield (
            Axis(inputs, count, len(used), 1, -dilation // common, origin, *strides),
            phase * dst_stride,
            first,
            stride // common,
        )


def _convolve(
    dst: CpuStorage,
    dst_offset: int,
    src: CpuStorage,
    filters: View,
    bias: CpuStorage | None,
    plan: Conv | ConvTranspose,
    vertical: Axis,
    horizontal: Axis,
) -> None:
    batch, groups, dtype, size = plan.src.shape[0], plan.groups, NAMES[dst.dtype], dst.dtype.itemsize
    inputs, outputs = plan.src.shape[1] // groups, plan.dst.shape[1] // groups
    rest = int64s(*geometry(plan, vertical, horizontal))
    weight, depth = filters.contiguous().storage, inputs * vertical.taps * horizontal.taps
    operands = (
        dst.byte_offset + dst_offset * size, src.byte_offset + plan.src.offset * size, weight.byte_offset,
        bias.byte_offset if bias else 0, bias is not None,
    )  # fmt: skip
    if outputs <= FEW_OUTPUTS or depth == 0:
        strips = batch * groups * outputs * vertical.outputs * -(-horizontal.outputs // STRIP_COLUMNS)
        cycles = (depth + 2) * (30 + min(horizontal.outputs, STRIP_COLUMNS) / 4)
        kernel("convolution.direct", *[dtype] * 4, int, REST).run(strips, cycles, *operands, rest=rest)
    else:
        height, width, tiles = tile_shape(batch * groups, outputs, vertical.outputs * horizontal.outputs)
        tiled = kernel("convolution.tiled", *[dtype] * 4, int, int, int, REST)
        tiled.run(tiles, height * width * depth / LANES, *operands, height, width, rest=rest)


class ConvolutionOps(Backend[CpuStorage]):
    @override
    def conv2d(
        self, dst: CpuStorage, src: CpuStorage, weight: CpuStorage, bias: CpuStorage | None = None, /, *, plan: Conv
    ) -> None:
        _convolve(dst, 0, src, View(self, weight, plan.weight), bias, plan, *axes_of(plan))

    @override
    def conv_transpose2d(
        self,
        dst: CpuStorage,
        src: CpuStorage,
        weight: CpuStorage,
        bias: CpuStorage | None = None,
        /,
        *,
        plan: ConvTranspose,
    ) -> None:
        (inputs, *rest), (step, *steps) = plan.weight.shape, plan.weight.strides
        per_group = inputs // plan.groups
        grouped = Layout((plan.groups, per_group, *rest), (step * per_group, step, *steps), plan.weight.offset)
        filters = View(self, weight, grouped).permute(0, 2, 1, 3, 4)
        for down, across in itertools.product(_phases(plan, 0), _phases(plan, 1)):
            used = filters.narrow(3, down[2], down[0].taps, down[3]).narrow(4, across[2], across[0].taps, across[3])
            _convolve(dst, down[1] + across[1], src, used, bias, plan, down[0], across[0])
