"""Timing that is fair on a machine whose speed wanders."""

import functools
import math
import statistics
import time
from collections.abc import Callable, Sequence


def medians(trials: Sequence[Callable[[], float]], rounds: int, *, rests: bool = True) -> list[float]:
    """The median of each trial's figure, after a round that warms up. They take turns."""

    def rested(trial: Callable[[], float]) -> float:
        # A library's threads spin for a while after its last call, and would slow the next library down.
        time.sleep(0.02 * rests)
        return trial()

    figures = [[rested(trial) for trial in trials] for _ in range(rounds + 1)]
    return [statistics.median(column) for column in zip(*figures[1:], strict=True)]


def rate(amount: float, work: Callable[[], object]) -> float:
    """`amount` for each second that `work` takes."""
    start = time.perf_counter()
    work()
    return amount / (time.perf_counter() - start)


def seconds_per_call(work: Callable[[], object], wait: Callable[[], object], calls: int = 1) -> float:
    wait()
    start = time.perf_counter()
    for _ in range(calls):
        work()
    wait()
    return (time.perf_counter() - start) / calls


def trial_of(seconds: float, work: Callable[[], object], wait: Callable[[], object]) -> float:
    """The time of one call, over as many as take about so long."""
    return seconds_per_call(work, wait, math.ceil(seconds / seconds_per_call(work, wait)))


def seconds_each(
    calls: Sequence[Callable[[], object]],
    wait: Callable[[], object],
    rounds: int,
    trial: float = 0.03,
    *,
    rests: bool = True,
) -> list[float]:
    """The median time of each call, which in each round is repeated for about `trial` seconds."""

    def timed(call: Callable[[], object], repeats: int) -> float:
        call()
        return seconds_per_call(call, wait, repeats)

    repeats = [max(1, min(200, round(trial / timed(call, 1)))) for call in calls]
    return medians([functools.partial(timed, *each) for each in zip(calls, repeats, strict=True)], rounds, rests=rests)
