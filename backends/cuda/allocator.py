"""A stream's memory: allocating and freeing in its order, and returning what other libraries lent."""

import contextlib
from typing import Final

from xnpy.backends.cuda import driver
from xnpy.backends.cuda.device import Device
from xnpy.backends.cuda.dropped import Dropped, Memory, Quarantine, drain
from xnpy.backends.cuda.order import Queue
from xnpy.backends.cuda.pool import Pool
from xnpy.core.errors import OutOfMemoryError
from xnpy.core.lifetime import Lease, calling

_SPARES_PER_SIZE, _ALLOCATIONS_PER_TRIM = 8, 64
_RECENT_BLOCKS, _RECENT_BYTES = 4, 8 << 20
"""The last few dropped blocks up to this size are kept for reuse. The driver's calls would dominate a small op."""
_BYTES_BEHIND: Final = 1 << 30
"""Dropped memory cannot be freed while the backlog has launches. Past this much, an allocation waits for those."""
_SMALL_SIZES: Final = [1 << bits for bits in range(9, 19)]
"""Small requests are rounded up to these sizes, so that a dropped block of one (a "spare") fits the next request."""


def _claim(blocks: list[Memory], memory: Memory) -> bool:
    """Take a block out of the list, unless another thread was first."""
    try:
        blocks.remove(memory)
    except ValueError:
        return False
    return True


class Hold(Lease):
    """A piece of memory, which every storage on it refers to. When the last of them goes, the memory is dropped."""

    __slots__ = ("memory", "stream")
    memory: Memory
    stream: "Allocator"
    """Kept alive, since the memory is dropped into its lists, and nothing would empty those once it had gone."""

    def share(self) -> None:
        """Note that other streams may use the memory from now on, so that dropping it puts it in quarantine."""
        self.__del__ = calling(self.stream.quarantine.dropped.append, self.memory)


class Allocator(Queue):
    """Allocates and frees in the order of one stream, so neither has to wait for the GPU."""

    def __init__(self, device: Device, pool: Pool, quarantine: "Quarantine[Allocator]", handle: int) -> None:
        super().__init__(device, handle)
        api = driver.module("bindings.driver")
        self.pool, self.quarantine = pool, quarantine
        self._allocate, self._free = api.cuMemAllocFromPoolAsync, api.cuMemFreeAsync
        self._process, self._allocations = driver.process, 0
        self._is_quick = self.knows_context and pool.in_use
        """Whether blocks are reused, and the pool is called without making the context current."""
        self._dropped = quarantine.watch(self, Dropped(_SMALL_SIZES if self._is_quick else ()))
        self.spares = self._dropped.spares
        self._returning = quarantine.returning

    def allocate(self, size: int) -> Hold:
        if self._dropped.loans or self._returning:
            self._return_loans()
        spares = self.spares.get(size)
        try:
            memory = spares.pop() if spares and not self._process.forked else self._take(size)
        except IndexError:  # another thread took the last spare
            memory = self._take(size)
        hold = Hold()
        hold.memory, hold.stream = memory, self
        hold.__del__ = calling((self._dropped.blocks if spares is None else spares).append, memory)
        return hold

    def borrow(self, keeper: object, size: int) -> Hold:
        """A hold on another library's memory, which goes back once the kernels that use it have run."""
        hold = Hold()
        hold.memory, hold.stream = (0, size, keeper), self
        hold.__del__ = calling(self._dropped.loans.append, hold.memory)
        return hold

    def _take(self, size: int) -> Memory:
        """A dropped block of this very size, or else a new one."""
        if self._process.forked:
            raise driver.forked_error()
        if self.may_be_captured:
            self.refuse_capture()
        if self.backlog and self._is_quick and size <= self.device.memory and (memory := self._without_freeing(size)):
            return memory
        self._allocations += 1
        if self._allocations % _ALLOCATIONS_PER_TRIM == 0:
            self._trim()
        elif self.quarantine.dropped:
            self._release(self.quarantine.release_if_over(self.pool.cache_limit))
        if not self._is_quick:
            self._release(self._dropped.blocks)
        elif size <= self.device.memory and (memory := self._reused(size, _RECENT_BLOCKS) or self._from_pool(size)):
            return memory
        return self._allocate_with_care(size), size, None

    def _without_freeing(self, size: int) -> Memory | None:
        """Allocate without a free, which would have to flush the backlog. None if too much is waiting to be freed."""
        blocks = list(self._dropped.blocks)
        if memory := self._reused(size, len(blocks)):
            return memory
        if sum(each[1] for each in blocks) <= _BYTES_BEHIND:
            with contextlib.suppress(OutOfMemoryError):
                return int(self.device.call("cuMemAllocFromPoolAsync", size, self.pool.handle, self.handle)), size, None
        return None

    def _reused(self, size: int, among_last: int) -> Memory | None:
        blocks = self._dropped.blocks
        for memory in blocks[: -among_last - 1 : -1]:
            if memory[1] == size and _claim(blocks, memory):
                return memory
        return None

    def _from_pool(self, size: int) -> Memory | None:
        """Free the dropped blocks but the most recent, then allocate. None if the driver refuses."""
        # In its default capture mode, the driver would end a graph capture on any other thread for these calls.
        blocks, mode = self._dropped.blocks, self.device.swap_capture_mode(self.device.relaxed)[1]
        try:
            for memory in list(blocks):
                is_recent = len(blocks) < _RECENT_BLOCKS and memory[1] <= _RECENT_BYTES
                if not is_recent and _claim(blocks, memory):
                    if self.backlog:
                        self.backlog.flush()
                    self._free(memory[0], self.handle)
            status, address = self._allocate(size, self.pool.handle, self.handle)
        finally:
            self.device.swap_capture_mode(mode)
        return None if status else (int(address), size, None)

    def _allocate_with_care(self, size: int) -> int:
        """Allocate within the context. If there is no room, give back all unused memory and try once more."""
        for trimmed in (False, True) if size <= self.device.memory else ():
            if trimmed:
                self.device.wait_for_all_streams()
                self.settle_fully(0)
            with contextlib.suppress(OutOfMemoryError):
                if self.pool.in_use:
                    return int(self.device.call("cuMemAllocFromPoolAsync", size, self.pool.handle, self.handle))
                return int(self.device.call("cuMemAlloc", size))
        # A failed request leaves the pool holding all the memory that it could get, which other libraries may need.
        self.settle_fully(0)
        free, total = self.device.call("cuMemGetInfo")
        figures = f"{free} of its {total} are free, and xnpy's tensors hold {self.pool.stats().live}"
        raise OutOfMemoryError(f"alloc_uninit: {self.device.name} has no room for {size} bytes: {figures}")

    def _release(self, memories: list[Memory], keep: int = 0) -> None:
        """Free all but `keep` blocks in this stream's order. A loan needs no call: dropping its keeper returns it."""
        for address, _, _ in drain(memories, keep):
            if self.backlog:
                self.backlog.flush()
            if address and self.pool.in_use:
                self.device.call("cuMemFreeAsync", address, self.handle)
            elif address:
                self.device.call("cuMemFree", address)

    def _free_dropped(self, spares_kept: int) -> None:
        if self._dropped.blocks:
            self._release(self._dropped.blocks)
        for spares in self.spares.values():
            if len(spares) > spares_kept:
                self._release(spares, spares_kept)

    def _trim(self) -> None:
        """Give back surplus memory without a wait. A host program that does its own waiting never calls `settle`."""
        self._release(self.quarantine.release_if_over(self.pool.cache_limit))
        self._free_dropped(_SPARES_PER_SIZE)
        with self.device.current():
            self.pool.trim(self.pool.cache_limit)

    def _return_loans(self) -> None:
        """Record an event for the loans that were just dropped, and let go of those whose event has passed."""
        returning = self._returning
        if self._dropped.loans:
            loans: list[Memory] = []
            try:
                loans += drain(self._dropped.loans)
                returning.append((self.record(), loans))
            except BaseException:
                self._dropped.loans += loans
                raise
        with contextlib.suppress(IndexError):
            while (oldest := returning[0])[0].is_done():
                with contextlib.suppress(ValueError):  # another thread was first
                    returning.remove(oldest)

    def settle(self, cached: int) -> None:
        """Wait for the queued work, and give back the freed memory beyond `cached` bytes."""
        handle = self.ready()
        with self.device.current():
            if released := self.quarantine.release_if_over(cached):
                self._release(released)
            self._free_dropped(_SPARES_PER_SIZE)
            if self._dropped.loans:
                self._return_loans()
            driver.call("cuStreamSynchronize", handle)
            if self._returning:
                self._return_loans()
            self.pool.trim(cached)

    def settle_fully(self, cached: int) -> None:
        """`settle`, once all the memory that was dropped on any stream has been freed."""
        # Returning a loan may drop a tensor of our own, which the other library had only passed on.
        for _ in range(2 if self._dropped.loans or self._returning else 1):
            self.ready()
            for stream in self.quarantine.streams():
                if stream._dropped.holds_any() and not stream.is_captured():
                    stream._free_dropped(0)
                    stream._return_loans()
            self._release(self.quarantine.release_if_over(0))
            self.settle(cached)
