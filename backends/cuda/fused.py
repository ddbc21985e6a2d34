"""The fused ops."""

import functools
from typing import Final

from typing_extensions import override

from xnpy.backends.as_programs import add_rms_norm_plan, gated_activation_plan
from xnpy.backends.bits import NAMES
from xnpy.backends.cuda import programs
from xnpy.backends.cuda.arguments import Slots, Struct
from xnpy.backends.cuda.faults import OP_CODES
from xnpy.backends.cuda.launch import BOTH, OR_WIDER, PACK_BYTES, Template, each, grid_for, strides_of
from xnpy.backends.cuda.memory import CudaOps, CudaStorage
from xnpy.backends.cuda.stream import Grid
from xnpy.backends.integers import as_int64
from xnpy.core.accepting import accepts
from xnpy.core.kinds import GateKind
from xnpy.core.layout import CACHE_SIZE
from xnpy.core.plans import RopeCache
from xnpy.core.rules.parameters import FLOAT32_PARAMETERS
from xnpy.core.rules.rope import PARTIAL_ROTATION

_ROPE_AND_CACHE: Final = Template("fused.cu", "rope_and_cache", each(BOTH, OR_WIDER))
_ROPE_CACHE: Final = Struct("fused.cu", "RopeCache")


@functools.lru_cache(maxsize=CACHE_SIZE)
def _rope_cache(plan: RopeCache, itemsize: int) -> tuple[Grid, Slots]:
    (batch, heads, steps, dim), (_, kv_heads, capacity, value_dim) = plan.q.shape, plan.v_cache.shape
    threads = -(-max(dim, value_dim) * itemsize // (2 * PACK_BYTES))
    total = batch * steps * (heads + 2 * kv_heads) * threads
    return grid_for(total), _ROPE_CACHE.of(
        threads=threads,
        total=total,
        heads=heads,
        kv_heads=kv_heads,
        steps=steps,
        dim=dim,
        half=plan.rope.table_width,
        value_dim=value_dim,
        capacity=capacity,
        table_stride=plan.rope.table_stride,
        last_pos=plan.last_pos,
        q=strides_of(plan.q),
        k=strides_of(plan.k),
        v=strides_of(plan.v),
    )


class FusedOps(CudaOps):
    @override
    @accepts(options=[FLOAT32_PARAMETERS])
    def add_rms_norm(
        self,
        dst: CudaStorage,
        total: CudaStorage,
        lhs: CudaStorage,
        rhs: CudaStorage,
        weight: CudaStorage,
        /,
        *,
        rows: int,
        cols: int,
        eps: float,
    ) -> None:
        plan = add_rms_norm_plan(dst.dtype, weight.dtype, rows, cols, eps)
        programs.run(self, (dst, total, lhs, rhs, weight), plan)

    @override
    def gated_activation(
        self,
        dst: CudaStorage,
        gate: CudaStorage,
        up: CudaStorage,
        /,
        *,
        kind: GateKind,
        rows: int,
        cols: int,
        gate_stride: int,
        up_stride: int,
    ) -> None:
        programs.run(self, (dst, gate, up), gated_activation_plan(dst.dtype, kind, rows, cols, gate_stride, up_stride))

    @override
    @accepts(options=[FLOAT32_PARAMETERS, PARTIAL_ROTATION])
    def rope_and_cache(
        self,
        dst: CudaStorage,
        k_cache: CudaStorage,
        v_cache: CudaStorage,
        q: CudaStorage,
        k: CudaStorage,
        v: CudaStorage,
        cos: CudaStorage,
        sin: CudaStorage,
        /,
        *,
        plan: RopeCache,
        pos: int | CudaStorage = 0,
    ) -> None:
        stream, size = self._stream, dst.dtype.itemsize
        grid, sizes = _rope_cache(plan, size)
        pos = pos if isinstance(pos, int) else as_int64(self, pos, plan.q.shape[0])
        positions, fault, first = (0, 0, pos) if isinstance(pos, int) else (pos.byte_offset, stream.fault_address(), 0)
        _ROPE_AND_CACHE.launch(
            stream,
            (plan.interleaved, NAMES[dst.dtype], NAMES[cos.dtype]),
            grid,
            dst=dst.byte_offset,
            k_cache=k_cache.byte_offset,
            v_cache=v_cache.byte_offset,
            q=q.byte_offset + plan.q.offset * size,
            k=k.byte_offset + plan.k.offset * size,
            v=v.byte_offset + plan.v.offset * size,
            cos=cos.byte_offset,
            sin=sin.byte_offset,
            positions=positions,
            fault=fault,
            op=OP_CODES["rope_and_cache"],
            same_pos=first,
            are_settled=all(isinstance(x, int) or stream.is_settled(x) for x in (pos, cos, sin)),
            plan=sizes,
        )
