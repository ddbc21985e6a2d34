"""Capture on the CPU: kernel launches written down as their packed arguments, and replayed by native code."""

import ctypes
import functools
import itertools
from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

from xnpy.backends.cpu import threads
from xnpy.backends.cpu.entry import Entry, Fault, Routine, int64s, this_thread


class Launch(NamedTuple):
    kernel: Entry
    block: bytes
    items: int
    chunk: int
    explain: Callable[..., Exception] | None = None
    """Makes the error for a bad value that the kernel reports."""


Step: TypeAlias = Launch | Callable[[], None]


@functools.cache
def _player() -> Routine:
    return Routine("threads.replay")


class _Stretch:
    """Launches with no Python between them."""

    def __init__(self, launches: list[Launch], fault: Fault) -> None:
        self._launches, self._fault = launches, fault
        blocks = [ctypes.cast(ctypes.c_char_p(each.block), ctypes.c_void_p).value or 0 for each in launches]
        self._table = b"".join(
            int64s(each.kernel.address, block, each.items, each.chunk)
            for each, block in zip(launches, blocks, strict=True)
        )
        self._most_chunks = max(-(-each.items // each.chunk) for each in launches)

    def __call__(self) -> None:
        player, pool = _player(), threads.pool
        block = player.pack(pool=pool.state, fault=self._fault.address, launches=self._table)
        pool.call(player, block, pool.size, len(self._launches), self._most_chunks)
        if (report := self._fault.take()) and (explain := self._launches[report[0] - 1].explain):
            raise explain(*report[1:])


def capture(work: Callable[[], None]) -> Callable[[], None]:
    """Record the launches of `work` on this thread."""
    steps: list[Step] = []
    fault, own_fault = Fault(), this_thread.fault
    try:
        this_thread.tape, this_thread.fault = steps, fault
        work()
    finally:
        this_thread.tape, this_thread.fault = None, own_fault
    parts: list[Callable[[], None]] = []
    for are_launches, group in itertools.groupby(steps, lambda step: isinstance(step, Launch)):
        run: list[Any] = list(group)
        parts += [_Stretch(run, fault)] if are_launches else run
    # Load the player now, so that a replay never waits for the compiler.
    _player()

    def replay() -> None:
        for part in parts:
            part()

    return replay
