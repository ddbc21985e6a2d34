"""Host buffers, reused so that a large result does not pay for fresh pages each time."""

from __future__ import annotations

import collections
import contextlib
import functools
import os
import threading
from typing import Any, Final, final

import numpy as np

from xnpy.backends.settings import megabytes
from xnpy.core.backend import Backend
from xnpy.core.dtypes import Array, DType
from xnpy.core.lifetime import Lease, out_of_cycles
from xnpy.core.storage import Storage

_ALIGNMENT: Final = 64
_PLACE_BYTES: Final = 256 << 10


class Block:
    """`size` bytes from the system, which start at the aligned `address`."""

    __slots__ = ("address", "array", "counter", "size")
    counter: object

    def __init__(self, size: int) -> None:
        raw = np.empty(size + _ALIGNMENT, np.uint8)
        start: int = raw.__array_interface__["data"][0]
        self.array, self.address, self.size = raw[-start % _ALIGNMENT :], start + -start % _ALIGNMENT, size


class _Cache:
    """Freed blocks by size. When it is full, the sizes that were first freed longest ago go.

    Dropping a tensor runs no Python (see `core.lifetime`), so it only puts the block in a queue, which the next call
    sorts. A block takes one place in that queue for each `_PLACE_BYTES`, so the queue's fixed length bounds its bytes.
    """

    def __init__(self) -> None:
        self.free: dict[int, list[Block]] = collections.defaultdict(list)
        self._dropped: collections.deque[Block | None] = collections.deque()
        self._released: collections.deque[int] = collections.deque()
        """The sizes of blocks that have gone back to the system, and are still counted in `reserved`."""
        self.reserved = self.cached = self.peak = 0
        self.reset()
        self.limit = megabytes("XNPY_CPU_CACHE_MB", 256)

    def reset(self) -> None:
        # Reentrant, as a signal handler or a finalizer can allocate in the middle of any method.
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
            # In place, as live tensors hold this very queue.
            collections.deque.__init__(self._dropped, (), -(-size // _PLACE_BYTES))

    def take(self, size: int) -> tuple[int, object]:
        """The address of at least `size` bytes, and the object that keeps them."""
        # Eight sizes for each power of two, so at most an eighth is wasted.
        size = (size - 1 | (255 if size < 4096 else (1 << size.bit_length() >> 4) - 1)) + 1 or 256
        with self.lock:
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
            return block.address, block
        lease = Lease()
        lease.__del__ = functools.partial(self._dropped.extend, (block,) + (None,) * ((size - 1) // _PLACE_BYTES))
        return block.address, lease

    def _allocate(self, size: int) -> Block:
        for _ in range(2):
            with contextlib.suppress(MemoryError):
                block, lease = Block(size), Lease()
                block.counter = out_of_cycles(lease)
                lease.__del__ = functools.partial(self._released.append, size)
                self.reserved += size
                return block
            self.shrink(0)
        raise MemoryError

    def settle(self) -> None:
        """Sort the dropped blocks, and bring the counts up to date. The caller holds the lock."""
        # Ctrl-C can strike after any call, so each count changes just before the call that it is about.
        while self._dropped:
            if (block := self._dropped.popleft()) and block.size <= self._limit:
                if self.cached + block.size > self._limit:
                    self._evict(self._limit - block.size)
                self.cached += block.size
                self.free[block.size].append(block)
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
        data, size = (storage.byte_offset, False), storage.length * storage.dtype.itemsize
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
        view = np.asarray(_Exposed(self)).view(self.dtype.numpy)
        view.flags.writeable = not self.readonly
        return view
