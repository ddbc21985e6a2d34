"""Timing an op on the GPU, without waiting for it.

Events stand around each launch, and not around the op, so the op's Python and the compiling of its kernel lie outside.
"""

import threading
from collections.abc import Callable
from typing import Final

from xnpy.backends.cuda.events import Event
from xnpy.backends.cuda.launch import Template, grid_of
from xnpy.backends.cuda.stream import Stream

_HOLD: Final = Template("timing.cu", "hold_stream", [("int64",)])
_HOLD_CYCLES: Final = 150_000
"""About 80 microseconds. An idle GPU would pass the first event at once, and then count its wait for the launch."""


def time_launches(stream: Stream, work: Callable[[], object]) -> Callable[[], float]:
    """Do `work`. The result gives the seconds that this thread's launches took, once they have run."""
    thread, spans = threading.get_ident(), list[tuple[Event, Event]]()

    def timer(launch: Callable[[], None]) -> None:
        start, stop = Event(stream.device, timing=True), Event(stream.device, timing=True)
        _HOLD.launch(stream, ("int64",), grid_of(1, 1), cycles=_HOLD_CYCLES)
        stream.device.call("cuEventRecord", start.handle, stream.handle)
        launch()
        stream.device.call("cuEventRecord", stop.handle, stream.handle)
        spans.append((start, stop))
        # The stream takes a timer out before calling it.
        stream.timers[thread] = timer

    try:
        stream.timers[thread] = timer
        work()
    finally:
        stream.timers.pop(thread, None)
    return lambda: sum(stop.seconds_since(start) for start, stop in spans)
