"""Convolutions in one launch, whose warps gather their inputs: which tiles suit one best, and how long it takes."""

import math
from typing import Final, NamedTuple

from xnpy.backends.bits import NAMES
from xnpy.backends.conv_axes import Axis, axes_of
from xnpy.backends.cuda.arguments import Slots, Struct
from xnpy.backends.cuda.declarations import constant
from xnpy.backends.cuda.device import HALF_PRODUCTS_FROM, Device
from xnpy.backends.cuda.launch import BLOCK, HALVES, Instance, Template, divisor, each, grid_of
from xnpy.backends.cuda.stream import Grid, Stream
from xnpy.core.dtypes import DType, float64
from xnpy.core.plans import Conv

_FILE: Final = "gathered_convolution.cu"
_FOR_TENSOR_CORES: Final = Template(_FILE, "gather_for_tensor_cores", each(HALVES, [16, 32]))
_FOR_LANES: Final = Template(
    _FILE, "gather_for_lanes", [*each([*HALVES, "float32"], [(1, 4), (4, 4), (8, 1)]), *each(["float32"], [16], [1, 4])]
)
_MICROSECONDS: Final[dict[Instance, tuple[float, float]]] = {
    (16,): (1.2, 0.86), (32,): (1.9, 0.92),
    (1, 4): (1.0, 1.9), (4, 4): (1.2, 2.3), (8, 1): (0.4, 1.2), (16, 1): (0.5, 1.85), (16, 4): (2.1, 5.6),
}  # fmt: skip
"""For each tile, a block's time for its start and end together, and for each step.

Fitted on an H200 to 400 layers of real models, but for (1, 4), which is a guess from (4, 4).
"""
_PLAN, _AXIS = Struct(_FILE, "Gathering"), Struct(_FILE, "GatheredAxis")
_STEP, _MOST_PADDED_TAPS = constant(_FILE, "STEP"), constant(_FILE, "MOST_PADDED_TAPS")
_WARPS: Final = BLOCK // 32
_MOST_ELEMENTS: Final = 1 << 30


class Tiling(NamedTuple):
    template: Template
    instance: Instance
    filters: int
    pixels: int
    """The filters and the pixels of one warp's tile."""
    rows: int
    """The block's height: how many warps share a tile's terms."""


class Gathered(NamedTuple):
    template: Template
    instance: Instance
    grid: Grid
    sizes: Slots

    def launch(self, stream: Stream, dst: int, src: int, weight: int, bias: int) -> None:
        """The weight is dense. A bias at address 0 is none."""
        self.template.launch(stream, self.instance, self.grid, dst=dst, src=src, weight=weight, bias=bias, g=self.sizes)


def _padded_taps(axis: Axis) -> int:
    return axis.taps if axis.origin else 0


def fits(plan: Conv, dtype: DType) -> bool:
    axes = axes_of(plan)
    reach = sum((x.stride + x.dilation - 2 * x.origin) * max(abs(x.src_stride), 1) + x.inputs for x in axes)
    sizes = plan.src.stop - plan.src.start + reach, plan.dst.size, plan.weight.size
    return dtype is not float64 and max(sizes) < _MOST_ELEMENTS and sum(map(_padded_taps, axes)) <= _MOST_PADDED_TAPS


def _sizes_of(plan: Conv) -> tuple[int, int, int]:
    """The pixels of all images, the filters of a group, and the terms of a sum."""
    channels = plan.dst.shape[1]
    return plan.dst.size // channels, channels // plan.groups, math.prod(plan.weight.shape[1:])


def tilings(device: Device, dtype: DType) -> list[Tiling]:
    name, splits = NAMES[dtype], [1 << i for i in range(_WARPS.bit_length())]
    tiles = [(_FOR_LANES, x, int(x[1]), 32 * int(x[2])) for x in _FOR_LANES.instances if x[0] == name]
    if device.capability >= HALF_PRODUCTS_FROM:
        tiles += [(_FOR_TENSOR_CORES, x, int(x[1]), 32) for x in _FOR_TENSOR_CORES.instances if x[0] == name]
    return [Tiling(*tile, rows) for tile in tiles for rows in splits]


def _blocks(plan: Conv, tiling: Tiling) -> int:
    pixels, filters, _ = _sizes_of(plan)
    return plan.groups * -(-filters // tiling.filters) * -(-pixels * tiling.rows // (tiling.pixels * _WARPS))


def _microseconds(device: Device, plan: Conv, tiling: Tiling) -> float:
    depth, (ends, step) = _sizes_of(plan)[2], _MICROSECONDS[tiling.instance[1:]]
    steps = max(depth / tiling.rows, min(depth, _STEP)) / _STEP
    # A block that has a processor to itself waits for memory a third of the time.
    return (ends + steps * step) * max(-(-_blocks(plan, tiling) // device.processors), 1.5)


def prepare(plan: Conv, tiling: Tiling) -> Gathered:
    (down, across), (pixels, filters, depth) = axes_of(plan), _sizes_of(plan)
    (images, channels, *_), (image, channel, *_) = plan.src.shape, plan.src.strides

    def slots(axis: Axis, first_bit: int) -> Slots:
        return _AXIS.of(
            outputs=divisor(axis.outputs),
            taps=divisor(axis.taps),
            inputs=axis.inputs,
            stride=axis.stride,
            dilation=axis.dilation,
            origin=axis.origin,
            src_stride=axis.src_stride,
            first_bit=first_bit if axis.origin else 0,
        )

    sizes = _PLAN.of(
        down=slots(down, 1 << _padded_taps(across)),
        across=slots(across, 1),
        plane=divisor(pixels // images),
        filter_tiles=divisor(-(-filters // tiling.filters)),
        groups=divisor(plan.groups),
        pixels=pixels,
        filters=filters,
        depth=depth,
        src_batch=image,
        src_group=channels // plan.groups * channel if plan.groups > 1 else 0,
        src_channel=channel,
    )
    grid = grid_of(_blocks(plan, tiling), BLOCK // tiling.rows, tiling.rows)
    return Gathered(tiling.template, tiling.instance, grid, sizes)


def best_for(device: Device, plan: Conv, dtype: DType, *, most_microseconds: float) -> Gathered | None:
    """None if the kernels cannot do it, or would take longer."""
    if not fits(plan, dtype):
        return None
    tiling = min(tilings(device, dtype), key=lambda each: _microseconds(device, plan, each))
    return prepare(plan, tiling) if _microseconds(device, plan, tiling) <= most_microseconds else None
