"""The random ops on the host, with Philox4x32-10 (Salmon et al., 2011)."""

import numpy as np

from xnpy.core.defaults.through_host import fetch, send, warn_once
from xnpy.core.dtypes import Array
from xnpy.core.storage import AnyBackend, Storage
from xnpy.core.uniform import uniform_range

_LOW_WORD = 0xFFFFFFFF


def philox(counters: Array, seed: int, upper: int = 0) -> Array:
    """The four words for each counter, as a (counters, 4) array. `upper` is their upper 64 bits."""
    a, b = counters & _LOW_WORD, counters >> 32
    c, d = np.full_like(counters, upper & _LOW_WORD), np.full_like(counters, upper >> 32)
    low_key, high_key = seed & _LOW_WORD, seed >> 32
    for _ in range(10):
        first, second = a * 0xD2511F53, c * 0xCD9E8D57
        a, b, c, d = second >> 32 ^ b ^ low_key, second & _LOW_WORD, first >> 32 ^ d ^ high_key, first & _LOW_WORD
        low_key, high_key = (low_key + 0x9E3779B9) & _LOW_WORD, (high_key + 0xBB67AE85) & _LOW_WORD
    return np.stack([a, b, c, d], axis=1)


def _units(backend: AnyBackend, count: int, seed: int, offset: int | Storage) -> tuple[Array, slice]:
    """The u of every word of the counters in use, and the part of them that was asked for."""
    position = offset if isinstance(offset, int) else int(fetch(backend, offset, 1)[0]) % 2**64
    first, skipped = divmod(position, 4)
    counters = (np.arange((skipped + count + 3) // 4, dtype=np.uint64) + first) % 2**62
    return (philox(counters, seed).ravel() >> 8) * 2.0**-24, slice(skipped, skipped + count)


def rand_uniform(
    backend: AnyBackend, dst: Storage, count: int, lo: float, up: float, seed: int, offset: int | Storage
) -> None:
    warn_once(backend, "rand_uniform")
    units, wanted = _units(backend, count, seed, offset)
    start, width, least, most = uniform_range(dst.dtype, lo, up)
    send(backend, dst, np.clip(start + units[wanted].astype(dst.dtype.compute.numpy) * width, least, most))


def randn(
    backend: AnyBackend, dst: Storage, count: int, mean: float, std: float, seed: int, offset: int | Storage
) -> None:
    warn_once(backend, "randn")
    units, wanted = _units(backend, count, seed, offset)
    radius, angle = np.sqrt(-2 * np.log(units[0::2] + 2.0**-24)), 2 * np.pi * units[1::2]
    normal = np.stack([radius * np.cos(angle), radius * np.sin(angle)], axis=1).ravel()
    with np.errstate(over="ignore"):
        send(backend, dst, mean + std * normal[wanted])
