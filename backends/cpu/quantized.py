"""Quantizing, and products with a quantized weight."""

import functools
from collections.abc import Callable
from typing import Final

from typing_extensions import override

from xnpy.backends.bits import NAMES
from xnpy.backends.cpu.gemm import stretches
from xnpy.backends.cpu.launch import Kernel, kernel, piece_size
from xnpy.backends.cpu.memory import CpuStorage
from xnpy.backends.cpu.selection import selected
from xnpy.backends.cpu.threads import pool
from xnpy.core.backend import Backend
from xnpy.core.dtypes import DType, uint8
from xnpy.core.formats import BLOCK_FORMATS, QuantFormat, packed_bytes
from xnpy.core.layout import CACHE_SIZE
from xnpy.kernels.cpu.target import PANEL_VECTORS, ROUNDED_BLOCK, ROUNDED_BYTES, SCRATCH_BYTES

_FEW_ROWS: Final = 4
"""With no more rows than this, unpacking a panel of the weight into scratch costs more than it saves."""
_SMALL_PRODUCT: Final = 1 << 19
"""In multiply-adds. Up to here, the tiled product's extra launch costs more than it saves."""
_TILE_ROWS: Final = 128
"""Enough to make up for unpacking a panel, and few enough to stay in the L2 cache."""


@functools.cache
def _kernel(name: str, format: QuantFormat, dtype: DType) -> Kernel:
    return Kernel(name, format=BLOCK_FORMATS[format], dtype=NAMES[dtype])


@functools.lru_cache(maxsize=CACHE_SIZE)
def _dots(format: QuantFormat, dtype: DType, m: int, n: int, k: int, threads: int) -> Callable[..., None]:
    lanes = selected().target.dot_lanes
    vectors, items = stretches(-(-n // lanes), lanes * packed_bytes(format, k))
    # Three rows go as four, which saves an instance.
    height = m if m <= 2 else _FEW_ROWS
    dots = kernel("quantized_dots.dots", format=BLOCK_FORMATS[format], dtype=NAMES[dtype], height=height)
    return dots.prepare(items, vectors * lanes * (m + 1) * k / 16, length=vectors * lanes, m=m, n=n, k=k)


@functools.lru_cache(maxsize=CACHE_SIZE)
def _tiled(format: QuantFormat, dtype: DType, m: int, n: int, k: int, threads: int) -> Callable[..., None]:
    target = selected().target
    width = PANEL_VECTORS * target.dot_lanes
    across = -(-n // width)
    height = piece_size(m, _TILE_ROWS, target.dot_rows, across)
    tiled = _kernel("quantized_tiles.tiled", format, dtype)
    return tiled.prepare(across * -(-m // height), width * (height + 4) * k / 48, height=height, m=m, n=n, k=k)


class QuantizedOps(Backend[CpuStorage]):
    @override
    def quantize(self, dst: CpuStorage, src: CpuStorage, /, *, format: QuantFormat, count: int) -> None:
        values = BLOCK_FORMATS[format].block_values
        _kernel("quantized.quantize", format, src.dtype).run(
            count // values, 2 * values, dst=dst.byte_offset, src=src.byte_offset
        )

    @override
    def dequantize(self, dst: CpuStorage, src: CpuStorage, /, *, format: QuantFormat, count: int) -> None:
        values, dequantize = BLOCK_FORMATS[format].block_values, _kernel("quantized.dequantize", format, dst.dtype)
        dequantize.run(count // values, 0.375 * values, dst=dst.byte_offset, src=src.byte_offset)

    @override
    def quantized_gemm(
        self, dst: CpuStorage, src: CpuStorage, weight: CpuStorage, /, *, format: QuantFormat, m: int, n: int, k: int
    ) -> None:
        blocks = m * k // ROUNDED_BLOCK
        if (m <= _FEW_ROWS or m * n * k <= _SMALL_PRODUCT) and blocks * ROUNDED_BYTES <= SCRATCH_BYTES // 2:
            run = _dots(format, dst.dtype, m, n, k, pool.size)
            run(dst=dst.byte_offset, src=src.byte_offset, weight=weight.byte_offset)
            return
        rounded = self.alloc_uninit(uint8, count=blocks * ROUNDED_BYTES)
        round_activations = _kernel("rounding.round_activations", format, src.dtype)
        round_activations.run(blocks, 16, dst=rounded.byte_offset, src=src.byte_offset)
        run = _tiled(format, dst.dtype, m, n, k, pool.size)
        run(dst=dst.byte_offset, rounded=rounded.byte_offset, weight=weight.byte_offset)
