"""Attention on packed or paged sequences: their bounds are read back, and each gets a call of its own."""

import itertools
from collections.abc import Iterator, Sequence

from xnpy.core.defaults.attention import attention
from xnpy.core.defaults.through_host import fetch
from xnpy.core.defaults.view import View
from xnpy.core.errors import out_of_range
from xnpy.core.host import require_within
from xnpy.core.plans import Attention, ExtendedAttention
from xnpy.core.storage import AnyBackend, Storage

_OP = "extended_attention"


def _divided(tokens: View, name: str, starts: Storage, sequences: int) -> list[View]:
    spans, total = [*itertools.pairwise(fetch(tokens.backend, starts, sequences + 1).tolist())], tokens.shape[2]
    for start, stop in spans:
        for value, least in (start, 0), (stop, start):
            if not least <= value <= total:
                raise out_of_range(_OP, name, value, least, total)
    return [tokens.narrow(2, start, stop - start) for start, stop in spans]


def _from_pages(
    k: View, v: View, queries: list[View], block_table: Storage, kv_len: Storage, plan: ExtendedAttention
) -> Iterator[tuple[View, View]]:
    """Each sequence's keys and values, without the pages before its window."""
    backend, (pages, kv_heads, page_size, _) = k.backend, k.shape
    lengths = require_within(_OP, "kv_len", fetch(backend, kv_len, plan.sequences), 0, plan.most_keys).tolist()
    table = fetch(backend, block_table, plan.sequences, plan.most_keys // page_size)

    def joined(source: View, numbers: list[int], count: int) -> View:
        result = source.new((1, kv_heads, len(numbers) * page_size, source.shape[3]))
        for i, number in enumerate(numbers):
            result.narrow(2, i * page_size, page_size).assign(source.narrow(0, number, 1))
        return result.narrow(2, 0, count)

    for row, length, own in zip(table, lengths, queries, strict=True):
        length = length if own.shape[2] else 0
        first = max(length - own.shape[2] - plan.reach[0], 0) // page_size
        numbers = require_within(_OP, "block_table", row[first : -(-length // page_size)], 0, pages - 1).tolist()
        yield joined(k, numbers, length - first * page_size), joined(v, numbers, length - first * page_size)


def extended_attention(
    backend: AnyBackend,
    dst: Storage,
    sources: Sequence[Storage],
    further: Sequence[Storage | None],
    plan: ExtendedAttention,
) -> None:
    """`sources` are q, k and v, and `further` the op's other buffers."""
    mask, kv_len, sinks, q_starts, kv_starts, block_table = further
    q, k, v = (View(backend, *each) for each in zip(sources, (plan.q, plan.k, plan.v), strict=True))
    if plan.is_batched:
        attention(backend, dst, q.storage, k.storage, v.storage, mask, kv_len, plan, sinks)
        return
    result, count = View(backend, dst, plan.dst), plan.sequences
    queries, results = (
        [x.narrow(0, i, 1) for i in range(count)] if q_starts is None else _divided(x, "q_starts", q_starts, count)
        for x in (q, result)
    )
    cached: Iterator[tuple[View, ...]]
    if kv_starts is None:
        assert block_table is not None and kv_len is not None
        cached = _from_pages(k, v, queries, block_table, kv_len, plan)
    else:
        cached = zip(*(_divided(x, "kv_starts", kv_starts, count) for x in (k, v)), strict=True)
    backend.fill(dst, value=0, count=plan.dst.size)
    for own, attended, (keys, values) in zip(queries, results, cached, strict=True):
        layouts, y = (own.layout, keys.layout, values.layout), result.new(attended.shape)
        buffers = y.storage, own.storage, keys.storage, values.storage
        if sinks is None and plan.window is None and plan.softcap is None:
            backend.attention(*buffers, plan=Attention(*layouts, causal=plan.causal, scale=plan.scale))
        else:
            alone = ExtendedAttention(
                *layouts, causal=plan.causal, scale=plan.scale, window=plan.window, softcap=plan.softcap
            )
            backend.extended_attention(*buffers, None, None, sinks, plan=alone)
        attended.assign(y)
