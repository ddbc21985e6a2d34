"""GGUF's block formats. Each has a packer, which runs on the host, and an unpacker, which runs on the backend."""

import functools
from collections.abc import Callable
from typing import Final

import numpy as np

from xnpy.core.defaults.through_host import fetch, warn_once
from xnpy.core.defaults.view import View, pieces
from xnpy.core.dtypes import Array, float32, int64
from xnpy.core.formats import BLOCK_FORMATS, QuantFormat, packed_bytes
from xnpy.core.storage import AnyBackend, Storage

_EVERY_BYTE: Final = np.arange(256)


def _peaks(x: Array) -> Array:
    """The first value of largest magnitude in each block."""
    return np.take_along_axis(x, np.abs(x).argmax(axis=1, keepdims=True), axis=1)


def _in_steps(x: Array, scale: Array) -> Array:
    return x * np.where(scale == 0, 0, 1 / scale)


def _pack_q4_0(x: Array) -> Array:
    scale = _peaks(x) / -8
    nibbles = np.minimum(_in_steps(x, scale) + 8.5, 15).astype(np.uint8) & 15
    return np.hstack([scale.astype("<f2").view(np.uint8), nibbles[:, :16] | nibbles[:, 16:] << 4])


def _pack_q8_0(x: Array) -> Array:
    scale = np.abs(_peaks(x)) / 127
    steps = _in_steps(x, scale)
    codes = np.trunc(steps + np.copysign(np.float64(0.5), steps)).astype(np.int8)
    return np.hstack([scale.astype("<f2").view(np.uint8), codes.view(np.uint8)])


@functools.cache
def _every_float16() -> Array:
    with np.errstate(invalid="ignore"):
        return np.arange(1 << 16, dtype=np.uint16).view(np.float16).astype(np.float32)


def _float16_at(blocks: View, offset: int) -> View:
    bits = blocks.narrow(1, offset, 1).astype(int64) + blocks.narrow(1, offset + 1, 1).astype(int64) * 256
    return View.of(blocks.backend, _every_float16()).take(0, bits)


def _looked_up(codes: View, *tables: Array) -> View:
    """Each block's bytes as the first table reads them, then as the next does. The protocol has no bit operations."""
    count, width = codes.shape
    found = View.of(codes.backend, np.array(tables, np.float32)).take(1, codes)
    return found.permute(1, 0, 2).reshape(count, len(tables) * width)


def _unpack_q4_0(blocks: View) -> View:
    return _looked_up(blocks.narrow(1, 2, 16), (_EVERY_BYTE & 15) - 8, (_EVERY_BYTE >> 4) - 8) * _float16_at(blocks, 0)


def _unpack_q8_0(blocks: View) -> View:
    return _looked_up(blocks.narrow(1, 2, 32), _EVERY_BYTE.astype(np.int8)) * _float16_at(blocks, 0)


_PACKERS: Final[dict[QuantFormat, Callable[[Array], Array]]] = {"q4_0": _pack_q4_0, "q8_0": _pack_q8_0}
"""From (blocks, values) of float32 to (blocks, bytes) of uint8."""

_UNPACKERS: Final[dict[QuantFormat, Callable[[View], View]]] = {"q4_0": _unpack_q4_0, "q8_0": _unpack_q8_0}
"""From (blocks, bytes) of uint8 to (blocks, values) of float32."""


def quantize(backend: AnyBackend, dst: Storage, src: Storage, *, format: QuantFormat, count: int) -> None:
    warn_once(backend, "quantize")
    block_values = BLOCK_FORMATS[format].block_values
    with np.errstate(all="ignore"):
        x = fetch(backend, src, count // block_values, block_values).astype(np.float32)
        backend.upload(dst, _PACKERS[format](x))


def dequantize(backend: AnyBackend, dst: Storage, src: Storage, *, format: QuantFormat, count: int) -> None:
    record, unpack = BLOCK_FORMATS[format], _UNPACKERS[format]
    total = count // record.block_values
    values = View.dense(backend, dst, total, record.block_values)
    blocks = View.dense(backend, src, total, record.block_bytes)
    for start, size in pieces(total, record.block_values):
        values.narrow(0, start, size).assign(unpack(blocks.narrow(0, start, size)))


def quantized_gemm(
    backend: AnyBackend, dst: Storage, src: Storage, weight: Storage, *, format: QuantFormat, m: int, n: int, k: int
) -> None:
    x, result = View.dense(backend, src, 1, m, k).widened(), View.dense(backend, dst, 1, m, n)
    packed = View.dense(backend, weight, n, packed_bytes(format, k))
    for start, rows in pieces(n, k):
        panel = x.new((1, rows, k), float32)
        backend.dequantize(
            panel.storage, packed.narrow(0, start, rows).contiguous().storage, format=format, count=rows * k
        )
        result.narrow(2, start, rows).assign(x @ panel.astype(x.dtype).permute(0, 2, 1))
