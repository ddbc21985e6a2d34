"""Convolutions as tiled products. The lhs is the weight, and the rhs is the input, unfolded a tile at a time.

A work item is a tile of output channels by positions, so the unfolded input never leaves the cache. An axis's origin
may have either sign and dst is strided, so each phase of a transposed convolution runs here too.
"""

from typing import Any

from xnpy.kernels.cpu.convolution_sums import finish
from xnpy.kernels.cpu.copies import copy_block
from xnpy.kernels.cpu.geometry import Axis, Channels, Filters, Unfolding
from xnpy.kernels.cpu.lanes import Sums, lane_sums, splat
from xnpy.kernels.cpu.language import Data, Pointer, Rest, Vec, helper, kernel, select, stack_words
from xnpy.kernels.cpu.pairs import NO_EXPONENT, PackedRows, could_underflow, goes_in_pairs, join_halves, multiply_pairs
from xnpy.kernels.cpu.panels import LHS_PITCH, Ahead, multiply_panel, pad_rows, panel_columns, tile_spaces
from xnpy.kernels.cpu.streams import add_dots, add_last_dots, at_each, four_apart, prefetch_each
from xnpy.kernels.cpu.target import LANES, SUMS_PITCH, TILE_DEPTH
from xnpy.kernels.cpu.unfolding import find_taps, unfold

_FEW_COLUMNS = 8
"""Up to this many positions in a tile, reading the weight where it lies is faster than packing it for a panel."""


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
    """`multiply_panel` for few columns. Each is copied to a row of `turned`, and meets the filters as a dot product."""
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
    """Pack the lhs, with its terms in the order in which the weight is adjacent: by plane if dense, and else by tap."""
    if filters.is_dense:
        copy_block(packed, LHS_PITCH, 1, factors + tap, filters.output, 1, rows, planes * taps)
        return
    offsets = stack_words(TILE_DEPTH)
    find_taps(offsets, filters, taps_across, tap, taps)
    for t in range(taps):
        copy_block(packed + t * planes, LHS_PITCH, 1, factors + offsets[t], filters.output, 1, rows, planes)


@helper
def _list_terms(starts: Pointer, is_by_plane: int, taps: int, planes: int, spacing: int) -> None:
    """`starts` holds where each tap's copy of the first plane begins. Extend it to every term, in the lhs's order."""
    if is_by_plane:
        for t in range(taps, planes * taps):
            starts[t] = starts[t - taps] + spacing
        return
    for t in range(taps - 1, -1, -1):
        for c in range(planes - 1, -1, -1):
            starts[t * planes + c] = starts[t] + c * spacing


@helper
def _pair_filters(packed: Pointer, is_by_plane: int, taps: int, rows: int, planes: int) -> PackedRows:
    """Pair the packed filters in place: the first half of the planes with the second, so that whole vectors pair up."""
    pairs, least_exponent, each = packed.viewed("uint32"), NO_EXPONENT, taps if is_by_plane else 1
    count, partners = (planes + 1) // 2 * each, planes // 2 * each
    for run in range(taps // each):
        to, source = pairs + run * count, packed + run * planes
        found = join_halves(to, LHS_PITCH, source, LHS_PITCH, (rows, count), count, (rows, partners))
        least_exponent = min(least_exponent, found)
    return PackedRows(pairs, rows, least_exponent)


@helper
def _pair_inputs(copies: Pointer, starts: Pointer, taps: int, planes: int, spacing: int, length: int) -> int:
    """Pair the unfolded planes as `_pair_filters` does, for `length` positions. Gives their least exponent."""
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
    """The rhs has a row for each tap of each input channel. A tile holds `together` images if they are small."""
    sums, packed, copies = tile_spaces(scratch, dst)
    groups, inputs, outputs, src_batch, src_channel, _, _ = channels
    geometry, panel = (vertical, horizontal, channels, unfolding), panel_columns(sums)
    starts, reach = stack_words(TILE_DEPTH), unfolding.down.reach + unfolding.across.reach
    positions, area = (vertical.outputs - 1) * unfolding.pitch + horizontal.outputs, vertical.taps * horizontal.taps
    down, across, k = (outputs + height - 1) // height, (positions + width - 1) // width, inputs * area
    # This is decided once for all tiles: their widths depend on the threads, and the order of a sum must not.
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
            depth = planes * taps
            factors = weight + (group * filters.group + i * filters.output + plane * filters.input)
            spacing = unfold(
                copies, starts, image + plane * src_channel, planes, geometry, tap, taps, first, panels * panel, members
            )
            if goes_by_dots:
                _list_terms(starts, filters.is_dense, taps, planes, spacing)
                _add_dots(sums, packed, factors + tap, k, copies, starts, rows, columns, depth, p == 0)
                p += depth
                continue
            _pack_filters(packed, factors, filters, horizontal.taps, tap, taps, rows, planes)
            # A lone plane has no partner, so it takes plain steps. No pairs follow that could flush its sums.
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
