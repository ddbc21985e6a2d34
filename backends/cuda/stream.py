"""A queue of work on a device: launches, allocations and waits, all in stream order."""

import ctypes
import threading
from collections.abc import Callable
from typing import Any, Final

from xnpy.backends.cuda import driver
from xnpy.backends.cuda.cublas import Cublas
from xnpy.backends.cuda.cudnn import Cudnn
from xnpy.backends.cuda.device import Device
from xnpy.backends.cuda.faults import Faults
from xnpy.core.errors import OutOfMemoryError

_NON_BLOCKING: Final = 1
_SLOTS: Final = 64


class _ParameterBlock(threading.local):
    """Every kernel argument takes 8 bytes, but for a last one that is a struct.

    So one table of pointers serves them all.
    """

    def __init__(self) -> None:
        self.values = (ctypes.c_int64 * _SLOTS)()
        self.table = (ctypes.c_void_p * _SLOTS)(*(ctypes.addressof(self.values) + 8 * slot for slot in range(_SLOTS)))
        self.both = self.values, ctypes.addressof(self.table)


_parameters: Final = _ParameterBlock()


class Stream:
    """The driver takes the context from the stream, so the frequent calls skip making it current unless they fail."""

    def __init__(self, device: Device) -> None:
        api = driver.module("bindings.driver")
        self.device, self.handle = device, device.call("cuStreamCreate", _NON_BLOCKING)
        self.faults = Faults(device)
        self.cublas, self.cudnn = Cublas(device, int(self.handle)), Cudnn(device, int(self.handle))
        self._launch, self._allocate, self._free = api.cuLaunchKernel, api.cuMemAllocFromPoolAsync, api.cuMemFreeAsync
        self._process = driver.process

    def launch(
        self,
        function: Any,
        pack_into: Callable[..., None],
        blocks: int,
        width: int,
        height: int,
        shared: int,
        arguments: tuple[float, ...],
    ) -> None:
        values, table = _parameters.both
        pack_into(values, 0, *arguments)
        if (
            self._process.forked
            or self._launch(function, blocks, 1, 1, width, height, 1, shared, self.handle, table, 0)[0]
        ):
            self.device.call("cuLaunchKernel", function, blocks, 1, 1, width, height, 1, shared, self.handle, table, 0)

    def allocate(self, size: int) -> int:
        if not self._process.forked and size <= self.device.memory:
            status, address = self._allocate(size, self.device.pool, self.handle)
            if not status:
                return int(address)
        return self._allocate_after_trimming(size)

    def _allocate_after_trimming(self, size: int) -> int:
        device = self.device
        try:
            if size <= device.memory:
                device.call("cuStreamSynchronize", self.handle)
                device.call("cuMemPoolTrimTo", device.pool, 0)
                return int(device.call("cuMemAllocFromPoolAsync", size, device.pool, self.handle))
        except OutOfMemoryError:
            pass
        free, total = device.call("cuMemGetInfo")
        raise OutOfMemoryError(
            f"alloc_uninit: {device.name} has no room for {size} bytes: {free} of its {total} are free"
        )

    def free(self, address: int) -> None:
        """Finalizers call this, so it never raises. A forked child must not touch its parent's memory."""
        if not self._process.forked:
            self._free(address, self.handle)

    def synchronize(self) -> None:
        self.device.call("cuStreamSynchronize", self.handle)
        self.faults.raise_pending()


_shared: Final[dict[Device, Stream]] = {}
_creating: Final = threading.Lock()


def shared_stream(device: Device) -> Stream:
    """The stream that every backend instance on a device uses."""
    with _creating:
        if device not in _shared:
            _shared[device] = Stream(device)
        return _shared[device]
