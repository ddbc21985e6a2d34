"""softmax and the norms. A work item is one row, which stays in cache between its passes."""

import math

from xnpy.kernels.cpu.functions import exp_of_negative
from xnpy.kernels.cpu.inline import helper
from xnpy.kernels.cpu.lanes import (
    add_exactly,
    fma,
    lane_max,
    lane_sum,
    larger,
    load,
    load_all,
    load_or,
    settled,
    splat,
    store,
    store_all,
    workspace,
)
from xnpy.kernels.cpu.reductions import RUN, row_sum
from xnpy.kernels.cpu.simd import Pointer
from xnpy.kernels.cpu.target import LANES, SCRATCH_BYTES

_KEPT = SCRATCH_BYTES // 8 - LANES
"""The longest row whose exponentials are kept in scratch, not computed twice."""


def softmax(start: int, stop: int, scratch: Pointer, dst: Pointer, src: Pointer, cols: int) -> None:
    kept, keeps = workspace(scratch, src), cols <= _KEPT
    for row in range(start, stop):
        x, y = src + row * cols, dst + row * cols
        # A NaN that the max drops comes back through the sum.
        peaks = splat(src, -math.inf)
        for i in range(0, cols, LANES):
            peaks = larger(load_or(x + i, cols - i, -math.inf), peaks)
        peak = lane_max(peaks)
        total = carry = splat(src, 0)
        for run in range(0, cols, RUN):
            partial = splat(src, 0)
            for i in range(run, min(run + RUN, cols), LANES):
                weights = exp_of_negative(load_or(x + i, cols - i, -math.inf) - peak)
                store_all(kept + (i if keeps else 0), weights)
                partial += weights
            total, carry = add_exactly(total, carry, partial)
        scale = 1 / lane_sum(settled(total, carry))
        for i in range(0, cols, LANES):
            weights = load_all(kept + i) if keeps else exp_of_negative(load(x + i, cols - i) - peak)
            store(y + i, cols - i, weights * scale)


@helper
def _mean_square(x: Pointer, cols: int, centre: float) -> float:
    total = carry = splat(x, 0)
    whole = cols - cols % LANES
    for run in range(0, whole, RUN):
        partial = splat(x, 0)
        for i in range(run, min(run + RUN, whole), LANES):
            centred = load_all(x + i) - centre
            partial = fma(centred, centred, partial)
        total, carry = add_exactly(total, carry, partial)
    squares: float = lane_sum(settled(total, carry)) + 0.0
    for i in range(whole, cols):
        squares += (x[i] - centre) ** 2
    return squares / cols


def rms_norm(
    start: int, stop: int, scratch: Pointer, dst: Pointer, src: Pointer, weight: Pointer, cols: int, eps: float
) -> None:
    for row in range(start, stop):
        x, y = src + row * cols, dst + row * cols
        scale = 1 / math.sqrt(_mean_square(x, cols, 0.0) + eps)
        for i in range(0, cols, LANES):
            store(y + i, cols - i, load(x + i, cols - i) * scale * load(weight + i, cols - i))


def layer_norm(
    start: int,
    stop: int,
    scratch: Pointer,
    dst: Pointer,
    src: Pointer,
    weight: Pointer,
    bias: Pointer,
    cols: int,
    eps: float,
    remove_mean: int,
) -> None:
    for row in range(start, stop):
        x, y = src + row * cols, dst + row * cols
        mean = row_sum(x, cols) / cols
        scale, shift = 1 / math.sqrt(_mean_square(x, cols, mean) + eps), mean if remove_mean else 0.0
        for i in range(0, cols, LANES):
            normed = (load(x + i, cols - i) - shift) * scale
            store(y + i, cols - i, fma(normed, load(weight + i, cols - i), load(bias + i, cols - i)))
