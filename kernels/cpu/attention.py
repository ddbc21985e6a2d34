"""The causal mask and fused attention."""

import math
from typing import Annotated, NamedTuple, TypeAlias

from xnpy.kernels.cpu.copies import copy_block
from xnpy.kernels.cpu.geometry import Attention, Four, Heads, Scoring
from xnpy.kernels.cpu.lanes import (
    Sums,
    first_lanes,
    fma,
    lane_max,
    lane_sum,
    lane_sums,
    larger,
    splat,
    store_each,
    workspace,
)
from xnpy.kernels.cpu.language import Chosen, Data, Int64s, Pointer, Vec, helper, kernel, lane_numbers, select, target
from xnpy.kernels.cpu.panels import LHS_PITCH, multiply_tile, pad_rows, tile_spaces
from xnpy.kernels.cpu.sequences import Bounds, Sequence, place_of, sequence_of
from xnpy.kernels.cpu.streams import add_dots, add_last_dots, at_each, four_apart
from xnpy.kernels.cpu.target import LANES, LINE_BYTES, QUERY_TILE, SUMS_PITCH, TILE_COLUMNS, TILE_DEPTH, TILE_ROWS
from xnpy.kernels.cpu.transcendental import exp, exp_of_negative, tanh

_KEY_BLOCK = 64
_SPACED_KEY_BLOCK = 16
"""Keys with other heads between them compete for few of the cache's sets."""
_PADDED_ROWS = 3
"""A product may run over so many rows past the last."""

_Mask: TypeAlias = Annotated[Pointer, Chosen("mask")]


@kernel
def causality_mask(start: int, stop: int, scratch: Pointer, dst: Data, queries: int, keys: int, offset: int) -> None:
    """A work item is one query's row."""
    for row in range(start, stop):
        for key in range(max(row % queries + offset + 1, 0), keys, LANES):
            (dst + (row * keys + key)).store_part(keys - key, splat(dst, -math.inf))


# Fused attention takes the keys a block at a time. Each query keeps its largest score so far, and its sums are scaled
# down whenever that grows, so no more than a block of scores is ever stored.


def _masked(scores: Vec, mask: Pointer, count: int, stride: int) -> Vec:
    given = mask.load_part(count, stride)
    return select(given.differs(0), scores, -math.inf) if mask.dtype == "bool" else scores + given


@helper
def _weigh(
    weights: Pointer,
    scores: Pointer,
    count: int,
    hidden: int,
    seen: int,
    scoring: Scoring,
    mask: Pointer,
    has_mask: bool,
    mask_step: int,
    sums: Pointer,
    value_dim: int,
    state: Pointer,
) -> None:
    """Turn one query's block of scores into weights. It sees `hidden` to `seen`, and its `state` is (peak, total)."""
    peaks, scale = splat(sums, state[0]), scoring.scale
    if scoring.softcap:
        for j in range(0, seen, LANES):
            (scores + j).store(tanh((scores + j).load() * scale))
        scale = scoring.softcap
    for j in range(0, seen, LANES):
        scaled = (scores + j).load() * scale
        if has_mask:
            scaled = _masked(scaled, mask + j * mask_step, seen - j, mask_step)
        if j < hidden:
            scaled = select(lane_numbers("int32") < min(hidden - j, LANES), -math.inf, scaled)
        if seen - j < LANES:
            scaled = first_lanes(scaled, seen - j, -math.inf)
        (scores + j).store(scaled)
        peaks = larger(scaled, peaks)
    peak = lane_max(peaks)
    shift, total = splat(sums, peak) if peak > -math.inf else splat(sums, 0), splat(sums, 0)
    for j in range(0, count, LANES):
        block = exp_of_negative((scores + j).load() - shift) if j < seen else splat(sums, 0)
        (weights + j).store(block)
        total += block
    shrink = exp_of_negative(state[0] - shift)
    for j in range(0, value_dim, LANES):
        (sums + j).store((sums + j).load() * shrink)
    state[0], state[1] = peak, state[1] * lane_max(shrink) + lane_sum(total)


@helper
def _begin(sums: Pointer, value_dim: int, state: Pointer) -> None:
    state[0], state[1] = -math.inf, 0
    for j in range(0, value_dim, LANES):
        (sums + j).store(splat(sums, 0))


@helper
def _finish(dst: Pointer, sums: Pointer, value_dim: int, state: Pointer, sinks: Pointer, head: int) -> None:
    total = state[1]
    if sinks.is_given() and total != 0:
        total += lane_max(exp(splat(sums, workspace(sinks, sums)[head] - state[0])))
    for j in range(0, value_dim, LANES):
        (dst + j).store_part(value_dim - j, (sums + j).load() / total if total else splat(sums, 0))


def _prefetch(src: Pointer) -> None:
    """Four vectors."""
    for i in range(0, 4 * LANES, LINE_BYTES // src.itemsize):
        (src + i).prefetch()


def _add_values(totals: Sums, value: Pointer, weight: float) -> Sums:
    return tuple(fma((value + i * LANES).load(), weight, total) for i, total in enumerate(totals))


class _Ahead(NamedTuple):
    """What a query fetches while it computes: a row from `start` on for each 2**`halvings` keys."""

    start: Pointer
    halvings: int


def _share(block: Pointer, step: int, turn: int, halvings: int) -> _Ahead:
    return _Ahead(block + (turn >> halvings) * step, halvings)


def _row_ahead(ahead: _Ahead, key: int, step: int) -> Pointer:
    return ahead.start + (key >> ahead.halvings) * step


def _prefetch_down(src: Pointer, step: int) -> None:
    """A vector of each of four rows."""
    for row in range(4):
        for i in range(0, LANES, LINE_BYTES // src.itemsize):
            (src + (row * step + i)).prefetch()


@helper
def _score(scores: Pointer, query: Pointer, key: Pointer, step: int, count: int, dim: int, ahead: _Ahead) -> None:
    """The query's dot with each of `count` keys."""
    zero, whole = splat(query, 0), dim - dim % LANES
    for i in range(0, count, 4):
        keys, row = at_each(key, four_apart(i, 1, count - 1), step), _row_ahead(ahead, i, step)
        totals: Sums = (zero, zero, zero, zero)
        for j in range(0, whole, LANES):
            totals = add_dots(totals, query, keys, j)
            if step == dim:
                _prefetch(row + 4 * j)
            else:
                _prefetch_down(row + j, step)
        if whole < dim:
            totals = add_last_dots(totals, query, keys, whole, dim - whole)
        (scores + i).store(lane_sums(totals))


@helper
def _gather(sums: Pointer, weights: Pointer, value: Pointer, step: int, count: int, dim: int, ahead: _Ahead) -> None:
    """Add `count` weighted values to the sums."""
    whole = dim - dim % (4 * LANES)
    for j in range(0, whole, 4 * LANES):
        to = sums + j
        totals: Sums = to.load(), (to + LANES).load(), (to + 2 * LANES).load(), (to + 3 * LANES).load()
        for i in range(count):
            totals = _add_values(totals, value + (i * step + j), weights[i])
            _prefetch(_row_ahead(ahead, i, step) + j)
        store_each(to, totals)
    for j in range(whole, dim, LANES):
        total = (sums + j).load()
        for i in range(count):
            total = fma((value + (i * step + j)).load_part(dim - j), weights[i], total)
        (sums + j).store(total)


def _at(x: Pointer, strides: Four, outer: int, head: int, row: int) -> Pointer:
    return x + (outer * strides[0] + head * strides[1] + row * strides[2])


@kernel
def by_query(
    start: int,
    stop: int,
    scratch: Pointer,
    dst: Data,
    q: Data,
    k: Data,
    v: Data,
    mask: _Mask,
    sinks: Data,
    lengths: Int64s,
    q_starts: Int64s,
    kv_starts: Int64s,
    table: Int64s,
    fault: Int64s,
    plan: Attention,
    scoring: Scoring,
    mask_layout: Heads,
    few: int,
    length: int,
    together: int,
) -> None:
    """For the sequences with up to `few` queries, and k and v that are adjacent along their last axis.

    A work item is `length` queries, counted across heads as if each sequence had that many. Those that share their keys
    take turns on each block, so that it is read from memory once. Key heads go `together` in groups, and one group of
    all sequences comes before the next, which evens out their lengths.
    """
    (_, heads, _, dim), (_, kv_heads, _, value_dim), (behind, ahead) = plan.q.shape, plan.v.shape, plan.reach
    bounds, ratio, has_mask = Bounds(lengths, q_starts, kv_starts, table, fault), heads // kv_heads, mask.is_given()
    q, k, v, mask = q + plan.q.offset, k + plan.k.offset, v + plan.v.offset, mask + mask_layout.offset
    ds, qs, ks, vs, ms = plan.dst.strides, plan.q.strides, plan.k.strides, plan.v.strides, mask_layout.strides
    start, stop = start * length, min(stop * length, plan.sequences * heads * few)
    sums, packed, scores = tile_spaces(scratch, dst)
    states, sharing = scores + _KEY_BLOCK, together * ratio * few
    while start < stop:
        group, number = divmod(start // sharing, plan.sequences)
        own, top = sequence_of(number, bounds, plan), start % sharing
        members = min(stop - start, sharing - top, TILE_ROWS)
        start += members
        # The queries that are there come first.
        members = min(members, together * ratio * own.queries - top) if own.queries <= few else 0
        top += group * together * ratio * own.queries
        for member in range(members):
            head, row = divmod(top + member, own.queries)
            query = _at(q, qs, own.entry, head, own.first_query + row)
            for j in range(0, dim, LANES):
                (packed + (member * LHS_PITCH + j)).store((query + j * qs[3]).load_part(dim - j, qs[3]))
            _begin(sums + member * SUMS_PITCH, value_dim, states + 2 * member)
        first = max(own.keys - own.queries - behind, 0) if members > 0 else own.keys
        # Each query fetches its share of the next block, so that memory is never idle.
        halvings, (first_head, first_row) = 0, divmod(top, max(own.queries, 1))
        while 2 << halvings <= min(members, ratio * own.queries):
            halvings += 1
        while first < own.keys:
            outer, at, left = place_of(first, number, own, bounds, plan)
            block = min(_KEY_BLOCK if together == 1 else _SPACED_KEY_BLOCK, left)
            next_outer, next_at, _ = place_of(min(first + block, own.keys - 1), number, own, bounds, plan)
            shared, turn, head, row = first_head // ratio, 0, first_head, first_row
            for member in range(members):
                position, mine = own.keys - own.queries + row - first, sums + member * SUMS_PITCH
                count, state = min(block, own.keys - first, position + ahead + 1), states + 2 * member
                key, next_key = _at(k, ks, outer, shared, at), _at(k, ks, next_outer, shared, next_at)
                value, next_value = _at(v, vs, outer, shared, at), _at(v, vs, next_outer, shared, next_at)
                values_ahead = _share(next_value if halvings else value, vs[2], turn, halvings)
                keys_ahead = _share(next_key, ks[2], turn, halvings)
                _score(scores, packed + member * LHS_PITCH, key, ks[2], count, dim, values_ahead)
                hidden, given = position - behind, _at(mask, ms, own.entry, head, row) + first * ms[3]
                _weigh(scores, scores, count, hidden, count, scoring, given, has_mask, ms[3], mine, value_dim, state)
                _gather(mine, scores, value, vs[2], count, value_dim, keys_ahead)
                head, row = (head, row + 1) if row + 1 < own.queries else (head + 1, 0)
                shared, turn = (shared, turn + block) if head < (shared + 1) * ratio else (shared + 1, 0)
            first += block
        for member in range(members):
            head, row = divmod(top + member, own.queries)
            result = _at(dst, ds, own.entry, head, own.first_query + row)
            _finish(result, sums + member * SUMS_PITCH, value_dim, states + 2 * member, sinks, head)


@helper
def _rows_of(
    x: Pointer,
    layout: Heads,
    head: int,
    first: int,
    count: int,
    number: int,
    own: Sequence,
    bounds: Bounds,
    plan: Attention,
    spare: Pointer,
) -> tuple[Pointer, int, int]:
    """Where `count` keys or values lie, and their two strides. Those of several pages are brought together first."""
    (_, _, row_stride, column_stride), columns = layout.strides, layout.shape[3]
    done = 0
    while done < count:
        outer, row, left = place_of(first + done, number, own, bounds, plan)
        if left >= count and not done:
            return _at(x, layout.strides, outer, head, row), row_stride, column_stride
        left = min(left, count - done)
        copy_block(
            spare + done * columns,
            columns,
            1,
            _at(x, layout.strides, outer, head, row),
            row_stride,
            column_stride,
            left,
            columns,
        )
        done += left
    return spare, columns, 1


@helper
def _packed_tile(slot: int, starts: Pointer, sequences: int, length: int) -> tuple[int, int]:
    """Its sequence and first query. Sequence s has the slots from starts[s] // length + s on, which are enough."""
    low, high = 0, sequences - 1
    while low < high:
        middle = (low + high + 1) // 2
        low, high = (middle, high) if starts[middle] // length + middle <= slot else (low, middle - 1)
    return low, (slot - starts[low] // length - low) * length


@kernel
def tiled(
    start: int,
    stop: int,
    scratch: Pointer,
    dst: Data,
    q: Data,
    k: Data,
    v: Data,
    mask: _Mask,
    sinks: Data,
    lengths: Int64s,
    q_starts: Int64s,
    kv_starts: Int64s,
    table: Int64s,
    fault: Int64s,
    plan: Attention,
    scoring: Scoring,
    mask_layout: Heads,
    few: int,
    length: int,
) -> None:
    """For the sequences with more than `few` queries.

    A work item is `length` queries of one head: at most `QUERY_TILE`, which fill half of a product's tile.
    """
    (_, heads, tokens, dim), (_, kv_heads, _, value_dim), (behind, ahead) = plan.q.shape, plan.v.shape, plan.reach
    bounds, ratio, has_mask = Bounds(lengths, q_starts, kv_starts, table, fault), heads // kv_heads, mask.is_given()
    q, k, v, mask = q + plan.q.offset, k + plan.k.offset, v + plan.v.offset, mask + mask_layout.offset
    ds, qs, ms = plan.dst.strides, plan.q.strides, mask_layout.strides
    scores, packed, panel = tile_spaces(scratch, dst)
    sums, weights, states = (
        scores + QUERY_TILE * SUMS_PITCH,
        packed + QUERY_TILE * LHS_PITCH,
        panel + TILE_DEPTH * target().panel_columns,
    )
    spare = (states + 2 * QUERY_TILE).viewed(k.dtype)
    slots = tokens // length + plan.sequences if q_starts.is_given() else (tokens + length - 1) // length
    for item in range(start, stop):
        number, head, top = item // (heads * slots), item // slots % heads, item % slots * length
        if q_starts.is_given():
            number, top = _packed_tile(item % slots, q_starts, plan.sequences, length)
        own = sequence_of(number, bounds, plan)
        rows, position = min(length, own.queries - top), own.keys - own.queries + top
        if top < 0 or rows <= 0 or own.queries <= few:
            continue
        copy_block(packed, LHS_PITCH, 1, _at(q, qs, own.entry, head, own.first_query + top), qs[2], qs[3], rows, dim)
        pad_rows(packed, rows)
        pad_rows(weights, rows)
        for row in range(min(rows + _PADDED_ROWS, QUERY_TILE)):
            _begin(sums + row * SUMS_PITCH, value_dim, states + 2 * row)
        end = min(position + rows + ahead, own.keys)
        for first in range(max(position - behind, 0), end, TILE_COLUMNS):
            count = min(TILE_COLUMNS, end - first)
            key, down, across = _rows_of(k, plan.k, head // ratio, first, count, number, own, bounds, plan, spare)
            multiply_tile(scores, packed, panel, key, across, down, rows, count, dim, True)
            for row in range(rows):
                at = position + row - first
                _weigh(
                    weights + row * LHS_PITCH,
                    scores + row * SUMS_PITCH,
                    count,
                    at - behind,
                    min(count, at + ahead + 1),
                    scoring,
                    _at(mask, ms, own.entry, head, top + row) + first * ms[3],
                    has_mask,
                    ms[3],
                    sums + row * SUMS_PITCH,
                    value_dim,
                    states + 2 * row,
                )
            value, down, across = _rows_of(v, plan.v, head // ratio, first, count, number, own, bounds, plan, spare)
            multiply_tile(sums, weights, panel, value, down, across, rows, value_dim, count, False)
        for row in range(rows):
            result = _at(dst, ds, own.entry, head, own.first_query + top + row)
            _finish(result, sums + row * SUMS_PITCH, value_dim, states + 2 * row, sinks, head)
