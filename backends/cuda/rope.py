"""Rotary embeddings."""

from typing import Final

from typing_extensions import override

from xnpy.backends.bits import NAMES
from xnpy.backends.cuda.faults import OP_CODES
from xnpy.backends.cuda.launch import BOTH, FLOATS, INTEGERS, PACK_BYTES, Template, blocks_for, each
from xnpy.backends.cuda.memory import CudaOps, CudaStorage
from xnpy.backends.cuda.stream import Stream
from xnpy.core.plans import Rope

_ROPE: Final = Template("rope.cu", "rope", "5q9q", each(BOTH, FLOATS, INTEGERS))


def _rotate(stream: Stream, op: str, buffers: tuple[CudaStorage, ...], plan: Rope, pos: int | CudaStorage) -> None:
    (batch, heads, steps, head_dim), dtype = plan.shape, buffers[0].dtype
    total = batch * heads * steps * -(-head_dim // 2 * dtype.itemsize // PACK_BYTES)
    if isinstance(pos, int):
        pos_dtype, positions, fault, first = "int64", 0, 0, pos
    else:
        pos_dtype, positions, fault, first = NAMES[pos.dtype], pos.byte_offset, stream.fault_address(), 0
    _ROPE.launch(
        stream,
        (op == "rope_i", NAMES[dtype], pos_dtype),
        blocks_for(total),
        *[buffer.byte_offset for buffer in buffers],
        positions,
        fault,
        OP_CODES[op],
        total,
        first,
        plan.table_rows - steps,
        heads,
        steps,
        head_dim // 2,
        plan.table_stride,
    )


class RopeOps(CudaOps):
    @override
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
        _rotate(self._stream, "rope", (dst, src, cos, sin), plan, pos)

    @override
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
        _rotate(self._stream, "rope_i", (dst, src, cos, sin), plan, pos)
