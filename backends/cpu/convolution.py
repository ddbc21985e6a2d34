"""Convolutions. A transposed one is a plain one for each phase of its output, so it needs no buffer of sums."""

import functools
import itertools
import math
from collections.abc import Callable, Iterator
from types import SimpleNamespace
from typing import NamedTuple

from typing_extensions import override

from xnpy.backends.bits import NAMES, WORDS
from xnpy.backends.conv_axes import FEW_OUTPUTS, Axis, axes_of
from xnpy.backends.cpu.gemm import tile_shape
from xnpy.backends.cpu.launch import kernel
from xnpy.backends.cpu.memory import CpuStorage
from xnpy.backends.cpu.threads import pool
from xnpy.core.backend import Backend
from xnpy.core.dtypes import DType
from xnpy.core.layout import CACHE_SIZE, Layout
from xnpy.core.plans import Conv, ConvTranspose
from xnpy.kernels.cpu.target import LANES, MOST_REACH, STRIP_COLUMNS, TILE_COLUMNS


class _Pass(NamedTuple):
    """One plain convolution. `filters` is (groups, outputs, inputs, down, across) in the weight."""

    filters: Layout
    dst_offset: int
    run: Callable[..., None]


def _phases(plan: ConvTranspose, axis: int) -> Iterator[tuple[Axis, int, int, int]]:
    """For each residue of the output position by the stride: its axis, offset in dst, first tap and tap step."""
    stride, padding, dilation = plan.stride[axis], plan.padding[axis], plan.dilation[axis]
    inputs, outputs, taps = (layout.shape[2 + axis] for layout in (plan.src, plan.dst, plan.weight))
    common, dst_stride = math.gcd(stride, dilation), plan.dst.strides[2 + axis]
    for phase in range(min(stride, outputs)):
        used = [tap for tap in range(taps) if (phase + padding - tap * dilation) % stride == 0]
        # The last tap reads the earliest input.
        first, count = used[-1] if used else 0, len(range(phase, outputs, stride))
        origin = (phase + padding - first * dilation) // stride
        strides = plan.src.strides[2 + axis], dst_stride * stride if count > 1 else 1
        yield (
            Axis(inputs, count, len(used), 1, dilation // common, origin, *strides),
            phase * dst_stride,
            first,
            -stride // common,
        )


def _repeats(axis: Axis, unit: int, most: int) -> SimpleNamespace:
    """`geometry.Repeats`, where one output is `unit` positions. No tap repeats another beyond a reach of `most`."""
    common = math.gcd(axis.stride, axis.dilation)
    period, shift = axis.stride // common, axis.dilation // common * unit
    reach = (axis.taps - 1) // period * shift
    if 0 < reach <= most and shift < TILE_COLUMNS:
        return SimpleNamespace(period=period, shift=shift, reach=reach)
    return SimpleNamespace(period=axis.taps, shift=0, reach=0)


def _plain(plan: Conv | ConvTranspose, dtype: str, filters: Layout, dst_offset: int, down: Axis, across: Axis) -> _Pass:
    images, outputs, depth = plan.src.shape[0] * plan.groups, filters.shape[1], math.prod(filters.shape[2:])
    channels = SimpleNamespace(
        groups=plan.groups,
        inputs=filters.shape[2],
        outputs=outputs,
        src_batch=plan.src.strides[0],
        src_channel=plan.src.strides[1],
        dst_batch=plan.dst.strides[0],
        dst_channel=plan.dst.strides[1],
    )
    if outputs <= FEW_OUTPUTS or depth == 0:
        strips = images * outputs * down.outputs * -(-across.outputs // STRIP_COLUMNS)
        cycles = (depth + 2) * (30 + min(across.outputs, STRIP_COLUMNS) / 4)
        direct = kernel("convolution.direct", dtype=dtype)
        run = direct.prepare(strips, cycles, vertical=down, horizontal=across, channels=channels)
        return _Pass(filters, dst_offset, run)
    # Taps that share a copy of the input need room after each line of the output. The results for that room are
    # computed and thrown away, so it is kept to an eighth of a line.
    sideways = _repeats(across, 1, min(MOST_REACH, across.outputs // 8) if down.outputs > 1 else MOST_REACH)
    room = sideways.reach
    pitch = across.outputs + room
    height, width, tiles = tile_shape(images, outputs, down.outputs * pitch - room)
    run = kernel("convolution.tiled", dtype=dtype).prepare(
        tiles,
        height * width * depth / LANES,
        vertical=down,
        horizontal=across,
        channels=channels,
        overlap=SimpleNamespace(pitch=pitch, down=_repeats(down, pitch, MOST_REACH - room), across=sideways),
        height=height,
        width=width,
    )
    return _Pass(filters, dst_offset, run)


@functools.lru_cache(maxsize=CACHE_SIZE)
def _passes(plan: Conv | ConvTranspose, dtype: DType, threads: int) -> list[_Pass]:
    (channels, *rest), (step, *steps) = plan.weight.shape, plan.weight.strides
    per_group = channels // plan.groups
    grouped = Layout((plan.groups, per_group, *rest), (step * per_group, step, *steps), plan.weight.offset)
    if isinstance(plan, Conv):
        return [_plain(plan, NAMES[dtype], grouped, 0, *axes_of(plan))]
    filters, passes = grouped.permute((0, 2, 1, 3, 4)), []
    for down, across in itertools.product(_phases(plan, 0), _phases(plan, 1)):
        used = filters.narrow(3, down[2], down[0].taps, down[3]).narrow(4, across[2], across[0].taps, across[3])
        passes.append(_plain(plan, NAMES[dtype], used, down[1] + across[1], down[0], across[0]))
    return passes


def _convolve(
    dst: CpuStorage, src: CpuStorage, weight: CpuStorage, bias: CpuStorage | None, plan: Conv | ConvTranspose
) -> None:
    dtype, size = dst.dtype, dst.dtype.itemsize
    for filters, dst_offset, run in _passes(plan, dtype, pool.size):
        address = weight.byte_offset + filters.offset * size
        if filters.size and not filters.is_contiguous:
            dense, (groups, outputs, inputs, *taps) = dst.owner.alloc_uninit(dtype, count=filters.size), filters.shape
            kernel("convolution.gather_filters", dtype=WORDS[dtype]).run(
                groups * outputs,
                20 + 3 * inputs * math.prod(taps),
                dst=dense.byte_offset,
                src=address,
                shape=filters.shape,
                strides=filters.strides,
            )
            address = dense.byte_offset
        run(
            dst=dst.byte_offset + dst_offset * size,
            src=src.byte_offset + plan.src.offset * size,
            weight=address,
            bias=bias.byte_offset if bias else 0,
        )


class ConvolutionOps(Backend[CpuStorage]):
    @override
    def conv2d(
        self, dst: CpuStorage, src: CpuStorage, weight: CpuStorage, bias: CpuStorage | None = None, /, *, plan: Conv
    ) -> None:
        _convolve(dst, src, weight, bias, plan)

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
        _convolve(dst, src, weight, bias, plan)
