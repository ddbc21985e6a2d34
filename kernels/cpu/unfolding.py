"""Copying a convolution's input, so that each tap reads its values for a run of outputs from adjacent memory.

Where taps read the same inputs a few positions apart, they share one copy. For that, positions are numbered in lines of
`pitch`, which leaves room after each line of dst for what the last taps read; the results in that room are dropped.
"""

from typing import TypeAlias

from xnpy.kernels.cpu.geometry import Axis, Channels, Unfolding
from xnpy.kernels.cpu.lanes import load_all, load_between, store_all
from xnpy.kernels.cpu.language import Pointer, helper
from xnpy.kernels.cpu.target import LANES

Geometry: TypeAlias = tuple[Axis, Axis, Channels, Unfolding]

_PLANES = 8
"""How many planes are copied side by side. They share the work of finding the padding, and each is a stream to fetch."""


@helper
def inside(first: int, stride: int, size: int) -> tuple[int, int]:
    """The range of o for which first + o * stride lies in an axis of `size`."""
    if stride == 1:
        return -first, size - first
    return -(first // stride), -((first - size) // stride)


@helper
def _copy_inputs(
    to: Pointer,
    spacing: int,
    plane: Pointer,
    planes: int,
    geometry: Geometry,
    tap: tuple[int, int],
    first: int,
    count: int,
) -> None:
    """What one tap reads of each plane, for `count` positions from `first` on."""
    vertical, horizontal, channels, unfolding = geometry
    height, _, _, stride_down, dilation_down, top, src_row, _ = vertical
    width, _, _, stride, dilation, left, src_column, _ = horizontal
    pitch, step, between = unfolding.pitch, stride * src_column, channels.src_channel
    row, column = divmod(first, pitch)
    y, x = top + row * stride_down + tap[0] * dilation_down, left + tap[1] * dilation
    low, high = inside(x, stride, width)
    while count > 0:
        end = min(pitch, column + count)
        stop, line = high if 0 <= y < height else low, plane + (y * src_row + x * src_column)
        # A whole vector is stored each time; the next line overwrites its excess.
        for o in range(column, end, LANES):
            dst, src = to + (o - column), line + o * step
            if step == 1 and low <= o and o + LANES <= stop:
                for c in range(planes):
                    store_all(dst + c * spacing, load_all(src + c * between))
            else:
                for c in range(planes):
                    store_all(dst + c * spacing, load_between(src + c * between, low - o, stop - o, step, 0))
        to, count, y, column = to + (end - column), count - (end - column), y + stride_down, 0


@helper
def unfold(
    copies: Pointer,
    starts: Pointer,
    plane: Pointer,
    planes: int,
    geometry: Geometry,
    tap: int,
    taps: int,
    first: int,
    count: int,
) -> int:
    """What `taps` taps from `tap` on read of each plane, for `count` positions from `first` on.

    Tap t of plane c begins at copies + starts[t] + c * the result.
    """
    _, horizontal, _, unfolding = geometry
    (period_down, shift_down, reach_down), (period, shift, reach) = unfolding.down, unfolding.across
    down, across = divmod(tap, horizontal.taps)
    length, used = count + reach_down + reach, 0
    # An odd number of vectors apart, so that the copies do not share cache sets.
    spacing = (length + LANES + -length % LANES) | LANES
    for t in range(taps):
        if min(across, t) >= period:
            starts[t] = starts[t - period] + shift
        elif down >= period_down and t >= period_down * horizontal.taps:
            starts[t] = starts[t - period_down * horizontal.taps] + shift_down
        else:
            for c in range(0, planes, _PLANES):
                _copy_inputs(
                    copies + (used + c * spacing),
                    spacing,
                    plane + c * geometry[2].src_channel,
                    min(_PLANES, planes - c),
                    geometry,
                    (down, across),
                    first,
                    length,
                )
            starts[t], used = used, used + planes * spacing
        across += 1
        if across == horizontal.taps:
            across, down = 0, down + 1
    return spacing
