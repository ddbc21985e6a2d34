"""Q4_0 and Q8_0, a block at a time."""

import math
import struct

import numpy as np

from xnpy.conformance.reference.arrays import first
from xnpy.conformance.tolerance import Expected, any_order_roundings, unit
from xnpy.core.dtypes import Array, DType

__all__ = ["dequantize", "quantize", "quantized_gemm"]


def _pack(block: Array, format: str) -> bytes:
    peak = np.float32(max(block.tolist(), key=abs))
    scale = peak / np.float32(-8) if format == "q4_0" else abs(peak) / np.float32(127)
    scaled = block * (np.float32(1) / scale if scale else np.float32(0))
    if format == "q4_0":
        codes = [min(15, math.trunc(value)) for value in (scaled + np.float32(8.5)).tolist()]
        return np.float16(scale).tobytes() + bytes(codes[j] + 16 * codes[j + 16] for j in range(16))
    codes = [int(math.copysign(math.floor(abs(value) + 0.5), value)) for value in scaled.tolist()]
    return np.float16(scale).tobytes() + struct.pack("32b", *codes)


def _unpack(packed: Array, format: str, count: int) -> Array:
    blocks = first(packed, count // 32, 18 if format == "q4_0" else 34)
    scales = np.ascontiguousarray(blocks[:, :2], np.uint8).view("<f2").astype(np.float64)
    body = blocks[:, 2:]
    codes = np.hstack([body % 16, body // 16]) - 8 if format == "q4_0" else np.where(body < 128, body, body - 256)
    return np.ravel(codes * scales)


def quantize(dtype: DType, dst: Array, src: Array, *, format: str, count: int) -> Expected:
    packed = b"".join(_pack(block, format) for block in first(src, count // 32, 32).astype(np.float32))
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
