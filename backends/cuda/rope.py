"""Rotary embeddings."""

from typing import Final

from typing_extensions import override

from xnpy.backends.bits import NAMES
from xnpy.backends.cuda.arguments import Struct
from xnpy.backends.cuda.faults import OP_CODES
from xnpy.backends.cuda.launch import BOTH, INTEGERS, OR_WIDER, PACK_BYTES, Template, each, grid_for
from xnpy.backends.cuda.memory import CudaOps, CudaStorage
from xnpy.backends.cuda.stream import Stream
from xnpy.core.accepting import accepts
from xnpy.core.plans import Rope
from xnpy.core.rules.parameters import FLOAT32_PARAMETERS
from xnpy.core.rules.rope import PARTIAL_ROTATION

_ROPE: Final = Template("rope.cu", "rope", each(BOTH, OR_WIDER, INTEGERS))
_PLAN: Final = Struct("rope.cu", "Rope")


def _rotate(
    stream: Stream,
    op: str,
    dst: CudaStorage,
    src: CudaStorage,
    cos: CudaStorage,
    sin: CudaStorage,
    plan: Rope,
    pos: int | CudaStorage,
) -> None:
    (batch, heads, steps, head_dim), dtype = plan.shape, dst.dtype
    total = batch * heads * steps * -(-head_dim // 2 * dtype.itemsize // PACK_BYTES)
    if isinstance(pos, int):
        pos_dtype, positions, fault, first = "int64", 0, 0, pos
    else:
        pos_dtype, positions, fault, first = NAMES[pos.dtype], pos.byte_offset, stream.fault_address(), 0
    _ROPE.launch(
        stream,
        (op == "rope_i", NAMES[dtype], NAMES[cos.dtype], pos_dtype),
        grid_for(total),
        dst=dst.byte_offset,
        src=src.byte_offset,
        cos=cos.byte_offset,
        sin=sin.byte_offset,
        positions=positions,
        plan=_PLAN.of(
            fault=fault,
            op=OP_CODES[op],
            total=total,
            pos=first,
            last_pos=plan.table_rows - steps,
            heads=heads,
            steps=steps,
            dim=head_dim,
            half=plan.table_width,
            table_stride=plan.table_stride,
        ),
    )


class RopeOps(CudaOps):
    @override
    @accepts(options=[FLOAT32_PARAMETERS, PARTIAL_ROTATION])
    def rope(
        self,
        dst: CudaStorage,
        src: CudaStorage,
        cos: CudaStorage,
        sin: CudaStorage,
        /,
        *,
        plan: Rope,
        pos: int | CudaStorage = 0,
    ) -> None:
        _rotate(self._stream, "rope", dst, src, cos, sin, plan, pos)

    @override
    @accepts(options=[FLOAT32_PARAMETERS, PARTIAL_ROTATION])
    def rope_i(
        self,
        dst: CudaStorage,
        src: CudaStorage,
        cos: CudaStorage,
        sin: CudaStorage,
        /,
        *,
        plan: Rope,
        pos: int | CudaStorage = 0,
    ) -> None:
        _rotate(self._stream, "rope_i", dst, src, cos, sin, plan, pos)
