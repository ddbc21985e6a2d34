"""The block formats: packing, unpacking, and products with packed weights."""

from typing import Final

from typing_extensions import override

from xnpy.backends.bits import NAMES
from xnpy.backends.cuda.gemm import multiply
from xnpy.backends.cuda.launch import BLOCK, FLOATS, PACK_BYTES, Template, each, grid_for, grid_of
from xnpy.backends.cuda.memory import CudaOps, CudaStorage
from xnpy.core.defaults.view import View
from xnpy.core.dtypes import uint8
from xnpy.core.formats import BLOCK_FORMATS, QUANT_FORMATS, QuantFormat, packed_bytes

_QUANTIZE: Final = Template("quantized.cu", "quantize", each(QUANT_FORMATS, FLOATS), scope="Format")
_DEQUANTIZE: Final = Template("quantized.cu", "dequantize", each(QUANT_FORMATS, FLOATS), scope="Format")
_ROWS_PER_WARP: Final[dict[QuantFormat, tuple[int, ...]]] = {"q4_0": (2, 4, 8), "q8_0": (2, 4)}
"""The formats that `dots` takes, and its choices of rows. Eight of Q8_0 are slower than four.

Any other format is unpacked for cuBLAS, however few the rows of activations.
"""
_DOTS: Final = Template(
    "quantized.cu",
    "dots",
    [(format, dtype, str(rows)) for format, choices in _ROWS_PER_WARP.items() for dtype in FLOATS for rows in choices],
    scope="Format",
)

_FEW_ROWS: Final = 8
_PANEL_ELEMENTS: Final = 1 << 23
"""How much of a weight is unpacked for cuBLAS at a time: it should still be in L2 when cuBLAS reads it."""


class QuantizedOps(CudaOps):
    @override
    def quantize(self, dst: CudaStorage, src: CudaStorage, /, *, format: QuantFormat, count: int) -> None:
        _QUANTIZE.launch(
            self._stream,
            (format, NAMES[src.dtype]),
            grid_for(count),
            dst=dst.byte_offset,
            src=src.byte_offset,
            count=count,
        )

    @override
    def dequantize(self, dst: CudaStorage, src: CudaStorage, /, *, format: QuantFormat, count: int) -> None:
        grid = grid_for(count * dst.dtype.itemsize // PACK_BYTES)
        _DEQUANTIZE.launch(
            self._stream, (format, NAMES[dst.dtype]), grid, dst=dst.byte_offset, src=src.byte_offset, count=count
        )

    @override
    def quantized_gemm(
        self, dst: CudaStorage, src: CudaStorage, weight: CudaStorage, /, *, format: QuantFormat, m: int, n: int, k: int
    ) -> None:
        stream, dtype = self._stream, NAMES[dst.dtype]
        if m <= _FEW_ROWS and format in _ROWS_PER_WARP:
            if weight.byte_offset % 2:
                odd, weight = weight, self.alloc_uninit(uint8, count=packed_bytes(format, n * k))
                self.copy(weight, odd, count=weight.length)
            # A warp has 8,192 values in flight, from as many rows as that takes.
            rows = 2 if k > 2048 else 4 if k > 1024 else _ROWS_PER_WARP[format][-1]
            _DOTS.launch(
                stream,
                (format, dtype, str(rows)),
                grid_of(m * -(-n // (rows * BLOCK // 32))),
                dst=dst.byte_offset,
                src=src.byte_offset,
                weight=weight.byte_offset,
                m=m,
                n=n,
                blocks=k // BLOCK_FORMATS[format].block_values,
                is_settled=stream.is_settled(weight),
            )
            return
        x, result = View.dense(self, src, 1, m, k), View.dense(self, dst, 1, m, n)
        step = min(n, max(_PANEL_ELEMENTS // k & -8, 8))
        panel = self.alloc_uninit(dst.dtype, count=step * k)
        for start in range(0, n, step):
            rows = min(step, n - start)
            packed = self.slice(weight, offset=packed_bytes(format, start * k), count=packed_bytes(format, rows * k))
            self.dequantize(panel, packed, format=format, count=rows * k)
            multiply(self, result.narrow(2, start, rows), x, View.dense(self, panel, 1, rows, k).permute(0, 2, 1))
