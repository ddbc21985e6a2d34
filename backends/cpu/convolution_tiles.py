"""Choosing a convolution's kernel, and the tiles that it works in."""

import math
from typing import Final, NamedTuple

from xnpy.backends.conv_axes import FEW_OUTPUTS, Axis
from xnpy.backends.cpu.gemm import ROW_MULTIPLE, tile_shape
from xnpy.backends.cpu.launch import piece_size
from xnpy.kernels.cpu.geometry import Channels, Filters, Repeats, Unfolding
from xnpy.kernels.cpu.target import (
    DIRECT_COLUMNS,
    LANES,
    MOST_PADDED,
    MOST_REACH,
    SUMS_PITCH,
    TILE_COLUMNS,
    TILE_DEPTH,
    TILE_ROWS,
)

_DIRECT_WIDTH: Final = 2048
_DIRECT_PRODUCTS: Final = 1 << 19
"""The most positions in a tile of the direct kernel, and the multiply-adds that it aims for."""
_DIRECT_ELEMENTS: Final = 4096
"""A direct tile's sums are about this many, and so are its copies of the input: both fit in the first-level cache."""
_MOST_COPIED: Final = 1 << 17
"""How many elements of unfolded input fit in scratch, after the sums."""
_MANY_OUTPUTS: Final = 32
"""From this many output channels in a group on, unfolding costs little beside the product."""
_SMALL_PLANE: Final = 64
"""An image with fewer positions leaves too much of its last panel empty, so it shares a tile with others."""
_SHORT_LINE: Final = 24
_MANY_TAPS: Final = 25
"""With lines that short or this many taps, it pays to transpose a depthwise convolution's planes into lanes."""


class Tiles(NamedTuple):
    kernel: str
    unfolding: Unfolding
    sizes: dict[str, object]
    """The kernel's other arguments."""
    largest: tuple[int, int]
    """The most rows and columns of a tile's sums."""
    pitch: int
    """The elements from one of those rows to the next."""
    items: int
    cycles: float


def _repeats(axis: Axis, unit: int, most: int, width: int) -> Repeats:
    """Which taps of an axis can share a copy of the input, where one output is `unit` positions.

    None share if the copy would grow by more than `most`, or if they lie a tile's `width` apart.
    """
    common = math.gcd(axis.stride, axis.dilation)
    period, shift = axis.stride // common, axis.dilation // common * unit
    reach = (axis.taps - 1) // period * shift
    return Repeats(period, shift, reach) if 0 < reach <= most and shift < width else Repeats(axis.taps, 0, 0)


def _sharing(down: Axis, across: Axis, room: int, reach: int, width: int) -> tuple[int, Repeats, Repeats]:
    """The pitch, and the repeats down and across.

    Taps that share a copy need room after each line of the output, whose results are computed and thrown away.
    """
    sideways = _repeats(across, 1, min(reach, room) if down.outputs > 1 else reach, width)
    pitch = across.outputs + sideways.reach
    return pitch, _repeats(down, pitch, reach - sideways.reach, width), sideways


def _evenly(total: int, most: int) -> int:
    """The length of the fewest even pieces of `total` that are at most `most` long."""
    return -(-total // -(-total // most))


def _unshared(down: Axis, across: Axis) -> tuple[int, Repeats, Repeats]:
    return across.outputs, Repeats(down.taps, 0, 0), Repeats(across.taps, 0, 0)


def _product_tiles(images: int, channels: Channels, filters: Filters, down: Axis, across: Axis) -> Tiles:
    area, plane = down.taps * across.taps, down.outputs * across.outputs
    # Small images share a tile, which fills its panels and packs the weight once for them all.
    is_small = plane < _SMALL_PLANE and (area == 1 or channels.outputs >= _MANY_OUTPUTS)
    together = _evenly(images, TILE_COLUMNS // plane) if is_small else 1
    others = -(-images // together) * channels.groups
    if together > 1:
        pitch, vertical, sideways = _unshared(down, across)
        height, width = piece_size(channels.outputs, TILE_ROWS, ROW_MULTIPLE, others), plane
        count = others * -(-channels.outputs // height)
    else:
        # Every output channel computes the room after each line, but the copies that it saves are made only once.
        room = across.outputs // max(channels.outputs // 3, 8)
        pitch, vertical, sideways = _sharing(down, across, room, MOST_REACH, TILE_COLUMNS)
        height, width, count = tile_shape(others, channels.outputs, (down.outputs - 1) * pitch + across.outputs)
    planes = _evenly(channels.inputs, max(TILE_DEPTH // area, 1))
    unfolding = Unfolding(pitch, vertical, sideways, planes, _evenly(area, TILE_DEPTH))
    sizes = {"filters": filters, "height": height, "width": width, "images": images, "together": together}
    cycles = height * max(width * together, LANES) * channels.inputs * area / LANES
    return Tiles("convolution.tiled", unfolding, sizes, (TILE_ROWS, TILE_COLUMNS), SUMS_PITCH, count, cycles)


def _span(axis: Axis, outputs: int) -> int:
    """The positions of the padded input from the first that so many outputs read to the last."""
    return (outputs - 1) * axis.stride + (axis.taps - 1) * axis.dilation + 1


def _padded_width(across: Axis) -> int:
    return max(across.inputs - across.origin, _span(across, across.outputs))


def lines_in_a_band(groups: int, channel_stride: int, down: Axis, across: Axis) -> int:
    """How many lines of the result `depthwise.by_channel` should take at a time, or 0 if it should not be used.

    The convolution must be depthwise, with a dense weight.
    """
    area, width = down.taps * across.taps, _padded_width(across)
    has_no_gaps = down.inputs == 1 or down.src_stride == across.inputs * across.src_stride
    fits = 0 < area <= TILE_DEPTH and max(down.origin, across.origin) <= 0
    suits_lanes = across.outputs <= _SHORT_LINE or area >= _MANY_TAPS
    if not (groups >= LANES // 2 and has_no_gaps and fits):
        return 0
    most = (MOST_PADDED // width - _span(down, 1)) // down.stride + 1
    if suits_lanes and most >= down.outputs:
        return down.outputs
    # In all other cases the gain is slight. Idle lanes would undo it, as would bands that mostly overlap.
    fills_lanes, is_tall = 7 * (-groups % LANES) <= groups, most * down.stride >= _span(down, 1)
    gains = suits_lanes or (channel_stride == 1 and area > 1)
    return _evenly(down.outputs, most) if gains and fills_lanes and is_tall else 0


def _channel_tiles(images: int, channels: Channels, filters: Filters, down: Axis, across: Axis) -> Tiles | None:
    is_depthwise = channels.inputs == channels.outputs == 1 and filters.is_dense
    if not (band := is_depthwise and lines_in_a_band(channels.groups, channels.src_channel, down, across)):
        return None
    height, width = _span(down, band), _padded_width(across)
    area, outputs = down.taps * across.taps, band * across.outputs
    unfolding, pitch = Unfolding(*_unshared(down, across), 1, area), outputs + -outputs % LANES | LANES
    sizes: dict[str, object] = {"band": band, "padded_height": height, "padded_width": width, "pitch": pitch}
    count = images * -(-channels.groups // LANES) * -(-down.outputs // band)
    cycles = 200 + height * width * LANES + outputs * (area + 2 * LANES)
    return Tiles("depthwise.by_channel", unfolding, sizes, (LANES, outputs), pitch, count, cycles)


def _direct_tiles(images: int, channels: Channels, filters: Filters, down: Axis, across: Axis) -> Tiles:
    """These tiles do not depend on the threads, since a fused program's table is made for their size."""
    area, (groups, inputs, outputs, *_) = down.taps * across.taps, channels
    pitch, vertical, sideways = _sharing(down, across, across.outputs, _DIRECT_WIDTH, _DIRECT_WIDTH)
    positions = (down.outputs - 1) * pitch + across.outputs
    # Narrower where a group has many inputs, so that even one small image has tiles for several threads.
    width = _evenly(
        positions, min(max(_DIRECT_PRODUCTS // max(outputs * inputs * area, 1), TILE_COLUMNS), _DIRECT_WIDTH)
    )
    width += -width % DIRECT_COLUMNS
    length = width + vertical.reach + sideways.reach + 3 * LANES
    copied = max(min(vertical.period, down.taps) * min(sideways.period, across.taps), 1) * length
    if area <= TILE_DEPTH and copied <= _MOST_COPIED:
        planes, taps = max(_DIRECT_ELEMENTS // copied, 1), max(area, 1)
    else:
        planes, taps = 1, min(_MOST_COPIED // length, TILE_DEPTH)
    together = _evenly(groups, max(_DIRECT_ELEMENTS // (width * outputs * max(inputs, 1)), 1))
    count = images * -(-groups // together) * -(-positions // width)
    cycles = 200 + together * outputs * width * (inputs * area + 8) / LANES
    unfolding = Unfolding(pitch, vertical, sideways, planes, taps)
    sizes = {"filters": filters, "height": together * outputs, "width": width}
    return Tiles(
        "convolution_direct.direct", unfolding, sizes, (together * outputs, width), width + LANES, count, cycles
    )


def tiles_of(images: int, channels: Channels, filters: Filters, down: Axis, across: Axis) -> Tiles:
    job = images, channels, filters, down, across
    if channels.outputs > FEW_OUTPUTS:
        return _product_tiles(*job)
    return _channel_tiles(*job) or _direct_tiles(*job)
