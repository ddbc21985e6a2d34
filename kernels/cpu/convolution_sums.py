"""The last step of every convolution kernel: a tile of sums goes from scratch to dst.

A fused convolution has no dst. Its sums go to the table of calls `after` (see `walks`).
"""

from xnpy.kernels.cpu.lanes import splat
from xnpy.kernels.cpu.language import Pointer, helper
from xnpy.kernels.cpu.target import LANES, TILE_SUMS
from xnpy.kernels.cpu.unfolding import Geometry
from xnpy.kernels.cpu.walks import run_after


@helper
def _store(
    dst: Pointer, channel_stride: int, step: int, bias: Pointer, sums: Pointer, pitch: int, rows: int, count: int
) -> None:
    """Add the bias to `count` sums of each channel."""
    for row in range(rows):
        to, shift = dst + row * channel_stride, splat(dst, bias[row]) if bias.is_given() else splat(dst, 0)
        whole = count & -LANES if step == 1 else 0
        for x in range(0, whole, LANES):
            (to + (channel_stride + x)).prefetch()
            (to + x).store((sums + (row * pitch + x)).load() + shift)
        for x in range(whole, count, LANES):
            for vector in range(min(step, LANES)):
                (to + (channel_stride + x * step + vector * LANES)).prefetch()
            (to + x * step).store_part(count - x, (sums + (row * pitch + x)).load() + shift, step)


@helper
def _drop_room(
    dst: Pointer, sums: Pointer, sums_pitch: int, width: int, pitch: int, rows: int, first: int, count: int
) -> tuple[int, int]:
    """Copy the sums without the room after each line. Gives the first one's position in a plane, and their count."""
    first_line, first_column = divmod(first, pitch)
    kept = 0
    for line in range(-first_column, count, pitch):
        begin, end = max(line, 0), min(line + width, count)
        for row in range(rows):
            to, source = dst + (row * sums_pitch + kept), sums + (row * sums_pitch + begin)
            for x in range(0, end - begin, LANES):
                (to + x).store((source + x).load())
        kept += max(end - begin, 0)
    return first_line * width + min(first_column, width), kept


@helper
def finish(
    dst: Pointer,
    bias: Pointer,
    after: Pointer,
    scratch: Pointer,
    sums_pitch: int,
    geometry: Geometry,
    corner: tuple[int, int, int],
    rows: int,
    count: int,
) -> None:
    """Store a tile of sums whose corner is (entry, channel, position), or give it to the calls `after`."""
    (vertical, horizontal, channels, unfolding), (entry, channel, first) = geometry, corner
    sums, width, step = scratch.viewed(dst.compute), horizontal.outputs, horizontal.dst_stride
    image = dst + (entry * channels.dst_batch + channel * channels.dst_channel)
    # A bias that is left out must keep the address 0.
    shifts = bias + channel * bias.is_given()
    if dst.is_given() and vertical.outputs > 1 and vertical.dst_stride != width * step:
        y, column = divmod(first, unfolding.pitch)
        for line in range(-column, count, unfolding.pitch):
            begin, end = max(line, 0), min(line + width, count)
            to = image + (y * vertical.dst_stride + (begin - line) * step)
            _store(to, channels.dst_channel, step, shifts, sums + begin, sums_pitch, rows, max(end - begin, 0))
            y += 1
        return
    if vertical.outputs > 1 and unfolding.pitch > width:
        first, count = _drop_room(sums + TILE_SUMS, sums, sums_pitch, width, unfolding.pitch, rows, first, count)
        sums += TILE_SUMS
    if dst.is_given():
        _store(image + first * step, channels.dst_channel, step, shifts, sums, sums_pitch, rows, count)
    elif count:
        run_after(after, entry, channel, first, rows, count, scratch)
