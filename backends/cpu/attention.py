"""The causal mask and fused attention."""

from typing import Final

from typing_extensions import override

from xnpy.backends.bits import NAMES
from xnpy.backends.cpu.entry import this_thread
from xnpy.backends.cpu.gemm import stretches
from xnpy.backends.cpu.launch import kernel, kernel_for, raise_if_faulted
from xnpy.backends.cpu.memory import CpuStorage
from xnpy.backends.integers import as_int64
from xnpy.core import defaults
from xnpy.core.accepting import accepts
from xnpy.core.backend import Backend
from xnpy.core.plans import Attention
from xnpy.core.rules.attention import MERGED_HEADS
from xnpy.core.rules.parameters import FLOAT32_PARAMETERS
from xnpy.kernels.cpu.target import QUERY_TILE, TILE_DEPTH

_FEW_QUERIES: Final = 4


class AttentionOps(Backend[CpuStorage]):
    @override
    def apply_causality_mask(self, dst: CpuStorage, /, *, batch: int, queries: int, keys: int, offset: int = 0) -> None:
        mask = kernel_for("attention.causality_mask", dst.dtype)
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
        (batch, heads, queries, dim), (_, kv_heads, keys, value_dim) = plan.q.shape, plan.v.shape
        if max(dim, value_dim) > TILE_DEPTH:
            defaults.attention.attention(self, dst, q, k, v, mask, kv_len, plan)
            return
        if queries <= _FEW_QUERIES and plan.k.strides[3] == plan.v.strides[3] == 1:
            rows, row_bytes = batch * heads * queries, keys * (dim + value_dim) * dst.dtype.itemsize
            length, items = stretches(rows, row_bytes * kv_heads / (heads * queries))
            name, cycles = "attention.by_query", length * (200 + keys * (dim + value_dim) / 4)
        else:
            length, items = QUERY_TILE, batch * heads * -(-queries // QUERY_TILE)
            name, cycles = "attention.tiled", keys * (dim + value_dim) * 8
        lengths = kv_len and as_int64(self, kv_len, batch)
        # Without a mask, the kernel reads neither its dtype nor its layout, so q's stand in.
        kernel(name, dtype=NAMES[dst.dtype], mask=NAMES[(mask or q).dtype]).run(
            items,
            cycles,
            dst=dst.byte_offset,
            q=q.byte_offset,
            k=k.byte_offset,
            v=v.byte_offset,
            mask=mask.byte_offset if mask else 0,
            lengths=lengths.byte_offset if lengths else 0,
            fault=this_thread.fault.address,
            plan=plan,
            mask_layout=plan.mask or plan.q,
            length=length,
        )
        if kv_len:
            raise_if_faulted("attention", "kv_len", kv_len.dtype, 0, keys)
