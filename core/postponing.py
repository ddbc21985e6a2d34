"""Stretches of work in which a device may put its ops off, so that all the kernels that they lack compile at once."""

import threading
from collections.abc import Callable
from typing import Final, ParamSpec, TypeVar

Parameters = ParamSpec("Parameters")
Result = TypeVar("Result")


class _ThisThread(threading.local):
    endings: set[Callable[[], None]] | None = None
    """None outside such a stretch. A device that puts an op off adds a function that launches all that it holds."""


this_thread: Final = _ThisThread()


def allowed(work: Callable[Parameters, Result], *args: Parameters.args, **kwargs: Parameters.kwargs) -> Result:
    """Do `work`. When it returns or raises, all its ops have reached their devices."""
    outer, endings = this_thread.endings, set[Callable[[], None]]()
    try:
        this_thread.endings = endings
        return work(*args, **kwargs)
    finally:
        this_thread.endings = outer
        for ending in endings:
            ending()
