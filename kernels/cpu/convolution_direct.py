"""Convolutions whose groups have few outputs, such as depthwise ones.

A product would leave most rows of its panels empty, so each output channel sums its unfolded taps directly. A work item
is a tile of `height` output channels, which are whole groups, by `width` positions.
"""

from xnpy.kernels.cpu.convolution_sums import finish
from xnpy.kernels.cpu.geometry import Axis, Channels, Filters, Unfolding
from xnpy.kernels.cpu.lanes import fma, splat
from xnpy.kernels.cpu.language import Data, Pointer, Rest, constant, helper, kernel, stack_words
from xnpy.kernels.cpu.panels import tile_spaces
from xnpy.kernels.cpu.target import DIRECT_COLUMNS, LANES, TILE_DEPTH
from xnpy.kernels.cpu.unfolding import find_taps, unfold


@helper
def _add_taps(
    sums: Pointer,
    copy: Pointer,
    starts: Pointer,
    factors: Pointer,
    offsets: Pointer,
    taps: int,
    count: int,
    fresh: bool,
) -> None:
    for o in range(0, count, DIRECT_COLUMNS):
        totals = constant(0, sums.dtype, DIRECT_COLUMNS) if fresh else (sums + o).load(DIRECT_COLUMNS)
        for t in range(taps):
            totals = fma((copy + (starts[t] + o)).load(DIRECT_COLUMNS), factors[offsets[t]], totals)
        (sums + o).store(totals)


@kernel
def direct(
    start: int,
    stop: int,
    scratch: Pointer,
    dst: Data,
    src: Data,
    weight: Data,
    bias: Data,
    vertical: Axis,
    horizontal: Axis,
    channels: Channels,
    filters: Filters,
    unfolding: Unfolding,
    height: int,
    width: int,
    after: Rest,
) -> None:
    sums, _, copies = tile_spaces(scratch, dst)
    groups, inputs, outputs, src_batch, src_channel, _, _ = channels
    geometry, pitch = (vertical, horizontal, channels, unfolding), width + LANES
    starts, offsets = stack_words(TILE_DEPTH), stack_words(TILE_DEPTH)
    positions, area = (vertical.outputs - 1) * unfolding.pitch + horizontal.outputs, vertical.taps * horizontal.taps
    down, across = (groups * outputs + height - 1) // height, (positions + width - 1) // width
    for item in range(start, stop):
        entry, channel, first = item // (down * across), item // across % down * height, item % across * width
        rows, count = min(height, groups * outputs - channel), min(width, positions - first)
        whole, all_planes = count + -count % DIRECT_COLUMNS, rows // outputs * inputs
        first_group = channel // outputs
        image = src + (entry * src_batch + first_group * inputs * src_channel)
        for o in range(0, 0 if all_planes else rows * pitch, LANES):
            (sums + o).store(splat(sums, 0))
        for plane in range(0, all_planes, unfolding.channels):
            planes = min(unfolding.channels, all_planes - plane)
            for tap in range(0, area, unfolding.taps):
                taps = min(unfolding.taps, area - tap)
                spacing = unfold(
                    copies, starts, image + plane * src_channel, planes, geometry, tap, taps, first, whole, 1
                )
                find_taps(offsets, filters, horizontal.taps, tap, taps)
                group, member = divmod(plane, inputs)
                for c in range(planes):
                    factors = weight + ((first_group + group) * filters.group + member * filters.input)
                    for row in range(group * outputs, (group + 1) * outputs):
                        to, copy = sums + row * pitch, copies + c * spacing
                        _add_taps(to, copy, starts, factors, offsets, taps, count, member + tap == 0)
                        factors += filters.output
                    group, member = (group + 1, 0) if member + 1 == inputs else (group, member + 1)
        finish(dst, bias, after, scratch, pitch, geometry, (entry, channel, first), rows, count)
