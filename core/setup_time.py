"""The time that each thread has spent in compiling and loading kernels, which a profile takes off its ops' times."""

import threading
import time
from collections.abc import Callable
from typing import Final, TypeVar

Result = TypeVar("Result")


class _ThisThread(threading.local):
    seconds = 0.0


this_thread: Final = _ThisThread()


def clock() -> float:
    """Seconds on a clock that stands still while this thread compiles or loads a kernel."""
    return time.perf_counter() - this_thread.seconds


def counted(setup: Callable[[], Result]) -> Result:
    """Call `setup` with `clock` standing still."""
    before, start = this_thread.seconds, time.perf_counter()
    try:
        return setup()
    finally:
        this_thread.seconds = before + time.perf_counter() - start
