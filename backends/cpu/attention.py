"""The causal mask and fused attention."""

import functools
from collections.abc import Callable, Sequence
from typing import Final

from typing_extensions import override

from xnpy.backends.bits import NAMES
from xnpy.backends.cpu.entry import this_thread
from xnpy.backends.cpu.gemm import stretches
from xnpy.backends.cpu.launch import kernel, kernel_for, raise_if_faulted, raise_if_reported
from xnpy.backends.cpu.memory import CpuStorage
from xnpy.backends.cpu.threads import pool
from xnpy.backends.integers import as_int64
from xnpy.backends.optional import address_of
from xnpy.core import defaults
from xnpy.core.accepting import accepts
from xnpy.core.backend import Backend
from xnpy.core.defaults.view import View
from xnpy.core.dtypes import DType
from xnpy.core.layout import CACHE_SIZE
from xnpy.core.plans import AnyAttention, Attention, ExtendedAttention
from xnpy.core.rules.attention import MERGED_HEADS, PACKED, PAGED
from xnpy.core.rules.parameters import FLOAT32_PARAMETERS
from xnpy.core.storage import Storage
from xnpy.kernels.cpu.geometry import Scoring
from xnpy.kernels.cpu.target import QUERY_TILE, TILE_DEPTH

_FEW_QUERIES: Final = 4
"""Up to this many queries in a sequence, reading the keys where they lie is faster than packing them into tiles."""


def _is_wide(plan: AnyAttention) -> bool:
    """Whether a head is too wide for the kernels' scratch, so that the default must take the call."""
    return max(plan.q.shape[3], plan.v.shape[3]) > TILE_DEPTH


@functools.lru_cache(maxsize=CACHE_SIZE)
def _launches(plan: AnyAttention, dtype: DType, mask: DType, threads: int) -> list[Callable[..., None]]:
    """Packed sequences may need both kernels. Without a mask, neither its dtype nor its layout is read."""
    (batch, heads, queries, dim), (outer, kv_heads, keys, value_dim) = plan.q.shape, plan.v.shape
    is_packed, width = plan.packed_sequences is not None, dim + value_dim
    keys = min(-(-outer * keys // plan.sequences), plan.most_keys, plan.reach[0] + QUERY_TILE)
    is_adjacent = plan.k.strides[3] == plan.v.strides[3] == 1
    few = min(queries, _FEW_QUERIES) if is_adjacent and (is_packed or queries <= _FEW_QUERIES) else 0
    scoring = Scoring(plan.scale / (plan.softcap or 1), plan.softcap or 0.0)
    ways = []
    if few:
        length, items = stretches(
            plan.sequences * heads * few, keys * width * dtype.itemsize * kv_heads / (heads * few)
        )
        # Where a token's heads lie side by side, each thread takes adjacent ones, and so reads longer runs.
        most = kv_heads // threads if abs(plan.k.strides[1]) < abs(plan.k.strides[2]) else 1
        together = max(count for count in range(1, max(most, 1) + 1) if kv_heads % count == 0)
        work = {"length": length, "together": together}
        ways.append(("attention_few.by_query", items, length * (200 + keys * width / 4), work))
    if queries > few:
        slots = queries // QUERY_TILE + plan.sequences if is_packed else -(-queries // QUERY_TILE)
        ways.append(("attention_tiles.tiled", batch * heads * slots, keys * width * 8, {"length": QUERY_TILE}))
    numbers = {"plan": plan, "scoring": scoring, "mask_layout": plan.mask or plan.q, "few": few}
    return [
        kernel(name, dtype=NAMES[dtype], mask=NAMES[mask]).prepare(items, cycles, **work, **numbers)
        for name, items, cycles, work in ways
    ]


def _attend(run: Callable[..., None], buffers: Sequence[Storage | None]) -> None:
    dst, q, k, v, mask, sinks, lengths, q_starts, kv_starts, table = map(address_of, buffers)
    run(
        dst=dst,
        q=q,
        k=k,
        v=v,
        mask=mask,
        sinks=sinks,
        lengths=lengths,
        q_starts=q_starts,
        kv_starts=kv_starts,
        table=table,
        fault=this_thread.fault.address,
    )


class AttentionOps(Backend[CpuStorage]):
    @override
    def apply_causality_mask(self, dst: CpuStorage, /, *, batch: int, queries: int, keys: int, offset: int = 0) -> None:
        mask = kernel_for("causality.causality_mask", dst.dtype)
        mask.run(batch * queries, 30 + keys / 8, dst=dst.byte_offset, queries=queries, keys=keys, offset=offset)

    @override
    @accepts(options=[FLOAT32_PARAMETERS, MERGED_HEADS])
    def attention(
        self,
        dst: CpuStorage,
        q: CpuStorage,
        k: CpuStorage,
        v: CpuStorage,
        mask: CpuStorage | None = None,
        kv_len: CpuStorage | None = None,
        /,
        *,
        plan: Attention,
    ) -> None:
        if _is_wide(plan):
            defaults.attention.attention(self, dst, q, k, v, mask, kv_len, plan)
            return
        lengths = kv_len and as_int64(self, kv_len, plan.sequences)
        for run in _launches(plan, dst.dtype, (mask or q).dtype, pool.size):
            _attend(run, (dst, q, k, v, mask, None, lengths, None, None, None))
        if kv_len:
            raise_if_faulted("attention", "kv_len", kv_len.dtype, 0, plan.most_keys)

    @override
    @accepts(options=[PACKED, PAGED])
    def extended_attention(
        self,
        dst: CpuStorage,
        q: CpuStorage,
        k: CpuStorage,
        v: CpuStorage,
        mask: CpuStorage | None = None,
        kv_len: CpuStorage | None = None,
        sinks: CpuStorage | None = None,
        q_starts: CpuStorage | None = None,
        kv_starts: CpuStorage | None = None,
        block_table: CpuStorage | None = None,
        /,
        *,
        plan: ExtendedAttention,
    ) -> None:
        if _is_wide(plan):
            further = mask, kv_len, sinks, q_starts, kv_starts, block_table
            defaults.sequences.extended_attention(self, dst, (q, k, v), further, plan)
            return
        given = zip((kv_len, q_starts, kv_starts, block_table), plan._bound_counts, strict=True)
        bounds = [x and as_int64(self, x, count) for x, count in given]
        if not plan.is_batched:
            named = dict(zip(("lengths", "q_starts", "kv_starts", "table"), map(address_of, bounds), strict=True))
            check = kernel_for("sequences.check", dst.dtype)
            check.run(1, 0, dst=dst.byte_offset, fault=this_thread.fault.address, plan=plan, **named)
            raise_if_reported("extended_attention")
        wide_sinks = sinks and View.dense(self, sinks, plan.q.shape[1]).widened().storage
        for run in _launches(plan, dst.dtype, (mask or q).dtype, pool.size):
            _attend(run, (dst, q, k, v, mask, wide_sinks, *bounds))
        if kv_len:
            raise_if_reported("extended_attention")
