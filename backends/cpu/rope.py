"""Rotary embeddings."""

from typing_extensions import override

from xnpy.backends.bits import NAMES
from xnpy.backends.cpu.entry import this_thread
from xnpy.backends.cpu.launch import kernel, raise_if_faulted
from xnpy.backends.cpu.memory import CpuStorage
from xnpy.backends.integers import as_int64
from xnpy.core.accepting import accepts
from xnpy.core.backend import Backend
from xnpy.core.plans import Rope
from xnpy.core.rules.parameters import FLOAT32_PARAMETERS
from xnpy.core.rules.rope import PARTIAL_ROTATION


def _rotate(
    op: str, dst: CpuStorage, src: CpuStorage, cos: CpuStorage, sin: CpuStorage, plan: Rope, pos: int | CpuStorage
) -> None:
    batch, heads, steps, head_dim = plan.shape
    dtype, last = NAMES[dst.dtype], plan.table_rows - steps
    wide = pos if isinstance(pos, int) else as_int64(dst.owner, pos, batch)
    positions, first = (0, wide) if isinstance(wide, int) else (wide.byte_offset, 0)
    kernel("rope.rope", kind=op, dtype=dtype, parameters=NAMES[cos.dtype]).run(
        batch * heads * steps,
        20 + head_dim / 2,
        dst=dst.byte_offset,
        src=src.byte_offset,
        cos=cos.byte_offset,
        sin=sin.byte_offset,
        positions=positions,
        fault=this_thread.fault.address,
        pos=first,
        last_pos=last,
        heads=heads,
        steps=steps,
        dim=head_dim,
        half=plan.table_width,
        table_stride=plan.table_stride,
    )
    if not isinstance(pos, int):
        raise_if_faulted(op, "pos", pos.dtype, 0, last)


class RopeOps(Backend[CpuStorage]):
    @override
    @accepts(options=[FLOAT32_PARAMETERS, PARTIAL_ROTATION])
    def rope(
        self,
        dst: CpuStorage,
        src: CpuStorage,
        cos: CpuStorage,
        sin: CpuStorage,
        /,
        *,
        plan: Rope,
        pos: int | CpuStorage = 0,
    ) -> None:
        _rotate("rope", dst, src, cos, sin, plan, pos)

    @override
    @accepts(options=[FLOAT32_PARAMETERS, PARTIAL_ROTATION])
    def rope_i(
        self,
        dst: CpuStorage,
        src: CpuStorage,
        cos: CpuStorage,
        sin: CpuStorage,
        /,
        *,
        plan: Rope,
        pos: int | CpuStorage = 0,
    ) -> None:
        _rotate("rope_i", dst, src, cos, sin, plan, pos)
