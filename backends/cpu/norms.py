"""softmax and the norms."""

from typing_extensions import override

from xnpy.backends.bits import NAMES
from xnpy.backends.cpu.launch import kernel
from xnpy.backends.cpu.memory import CpuStorage
from xnpy.core.backend import Backend


class NormOps(Backend[CpuStorage]):
    @override
    def softmax(self, dst: CpuStorage, src: CpuStorage, /, *, rows: int, cols: int) -> None:
        softmax = kernel("norms.softmax", dtype=NAMES[dst.dtype])
        softmax.run(rows, 100 + 2 * cols, dst=dst.byte_offset, src=src.byte_offset, cols=cols)

    @override
    def rms_norm(
        self, dst: CpuStorage, src: CpuStorage, weight: CpuStorage, /, *, rows: int, cols: int, eps: float
    ) -> None:
        kernel("norms.rms_norm", dtype=NAMES[dst.dtype]).run(
            rows, 60 + cols / 2, dst=dst.byte_offset, src=src.byte_offset, weight=weight.byte_offset, cols=cols, eps=eps
        )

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
        kernel("norms.layer_norm", dtype=NAMES[dst.dtype]).run(
            rows,
            100 + cols,
            dst=dst.byte_offset,
            src=src.byte_offset,
            weight=weight.byte_offset,
            bias=bias.byte_offset,
            cols=cols,
            eps=eps,
            remove_mean=remove_mean,
        )
