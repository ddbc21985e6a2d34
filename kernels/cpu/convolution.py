"""Convolutions. A work item is a tile of output channels by positions.

An axis's origin may have either sign and dst is strided, so each phase of a transposed convolution is one of these too.
Without a dst, the sums go to the table of calls `after`.
"""

from typing import Any

from xnpy.kernels.cpu.copies import copy_block
from xnpy.kernels.cpu.geometry import Axis, Channels, Filters, Unfolding
from xnpy.kernels.cpu.lanes import Sums, fma, lane_sums, splat
from xnpy.kernels.cpu.language import Data, Pointer, Rest, Vec, constant, helper, kernel, select, stack_words
from xnpy.kernels.cpu.pairs import NO_EXPONENT, PackedRows, could_underflow, goes_in_pairs, join_halves, multiply_pairs
from xnpy.kernels.cpu.panels import LHS_PITCH, Ahead, multiply_panel, pad_rows, panel_columns, tile_spaces
from xnpy.kernels.cpu.streams import add_dots, add_last_dots, at_each, four_apart, prefetch_each
from xnpy.kernels.cpu.target import DIRECT_COLUMNS, LANES, SUMS_PITCH, TILE_DEPTH, TILE_SUMS
from xnpy.kernels.cpu.unfolding import Geometry, unfold
from xnpy.kernels.cpu.walks import run_after

_FEW_COLUMNS = 8
"""With no more than this, reading the weight where it lies is faster than packing it for a panel."""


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
    image, shifts = (
        dst + (entry * channels.dst_batch + channel * channels.dst_channel),
        bias + channel * bias.is_given(),
    )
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


@helper
def _find_taps(offsets: Pointer, filters: Filters, taps_across: int, tap: int, taps: int) -> None:
    """Where `taps` taps from `tap` on lie in a filter."""
    down, across = divmod(tap, taps_across)
    for t in range(taps):
        offsets[t] = down * filters.down + across * filters.across
        down, across = (down + 1, 0) if across + 1 == taps_across else (down, across + 1)


@helper
def _add_dots(
    sums: Pointer,
    turned: Pointer,
    weights: Pointer,
    k: int,
    copies: Pointer,
    starts: Pointer,
    rows: int,
    columns: int,
    depth: int,
    fresh: bool,
) -> None:
    """`multiply_panel` for few columns, each of which is turned to lie along the weight's rows."""
    zero, whole = splat(sums, 0), depth - depth % LANES
    for j in range(columns):
        for t in range(depth):
            turned[j * LHS_PITCH + t] = copies[starts[t] + j]
    for i in range(0, rows, 4):
        filters = at_each(weights, four_apart(i, 1, rows - 1), k)
        for j in range(columns):
            totals: Sums = (zero, zero, zero, zero)
            for t in range(0, whole, LANES):
                totals = add_dots(totals, turned + j * LHS_PITCH, filters, t)
                prefetch_each(filters, depth + t)
            if whole < depth:
                totals = add_last_dots(totals, turned + j * LHS_PITCH, filters, whole, depth - whole)
            _add_down(sums + (i * SUMS_PITCH + j), lane_sums(totals), fresh)


def _add_down(sums: Pointer, terms: Vec, fresh: Any) -> None:
    for lane in range(terms.lanes):
        sums[lane * SUMS_PITCH] = terms.shuffle([lane]) + select(fresh, 0.0, sums[lane * SUMS_PITCH])


@helper
def _pack_filters(
    packed: Pointer, factors: Pointer, filters: Filters, taps_across: int, tap: int, taps: int, rows: int, planes: int
) -> None:
    """The terms go in the order in which the weight is adjacent: by plane if it is dense, and else by tap."""
    if filters.is_dense:
        copy_block(packed, LHS_PITCH, 1, factors + tap, filters.output, 1, rows, planes * taps)
        return
    offsets = stack_words(TILE_DEPTH)
    _find_taps(offsets, filters, taps_across, tap, taps)
    for t in range(taps):
        copy_block(packed + t * planes, LHS_PITCH, 1, factors + offsets[t], filters.output, 1, rows, planes)


@helper
def _list_terms(starts: Pointer, is_by_plane: int, taps: int, planes: int, spacing: int) -> None:
    """From where each tap's copy of the first plane starts, to where each term's does."""
    if is_by_plane:
        for t in range(taps, planes * taps):
            starts[t] = starts[t - taps] + spacing
        return
    for t in range(taps - 1, -1, -1):
        for c in range(planes - 1, -1, -1):
            starts[t * planes + c] = starts[t] + c * spacing


@helper
def _pair_filters(packed: Pointer, is_by_plane: int, taps: int, rows: int, planes: int) -> PackedRows:
    """The first half of the planes is paired with the second, so that whole runs of terms are."""
    pairs, least_exponent, each = packed.viewed("uint32"), NO_EXPONENT, taps if is_by_plane else 1
    count, partners = (planes + 1) // 2 * each, planes // 2 * each
    for run in range(taps // each):
        to, source = pairs + run * count, packed + run * planes
        found = join_halves(to, LHS_PITCH, source, LHS_PITCH, (rows, count), count, (rows, partners))
        least_exponent = min(least_exponent, found)
    return PackedRows(pairs, rows, least_exponent)


@helper
def _pair_inputs(copies: Pointer, starts: Pointer, taps: int, planes: int, spacing: int, length: int) -> int:
    """Likewise for `length` positions of each copy. Gives the least exponent."""
    half, last, least_exponent = (planes + 1) // 2, 0, NO_EXPONENT
    for t in range(taps):
        last = max(last, starts[t])
    for first in range(0, last + 1, planes * spacing):
        to, source = (copies + first).viewed("uint32"), copies + first
        found = join_halves(to, spacing, source, spacing, (half, length), half * spacing, (planes // 2, length))
        least_exponent = min(least_exponent, found)
    return least_exponent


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
    filters: Filters,
    unfolding: Unfolding,
    height: int,
    width: int,
    images: int,
    together: int,
    after: Rest,
) -> None:
    """A product whose rhs has a row for each tap of each channel. A tile holds `together` images if they are small."""
    sums, packed, copies = tile_spaces(scratch, dst)
    groups, inputs, outputs, src_batch, src_channel, _, _ = channels
    geometry, panel = (vertical, horizontal, channels, unfolding), panel_columns(sums)
    starts, reach = stack_words(TILE_DEPTH), unfolding.down.reach + unfolding.across.reach
    positions, area = (vertical.outputs - 1) * unfolding.pitch + horizontal.outputs, vertical.taps * horizontal.taps
    down, across, k = (outputs + height - 1) // height, (positions + width - 1) // width, inputs * area
    # Not decided for each tile: their widths depend on the threads, and the order of a sum must not.
    goes_by_dots = filters.is_dense and together * positions <= _FEW_COLUMNS
    for item in range(start, stop):
        entry, group = item // (down * across * groups) * together, item // (down * across) % groups
        i, first, members = item % down * height, item // down % across * width, min(together, images - entry)
        rows, count, channel = min(height, outputs - i), min(width, positions - first), group * outputs + i
        image, columns = src + (entry * src_batch + group * inputs * src_channel), members * count
        panels = (columns + panel - 1) // panel
        pad_rows(packed, rows)
        share, p, may_underflow = (rows + panels - 1) // panels, 0, False
        while p < k:
            plane, tap = divmod(p, area)
            planes, taps = min(unfolding.channels, inputs - plane), min(unfolding.taps, area - tap)
            depth, factors = (
                planes * taps,
                weight + (group * filters.group + i * filters.output + plane * filters.input),
            )
            spacing = unfold(
                copies, starts, image + plane * src_channel, planes, geometry, tap, taps, first, panels * panel, members
            )
            if goes_by_dots:
                _list_terms(starts, filters.is_dense, taps, planes, spacing)
                _add_dots(sums, packed, factors + tap, k, copies, starts, rows, columns, depth, p == 0)
                p += depth
                continue
            _pack_filters(packed, factors, filters, horizontal.taps, tap, taps, rows, planes)
            # A lone plane has no partner. No pairs follow it, so it cannot leave them a subnormal sum.
            in_pairs, pairs = planes > 1, PackedRows(packed.viewed("uint32"), rows, NO_EXPONENT)
            if goes_in_pairs(src) and in_pairs:
                pairs = _pair_filters(packed, filters.is_dense, taps, rows, planes)
                least_exponent = _pair_inputs(copies, starts, taps, planes, spacing, panels * panel + reach)
                may_underflow = may_underflow or could_underflow(pairs.least_exponent, least_exponent)
                planes = (planes + 1) // 2
            _list_terms(starts, filters.is_dense, taps, planes, spacing)
            following = weight + (
                channel * k + p + depth if p + depth < k else (channel + rows) % (groups * outputs) * k
            )
            for j in range(panels):
                ahead = Ahead(following + j * share * k, k, depth, min(share, rows - j * share) * filters.is_dense)
                to, rhs = sums + j * panel, copies + j * panel
                if goes_in_pairs(src) and in_pairs:
                    multiply_pairs(to, pairs, rhs.viewed("uint32"), starts, planes * taps, p == 0, ahead, may_underflow)
                else:
                    multiply_panel(to, packed, rhs, starts, rows, depth, p == 0, ahead)
            p += depth
        for member in range(members):
            # The calls `after` look for the sums where scratch begins.
            own = (sums + member * count).viewed(scratch.dtype)
            finish(dst, bias, after, own, SUMS_PITCH, geometry, (entry + member, channel, first), rows, count)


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
    """For groups with few outputs, such as depthwise ones. A tile holds whole groups."""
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
                _find_taps(offsets, filters, horizontal.taps, tap, taps)
                group, member = divmod(plane, inputs)
                for c in range(planes):
                    factors = weight + ((first_group + group) * filters.group + member * filters.input)
                    for row in range(group * outputs, (group + 1) * outputs):
                        _add_taps(
                            sums + row * pitch,
                            copies + c * spacing,
                            starts,
                            factors,
                            offsets,
                            taps,
                            count,
                            member + tap == 0,
                        )
                        factors += filters.output
                    group, member = (group + 1, 0) if member + 1 == inputs else (group, member + 1)
        finish(dst, bias, after, scratch, pitch, geometry, (entry, channel, first), rows, count)
