"""The fused ops."""

from typing_extensions import override

from xnpy.backends.bits import NAMES
from xnpy.backends.cache_geometry import addresses, geometry
from xnpy.backends.cpu.entry import REST, int64s, this_thread
from xnpy.backends.cpu.launch import kernel, kernel_of_kind, raise_if_faulted
from xnpy.backends.cpu.memory import CpuStorage
from xnpy.backends.integers import as_int64
from xnpy.core.backend import Backend
from xnpy.core.errors import out_of_range
from xnpy.core.kinds import GateKind
from xnpy.core.plans import RopeCache


class FusedOps(Backend[CpuStorage]):
    @override
    def add_rms_norm(
        self,
        dst: CpuStorage,
        total: CpuStorage,
        lhs: CpuStorage,
        rhs: CpuStorage,
        weight: CpuStorage,
        /,
        *,
        rows: int,
        cols: int,
        eps: float,
    ) -> None:
        norm = kernel("fused.add_rms_norm", *[NAMES[dst.dtype]] * 5, int, float)
        norm.run(rows, 60 + cols, *[each.byte_offset for each in (dst, total, lhs, rhs, weight)], cols, eps)

    @override
    def gated_activation(
        self,
        dst: CpuStorage,
        gate: CpuStorage,
        up: CpuStorage,
        /,
        *,
        kind: GateKind,
        rows: int,
        cols: int,
        gate_stride: int,
        up_stride: int,
    ) -> None:
        gated = kernel_of_kind("fused.gated_activation", kind, *[NAMES[dst.dtype]] * 3, int, int, int)
        gated.run(rows * cols, 2, dst.byte_offset, gate.byte_offset, up.byte_offset, cols, gate_stride, up_stride)

    @override
    def rope_and_cache(
        self,
        dst: CpuStorage,
        k_cache: CpuStorage,
        v_cache: CpuStorage,
        q: CpuStorage,
        k: CpuStorage,
        v: CpuStorage,
        cos: CpuStorage,
        sin: CpuStorage,
        /,
        *,
        plan: RopeCache,
        pos: int | CpuStorage = 0,
    ) -> None:
        (batch, heads, steps, dim), kind, last = plan.q.shape, "rope_i" if plan.interleaved else "rope", plan.last_pos
        pos = pos if isinstance(pos, int) else as_int64(self, pos, batch)
        positions, first = (0, pos) if isinstance(pos, int) else (pos.byte_offset, 0)
        rotate = kernel_of_kind("fused.rope_and_cache", kind, *[NAMES[dst.dtype]] * 8, "int64", "int64", int, int, REST)
        buffers = *addresses(plan, (dst, k_cache, v_cache, q, k, v, cos, sin)), positions, this_thread.fault.address
        rows = batch * steps * (heads + 2 * plan.k.shape[1])
        rotate.run(rows, 60 + dim, *buffers, positions != 0, first, rest=int64s(*geometry(plan)))
        if positions:
            raise_if_faulted(lambda bad: out_of_range("rope_and_cache", "pos", bad, 0, last))
