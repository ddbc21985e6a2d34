"""The kernels for half types with adjacent channels, which run the program after a convolution themselves."""

import functools
import math
from collections.abc import Sequence
from typing import Final, NamedTuple

from xnpy.backends.cuda.arguments import Slots, Struct
from xnpy.backends.cuda.compiler import HOPPER
from xnpy.backends.cuda.declarations import constant
from xnpy.backends.cuda.device import Device
from xnpy.backends.cuda.generated import (
    Launch,
    ProgramTemplate,
    TemplateArguments,
    addresses_of,
    aligned_among,
    bits,
    copying,
    for_all_buffers,
    scalar_slots,
)
from xnpy.backends.cuda.launch import BLOCK, PACK_BYTES, divisor, grid_of
from xnpy.backends.cuda.memory import CudaOps, CudaStorage
from xnpy.backends.cuda.program_walk import axes_of, lanes_along
from xnpy.core.defaults.view import View
from xnpy.core.dtypes import DType
from xnpy.core.layout import CACHE_SIZE, Layout
from xnpy.core.plans import Conv, ConvTranspose
from xnpy.core.programs.plans import ProgramPlan
from xnpy.core.programs.program import MOST_BUFFERS

_FILE: Final = "channels_last.cu"
_TILED, _DEPTHWISE = (ProgramTemplate(_FILE, f"{x}_convolution", MOST_BUFFERS + 2) for x in ("tiled", "depthwise"))
_AXIS, _RESULT = Struct(_FILE, "PixelAxis"), Struct(_FILE, "ResultStrides")
_PIXELS, _DEPTH, _STAGES = (constant(_FILE, f"TILE_{name}") for name in ("PIXELS", "DEPTH", "STAGES"))
_RUN_LANES, _RUN_PIXELS = constant(_FILE, "DEPTHWISE_LANES"), constant(_FILE, "DEPTHWISE_PIXELS")
_TILE_ALIGNMENT: Final = constant("tiles.cuh", "TILE_ALIGNMENT")
_PACK: Final = PACK_BYTES // 2
_MOST_ELEMENTS: Final = 2**30
_LONGEST_SPAN: Final = 40
"""The most inputs along a row that a thread of the depthwise kernel may hold in registers."""


def _whole_packs(channels: int) -> int:
    return channels + -channels % _PACK


def is_depthwise(plan: Conv | ConvTranspose) -> bool:
    return isinstance(plan, Conv) and 1 < plan.groups == plan.src.shape[1] == plan.dst.shape[1]


def suits(device: Device, plan: Conv | ConvTranspose, dtype: DType) -> bool:
    """Whether one of the two kernels can do the convolution."""
    (_, channels, *_), (_, _, *taps) = plan.src.shape, plan.weight.shape
    if not plan.src.size * plan.dst.size:
        return False
    sizes = plan.src.size // channels * _whole_packs(channels), plan.src.stop, plan.dst.size, _PACK * plan.weight.size
    reach = max(d * t + s + p for d, t, s, p in zip(plan.dilation, taps, plan.stride, plan.padding, strict=True))
    if not dtype.is_half or plan._is_far_flung or max(*sizes, 8 * reach) > _MOST_ELEMENTS:
        return False
    if is_depthwise(plan):
        return (_RUN_PIXELS - 1) * plan.stride[1] + (taps[1] - 1) * plan.dilation[1] < _LONGEST_SPAN
    if plan.groups > 1 or device.architecture != HOPPER:
        return False
    # Each phase of a transposed one must have as many taps as the others, and whole packs of filters.
    axes = zip(taps, plan.stride, plan.dilation, strict=True)
    are_phases_even = all(t % s == 0 and (d == 1 or s == 1) for t, s, d in axes) and plan.dst.shape[1] % _PACK == 0
    return isinstance(plan, Conv) or are_phases_even


def _phases_of(plan: Conv | ConvTranspose) -> int:
    return math.prod(plan.stride) if isinstance(plan, ConvTranspose) else 1


def depth_of(plan: Conv | ConvTranspose) -> int:
    """How many terms each result has."""
    return plan.src.shape[1] // plan.groups * math.prod(plan.weight.shape[2:]) // _phases_of(plan)


@functools.lru_cache(maxsize=CACHE_SIZE)
def _lies_in_packs(layout: Layout) -> bool:
    *outer, (channels, step) = zip(layout.shape, layout.strides, strict=True)
    return step == 1 and channels % _PACK == 0 and all(n == 1 or (x > 0 and x % _PACK == 0) for n, x in outer)


def in_packs(x: View, is_dense: bool = False) -> View:
    """x with its last axis adjacent, aligned and filled up with zeros to whole packs."""
    if _lies_in_packs(x.layout) and x.address % PACK_BYTES == 0 and (x.layout.is_contiguous or not is_dense):
        return x
    *outer, channels = x.shape
    result = x.full((*outer, _whole_packs(channels)), 0) if channels % _PACK else x.new(x.shape)
    written = result.narrow(-1, 0, channels)
    # A program's walk copes with axes that are too short for the tiles of a transposition.
    x.backend.run_program(result.storage, x.storage, plan=copying(x.dtype, written.layout, x.layout))
    return result


def _filters_of(weight: View, plan: Conv | ConvTranspose) -> View:
    """The weight, in the order that the kernels' `ChannelsLastCall` describes."""
    if is_depthwise(plan):
        return in_packs(weight.permute(1, 2, 3, 0), is_dense=True)
    if isinstance(plan, Conv):
        return in_packs(weight.permute(0, 2, 3, 1), is_dense=True)
    (channels, filters, height, width), (down, across) = weight.shape, plan.stride
    in_phases = weight.reshape(channels, filters, height // down, down, width // across, across)
    return in_packs(in_phases.permute(3, 5, 1, 2, 4, 0), is_dense=True)


class _PixelAxis(NamedTuple):
    """The kernels' `PixelAxis`."""

    positions: int
    taps: int
    inputs: int
    origin: int
    stride: int
    dilation: int
    src_stride: int
    outputs: int
    phases: int = 1
    first_output: int = 0

    def slots(self) -> Slots:
        return _AXIS.of(**self._asdict() | {"positions": divisor(self.positions), "phases": divisor(self.phases)})


def _pixel_axis(plan: Conv | ConvTranspose, axis: int, src_stride: int) -> _PixelAxis:
    inputs, taps, outputs = (each.shape[2 + axis] for each in (plan.src, plan.weight, plan.dst))
    stride, padding, dilation = plan.stride[axis], plan.padding[axis], plan.dilation[axis]
    if isinstance(plan, Conv):
        return _PixelAxis(outputs, taps, inputs, -padding, stride, dilation, src_stride, outputs)
    # Output stride * i + phase - padding has a term from input i and from each of those that the taps reach back to.
    first, cut = divmod(padding, stride)
    positions = -(-(outputs + cut) // stride)
    return _PixelAxis(positions, taps // stride, inputs, first, 1, -dilation, src_stride, outputs, stride, -cut)


def _epilogue(after: ProgramPlan, aligned: int, lanes: int) -> tuple[TemplateArguments, Slots]:
    """The first three template arguments, and the `ResultStrides`."""
    sizes = [dtype.itemsize for dtype in after.dtypes]
    image, channel, down, across = axes_of(after)
    pixels, others = (image, down, across), ~(1 << after.writes)
    kind = lanes_along(channel, pixels, sizes, aligned, lanes)
    per_channel = bits(b > after.writes and not any(axis.strides[b] for axis in pixels) for b in range(len(sizes)))
    strides = {"image": image.strides, "down": down.strides, "across": across.strides, "channel": channel.strides}
    arguments = after.program, kind._replace(packed=kind.packed & others, shared=kind.shared & others), per_channel
    return arguments, _RESULT.of(**strides, scalar=scalar_slots(after))


def _tile_width(columns: int) -> int:
    return 64 if columns <= 64 else 128


def tiles_of(plan: Conv | ConvTranspose) -> int:
    """About how many blocks the tiled kernel has."""
    columns = plan.dst.shape[1] * _phases_of(plan)
    return -(-plan.dst.size // (columns * _PIXELS)) * -(-columns // _tile_width(columns))


@functools.lru_cache(maxsize=CACHE_SIZE)
def _prepared(device: Device, plan: Conv | ConvTranspose, after: ProgramPlan, src: Layout, aligned: int) -> Launch:
    (images, _, _, channels), filters = src.shape, plan.dst.shape[1]
    down, across = (_pixel_axis(plan, axis, src.strides[1 + axis]) for axis in (0, 1))
    depth, columns = down.taps * across.taps * channels, down.phases * across.phases * filters
    if is_depthwise(plan):
        template, (instance, result) = _DEPTHWISE, _epilogue(after, aligned, _RUN_LANES)
        instance += across.taps, across.stride, across.dilation
        across, column_tiles = across._replace(positions=-(-across.outputs // _RUN_PIXELS)), -(-filters // _RUN_LANES)
        pixels, weight_stride = images * down.positions * across.positions * column_tiles, channels
        grid = grid_of(-(-pixels // (BLOCK // 2)), BLOCK // 2)
    else:
        template, (instance, result) = _TILED, _epilogue(after, aligned, _PACK)
        pixels, weight_stride = images * down.positions * across.positions, depth
        width = _tile_width(columns)
        instance, column_tiles = (*instance, width), -(-columns // width)
        ring = min(-(-depth // _DEPTH), _STAGES) * (_PIXELS + width) * _DEPTH * 2 + _TILE_ALIGNMENT
        grid = grid_of(-(-pixels // _PIXELS) * column_tiles, shared=max(ring, _PIXELS * (width + _PACK) * 2))
    return template.prepare(
        device,
        instance,
        grid,
        address=(),
        src=0,
        weight=0,
        pixels=pixels,
        columns=columns,
        depth=depth,
        src_image=src.strides[0],
        weight_stride=weight_stride,
        channels=divisor(channels),
        filters=divisor(filters),
        taps_across=divisor(across.taps),
        column_tiles=divisor(column_tiles),
        down=down.slots(),
        across=across.slots(),
        result=result,
    )


def convolve(
    backend: CudaOps,
    plan: Conv | ConvTranspose,
    after: ProgramPlan,
    src: CudaStorage,
    weight: CudaStorage,
    buffers: Sequence[CudaStorage],
) -> None:
    """`buffers` are those of `after`. The entry for the convolution's result is not used, and may be any storage."""
    filters = _filters_of(View(backend, weight, plan.weight), plan)
    image, addresses = in_packs(View(backend, src, plan.src).permute(0, 2, 3, 1)), addresses_of(buffers, after.layouts)
    launch = _prepared(backend._stream.device, plan, after, image.layout, aligned_among(addresses))
    launch(backend._stream, (*for_all_buffers(addresses), image.address, filters.address))
