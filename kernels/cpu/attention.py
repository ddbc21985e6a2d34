"""The causal mask and fused attention."""

import math
from typing import Annotated, TypeAlias

from xnpy.kernels.cpu.copies import copy_block
from xnpy.kernels.cpu.gemm import add_dots, add_last_dots
from xnpy.kernels.cpu.geometry import Attention, Heads
from xnpy.kernels.cpu.lanes import (
    first_lanes,
    fma,
    lane_max,
    lane_sum,
    lane_sums,
    larger,
    load,
    load_all,
    load_strided,
    splat,
    store,
    store_all,
    store_each,
)
from xnpy.kernels.cpu.language import Chosen, Data, Int64s, Pointer, Vec, helper, kernel, select, target
from xnpy.kernels.cpu.panels import LHS_PITCH, Sums, multiply_tile, pad_rows, tile_spaces
from xnpy.kernels.cpu.streams import at_each, four_apart
from xnpy.kernels.cpu.target import LANES, LINE_BYTES, QUERY_TILE, SUMS_PITCH, TILE_COLUMNS, TILE_DEPTH, TILE_ROWS
from xnpy.kernels.cpu.transcendental import exp_of_negative

_KEY_BLOCK = 64

_Mask: TypeAlias = Annotated[Pointer, Chosen("mask")]


@kernel
def causality_mask(start: int, stop: int, scratch: Pointer, dst: Data, queries: int, keys: int, offset: int) -> None:
    """A work item is one query's row."""
    for row in range(start, stop):
        for key in range(max(row % queries + offset + 1, 0), keys, LANES):
            store(dst + (row * keys + key), keys - key, splat(dst, -math.inf))


# Fused attention takes the keys a block at a time. Each query keeps its largest score so far, and its sums are scaled
# down whenever that grows, so no more than a block of scores is ever stored.


def _masked(scores: Vec, mask: Pointer, count: int, stride: int) -> Vec:
    given = mask.load_part(count, stride)
    return select(given.differs(0), scores, -math.inf) if mask.dtype == "bool" else scores + given


@helper
def _keys_in_use(lengths: Pointer, entry: int, keys: int, fault: Pointer) -> int:
    used: int = lengths[entry] if lengths.is_given() else keys
    if 0 <= used <= keys:
        return used
    fault[0], fault[1] = 1, used
    return 0


@helper
def _weigh(
    weights: Pointer,
    scores: Pointer,
    count: int,
    seen: int,
    scale: float,
    mask: Pointer,
    has_mask: bool,
    mask_step: int,
    sums: Pointer,
    value_dim: int,
    state: Pointer,
) -> None:
    """Turn one query's block of scores, of which it sees the first `seen`, into weights. `state` is (peak, total)."""
    peaks = splat(sums, state[0])
    for j in range(0, seen, LANES):
        scaled = load_all(scores + j) * scale
        if has_mask:
            scaled = _masked(scaled, mask + j * mask_step, seen - j, mask_step)
        if seen - j < LANES:
            scaled = first_lanes(scaled, seen - j, -math.inf)
        store_all(scores + j, scaled)
        peaks = larger(scaled, peaks)
    peak = lane_max(peaks)
    shift, total = splat(sums, peak) if peak > -math.inf else splat(sums, 0), splat(sums, 0)
    for j in range(0, count, LANES):
        block = exp_of_negative(load_all(scores + j) - shift) if j < seen else splat(sums, 0)
        store_all(weights + j, block)
        total += block
    shrink = exp_of_negative(state[0] - shift)
    for j in range(0, value_dim, LANES):
        store_all(sums + j, load_all(sums + j) * shrink)
    state[0], state[1] = peak, state[1] * lane_max(shrink) + lane_sum(total)


@helper
def _begin(sums: Pointer, value_dim: int, state: Pointer) -> None:
    state[0], state[1] = -math.inf, 0
    for j in range(0, value_dim, LANES):
        store_all(sums + j, splat(sums, 0))


@helper
def _finish(dst: Pointer, sums: Pointer, value_dim: int, state: Pointer) -> None:
    for j in range(0, value_dim, LANES):
        store(dst + j, value_dim - j, load_all(sums + j) / state[1] if state[1] else splat(sums, 0))


def _prefetch(src: Pointer) -> None:
    """Four vectors."""
    for i in range(0, 4 * LANES, LINE_BYTES // src.itemsize):
        (src + i).prefetch()


def _add_values(totals: Sums, value: Pointer, weight: float) -> Sums:
    return tuple(fma((value + i * LANES).load(), weight, total) for i, total in enumerate(totals))


@helper
def _score(scores: Pointer, query: Pointer, key: Pointer, step: int, count: int, dim: int, ahead: Pointer) -> None:
    """The query's dot with each of `count` keys. Meanwhile the same stretch of `ahead` is fetched."""
    zero, whole = splat(query, 0), dim - dim % LANES
    for i in range(0, count, 4):
        keys = at_each(key, four_apart(i, 1, count - 1), step)
        totals: Sums = (zero, zero, zero, zero)
        for j in range(0, whole, LANES):
            totals = add_dots(totals, query, keys, j)
            _prefetch(ahead + (i * step + 4 * j))
        if whole < dim:
            totals = add_last_dots(totals, query, keys, whole, dim - whole)
        store_all(scores + i, lane_sums(totals))


@helper
def _gather(sums: Pointer, weights: Pointer, value: Pointer, step: int, count: int, dim: int, ahead: Pointer) -> None:
    """Add `count` weighted values to the sums. Meanwhile the same stretch of `ahead` is fetched."""
    whole = dim - dim % (4 * LANES)
    for j in range(0, whole, 4 * LANES):
        to = sums + j
        totals: Sums = load_all(to), load_all(to + LANES), load_all(to + 2 * LANES), load_all(to + 3 * LANES)
        for i in range(count):
            totals = _add_values(totals, value + (i * step + j), weights[i])
            _prefetch(ahead + (i * step + j))
        store_each(to, totals)
    for j in range(whole, dim, LANES):
        total = load_all(sums + j)
        for i in range(count):
            total = fma(load(value + (i * step + j), dim - j), weights[i], total)
        store_all(sums + j, total)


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
    lengths: Int64s,
    fault: Int64s,
    plan: Attention,
    mask_layout: Heads,
    length: int,
) -> None:
    """For few queries, and k and v that are adjacent along their last axis.

    A work item is `length` queries, counted across heads. Those that share their keys take turns on each block, so that
    it is read from memory once.
    """
    (batch, heads, queries, dim), (_, kv_heads, keys, value_dim) = plan.q.shape, plan.v.shape
    ratio, scale, causal, has_mask = heads // kv_heads, plan.scale, plan.causal, mask.is_given()
    q, k, v, mask = q + plan.q.offset, k + plan.k.offset, v + plan.v.offset, mask + mask_layout.offset
    ds, qs, ks, vs, ms = plan.dst.strides, plan.q.strides, plan.k.strides, plan.v.strides, mask_layout.strides
    start, stop = start * length, min(stop * length, batch * heads * queries)
    sums, packed, scores = tile_spaces(scratch, dst)
    states, sharing = scores + _KEY_BLOCK, ratio * queries
    while start < stop:
        entry, shared = divmod(start // sharing, kv_heads)
        top, members = start % (heads * queries), min(stop - start, sharing - start % sharing, TILE_ROWS)
        used = _keys_in_use(lengths, entry, keys, fault)
        for member in range(members):
            head, row = divmod(top + member, queries)
            query = q + (entry * qs[0] + head * qs[1] + row * qs[2])
            for j in range(0, dim, LANES):
                store_all(packed + (member * LHS_PITCH + j), load_strided(query + j * qs[3], dim - j, qs[3]))
            _begin(sums + member * SUMS_PITCH, value_dim, states + 2 * member)
        for first in range(0, used, _KEY_BLOCK):
            key = k + (entry * ks[0] + shared * ks[1] + first * ks[2])
            value = v + (entry * vs[0] + shared * vs[1] + first * vs[2])
            for member in range(members):
                head, row = divmod(top + member, queries)
                count = min(_KEY_BLOCK, used - first - (queries - 1 - row if causal else 0))
                given, own = mask + (entry * ms[0] + head * ms[1] + row * ms[2] + first * ms[3]), member * SUMS_PITCH
                _score(scores, packed + member * LHS_PITCH, key, ks[2], count, dim, value)
                _weigh(
                    scores,
                    scores,
                    count,
                    count,
                    scale,
                    given,
                    has_mask,
                    ms[3],
                    sums + own,
                    value_dim,
                    states + 2 * member,
                )
                _gather(sums + own, scores, value, vs[2], count, value_dim, key + _KEY_BLOCK * ks[2])
        for member in range(members):
            head, row = divmod(top + member, queries)
            result = dst + (entry * ds[0] + head * ds[1] + row * ds[2])
            _finish(result, sums + member * SUMS_PITCH, value_dim, states + 2 * member)
        start += members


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
    lengths: Int64s,
    fault: Int64s,
    plan: Attention,
    mask_layout: Heads,
    length: int,
) -> None:
    """A work item is `length` queries of one head: at most `QUERY_TILE`, which fill half of a product's tile."""
    (_, heads, queries, dim), (_, kv_heads, keys, value_dim) = plan.q.shape, plan.v.shape
    ratio, scale, causal, has_mask = heads // kv_heads, plan.scale, plan.causal, mask.is_given()
    q, k, v, mask = q + plan.q.offset, k + plan.k.offset, v + plan.v.offset, mask + mask_layout.offset
    ds, qs, ks, vs, ms = plan.dst.strides, plan.q.strides, plan.k.strides, plan.v.strides, mask_layout.strides
    scores, packed, panel = tile_spaces(scratch, dst)
    sums, weights, states = (
        scores + QUERY_TILE * SUMS_PITCH,
        packed + QUERY_TILE * LHS_PITCH,
        panel + TILE_DEPTH * target().panel_columns,
    )
    tiles = (queries + length - 1) // length
    for item in range(start, stop):
        entry, head, top = item // (heads * tiles), item // tiles % heads, item % tiles * length
        rows, used = min(length, queries - top), _keys_in_use(lengths, entry, keys, fault)
        copy_block(packed, LHS_PITCH, 1, q + (entry * qs[0] + head * qs[1] + top * qs[2]), qs[2], qs[3], rows, dim)
        pad_rows(packed, rows)
        pad_rows(weights, rows)
        for row in range(QUERY_TILE):
            _begin(sums + row * SUMS_PITCH, value_dim, states + 2 * row)
        end = used - (queries - top - rows) if causal else used
        for first in range(0, end, TILE_COLUMNS):
            count, key = min(TILE_COLUMNS, end - first), k + (entry * ks[0] + head // ratio * ks[1] + first * ks[2])
            multiply_tile(scores, packed, panel, key, ks[3], ks[2], rows, count, dim, True)
            for row in range(rows):
                seen = min(count, end - first - (rows - 1 - row)) if causal else count
                given = mask + (entry * ms[0] + head * ms[1] + (top + row) * ms[2] + first * ms[3])
                _weigh(
                    weights + row * LHS_PITCH,
                    scores + row * SUMS_PITCH,
                    count,
                    seen,
                    scale,
                    given,
                    has_mask,
                    ms[3],
                    sums + row * SUMS_PITCH,
                    value_dim,
                    states + 2 * row,
                )
            value = v + (entry * vs[0] + head // ratio * vs[1] + first * vs[2])
            multiply_tile(sums, weights, panel, value, vs[2], vs[3], rows, value_dim, count, False)
        for row in range(rows):
            result = dst + (entry * ds[0] + head * ds[1] + (top + row) * ds[2])
            _finish(result, sums + row * SUMS_PITCH, value_dim, states + 2 * row)
