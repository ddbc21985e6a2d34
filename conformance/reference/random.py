"""The random ops, one element at a time."""

import functools
import math
from typing import Any

import numpy as np

from xnpy.conformance.tolerance import ROUNDINGS_PER_FUNCTION, Expected, round_to, unit
from xnpy.core.dtypes import Array, DType

__all__ = ["rand_uniform", "randn"]


def philox_words(words: list[Any], key: int) -> list[Any]:
    """Philox4x32-10 of a counter's four words, which are numbers or uint64 arrays, and a 64-bit key."""
    for turn in range(10):
        high0, low0 = divmod(0xD2511F53 * words[0], 2**32)
        high1, low1 = divmod(0xCD9E8D57 * words[2], 2**32)
        key0, key1 = (key + turn * 0x9E3779B9) % 2**32, ((key >> 32) + turn * 0xBB67AE85) % 2**32
        words = [high1 ^ words[1] ^ key0, low1, high0 ^ words[3] ^ key1, low0]
    return words


@functools.lru_cache(maxsize=1 << 16)
def philox(counter: int, key: int) -> tuple[int, ...]:
    """`philox_words` of a 128-bit counter. In the counter and the key, the first word is the lowest."""
    return tuple(philox_words([(counter >> shift) % 2**32 for shift in (0, 32, 64, 96)], key))


def _positions(offset: int | Array, count: int) -> list[int]:
    start = int(offset[0]) if isinstance(offset, np.ndarray) and offset.ndim else int(offset)
    return [(start + i) % 2**64 for i in range(count)]


def _units(seed: int, positions: list[int]) -> Array:
    return np.array([(philox(position // 4, seed)[position % 4] >> 8) / 2**24 for position in positions])


def rand_uniform(
    dtype: DType, dst: Array, *, count: int, lo: float, up: float, seed: int, offset: int | Array = 0
) -> Expected:
    def rounded(value: Array | float) -> Array:
        return round_to(np.asarray(value), dtype.compute)

    units = _units(int(seed), _positions(offset, count))
    samples = round_to(rounded(rounded(lo) + rounded(units * rounded(rounded(up) - rounded(lo)))), dtype)
    narrow = samples.astype(dtype.numpy)
    while (outside := (samples < lo) | (samples >= up)).any():
        inward = np.where(samples < lo, np.inf, -np.inf).astype(dtype.numpy)
        narrow = np.where(outside, np.nextafter(narrow, inward), narrow)
        samples = narrow.astype(np.float64)
    return Expected(samples, 0.0)


def randn(
    dtype: DType, dst: Array, *, count: int, mean: float, std: float, seed: int, offset: int | Array = 0
) -> Expected:
    positions = _positions(offset, count)
    radius = std * np.sqrt(-2 * np.log(_units(seed, [position & ~1 for position in positions]) + 2.0**-24))
    angle = 2 * math.pi * _units(seed, [position | 1 for position in positions])
    wave = np.where([position % 2 for position in positions], np.sin(angle), np.cos(angle))
    return Expected(mean + radius * wave, unit(dtype) * (3 * ROUNDINGS_PER_FUNCTION * radius + 2 * abs(mean)))
