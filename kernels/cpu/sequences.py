"""Where each sequence of an attention has its queries and keys, and the kernel that checks those bounds."""

from typing import NamedTuple

from xnpy.kernels.cpu.geometry import Attention, Four
from xnpy.kernels.cpu.lanes import splat
from xnpy.kernels.cpu.language import Data, Int64s, Pointer, helper, kernel
from xnpy.kernels.cpu.target import LANES

_KV_LEN, _Q_STARTS, _KV_STARTS, _BLOCK_TABLE = range(4)
"""Their places in the op's `checks_on_device`."""


class Bounds(NamedTuple):
    """The op's integer operands, any of which may be left out, and where a bad one is reported."""

    lengths: Pointer
    q_starts: Pointer
    kv_starts: Pointer
    table: Pointer
    fault: Pointer


class Sequence(NamedTuple):
    entry: int
    """Its batch entry in q and dst."""
    first_query: int
    queries: int
    first_key: int
    keys: int


def row_at(x: Pointer, strides: Four, outer: int, head: int, row: int) -> Pointer:
    return x + (outer * strides[0] + head * strides[1] + row * strides[2])


@helper
def _is_within(value: int, low: int, high: int, fault: Pointer, argument: int) -> bool:
    if low <= value <= high:
        return True
    fault[0], fault[1], fault[2], fault[3], fault[4] = 1, value, argument, low, high
    return False


@helper
def sequence_of(number: int, bounds: Bounds, plan: Attention) -> Sequence:
    """A sequence's bounds, from starts that `check` has passed. A bad length is reported, and counts as 0."""
    entry, first_query, queries, first_key, keys = number, 0, plan.q.shape[2], 0, plan.most_keys
    if bounds.q_starts.is_given():
        entry, first_query = 0, bounds.q_starts[number]
        queries = bounds.q_starts[number + 1] - first_query
    if bounds.kv_starts.is_given():
        first_key = bounds.kv_starts[number]
        keys = bounds.kv_starts[number + 1] - first_key
    if bounds.lengths.is_given():
        keys = bounds.lengths[number] if _is_within(bounds.lengths[number], 0, keys, bounds.fault, _KV_LEN) else 0
    return Sequence(entry, first_query, queries, first_key, keys)


@helper
def place_of(key: int, number: int, own: Sequence, bounds: Bounds, plan: Attention) -> tuple[int, int, int]:
    """A key's batch entry or page, its row there, and how many rows are left from it on."""
    rows = plan.k.shape[2]
    if not bounds.table.is_given():
        return own.entry, own.first_key + key, rows - key
    page, row = divmod(number * plan.most_keys + key, rows)
    return bounds.table[page], row, rows - row


@helper
def _are_starts(starts: Pointer, sequences: int, total: int, fault: Pointer, argument: int) -> bool:
    if starts.is_given():
        for i in range(sequences + 1):
            if not _is_within(starts[i], starts[i - 1] if i else 0, total, fault, argument):
                return False
    return True


@helper
def _clear(dst: Pointer, plan: Attention, start: int, stop: int) -> None:
    (_, heads, _, value_dim), strides = plan.dst.shape, plan.dst.strides
    for query in range(start, stop):
        for head in range(heads):
            for j in range(0, value_dim, LANES):
                (dst + (head * strides[1] + query * strides[2] + j)).store_part(value_dim - j, splat(dst, 0))


@kernel
def check(
    start: int,
    stop: int,
    scratch: Pointer,
    dst: Data,
    lengths: Int64s,
    q_starts: Int64s,
    kv_starts: Int64s,
    table: Int64s,
    fault: Int64s,
    plan: Attention,
) -> None:
    """The one work item checks the starts, and the pages in use. It writes zeros for the queries of no sequence."""
    bounds, tokens, rows = Bounds(lengths, q_starts, kv_starts, table, fault), plan.q.shape[2], plan.k.shape[2]
    if not _are_starts(q_starts, plan.sequences, tokens, fault, _Q_STARTS):
        return
    if not _are_starts(kv_starts, plan.sequences, rows, fault, _KV_STARTS):
        return
    for number in range(plan.sequences if table.is_given() else 0):
        own = sequence_of(number, bounds, plan)
        first = max(own.keys - own.queries - plan.reach[0], 0)
        for key in range(first - first % rows, own.keys if own.queries else 0, rows):
            _is_within(place_of(key, number, own, bounds, plan)[0], 0, plan.k.shape[0] - 1, fault, _BLOCK_TABLE)
    if q_starts.is_given():
        _clear(dst, plan, 0, q_starts[0])
        _clear(dst, plan, q_starts[plan.sequences], tokens)
