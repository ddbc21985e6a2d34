"""Convolutions with a dense (out, depth) weight.

An axis's origin may have either sign and dst is strided, so each phase of a transposed convolution is one of these too.
"""

from typing import TypeAlias

from xnpy.kernels.cpu.copies import copy_block
from xnpy.kernels.cpu.gemm import LHS_PITCH, SUMS_PITCH, multiply_panel, pad_rows, panel_columns, tile_spaces
from xnpy.kernels.cpu.geometry import Axis, Channels, Five, Overlap
from xnpy.kernels.cpu.lanes import fma, load_all, load_between, splat, store_all, store_strided, workspace
from xnpy.kernels.cpu.language import Data, Pointer, helper, kernel
from xnpy.kernels.cpu.target import LANES, SCRATCH_BYTES, STRIP_COLUMNS, TILE_DEPTH

_Geometry: TypeAlias = tuple[Axis, Axis, Channels, Overlap]


@helper
def inside(first: int, stride: int, size: int) -> tuple[int, int]:
    """The range of o for which first + o * stride lies in an axis of `size`."""
    if stride == 1:
        return -first, size - first
    return -(first // stride), -((first - size) // stride)


# `tiled` is a product whose rhs has a row for each tap of each channel. Where taps read the same inputs a few positions
# apart, their rows overlap in one copy. For that, positions are numbered in lines of `pitch`, which leaves room after
# each line of dst for what the last taps read; the results in that room are dropped.


def _table(scratch: Pointer) -> Pointer:
    return scratch.viewed("int64") + (SCRATCH_BYTES // 8 - TILE_DEPTH)


@helper
def _copy_inputs(
    to: Pointer, plane: Pointer, geometry: _Geometry, down: int, across: int, row: int, column: int, count: int
) -> None:
    """What one tap reads of one channel, for `count` positions from (row, column) on."""
    vertical, horizontal, channels, overlap = geometry
    height, _, _, stride_down, dilation_down, top, src_row, _ = vertical
    width, _, _, stride, dilation, left, src_column, _ = horizontal
    y, x, pitch = top + row * stride_down + down * dilation_down, left + across * dilation, overlap.pitch
    low, high = inside(x, stride, width)
    # Each channel is a short stream of its own, which the processor would not fetch in time.
    ahead = 2 * channels.src_channel
    while count > 0:
        end = min(pitch, column + count)
        stop, line = high if 0 <= y < height else low, plane + (y * src_row + x * src_column)
        # A whole vector is stored each time; the next line overwrites its excess.
        for o in range(column, end, LANES):
            values = load_between(line + o * stride * src_column, low - o, stop - o, stride * src_column, 0)
            store_all(to + (o - column), values)
            (line + (o * stride * src_column + ahead)).prefetch()
        to, count, y, column = to + (end - column), count - (end - column), y + stride_down, 0


@helper
def _unfold(
    copies: Pointer, starts: Pointer, image: Pointer, geometry: _Geometry, tap: int, depth: int, first: int, count: int
) -> None:
    """The rhs of one tile, for `depth` taps from `tap` on. Row p begins at copies + starts[p]."""
    vertical, horizontal, channels, overlap = geometry
    taps_down, taps_across = vertical.taps, horizontal.taps
    (period_down, shift_down, reach_down), (period, shift, reach) = overlap.down, overlap.across
    row, column = divmod(first, overlap.pitch)
    rest, across = divmod(tap, taps_across)
    channel, down = divmod(rest, taps_down)
    length, used = count + -count % panel_columns(copies) + reach_down + reach, 0
    for p in range(depth):
        if min(across, p) >= period:
            starts[p] = starts[p - period] + shift
        elif down >= period_down and p >= period_down * taps_across:
            starts[p] = starts[p - period_down * taps_across] + shift_down
        else:
            plane = image + channel * channels.src_channel
            _copy_inputs(copies + used, plane, geometry, down, across, row, column, length)
            # An odd number of vectors apart, so that the copies do not share cache sets.
            starts[p], used = used, used + ((length + -length % LANES) | LANES)
        across += 1
        if across == taps_across:
            across, down = 0, down + 1
            if down == taps_down:
                down, channel = 0, channel + 1


@kernel
def tiled(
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
    overlap: Overlap,
    height: int,
    width: int,
) -> None:
    """A work item is a tile of output channels by positions."""
    sums, packed, copies = tile_spaces(scratch, dst)
    groups, inputs, outputs, src_batch, src_channel, dst_batch, dst_channel = channels
    dst_width, dst_column, pitch, starts = horizontal.outputs, horizontal.dst_stride, overlap.pitch, _table(scratch)
    positions, taps = (vertical.outputs - 1) * pitch + dst_width, inputs * vertical.taps * horizontal.taps
    down, across = (outputs + height - 1) // height, (positions + width - 1) // width
    for item in range(start, stop):
        entry, group = divmod(item // (down * across), groups)
        i, first = item % down * height, item // down % across * width
        rows, count, channel = min(height, outputs - i), min(width, positions - first), group * outputs + i
        image = src + (entry * src_batch + group * inputs * src_channel)
        pad_rows(packed, rows)
        for p in range(0, taps, TILE_DEPTH):
            depth = min(TILE_DEPTH, taps - p)
            copy_block(packed, LHS_PITCH, 1, weight + (channel * taps + p), taps, 1, rows, depth)
            _unfold(copies, starts, image, (vertical, horizontal, channels, overlap), p, depth, first, count)
            for j in range(0, count, panel_columns(sums)):
                multiply_panel(sums + j, packed, copies + j, starts, rows, depth, p == 0)
        first_line, first_column = divmod(first, pitch)
        for row in range(rows):
            shift = splat(dst, bias[channel + row]) if bias.is_given() else splat(dst, 0)
            to = dst + (entry * dst_batch + (channel + row) * dst_channel + first_line * vertical.dst_stride)
            line = -first_column
            while line < count:
                end = min(dst_width, count - line)
                for x in range(max(-line, 0), end, LANES):
                    totals = load_all(sums + (row * SUMS_PITCH + line + x))
                    for vector in range(min(dst_column, LANES)):
                        (to + (dst_channel + x * dst_column + vector * LANES)).prefetch()
                    store_strided(to + x * dst_column, end - x, dst_column, totals + shift)
                to, line = to + vertical.dst_stride, line + pitch


@kernel
def gather_filters(start: int, stop: int, scratch: Pointer, dst: Data, src: Data, shape: Five, strides: Five) -> None:
    """A dense copy of (groups, outputs, inputs, down, across) filters. A work item is an output of a group.

    The general copy is slow on so short a last axis.
    """
    _, outputs, inputs, taps_down, taps_across = shape
    group_stride, output_stride, step, down_stride, across_stride = strides
    taps = taps_down * taps_across
    # A few channels at a time, whose cache lines serve every tap and the next outputs.
    for first in range(0, inputs, 8):
        for item in range(start, stop):
            group, output = divmod(item, outputs)
            to, source = dst + item * inputs * taps, src + (group * group_stride + output * output_stride)
            for down in range(taps_down):
                for across in range(taps_across):
                    tap, offset = down * taps_across + across, down * down_stride + across * across_stride
                    for channel in range(first, min(first + 8, inputs)):
                        to[channel * taps + tap] = source[channel * step + offset]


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
) -> None:
    """For groups with few outputs, such as depthwise ones. A work item is a strip of one output row."""
    height, dst_height, taps_down, stride_down, dilation_down, top, src_row, dst_row = vertical
    width, dst_width, taps_across, stride, dilation, left, src_column, dst_column = horizontal
    groups, inputs, outputs, src_batch, src_channel, dst_batch, dst_channel = channels
    sums, strips, step = workspace(scratch, dst), (dst_width + STRIP_COLUMNS - 1) // STRIP_COLUMNS, stride * src_column
    reach = (taps_across - 1) * dilation
    for item in range(start, stop):
        first, row = item % strips * STRIP_COLUMNS, item // strips % dst_height
        entry, channel = divmod(item // (strips * dst_height), groups * outputs)
        count = min(STRIP_COLUMNS, dst_width - first)
        for o in range(0, count, LANES):
            store_all(sums + o, splat(dst, bias[channel]) if bias.is_given() else splat(dst, 0))
        image = src + (entry * src_batch + channel // outputs * inputs * src_channel)
        for line in range(inputs * taps_down):
            y = top + row * stride_down + line % taps_down * dilation_down
            values = image + (line // taps_down * src_channel + y * src_row)
            factors = weight + (channel * inputs * taps_down + line) * taps_across
            for o in range(0, count if 0 <= y < height else 0, LANES):
                total, x = load_all(sums + o), left + (first + o) * stride
                if stride == src_column == 1 and x >= 0 and x + reach + LANES <= width:
                    for across in range(taps_across):
                        total = fma(load_all(values + (x + across * dilation)), factors[across], total)
                else:
                    for across in range(taps_across):
                        low, high = inside(x + across * dilation, stride, width)
                        terms = load_between(values + (x + across * dilation) * src_column, low, high, step, 0)
                        total = fma(terms, factors[across], total)
                store_all(sums + o, total)
        to = dst + (entry * dst_batch + channel * dst_channel + row * dst_row + first * dst_column)
        for o in range(0, count, LANES):
            store_strided(to + o * dst_column, count - o, dst_column, load_all(sums + o))
