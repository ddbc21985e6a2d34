"""The fused ops. `add_rms_norm` has its own kernel: as a program it stores its total twice, and is a quarter slower."""

import functools
from collections.abc import Callable, Sequence

from typing_extensions import override

from xnpy.backends.as_programs import gated_activation_plan
from xnpy.backends.bits import NAMES
from xnpy.backends.cpu.entry import this_thread
from xnpy.backends.cpu.launch import kernel, kernel_for, raise_if_faulted
from xnpy.backends.cpu.memory import CpuStorage
from xnpy.backends.cpu.programs import prepared
from xnpy.backends.integers import as_int64
from xnpy.core.accepting import accepts
from xnpy.core.backend import Backend
from xnpy.core.dtypes import DType
from xnpy.core.kinds import GateKind
from xnpy.core.layout import CACHE_SIZE
from xnpy.core.plans import RopeCache
from xnpy.core.rules.parameters import FLOAT32_PARAMETERS
from xnpy.core.rules.rope import PARTIAL_ROTATION


@functools.lru_cache(maxsize=CACHE_SIZE)
def _gated(dtype: DType, kind: GateKind, *sizes: int) -> Callable[[Sequence[CpuStorage]], None]:
    return prepared(gated_activation_plan(dtype, kind, *sizes))


class FusedOps(Backend[CpuStorage]):
    @override
    @accepts(options=[FLOAT32_PARAMETERS])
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
        kernel_for("fused.add_rms_norm", dst.dtype, weight.dtype).run(
            rows,
            60 + cols,
            dst=dst.byte_offset,
            total=total.byte_offset,
            lhs=lhs.byte_offset,
            rhs=rhs.byte_offset,
            weight=weight.byte_offset,
            cols=cols,
            eps=eps,
        )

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
        _gated(dst.dtype, kind, rows, cols, gate_stride, up_stride)((dst, gate, up))

    @override
    @accepts(options=[FLOAT32_PARAMETERS, PARTIAL_ROTATION])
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
        wide = pos if isinstance(pos, int) else as_int64(self, pos, batch)
        positions, first = (0, wide) if isinstance(wide, int) else (wide.byte_offset, 0)
        kernel("fused.rope_and_cache", kind=kind, dtype=NAMES[dst.dtype], parameters=NAMES[cos.dtype]).run(
            batch * steps * (heads + 2 * plan.k.shape[1]),
            60 + dim,
            dst=dst.byte_offset,
            k_cache=k_cache.byte_offset,
            v_cache=v_cache.byte_offset,
            q=q.byte_offset,
            k=k.byte_offset,
            v=v.byte_offset,
            cos=cos.byte_offset,
            sin=sin.byte_offset,
            positions=positions,
            fault=this_thread.fault.address,
            pos=first,
            plan=plan,
        )
        if not isinstance(pos, int):
            raise_if_faulted("rope_and_cache", "pos", pos.dtype, 0, last)
