"""A queue of work on a device: launches, allocations and waits, all in stream order."""

from __future__ import annotations

import collections
import contextlib
import ctypes
import functools
import threading
import weakref
from collections.abc import Callable, MutableSequence
from typing import Any, Final, TypeAlias

from xnpy.backends.cuda import driver
from xnpy.backends.cuda.cublas import Cublas
from xnpy.backends.cuda.cudnn import Cudnn
from xnpy.backends.cuda.device import Device
from xnpy.backends.cuda.events import Event
from xnpy.backends.cuda.faults import Faults
from xnpy.backends.cuda.order import Queue
from xnpy.backends.cuda.pool import Pool
from xnpy.backends.cuda.staging import Staging
from xnpy.core.errors import ArgumentError, OutOfMemoryError, needs

LEGACY_STREAM, _PER_THREAD_STREAM = 1, 2
NON_BLOCKING: Final = 1
SLOTS: Final = 64
_SPARES_PER_SIZE, _ALLOCATIONS_PER_TRIM = 8, 64
_OVERLAP_FROM: Final = 256
"""A kernel of this many blocks starts while the last one ends, which is worth the slower way of launching it."""

PackInto: TypeAlias = Callable[..., None]


class _ParameterBlock(threading.local):
    """Every kernel argument takes 8 bytes, but for a last one that is a struct, so one table of pointers serves all."""

    def __init__(self) -> None:
        self.values = (ctypes.c_int64 * SLOTS)()
        self.table = (ctypes.c_void_p * SLOTS)(*(ctypes.addressof(self.values) + 8 * slot for slot in range(SLOTS)))
        self.both = self.values, ctypes.addressof(self.table)


_parameters: Final = _ParameterBlock()


@functools.lru_cache(maxsize=256)
def _configuration(
    stream: int, blocks: int, width: int, height: int, shared: int, cluster: int, starts_early: bool
) -> Any:
    api, attributes = driver.module("bindings.driver"), []
    if cluster > 1:
        attributes.append(each := api.CUlaunchAttribute())
        each.id = api.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION
        each.value.clusterDim.x, each.value.clusterDim.y, each.value.clusterDim.z = cluster, 1, 1
    if starts_early:
        attributes.append(each := api.CUlaunchAttribute())
        each.id = api.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
        each.value.programmaticStreamSerializationAllowed = 1
    result = api.CUlaunchConfig()
    result.gridDimX, result.gridDimY, result.gridDimZ = blocks, 1, 1
    result.blockDimX, result.blockDimY, result.blockDimZ = width, height, 1
    result.sharedMemBytes, result.hStream = shared, api.CUstream(stream)
    result.attrs, result.numAttrs = attributes, len(attributes)
    return result


class Shared:
    """What the streams of one device have in common."""

    def __init__(self, device: Device) -> None:
        self.pool, self.staging, self.faults = Pool(device), Staging(device), Faults(device)
        self.streams: weakref.WeakValueDictionary[int, Stream] = weakref.WeakValueDictionary()
        self.to_free: collections.deque[int] = collections.deque()
        """Dropped allocations that other streams may still be using."""
        self.to_return: collections.deque[tuple[Event, object]] = collections.deque()
        """Dropped loans from other libraries, each with the point after which no kernel uses it."""
        self.own = Stream(device, self, int(device.call("cuStreamCreate", NON_BLOCKING)))


class Stream(Queue):
    """The driver takes the context from the stream, so the frequent calls skip making it current unless they fail."""

    def __init__(self, device: Device, shared: Shared, handle: int) -> None:
        super().__init__(device, handle)
        api = driver.module("bindings.driver")
        self.handle, self.shared, self.pool, self.staging = api.CUstream(handle), shared, shared.pool, shared.staging
        self.keepers: list[object] = []
        """The host program's objects that own the handle."""
        self.cublas, self.cudnn = Cublas(device, handle), Cudnn(device, handle)
        self._launch, self._launch_ex = api.cuLaunchKernel, api.cuLaunchKernelEx
        self._allocate, self._free = api.cuMemAllocFromPoolAsync, api.cuMemFreeAsync
        self._process, self._allocations = driver.process, 0
        # The legacy stream is that of whichever context is current.
        self._knows_context = handle != LEGACY_STREAM
        self._is_quick = self._knows_context and self.pool.in_use
        self.spares: dict[int, list[int]] = {1 << bits: [] for bits in range(9, 19) if self._is_quick}
        """Small freed blocks by size, which come back without a call to the driver."""

    def __del__(self) -> None:
        super().__del__()
        self._free_spares()

    # Work

    def record(self, *, timing: bool = False) -> Event:
        event = Event(self.device, timing=timing)
        self.device.call("cuEventRecord", event.handle, self.ready())
        return event

    def ready(self) -> Any:
        """The handle, for queueing work."""
        if self.leaders:
            self.catch_up()
        return self.handle

    def fault_address(self) -> int:
        """Where a kernel reports a bad id."""
        return self.shared.faults.address()

    def launch(
        self,
        function: Any,
        pack_into: PackInto,
        blocks: int,
        width: int,
        height: int,
        shared: int,
        arguments: tuple[float, ...],
        cluster: int,
    ) -> None:
        """A `cluster` of 0 marks a host program's kernel, which has none and must not start early."""
        handle, (values, table) = self.ready() if self.leaders else self.handle, _parameters.both
        if cluster > 1 or (blocks >= _OVERLAP_FROM and cluster):
            launch = function, pack_into, blocks, width, height, shared, arguments, cluster
            self.launch_with_options(*launch, starts_early=self.device.can_overlap and blocks >= _OVERLAP_FROM)
            return
        pack_into(values, 0, *arguments)
        quick = self._knows_context and not self._process.forked
        if not quick or self._launch(function, blocks, 1, 1, width, height, 1, shared, handle, table, 0)[0]:
            self.device.call("cuLaunchKernel", function, blocks, 1, 1, width, height, 1, shared, handle, table, 0)

    def launch_with_options(
        self,
        function: Any,
        pack_into: PackInto,
        blocks: int,
        width: int,
        height: int,
        shared: int,
        arguments: tuple[float, ...],
        cluster: int,
        *,
        starts_early: bool = False,
    ) -> None:
        values, table = _parameters.both
        pack_into(values, 0, *arguments)
        configuration = _configuration(self.number, blocks, width, height, shared, cluster, starts_early)
        if not self._knows_context or self._process.forked or self._launch_ex(configuration, function, table, 0)[0]:
            self.device.call("cuLaunchKernelEx", configuration, function, table, 0)

    def submit(self, call: Callable[..., None], *arguments: object) -> None:
        """Queue the work of a library that holds this stream's handle."""
        self.ready()
        call(*arguments)

    def synchronize(self) -> None:
        self.settle(self.pool.cache_limit)
        self.shared.faults.raise_pending()

    # Memory

    def settle(self, cached: int) -> None:
        """Wait for the queued work, and give back the freed memory beyond `cached` bytes."""
        with self.device.current():
            self._free_shared()
            driver.call("cuStreamSynchronize", self.ready())
            self._return_loans()
            self.pool.trim(cached)

    def settle_fully(self, cached: int) -> None:
        """`settle`, with every stream's spare blocks counted as freed."""
        for stream in (self.shared.own, *self.shared.streams.values()):
            stream._free_spares()
        self.settle(cached)

    def _free_spares(self) -> None:
        for spares in self.spares.values():
            for address in _drain(spares):
                self.free(address, 0, False)

    def allocate(self, size: int) -> int:
        if self.shared.to_free or self.shared.to_return:
            self._free_shared()
            self._return_loans()
        if (spares := self.spares.get(size)) and not self._process.forked:
            try:
                return spares.pop()
            except IndexError:
                pass
        self._allocations += 1
        if self._allocations % _ALLOCATIONS_PER_TRIM == 0:
            # The host program may do all the waiting itself.
            with self.device.current():
                self.pool.trim(self.pool.cache_limit)
        if self._is_quick and not self._process.forked and size <= self.device.memory:
            status, address = self._allocate(size, self.pool.handle, self.handle)
            if not status:
                return int(address)
        for trimmed in (False, True) if size <= self.device.memory else ():
            if trimmed:
                self.device.synchronize()
                self.settle_fully(0)
            with contextlib.suppress(OutOfMemoryError):
                if self.pool.in_use:
                    return int(self.device.call("cuMemAllocFromPoolAsync", size, self.pool.handle, self.handle))
                return int(self.device.call("cuMemAlloc", size))
        # A request that fails leaves the pool holding all that it could get.
        self.settle(0)
        free, total = self.device.call("cuMemGetInfo")
        figures = f"{free} of its {total} are free, and xnpy's tensors hold {self.pool.stats().live}"
        raise OutOfMemoryError(f"alloc_uninit: {self.device.name} has no room for {size} bytes: {figures}")

    def free(self, address: int, size: int, is_shared: bool) -> None:
        """Finalizers call this, so it never raises. A forked child must not touch its parent's memory."""
        if self._process.forked:
            return
        if is_shared:
            self.shared.to_free.append(address)
        elif (spares := self.spares.get(size)) is not None and len(spares) < _SPARES_PER_SIZE:
            spares.append(address)
        elif self._is_quick:
            self._free(address, self.handle)
        else:
            with contextlib.suppress(Exception):
                self._free_in_context(address)

    def _free_in_context(self, address: int) -> None:
        if self.pool.in_use:
            self.device.call("cuMemFreeAsync", address, self.handle)
        else:
            with self.device.whole():
                self.device.synchronize()
                self.device.call("cuMemFree", address)

    def _after_everything(self) -> Event:
        """A point after all work in the context. A consumer's stream may be unknown, or gone by now."""
        event = Event(self.device)
        with self.device.whole():
            if self.device.driver_version >= 12050:
                self.device.call("cuCtxRecordEvent", self.device.context, event.handle)
            else:
                self.device.synchronize()
        return event

    def _free_shared(self) -> None:
        if addresses := _drain(self.shared.to_free):
            event = self._after_everything()
            self.device.call("cuStreamWaitEvent", self.handle, event.handle, 0)
            for address in addresses:
                self._free_in_context(address)

    def give_back(self, keeper: object, is_shared: bool) -> None:
        """Let go of another library's memory once no queued kernel uses it. Finalizers call this."""
        with contextlib.suppress(Exception):
            self.shared.to_return.append((self._after_everything() if is_shared else self.record(), keeper))
            self._return_loans()

    def _return_loans(self) -> None:
        loans = self.shared.to_return
        with contextlib.suppress(IndexError):
            while (loan := loans.popleft())[0].is_done():
                del loan
            loans.appendleft(loan)


def _drain(queue: MutableSequence[int]) -> list[int]:
    taken = []
    with contextlib.suppress(IndexError):
        while queue:
            taken.append(queue.pop())
    return taken


_of_device: Final[dict[Device, Shared]] = {}
_creating: Final = threading.RLock()


def stream_for(device: Device, handle: int | None, keeper: object) -> Stream:
    """The stream that the backends on a device share, or the one for a handle that the host program gave."""
    with _creating:
        shared = _of_device.get(device) or _of_device.setdefault(device, Shared(device))
        if handle is None or handle == int(shared.own.handle):
            return shared.own
        if handle == _PER_THREAD_STREAM:
            raise ArgumentError(
                needs("CudaBackend", "stream", "one that every thread can use", "the per-thread stream")
            )
        handle = handle or LEGACY_STREAM
        if int(device.call("cuStreamGetCtx", handle)) != int(device.context):
            raise ArgumentError(needs("CudaBackend", "stream", f"in the primary context of {device.name}", "another"))
        stream = shared.streams.get(handle) or shared.streams.setdefault(handle, Stream(device, shared, handle))
        if not isinstance(keeper, int) and keeper not in stream.keepers:
            stream.keepers.append(keeper)
        return stream
