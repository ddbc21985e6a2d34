"""Host buffers, reused so that a large result does not pay for fresh pages each time."""

from __future__ import annotations

import collections
import contextlib
import os
import threading
from typing import Any, Final, TypeAlias, final

import numpy as np

from xnpy.backends.settings import megabytes
from xnpy.core.backend import Backend
from xnpy.core.dtypes import Array, DType
from xnpy.core.storage import Storage

_ALIGNMENT: Final = 64

Memory: TypeAlias = tuple[Array, int, int]
"""Bytes, the address of the first of them that is aligned, and how many follow from there."""


def allocate(size: int) -> Memory:
    raw = np.empty(size + _ALIGNMENT, np.uint8)
    address: int = raw.__array_interface__["data"][0]
    return raw, address + -address % _ALIGNMENT, size


class _Cache:
    """Freed memory by size. When it is full, the sizes that were first freed longest ago go."""

    def __init__(self) -> None:
        self.limit = megabytes("XNPY_CPU_CACHE_MB", 256)
        self.live = self.peak = 0
        self.reset()

    def reset(self) -> None:
        self.free: dict[int, list[Memory]] = collections.defaultdict(list)
        self.cached = 0
        # Reentrant, as the garbage collector can free a buffer in the middle of either method.
        self.lock = threading.RLock()

    def take(self, size: int) -> Memory:
        # Eight sizes for each power of two, so at most an eighth is wasted.
        size = (size - 1 | (255 if size < 4096 else (1 << size.bit_length() >> 4) - 1)) + 1 or 256
        with self.lock:
            if stack := self.free.get(size):
                memory = stack.pop()
                self.cached -= size
            else:
                memory = self._allocate(size)
            self.live += size
            if self.live > self.peak:
                self.peak = self.live
        return memory

    def _allocate(self, size: int) -> Memory:
        for _ in range(2):
            with contextlib.suppress(MemoryError):
                return allocate(size)
            self.shrink(0)
        raise MemoryError

    def give(self, memory: Memory) -> None:
        size = memory[2]
        with self.lock:
            self.live -= size
            if self.cached + size > self.limit:
                if size > self.limit:
                    return
                self.shrink(self.limit - size)
            self.free[size].append(memory)
            self.cached += size

    def shrink(self, limit: int) -> None:
        with self.lock:
            while self.cached > limit and self.free:
                size = next(iter(self.free))
                self.cached -= size * len(self.free.pop(size))


cache: Final = _Cache()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=cache.reset)


class Lease:
    """Returns its memory to the cache when the last storage that views it goes."""

    __slots__ = ("memory",)

    def __init__(self, memory: Memory) -> None:
        self.memory = memory

    def __del__(self, cache: _Cache = cache) -> None:
        cache.give(self.memory)

    def __reduce__(self) -> str:
        # A copy would give the memory back twice, and an address means nothing in another process.
        raise TypeError("a storage cannot be copied or pickled; use its tensor")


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
        self._keeper = keeper

    @property
    def array(self) -> Array:
        """A 1-D NumPy view of the same memory."""
        view = np.asarray(_Exposed(self)).view(self.dtype.numpy)
        view.flags.writeable = not self.readonly
        return view
