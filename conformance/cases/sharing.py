"""Memory that is shared with other libraries, and with other instances of the backend."""

import ctypes
import gc
import weakref
from collections.abc import Iterator
from typing import Any, Final

import numpy as np

from xnpy.conformance.case import Case, NotOfferedError, require, scenario
from xnpy.conformance.data import Random
from xnpy.core.backend import Backend
from xnpy.core.dlpack_codes import HOST, NO_WAIT, UNKNOWN_STREAM
from xnpy.core.dtypes import Array, DType, float32
from xnpy.core.layout import Layout
from xnpy.core.plans import Gemm
from xnpy.core.storage import Storage, same_device, spans_meet

_SIDE: Final = 96
_COUNT: Final = _SIDE * _SIDE
_SQUARES: Final = Gemm(Layout((1, _SIDE, _SIDE)), Layout((1, _SIDE, _SIDE)))


class _Producer:
    """Stands for another library's array. On the host it is a NumPy array, and elsewhere a storage that is lent."""

    def __init__(self, backend: Backend[Any], values: Array) -> None:
        require_sharing(backend)
        self._backend, self._dtype, self._count = backend, DType.from_numpy(values.dtype), values.size
        self._memory = values.copy() if backend.dlpack_device == HOST else backend.from_numpy(values)

    @property
    def address(self) -> int:
        if isinstance(self._memory, np.ndarray):
            return self._memory.ctypes.data
        return self._backend.lend(self._memory, stream=self._backend.dlpack_stream)

    def borrowed(self, start: int = 0, count: int | None = None, stream: int | None = None) -> Storage:
        address, count = self.address + start * self._dtype.itemsize, self._count - start if count is None else count
        storage: Storage = self._backend.borrow(self._dtype, address=address, count=count, keeper=self, stream=stream)
        return storage

    def read(self) -> Array:
        self._backend.synchronize()
        return self._memory.copy() if isinstance(self._memory, np.ndarray) else self._backend.to_numpy(self._memory)

    def write(self, values: Array) -> None:
        self._backend.synchronize()
        if isinstance(self._memory, np.ndarray):
            self._memory[:] = values
        else:
            self._backend.upload(self._memory, values)


def require_sharing(backend: Backend[Any]) -> None:
    if backend.dlpack_device is None:
        raise NotOfferedError("the backend has no dlpack_device, so it shares no memory")


def _small_numbers(dtype: DType, random: Random, count: int) -> Array:
    return random.integers(0, 2 if dtype is DType.bool else 8, count).astype(dtype.numpy)


def _read_as_a_consumer(backend: Backend[Any], address: int, dtype: DType, count: int) -> Array:
    if backend.dlpack_device == HOST:
        return np.frombuffer(ctypes.string_at(address, count * dtype.itemsize), dtype.numpy)
    return backend.to_numpy(backend.borrow(dtype, address=address, count=count, keeper=None, stream=None))


def _queue_additions(backend: Backend[Any], x: Storage, steps: int) -> None:
    """Add 1 to x so many times, through products that take a while."""
    identity, ones = backend.from_numpy(np.eye(_SIDE, dtype=np.float32)), backend.cst(float32, value=1, count=_COUNT)
    step = backend.alloc_uninit(float32, count=_COUNT)
    for _ in range(steps):
        backend.gemm(step, x, identity, plan=_SQUARES)
        backend.binary(x, step, ones, kind="add", count=_COUNT)


def _gives_the_address(backend: Backend[Any], dtype: DType, random: Random) -> None:
    """The address of a storage or a view is that of its first element, and shows later writes too."""
    require_sharing(backend)
    values = _small_numbers(dtype, random, 100)
    whole = backend.from_numpy(values)
    view, stream = backend.slice(backend.slice(whole, offset=3, count=90), offset=4, count=50), backend.dlpack_stream
    start, later = backend.lend(whole, stream=stream), backend.lend(view, stream=stream)
    require(later - start == 7 * dtype.itemsize, f"a view from element 7 on lies {later - start} bytes into its base")
    require(backend.lend(whole, stream=NO_WAIT) == start, "a second loan has another address")
    require(
        _read_as_a_consumer(backend, later, dtype, 50).tobytes() == values[7:57].tobytes(),
        "the values at that address are not the view's; lend must follow the queued work",
    )
    backend.upload(whole, values := _small_numbers(dtype, random, 100))
    backend.synchronize()
    backend.release_memory()
    require(_read_as_a_consumer(backend, start, dtype, 100).tobytes() == values.tobytes(), "a later write is not there")


def _follows_queued_work(backend: Backend[Any], dtype: DType, random: Random) -> None:
    """A consumer sees the ops that were queued before the loan."""
    require_sharing(backend)
    _queue_additions(backend, x := backend.cst(dtype, value=0, count=_COUNT), 30)
    seen = _read_as_a_consumer(backend, backend.lend(x, stream=backend.dlpack_stream), dtype, _COUNT)
    require((seen == 30).all(), "the consumer did not see all the queued work")


def _sees_the_consumer_s_writes(backend: Backend[Any], dtype: DType, random: Random) -> None:
    """A weight that products have used is lent, and the consumer writes to it."""
    require_sharing(backend)
    identity, result = backend.from_numpy(np.eye(_SIDE, dtype=dtype.numpy)), backend.alloc_uninit(dtype, count=_COUNT)
    weight = backend.cst(dtype, value=0, count=_COUNT)
    address = backend.lend(weight, stream=backend.dlpack_stream)
    for _ in range(3):
        for _ in range(12):
            backend.gemm(result, identity, weight, plan=_SQUARES)
        backend.synchronize()
        values = _small_numbers(dtype, random, _COUNT)
        if backend.dlpack_device == HOST:
            ctypes.memmove(address, values.ctypes.data, values.nbytes)
        else:
            backend.upload(backend.borrow(dtype, address=address, count=_COUNT, keeper=weight, stream=None), values)
        backend.gemm(result, identity, weight, plan=_SQUARES)
        require(np.array_equal(backend.to_numpy(result), values), "a product did not see the consumer's write")


def _shares_both_ways(backend: Backend[Any], dtype: DType, random: Random) -> None:
    """A borrowed storage is the producer's memory itself, from any element on, and says where it lies."""
    for start, stream in ((0, None), (1, backend.dlpack_stream), (3, UNKNOWN_STREAM)):
        producer = _Producer(backend, values := _small_numbers(dtype, random, 1030))
        storage, count = producer.borrowed(start, 1025, stream), 1025
        require((storage.dtype, storage.length, storage.owner) == (dtype, count, backend), f"got {storage!r}")
        require(backend.to_numpy(storage).tobytes() == values[start:][:count].tobytes(), "wrong values")
        producer.write(values := _small_numbers(dtype, random, 1030))
        backend.copy(copy := backend.alloc_uninit(dtype, count=count), storage, count=count)
        require(
            backend.to_numpy(copy).tobytes() == values[start:][:count].tobytes(), "the producer's write is not seen"
        )
        backend.fill(backend.slice(storage, offset=5, count=40), value=1, count=33)
        values[start + 5 :][:33] = 1
        require(producer.read().tobytes() == values.tobytes(), "a write did not reach the producer as it should")
        other = producer.borrowed(start + 10)
        require(backend.lend(other, stream=NO_WAIT) == producer.address + (start + 10) * dtype.itemsize, "it is a copy")
        are_placed = spans_meet(storage, 10, 11, other, 0, 1) and not spans_meet(storage, 0, 10, other, 0, 9)
        require(are_placed, "`space` and `byte_offset` do not show where two loans of one array overlap")
        require(backend.to_numpy(producer.borrowed(start, 0)).size == 0, "an empty loan is not empty")


def _overlaps_what_was_lent(backend: Backend[Any], dtype: DType, random: Random) -> None:
    """Memory that is lent and then borrowed back is known as the same, so that the rules can refuse an overlap."""
    require_sharing(backend)
    ours = backend.cst(dtype, value=1, count=100)
    address = backend.lend(ours, stream=backend.dlpack_stream) + 10 * dtype.itemsize
    back = backend.borrow(dtype, address=address, count=50, keeper=ours, stream=backend.dlpack_stream)
    require(spans_meet(ours, 10, 11, back, 0, 1), "by their `space` and `byte_offset`, the two do not overlap")


def _settle(backend: Backend[Any]) -> None:
    gc.collect()
    backend.synchronize()
    backend.release_memory()
    gc.collect()


def _holds_the_keeper(backend: Backend[Any], dtype: DType, random: Random) -> None:
    """The keeper lives for as long as a view or a queued op uses its memory, and no longer."""
    producer = _Producer(backend, np.full(_COUNT, 3, dtype.numpy))
    keeper, view = weakref.ref(producer), backend.slice(producer.borrowed(), offset=0, count=_COUNT)
    del producer
    _settle(backend)
    require(keeper() is not None, "the keeper was let go while a view used its memory")
    _queue_additions(backend, total := backend.cst(dtype, value=0, count=_COUNT), 10)
    backend.bin_assign(total, view, kind="add", count=_COUNT)
    del view
    others = [_Producer(backend, np.full(_COUNT, 99, dtype.numpy)) for _ in range(4)]
    require(others and (backend.to_numpy(total) == 13).all(), "a queued op read memory that had been given back")
    _settle(backend)
    require(keeper() is None, "the keeper is still held after its storage has gone")


def _never_takes_it_over(backend: Backend[Any], dtype: DType, random: Random) -> None:
    """Borrowed memory is not counted as live, and is not used for other storages once it is dropped."""
    for count in (64, 1024, 1 << 18):
        producer = _Producer(backend, values := _small_numbers(dtype, random, count))
        _settle(backend)
        before, storage, after = backend.memory_stats(), producer.borrowed(), backend.memory_stats()
        require(not before or not after or after.live == before.live, "memory_stats counts borrowed memory as live")
        del storage
        backend.synchronize()
        others = [backend.cst(dtype, value=9, count=count) for _ in range(4)]
        require(others and np.array_equal(producer.read(), values), "a new storage was given the producer's memory")


def second_instance(backend: Backend[Any]) -> Backend[Any]:
    """Another instance of the backend on the same device, made as the registry would make it."""
    ordinal = backend.name.rpartition(":")[2]
    try:
        other: Backend[Any] = type(backend)(*[int(ordinal)] if ordinal.isdecimal() and int(ordinal) else [])
    except Exception as error:
        raise NotOfferedError(f"a second instance cannot be made: {error}") from error
    if not same_device(backend, other):
        raise NotOfferedError(f"a second instance is another device, {other.name}")
    return other


def _reads_after_writes(backend: Backend[Any], dtype: DType, random: Random) -> None:
    """A second instance reads, in several ways, what the first has just queued."""
    other, x = second_instance(backend), backend.cst(dtype, value=0, count=_COUNT)
    _queue_additions(backend, x, 10)
    require((other.to_numpy(x) == 10).all(), "to_numpy overtook the other instance's ops")
    _queue_additions(backend, x, 10)
    other.copy(copy := other.alloc_uninit(dtype, count=_COUNT), x, count=_COUNT)
    require((other.to_numpy(copy) == 20).all(), "an op overtook the other instance's")
    _queue_additions(backend, x, 10)
    require((other.to_numpy(other.slice(x, offset=1, count=99)) == 30).all(), "a slice overtook the other's ops")


def _takes_turns(backend: Backend[Any], dtype: DType, random: Random) -> None:
    """Two instances write one storage in turn, and one overwrites what the other has yet to read."""
    other, x = second_instance(backend), backend.cst(dtype, value=0, count=_COUNT)
    for instance in (other, backend) * 3:
        _queue_additions(instance, x, 5)
    require((backend.to_numpy(x) == 30).all(), "the instances' writes did not run in call order")
    _queue_additions(backend, total := backend.cst(dtype, value=0, count=_COUNT), 10)
    backend.bin_assign(total, x, kind="add", count=_COUNT)
    other.fill(x, value=0, count=_COUNT)
    other.synchronize()
    require((backend.to_numpy(total) == 40).all(), "a write overtook the other instance's read")


def _outlives_its_owner_s_use(backend: Backend[Any], dtype: DType, random: Random) -> None:
    """A storage is dropped while another instance has yet to read it, and its owner allocates anew."""
    other, x = second_instance(backend), backend.cst(dtype, value=3, count=_COUNT)
    _queue_additions(other, total := other.cst(dtype, value=0, count=_COUNT), 10)
    other.bin_assign(total, x, kind="add", count=_COUNT)
    del x
    others = [backend.cst(dtype, value=99, count=_COUNT) for _ in range(4)]
    backend.synchronize()
    require(others and (other.to_numpy(total) == 13).all(), "the memory was used again too early")


def cases() -> Iterator[Case]:
    for dtype in DType:
        yield scenario("lend", dtype, _gives_the_address)
        yield scenario("borrow", dtype, _shares_both_ways)
    for op, runs in (
        ("lend", (_follows_queued_work, _sees_the_consumer_s_writes)),
        ("borrow", (_overlaps_what_was_lent, _holds_the_keeper, _never_takes_it_over)),
        ("adopt", (_reads_after_writes, _takes_turns, _outlives_its_owner_s_use)),
    ):
        yield from (scenario(op, float32, run) for run in runs)
