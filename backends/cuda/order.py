"""Order between streams that use each other's buffers."""

import contextlib
import threading
import weakref
from typing import Any

from xnpy.backends.cuda import driver
from xnpy.backends.cuda.device import Device
from xnpy.backends.cuda.events import Event


class Queue:
    """A stream's handle, and the other streams whose work its next work must wait for."""

    def __init__(self, device: Device, handle: int) -> None:
        self.device, self.number, self.handle = device, handle, driver.module("bindings.driver").CUstream(handle)
        self.leaders: dict[tuple[weakref.ref[Queue], threading.Thread], None] = {}
        """Each stream that has used this one's buffers, with the thread that made it do so."""
        self._followers: weakref.WeakSet[Queue] = weakref.WeakSet()

    def __del__(self) -> None:
        # The host program may destroy the stream next, so its followers are ordered after it now.
        with contextlib.suppress(Exception):
            for follower in list(self._followers):
                self.order(self.number, follower.number)

    def record(self, *, timing: bool = False) -> Event:
        event = Event(self.device, timing=timing)
        self.device.call("cuEventRecord", event.handle, self.ready())
        return event

    def ready(self) -> Any:
        """The handle, for queueing work."""
        if self.leaders:
            self.catch_up()
        return self.handle

    def order(self, first: int, then: int) -> None:
        """Make the stream `then` wait for what the stream `first` holds now."""
        if first != then:
            event = Event(self.device)
            self.device.call("cuEventRecord", event.handle, first)
            self.device.call("cuStreamWaitEvent", then, event.handle, 0)

    def take_turn(self, other: "Queue") -> None:
        """The calling thread is about to queue an op here that uses a buffer of `other`."""
        other.catch_up()
        self.order(other.number, self.number)
        self._followers.add(other)
        other.leaders[weakref.ref(self), threading.current_thread()] = None

    def catch_up(self) -> None:
        for entry in list(self.leaders):
            # Another thread may not have queued its op yet, so its entry stays until it is known to have done so.
            leader, is_queued = entry[0](), entry[1] is threading.current_thread() or not entry[1].is_alive()
            if leader:
                self.order(leader.number, self.number)
            if is_queued or not leader:
                self.leaders.pop(entry, None)
