"""The causal mask."""

import math

from xnpy.kernels.cpu.lanes import splat, store
from xnpy.kernels.cpu.simd import Pointer
from xnpy.kernels.cpu.target import LANES


def causality_mask(start: int, stop: int, scratch: Pointer, dst: Pointer, queries: int, keys: int, offset: int) -> None:
    """A work item is one query's row."""
    for row in range(start, stop):
        for key in range(max(row % queries + offset + 1, 0), keys, LANES):
            store(dst + (row * keys + key), keys - key, splat(dst, -math.inf))
