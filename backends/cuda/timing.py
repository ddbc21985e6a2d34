"""Timing an op on the GPU, without waiting for it.

Events stand around each launch, and not around the op, so the op's Python and the compiling of its kernel lie outside.
An idle GPU would pass the first event at once, and then count its wait for the launch. So a kernel holds the stream
until the host has queued the launch and both events.
"""

import ctypes
import functools
import itertools
import threading
from collections.abc import Callable
from typing import Final

from xnpy.backends.cuda.device import Device
from xnpy.backends.cuda.events import Event
from xnpy.backends.cuda.faults import MAPPED
from xnpy.backends.cuda.launch import Template, grid_of
from xnpy.backends.cuda.stream import Stream

_MOST_CYCLES: Final = 4_000_000
"""About two milliseconds."""
_HOLD: Final = Template("timing.cu", "hold_stream", [(_MOST_CYCLES,)])
_tickets: Final = itertools.count(1)


@functools.cache
def _released(device: Device) -> ctypes.c_int64:
    """The last ticket whose hold may end, in host memory that the GPU reads."""
    word = ctypes.c_int64.from_address(int(device.call("cuMemHostAlloc", ctypes.sizeof(ctypes.c_int64), MAPPED)))
    word.value = 0
    return word


def time_launches(stream: Stream, work: Callable[[], object]) -> Callable[[], float]:
    """Do `work`. The result gives the seconds that this thread's launches took, once they have run."""
    thread, spans = threading.get_ident(), list[tuple[Event, Event]]()

    def timer(launch: Callable[[], None]) -> None:
        start, stop = Event(stream.device, timing=True), Event(stream.device, timing=True)
        released, ticket = _released(stream.device), next(_tickets)
        try:
            _HOLD.launch(stream, (_MOST_CYCLES,), grid_of(1, 1), released=ctypes.addressof(released), ticket=ticket)
            stream.device.call("cuEventRecord", start.handle, stream.ready())
            launch()
            stream.device.call("cuEventRecord", stop.handle, stream.handle)
        finally:
            released.value = max(released.value, ticket)
        spans.append((start, stop))
        # The stream takes a timer out before calling it.
        stream.timers[thread] = timer

    try:
        stream.timers[thread] = timer
        work()
    finally:
        stream.timers.pop(thread, None)
    return lambda: sum(stop.seconds_since(start) for start, stop in spans)
