"""Sampling on the host, a row at a time."""

import numpy as np

from xnpy.core.defaults.random import philox
from xnpy.core.defaults.through_host import fetch, send, warn_once
from xnpy.core.dtypes import Array
from xnpy.core.rules.sampling import bad_row
from xnpy.core.storage import AnyBackend, Storage


def _waits(tokens: Array, seed: int, offset: int, stream: int) -> Array:
    """An exponential draw for each token."""
    words = philox(tokens.astype(np.uint64) // 4 + (stream << 32), seed, offset)[np.arange(tokens.size), tokens % 4]
    return np.asarray(-np.log1p(-np.minimum((words + 0.5) * 2.0**-32, 1 - 2.0**-24)))


def _kept(logits: Array, temperature: float, top_k: int, top_p: float, min_p: float) -> tuple[Array, Array]:
    """The tokens that may be drawn, and their probabilities as shares of the largest."""
    ranked = np.argsort(-logits, kind="stable")[: top_k or None]
    x = logits[ranked].astype(np.float64)
    shares = np.where(x == x[0], 1.0, np.exp((x - x[0]) / temperature))
    running = np.cumsum(shares)
    count = np.searchsorted(running, top_p * running[-1]) + 1 if top_p < 1 else x.size
    count = min(count, np.count_nonzero(shares >= min_p))
    return ranked[:count], shares[:count]


def sample(
    backend: AnyBackend, dst: Storage, logits: Storage, rows: int, cols: int, **options: float | Storage
) -> None:
    warn_once(backend, "sample")
    x, chosen = fetch(backend, logits, rows, cols), np.empty(rows, np.int64)
    columns = [
        fetch(backend, value, rows).tolist() if isinstance(value, Storage) else [value] * rows
        for value in map(options.__getitem__, ("seed", "offset", "top_k", "temperature", "top_p", "min_p"))
    ]
    for row, (seed, offset, top_k, *floats) in enumerate(zip(*columns, strict=True)):
        temperature, top_p, min_p = np.array(floats, np.float32).tolist()
        are_fine = {
            "logits": x[row].max() > -np.inf,
            "temperature": 0 <= temperature < np.inf,
            "top_k": top_k >= 0,
            "top_p": 0 <= top_p <= 1,
            "min_p": 0 <= min_p <= 1,
        }
        if bad := [name for name, is_fine in are_fine.items() if not is_fine]:
            raise bad_row("sample", bad[0], row)
        if not temperature:
            chosen[row] = x[row].argmax()
            continue
        with np.errstate(all="ignore"):
            tokens, shares = _kept(x[row], temperature, top_k, top_p, min_p)
        stream = 0 if isinstance(options["seed"], Storage) else row
        chosen[row] = tokens[np.argmax(shares / _waits(tokens, seed % 2**64, offset % 2**64, stream))]
    send(backend, dst, chosen)
