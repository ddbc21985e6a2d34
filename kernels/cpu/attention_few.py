"""Attention for sequences with up to `few` queries, as in decoding. k and v must be adjacent along their last axis.

Reading the keys and values takes most of the time. So the queries that share them take turns on each block, which is
read from memory once, and meanwhile each prefetches its share of the next block.

A work item is `length` queries, counted across heads as if each sequence had `few`. The key heads form groups of
`together`. One group of all sequences comes before the next, so that long and short sequences mix in a thread's work.
"""

from typing import NamedTuple

from xnpy.kernels.cpu.attention_softmax import Mask, begin, finish, weigh
from xnpy.kernels.cpu.geometry import Attention, Heads, Scoring
from xnpy.kernels.cpu.lanes import Sums, fma, lane_sums, splat, store_each
from xnpy.kernels.cpu.language import Data, Int64s, Pointer, helper, kernel
from xnpy.kernels.cpu.panels import LHS_PITCH, tile_spaces
from xnpy.kernels.cpu.sequences import Bounds, place_of, row_at, sequence_of
from xnpy.kernels.cpu.streams import add_dots, add_last_dots, at_each, four_apart
from xnpy.kernels.cpu.target import LANES, LINE_BYTES, SUMS_PITCH, TILE_ROWS

_KEY_BLOCK = 64
_SPACED_KEY_BLOCK = 16
"""The keys in a block. There are fewer if other heads lie between them, as they then share few of the cache's sets."""


def _prefetch(src: Pointer) -> None:
    """Prefetch four adjacent vectors."""
    for i in range(0, 4 * LANES, LINE_BYTES // src.itemsize):
        (src + i).prefetch()


def _prefetch_down(src: Pointer, step: int) -> None:
    """Prefetch a vector of each of four rows."""
    for row in range(4):
        for i in range(0, LANES, LINE_BYTES // src.itemsize):
            (src + (row * step + i)).prefetch()


class _Ahead(NamedTuple):
    """What a query prefetches while it computes: one row from `start` on for each 2**`halvings` keys that it reads."""

    start: Pointer
    halvings: int


def _share(block: Pointer, step: int, turn: int, halvings: int) -> _Ahead:
    """A query's part of the block to prefetch. The queries before it have read `turn` keys in all."""
    return _Ahead(block + (turn >> halvings) * step, halvings)


def _row_ahead(ahead: _Ahead, key: int, step: int) -> Pointer:
    return ahead.start + (key >> ahead.halvings) * step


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


def _add_values(totals: Sums, value: Pointer, weight: float) -> Sums:
    return tuple(fma((value + i * LANES).load(), weight, total) for i, total in enumerate(totals))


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


@kernel
def by_query(
    start: int,
    stop: int,
    scratch: Pointer,
    dst: Data,
    q: Data,
    k: Data,
    v: Data,
    mask: Mask,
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
        # A sequence with fewer than `few` queries leaves the last of its items empty.
        members = min(members, together * ratio * own.queries - top) if own.queries <= few else 0
        top += group * together * ratio * own.queries
        for member in range(members):
            head, row = divmod(top + member, own.queries)
            query = row_at(q, qs, own.entry, head, own.first_query + row)
            for j in range(0, dim, LANES):
                (packed + (member * LHS_PITCH + j)).store((query + j * qs[3]).load_part(dim - j, qs[3]))
            begin(sums + member * SUMS_PITCH, value_dim, states + 2 * member)
        first = max(own.keys - own.queries - behind, 0) if members > 0 else own.keys
        # 2**halvings queries share a key head, and so the prefetching of its next block.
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
                key, next_key = row_at(k, ks, outer, shared, at), row_at(k, ks, next_outer, shared, next_at)
                value, next_value = row_at(v, vs, outer, shared, at), row_at(v, vs, next_outer, shared, next_at)
                values_ahead = _share(next_value if halvings else value, vs[2], turn, halvings)
                keys_ahead = _share(next_key, ks[2], turn, halvings)
                _score(scores, packed + member * LHS_PITCH, key, ks[2], count, dim, values_ahead)
                hidden, given = position - behind, row_at(mask, ms, own.entry, head, row) + first * ms[3]
                weigh(scores, scores, count, hidden, count, scoring, given, has_mask, ms[3], mine, value_dim, state)
                _gather(mine, scores, value, vs[2], count, value_dim, keys_ahead)
                head, row = (head, row + 1) if row + 1 < own.queries else (head + 1, 0)
                shared, turn = (shared, turn + block) if head < (shared + 1) * ratio else (shared + 1, 0)
            first += block
        for member in range(members):
            head, row = divmod(top + member, own.queries)
            result = row_at(dst, ds, own.entry, head, own.first_query + row)
            finish(result, sums + member * SUMS_PITCH, value_dim, states + 2 * member, sinks, head)
