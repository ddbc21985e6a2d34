"""Faults of caches, and of tuned paths that start after many calls."""

import collections
import functools
import itertools
import time

import numpy as np

from mutants.making import Base, as_tf32, changed, computing_ops, mutant, override
from xnpy import DType, Layout, Storage
from xnpy.backends.numpy import NumpyStorage
from xnpy.conformance.cases.choices import main_dtype
from xnpy.core.rules import OPS

WITHOUT_A_SOURCE = {"fill", "rand_uniform", "randn", "inplace_unary", "apply_causality_mask"}

for op in sorted(set(computing_ops()) - WITHOUT_A_SOURCE):

    def keeps_its_first_source(self, *buffers, op=op, **options):
        writes, seen = OPS[op].written(options), vars(self).setdefault("_seen", {})
        source = buffers[writes]
        kept = seen.setdefault(source, Base.from_numpy(self, source.array))
        getattr(Base, op)(self, *buffers[:writes], kept, *buffers[writes + 1 :], **options)

    override(op, f"{op}/{main_dtype(op)}/rewritten", keeps_its_first_source)

for op in computing_ops():

    def is_wrong_from_call_50_on(self, *buffers, op=op, **options):
        calls = vars(self).setdefault("_calls", collections.Counter())
        calls[key := repr(options)] += 1
        if calls[key] < 50:
            getattr(Base, op)(self, *buffers, **options)

    # The story needs a copy itself, to put dst back before each call.
    complaint = "after 1030 calls" if op in ("copy", "copy_strided") else "call 50"
    override(op, f"{op}/{main_dtype(op)}/repeated", is_wrong_from_call_50_on, complaint=complaint)

WRITING_MEMBERS = (
    "upload", "fill", "to_dtype", "copy_strided", "unary", "broadcast_binary", "where", "scatter_set", "gather", "gemm",
    "reduce",
)  # fmt: skip


def _forgetting(member):
    def write(self, dst, *buffers, **options):
        if member != self._misses:
            self._forget(dst)
        (self._multiply if member == "gemm" else functools.partial(getattr(Base, member), self))(
            dst, *buffers, **options
        )

    return write


class Packs(Base):
    """Keeps a packed copy of each large weight until its memory is written to or allocated again. This is no fault."""

    _misses = None

    def __init__(self):
        self._packed = {}

    def _key(self, rhs, plan):
        return rhs.byte_offset, rhs.dtype, plan.rhs

    def _is_stale(self, start, stop, dst):
        return start < dst.byte_offset + dst.array.nbytes and dst.byte_offset < stop

    def _forget(self, dst):
        self._packed = {key: entry for key, entry in self._packed.items() if not self._is_stale(*entry[:2], dst)}

    def _multiply(self, dst, lhs, rhs, *, plan):
        if plan.rhs.size < 4096:
            return Base.gemm(self, dst, lhs, rhs, plan=plan)
        if (key := self._key(rhs, plan)) not in self._packed:
            packed = Base.alloc_uninit(self, rhs.dtype, count=plan.rhs.size)
            packed.array[:] = rhs.strided(plan.rhs).ravel()
            entry = rhs.byte_offset, rhs.byte_offset + rhs.array.nbytes, packed
            self._packed = dict([*list(self._packed.items())[-7:], (key, entry)])
        Base.gemm(self, dst, lhs, self._packed[key][2], plan=changed(plan, rhs=Layout(plan.rhs.shape)))

    def alloc_uninit(self, dtype, *, count):
        storage = super().alloc_uninit(dtype, count=count)
        if self._misses != "alloc_uninit":
            self._forget(storage)
        return storage

    vars().update({member: _forgetting(member) for member in WRITING_MEMBERS})


for member in WRITING_MEMBERS:
    prefix = "gemm/float32/rewritten" if member == "upload" else f"{member}/float32/feeds-products"
    mutant(prefix)(type(f"CacheMisses_{member}", (Packs,), {"_misses": member}))


@mutant("gemm/float32/reallocated")
class CacheMissesAReusedAddress(Packs):
    _misses = "alloc_uninit"

    def from_numpy(self, array):
        storage = self.alloc_uninit(DType.from_numpy(array.dtype), count=array.size)
        storage.array[:] = array
        return storage


@mutant("gemm/float32/rewritten")
class CacheSeesOnlyWritesAtItsAddress(Packs):
    def _is_stale(self, start, stop, dst):
        return start == dst.byte_offset


@mutant("gemm/float32/rewritten", complaint="middle")
class CacheSeesOnlyWritesThatCoverItsStart(Packs):
    def _is_stale(self, start, stop, dst):
        return dst.byte_offset <= start < dst.byte_offset + dst.array.nbytes


@mutant("gemm/float32/rewritten", complaint="one element")
class CacheSamplesTheWeight(Packs):
    def _key(self, rhs, plan):
        return plan.rhs, rhs.array[::64].tobytes()

    def _is_stale(self, start, stop, dst):
        return False


@mutant("gemm/float32/rewritten", complaint="changed places")
class CacheKeyIsASumOfTheBits(Packs):
    def _key(self, rhs, plan):
        return plan.rhs, int(rhs.array.view(np.uint32).sum())

    def _is_stale(self, start, stop, dst):
        return False


@mutant("gemm/float32/repeated,typical-stacked", complaint="on the same buffers")
class CacheKeyLacksTheOffset(Packs):
    def _key(self, rhs, plan):
        return rhs.byte_offset, plan.rhs.shape, plan.rhs.strides


@mutant("gemm/float32/repeated", complaint="on the same buffers")
class CacheKeyLacksTheStrides(Packs):
    def _key(self, rhs, plan):
        return rhs.byte_offset, plan.rhs.shape


@mutant("gemm/float32/rewritten", complaint="a replay")
class CacheMissesAReplay(Packs):
    def capture(self, work):
        return functools.partial(work, self._without_bookkeeping())

    def _without_bookkeeping(self):
        other = type(self)()
        other._forget = lambda dst: None
        return other


@mutant("conv2d/float32/rewritten", complaint="argument 3 alone")
class PacksTheBiasWithTheWeight(Base):
    def conv2d(self, dst, src, weight, bias=None, *, plan):
        key, seen = weight.array.tobytes(), vars(self).setdefault("_seen", {})
        super().conv2d(dst, src, weight, bias and seen.setdefault(key, self.from_numpy(bias.array)), plan=plan)


@mutant("gemm/float32/repeated", complaint="call 1000")
class TurnsToTf32AfterAThousandCalls(Base):
    def gemm(self, dst, lhs, rhs, *, plan):
        calls = vars(self).setdefault("_calls", collections.Counter())
        calls[plan] += 1
        super().gemm(dst, as_tf32(self, lhs) if calls[plan] >= 1000 else lhs, rhs, plan=plan)


@mutant("bin_assign/float32/repeated", complaint="call 20")
class TunesOnTheCallersBuffers(Base):
    _calls = 0

    def bin_assign(self, dst, src, **options):
        self._calls += 1
        for _ in range(3 if self._calls == 20 else 1):
            super().bin_assign(dst, src, **options)


@mutant("layer_norm/float32/repeated", complaint="eps=0.5")
class TunedPathKeepsTheFirstEps(Base):
    def layer_norm(self, *buffers, rows, cols, eps, remove_mean=True):
        history = vars(self).setdefault("_seen", {}).setdefault((rows, cols), [])
        history.append(eps)
        super().layer_norm(*buffers, rows=rows, cols=cols, eps=history[-(len(history) < 30)], remove_mean=remove_mean)


@mutant("softmax/float32/repeated", complaint="misaligned")
class TunedPathNeedsAlignment(Base):
    _calls = 0

    def softmax(self, dst, src, *, rows, cols):
        self._calls += 1
        if self._calls > 30 and src.byte_offset % 16:
            src = self.from_numpy(np.roll(src.array[: rows * cols], 1))
        super().softmax(dst, src, rows=rows, cols=cols)


def _freezing(op, operand):
    """A backend whose `capture` reads one operand of one op while it captures."""

    def recording(self, *buffers, **options):
        if self._calls is None:
            return getattr(Base, op)(self, *buffers, **options)
        given = {**dict(enumerate(buffers)), **options}
        if isinstance(live := given[operand], Storage):
            given[operand] = NumpyStorage(self, live.dtype, live.array.copy())
        self._calls.append(([given.pop(i) for i in range(len(buffers))], given))

    def capture(self, work):
        recorder = type(self)()
        recorder._calls = []
        work(recorder)
        return lambda: [getattr(Base, op)(self, *buffers, **options) for buffers, options in recorder._calls]

    return type(f"CaptureFreezes_{op}_{operand}", (Base,), {op: recording, "capture": capture, "_calls": None})


for op, operand in (
    ("rope", "pos"), ("rope_i", "pos"), ("rope_and_cache", "pos"), ("attention", 5), ("attention", 4), ("gemm", 2),
    ("rand_uniform", "offset"), ("randn", "offset"), ("gather", 2), ("scatter_set", 2), ("index_add", 2),
    ("gather_strided", 2), ("where", 1),
):  # fmt: skip
    mutant(f"{op}/float32/replayed,typical", complaint="in replay")(_freezing(op, operand))


@mutant("gemm/float32/rewritten", complaint="read-only")
class TakesAReadOnlyWeightForConstant(Base):
    def gemm(self, dst, lhs, rhs, *, plan):
        seen = vars(self).setdefault("_seen", {})
        super().gemm(dst, lhs, seen.setdefault(rhs, self.from_numpy(rhs.array)) if rhs.readonly else rhs, plan=plan)


@mutant("gemm/float32/written-by-another-instance")
class CacheBelongsToOneInstance(Packs):
    pass


@mutant("gemm/float32/among-many-weights", complaint="another result")
class RingOfWeightsKeepsItsOldKeys(Base):
    def __init__(self):
        self._slots, self._ring = {}, {}

    def gemm(self, dst, lhs, rhs, *, plan):
        if rhs not in self._slots:
            self._slots[rhs] = len(self._slots) % 128
            self._ring[self._slots[rhs]] = rhs
        super().gemm(dst, lhs, self._ring[self._slots[rhs]], plan=plan)


@mutant("softmax/float32/on-threads", complaint="other threads")
class ThreadsShareAWorkspace(Base):
    def softmax(self, dst, src, *, rows, cols):
        workspace = vars(self).setdefault("_workspace", self.alloc_uninit(src.dtype, count=rows * cols))
        self.copy(workspace, src, count=rows * cols)
        time.sleep(0.001)
        super().softmax(dst, workspace, rows=rows, cols=cols)


@mutant("gemm/float32/overwritten", complaint="right after the call")
class PutsAProductOffUntilAWait(Base):
    _waiting = None

    def gemm(self, *buffers, plan):
        self._waiting = functools.partial(Base.gemm, self, *buffers, plan=plan)

    def to_numpy(self, src):
        waiting, self._waiting = self._waiting, None
        if waiting:
            waiting()
        return super().to_numpy(src)


@mutant("rope/float32/replayed,typical", complaint="more on unchanged inputs")
class ReplayStopsAfterAHundredRuns(Base):
    def capture(self, work):
        runs = itertools.count()
        return lambda: work(self) if next(runs) < 100 else None
