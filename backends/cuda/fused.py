"""The fused ops."""

from typing import Final

from typing_extensions import override

from xnpy.backends.bits import NAMES
from xnpy.backends.cache_geometry import addresses, geometry
from xnpy.backends.cuda.faults import OP_CODES
from xnpy.backends.cuda.launch import BOTH, FLOATS, PACK_BYTES, Template, blocks_for, each, windows_per_row
from xnpy.backends.cuda.memory import CudaOps, CudaStorage
from xnpy.backends.cuda.rows import launch_rows, row_template
from xnpy.backends.integers import as_int64
from xnpy.core.kinds import GATE_KINDS, GateKind
from xnpy.core.plans import RopeCache

_ADD_RMS_NORM: Final = row_template("fused.cu", "add_rms_norm", "7qd")
_GATED: Final = Template("fused.cu", "gated_activation", "8q", each(GATE_KINDS, FLOATS), enum="Op")
_ROPE_AND_CACHE: Final = Template("fused.cu", "rope_and_cache", "8q26q", each(BOTH, FLOATS))


class FusedOps(CudaOps):
    @override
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
        buffers = total.byte_offset, lhs.byte_offset, rhs.byte_offset, weight.byte_offset
        launch_rows(self._stream, _ADD_RMS_NORM, dst, rows, cols, *buffers, rows, cols, eps)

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
        windows = windows_per_row(dst.byte_offset, dst.dtype.itemsize, cols, cols)
        arguments = dst.byte_offset, gate.byte_offset, up.byte_offset, windows, rows * windows, cols
        _GATED.launch(
            self._stream, (kind, NAMES[dst.dtype]), blocks_for(rows * windows), *arguments, gate_stride, up_stride
        )

    @override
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
        (batch, heads, steps, dim), (_, kv_heads, _, value_dim), stream = plan.q.shape, plan.v.shape, self._stream
        threads = -(-max(dim, value_dim) * dst.dtype.itemsize // (2 * PACK_BYTES))
        total = batch * steps * (heads + 2 * kv_heads) * threads
        pos = pos if isinstance(pos, int) else as_int64(self, pos, batch)
        positions, fault, first = (0, 0, pos) if isinstance(pos, int) else (pos.byte_offset, stream.fault_address(), 0)
        buffers = *addresses(plan, (dst, k_cache, v_cache, q, k, v, cos, sin)), positions, fault
        sizes = OP_CODES["rope_and_cache"], first, threads, total, *geometry(plan)
        _ROPE_AND_CACHE.launch(stream, (plan.interleaved, NAMES[dst.dtype]), blocks_for(total), *buffers, *sizes)
