"""A queue of work on a device: launches, allocations and waits, all in stream order."""

from __future__ import annotations

import collections
import contextlib
import ctypes
import threading
import weakref
from collections.abc import Callable
from typing import Any, Final

from xnpy.backends.cuda import driver
from xnpy.backends.cuda.cublas import Cublas
from xnpy.backends.cuda.cudnn import Cudnn
from xnpy.backends.cuda.device import Device
from xnpy.backends.cuda.events import Event
from xnpy.backends.cuda.faults import Faults
from xnpy.backends.cuda.pool import Pool
from xnpy.backends.cuda.staging import Staging
from xnpy.core.errors import ArgumentError, OutOfMemoryError, needs

LEGACY_STREAM, _PER_THREAD_STREAM = 1, 2
_NON_BLOCKING: Final = 1
SLOTS: Final = 64


class _ParameterBlock(threading.local):
    """Every kernel argument takes 8 bytes, but for a last one that is a struct, so one table of pointers serves all."""

    def __init__(self) -> None:
        self.values = (ctypes.c_int64 * SLOTS)()
        self.table = (ctypes.c_void_p * SLOTS)(*(ctypes.addressof(self.values) + 8 * slot for slot in range(SLOTS)))
        self.both = self.values, ctypes.addressof(self.table)


_parameters: Final = _ParameterBlock()


class _Shared:
    """What the streams of one device have in common."""

    def __init__(self, device: Device) -> None:
        self.pool, self.staging = Pool(device), Staging(device)
        self.streams: weakref.WeakValueDictionary[int, Stream] = weakref.WeakValueDictionary()
        self.to_free: collections.deque[int] = collections.deque()
        """Dropped allocations that other streams may still be using."""
        self.to_return: collections.deque[tuple[Event, object]] = collections.deque()
        """Dropped loans from other libraries, each with the point after which no kernel of ours uses it."""
        self.own = Stream(device, self, int(device.call("cuStreamCreate", _NON_BLOCKING)), None)


class Stream:
    """The driver takes the context from the stream, so the frequent calls skip making it current unless they fail."""

    def __init__(self, device: Device, shared: _Shared, handle: int, keeper: object) -> None:
        api = driver.module("bindings.driver")
        self.device, self.handle, self._shared, self._keeper = device, api.CUstream(handle), shared, keeper
        self.pool, self.staging, self.faults = shared.pool, shared.staging, Faults(device)
        self.cublas, self.cudnn = Cublas(device, handle), Cudnn(device, handle)
        self._launch, self._allocate, self._free = api.cuLaunchKernel, api.cuMemAllocFromPoolAsync, api.cuMemFreeAsync
        self._process = driver.process
        # The legacy stream is that of whichever context is current.
        self._knows_context = handle != LEGACY_STREAM
        self._is_quick = self._knows_context and self.pool.in_use
        self.leaders: set[Stream] = set()
        """Streams that have used this one's buffers. Its next work must wait for theirs."""

    # Order

    def record(self, *, timing: bool = False) -> Event:
        event = Event(self.device, timing=timing)
        self.device.call("cuEventRecord", event.handle, self.ready())
        return event

    def order(self, first: int, then: int) -> None:
        """Make the stream `then` wait for what the stream `first` holds now."""
        if first != then:
            event = Event(self.device)
            self.device.call("cuEventRecord", event.handle, first)
            self.device.call("cuStreamWaitEvent", then, event.handle, 0)

    def ready(self) -> Any:
        """The handle, for queueing work."""
        with contextlib.suppress(KeyError):
            while self.leaders:
                self.order(int(self.leaders.pop().handle), int(self.handle))
        return self.handle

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
        handle, (values, table) = self.ready() if self.leaders else self.handle, _parameters.both
        pack_into(values, 0, *arguments)
        quick = self._knows_context and not self._process.forked
        if not quick or self._launch(function, blocks, 1, 1, width, height, 1, shared, handle, table, 0)[0]:
            self.device.call("cuLaunchKernel", function, blocks, 1, 1, width, height, 1, shared, handle, table, 0)

    def synchronize(self) -> None:
        self.settle(self.pool.cache_limit)
        self.faults.raise_pending()

    # Memory

    def settle(self, cached: int) -> None:
        """Wait for the queued work, and give back the freed memory beyond `cached` bytes."""
        with self.device.current():
            self._free_shared()
            driver.call("cuStreamSynchronize", self.ready())
            self._return_loans()
            self.pool.trim(cached)

    def allocate(self, size: int) -> int:
        if self._shared.to_free or self._shared.to_return:
            self._free_shared()
            self._return_loans()
        if self._is_quick and not self._process.forked and size <= self.device.memory:
            status, address = self._allocate(size, self.pool.handle, self.handle)
            if not status:
                return int(address)
        for trimmed in (False, True) if size <= self.device.memory else ():
            if trimmed:
                self.device.call("cuCtxSynchronize")
                self.settle(0)
            with contextlib.suppress(OutOfMemoryError):
                if self.pool.in_use:
                    return int(self.device.call("cuMemAllocFromPoolAsync", size, self.pool.handle, self.handle))
                return int(self.device.call("cuMemAlloc", size))
        # A request that fails leaves the pool holding all that it could get.
        self.settle(0)
        free, total = self.device.call("cuMemGetInfo")
        figures = f"{free} of its {total} are free, and xnpy's tensors hold {self.pool.stats().live}"
        raise OutOfMemoryError(f"alloc_uninit: {self.device.name} has no room for {size} bytes: {figures}")

    def free(self, address: int, is_shared: bool) -> None:
        """Finalizers call this, so it never raises. A forked child must not touch its parent's memory."""
        if self._process.forked:
            return
        if is_shared:
            self._shared.to_free.append(address)
        elif self._is_quick:
            self._free(address, self.handle)
        else:
            with contextlib.suppress(Exception):
                self._free_in_context(address)

    def _free_in_context(self, address: int) -> None:
        if self.pool.in_use:
            self.device.call("cuMemFreeAsync", address, self.handle)
        else:
            self.device.call("cuCtxSynchronize")
            self.device.call("cuMemFree", address)

    def _free_shared(self) -> None:
        """A consumer's stream may be unknown, or gone by now, so the frees wait for everything in the context."""
        addresses = _drain(self._shared.to_free)
        if not addresses:
            return
        if self.device.driver_version >= 12050:
            event = Event(self.device)
            self.device.call("cuCtxRecordEvent", self.device.context, event.handle)
            self.device.call("cuStreamWaitEvent", self.handle, event.handle, 0)
        else:
            self.device.call("cuCtxSynchronize")
        for address in addresses:
            self._free_in_context(address)

    def give_back(self, keeper: object) -> None:
        """Let go of another library's memory once no queued kernel uses it. Finalizers call this."""
        with contextlib.suppress(Exception):
            self._shared.to_return.append((self.record(), keeper))
            self._return_loans()

    def _return_loans(self) -> None:
        loans = self._shared.to_return
        with contextlib.suppress(IndexError):
            while (loan := loans.popleft())[0].is_done():
                del loan
            loans.appendleft(loan)


def _drain(queue: collections.deque[int]) -> list[int]:
    taken = []
    with contextlib.suppress(IndexError):
        while queue:
            taken.append(queue.popleft())
    return taken


_of_device: Final[dict[Device, _Shared]] = {}
_creating: Final = threading.RLock()


def stream_for(device: Device, handle: int | None, keeper: object) -> Stream:
    """The stream that the backends on a device share, or the one for a handle that the host program gave."""
    with _creating:
        shared = _of_device.get(device) or _of_device.setdefault(device, _Shared(device))
        if handle is None or handle == int(shared.own.handle):
            return shared.own
        if handle == _PER_THREAD_STREAM:
            raise ArgumentError(
                needs("CudaBackend", "stream", "one that every thread can use", "the per-thread stream")
            )
        handle = handle or LEGACY_STREAM
        if int(device.call("cuStreamGetCtx", handle)) != int(device.context):
            raise ArgumentError(needs("CudaBackend", "stream", f"in the primary context of {device.name}", "another"))
        return shared.streams.get(handle) or shared.streams.setdefault(handle, Stream(device, shared, handle, keeper))
