"""softmax and the norms."""

from typing import Final

from typing_extensions import override

from xnpy.backends.cuda.memory import CudaOps, CudaStorage
from xnpy.backends.cuda.rows import launch_rows, row_template

_SOFTMAX: Final = row_template("norms.cu", "softmax", "4q")
_RMS_NORM: Final = row_template("norms.cu", "rms_norm", "5qd")
_LAYER_NORM: Final = row_template("norms.cu", "layer_norm", "6qdq")


class NormOps(CudaOps):
    @override
    def softmax(self, dst: CudaStorage, src: CudaStorage, /, *, rows: int, cols: int) -> None:
        launch_rows(self._stream, _SOFTMAX, dst, rows, cols, src.byte_offset, rows, cols)

    @override
    def rms_norm(
        self, dst: CudaStorage, src: CudaStorage, weight: CudaStorage, /, *, rows: int, cols: int, eps: float
    ) -> None:
        launch_rows(self._stream, _RMS_NORM, dst, rows, cols, src.byte_offset, weight.byte_offset, rows, cols, eps)

    @override
    def layer_norm(
        self,
        dst: CudaStorage,
        src: CudaStorage,
        weight: CudaStorage,
        bias: CudaStorage,
        /,
        *,
        rows: int,
        cols: int,
        eps: float,
        remove_mean: bool = True,
    ) -> None:
        sources = src.byte_offset, weight.byte_offset, bias.byte_offset
        launch_rows(self._stream, _LAYER_NORM, dst, rows, cols, *sources, rows, cols, eps, remove_mean)
