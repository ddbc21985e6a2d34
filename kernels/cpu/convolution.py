"""Convolutions with a dense (out, depth) weight.

The last parameter holds `Axis` for the height, then for the width, then `Channels`. Output position o and tap t read
input position o * stride + t * dilation + origin. Dilation and origin may have either sign and dst is strided, so each
phase of a transposed convolution is one of these too.
"""

from xnpy.kernels.cpu.copies import copy_block
from xnpy.kernels.cpu.gemm import LHS_PITCH, SUMS_PITCH, multiply_panel, pad_rows, tile_spaces
from xnpy.kernels.cpu.inline import helper, inline
from xnpy.kernels.cpu.lanes import fma, load_all, load_between, splat, store_all, store_strided, workspace
from xnpy.kernels.cpu.simd import Pointer
from xnpy.kernels.cpu.target import LANES, STRIP_COLUMNS, TILE_DEPTH


@inline
def _axis(geometry: Pointer, index: int) -> tuple[int, ...]:
    """input size, output size, taps, stride, dilation, origin, src's stride, dst's stride"""
    return tuple(geometry[index * 8 + field] for field in range(8))


@inline
def _channels(geometry: Pointer) -> tuple[int, ...]:
    """groups, inputs and outputs per group, src's batch and channel strides, dst's batch and channel strides"""
    return tuple(geometry[16 + field] for field in range(7))


@helper
def inside(first: int, stride: int, size: int) -> tuple[int, int]:
    """The range of o for which first + o * stride lies in an axis of `size`."""
    if stride == 1:
        return -first, size - first
    return -(first // stride), -((first - size) // stride)


@helper
def _unfold(
    columns: Pointer, image: Pointer, geometry: Pointer, first_tap: int, depth: int, first: int, count: int
) -> None:
    """im2col for one tile: `depth` taps by `count` output positions."""
    height, _, taps_down, stride_down, dilation_down, top, src_row, _ = _axis(geometry, 0)
    width, dst_width, taps_across, stride, dilation, left, src_column, _ = _axis(geometry, 1)
    first_row, first_column = divmod(first, dst_width)
    rest, across = divmod(first_tap, taps_across)
    channel, down = divmod(rest, taps_down)
    for p in range(depth):
        plane, x = image + channel * _channels(geometry)[4], left + across * dilation
        low, high = inside(x, stride, width)
        y, column, done = top + first_row * stride_down + down * dilation_down, first_column, 0
        while done < count:
            end = min(dst_width, column + count - done)
            stop, line = min(high, end) if 0 <= y < height else 0, plane + (y * src_row + x * src_column)
            # A whole vector is stored each time; the next run overwrites its excess.
            for o in range(column, end, LANES):
                values = load_between(line + o * stride * src_column, low - o, stop - o, stride * src_column, 0)
                store_all(columns + (p * SUMS_PITCH + done + o - column), values)
            y, column, done = y + stride_down, 0, done + end - column
        store_all(columns + (p * SUMS_PITCH + count), splat(columns, 0))
        across += 1
        if across == taps_across:
            across, down = 0, down + 1
            if down == taps_down:
                down, channel = 0, channel + 1


def tiled(
    start: int,
    stop: int,
    scratch: Pointer,
    dst: Pointer,
    src: Pointer,
    weight: Pointer,
    bias: Pointer,
    has_bias: int,
    height: int,
    width: int,
    geometry: Pointer,
) -> None:
    """A work item is a tile of output channels by positions: a product whose rhs is unfolded as it is needed."""
    sums, packed, columns = tile_spaces(scratch, dst)
    groups, inputs, outputs, src_batch, src_channel, dst_batch, dst_channel = _channels(geometry)
    vertical, horizontal = _axis(geometry, 0), _axis(geometry, 1)
    dst_width, dst_column = horizontal[1], horizontal[7]
    positions, taps = vertical[1] * dst_width, inputs * vertical[2] * horizontal[2]
    down, across = (outputs + height - 1) // height, (positions + width - 1) // width
    for item in range(start, stop):
        entry, group = divmod(item // (down * across), groups)
        i, first = item % down * height, item // down % across * width
        rows, count, channel = min(height, outputs - i), min(width, positions - first), group * outputs + i
        pad_rows(packed, rows)
        for p in range(0, taps, TILE_DEPTH):
            depth = min(TILE_DEPTH, taps - p)
            copy_block(packed, LHS_PITCH, 1, weight + (channel * taps + p), taps, 1, rows, depth)
            _unfold(columns, src + (entry * src_batch + group * inputs * src_channel), geometry, p, depth, first, count)
            for j in range(0, count, LANES):
                multiply_panel(sums + j, packed, columns + j, SUMS_PITCH, rows, depth, p == 0)
        done = 0
        while done < count:
            y, x = divmod(first + done, dst_width)
            run = min(dst_width - x, count - done)
            for row in range(rows):
                to = dst + (entry * dst_batch + (channel + row) * dst_channel + y * vertical[7] + x * dst_column)
                shift = splat(dst, bias[channel + row]) if has_bias else splat(dst, 0)
                for o in range(0, run, LANES):
                    store_strided(
                        to + o * dst_column, run - o, dst_column, load_all(sums + (row * SUMS_PITCH + done + o)) + shift
                    )
            done += run


def direct(
    start: int,
    stop: int,
    scratch: Pointer,
    dst: Pointer,
    src: Pointer,
    weight: Pointer,
    bias: Pointer,
    has_bias: int,
    geometry: Pointer,
) -> None:
    """For groups with few outputs, such as depthwise ones. A work item is a strip of one output row."""
    height, dst_height, taps_down, stride_down, dilation_down, top, src_row, dst_row = _axis(geometry, 0)
    width, dst_width, taps_across, stride, dilation, left, src_column, dst_column = _axis(geometry, 1)
    groups, inputs, outputs, src_batch, src_channel, dst_batch, dst_channel = _channels(geometry)
    sums, strips, step = workspace(scratch, dst), (dst_width + STRIP_COLUMNS - 1) // STRIP_COLUMNS, stride * src_column
    reach = (taps_across - 1) * dilation
    for item in range(start, stop):
        first, row = item % strips * STRIP_COLUMNS, item // strips % dst_height
        entry, channel = divmod(item // (strips * dst_height), groups * outputs)
        count = min(STRIP_COLUMNS, dst_width - first)
        for o in range(0, count, LANES):
            store_all(sums + o, splat(dst, bias[channel]) if has_bias else splat(dst, 0))
        image = src + (entry * src_batch + channel // outputs * inputs * src_channel)
        for line in range(inputs * taps_down):
            y = top + row * stride_down + line % taps_down * dilation_down
            values = image + (line // taps_down * src_channel + y * src_row)
            factors = weight + (channel * inputs * taps_down + line) * taps_across
            for o in range(0, count if 0 <= y < height else 0, LANES):
                total, x = load_all(sums + o), left + (first + o) * stride
                if stride == src_column == 1 and x + min(reach, 0) >= 0 and x + max(reach, 0) + LANES <= width:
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
