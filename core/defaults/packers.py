"""Packing GGUF's simpler block formats on the host. Each step is float32, as in the `gguf` package."""

from collections.abc import Callable
from functools import partial
from typing import Final

import numpy as np

from xnpy.core.dtypes import Array
from xnpy.core.formats import MXFP4_VALUES, QuantFormat


def _peaks(x: Array) -> Array:
    """The first value of largest magnitude in each block."""
    return np.take_along_axis(x, np.abs(x).argmax(axis=1, keepdims=True), axis=1)


def _in_steps(x: Array, scale: Array) -> Array:
    return x * np.where(scale == 0, 0, 1 / scale)


def _as_float16(x: Array) -> Array:
    return x.astype("<f2").view(np.uint8)


def _code_bytes(codes: Array, bits: int) -> Array:
    """The fifth bits, if there are any, and then codes j and j + 16 in the nibbles of byte j."""
    # In a block so small that 1 / scale overflows, the gguf package's codes are 0.
    codes = np.where(np.isfinite(codes), np.minimum(codes, 2**bits - 1), 0).astype(np.uint8)
    nibbles = codes[:, :16] & 15 | codes[:, 16:] << 4
    return nibbles if bits == 4 else np.hstack([np.packbits(codes & 16, axis=1, bitorder="little"), nibbles])


def _around_zero(x: Array, bits: int) -> Array:
    zero = 2 ** (bits - 1)
    scale = _peaks(x) / -zero
    return np.hstack([_as_float16(scale), _code_bytes(_in_steps(x, scale) + (zero + 0.5), bits)])


def _from_minimum(x: Array, bits: int) -> Array:
    least = x.min(axis=1, keepdims=True)
    scale = (x.max(axis=1, keepdims=True) - least) / (2**bits - 1)
    return np.hstack([_as_float16(scale), _as_float16(least), _code_bytes(_in_steps(x - least, scale) + 0.5, bits)])


def _q8_0(x: Array) -> Array:
    scale = np.abs(_peaks(x)) / 127
    steps = np.nan_to_num(_in_steps(x, scale), posinf=0, neginf=0)
    codes = np.trunc(steps + np.copysign(np.float64(0.5), steps)).astype(np.int8)
    return np.hstack([_as_float16(scale), codes.view(np.uint8)])


def _mxfp4(x: Array) -> Array:
    peak = np.abs(_peaks(x))
    exponent = np.where(peak > 0, np.floor(np.log2(peak)) + 125, 0).astype(np.int32) & 255
    choices = np.ldexp(np.array(MXFP4_VALUES, np.float32), exponent - 128)
    codes = np.abs(choices[:, None, :] - x[:, :, None]).argmin(axis=2)
    # The format has no NaN, so a block that is not finite becomes infinities: the largest code and exponent.
    is_finite = np.isfinite(peak)
    return np.hstack(
        [np.where(is_finite, exponent, 255).astype(np.uint8), _code_bytes(np.where(is_finite, codes, 7), 4)]
    )


PACKERS: Final[dict[QuantFormat, Callable[[Array], Array]]] = {
    "q4_0": partial(_around_zero, bits=4),
    "q4_1": partial(_from_minimum, bits=4),
    "q5_0": partial(_around_zero, bits=5),
    "q5_1": partial(_from_minimum, bits=5),
    "q8_0": _q8_0,
    "mxfp4": _mxfp4,
}
"""From (blocks, values) of float32 to (blocks, bytes) of uint8."""
