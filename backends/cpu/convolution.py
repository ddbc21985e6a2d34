"""Convolutions. A transposed one is a plain one for each phase of its output, so it needs no buffer of sums."""

import functools
import itertools
import math
from collections.abc import Callable, Iterator
from typing import Final, NamedTuple

from typing_extensions import override

from xnpy.backends.bits import NAMES
from xnpy.backends.conv_axes import FEW_OUTPUTS, Axis, axes_of
from xnpy.backends.cpu.convolution_tiles import lines_in_a_band, tiles_of
from xnpy.backends.cpu.elementwise import strided
from xnpy.backends.cpu.launch import kernel
from xnpy.backends.cpu.memory import CpuStorage
from xnpy.backends.cpu.threads import pool
from xnpy.core.backend import Backend
from xnpy.core.dtypes import DType
from xnpy.core.layout import CACHE_SIZE, Layout, dense, overlaps_itself
from xnpy.core.plans import Conv, ConvTranspose, Gemm
from xnpy.kernels.cpu.geometry import Channels, Filters
from xnpy.kernels.cpu.target import TILE_SUMS

_WORTH_TURNING: Final = 16
"""From this many channels and columns on, an input whose channels are innermost is first copied to a dense one."""
_WORTH_A_PRODUCT: Final = 128
"""From this many inputs and outputs on, `as_product` gains more than its second launch for the bias costs."""


class _Pass(NamedTuple):
    """One plain convolution."""

    weight_offset: int
    dst_offset: int
    run: Callable[..., None]
    sums: tuple[int, int, int, int]
    """See `tile_of_sums`."""


class _Phase(NamedTuple):
    """Along one axis of a transposed convolution, the outputs whose positions leave one remainder by the stride."""

    axis: Axis
    dst_offset: int
    first_tap: int
    tap_step: int


def _phases(plan: ConvTranspose, axis: int) -> Iterator[_Phase]:
    stride, padding, dilation = plan.stride[axis], plan.padding[axis], plan.dilation[axis]
    inputs, outputs, taps = (layout.shape[2 + axis] for layout in (plan.src, plan.dst, plan.weight))
    common, dst_stride = math.gcd(stride, dilation), plan.dst.strides[2 + axis]
    for phase in range(min(stride, outputs)):
        used = [tap for tap in range(taps) if (phase + padding - tap * dilation) % stride == 0]
        # The last tap reads the earliest input.
        first, count = used[-1] if used else 0, len(range(phase, outputs, stride))
        origin = (phase + padding - first * dilation) // stride
        strides = plan.src.strides[2 + axis], dst_stride * stride if count > 1 else 1
        plain = Axis(inputs, count, len(used), 1, dilation // common, origin, *strides)
        yield _Phase(plain, phase * dst_stride, first, -stride // common)


def _as_one_line(down: Axis, across: Axis) -> tuple[Axis, Axis]:
    """Join the lines of a 1x1 convolution's plane if they have no gaps, so that no line's end cuts a vector short."""
    is_pointwise = all(
        axis.taps == axis.stride == 1 and axis.origin == 0 and axis.inputs == axis.outputs for axis in (down, across)
    )
    width = across.outputs
    if is_pointwise and (down.src_stride, down.dst_stride) == (width * across.src_stride, width * across.dst_stride):
        size = down.outputs * width
        return down._replace(inputs=1, outputs=1), across._replace(inputs=size, outputs=size)
    return down, across


def _plain(plan: Conv | ConvTranspose, dtype: str, filters: Layout, dst_offset: int, down: Axis, across: Axis) -> _Pass:
    """`filters` is (groups, outputs, inputs, down, across) in the weight."""
    (groups, outputs, inputs, *_), (down, across) = filters.shape, _as_one_line(down, across)
    channels = Channels(groups, inputs, outputs, *plan.src.strides[:2], *plan.dst.strides[:2])
    if not filters.size:
        channels = channels._replace(groups=groups * outputs, inputs=0, outputs=1)
    tiles = tiles_of(
        plan.src.shape[0], channels, Filters._make((*filters.strides, filters.is_contiguous)), down, across
    )
    run = kernel(tiles.kernel, dtype=dtype).prepare(
        tiles.items,
        tiles.cycles,
        vertical=down,
        horizontal=across,
        channels=channels,
        unfolding=tiles.unfolding,
        after=b"",
        **tiles.sizes,
    )
    has_room = down.outputs > 1 and tiles.unfolding.pitch > across.outputs
    return _Pass(filters.offset, dst_offset, run, (*tiles.largest, tiles.pitch, TILE_SUMS if has_room else 0))


@functools.lru_cache(maxsize=CACHE_SIZE)
def _passes(plan: Conv | ConvTranspose, dtype: DType, threads: int) -> list[_Pass]:
    (channels, *rest), (step, *steps) = plan.weight.shape, plan.weight.strides
    per_group = channels // plan.groups
    grouped = Layout((plan.groups, per_group, *rest), (step * per_group, step, *steps), plan.weight.offset)
    if isinstance(plan, Conv):
        return [_plain(plan, NAMES[dtype], grouped, 0, *axes_of(plan))]
    filters, passes = grouped.permute((0, 2, 1, 3, 4)), []
    for down, across in itertools.product(_phases(plan, 0), _phases(plan, 1)):
        used = filters.narrow(3, down.first_tap, down.axis.taps, down.tap_step)
        used = used.narrow(4, across.first_tap, across.axis.taps, across.tap_step)
        passes.append(_plain(plan, NAMES[dtype], used, down.dst_offset + across.dst_offset, down.axis, across.axis))
    return passes


def tile_of_sums(plan: Conv | ConvTranspose, dtype: DType) -> tuple[int, int, int, int]:
    """Where a fused program finds the sums in scratch: their most rows and columns, their pitch and their offset.

    These do not depend on the number of threads.
    """
    return _passes(_rearranged(plan), dtype, pool.size)[0].sums


def _goes_by_channel(plan: Conv | ConvTranspose) -> bool:
    is_depthwise = plan.src.shape[1] == plan.dst.shape[1] == plan.groups and plan.weight.is_contiguous
    return isinstance(plan, Conv) and is_depthwise and lines_in_a_band(plan.groups, 1, *axes_of(plan)) > 0


@functools.lru_cache(maxsize=CACHE_SIZE)
def _rearranged(plan: Conv | ConvTranspose) -> Conv | ConvTranspose:
    """The plan with the layouts that the operands are first copied to. One copy beats a gather in each tile.

    An input with its channels innermost becomes dense, unless the kernel takes a channel in each lane. The weight of a
    tiled product must be dense for each pass, or else have its input channels innermost.
    """
    src, weight = plan.src, plan.weight
    if (
        src.strides[1] == 1
        and min(src.shape[1], math.prod(src.shape[2:])) >= _WORTH_TURNING
        and not overlaps_itself(src)
        and not _goes_by_channel(plan)
    ):
        src = dense(src.shape)
    if isinstance(plan, Conv):
        if weight.shape[0] // plan.groups > FEW_OUTPUTS and not weight.is_contiguous and weight.strides[1] != 1:
            weight = dense(weight.shape)
    elif weight.shape[1] > FEW_OUTPUTS and weight.strides[0] != 1:
        weight = dense((*weight.shape[1:], weight.shape[0])).permute((3, 0, 1, 2))
    return plan._with_layouts(src, weight, plan.dst)


def _copied(backend: Backend[CpuStorage], storage: CpuStorage, given: Layout, wanted: Layout) -> CpuStorage:
    if wanted == given:
        return storage
    copy = backend.alloc_uninit(storage.dtype, count=wanted.size)
    backend.copy_strided(copy, storage, dst_layout=wanted, src_layout=given)
    return copy


def convolve(
    dst: CpuStorage | None,
    src: CpuStorage,
    weight: CpuStorage,
    bias: CpuStorage | None,
    plan: Conv | ConvTranspose,
    after: bytes = b"",
) -> None:
    """Without a dst, the sums go to the table of calls `after`."""
    backend, dtype, size = (dst or src).owner, src.dtype, src.dtype.itemsize
    if plan.src.strides[1] == 1 or isinstance(plan, ConvTranspose) or not plan.weight.is_contiguous:
        given, plan = plan, _rearranged(plan)
        src, weight = _copied(backend, src, given.src, plan.src), _copied(backend, weight, given.weight, plan.weight)
    for weight_offset, dst_offset, run, _ in _passes(plan, dtype, pool.size):
        run(
            after,
            dst=dst.byte_offset + dst_offset * size if dst else 0,
            src=src.byte_offset + plan.src.offset * size,
            weight=weight.byte_offset + weight_offset * size,
            bias=bias.byte_offset if bias else 0,
        )


@functools.lru_cache(maxsize=CACHE_SIZE)
def as_product(plan: Conv) -> tuple[Gemm, Layout] | None:
    """For a convolution whose one window is a whole image: the same product, and the bias's layout in its result."""
    (batch, _, *image), (outputs, _, *window) = plan.src.shape, plan.weight.shape
    if image != window or plan.groups > 1 or any(plan.padding):
        return None
    depth = plan.src.size // batch
    rows, filters = plan.src.reshape((1, batch, depth)), plan.weight.reshape((1, outputs, depth))
    if not (rows and filters and plan.dst.is_contiguous) or plan.src.size + outputs < _WORTH_A_PRODUCT:
        return None
    return Gemm(rows, filters.permute((0, 2, 1))), dense((outputs,)).broadcast_to((1, batch, outputs))


class ConvolutionOps(Backend[CpuStorage]):
    @override
    def conv2d(
        self, dst: CpuStorage, src: CpuStorage, weight: CpuStorage, bias: CpuStorage | None = None, /, *, plan: Conv
    ) -> None:
        if plan.src.shape[2:] != plan.weight.shape[2:] or not (found := as_product(plan)):
            convolve(dst, src, weight, bias, plan)
            return
        product, biases = found
        self.gemm(dst, src, weight, plan=product)
        if bias:
            strided("add", dst.dtype, product.dst, product.dst, biases)(b"", (dst, dst, bias))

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
        convolve(dst, src, weight, bias, plan)
