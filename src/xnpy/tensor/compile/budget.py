"""When compiling is worth its time. A recording costs as much as twenty to a hundred calls."""

from typing import Final

FEW: Final = 16
"""While a function has had no more signatures than this, each is recorded as soon as it comes again."""

_FREE_ATTEMPTS: Final = 4
"""One signature may be recorded this often at no charge, as a recording may be void, or lose one of its tables."""

_MOST_FRUITLESS: Final = 4
"""First calls are no longer observed once so many in a row have run no new code."""

_SHARE: Final = 0.05
"""Beyond what is free, compiling may take this share of the function's own time, and what its replays have saved."""

_LIKELY_GAIN: Final = 0.5
"""The share of a call's time that a replay saves."""

# Rough times, in seconds. Only their proportions matter, and those differ little between machines.
_RECORDING, _RECORDING_AN_OP = 1.5e-3, 300e-6
_SAVED_BY_AN_OP: Final = 3e-6
_READING, _READING_A_STEP = 2e-6, 30e-9

_MOST_OVER_USUAL: Final = 4
_MOST_STEPS: Final = 50_000


def _usual_price(ops: int) -> float:
    return _RECORDING + _RECORDING_AN_OP * ops


class Budget:
    def __init__(self) -> None:
        self.signatures = 0
        """How many signatures the function has had."""
        self._free_walks, self._fruitless = 3 * FEW, 0
        self.most_steps = 0
        """How many objects a signature may cover."""
        self._credit = self._price = 0.0
        """In seconds: what compiling may still spend, and what a recording is likely to cost."""

    def note_work(self, ops: int, seconds: float) -> None:
        """The more a call does, the more its recording costs, and the more it is worth checking for a replay."""
        worth = _SAVED_BY_AN_OP * (ops + 2) + _SHARE * seconds
        self.most_steps = max(self.most_steps, min(int(worth / _READING_A_STEP), _MOST_STEPS))
        self._price = self._price or _usual_price(ops)

    def earn(self, seconds_run: float, ops_replayed: int) -> None:
        self._credit += _SHARE * seconds_run + _SAVED_BY_AN_OP * ops_replayed

    def allows_observing(self) -> bool:
        return self.signatures < FEW and self._fruitless < _MOST_FRUITLESS and self.allows_walking()

    def note_observation(self, *, found_new_code: bool) -> None:
        self._fruitless = 0 if found_new_code else self._fruitless + 1

    def note_doubt(self) -> None:
        """Cut the free work. A function that changes its state has a new signature in each call, none worth any."""
        self._fruitless, self._free_walks = _MOST_FRUITLESS, min(self._free_walks, _MOST_FRUITLESS)

    def allows_reading(self, steps: int, seconds_per_call: float) -> bool:
        """Whether the calls can bear a look at their signature even if no replay comes of it."""
        return _READING + _READING_A_STEP * steps < _SHARE * seconds_per_call

    def allows_walking(self) -> bool:
        return self._free_walks > 0 or self._credit > 0

    def pay_for_walking(self, seconds: float) -> None:
        self._free_walks -= 1
        self._credit -= seconds if self._free_walks < 0 else 0

    def allows_recording(self, attempts: int, seconds_so_far: float) -> bool:
        """Among many signatures the frequent ones go first: those that are likely to win a recording's time back."""
        if self.signatures <= FEW and attempts < _FREE_ATTEMPTS:
            return True
        return self._price <= min(self._credit, _LIKELY_GAIN * seconds_so_far)

    def pay_for_recording(self, ops: int, seconds: float) -> None:
        """The price is capped: a very slow recording has loaded code, which later ones will find ready."""
        self._price = min(seconds, _MOST_OVER_USUAL * _usual_price(ops))
        self._credit -= self._price
