"""Unpacking GGUF's block formats on any backend. The protocol has no bit operations, so bytes are looked up in tables.

Every product here is exact in float32. Only adding or taking away a minimum rounds.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Final

import numpy as np

from xnpy.core.defaults.view import View
from xnpy.core.dtypes import Array, int64
from xnpy.core.formats import IQ4_VALUES, MXFP4_VALUES, QuantFormat

_BYTE: Final = np.arange(256)


@functools.cache
def _every_float16() -> Array:
    with np.errstate(invalid="ignore"):
        return np.arange(1 << 16, dtype=np.uint16).view(np.float16).astype(np.float32)


def _float16(blocks: View, at: int) -> View:
    bits = blocks.narrow(1, at, 1).astype(int64) + blocks.narrow(1, at + 1, 1).astype(int64) * 256
    return View.of(blocks.backend, _every_float16()).take(0, bits)


def _looked_up(blocks: View, at: int, size: int, tables: Sequence[Array], run: int | None = None) -> View:
    """`size` bytes of each block, in runs of `run`: a run as the first table reads it, then as the next does."""
    count, run = blocks.shape[0], run or size
    codes = blocks.narrow(1, at, size).reshape(count, size // run, run)
    found = View.of(blocks.backend, np.array(tables, np.float32)).take(1, codes)
    return found.permute(1, 2, 0, 3).reshape(count, len(tables) * size)


def _fields(values: Sequence[int]) -> list[Array]:
    """A table for each field of a byte, from the lowest up. A field is just wide enough to choose one of `values`."""
    bits = len(values).bit_length() - 1
    return [np.array(values)[(_BYTE >> shift) % len(values)] for shift in range(0, 8, bits)]


_INT8: Final = [_BYTE.astype(np.int8)]
_NIBBLES: Final = _fields(range(16))
_PAIRS: Final = _fields(range(4))
_FIFTH_BITS: Final = _fields((0, 16))
_TOP_OF_SIX_BITS: Final = _fields((-32, -16, 0, 16))
"""The high two bits of a six-bit number whose zero is 32."""


def _scaled(codes: View, scales: View, minimums: View | None = None) -> View:
    """codes * scales - minimums, where each of a block's scales covers an equal stretch of its codes."""
    values = codes.reshape(*scales.shape, codes.shape[1] // scales.shape[1]) * scales.reshape(*scales.shape, 1)
    return (values if minimums is None else values - minimums.reshape(*scales.shape, 1)).reshape(*codes.shape)


def _five_bit_codes(blocks: View, at: int) -> View:
    return _looked_up(blocks, at, 4, _FIFTH_BITS, run=1) + _looked_up(blocks, at + 4, 16, _NIBBLES)


def _q2_k(blocks: View) -> View:
    scales, minimums = (_looked_up(blocks, 0, 16, [nibble]) for nibble in _NIBBLES)
    codes = _looked_up(blocks, 16, 64, _PAIRS, run=32)
    return _scaled(codes, scales * _float16(blocks, 80), minimums * _float16(blocks, 82))


def _q3_k(blocks: View) -> View:
    codes = _looked_up(blocks, 0, 32, _fields((-4, 0))) + _looked_up(blocks, 32, 64, _PAIRS, run=32)
    scales = _looked_up(blocks, 96, 8, _NIBBLES) + _looked_up(blocks, 104, 4, _TOP_OF_SIX_BITS)
    return _scaled(codes, scales * _float16(blocks, 108))


def _with_six_bit_scales(blocks: View, codes: View) -> View:
    """Q4_K and Q5_K keep eight scales and eight minimums in bytes 4 to 15.

    The first four of each are the low six bits of a byte. The last four take those bytes' top bits, and a nibble.
    """

    def eight(at: int, nibble: Array) -> View:
        tops = _looked_up(blocks, at, 4, [_BYTE & 63, _BYTE >> 6 << 4])
        return tops + _looked_up(blocks, 12, 4, [0 * _BYTE, nibble])

    return _scaled(codes, eight(4, _NIBBLES[0]) * _float16(blocks, 0), eight(8, _NIBBLES[1]) * _float16(blocks, 2))


def _q5_k(blocks: View) -> View:
    codes = _looked_up(blocks, 16, 32, _FIFTH_BITS) + _looked_up(blocks, 48, 128, _NIBBLES, run=32)
    return _with_six_bit_scales(blocks, codes)


def _q6_k(blocks: View) -> View:
    codes = _looked_up(blocks, 0, 128, _NIBBLES, run=64) + _looked_up(blocks, 128, 64, _TOP_OF_SIX_BITS, run=32)
    return _scaled(codes, _looked_up(blocks, 192, 16, _INT8) * _float16(blocks, 208))


def _iq4_xs(blocks: View) -> View:
    scales = _looked_up(blocks, 2, 2, _TOP_OF_SIX_BITS, run=1) + _looked_up(blocks, 4, 4, _NIBBLES, run=1)
    return _scaled(_looked_up(blocks, 8, 128, _fields(IQ4_VALUES), run=16), scales * _float16(blocks, 0))


def _mxfp4(blocks: View) -> View:
    return _looked_up(blocks, 1, 16, _fields(MXFP4_VALUES)) * _looked_up(blocks, 0, 1, [2.0 ** (_BYTE - 128)])


UNPACKERS: Final[dict[QuantFormat, Callable[[View], View]]] = {
    "q4_0": lambda blocks: _looked_up(blocks, 2, 16, _fields(range(-8, 8))) * _float16(blocks, 0),
    "q4_1": lambda blocks: _looked_up(blocks, 4, 16, _NIBBLES) * _float16(blocks, 0) + _float16(blocks, 2),
    "q5_0": lambda blocks: (_five_bit_codes(blocks, 2) - 16) * _float16(blocks, 0),
    "q5_1": lambda blocks: _five_bit_codes(blocks, 4) * _float16(blocks, 0) + _float16(blocks, 2),
    "q8_0": lambda blocks: _looked_up(blocks, 2, 32, _INT8) * _float16(blocks, 0),
    "q2_k": _q2_k,
    "q3_k": _q3_k,
    "q4_k": lambda blocks: _with_six_bit_scales(blocks, _looked_up(blocks, 16, 128, _NIBBLES, run=32)),
    "q5_k": _q5_k,
    "q6_k": _q6_k,
    "iq4_nl": lambda blocks: _looked_up(blocks, 2, 16, _fields(IQ4_VALUES)) * _float16(blocks, 0),
    "iq4_xs": _iq4_xs,
    "mxfp4": _mxfp4,
}
"""From (blocks, bytes) of uint8 to (blocks, values) of float32."""
