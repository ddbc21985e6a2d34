"""Quantizing, and products with a quantized weight."""

import functools
from typing import Final

import numpy as np
from typing_extensions import override

from xnpy.backends.bits import NAMES
from xnpy.backends.cpu.gemm import stretches, tile_shape
from xnpy.backends.cpu.launch import Kernel
from xnpy.backends.cpu.memory import CpuStorage
from xnpy.core.backend import Backend
from xnpy.core.dtypes import DType
from xnpy.core.formats import BLOCK_FORMATS, QuantFormat, packed_bytes
from xnpy.kernels.cpu.target import LANES, SCRATCH_BYTES

_FEW_ROWS: Final = 8


# Every float16 as a float32. Looking a scale up leaves the vector units to the codes.
with np.errstate(invalid="ignore"):
    _HALVES: Final = np.arange(1 << 16, dtype=np.uint16).view(np.float16).astype(np.float32)
_HALVES_ADDRESS: Final = _HALVES.ctypes.data


@functools.cache
def _kernel(name: str, format: QuantFormat, dtype: DType) -> Kernel:
    return Kernel(f"quantized.{name}", format=BLOCK_FORMATS[format], dtype=NAMES[dtype])


class QuantizedOps(Backend[CpuStorage]):
    @override
    def quantize(self, dst: CpuStorage, src: CpuStorage, /, *, format: QuantFormat, count: int) -> None:
        values = BLOCK_FORMATS[format].block_values
        _kernel("quantize", format, src.dtype).run(
            count // values, 2 * values, dst=dst.byte_offset, src=src.byte_offset
        )

    @override
    def dequantize(self, dst: CpuStorage, src: CpuStorage, /, *, format: QuantFormat, count: int) -> None:
        values, dequantize = BLOCK_FORMATS[format].block_values, _kernel("dequantize", format, dst.dtype)
        dequantize.run(count // values, 0.375 * values, dst=dst.byte_offset, src=src.byte_offset)

    @override
    def quantized_gemm(
        self, dst: CpuStorage, src: CpuStorage, weight: CpuStorage, /, *, format: QuantFormat, m: int, n: int, k: int
    ) -> None:
        # The rounded activations take three bytes of scratch each.
        if m <= _FEW_ROWS and 3 * m * k <= SCRATCH_BYTES:
            length, items = stretches(n, packed_bytes(format, k))
            # A local name keeps the table alive if Python exits while a daemon thread is in the kernel.
            _table, halves = _HALVES, _HALVES_ADDRESS
            _kernel("dots", format, dst.dtype).run(
                items,
                length * m * k / 8,
                dst=dst.byte_offset,
                src=src.byte_offset,
                weight=weight.byte_offset,
                halves=halves,
                length=length,
                m=m,
                n=n,
                k=k,
            )
        else:
            height, width, tiles = tile_shape(1, n, m)
            _kernel("tiled", format, dst.dtype).run(
                tiles,
                height * width * k / LANES,
                dst=dst.byte_offset,
                src=src.byte_offset,
                weight=weight.byte_offset,
                height=height,
                width=width,
                m=m,
                n=n,
                k=k,
            )
