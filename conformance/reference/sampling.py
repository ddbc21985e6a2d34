"""Sampling. Where rounding could move a filter's edge or decide the race, each token that could then win is right."""

from typing import Any

import numpy as np

from xnpy.conformance.reference.arrays import first
from xnpy.conformance.reference.random import philox_words
from xnpy.conformance.tolerance import ROUNDINGS_PER_FUNCTION, Expected
from xnpy.core.dtypes import Array, DType

__all__ = ["sample"]

_UNIT = 2.0**-24
"""Probabilities are worked out in float32, whatever the logits are."""
_MASS_ERROR = 256 * _UNIT


def _waits(tokens: Array, seed: int, offset: int, stream: int) -> tuple[Array, Array]:
    """The shortest and the longest that each token's exponential draw may be."""
    counter = [(tokens // 4).astype(np.uint64), stream, offset % 2**32, (offset >> 32) % 2**32]
    u = (np.choose(tokens % 4, philox_words(counter, seed % 2**64)) + 0.5) / 2**32
    low, high = (-np.log1p(-np.minimum(u * (1 + side * 2 * _UNIT), 1 - _UNIT)) for side in (-1, 1))
    return low * (1 - 64 * _UNIT), high * (1 + 64 * _UNIT)


def _winners(x: Array, draw: tuple[int, int, int], temperature: float, top_k: int, top_p: float, min_p: float) -> Any:
    if not temperature:
        return [np.argmax(x)]
    ranked = np.lexsort((np.arange(x.size), -x))[: top_k or x.size]
    below = np.where(x[ranked] == x.max(), 0, (x[ranked] - x.max()) / temperature)
    shares = np.exp(below)
    error = np.where((shares > 0) & (below < 0), _UNIT * (ROUNDINGS_PER_FUNCTION - 6 * below), 0) * shares
    before = (np.cumsum(shares) - shares) / shares.sum()
    # Sums of ones are exact, so equal logits show on which side of top_p a backend ends.
    blur = _MASS_ERROR * error.any()

    def count_kept(side: int) -> int:
        within = before < top_p * (1 + side * blur) if top_p < 1 else True
        return max(int(np.sum(within & (shares + side * error >= min_p))), 1)

    sure, most = count_kept(-1), count_kept(1)
    shortest, longest = _waits(ranked[:most], *draw)
    best, worst = (shares + error)[:most] / shortest, (shares - error)[:most] / longest
    # A token has to beat those that are surely kept, and those that rank before it.
    to_beat = np.maximum.accumulate(worst)[np.maximum(np.arange(most), sure - 1)]
    return ranked[:most][best >= to_beat]


def sample(
    dtype: DType,
    dst: Array,
    logits: Array,
    *,
    rows: int,
    cols: int,
    seed: int | Array,
    offset: int | Array = 0,
    temperature: float | Array = 1.0,
    top_k: int | Array = 0,
    top_p: float | Array = 1.0,
    min_p: float | Array = 0.0,
) -> Expected:
    def of(row: int, option: Any) -> Any:
        return option[row] if np.ndim(option) else option

    tokens, places = [], []
    for row, x in enumerate(first(logits, rows, cols)):
        draw = int(of(row, seed)), int(of(row, offset)), 0 if np.ndim(seed) else row
        heat, mass, least = (float(np.float32(of(row, each))) for each in (temperature, top_p, min_p))
        winners = _winners(x, draw, heat, int(of(row, top_k)), mass, least)
        tokens += list(winners)
        places += [row] * len(winners)
    return Expected(np.array(tokens, np.int64), None, np.array(places, np.int64))
