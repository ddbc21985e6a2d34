"""The quantized ops."""

import numpy as np

from xnpy.conformance.reference.arrays import first
from xnpy.conformance.reference.blocks import FORMATS, PACKERS
from xnpy.conformance.tolerance import Expected, any_order_roundings, round_to, unit
from xnpy.core.dtypes import Array, DType, float32

__all__ = ["dequantize", "quantize", "quantized_gemm"]


def _unpack(packed: Array, format: str, rows: int, cols: int) -> tuple[Array, Array]:
    """The values, which are float32 ones, and the part of each that is its code times its scale."""
    block_values, block_bytes, terms = FORMATS[format]
    scaled, added = terms(first(packed, rows * cols // block_values, block_bytes), np.arange(block_values))
    return round_to(scaled + added, float32).reshape(rows, cols), scaled.reshape(rows, cols)


def quantize(dtype: DType, dst: Array, src: Array, *, format: str, count: int) -> Expected:
    packed = b"".join(map(PACKERS[format], first(src, count // 32, 32).astype(np.float32)))
    return Expected(np.array(list(packed), np.int64))


def dequantize(dtype: DType, dst: Array, src: Array, *, format: str, count: int) -> Expected:
    return Expected(_unpack(src, format, 1, count)[0].ravel(), 0.0)


def _moved_by_rounding(x: Array, block: int) -> Array:
    """How far each activation is from its nearest int8 step, in blocks of this length."""
    blocks = x.reshape(x.size // block, block)
    step = np.abs(blocks).max(axis=1, keepdims=True) / 127
    return np.where(step > 0, np.abs(np.rint(blocks / step) * step - blocks), 0).reshape(x.shape)


def quantized_gemm(
    dtype: DType, dst: Array, src: Array, weight: Array, *, format: str, m: int, n: int, k: int
) -> Expected:
    x, (w, scaled) = first(src, m, k), _unpack(weight, format, n, k)
    moved = np.max([_moved_by_rounding(x, block) for block in (32, 256) if k % block == 0], axis=0)
    # A backend may multiply a block's minimum by the unrounded activations. Then only the scaled codes meet the error.
    error = moved @ np.maximum(np.abs(w), np.abs(scaled)).T
    # A step or a block's sum may be stored as a float16, and the minimums' terms may be summed apart from the codes'.
    weight_error = (np.abs(scaled) + np.abs(w - scaled)) * (2.0**-11 + unit(dtype) * any_order_roundings(k))
    if dtype.is_half:
        weight_error += np.abs(round_to(w, dtype) - w)
    return Expected(x @ w.T, error + (np.abs(x) + moved) @ weight_error.T)
