"""softmax and the norms."""

from typing import Final

from typing_extensions import override

from xnpy.backends.cuda.launch import FLOATS, OR_WIDER
from xnpy.backends.cuda.memory import CudaOps, CudaStorage
from xnpy.backends.cuda.rows import instance_and_grid, row_template
from xnpy.core.accepting import accepts
from xnpy.core.rules.parameters import FLOAT32_PARAMETERS

_SOFTMAX: Final = row_template("norms.cu", "softmax", FLOATS)
_RMS_NORM: Final = row_template("norms.cu", "rms_norm", OR_WIDER)
_LAYER_NORM: Final = row_template("norms.cu", "layer_norm", OR_WIDER)


class NormOps(CudaOps):
    @override
    def softmax(self, dst: CudaStorage, src: CudaStorage, /, *, rows: int, cols: int) -> None:
        stream = self._stream
        instance, grid = instance_and_grid(stream.device, _SOFTMAX, dst, rows, cols)
        _SOFTMAX.launch(stream, instance, grid, dst=dst.byte_offset, src=src.byte_offset, rows=rows, cols=cols)

    @override
    @accepts(options=[FLOAT32_PARAMETERS])
    def rms_norm(
        self, dst: CudaStorage, src: CudaStorage, weight: CudaStorage, /, *, rows: int, cols: int, eps: float
    ) -> None:
        stream = self._stream
        instance, grid = instance_and_grid(stream.device, _RMS_NORM, dst, rows, cols, weight.dtype)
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
    @accepts(options=[FLOAT32_PARAMETERS])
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
        instance, grid = instance_and_grid(stream.device, _LAYER_NORM, dst, rows, cols, weight.dtype)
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
