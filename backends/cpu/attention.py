"""The causal mask and fused attention."""

from typing import Final

from typing_extensions import override

from xnpy.backends.bits import NAMES
from xnpy.backends.cpu.entry import REST, int64s, this_thread
from xnpy.backends.cpu.gemm import stretches
from xnpy.backends.cpu.launch import kernel, raise_if_faulted
from xnpy.backends.cpu.memory import CpuStorage
from xnpy.backends.integers import as_int64
from xnpy.core import defaults
from xnpy.core.backend import Backend
from xnpy.core.errors import out_of_range
from xnpy.core.plans import Attention
from xnpy.kernels.cpu.target import QUERY_TILE, TILE_DEPTH

_FEW_QUERIES: Final = 4


class AttentionOps(Backend[CpuStorage]):
    @override
    def apply_causality_mask(self, dst: CpuStorage, /, *, batch: int, queries: int, keys: int, offset: int = 0) -> None:
        mask = kernel("attention.causality_mask", NAMES[dst.dtype], int, int, int)
        mask.run(batch * queries, 30 + keys / 8, dst.byte_offset, queries, keys, offset)

    @override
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
        (batch, heads, queries, dim), (_, kv_heads, keys, value_dim) = plan.q.shape, plan.v.shape
        if max(dim, value_dim) > TILE_DEPTH:
            defaults.attention.attention(self, dst, q, k, v, mask, kv_len, plan)
            return
        # Without a mask, q stands in for it and is never read as one.
        operands = (q, plan.q), (k, plan.k), (v, plan.v), (mask or q, plan.mask or plan.q)
        addresses = [storage.byte_offset + layout.offset * storage.dtype.itemsize for storage, layout in operands]
        sizes = heads, heads // kv_heads, queries, keys, dim, value_dim, plan.causal
        geometry = int64s(*plan.q.strides, *plan.k.strides, *plan.v.strides, *operands[3][1].strides, *sizes)
        if queries <= _FEW_QUERIES and plan.k.strides[3] == plan.v.strides[3] == 1:
            rows, row_bytes = batch * heads * queries, keys * (dim + value_dim) * dst.dtype.itemsize
            length, items = stretches(rows, row_bytes * kv_heads / (heads * queries))
            name, cycles = "attention.by_query", length * (200 + keys * (dim + value_dim) / 4)
            geometry += int64s(length, rows)
        else:
            name, items, cycles = (
                "attention.tiled",
                batch * heads * -(-queries // QUERY_TILE),
                keys * (dim + value_dim) * 8,
            )
        dtype, lengths = NAMES[dst.dtype], kv_len and as_int64(self, kv_len, batch)
        attend = kernel(
            name, dtype, dtype, dtype, dtype, NAMES[(mask or q).dtype], "int64", "int64", int, int, float, REST
        )
        attend.run(
            items,
            cycles,
            dst.byte_offset,
            *addresses,
            lengths.byte_offset if lengths else 0,
            this_thread.fault.address,
            mask is not None,
            lengths is not None,
            plan.scale,
            rest=geometry,
        )
        if lengths:
            raise_if_faulted(lambda bad: out_of_range("attention", "kv_len", bad, 0, keys))
