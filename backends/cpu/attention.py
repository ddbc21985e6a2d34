"""The causal mask."""

from typing_extensions import override

from xnpy.backends.bits import NAMES
from xnpy.backends.cpu.launch import kernel
from xnpy.backends.cpu.memory import CpuStorage
from xnpy.core.backend import Backend


class AttentionOps(Backend[CpuStorage]):
    @override
    def apply_causality_mask(self, dst: CpuStorage, /, *, batch: int, queries: int, keys: int, offset: int = 0) -> None:
        mask = kernel("attention.causality_mask", NAMES[dst.dtype], int, int, int)
        mask.run(batch * queries, 30 + keys / 8, dst.byte_offset, queries, keys, offset)
