"""Faults of the optional members, and memory that is never freed."""

import collections
import ctypes
import weakref

import numpy as np

from mutants.making import Base, mutant, override
from xnpy import Storage
from xnpy.backends.numpy import NumpyStorage
from xnpy.plugin import MemoryStats

for op in ("fill", "unary", "gather", "gemm", "top_k", "scatter_add"):

    def holds_on_to_dst(self, *buffers, op=op, **options):
        vars(self).setdefault("_in_flight", []).append(buffers[0])
        getattr(Base, op)(self, *buffers, **options)

    override(op, f"{op}/float32/frees", holds_on_to_dst, complaint="never freed")


@mutant("alloc_uninit/float32/frees", complaint="never freed")
def never_frees_large_buffers(self, dtype, *, count):
    storage = Base.alloc_uninit(self, dtype, count=count)
    vars(self).setdefault("_held", []).extend([storage.array] * (count > 1 << 20))
    return storage


@mutant("softmax/float32/frees", complaint="host memory")
def leaks_its_workspace(self, dst, src, **sizes):
    vars(self).setdefault("_held", []).append(np.empty(src.length))
    Base.softmax(self, dst, src, **sizes)


@mutant("capture/float32/frees", complaint="never freed")
def keeps_every_replay(self, work):
    vars(self).setdefault("_held", []).append(replay := Base.capture(self, work))
    return replay


class KeepsItsLastBuffers(Base):
    """A bounded cache is no leak."""

    def gemm(self, *buffers, plan):
        vars(self).setdefault("_recent", collections.deque(maxlen=100)).append(buffers)
        super().gemm(*buffers, plan=plan)


class Pooled(Base):
    """Counts its memory, uses dropped blocks again, and shares memory with other libraries. This is no fault."""

    dlpack_device = (1, 0)

    def __init__(self):
        # Instances of one class are one device.
        if "_free" not in vars(type(self)):
            type(self)._free, type(self)._figures = collections.defaultdict(list), collections.Counter()

    def _on(self, dtype, address, count, keeper):
        memory = (ctypes.c_char * (count * dtype.itemsize)).from_address(address)
        memory.keeper = keeper
        return NumpyStorage(self, dtype, np.frombuffer(memory, dtype.numpy)), memory

    def _dropped(self, block):
        self._figures["live"] -= block.size
        self._free[block.size].append(block)

    def alloc_uninit(self, dtype, *, count):
        size = count * dtype.itemsize
        block = self._free[size].pop() if self._free[size] else np.empty(size, np.uint8)
        storage, memory = self._on(dtype, block.ctypes.data, count, block)
        weakref.finalize(memory, self._dropped, block)
        self._figures["live"] += size
        self._figures["peak"] = max(self._figures["peak"], self._figures["live"])
        return storage

    def memory_stats(self):
        cached = sum(size * len(blocks) for size, blocks in self._free.items())
        return MemoryStats(
            live=self._figures["live"], reserved=self._figures["live"] + cached, peak=self._figures["peak"]
        )

    def release_memory(self):
        self._free.clear()

    def lend(self, storage, *, stream):
        return storage.byte_offset

    def borrow(self, dtype, *, address, count, keeper, stream):
        return self._on(dtype, address, count, keeper)[0]


@mutant("memory_stats/float32/counts-live", complaint="once the storage is gone")
class LiveNeverFalls(Pooled):
    def _dropped(self, block):
        pass


@mutant("memory_stats/float32/counts-live", complaint="views changed live")
class CountsViews(Pooled):
    def slice(self, storage, *, offset, count):
        self._figures["live"] += count
        self._figures["peak"] = max(self._figures["peak"], self._figures["live"])
        return super().slice(storage, offset=offset, count=count)


@mutant("memory_stats/float32/counts-live", complaint="added")
class CountsElements(Pooled):
    def memory_stats(self):
        return MemoryStats(live=self._figures["live"] // 4, reserved=self._figures["live"], peak=self._figures["peak"])


@mutant("memory_stats/float32/peak", complaint="peak missed")
class NotesThePeakOnlyWhenAsked(Pooled):
    _seen = 0

    def memory_stats(self):
        self._seen = max(self._seen, self._figures["live"])
        return MemoryStats(live=self._figures["live"], reserved=self._figures["live"], peak=self._seen)


@mutant("release_memory/float32/gives", complaint="still held")
class ReleasesNothing(Pooled):
    def release_memory(self):
        pass


@mutant("release_memory/float32/keeps", complaint="wrong values")
class ReleasesLiveBlocks(Pooled):
    def alloc_uninit(self, dtype, *, count):
        storage = super().alloc_uninit(dtype, count=count)
        vars(self).setdefault("_all", []).append(storage.array.view(np.uint8))
        return storage

    def release_memory(self):
        for block in self._all:
            self._free[block.size].append(block)


@mutant("alloc_uninit/float32/frees", complaint="never freed")
class PoolNeverUsesABlockAgain(Pooled):
    def _dropped(self, block):
        self._figures["live"] -= block.size
        self._free[block.size + 1].append(block)


@mutant("lend/float32/gives", complaint="bytes into its base")
class LendsTheBase(Pooled):
    def slice(self, storage, *, offset, count):
        view = super().slice(storage, offset=offset, count=count)
        vars(self).setdefault("_bases", {})[view] = self.lend(storage, stream=None)
        return view

    def lend(self, storage, *, stream):
        return vars(self).get("_bases", {}).get(storage, storage.byte_offset)


@mutant("lend/float32/sees", complaint="consumer's write")
class LendsACopy(Pooled):
    def lend(self, storage, *, stream):
        self._copy = storage.array.copy()
        return self._copy.ctypes.data


@mutant("lend/float32/frees", complaint="never freed")
class PinsWhatItLends(Pooled):
    def lend(self, storage, *, stream):
        vars(self).setdefault("_lent", []).append(storage)
        return storage.byte_offset


@mutant("memory_stats/float32/counts-every", complaint="other's storage")
class CountsForEachInstance(Pooled):
    def __init__(self):
        super().__init__()
        self._figures = collections.Counter()


@mutant("borrow/float32/shares", complaint="a copy")
class CopiesWhatIsMisaligned(Pooled):
    def borrow(self, dtype, *, address, **options):
        storage = super().borrow(dtype, address=address, **options)
        return self.from_numpy(storage.array) if address % 16 else storage


@mutant("borrow/float32/holds", complaint="was let go")
class DropsTheKeeper(Pooled):
    def borrow(self, dtype, *, keeper, **options):
        return super().borrow(dtype, keeper=None, **options)


@mutant("borrow/float32/holds", complaint="still held")
class NeverDropsTheKeeper(Pooled):
    def borrow(self, dtype, *, keeper, **options):
        vars(self).setdefault("_keepers", []).append(keeper)
        return super().borrow(dtype, keeper=keeper, **options)


@mutant("borrow/float32/never", complaint="producer's memory")
class PoolsBorrowedMemory(Pooled):
    def borrow(self, dtype, *, address, count, keeper, stream):
        storage, memory = self._on(dtype, address, count, keeper)
        block = self._on(dtype, address, count, keeper)[0].array.view(np.uint8)
        weakref.finalize(memory, self._free[block.size].append, block)
        return storage


@mutant("borrow/float32/overlaps", complaint="do not overlap")
class GivesEachLoanASpace(Pooled):
    def borrow(self, dtype, **options):
        storage = super().borrow(dtype, **options)
        storage.space = object()
        return storage


def _queued(member):
    def queue(self, *buffers, **options):
        self._queue.append((member, buffers, options))

    return queue


class OwnQueue(Base):
    """Each instance queues its ops, and orders them after another's when it adopts a storage. This is no fault."""

    def __init__(self):
        self._queue, self._guests = [], []

    vars().update({member: _queued(member) for member in ("fill", "gemm", "broadcast_binary", "copy_strided")})

    def _drain(self):
        queue, self._queue = self._queue, []
        plain = vars(self).setdefault("_plain", Base())
        for member, buffers, options in queue:
            views = [NumpyStorage(plain, each.dtype, each.array) for each in buffers if isinstance(each, Storage)]
            getattr(plain, member)(*views, **options)

    def synchronize(self):
        for each in (*self._guests, self):
            each._drain()

    def to_numpy(self, src):
        self.synchronize()
        return super().to_numpy(src)

    def adopt(self, storage):
        storage.owner._drain()
        storage.owner._guests = [self]


@mutant("adopt/float32/reads", complaint="overtook")
class AdoptsNothing(OwnQueue):
    def adopt(self, storage):
        pass


@mutant("adopt/float32/takes", complaint="call order")
class OwnerDoesNotWaitForItsGuest(OwnQueue):
    def adopt(self, storage):
        storage.owner._drain()


@mutant("adopt/float32/frees", complaint="never freed")
class KeepsWhatItAdopts(Base):
    def adopt(self, storage):
        vars(self).setdefault("_adopted", []).append(storage)
