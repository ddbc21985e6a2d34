"""Host buffers, reused so that a large result does not pay for fresh pages each time."""

from __future__ import annotations

import collections
import contextlib
import os
import threading
from typing import Any, Final, final

import numpy as np

from xnpy.backends.settings import megabytes
from xnpy.core.backend import Backend
from xnpy.core.dtypes import Array, DType
from xnpy.core.lifetime import Lease, calling, out_of_cycles
from xnpy.core.storage import Storage

_ALIGNMENT: Final = 64
_PLACE_BYTES: Final = 256 << 10
"""A dropped block takes one place in the queue of dropped blocks for every so many of its bytes."""


class Block:
    """`size` bytes from the system, which start at the aligned `address`."""

    __slots__ = ("address", "array", "counter", "size")
    counter: object
    """Tells the cache when the block has gone back to the system, so that its bytes are no longer counted."""

    def __init__(self, size: int) -> None:
        raw = np.empty(size + _ALIGNMENT, np.uint8)
        start: int = raw.__array_interface__["data"][0]
        self.array, self.address, self.size = raw[-start % _ALIGNMENT :], start + -start % _ALIGNMENT, size


class _Cache:
    """Freed blocks, kept by size for reuse. When it is full, it gives up the size that it has held for longest.

    Dropping a tensor must run no Python code (see `core.lifetime`). So a drop only appends the tensor's block to a
    queue, and the next allocation files the queue's blocks by size. That allocation may never come, so the queue must
    keep to the limit by itself. It has a fixed length, a large block fills several places in it, and a block that is
    pushed out at the far end goes back to the system.
    """

    def __init__(self) -> None:
        self.free: dict[int, list[Block]] = collections.defaultdict(list)
        self._dropped: collections.deque[Block | None] = collections.deque()
        self._released: collections.deque[int] = collections.deque()
        """The sizes of blocks that have gone back to the system, and are still counted in `reserved`."""
        self.reserved = self.cached = self.peak = 0
        """In bytes: all blocks, those in `free`, and the most that were ever in use at once."""
        self.reset()
        self.limit = megabytes("XNPY_CPU_CACHE_MB", 256)

    def reset(self) -> None:
        """Start empty, as a forked child must: another thread may have held the lock, half way through a change."""
        # The lock is reentrant because a signal handler or a finalizer can allocate in the middle of any method.
        self.lock = threading.RLock()
        self.cached = 0
        self.free.clear()

    @property
    def limit(self) -> int:
        return self._limit

    @limit.setter
    def limit(self, size: int) -> None:
        with self.lock:
            self._limit = size
            self.shrink(size)
            # The queue gets its new length in place, because live tensors will append to this very object.
            collections.deque.__init__(self._dropped, (), -(-size // _PLACE_BYTES))

    def take(self, size: int) -> tuple[int, object]:
        """The address of at least `size` bytes, and the object that keeps them."""
        # Sizes are rounded up so that similar ones share blocks: to 256 bytes, and from 4 KiB on to one of eight steps
        # between two powers of two, which wastes at most an eighth.
        size = (size - 1 | (255 if size < 4096 else (1 << size.bit_length() >> 4) - 1)) + 1 or 256
        with self.lock:
            if len(self._dropped) == 1 and (block := self._dropped[0]) and block.size == size:
                # In a chain of ops, the block that was just dropped is the one that is wanted next.
                del self._dropped[0]
            else:
                if self._dropped or self._released:
                    self.settle()
                if stack := self.free.get(size):
                    self.cached -= size
                    block = stack.pop()
                else:
                    block = self._allocate(size)
                if self.reserved - self.cached > self.peak:
                    self.peak = self.reserved - self.cached
        if size > self._limit:
            # A block that is too large to cache goes back to the system as soon as nothing holds it.
            return block.address, block
        # When the last storage lets go of the lease, the block joins the queue, with a None for each further place.
        lease = Lease()
        lease.__del__ = calling(self._dropped.extend, (block,) + (None,) * ((size - 1) // _PLACE_BYTES))
        return block.address, lease

    def _allocate(self, size: int) -> Block:
        """A new block. If the system has no room, empty the cache and try once more."""
        for _ in range(2):
            with contextlib.suppress(MemoryError):
                block, lease = Block(size), Lease()
                block.counter = out_of_cycles(lease)
                lease.__del__ = calling(self._released.append, size)
                self.reserved += size
                return block
            self.shrink(0)
        raise MemoryError

    def settle(self) -> None:
        """File the dropped blocks by size, and bring the counts up to date. The caller holds the lock."""
        # Python raises KeyboardInterrupt only just after a call. Each count is therefore changed right before the call
        # that moves its block, so that Ctrl-C cannot come between the two.
        while self._dropped:
            if (block := self._dropped.popleft()) and block.size <= self._limit:
                if self.cached + block.size > self._limit:
                    self._evict(self._limit - block.size)
                self.cached += block.size
                self.free[block.size].append(block)
        # If the last block was not cached, this variable is all that keeps it from being released and counted below.
        block = None
        while self._released:
            self.reserved -= self._released[0]
            del self._released[0]

    def _evict(self, limit: int) -> None:
        while self.cached > limit:
            size = next(iter(self.free))
            self.cached -= size * len(self.free[size])
            del self.free[size]

    def shrink(self, limit: int) -> None:
        with self.lock:
            self.settle()
            self._evict(limit)
            self.settle()


cache: Final = _Cache()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=cache.reset)


class _Exposed:
    """Shows a storage to NumPy, and keeps it alive for as long as the array."""

    def __init__(self, storage: CpuStorage) -> None:
        self.storage = storage
        data, size = (storage.byte_offset, storage.readonly), storage.length * storage.dtype.itemsize
        self.__array_interface__ = {"version": 3, "shape": (size,), "typestr": "|u1", "data": data}


@final
class CpuStorage(Storage):
    """Host memory, whose address is `byte_offset`."""

    __slots__ = ("_keeper",)

    def __init__(self, owner: Backend[Any], dtype: DType, length: int, address: int, keeper: object) -> None:
        self.owner, self.dtype, self.length = owner, dtype, length
        self.space, self.byte_offset, self.readonly = "host", address, False
        self._keeper, self._accounted_at, self._is_pending = keeper, 0, False

    @property
    def array(self) -> Array:
        """A 1-D NumPy view of the same memory."""
        return np.asarray(_Exposed(self)).view(self.dtype.numpy)
