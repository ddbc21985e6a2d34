"""Memory that is dropped must come back.

A leak shows in the backend's own figures, in the storages that stay alive, or in what Python and NumPy have allocated.
"""

import contextlib
import gc
import itertools
import tracemalloc
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Final

import numpy as np

from xnpy.conformance import data
from xnpy.conformance.case import Call, Case, MismatchError, NotOfferedError, require_error, scenario, story
from xnpy.conformance.cases.attention import attend
from xnpy.conformance.cases.convolution import convolve
from xnpy.conformance.cases.gemm import product
from xnpy.conformance.cases.norms import row_op
from xnpy.conformance.cases.quantized import packed_product
from xnpy.conformance.cases.reductions import along_axis
from xnpy.conformance.cases.sharing import require_sharing, second_instance
from xnpy.conformance.cases.stories import is_quick
from xnpy.conformance.cases.writers import recorded, second_view
from xnpy.conformance.data import Random
from xnpy.conformance.operands import Operands, draw
from xnpy.core.backend import Backend
from xnpy.core.dtypes import DType, float32
from xnpy.core.memory import MemoryStats
from xnpy.core.storage import Storage

MIB: Final = 1 << 20
_MOST_KEPT: Final = 256
"""A cache may hold this many entries, so only growth beyond them is a leak."""
_HOST_NOISE: Final = 2048
"""The bytes by which Python's own caches may grow in a round."""


@contextlib.contextmanager
def host_memory() -> Iterator[Callable[[], int]]:
    """Yields a function that counts the bytes which Python and NumPy have allocated."""
    was_tracing = tracemalloc.is_tracing()
    tracemalloc.start()
    try:
        yield lambda: tracemalloc.get_traced_memory()[0]
    finally:
        if not was_tracing:
            tracemalloc.stop()


def _require_no_leak(
    backend: Backend[Any],
    round: Callable[[], Iterable[Storage]],
    *,
    releases: bool,
    most_rounds: int = _MOST_KEPT,
    host_noise: int = _HOST_NOISE,
) -> None:
    """Run `round` many times, and fail if memory keeps growing. It returns the storages that it made.

    With `releases`, `release_memory` is called before each measurement. Without it, cached memory counts too.
    """
    alive = weakref.WeakSet[Storage]()

    def after(rounds: int, collects: bool) -> dict[str, int]:
        for _ in range(rounds):
            alive.update(round())
            backend.synchronize()
        if collects:
            gc.collect()
        if releases:
            backend.release_memory()
        stats = backend.memory_stats() or MemoryStats(live=0, reserved=0, peak=0)
        figures = {"storages": len(alive), "live bytes": stats.live, "bytes of host memory": host_bytes()}
        return figures if releases else figures | {"reserved bytes": stats.reserved}

    # The first round may compile a kernel.
    round()
    with host_memory() as host_bytes:
        before = after(1, collects=False)
        for turn, rounds in enumerate((min(6, most_rounds), most_rounds, most_rounds)):
            now = after(rounds, collects=turn > 0)
            growth = {name: (now[name] - before[name]) / rounds for name in now}
            leaks = [name for name, each in growth.items() if each > (host_noise if "host" in name else 0.25)]
            if not leaks:
                return
            before = now
    remedy = f"release_memory must empty a cache of more than {most_rounds} entries" if releases else "reuse or free it"
    raise MismatchError(f"{leaks[0]} grow by {growth[leaks[0]]:.0f} in each round, and are never freed; {remedy}")


def _frees(backend: Backend[Any], case: Call, random: Random) -> None:
    """Round after round, the call is made on new buffers, and on loans of them. Then `release_memory` is called."""
    contents = draw(case, random)

    def round() -> Iterator[Storage]:
        operands = Operands(backend, case, contents, is_bare=True)
        operands.call()
        if backend.dlpack_device:
            operands.arguments[:] = [each and second_view(backend, each) for each in operands.arguments]
            operands.call()
        return (placed.whole for placed in operands.placed.values())

    _require_no_leak(backend, round, releases=True)


def _frees_as_sizes_change(backend: Backend[Any], case: Call, random: Random, sized: Callable[[int], Call]) -> None:
    """Each round has a size of its own, as each step of a decoder has. Then `release_memory` is called."""
    sizes = itertools.count(1)

    def round() -> Iterator[Storage]:
        grown = sized(next(sizes))
        operands = Operands(backend, grown, draw(grown, random), is_bare=True)
        operands.call()
        return (placed.whole for placed in operands.placed.values())

    # xnpy keeps the plans and layouts of thousands of sizes.
    _require_no_leak(backend, round, releases=True, host_noise=32 * _HOST_NOISE)


_GROWING: Final[tuple[Callable[[int], Call], ...]] = (
    lambda more: attend(float32, (1, 2, 2, 1, 300 + more, 64, 64)),
    lambda more: attend(float32, (1, 2, 2, 140 + more, 140 + more, 64, 64), causal=True),
    lambda more: product(float32, (1, 150 + more, 160, 160), "dense", "transposed"),
    lambda more: packed_product("q8_0", float32, "{}", (150 + more, 128, 128)),
    lambda more: convolve("conv1d", float32, "line", channels=(32, 32, 1), size=(400 + more,), kernel=(3,)),
    lambda more: convolve("conv2d", float32, "plane", channels=(16, 16, 1), size=(16, 50 + more), kernel=(3, 3)),
    lambda more: row_op("softmax", float32, "rows", 64, 400 + more, data.TYPICAL),
    lambda more: along_axis("sort", float32, "line", (1, 20_000 + more, 1), data.TYPICAL),
)


def _frees_after_a_bad_id(backend: Backend[Any], dtype: DType, random: Random) -> None:
    """A call that raises lets go of its buffers too."""

    def round() -> list[Storage]:
        dst, table, ids = (backend.cst(each, value=9, count=10_000) for each in (dtype, dtype, DType.int64))
        for op in (backend.gather, backend.index_select, backend.scatter_set, backend.scatter_add, backend.index_add):
            with require_error(IndexError, "id 9 of 3"):
                op(dst, table, ids, outer=1, dim=3, inner=1, id_count=1)
                backend.synchronize()
        return [dst, table, ids]

    _require_no_leak(backend, round, releases=True)


def _frees_what_was_lent(backend: Backend[Any], dtype: DType, random: Random) -> None:
    """The consumer keeps a lent storage alive, so the backend lets go of it."""
    require_sharing(backend)

    def round() -> list[Storage]:
        backend.lend(storage := backend.cst(dtype, value=1, count=10_000), stream=backend.dlpack_stream)
        return [storage]

    _require_no_leak(backend, round, releases=True)


def _frees_what_it_adopted(backend: Backend[Any], dtype: DType, random: Random) -> None:
    """An instance lets go of another's storages once it has used them."""
    other = second_instance(backend)

    def round() -> list[Storage]:
        theirs, ours = other.cst(dtype, value=1, count=10_000), backend.alloc_uninit(dtype, count=10_000)
        backend.copy(ours, theirs, count=10_000)
        other.synchronize()
        return [theirs, ours]

    _require_no_leak(backend, round, releases=True)


def _frees_a_large_buffer(backend: Backend[Any], dtype: DType, random: Random) -> None:
    """A buffer of hundreds of megabytes is freed too, though an allocator may have a separate path for it."""
    count = 260 * MIB // dtype.itemsize
    try:
        _require_no_leak(backend, lambda: [backend.alloc_uninit(dtype, count=count)], releases=True, most_rounds=1)
    except MemoryError as error:
        backend.release_memory()
        raise NotOfferedError(f"the device has no room: {error}") from error


def _frees_what_is_dropped(backend: Backend[Any], dtype: DType, random: Random) -> None:
    """Buffers of one size are made, used and dropped again and again, and their memory is freed or used again."""
    for count in (1000, 100_003, 2 * MIB):
        array = np.ones(count, dtype.numpy)

        def round(array: Any = array) -> list[Storage]:
            made = [backend.alloc_uninit(dtype, count=array.size), backend.cst(dtype, value=1, count=array.size)]
            backend.upload(backend.slice(made[0], offset=1, count=array.size - 1), array[1:])
            backend.to_numpy(made[1])
            return [*made, backend.from_numpy(array)]

        _require_no_leak(backend, round, releases=False, most_rounds=min(_MOST_KEPT, 64 * MIB // array.nbytes))


def _frees_across_threads(backend: Backend[Any], dtype: DType, random: Random) -> None:
    """Buffers are made on one thread and dropped on another."""
    with ThreadPoolExecutor(1) as thread:

        def round() -> list[Storage]:
            thread.submit([backend.cst(dtype, value=1, count=50_000)].clear).result()
            return [thread.submit(backend.cst, dtype, value=1, count=50_000).result()]

        _require_no_leak(backend, round, releases=True)


def _frees_its_buffers(backend: Backend[Any], dtype: DType, random: Random) -> None:
    """A replay that is dropped lets go of the buffers that it used."""

    def round() -> list[Storage]:
        x, y = (backend.cst(dtype, value=1, count=50_000) for _ in range(2))
        replay = recorded(backend, lambda device: device.bin_assign(x, y, kind="add", count=50_000))
        replay()
        backend.synchronize()
        return [x, y]

    _require_no_leak(backend, round, releases=True)


def cases(typical: Sequence[Call]) -> Iterator[Case]:
    yield from (story(_frees, case) for case in typical if is_quick(case) and case.dtype is not DType.float16)
    yield from (story(_frees_as_sizes_change, sized(0), sized) for sized in _GROWING)
    for run in (_frees_what_is_dropped, _frees_across_threads, _frees_a_large_buffer):
        yield scenario("alloc_uninit", float32, run)
    yield scenario("lend", float32, _frees_what_was_lent)
    yield scenario("adopt", float32, _frees_what_it_adopted)
    yield scenario("gather", float32, _frees_after_a_bad_id)
    yield scenario("capture", float32, _frees_its_buffers)
