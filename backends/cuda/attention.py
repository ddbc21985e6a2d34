"""The causal mask."""

from typing import Final

from typing_extensions import override

from xnpy.backends.bits import NAMES
from xnpy.backends.cuda.launch import FLOATS, Template, blocks_for, each
from xnpy.backends.cuda.memory import CudaOps, CudaStorage

_CAUSALITY_MASK: Final = Template("attention.cu", "causality_mask", "5q", each(FLOATS))


class AttentionOps(CudaOps):
    @override
    def apply_causality_mask(
        self, dst: CudaStorage, /, *, batch: int, queries: int, keys: int, offset: int = 0
    ) -> None:
        total = batch * queries * keys
        _CAUSALITY_MASK.launch(
            self._stream, (NAMES[dst.dtype],), blocks_for(total), dst.byte_offset, total, queries, keys, offset
        )
