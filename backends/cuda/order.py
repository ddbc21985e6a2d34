"""Order between streams that use each other's buffers, and keeping out of the host program's graph captures."""

import contextlib
import threading
import weakref
from typing import Any, Final

from xnpy.backends.cuda import driver
from xnpy.backends.cuda.device import Device
from xnpy.backends.cuda.events import Event
from xnpy.core.errors import CaptureError

LEGACY_STREAM: Final = 1


def foreign_capture() -> CaptureError:
    return CaptureError(
        "another library is capturing this stream into a CUDA graph, whose replays would write to memory that xnpy has "
        "reused by then; call xnpy outside that capture, or record it with xnpy.capture"
    )


class Queue:
    """A stream's handle, and the other streams whose work its next work must wait for."""

    def __init__(self, device: Device, handle: int) -> None:
        api = driver.module("bindings.driver")
        self.device, self.number, self.handle = device, handle, api.CUstream(handle)
        self._capture_status = api.cuStreamIsCapturing
        self.knows_context = handle != LEGACY_STREAM
        """The legacy stream is that of whichever context is current. Any other tells the driver its own."""
        self.may_be_captured = False
        """Whether the host program has the handle. Only then is each use worth a check."""
        self.leaders: dict[tuple[weakref.ref[Queue], threading.Thread], None] = {}
        """Each stream that has used this one's buffers, with the thread that made it do so."""
        self._followers: weakref.WeakSet[Queue] = weakref.WeakSet()

    def __del__(self) -> None:
        # The host program may destroy the stream next, so its followers are ordered after it now.
        with contextlib.suppress(Exception):
            for follower in list(self._followers):
                follower._wait_for(self)

    def is_captured(self, stream: Any = None) -> bool:
        """Whether a graph capture is in progress on this stream, or on another that is given."""
        if driver.process.forked:
            raise driver.forked_error()
        failed, status = self._capture_status(self.handle if stream is None else stream)
        return not failed and bool(status)

    def refuse_capture(self) -> None:
        if self.is_captured():
            self.may_be_captured = True
            raise foreign_capture()

    def record(self, *, timing: bool = False) -> Event:
        event = Event(self.device, timing=timing)
        self.device.call("cuEventRecord", event.handle, self.ready())
        return event

    def ready(self) -> Any:
        """The handle, for queueing work."""
        if self.may_be_captured:
            self.refuse_capture()
        if self.leaders:
            self.catch_up()
        return self.handle

    def order(self, first: int, then: int) -> None:
        """Make the stream `then` wait for what the stream `first` holds now."""
        if first != then:
            with self.device.current():
                if self.is_captured(first) or self.is_captured(then):
                    raise foreign_capture()
                event = Event(self.device)
                driver.call("cuEventRecord", event.handle, first)
                driver.call("cuStreamWaitEvent", then, event.handle, 0)

    def _wait_for(self, other: "Queue") -> None:
        try:
            self.order(other.number, self.number)
        except CaptureError:
            # An event would tie the two streams into the graph.
            self.device.wait_for_all_streams()

    def take_turn(self, other: "Queue") -> None:
        """The calling thread is about to queue an op here that uses a buffer of `other`."""
        other.catch_up()
        self._wait_for(other)
        self._followers.add(other)
        other.leaders[weakref.ref(self), threading.current_thread()] = None

    def catch_up(self) -> None:
        for entry in list(self.leaders):
            # Another thread may not have queued its op yet, so its entry stays until it is known to have done so.
            leader, is_queued = entry[0](), entry[1] is threading.current_thread() or not entry[1].is_alive()
            if leader:
                self._wait_for(leader)
            if is_queued or not leader:
                self.leaders.pop(entry, None)
