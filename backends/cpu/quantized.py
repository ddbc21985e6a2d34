"""Q4_0 and Q8_0."""

from typing import Final

import numpy as np
from typing_extensions import override

from xnpy.backends.bits import NAMES
from xnpy.backends.cpu.gemm import stretches, tile_shape
from xnpy.backends.cpu.launch import kernel_of_kind
from xnpy.backends.cpu.memory import CpuStorage
from xnpy.core.backend import Backend
from xnpy.core.formats import BLOCK_FORMATS, QuantFormat, packed_bytes
from xnpy.kernels.cpu.target import LANES, SCRATCH_BYTES

_FEW_ROWS: Final = 8


# Every float16 as a float32. Looking a scale up leaves the vector units to the codes.
with np.errstate(invalid="ignore"):
    _HALVES: Final = np.arange(1 << 16, dtype=np.uint16).view(np.float16).astype(np.float32)
_HALVES_ADDRESS: Final = _HALVES.ctypes.data


class QuantizedOps(Backend[CpuStorage]):
    @override
    def quantize(self, dst: CpuStorage, src: CpuStorage, /, *, format: QuantFormat, count: int) -> None:
        kernel = kernel_of_kind("quantized.quantize", format, "uint8", NAMES[src.dtype])
        kernel.run(count // BLOCK_FORMATS[format].block_values, 60, dst.byte_offset, src.byte_offset)

    @override
    def dequantize(self, dst: CpuStorage, src: CpuStorage, /, *, format: QuantFormat, count: int) -> None:
        kernel = kernel_of_kind("quantized.dequantize", format, NAMES[dst.dtype], "uint8")
        kernel.run(count // BLOCK_FORMATS[format].block_values, 12, dst.byte_offset, src.byte_offset)

    @override
    def quantized_gemm(
        self, dst: CpuStorage, src: CpuStorage, weight: CpuStorage, /, *, format: QuantFormat, m: int, n: int, k: int
    ) -> None:
        dtype, addresses = NAMES[dst.dtype], (dst.byte_offset, src.byte_offset, weight.byte_offset)
        # The rounded activations take three bytes of scratch each.
        if m <= _FEW_ROWS and 3 * m * k <= SCRATCH_BYTES:
            kernel = kernel_of_kind("quantized.dots", format, dtype, dtype, "uint8", "float32", int, int, int, int)
            length, items = stretches(n, packed_bytes(format, k))
            # A local name keeps the table alive if Python exits while a daemon thread is in the kernel.
            _table, halves = _HALVES, _HALVES_ADDRESS
            kernel.run(items, length * m * k / 8, *addresses, halves, length, m, n, k)
        else:
            height, width, tiles = tile_shape(1, n, m)
            kernel = kernel_of_kind("quantized.tiled", format, dtype, dtype, "uint8", *[int] * 5)
            kernel.run(tiles, height * width * k / LANES, *addresses, height, width, m, n, k)
