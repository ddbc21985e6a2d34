"""Order between streams that use each other's buffers, and keeping out of the host program's graph captures.

When an op on stream B uses a buffer of stream A, two waits keep the order of the calls. B waits at once for what A has
queued, since that may write the buffer. And A must wait for B's op before it queues more. That op is not queued yet, so
A only notes B as a "leader", and waits when it is next used. A is then B's "follower".
"""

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
        self.backlog = device.backlog
        self._capture_status = api.cuStreamIsCapturing
        self.knows_context = handle != LEGACY_STREAM
        """Whether the driver can tell the context from the handle, so that a call need not make it current first.

        It cannot for the legacy stream, whose handle means the default stream of whichever context is current.
        """
        self.may_be_captured = False
        """Whether the host program has the handle, and so could capture it. Only then does each use check for that."""
        self.leaders: dict[tuple[weakref.ref[Queue], threading.Thread], None] = {}
        """An ordered set of the streams that have used this one's buffers, each with the thread that called the op."""
        self._followers: weakref.WeakSet[Queue] = weakref.WeakSet()

    def __del__(self) -> None:
        # The host program may destroy the handle once this object is gone. The followers could then no longer wait for
        # it, so they wait now.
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
        """The handle, after the check and the waits that must come before new work."""
        if self.backlog:
            self.backlog.flush()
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
            # One of the streams is being captured, and an event between them would pull the other into that graph.
            # So the host waits instead.
            self.device.wait_for_all_streams()

    def take_turn(self, other: "Queue") -> None:
        """The calling thread is about to queue an op here that uses a buffer of `other`: order the two."""
        if self.backlog:
            self.backlog.flush()
        other.catch_up()
        self._wait_for(other)
        self._followers.add(other)
        other.leaders[weakref.ref(self), threading.current_thread()] = None

    def catch_up(self) -> None:
        """Make this stream wait for its leaders, and forget those that it need not wait for again."""
        for entry in list(self.leaders):
            # An entry is made just before its op is queued. If another thread made it, this wait may come too early to
            # cover that op. So the entry stays until its own thread gets here, or has ended.
            leader, is_queued = entry[0](), entry[1] is threading.current_thread() or not entry[1].is_alive()
            if leader:
                self._wait_for(leader)
            if is_queued or not leader:
                self.leaders.pop(entry, None)
