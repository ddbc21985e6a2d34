"""softmax and the norms. A work item is one row, which stays in cache between its passes."""

import math

from xnpy.kernels.cpu.lanes import add_compensated, first_lanes, fma, lane_max, lane_sum, larger, splat, workspace
from xnpy.kernels.cpu.language import Data, Parameters, Pointer, Vec, helper, kernel
from xnpy.kernels.cpu.reductions import RUN, row_sum
from xnpy.kernels.cpu.target import LANES, SCRATCH_BYTES
from xnpy.kernels.cpu.transcendental import exp_of_negative

_KEPT = SCRATCH_BYTES // 8 - LANES
"""The longest row whose exponentials are kept in scratch, not computed twice."""

_TOGETHER = 1024
"""How many elements of short rows `layer_norm` takes through each pass at a time."""

_FAR_OFF_CENTRE = 256.0
"""Once the squared mean is this many variances, the rounding of the mean would show in the result."""


def _fetch_ahead(dst: Pointer, next_row: Pointer) -> None:
    """Keep the memory busy during a pass that reads only from the cache."""
    dst.prefetch()
    next_row.prefetch()


@kernel
def softmax(start: int, stop: int, scratch: Pointer, dst: Data, src: Data, cols: int) -> None:
    kept, keeps = workspace(scratch, src), cols <= _KEPT
    for row in range(start, stop):
        x, y = src + row * cols, dst + row * cols
        # A NaN that the max drops comes back through the sum.
        peaks = splat(src, -math.inf)
        for i in range(0, cols, LANES):
            peaks = larger((x + i).load_part(cols - i, fill=-math.inf), peaks)
        peak = lane_max(peaks)
        total = excess = splat(src, 0)
        for run in range(0, cols, RUN):
            partial = splat(src, 0)
            for i in range(run, min(run + RUN, cols), LANES):
                weights = exp_of_negative((x + i).load_part(cols - i, fill=-math.inf) - peak)
                (kept + (i if keeps else 0)).store(weights)
                _fetch_ahead(y + i, x + (cols + i))
                partial += weights
            total, excess = add_compensated(total, excess, partial)
        scale = 1 / lane_sum(total)
        for i in range(0, cols, LANES):
            weights = (kept + i).load() if keeps else exp_of_negative((x + i).load_part(cols - i) - peak)
            (y + i).store_part(cols - i, weights * scale)


@helper
def _mean_of_lanes(sums: Vec, cols: int) -> float:
    whole: float = lane_sum(sums) + 0.0
    return whole / cols


@helper
def _mean_square(x: Pointer, cols: int, centre: float) -> float:
    total = excess = splat(x, 0)
    whole = cols - cols % (2 * LANES)
    for run in range(0, whole, 2 * RUN):
        # Two sums, so that a step need not wait for the last.
        even = odd = splat(x, 0)
        for i in range(run, min(run + 2 * RUN, whole), 2 * LANES):
            first, second = (x + i).load() - centre, (x + (i + LANES)).load() - centre
            even, odd = fma(first, first, even), fma(second, second, odd)
        total, excess = add_compensated(total, excess, even + odd)
    for i in range(whole, cols, LANES):
        centred = first_lanes((x + i).load_part(cols - i) - centre, cols - i, 0.0)
        total, excess = add_compensated(total, excess, centred * centred)
    return _mean_of_lanes(total, cols)


@helper
def rms_norm_row(y: Pointer, x: Pointer, weight: Pointer, cols: int, eps: float) -> None:
    scale = 1 / math.sqrt(_mean_square(x, cols, 0.0) + eps)
    for i in range(0, cols, LANES):
        (y + i).store_part(cols - i, (x + i).load_part(cols - i) * scale * (weight + i).load_part(cols - i))


@kernel
def rms_norm(
    start: int, stop: int, scratch: Pointer, dst: Data, src: Data, weight: Parameters, cols: int, eps: float
) -> None:
    for row in range(start, stop):
        rms_norm_row(dst + row * cols, src + row * cols, weight, cols, eps)


@helper
def _mean_about(x: Pointer, cols: int, pivot: float, rest: float, squares: bool) -> float:
    """The mean of x - pivot - rest, or of its square."""
    total = excess = splat(x, 0)
    for run in range(0, cols, RUN):
        partial, end = splat(x, 0), min(run + RUN, cols)
        for i in range(run, end, LANES):
            centred = first_lanes((x + i).load_part(end - i) - pivot - rest, end - i, 0.0)
            partial += centred * centred if squares else centred
        if cols <= RUN:
            return _mean_of_lanes(partial, cols)
        total, excess = add_compensated(total, excess, partial)
    return _mean_of_lanes(total, cols)


@helper
def _norm_off_centre_row(
    y: Pointer, x: Pointer, weight: Pointer, bias: Pointer, cols: int, eps: float, remove_mean: bool, mean: float
) -> None:
    """`layer_norm` of x less a value near its mean. That difference is exact, and leaves a small mean to round."""
    pivot = mean if abs(mean) < math.inf else lane_max(x.load_part(1, fill=-math.inf)) + 0.0
    rest = _mean_about(x, cols, pivot, 0.0, False)
    scale = 1 / math.sqrt(_mean_about(x, cols, pivot, rest, True) + eps)
    for i in range(0, cols, LANES):
        values = (x + i).load_part(cols - i)
        normed = (values - pivot - rest if remove_mean else values) * scale
        (y + i).store_part(cols - i, fma(normed, (weight + i).load_part(cols - i), (bias + i).load_part(cols - i)))


@kernel
def layer_norm(
    start: int,
    stop: int,
    scratch: Pointer,
    dst: Data,
    src: Data,
    weight: Parameters,
    bias: Parameters,
    cols: int,
    eps: float,
    remove_mean: bool,
) -> None:
    """Short rows take each pass several at a time, so that one row's sums and divisions overlap the next one's."""
    together, means = _TOGETHER // (cols + LANES) + 1, scratch.viewed("float64")
    scales = means + together
    while start < stop:
        rows, x, y = min(together, stop - start), src + start * cols, dst + start * cols
        for row in range(rows):
            means[row] = row_sum(x + row * cols, cols) / cols
        for row in range(rows):
            variance = _mean_square(x + row * cols, cols, means[row])
            is_centred = means[row] * means[row] <= _FAR_OFF_CENTRE * variance < math.inf
            scales[row] = 1 / math.sqrt(variance + eps) if is_centred else -1.0
        for row in range(rows):
            scale, shift = scales[row], means[row] if remove_mean else 0.0
            if scale < 0:
                _norm_off_centre_row(y, x, weight, bias, cols, eps, remove_mean, means[row])
            else:
                for i in range(0, cols, LANES):
                    _fetch_ahead(y + (rows * cols + i), x + (rows * cols + i))
                    normed = ((x + i).load_part(cols - i) - shift) * scale
                    (y + i).store_part(
                        cols - i, fma(normed, (weight + i).load_part(cols - i), (bias + i).load_part(cols - i))
                    )
            x, y = x + cols, y + cols
        start += rows
