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

_FEW_ROWS: Final = 8
"""With no more rows than this, unpacking a panel of the weight into scratch costs more than it saves."""
_FEW_COLUMNS: Final = 64
"""With no more rows of the weight than this, it is quicker to use rounded activations at once than to store them."""
_SMALL_PRODUCT: Final = 1 << 19
"""Up to this many multiply-adds, the tiled product's extra launch costs more than it saves."""
TILE_ROWS: Final = 128
"""The rows of activations in a tile: enough to repay unpacking a panel, and few enough to stay in the L2 cache."""


@functools.cache
def _kernel(name: str, format: QuantFormat, dtype: DType) -> Kernel:
    return Kernel(name, format=BLOCK_FORMATS[format], dtype=NAMES[dtype])


@functools.lru_cache(maxsize=CACHE_SIZE)
def _dots(format: QuantFormat, dtype: DType, m: int, n: int, k: int, threads: int) -> Callable[..., None]:
    lanes = selected().target.dot_lanes
    # Odd numbers of rows go as the next even one, which saves instances.
    height = 1 if m == 1 else min(m + m % 2, _FEW_ROWS)
    bands, vectors = -(-m // height), -(-n // lanes)
    # Threads that share a band of rows each round it, so it is shared only if there are too few bands.
    length, across = stretches(vectors, lanes * packed_bytes(format, k)) if bands < threads else (vectors, 1)
    dots = kernel("quantized_dots.dots", format=BLOCK_FORMATS[format], dtype=NAMES[dtype], height=height)
    cycles = (length * lanes * (height + 2) / 48 + height / 2) * k
    return dots.prepare(bands * across, cycles, length=length * lanes, m=m, n=n, k=k)


@functools.lru_cache(maxsize=CACHE_SIZE)
def _tiled(format: QuantFormat, dtype: DType, m: int, n: int, k: int, threads: int) -> Callable[..., None]:
    target = selected().target
    width = PANEL_VECTORS * target.dot_lanes
    across = -(-n // width)
    height = piece_size(m, TILE_ROWS, target.dot_rows, across)
    tiled = _kernel("quantized_tiles.tiled", format, dtype)
    return tiled.prepare(across * -(-m // height), width * (height + 4) * k / 48, height=height, m=m, n=n, k=k)


def fits_scratch(rows: int, k: int) -> bool:
    """Whether this many rows of rounded activations fit in the scratch of `quantized_dots.dots`."""
    return rows * k // ROUNDED_BLOCK * ROUNDED_BYTES <= SCRATCH_BYTES // 2


def rounded(backend: Backend[CpuStorage], src: CpuStorage, format: QuantFormat, count: int) -> CpuStorage:
    """The activations as the tiled kernel takes them."""
    blocks = count // ROUNDED_BLOCK
    codes = backend.alloc_uninit(uint8, count=blocks * ROUNDED_BYTES)
    _kernel("rounding.round_activations", format, src.dtype).run(blocks, 16, dst=codes.byte_offset, src=src.byte_offset)
    return codes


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
        is_thin = m <= _FEW_ROWS or n <= _FEW_COLUMNS or m * n * k <= _SMALL_PRODUCT
        if is_thin and fits_scratch(min(m, _FEW_ROWS), k):
            run = _dots(format, dst.dtype, m, n, k, pool.size)
            run(dst=dst.byte_offset, src=src.byte_offset, weight=weight.byte_offset)
            return
        codes, run = rounded(self, src, format, m * k), _tiled(format, dst.dtype, m, n, k, pool.size)
        run(dst=dst.byte_offset, rounded=codes.byte_offset, weight=weight.byte_offset)
