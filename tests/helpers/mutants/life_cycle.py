"""Faults of call order, threads and recovery."""

import threading

from mutants.making import Base, mutant
from xnpy import IndexRangeError


class Queued(Base):
    """Reports a bad id at the next wait, as a queued device does. This is no fault."""

    def __init__(self):
        self._pending = {}

    def _key(self):
        return threading.get_ident()

    def index_select(self, *buffers, **sizes):
        try:
            super().index_select(*buffers, **sizes)
        except IndexRangeError as error:
            self._pending[self._key()] = error

    def synchronize(self):
        if error := self._pending.pop(self._key(), None):
            raise error

    def to_numpy(self, src):
        self.synchronize()
        return super().to_numpy(src)


@mutant("index_select/float32/bad-id-stays", complaint="another thread")
class BadIdGoesToAnyThread(Queued):
    def _key(self):
        return None


@mutant("index_select/float32/works-after", complaint="raised no IndexError")
class ReadBackHidesABadId(Queued):
    def to_numpy(self, src):
        return src.array.copy()


@mutant("index_select/float32/works-after", complaint="after a bad id")
class StaysBrokenAfterABadId(Base):
    _broken = False

    def gather(self, dst, *buffers, **sizes):
        try:
            super().gather(dst, *buffers, **sizes)
        except IndexRangeError:
            self._broken = True
            raise
        if self._broken:
            dst.array[0] = 0


@mutant("synchronize", complaint="earlier one")
class UploadOvertakesQueuedWork(Base):
    _queued = None

    def _drain(self):
        if queued := self._queued:
            self._queued = None
            Base.copy(self, *queued[0], **queued[1])

    def copy(self, *buffers, **sizes):
        self._drain()
        self._queued = buffers, sizes

    def bin_assign(self, *buffers, **options):
        self._drain()
        super().bin_assign(*buffers, **options)

    def to_numpy(self, src):
        self._drain()
        return super().to_numpy(src)


@mutant("synchronize/float32/dropped", complaint="reused too early")
class ReusesMemoryThatQueuedWorkReads(Base):
    def __init__(self):
        self._pool, self._queued = {}, []

    def cst(self, dtype, *, value, count):
        storage = self._pool.setdefault((dtype, count), self.alloc_uninit(dtype, count=count))
        self.fill(storage, value=value, count=count)
        return storage

    def reduce_max(self, *buffers, **sizes):
        self._queued.append((buffers, sizes))

    def to_numpy(self, src):
        for buffers, sizes in self._queued:
            super().reduce_max(*buffers, **sizes)
        self._queued.clear()
        return super().to_numpy(src)


@mutant("synchronize", member="fill", complaint="across threads")
def other_threads_have_no_context(self, dst, *, value, count):
    Base.fill(self, dst, value=value if threading.current_thread() is threading.main_thread() else 0, count=count)


@mutant("alloc_uninit/float32", complaint="raised no MemoryError")
def allocation_size_wraps_at_32_bits(self, dtype, *, count):
    return Base.alloc_uninit(self, dtype, count=count % 2**32)


@mutant("softmax/float32/hazard", complaint="wrong in run")
class RacesOnceInAHundredRuns(Base):
    _calls = 0

    def softmax(self, dst, src, **sizes):
        super().softmax(dst, src, **sizes)
        self._calls += 1
        if self._calls % 100 == 0:
            dst.array[0] *= 2


@mutant("capture/float32/replays", complaint="capturing wrote")
def capture_runs_the_work(self, work):
    work(self)
    return lambda: work(self)
