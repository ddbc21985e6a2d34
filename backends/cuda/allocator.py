"""A stream's memory: allocating and freeing in its order, and returning what other libraries lent."""

from __future__ import annotations

import contextlib
from collections.abc import MutableSequence
from typing import TYPE_CHECKING

from xnpy.backends.cuda import driver
from xnpy.backends.cuda.device import Device
from xnpy.backends.cuda.events import Event
from xnpy.backends.cuda.order import Queue
from xnpy.core.errors import OutOfMemoryError

if TYPE_CHECKING:
    from xnpy.backends.cuda.stream import Shared

_SPARES_PER_SIZE, _ALLOCATIONS_PER_TRIM = 8, 64


class Allocator(Queue):
    def __init__(self, device: Device, shared: Shared, handle: int, knows_context: bool) -> None:
        super().__init__(device, handle)
        api = driver.module("bindings.driver")
        self.shared, self.pool = shared, shared.pool
        self._allocate, self._free = api.cuMemAllocFromPoolAsync, api.cuMemFreeAsync
        self._process, self._allocations, self._is_quick = driver.process, 0, knows_context and self.pool.in_use
        self.spares: dict[int, list[int]] = {1 << bits: [] for bits in range(9, 19) if self._is_quick}
        """Small freed blocks by size, which come back without a call to the driver."""

    def __del__(self) -> None:
        super().__del__()
        self._free_spares()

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
