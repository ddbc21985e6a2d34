"""The running softmax of one query, which takes its keys a block at a time.

The query's `state` is (peak, total): its largest score so far, and the sum of its weights. That total and the weighted
`sums` of its values are scaled down whenever the peak grows, so no more than a block of scores is ever stored.
"""

import math
from typing import Annotated, TypeAlias

from xnpy.kernels.cpu.geometry import Scoring
from xnpy.kernels.cpu.lanes import first_lanes, lane_max, lane_sum, larger, splat, workspace
from xnpy.kernels.cpu.language import Chosen, Pointer, Vec, helper, lane_numbers, select
from xnpy.kernels.cpu.target import LANES
from xnpy.kernels.cpu.transcendental import exp, exp_of_negative, tanh

Mask: TypeAlias = Annotated[Pointer, Chosen("mask")]


def _masked(scores: Vec, mask: Pointer, count: int, stride: int) -> Vec:
    given = mask.load_part(count, stride)
    return select(given.differs(0), scores, -math.inf) if mask.dtype == "bool" else scores + given


@helper
def begin(sums: Pointer, value_dim: int, state: Pointer) -> None:
    state[0], state[1] = -math.inf, 0
    for j in range(0, value_dim, LANES):
        (sums + j).store(splat(sums, 0))


@helper
def weigh(
    weights: Pointer,
    scores: Pointer,
    count: int,
    hidden: int,
    seen: int,
    scoring: Scoring,
    mask: Pointer,
    has_mask: bool,
    mask_step: int,
    sums: Pointer,
    value_dim: int,
    state: Pointer,
) -> None:
    """Turn a block of `count` scores into weights, and update the state. The query sees keys `hidden` to `seen`."""
    peaks, scale = splat(sums, state[0]), scoring.scale
    if scoring.softcap:
        for j in range(0, seen, LANES):
            (scores + j).store(tanh((scores + j).load() * scale))
        scale = scoring.softcap
    for j in range(0, seen, LANES):
        scaled = (scores + j).load() * scale
        if has_mask:
            scaled = _masked(scaled, mask + j * mask_step, seen - j, mask_step)
        if j < hidden:
            scaled = select(lane_numbers("int32") < min(hidden - j, LANES), -math.inf, scaled)
        if seen - j < LANES:
            scaled = first_lanes(scaled, seen - j, -math.inf)
        (scores + j).store(scaled)
        peaks = larger(scaled, peaks)
    peak = lane_max(peaks)
    shift, total = splat(sums, peak) if peak > -math.inf else splat(sums, 0), splat(sums, 0)
    for j in range(0, count, LANES):
        block = exp_of_negative((scores + j).load() - shift) if j < seen else splat(sums, 0)
        (weights + j).store(block)
        total += block
    shrink = exp_of_negative(state[0] - shift)
    for j in range(0, value_dim, LANES):
        (sums + j).store((sums + j).load() * shrink)
    state[0], state[1] = peak, state[1] * lane_max(shrink) + lane_sum(total)


@helper
def finish(dst: Pointer, sums: Pointer, value_dim: int, state: Pointer, sinks: Pointer, head: int) -> None:
    """Divide the sums by the total, which a sink adds to. A query that saw no key gets zeros."""
    total = state[1]
    if sinks.is_given() and total != 0:
        total += lane_max(exp(splat(sums, workspace(sinks, sums)[head] - state[0])))
    for j in range(0, value_dim, LANES):
        (dst + j).store_part(value_dim - j, (sums + j).load() / total if total else splat(sums, 0))
