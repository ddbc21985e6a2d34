"""softmax and the norms."""

from typing_extensions import override

from xnpy.backends.bits import NAMES
from xnpy.backends.cpu.launch import kernel
from xnpy.backends.cpu.memory import CpuStorage
from xnpy.core.backend import Backend


class NormOps(Backend[CpuStorage]):
    @override
    def softmax(self, dst: CpuStorage, src: CpuStorage, /, *, rows: int, cols: int) -> None:
        dtype = NAMES[dst.dtype]
        kernel("norms.softmax", dtype, dtype, int).run(rows, 100 + 2 * cols, dst.byte_offset, src.byte_offset, cols)

    @override
    def rms_norm(
        self, dst: CpuStorage, src: CpuStorage, weight: CpuStorage, /, *, rows: int, cols: int, eps: float
    ) -> None:
        dtype = NAMES[dst.dtype]
        norm = kernel("norms.rms_norm", dtype, dtype, dtype, int, float)
        norm.run(rows, 60 + cols / 2, dst.byte_offset, src.byte_offset, weight.byte_offset, cols, eps)

    @override
    def layer_norm(
        self,
        dst: CpuStorage,
        src: CpuStorage,
        weight: CpuStorage,
        bias: CpuStorage,
        /,
        *,
        rows: int,
        cols: int,
        eps: float,
        remove_mean: bool = True,
    ) -> None:
        dtype = NAMES[dst.dtype]
        norm = kernel("norms.layer_norm", dtype, dtype, dtype, dtype, int, float, int)
        norm.run(
            rows,
            100 + cols,
            dst.byte_offset,
            src.byte_offset,
            weight.byte_offset,
            bias.byte_offset,
            cols,
            eps,
            remove_mean,
        )
