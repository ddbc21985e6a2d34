"""Recipes for the contents of a case's buffers."""

import zlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, Final

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from xnpy.conformance.releases import ids_of
from xnpy.core.dtypes import Array, DType, uint64
from xnpy.core.formats import BLOCK_FORMATS, QuantFormat
from xnpy.core.scalars import largest, spacing

Random = np.random.Generator

_POOL: Final = 4099


class QuickRandom(Random):
    """Draws many normal values several times as fast: as sums of two random stretches of a small pool of them."""

    def normal(self, loc: Any = 0.0, scale: Any = 1.0, size: Any = None) -> Any:
        if not isinstance(size, int) or size < 4 * _POOL or np.ndim(scale):
            return super().normal(loc, scale, size)
        stretches = sliding_window_view(super().normal(loc / 2, scale / 2**0.5, 2 * _POOL), _POOL)
        count = -(-size // _POOL)
        values = stretches[self.integers(0, _POOL // 2, count)]
        values += stretches[self.integers(_POOL // 2, _POOL, count), ::-1]
        return values.ravel()[:size]


def random_for(id: str, seed: int) -> Random:
    # The cases of 0.1 keep the plain generator, as a backend that only just passed might fail on other values.
    kind = Random if id in ids_of("0.1") else QuickRandom
    return kind(np.random.PCG64([seed, zlib.crc32(id.encode())]))


@dataclass(frozen=True)
class Data:
    """`draw(random, dtype, count)` gives values of a `wide_type`, which are then rounded to the buffer's dtype."""

    label: str
    draw: Callable[[Random, DType, int], Array] = field(repr=False)


def wide_type(dtype: DType) -> type[np.generic]:
    """The NumPy type in which the suite holds the values of `dtype`."""
    return np.float64 if dtype.is_float else np.uint64 if dtype is uint64 else np.int64


def normal(std: float = 1.0, mean: float = 0.0) -> Data:
    return Data(f"normal({mean}, {std})", lambda random, _, count: random.normal(mean, std, count))


def uniform(low: float, high: float) -> Data:
    return Data(f"uniform({low}, {high})", lambda random, _, count: random.uniform(low, high, count))


def integers(low: int, high: int) -> Data:
    """From `low` to `high`, both included, as far as the dtype holds them."""

    def draw(random: Random, dtype: DType, count: int) -> Array:
        valid = range(low, high + 1) if dtype.is_float else dtype.integer_range
        return _integers(random, dtype, max(low, valid[0]), min(high, valid[-1]), count)

    return Data(f"integers({low}, {high})", draw)


def values(*items: float) -> Data:
    """The given values, repeated as often as needed."""
    return Data(f"values{items}", lambda _, dtype, count: _cycled(_wide(items, dtype), count))


def computed(label: str, formula: Callable[[Array], Array]) -> Data:
    """A function of the position."""
    return Data(label, lambda _, __, count: formula(np.arange(count)))


def sprinkled(base: Data, share: float, *items: float) -> Data:
    """`base`, with a share of its values replaced by the given ones."""

    def draw(random: Random, dtype: DType, count: int) -> Array:
        return np.where(
            random.random(count) < share, random.choice(_wide(items, dtype), count), base.draw(random, dtype, count)
        )

    return Data(f"{base.label} with {items}", draw)


def blocks(format: QuantFormat, scales: Data) -> Data:
    """The bytes of packed blocks with every code there is, and the given scales."""
    record = BLOCK_FORMATS[format]

    def draw(random: Random, dtype: DType, count: int) -> Array:
        packed = random.integers(0, 256, (count // record.block_bytes, record.block_bytes), np.uint8)
        for offset in record.scale_offsets:
            drawn = scales.draw(random, DType.float16, len(packed))
            packed[:, offset : offset + 2] = drawn.astype("<f2").reshape(-1, 1).view(np.uint8)
        if format == "mxfp4":
            packed[:, 0] = np.frexp(scales.draw(random, DType.float16, len(packed)))[1] + 127
        return packed.ravel()

    return Data(f"{format} with scales {scales.label}", draw)


def edge_values(dtype: DType) -> Sequence[float]:
    """The values of a dtype at which code tends to go wrong."""
    if not dtype.is_float:
        valid = dtype.integer_range
        candidates = (0, 1, -1, 2, -2, 7, -7, 127, 128, 2**24 + 1, 2**31 - 1, 2**31, 2**32 + 1, 2**53 + 1, 2**63)
        return sorted({value for value in (*candidates, valid[0], valid[0] + 1, valid[-1]) if value in valid})
    smallest = spacing(0.0, dtype)
    magnitudes = (0.0, smallest, smallest * 2**dtype.precision, 1e-4, 0.5, 1.0, 1.5, 2.5, 12.0, 30.0, 88.5, 104.0, 1e4)
    return [np.nan, *(sign * value for value in (*magnitudes, largest(dtype), np.inf) for sign in (1, -1))]


def _wide(items: Sequence[float], dtype: DType) -> Array:
    return np.array(items, wide_type(dtype))


def _integers(random: Random, dtype: DType, low: int, high: int, count: int) -> Array:
    return random.integers(low, high, count, np.uint64 if dtype is uint64 else np.int64, endpoint=True)


def _cycled(items: Array, count: int) -> Array:
    # Not np.resize, which copies one repeat at a time.
    return np.tile(items, -(-count // max(items.size, 1)))[:count]


def _typical(random: Random, dtype: DType, count: int) -> Array:
    if dtype.is_float:
        return random.normal(0, 2, count)
    valid = dtype.integer_range
    # Shifts spread the magnitudes, or nearly every quotient would be 0.
    drawn = _integers(random, dtype, valid[0], valid[-1], count)
    return np.asarray(drawn >> random.integers(0, dtype.precision, count).astype(drawn.dtype))


def _bits(random: Random, dtype: DType, count: int) -> Array:
    if not dtype.is_float:
        return _typical(random, dtype, count)
    patterns = (
        np.arange(count).astype(f"u{dtype.itemsize}")
        if dtype.itemsize <= 2
        else random.integers(0, 256, count * dtype.itemsize, np.uint8)
    )
    with np.errstate(invalid="ignore"):
        # The product quiets signalling NaNs, on which math libraries disagree and the contract is silent.
        return patterns.view(dtype.numpy).astype(np.float64) * 1.0


TYPICAL: Final = Data("typical", _typical)
"""Ordinary values of any dtype."""

EDGES: Final = Data("edges", lambda _, dtype, count: _cycled(_wide(edge_values(dtype), dtype), count))

EDGES_SLOWLY: Final = Data(
    "edges, each repeated",
    lambda _, dtype, count: _cycled(_wide(edge_values(dtype), dtype).repeat(len(edge_values(dtype))), count),
)
"""Beside an operand of `EDGES`, this gives every pair of edge values."""

MIXED: Final = Data(
    "typical with edges",
    lambda random, dtype, count: sprinkled(TYPICAL, 0.1, *edge_values(dtype)).draw(random, dtype, count),
)

BITS: Final = Data("bit patterns", _bits)
"""Every pattern of a half type or a float8 in turn, and random patterns of a wider one."""

ARANGE: Final = computed("arange", lambda i: i)
