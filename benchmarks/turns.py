"""Timing that is fair on a machine whose speed wanders."""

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
