"""Q4_0 and Q8_0."""

from typing import Final

from typing_extensions import override

from xnpy.backends.bits import NAMES
from xnpy.backends.cuda.gemm import multiply
from xnpy.backends.cuda.launch import BLOCK, FLOATS, PACK_BYTES, Template, blocks_for, each
from xnpy.backends.cuda.memory import CudaOps, CudaStorage
from xnpy.core.defaults.view import View
from xnpy.core.dtypes import uint8
from xnpy.core.formats import BLOCK_FORMATS, QUANT_FORMATS, QuantFormat, packed_bytes

_QUANTIZE: Final = Template("quantized.cu", "quantize", "3q", each(QUANT_FORMATS, FLOATS), enum="Format")
_DEQUANTIZE: Final = Template("quantized.cu", "dequantize", "3q", each(QUANT_FORMATS, FLOATS), enum="Format")
_DOTS: Final = Template(
    "quantized.cu", "dots", "7q", each(QUANT_FORMATS, FLOATS, ["2", "4"]) + each(["q4_0"], FLOATS, ["8"]), enum="Format"
)

_FEW_ROWS: Final = 8
_PANEL_ELEMENTS: Final = 1 << 23
"""How much of a weight is unpacked for cuBLAS at a time: it should still be in L2 when cuBLAS reads it."""


class QuantizedOps(CudaOps):
    @override
    def quantize(self, dst: CudaStorage, src: CudaStorage, /, *, format: QuantFormat, count: int) -> None:
        _QUANTIZE.launch(
            self._stream, (format, NAMES[src.dtype]), blocks_for(count), dst.byte_offset, src.byte_offset, count
        )

    @override
    def dequantize(self, dst: CudaStorage, src: CudaStorage, /, *, format: QuantFormat, count: int) -> None:
        blocks = blocks_for(count * dst.dtype.itemsize // PACK_BYTES)
        _DEQUANTIZE.launch(self._stream, (format, NAMES[dst.dtype]), blocks, dst.byte_offset, src.byte_offset, count)

    @override
    def quantized_gemm(
        self, dst: CudaStorage, src: CudaStorage, weight: CudaStorage, /, *, format: QuantFormat, m: int, n: int, k: int
    ) -> None:
        stream, dtype = self._stream, NAMES[dst.dtype]
        if m <= _FEW_ROWS:
            if weight.byte_offset % 2:
                odd, weight = weight, self.alloc_uninit(uint8, count=packed_bytes(format, n * k))
                self.copy(weight, odd, count=weight.length)
            arguments = (
                dst.byte_offset,
                src.byte_offset,
                weight.byte_offset,
                m,
                n,
                k // BLOCK_FORMATS[format].block_values,
            )
            # A warp has 8,192 values in flight, from as many rows as that takes. Eight of Q8_0 are slower than four.
            rows = 2 if k > 2048 else 4 if k > 1024 or format == "q8_0" else 8
            blocks = m * -(-n // (rows * BLOCK // 32))
            _DOTS.launch(stream, (format, dtype, str(rows)), blocks, *arguments, stream.is_settled(weight))
            return
        x, result = View.dense(self, src, 1, m, k), View.dense(self, dst, 1, m, n)
        step = min(n, max(_PANEL_ELEMENTS // k & -8, 8))
        panel = self.alloc_uninit(dst.dtype, count=step * k)
        for start in range(0, n, step):
            rows = min(step, n - start)
            packed = self.slice(weight, offset=packed_bytes(format, start * k), count=packed_bytes(format, rows * k))
            self.dequantize(panel, packed, format=format, count=rows * k)
            multiply(self, result.narrow(2, start, rows), x, View.dense(self, panel, 1, rows, k).permute(0, 2, 1))
