"""Points in a stream, for order and for timing."""

from typing import final

from xnpy.backends.cuda import driver
from xnpy.backends.cuda.device import Device
from xnpy.core.errors import ArgumentError, needs
from xnpy.core.lifetime import Lease, only_if

NO_TIMING, _NOT_READY = 2, 600


@final
class Event:
    """The work that a stream held when `CudaBackend.record_event` was called."""

    def __init__(self, device: Device, *, timing: bool = False) -> None:
        self._device, self._timing = device, timing
        self._event, self._lease = device.call("cuEventCreate", 0 if timing else NO_TIMING), Lease()
        destroy = driver.module("bindings.driver").cuEventDestroy
        self._lease.__del__ = only_if(driver.process.may_call, destroy, self._event)

    @property
    def handle(self) -> int:
        """The CUevent, for another library's stream to wait on. It lasts as long as this object."""
        return int(self._event)

    def is_done(self) -> bool:
        """Whether that work has finished."""
        with self._device.current():
            (status,) = driver.module("bindings.driver").cuEventQuery(self._event)
        if status and status != _NOT_READY:
            raise driver.error_for("cuEventQuery", status)
        return not status

    def synchronize(self) -> None:
        """Wait for that work."""
        self._device.call("cuEventSynchronize", self._event)

    def seconds_since(self, start: "Event") -> float:
        """The GPU's time between two events that were recorded with `timing=True`. Waits for both."""
        if not (isinstance(start, Event) and self._timing and start._timing):
            raise ArgumentError(needs("seconds_since", "both events", "recorded with timing=True", "one without"))
        start.synchronize()
        self.synchronize()
        return float(self._device.call("cuEventElapsedTime", start._event, self._event)) / 1000
