"""softmax and the norms."""

from typing import Final

from typing_extensions import override

from xnpy.backends.bits import NAMES
from xnpy.backends.cuda.launch import BOTH, FLOATS, Template, each, row_threads, windows_per_row
from xnpy.backends.cuda.memory import CudaOps, CudaStorage
from xnpy.backends.cuda.stream import Stream

_SOFTMAX: Final = Template("norms.cu", "softmax", "4q", each(FLOATS, BOTH))
_RMS_NORM: Final = Template("norms.cu", "rms_norm", "5qd", each(FLOATS, BOTH))
_LAYER_NORM: Final = Template("norms.cu", "layer_norm", "6qdq", each(FLOATS, BOTH))

_RESIDENT_WINDOWS: Final = 4
_MOST_THREADS: Final = 1024


def _launch(stream: Stream, template: Template, dst: CudaStorage, rows: int, cols: int, *arguments: float) -> None:
    threads = -(-windows_per_row(dst.byte_offset, dst.dtype.itemsize, cols, cols) // _RESIDENT_WINDOWS)
    width, height = row_threads(min(threads, _MOST_THREADS))
    instance = NAMES[dst.dtype], threads <= _MOST_THREADS
    template.launch(stream, instance, -(-rows // height), dst.byte_offset, *arguments, width=width, height=height)


class NormOps(CudaOps):
    @override
    def softmax(self, dst: CudaStorage, src: CudaStorage, /, *, rows: int, cols: int) -> None:
        _launch(self._stream, _SOFTMAX, dst, rows, cols, src.byte_offset, rows, cols)

    @override
    def rms_norm(
        self, dst: CudaStorage, src: CudaStorage, weight: CudaStorage, /, *, rows: int, cols: int, eps: float
    ) -> None:
        _launch(self._stream, _RMS_NORM, dst, rows, cols, src.byte_offset, weight.byte_offset, rows, cols, eps)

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
        _launch(self._stream, _LAYER_NORM, dst, rows, cols, *sources, rows, cols, eps, remove_mean)
