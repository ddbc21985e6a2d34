"""softmax and the norms."""

from typing_extensions import override

from xnpy.backends.cpu.launch import kernel_for
from xnpy.backends.cpu.memory import CpuStorage
from xnpy.core.accepting import accepts
from xnpy.core.backend import Backend
from xnpy.core.rules.parameters import FLOAT32_PARAMETERS


class NormOps(Backend[CpuStorage]):
    @override
    def softmax(self, dst: CpuStorage, src: CpuStorage, /, *, rows: int, cols: int) -> None:
        softmax = kernel_for("norms.softmax", dst.dtype)
        softmax.run(rows, 100 + 2 * cols, dst=dst.byte_offset, src=src.byte_offset, cols=cols)

    @override
    @accepts(options=[FLOAT32_PARAMETERS])
    def rms_norm(
        self, dst: CpuStorage, src: CpuStorage, weight: CpuStorage, /, *, rows: int, cols: int, eps: float
    ) -> None:
        kernel_for("norms.rms_norm", dst.dtype, weight.dtype).run(
            rows, 60 + cols / 2, dst=dst.byte_offset, src=src.byte_offset, weight=weight.byte_offset, cols=cols, eps=eps
        )

    @override
    @accepts(options=[FLOAT32_PARAMETERS])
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
        kernel_for("norms.layer_norm", dst.dtype, weight.dtype).run(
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
