"""softmax and the norms."""

from typing import Final

from typing_extensions import override

from xnpy.backends.cuda.memory import CudaOps, CudaStorage
from xnpy.backends.cuda.rows import instance_and_grid, row_template

_SOFTMAX: Final = row_template("norms.cu", "softmax")
_RMS_NORM: Final = row_template("norms.cu", "rms_norm")
_LAYER_NORM: Final = row_template("norms.cu", "layer_norm")


class NormOps(CudaOps):
    @override
    def softmax(self, dst: CudaStorage, src: CudaStorage, /, *, rows: int, cols: int) -> None:
        stream = self._stream
        instance, grid = instance_and_grid(stream.device, _SOFTMAX, dst, rows, cols)
        _SOFTMAX.launch(stream, instance, grid, dst=dst.byte_offset, src=src.byte_offset, rows=rows, cols=cols)

    @override
    def rms_norm(
        self, dst: CudaStorage, src: CudaStorage, weight: CudaStorage, /, *, rows: int, cols: int, eps: float
    ) -> None:
        stream = self._stream
        instance, grid = instance_and_grid(stream.device, _RMS_NORM, dst, rows, cols)
        _RMS_NORM.launch(
            stream,
            instance,
            grid,
            dst=dst.byte_offset,
            src=src.byte_offset,
            weight=weight.byte_offset,
            rows=rows,
            cols=cols,
            eps=eps,
        )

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
        stream = self._stream
        instance, grid = instance_and_grid(stream.device, _LAYER_NORM, dst, rows, cols)
        _LAYER_NORM.launch(
            stream,
            instance,
            grid,
            dst=dst.byte_offset,
            src=src.byte_offset,
            weight=weight.byte_offset,
            bias=bias.byte_offset,
            rows=rows,
            cols=cols,
            eps=eps,
            remove_mean=remove_mean,
        )
