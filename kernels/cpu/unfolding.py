"""Copying a convolution's input, so that each tap reads its values for a run of outputs from adjacent memory.

Where taps read the same inputs a few positions apart, they share one copy. For that, positions are numbered in lines of
`pitch`, which leaves room after each line of dst for what the last taps read; the results in that room are dropped.
"""

from typing import NamedTuple, TypeAlias

from xnpy.kernels.cpu.geometry import Axis, Channels, Filters, Unfolding
from xnpy.kernels.cpu.language import Pointer, counting, helper
from xnpy.kernels.cpu.target import LANES

Geometry: TypeAlias = tuple[Axis, Axis, Channels, Unfolding]


@helper
def inside(first: int, stride: int, size: int) -> tuple[int, int]:
    """The range of o for which first + o * stride lies in an axis of `size`."""
    if stride == 1:
        return -first, size - first
    return -(first // stride), -((first - size) // stride)


class _Repeat(NamedTuple):
    """A loop of a copy: its count, and the strides of dst and src."""

    times: int
    dst: int
    src: int


def _copy_vectors(
    dst: Pointer, src: Pointer, planes: _Repeat, lines: _Repeat, length: int, step: int, low: int, high: int
) -> None:
    """Of each vector, only the lanes from `low` to `high` are read, and the others are 0."""
    with counting(0, planes.times) as c, counting(0, lines.times) as y, counting(0, length, LANES) as x:
        source = src + (c * planes.src + y * lines.src + x * step)
        (dst + (c * planes.dst + y * lines.dst + x)).store(source.load_part(high, step, start=low))
        # Each plane is a short stream of its own, which the processor would not fetch in time.
        (source + 2 * planes.src).prefetch()


def _copy_half_vectors(
    dst: Pointer, src: Pointer, planes: _Repeat, lines: _Repeat, step: int, low: int, high: int
) -> None:
    """`_copy_vectors` for short lines, where a whole vector would mostly be stored across two cache lines, slowly."""
    with counting(0, planes.times) as c, counting(0, lines.times) as y:
        source = src + (c * planes.src + y * lines.src)
        (dst + (c * planes.dst + y * lines.dst)).store(source.load_part(high, step, start=low).halves()[0])


@helper
def _copy_columns(
    dst: Pointer, src: Pointer, planes: _Repeat, lines: _Repeat, count: int, step: int, low: int, high: int
) -> None:
    """Copy `count` columns of each line. Those outside `low` to `high` are padding, and become 0.

    Whole vectors are stored, from right to left, so that the next line overwrites the excess of each.
    """
    if count <= LANES // 2 and step == 1:
        _copy_half_vectors(dst, src, planes, lines, 1, low, min(high, LANES // 2))
        return
    if count <= LANES // 2 and step == 2:
        _copy_half_vectors(dst, src, planes, lines, 2, low, min(high, LANES // 2))
        return
    x = (count - 1) & -LANES
    while x >= 0:
        is_whole = low <= x and x + LANES <= high
        first = max(low + -low % LANES, 0) if is_whole else x
        to, source, length = dst + first, src + first * step, x + LANES - first
        if step == 1 and is_whole:
            _copy_vectors(to, source, planes, lines, length, 1, 0, LANES)
        elif step == 1:
            _copy_vectors(to, source, planes, lines, LANES, 1, low - x, high - x)
        elif step == 2:
            _copy_vectors(to, source, planes, lines, length, 2, low - x, high - x)
        else:
            _copy_vectors(to, source, planes, lines, length, step, low - x, high - x)
        x = first - LANES


@helper
def _copy_inputs(
    to: Pointer, plane: Pointer, planes: _Repeat, geometry: Geometry, down: int, across: int, first: int, count: int
) -> None:
    """Copy what one tap reads of each plane, for `count` positions from `first` on."""
    vertical, horizontal, _, unfolding = geometry
    height, _, _, stride_down, dilation_down, top, src_row, _ = vertical
    width, _, _, stride, dilation, left, src_column, _ = horizontal
    pitch, step, y, x = unfolding.pitch, stride * src_column, top + down * dilation_down, left + across * dilation
    (above, below), (low, high) = inside(y, stride_down, height), inside(x, stride, width)
    row, column = divmod(first, pitch)
    while count > 0:
        # Each round takes part of a line, or whole lines that are either all padding or all input.
        columns, is_padding = min(pitch - column, count), not above <= row < below
        rows = 1 if columns < pitch else count // pitch
        rows = rows if row >= below else min(rows, (above if row < above else below) - row)
        src = plane + ((y + row * stride_down) * src_row + x * src_column + column * step)
        lines = _Repeat(rows, pitch, stride_down * src_row)
        _copy_columns(to, src, planes, lines, columns, step, low - column, (low if is_padding else high) - column)
        to, count, row, column = to + rows * columns, count - rows * columns, row + rows, 0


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
    images: int,
) -> int:
    """Copy what `taps` taps from `tap` on read of each plane, for `count` positions from `first` on.

    Gives the spacing: tap t of plane c begins at copies + starts[t] + c * spacing. Several `images` follow each other
    whole, so their taps must not share copies.
    """
    vertical, horizontal, channels, unfolding = geometry
    positions = vertical.outputs * horizontal.outputs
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
            each = _Repeat(planes, spacing, channels.src_channel)
            for image in range(images):
                to, source = copies + (used + image * positions), plane + image * channels.src_batch
                part = positions if image < images - 1 else length - image * positions
                _copy_inputs(to, source, each, geometry, down, across, first, part)
            starts[t], used = used, used + planes * spacing
        across += 1
        if across == horizontal.taps:
            across, down = 0, down + 1
    return spacing


@helper
def find_taps(offsets: Pointer, filters: Filters, taps_across: int, tap: int, taps: int) -> None:
    """Where `taps` taps from `tap` on lie in a filter."""
    down, across = divmod(tap, taps_across)
    for t in range(taps):
        offsets[t] = down * filters.down + across * filters.across
        down, across = (down + 1, 0) if across + 1 == taps_across else (down, across + 1)
