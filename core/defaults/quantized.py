"""GGUF's Q4_0 and Q8_0 blocks: a float16 scale, then 32 codes."""

import functools

import numpy as np

from xnpy.core.defaults.through_host import fetch, warn_once
from xnpy.core.defaults.view import AnyBackend, View, pieces
from xnpy.core.dtypes import Array, float32, int64
from xnpy.core.kinds import BLOCK_BYTES, BLOCK_VALUES, QuantFormat
from xnpy.core.storage import Storage


def quantize(backend: AnyBackend, dst: Storage, src: Storage, *, format: QuantFormat, count: int) -> None:
    warn_once(backend, "quantize")
    with np.errstate(all="ignore"):
        x = fetch(backend, src, count // BLOCK_VALUES, BLOCK_VALUES).astype(np.float32)
        peak = np.take_along_axis(x, np.abs(x).argmax(axis=1, keepdims=True), axis=1)
        scale = peak / -8 if format == "q4_0" else np.abs(peak) / 127
        scaled = x * np.where(scale == 0, 0, 1 / scale)
        if format == "q4_0":
            nibbles = np.minimum(scaled + 8.5, 15).astype(np.uint8) & 15
            codes = nibbles[:, :16] | nibbles[:, 16:] << 4
        else:
            codes = np.trunc(scaled + np.copysign(np.float64(0.5), scaled)).astype(np.int8).view(np.uint8)
        backend.upload(dst, np.hstack([scale.astype("<f2").view(np.uint8), codes]))


@functools.cache
def _every_float16() -> Array:
    with np.errstate(invalid="ignore"):
        return np.arange(1 << 16, dtype=np.uint16).view(np.float16).astype(np.float32)


def _unpack(blocks: View, format: QuantFormat) -> View:
    """(blocks, bytes) of uint8 as (blocks, 32) of float32, by table lookups, as the protocol has no bit operations."""
    backend, count, byte = blocks.backend, blocks.shape[0], np.arange(256)
    scale_bits = blocks.narrow(1, 0, 1).astype(int64) + blocks.narrow(1, 1, 1).astype(int64) * 256
    scales = View.of(backend, _every_float16()).take(0, scale_bits)
    tables = [(byte & 15) - 8, (byte >> 4) - 8] if format == "q4_0" else [byte.astype(np.int8)]
    codes = View.of(backend, np.array(tables, np.float32)).take(1, blocks.narrow(1, 2, BLOCK_BYTES[format] - 2))
    return codes.permute(1, 0, 2).reshape(count, BLOCK_VALUES) * scales


def dequantize(backend: AnyBackend, dst: Storage, src: Storage, *, format: QuantFormat, count: int) -> None:
    total = count // BLOCK_VALUES
    values, blocks = View.dense(backend, dst, total, BLOCK_VALUES), View.dense(backend, src, total, BLOCK_BYTES[format])
    for start, size in pieces(total, BLOCK_VALUES):
        values.narrow(0, start, size).assign(_unpack(blocks.narrow(0, start, size), format))


def quantized_gemm(
    backend: AnyBackend, dst: Storage, src: Storage, weight: Storage, *, format: QuantFormat, m: int, n: int, k: int
) -> None:
    x, result = View.dense(backend, src, 1, m, k).widened(), View.dense(backend, dst, 1, m, n)
    packed = View.dense(backend, weight, n, k // BLOCK_VALUES * BLOCK_BYTES[format])
    for start, rows in pieces(n, k):
        panel = x.new((1, rows, k), float32)
        backend.dequantize(
            panel.storage, packed.narrow(0, start, rows).contiguous().storage, format=format, count=rows * k
        )
        result.narrow(2, start, rows).assign(x @ panel.astype(x.dtype).permute(0, 2, 1))
