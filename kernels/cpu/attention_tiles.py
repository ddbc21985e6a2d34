"""Attention for sequences with more than `few` queries, as two tiled products with the running softmax between.

A work item is `length` queries of one head. That is at most `QUERY_TILE`, half the rows of a product's tile, so that
the scores and the sums fit in scratch together.
"""

from xnpy.kernels.cpu.attention_softmax import Mask, begin, finish, weigh
from xnpy.kernels.cpu.copies import copy_block
from xnpy.kernels.cpu.geometry import Attention, Heads, Scoring
from xnpy.kernels.cpu.language import Data, Int64s, Pointer, helper, kernel, target
from xnpy.kernels.cpu.panels import LHS_PITCH, multiply_tile, pad_rows, tile_spaces
from xnpy.kernels.cpu.sequences import Bounds, Sequence, place_of, row_at, sequence_of
from xnpy.kernels.cpu.target import QUERY_TILE, SUMS_PITCH, TILE_COLUMNS, TILE_DEPTH

_PADDED_ROWS = 3
"""A product may write this many rows past the last."""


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
            return row_at(x, layout.strides, outer, head, row), row_stride, column_stride
        left = min(left, count - done)
        to, source = spare + done * columns, row_at(x, layout.strides, outer, head, row)
        copy_block(to, columns, 1, source, row_stride, column_stride, left, columns)
        done += left
    return spare, columns, 1


@helper
def _packed_tile(slot: int, starts: Pointer, sequences: int, length: int) -> tuple[int, int]:
    """A slot's sequence and first query. Sequence s has the slots from starts[s] // length + s on, which are enough."""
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
) -> None:
    (_, heads, tokens, dim), (_, kv_heads, _, value_dim), (behind, ahead) = plan.q.shape, plan.v.shape, plan.reach
    bounds, ratio, has_mask = Bounds(lengths, q_starts, kv_starts, table, fault), heads // kv_heads, mask.is_given()
    q, k, v, mask = q + plan.q.offset, k + plan.k.offset, v + plan.v.offset, mask + mask_layout.offset
    ds, qs, ms = plan.dst.strides, plan.q.strides, mask_layout.strides
    scores, packed, panel = tile_spaces(scratch, dst)
    sums, weights = scores + QUERY_TILE * SUMS_PITCH, packed + QUERY_TILE * LHS_PITCH
    states = panel + TILE_DEPTH * target().panel_columns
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
        copy_block(packed, LHS_PITCH, 1, row_at(q, qs, own.entry, head, own.first_query + top), qs[2], qs[3], rows, dim)
        pad_rows(packed, rows)
        pad_rows(weights, rows)
        for row in range(min(rows + _PADDED_ROWS, QUERY_TILE)):
            begin(sums + row * SUMS_PITCH, value_dim, states + 2 * row)
        end = min(position + rows + ahead, own.keys)
        for first in range(max(position - behind, 0), end, TILE_COLUMNS):
            count = min(TILE_COLUMNS, end - first)
            key, down, across = _rows_of(k, plan.k, head // ratio, first, count, number, own, bounds, plan, spare)
            multiply_tile(scores, packed, panel, key, across, down, rows, count, dim, True)
            for row in range(rows):
                at = position + row - first
                weigh(
                    weights + row * LHS_PITCH,
                    scores + row * SUMS_PITCH,
                    count,
                    at - behind,
                    min(count, at + ahead + 1),
                    scoring,
                    row_at(mask, ms, own.entry, head, top + row) + first * ms[3],
                    has_mask,
                    ms[3],
                    sums + row * SUMS_PITCH,
                    value_dim,
                    states + 2 * row,
                )
            value, down, across = _rows_of(v, plan.v, head // ratio, first, count, number, own, bounds, plan, spare)
            multiply_tile(sums, weights, panel, value, down, across, rows, value_dim, count, False)
        for row in range(rows):
            result = row_at(dst, ds, own.entry, head, own.first_query + top + row)
            finish(result, sums + row * SUMS_PITCH, value_dim, states + 2 * row, sinks, head)
