"""When a recording is worth its time. One costs as much as ten to a hundred calls."""

from typing import Final

FEW: Final = 16
"""While a function has had no more signatures than this, each is recorded as soon as it comes again."""

_FREE_ATTEMPTS: Final = 4
"""For one signature, whose recording may be void or lose a table."""

_SHARE: Final = 0.05
"""Beyond that, recording may take this share of the time that the function has run, or would have without replays."""

_MOST_PER_OP: Final = 500e-6
"""A recording that takes longer has compiled kernels, which later ones will find ready."""

_MOST_STEPS: Final = 50_000
_STEPS_PER_OP: Final = 100
"""A replay saves at least the Python of each op, which takes about as long as checking this many objects."""

_STEPS_PER_SECOND: Final = 30e6
_SECONDS_PER_READING: Final = 2e-6
"""About what a reader checks, and what a call without a replay costs besides."""


class Budget:
    def __init__(self) -> None:
        self.signatures = self._walks = 0
        """How many there have been."""
        self.most_steps = 0
        self._credit = self._price = 0.0
        """In seconds. The price is what the last recording took."""

    def note_work(self, ops: int, seconds: float) -> None:
        """The more a call does, the more objects its signature may cover."""
        steps = _STEPS_PER_OP * (ops + 2) + int(_SHARE * seconds * _STEPS_PER_SECOND)
        self.most_steps = max(self.most_steps, min(steps, _MOST_STEPS))

    def earn(self, seconds: float) -> None:
        self._credit += _SHARE * seconds

    def is_among_the_first(self) -> bool:
        return self.signatures < FEW and self.allows_walking()

    def allows_reading(self, steps: int, seconds_per_call: float) -> bool:
        """Whether the calls can bear a look at their signature even if no replay comes of it."""
        return _SECONDS_PER_READING + steps / _STEPS_PER_SECOND < _SHARE * seconds_per_call

    def allows_walking(self) -> bool:
        return self._walks < 3 * FEW or self._credit > 0

    def pay_for_walking(self, seconds: float) -> None:
        self._walks += 1
        self._credit -= seconds if self._walks > 3 * FEW else 0

    def _is_free(self, attempts: int) -> bool:
        return self.signatures <= FEW and attempts < _FREE_ATTEMPTS

    def allows_recording(self, attempts: int, seconds_so_far: float) -> bool:
        """Among many signatures the frequent ones go first: those whose calls have taken as long as a recording."""
        return self._is_free(attempts) or (self._credit > 0 and seconds_so_far >= self._price)

    def pay_for_recording(self, attempts: int, seconds: float, ops: int) -> None:
        self._price = min(seconds, _MOST_PER_OP * (ops + 2))
        self._credit -= 0 if self._is_free(attempts - 1) else self._price
