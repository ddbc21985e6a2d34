"""The causal mask as an op of its own. Fused attention does not need it."""

import math

from xnpy.kernels.cpu.lanes import splat
from xnpy.kernels.cpu.language import Data, Pointer, kernel
from xnpy.kernels.cpu.target import LANES


@kernel
def causality_mask(start: int, stop: int, scratch: Pointer, dst: Data, queries: int, keys: int, offset: int) -> None:
    """A work item is one query's row."""
    for row in range(start, stop):
        for key in range(max(row % queries + offset + 1, 0), keys, LANES):
            (dst + (row * keys + key)).store_part(keys - key, splat(dst, -math.inf))
