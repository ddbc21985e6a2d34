"""The time that one call takes on its device."""

import time
from collections.abc import Callable
from typing import Any, Final, NamedTuple

from xnpy.core import hooks, setup_time
from xnpy.core.hooks import Call

_TRANSFERS: Final = ("upload", "to_numpy")


class Lap(NamedTuple):
    start: float
    """When the call was made, by `time.perf_counter`."""
    seconds: Callable[[], float]
    """May wait for the device."""


def timed(call: Call, run: hooks.Hook) -> tuple[Any, Lap]:
    """Run the call. A backend with `_time_launches` has its device time them, and any other is waited for."""
    backend = call.backend
    if call.method.op.name not in _TRANSFERS and (time_launches := getattr(backend, "_time_launches", None)):
        return None, Lap(time.perf_counter(), time_launches(lambda: run(call)))
    backend.synchronize()
    start, began = time.perf_counter(), setup_time.clock()
    result = run(call)
    backend.synchronize()
    seconds = setup_time.clock() - began
    return result, Lap(start, lambda: seconds)
