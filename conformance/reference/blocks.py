"""The block formats, written apart from the records and defaults in core so that a mistake there shows.

A format's formula takes the blocks `b`, a row of bytes each, and the positions `i` of a block's values. It gives each
value as two terms: its code times its scale, and what is added to that.
"""

import math
import struct
from collections.abc import Callable
from typing import NamedTuple, TypeAlias

import numpy as np

from xnpy.core.dtypes import Array

Terms: TypeAlias = tuple[Array, Array | float]

_IQ4 = np.array([-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113])
_E2M1 = np.array([sign * size for sign in (1, -1) for size in (0, 0.5, 1, 1.5, 2, 3, 4, 6)])


def _half(b: Array, byte: int) -> Array:
    return np.ascontiguousarray(b[:, byte : byte + 2], np.uint8).view("<f2").astype(np.float64)


def _bits(b: Array, byte: Array, lowest: Array | int, count: int) -> Array:
    return np.asarray(b[:, byte] >> lowest & 2**count - 1)


def _signed(byte: Array) -> Array:
    return np.where(byte < 128, byte, byte - 256)


def _four_bits(b: Array, i: Array, start: int) -> Array:
    return _bits(b, start + i // 32 * 16 + i % 16, i // 16 % 2 * 4, 4)


def _five_bits(b: Array, i: Array, start: int) -> Array:
    return np.asarray(16 * _bits(b, start + i // 8, i % 8, 1) + _four_bits(b, i, start + 4))


def _two_bits(b: Array, i: Array, start: int) -> Array:
    return _bits(b, start + i // 128 * 32 + i % 32, i // 32 % 4 * 2, 2)


def _q2_k(b: Array, i: Array) -> Terms:
    scale, minimum = _bits(b, i // 16, 0, 4), _bits(b, i // 16, 4, 4)
    return _half(b, 80) * scale * _two_bits(b, i, 16), -_half(b, 82) * minimum


def _q3_k(b: Array, i: Array) -> Terms:
    j = i // 16
    scale = _bits(b, 96 + j % 8, j // 8 * 4, 4) + 16 * _bits(b, 104 + j % 4, j // 4 * 2, 2)
    return _half(b, 108) * (scale - 32) * (_two_bits(b, i, 32) + 4 * _bits(b, i % 32, i // 32, 1) - 4), 0.0


def _q4_or_5_k(b: Array, i: Array, nibbles: int, fifth_bit: Array | int) -> Terms:
    j = i // 32 % 4
    scale, minimum = (
        np.where(i < 128, _bits(b, start + j, 0, 6), 16 * _bits(b, start + j, 6, 2) + _bits(b, 12 + j, lowest, 4))
        for start, lowest in ((4, 0), (8, 4))
    )
    code = 16 * fifth_bit + _bits(b, nibbles + i // 64 * 32 + i % 32, i // 32 % 2 * 4, 4)
    return _half(b, 0) * scale * code, -_half(b, 2) * minimum


def _q6_k(b: Array, i: Array) -> Terms:
    code = _bits(b, i // 128 * 64 + i % 64, i // 64 % 2 * 4, 4) + 16 * _two_bits(b, i, 128)
    return _half(b, 208) * _signed(b[:, 192 + i // 16]) * (code - 32), 0.0


def _iq4_xs(b: Array, i: Array) -> Terms:
    j = i // 32
    scale = _bits(b, 4 + j // 2, j % 2 * 4, 4) + 16 * _bits(b, 2 + j // 4, j % 4 * 2, 2)
    return _half(b, 0) * (scale - 32) * _IQ4[_four_bits(b, i, 8)], 0.0


class Format(NamedTuple):
    block_values: int
    block_bytes: int
    terms: Callable[[Array, Array], Terms]


FORMATS = {
    "q4_0": Format(32, 18, lambda b, i: (_half(b, 0) * (_four_bits(b, i, 2) - 8), 0.0)),
    "q4_1": Format(32, 20, lambda b, i: (_half(b, 0) * _four_bits(b, i, 4), _half(b, 2))),
    "q5_0": Format(32, 22, lambda b, i: (_half(b, 0) * (_five_bits(b, i, 2) - 16), 0.0)),
    "q5_1": Format(32, 24, lambda b, i: (_half(b, 0) * _five_bits(b, i, 4), _half(b, 2))),
    "q8_0": Format(32, 34, lambda b, i: (_half(b, 0) * _signed(b[:, 2 + i]), 0.0)),
    "q2_k": Format(256, 84, _q2_k),
    "q3_k": Format(256, 110, _q3_k),
    "q4_k": Format(256, 144, lambda b, i: _q4_or_5_k(b, i, 16, 0)),
    "q5_k": Format(256, 176, lambda b, i: _q4_or_5_k(b, i, 48, _bits(b, 16 + i % 32, i // 32, 1))),
    "q6_k": Format(256, 210, _q6_k),
    "iq4_nl": Format(32, 18, lambda b, i: (_half(b, 0) * _IQ4[_four_bits(b, i, 2)], 0.0)),
    "iq4_xs": Format(256, 136, _iq4_xs),
    "mxfp4": Format(32, 17, lambda b, i: (2.0 ** (b[:, :1] - 127) * _E2M1[_four_bits(b, i, 1)], 0.0)),
}


def _in_steps(block: Array, scale: np.float32) -> Array:
    return block * (np.float32(1) / scale if scale else np.float32(0))


def _pack_codes(positions: Array, largest: int) -> bytes:
    codes = [min(largest, math.trunc(position)) for position in positions.tolist()]
    fifth_bits = struct.pack("<I", sum(code // 16 << j for j, code in enumerate(codes))) if largest > 15 else b""
    return fifth_bits + bytes(codes[j] % 16 + codes[j + 16] % 16 * 16 for j in range(16))


def _pack_around(block: Array, zero: int) -> bytes:
    scale = np.float32(max(block.tolist(), key=abs)) / np.float32(-zero)
    return np.float16(scale).tobytes() + _pack_codes(_in_steps(block, scale) + np.float32(zero + 0.5), 2 * zero - 1)


def _pack_up_to(block: Array, largest: int) -> bytes:
    least = block.min()
    scale = (block.max() - least) / np.float32(largest)
    positions = _in_steps(block - least, scale) + np.float32(0.5)
    return np.array([scale, least], "<f2").tobytes() + _pack_codes(positions, largest)


def _pack_q8_0(block: Array) -> bytes:
    scale = abs(np.float32(max(block.tolist(), key=abs))) / np.float32(127)
    codes = [int(math.copysign(math.floor(abs(value) + 0.5), value)) for value in _in_steps(block, scale).tolist()]
    return np.float16(scale).tobytes() + struct.pack("32b", *codes)


def _pack_mxfp4(block: Array) -> bytes:
    peak = abs(max(block.tolist(), key=abs))
    exponent = (math.floor(np.float32(math.log2(peak))) - 2 + 127) % 256 if peak else 0
    distances = np.abs((_E2M1 * 2.0 ** (exponent - 127)).astype(np.float32)[:, None] - block)
    return bytes([exponent]) + _pack_codes(distances.argmin(axis=0), 15)


PACKERS: dict[str, Callable[[Array], bytes]] = {
    "q4_0": lambda block: _pack_around(block, 8),
    "q4_1": lambda block: _pack_up_to(block, 15),
    "q5_0": lambda block: _pack_around(block, 16),
    "q5_1": lambda block: _pack_up_to(block, 31),
    "q8_0": _pack_q8_0,
    "mxfp4": _pack_mxfp4,
}
"""Each takes one block of 32 float32 values."""
