"""The block formats, written apart from the records and defaults in core so that a mistake there shows."""

import math
import struct
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from xnpy.conformance.reference.arrays import first
from xnpy.conformance.tolerance import Expected, any_order_roundings, unit
from xnpy.core.dtypes import Array, DType

__all__ = ["dequantize", "quantize", "quantized_gemm"]


def _in_steps(block: Array, scale: np.float32) -> Array:
    return block * (np.float32(1) / scale if scale else np.float32(0))


def _pack_q4_0(block: Array) -> bytes:
    scale = np.float32(max(block.tolist(), key=abs)) / np.float32(-8)
    codes = [min(15, math.trunc(value)) for value in (_in_steps(block, scale) + np.float32(8.5)).tolist()]
    return np.float16(scale).tobytes() + bytes(codes[j] + 16 * codes[j + 16] for j in range(16))


def _pack_q8_0(block: Array) -> bytes:
    scale = abs(np.float32(max(block.tolist(), key=abs))) / np.float32(127)
    codes = [int(math.copysign(math.floor(abs(value) + 0.5), value)) for value in _in_steps(block, scale).tolist()]
    return np.float16(scale).tobytes() + struct.pack("32b", *codes)


def _scales(blocks: Array) -> Array:
    return np.ascontiguousarray(blocks[:, :2], np.uint8).view("<f2").astype(np.float64)


def _unpack_q4_0(blocks: Array) -> Array:
    body = blocks[:, 2:]
    return np.ravel((np.hstack([body % 16, body // 16]) - 8) * _scales(blocks))


def _unpack_q8_0(blocks: Array) -> Array:
    body = blocks[:, 2:]
    return np.ravel(np.where(body < 128, body, body - 256) * _scales(blocks))


class _Format(NamedTuple):
    block_values: int
    block_bytes: int
    pack: Callable[[Array], bytes]
    unpack: Callable[[Array], Array]


_FORMATS = {"q4_0": _Format(32, 18, _pack_q4_0, _unpack_q4_0), "q8_0": _Format(32, 34, _pack_q8_0, _unpack_q8_0)}


def _unpack(packed: Array, format: str, count: int) -> Array:
    block_values, block_bytes, _, unpack = _FORMATS[format]
    return unpack(first(packed, count // block_values, block_bytes))


def quantize(dtype: DType, dst: Array, src: Array, *, format: str, count: int) -> Expected:
    block_values, _, pack, _ = _FORMATS[format]
    packed = b"".join(map(pack, first(src, count // block_values, block_values).astype(np.float32)))
    return Expected(np.array(list(packed), np.int64))


def dequantize(dtype: DType, dst: Array, src: Array, *, format: str, count: int) -> Expected:
    return Expected(_unpack(src, format, count), 0.0)


def quantized_gemm(
    dtype: DType, dst: Array, src: Array, weight: Array, *, format: str, m: int, n: int, k: int
) -> Expected:
    x, w = first(src, m, k), _unpack(weight, format, n * k).reshape(n, k)
    # Rounding to int8 moves each activation to its nearest Q8_0 step, and the step may be stored as a float16.
    blocks = x.reshape(m, k // 32, 32)
    step = np.abs(blocks).max(axis=2, initial=0, keepdims=True) / 127
    moved = np.where(step > 0, np.abs(np.rint(blocks / step) * step - blocks), 0).reshape(m, k)
    error = moved + (np.abs(x) + moved) * (2.0**-11 + unit(dtype) * any_order_roundings(k))
    return Expected(x @ w.T, error @ np.abs(w).T)
