"""Drawing a token from each row of logits, without sorting them.

- top_k finds the k-th logit by bisection.
- The draw is a race. Each token gets an exponential wait, and the largest probability / wait wins.
- top_p sums the probabilities that rank before the winner. If they reach top_p, the race is run again among those.

A cut is (least, last): it keeps the logits above `least`, and those equal to it up to token `last`. A row is split into
segments whose largest logits are kept, so that each pass skips the segments that lie below its cut.
"""

import math
from typing import Annotated, Any, Final, NamedTuple, TypeAlias

from xnpy.kernels.cpu.lanes import lane_max, lane_sum, larger, splat, workspace
from xnpy.kernels.cpu.language import Data, Int64s, Pointer, Vec, any_lane, as_vec, helper, kernel, lane_numbers, select
from xnpy.kernels.cpu.random import in_order, philox
from xnpy.kernels.cpu.target import LANES
from xnpy.kernels.cpu.transcendental import exp_of_negative, log

_Float32s: TypeAlias = Annotated[Pointer, "float32"]

_RUN: Final = 4 * LANES
"""The tokens that one call of the generator serves."""
_MOST_SEGMENTS: Final = 1 << 16
_LAST_TOKEN: Final = 2**31


class Row(NamedTuple):
    logits: Pointer
    cols: int
    segment: int
    peaks: Pointer


class Race(NamedTuple):
    peak: Any
    coldness: Any
    """1 / temperature."""
    min_p: Any
    seed: int
    offset: int
    stream: int


def _logits(row: Row, first: int) -> Vec:
    return (row.logits + first).load_part(row.cols - first, fill=-math.inf)


def _key_of(x: Vec) -> Any:
    """An int64 that rises with the float, and is the same for both zeros."""
    magnitude = abs(x).bitcast(f"int{x.bits}").to("int64")
    return select(x < 0, -magnitude, magnitude)


def _value_of(key: Any, like: Pointer) -> Any:
    magnitude = abs(as_vec(key)).to(like.compute.replace("float", "int")).bitcast(like.compute)
    return select(as_vec(key) < 0, -magnitude, magnitude)


def _float32(x: Any) -> Any:
    return as_vec(x).to("float32")


def _shares(row: Row, race: Race, first: int, least: Any, last: int) -> Vec:
    """Each token's probability over the largest one, or 0 for the tokens that the cut drops."""
    x = _logits(row, first)
    is_kept = (x > least) | (x.equals(least) & (lane_numbers("int64") <= last - first))
    below = select(x.equals(race.peak), 0.0, (x - race.peak) * race.coldness.to(x.dtype))
    return select(is_kept, exp_of_negative(below.to("float32")), 0.0)


def _units(race: Race, first: int) -> list[Vec]:
    """A uniform draw above 0 and below 1 for each token of a run."""
    counters = lane_numbers("uint64") + as_vec(race.stream << 32 | first >> 2).to("uint64")
    words = in_order(philox(counters, as_vec(race.seed), as_vec(race.offset)))
    quarters = [quarter for half in words.halves() for quarter in half.halves()]
    units = [each.to("float32") * 2.0**-32 + 2.0**-33 for each in quarters]
    return [select(u < 1.0, u, 1 - 2.0**-24) for u in units]


def _run_of(spare: Pointer, row: Row, race: Race, first: int, least: Any, last: int, to_beat: Any) -> Any:
    """Store a run's shares in `spare`, and after them its uniform draws. Gives whether any token might beat `to_beat`.

    A wait is longer than its draw, so this test needs no logarithm.
    """
    may_win = as_vec(False)
    for i, u in enumerate(_units(race, first)):
        p = _shares(row, race, first + i * LANES, least, last)
        (spare + i * LANES).store(p)
        (spare + (_RUN + i * LANES)).store(u)
        may_win |= any_lane(p > u * to_beat)
    return may_win


def _wait(u: Vec) -> Any:
    return _float32(-log(1.0 - u.to("float64")))


@helper
def _find_peaks(row: Row) -> Any:
    """Note each segment's largest logit. Gives the row's largest, or NaN if it has one."""
    highest, nans = splat(row.logits, -math.inf), splat(row.logits, 0)
    for start in range(0, row.cols, row.segment):
        peaks = splat(row.logits, -math.inf)
        for first in range(start, min(start + row.segment, row.cols), LANES):
            x = _logits(row, first)
            peaks, nans = larger(x, peaks), select(x.equals(x), nans, x)
        row.peaks[start // row.segment], highest = lane_max(peaks), larger(peaks, highest)
    return lane_max(highest) + lane_sum(nans)


@helper
def _count_from(row: Row, least: Any, most: int) -> int:
    """How many logits reach `least`. It stops once they are more than `most`."""
    count, start = 0, 0
    for number in range((row.cols + row.segment - 1) // row.segment):
        if row.peaks[number] >= least:
            found = splat(row.logits, 0)
            for first in range(start, min(start + row.segment, row.cols), LANES):
                found = select(_logits(row, first) >= least, found + 1.0, found)
            count += lane_sum(found).to("int64")
            if count > most:
                break
        start += row.segment
    return count


@helper
def _equal_token(row: Row, logit: Any, rank: int) -> int:
    """The `rank`-th token with this logit, counted from 1."""
    for number in range((row.cols + row.segment - 1) // row.segment):
        if row.peaks[number] >= logit:
            for token in range(number * row.segment, min((number + 1) * row.segment, row.cols)):
                rank -= 1 if row.logits[token] == logit else 0
                if not rank:
                    return token
    return row.cols


@helper
def _first_k(row: Row, peak: Any, k: int) -> tuple[Any, int]:
    """The cut that keeps the k largest logits."""
    low, high = _key_of(lane_max(splat(row.logits, -math.inf))), _key_of(peak)
    while low < high:
        middle = (low >> 1) + (high >> 1) + ((low | high) & 1)
        count = _count_from(row, _value_of(middle, row.logits), k)
        if count == k:
            return _value_of(middle, row.logits), _LAST_TOKEN
        low, high = (middle, high) if count > k else (low, middle - 1)
    least = _value_of(low, row.logits)
    return least, _equal_token(row, least, k - _count_from(row, _value_of(low + 1, row.logits), k))


@helper
def _mass(row: Row, race: Race, least: Any, last: int) -> float:
    """The sum of the shares that a cut keeps."""
    total = 0.0
    for number in range((row.cols + row.segment - 1) // row.segment):
        if row.peaks[number] >= least:
            start = number * row.segment
            shares = _shares(row, race, start, least, last)
            for first in range(start + LANES, min(start + row.segment, row.cols), LANES):
                shares += _shares(row, race, first, least, last)
            total += lane_sum(shares).to("float64")
    return total


@helper
def _fastest(row: Row, race: Race, least: Any, last: int, spare: Pointer) -> int:
    """The winner of the race among the tokens that a cut keeps."""
    winner, best = 0, _float32(0)
    for number in range((row.cols + row.segment - 1) // row.segment):
        if row.peaks[number] >= least:
            for first in range(number * row.segment, min((number + 1) * row.segment, row.cols), _RUN):
                for i in range(_RUN if _run_of(spare, row, race, first, least, last, best) else 0):
                    p, u = spare[i], spare[_RUN + i]
                    if p > u * best and p >= race.min_p and p / _wait(u) > best:
                        winner, best = first + i, p / _wait(u)
    return winner


@helper
def _draw(row: Row, race: Race, top_k: int, top_p: float, spare: Pointer) -> int:
    least, last = (
        _first_k(row, race.peak, top_k) if 0 < top_k < row.cols else (lane_max(splat(row.logits, -math.inf)), -1)
    )
    enough, winner = top_p * _mass(row, race, least, last) if top_p < 1 else 0.0, -1
    while winner < 0:
        token = _fastest(row, race, least, last, spare)
        least, last = row.logits[token], token - 1
        before = _mass(row, race, least, last) if top_p < 1 else 0.0
        winner = token if before == 0 or before < enough else -1
    return winner


@kernel
def sample(
    start: int,
    stop: int,
    scratch: Pointer,
    dst: Int64s,
    logits: Data,
    seeds: Int64s,
    offsets: Int64s,
    top_ks: Int64s,
    temperatures: _Float32s,
    top_ps: _Float32s,
    min_ps: _Float32s,
    fault: Int64s,
    cols: int,
    seed: int,
    offset: int,
    top_k: int,
    temperature: float,
    top_p: float,
    min_p: float,
) -> None:
    """A work item is one row. An option is read from its pointer for each row, or else is the number of that name."""
    spare, segment = scratch.viewed("float32"), (cols // (2 * _RUN * _MOST_SEGMENTS) + 1) * 2 * _RUN
    for number in range(start, stop):
        row = Row(logits + number * cols, cols, segment, workspace(scratch, logits) + 2 * _RUN)
        k, peak = top_ks[number] if top_ks.is_given() else top_k, _find_peaks(row)
        heat = temperatures[number] if temperatures.is_given() else _float32(temperature)
        mass = top_ps[number] if top_ps.is_given() else _float32(top_p)
        floor = min_ps[number] if min_ps.is_given() else _float32(min_p)
        # A bad argument is reported by its place in the op's `checks_on_device`.
        bad = 0 if not peak > -math.inf else 1 if not 0 <= heat < math.inf else 2 if k < 0 else -1
        bad = bad if bad >= 0 else 3 if not 0 <= mass <= 1 else 4 if not 0 <= floor <= 1 else -1
        if bad >= 0:
            fault[0], fault[1], fault[2] = 1, number, bad
        elif heat == 0:
            dst[number] = _equal_token(row, peak, 1)
        else:
            key, stream = (seeds[number], 0) if seeds.is_given() else (seed, number)
            race = Race(peak, 1.0 / heat, floor, key, offsets[number] if offsets.is_given() else offset, stream)
            dst[number] = _draw(row, race, k, mass.to("float64"), spare)
