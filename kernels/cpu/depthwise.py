"""Depthwise convolutions in which each lane takes a channel.

That suits short lines, which would leave most of a vector empty, many taps, and an input with its channels innermost. A
work item is a band of lines of `LANES` planes, which are transposed into scratch and back.
"""

from xnpy.kernels.cpu.convolution_sums import finish
from xnpy.kernels.cpu.copies import copy_block
from xnpy.kernels.cpu.geometry import Axis, Channels, Unfolding
from xnpy.kernels.cpu.lanes import Sums, fma, splat, store_each, workspace
from xnpy.kernels.cpu.language import Data, Pointer, Rest, Vec, helper, kernel, stack_words
from xnpy.kernels.cpu.target import LANES, MOST_PADDED, TILE_DEPTH, TILE_SUMS

_TOGETHER = 6
"""The outputs that share each load of a tap's weights. With AVX2 their sums fill the registers."""


def _windows(padded: Pointer, corners: Pointer) -> tuple[Pointer, ...]:
    return tuple(padded + corners[i] for i in range(_TOGETHER))


def _no_sums(like: Pointer) -> Sums:
    return (splat(like, 0),) * _TOGETHER


def _add_tap(totals: Sums, windows: tuple[Pointer, ...], offset: int, factors: Vec) -> Sums:
    return tuple(fma((window + offset).load(), factors, total) for window, total in zip(windows, totals, strict=True))


@helper
def _list_grid(dst: Pointer, rows: int, columns: int, down: int, across: int) -> None:
    for y in range(rows):
        for x in range(columns):
            dst[y * columns + x] = y * down + x * across


@helper
def _clear(dst: Pointer, count: int) -> None:
    for i in range(0, count, LANES):
        (dst + i).store(splat(dst, 0))


@kernel
def by_channel(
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
    unfolding: Unfolding,
    band: int,
    padded_height: int,
    padded_width: int,
    pitch: int,
    after: Rest,
) -> None:
    """The weight must be dense, and a plane's lines must have no gaps between them.

    A band is `band` lines of the result. Its input with the padding is `padded_height` by `padded_width`, and the sums
    of its channels lie `pitch` apart.
    """
    sums, area = workspace(scratch, dst), vertical.taps * horizontal.taps
    # The calls `after` use scratch from twice `TILE_SUMS` on, so what all items share lies before that.
    padded, turned = sums + TILE_SUMS, sums + 2 * TILE_SUMS
    corners, filters = (padded + MOST_PADDED * LANES).viewed("int64"), turned + (MOST_PADDED + _TOGETHER) * LANES
    offsets = stack_words(TILE_DEPTH)
    line, blocks = padded_width * LANES, (channels.groups + LANES - 1) // LANES
    width, bands = horizontal.inputs, (vertical.outputs + band - 1) // band
    _list_grid(offsets, vertical.taps, horizontal.taps, vertical.dilation * line, horizontal.dilation * LANES)
    _list_grid(corners, band, horizontal.outputs, vertical.stride * line, horizontal.stride * LANES)
    _list_grid(corners + band * horizontal.outputs, 1, _TOGETHER, 0, 0)
    _clear(padded, padded_height * line)
    for item in range(start, stop):
        entry, channel, top = item // (bands * blocks), item % blocks * LANES, item // blocks % bands * band
        count, outputs = min(LANES, channels.groups - channel), min(band, vertical.outputs - top) * horizontal.outputs
        highest = top * vertical.stride + vertical.origin
        first, last = max(highest, 0), min(highest + padded_height, vertical.inputs)
        inputs = max(last - first, 0) * width
        if count < LANES:
            # Leftovers in the idle lanes could be subnormal, and those are slow.
            _clear(filters, area * LANES)
            _clear(turned, inputs * LANES)
        copy_block(filters, LANES, 1, weight + channel * area, 1, area, area, count)
        planes = src + (entry * channels.src_batch + channel * channels.src_channel + first * vertical.src_stride)
        copy_block(turned, LANES, 1, planes, horizontal.src_stride, channels.src_channel, inputs, count)
        for y in range(highest, highest + padded_height):
            to = padded + ((y - highest) * line - horizontal.origin * LANES)
            if first <= y < last:
                for x in range(0, width * LANES, LANES):
                    (to + x).store((turned + ((y - first) * width * LANES + x)).load())
            elif bands > 1:
                _clear(to, width * LANES)
        for o in range(0, outputs, _TOGETHER):
            windows, totals = _windows(padded, corners + o), _no_sums(sums)
            for tap in range(area):
                totals = _add_tap(totals, windows, offsets[tap], (filters + tap * LANES).load())
            store_each(turned + o * LANES, totals)
        copy_block(sums, pitch, 1, turned, 1, LANES, count, outputs)
        geometry = vertical, horizontal, channels, unfolding
        finish(dst, bias, after, scratch, pitch, geometry, (entry, channel, top * horizontal.outputs), count, outputs)
