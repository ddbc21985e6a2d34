"""What `memory_stats` counts, and what `release_memory` gives back."""

import gc
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from xnpy.conformance.case import Case, NotOfferedError, require, scenario
from xnpy.conformance.cases.leaks import MIB, host_memory
from xnpy.conformance.cases.sharing import second_instance
from xnpy.conformance.data import Random
from xnpy.core.backend import Backend
from xnpy.core.dtypes import DType, float32
from xnpy.core.memory import MemoryStats
from xnpy.core.storage import Storage


def _stats(backend: Backend[Any]) -> MemoryStats:
    backend.synchronize()
    if (stats := backend.memory_stats()) is None:
        raise NotOfferedError("the backend does not count its memory")
    require(isinstance(stats, MemoryStats), f"memory_stats gave a {type(stats).__name__}")
    require(0 <= stats.live <= min(stats.reserved, stats.peak), f"live is not within reserved and peak: {stats}")
    return stats


def _counts_live_bytes(backend: Backend[Any], dtype: DType, random: Random) -> None:
    """An allocation adds its bytes to `live` once, for as long as it or a view of it exists. `peak` never falls."""
    _stats(backend)
    gc.collect()
    count = 3 * MIB + 5
    ways: dict[str, Callable[[], Storage]] = {
        "alloc_uninit": lambda: backend.alloc_uninit(dtype, count=count),
        "cst": lambda: backend.cst(dtype, value=1, count=count),
        "from_numpy": lambda: backend.from_numpy(np.ones(count, dtype.numpy)),
    }
    for way, make in ways.items():
        # The first one may also set up what the backend keeps for good, and leaves a block to be used again.
        make()
        size, start, held = count * dtype.itemsize, _stats(backend), [make()]
        full = _stats(backend)
        require(
            size <= full.live - start.live < 2 * size, f"{way} of {size} bytes added {full.live - start.live} to live"
        )
        held += [backend.slice(held[0], offset=offset, count=count // 2) for offset in range(3)]
        require(_stats(backend).live == full.live, "views changed live")
        del held[:3]
        require(_stats(backend).live == full.live, "live fell while a view held the memory")
        held.clear()
        gc.collect()
        end = _stats(backend)
        require(end.live == start.live, f"live is {end.live} once the storage is gone, and was {start.live} before it")
        backend.release_memory()
        require(_stats(backend).peak >= end.peak >= full.peak >= start.peak, "peak fell")


def _counts_every_instance(backend: Backend[Any], dtype: DType, random: Random) -> None:
    """The figures are the device's, so one instance counts what another allocates."""
    _stats(backend)
    other = second_instance(backend)
    gc.collect()
    before, held = _stats(backend), other.alloc_uninit(dtype, count=MIB)
    other.synchronize()
    require(_stats(backend).live >= before.live + held.length * dtype.itemsize, "live lacks the other's storage")


def _peak_sees_what_is_gone(backend: Backend[Any], dtype: DType, random: Random) -> None:
    """`peak` counts memory that was live only between two calls of `memory_stats`."""
    start = _stats(backend)
    # Other cases may have set a peak that is too high to pass.
    size = min(start.peak - start.live, 256 * MIB) + MIB
    backend.alloc_uninit(dtype, count=size // dtype.itemsize)
    require(_stats(backend).peak >= start.live + size - dtype.itemsize, "peak missed a storage that is gone")


def _gives_cached_memory_back(backend: Backend[Any], dtype: DType, random: Random) -> None:
    """After buffers of many sizes have been dropped, `release_memory` returns most of their memory to the system."""
    counts = [(12 + turn) * MIB // dtype.itemsize for turn in range(8)]
    with host_memory() as host_bytes:

        def held() -> int:
            gc.collect()
            backend.synchronize()
            backend.release_memory()
            return max(host_bytes() - traced, stats.reserved if (stats := backend.memory_stats()) else 0)

        traced = host_bytes()
        before, buffers, dropped = held(), list[Storage](), sum(counts) * dtype.itemsize
        # A pool that never releases may have such blocks from earlier cases, so go on until it takes new memory.
        for _ in range(4):
            buffers += [backend.cst(dtype, value=1, count=count) for count in counts]
            if not backend.memory_stats() or held() - before >= dropped / 2:
                break
        buffers.clear()
        kept = held() - before
    require(kept < dropped / 2, f"{kept} bytes of the dropped buffers are still held")


def _keeps_live_memory(backend: Backend[Any], dtype: DType, random: Random) -> None:
    """`release_memory` leaves alone what storages, views and queued ops still use."""
    for count in (100, 300_000):
        kept = backend.cst(dtype, value=1, count=count)
        view = backend.slice(backend.cst(dtype, value=2, count=count + 1), offset=1, count=count)
        backend.bin_assign(kept, backend.cst(dtype, value=4, count=count), kind="add", count=count)
        backend.release_memory()
        others = [backend.cst(dtype, value=9, count=count + turn % 2) for turn in range(6)]
        for name, storage, value in (("storage", kept, 5), ("view", view, 2), *(("new storage", x, 9) for x in others)):
            require((backend.to_numpy(storage) == value).all(), f"a {name} has wrong values after release_memory")


def cases() -> Iterator[Case]:
    yield scenario("memory_stats", float32, _counts_every_instance)
    for dtype in (DType.uint8, float32):
        yield scenario("memory_stats", dtype, _counts_live_bytes)
    yield scenario("memory_stats", float32, _peak_sees_what_is_gone)
    yield scenario("release_memory", float32, _gives_cached_memory_back)
    yield scenario("release_memory", float32, _keeps_live_memory)
