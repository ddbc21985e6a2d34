"""Call order, threads, and recovery after an error."""

import gc
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np

from xnpy.conformance.case import Case, MismatchError, require, require_error, scenario
from xnpy.conformance.data import Random
from xnpy.core.backend import Backend
from xnpy.core.dtypes import DType, float32, int64
from xnpy.core.layout import Layout
from xnpy.core.plans import Conv, Gemm


def _on_new_thread(work: Callable[[], Any]) -> Any:
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(work).result()


def _is_text(backend: Backend[Any], dtype: DType, random: Random) -> None:
    """The name is a string."""
    require(isinstance(backend.name, str) and backend.name, f"the name is {backend.name!r}")


def _is_true(backend: Backend[Any], dtype: DType, random: Random) -> None:
    """A backend that runs says that it is available."""
    require(type(backend).is_available() is True, "is_available() is not True")


def _calls_run_in_order(backend: Backend[Any], dtype: DType, random: Random) -> None:
    """A chain of ops and uploads with no wait between them, each reading what the one before wrote."""
    side = 96
    total, step = backend.cst(dtype, value=0, count=side * side), backend.alloc_uninit(dtype, count=side * side)
    identity, square = backend.from_numpy(np.eye(side, dtype=dtype.numpy)), Layout((1, side, side))
    for turn in range(50):
        backend.upload(step, np.full(side * side, turn, dtype.numpy))
        backend.bin_assign(total, step, kind="add", count=side * side)
        backend.gemm(step, total, identity, plan=Gemm(square, square))
        backend.copy(total, step, count=side * side)
    require((backend.to_numpy(total) == sum(range(50))).all(), "an op did not see the result of an earlier one")


def _dropped_inputs_stay_valid(backend: Backend[Any], dtype: DType, random: Random) -> None:
    """A queued op still reads an input that the caller has dropped, while new buffers are being filled."""
    count, results = 1 << 18, []
    for turn in range(20):
        results.append(backend.alloc_uninit(dtype, count=1))
        backend.reduce_max(results[-1], backend.cst(dtype, value=turn, count=count), outer=1, dim=count, inner=1)
        backend.cst(dtype, value=99, count=count)
    require([backend.to_numpy(result)[0] for result in results] == list(range(20)), "memory was reused too early")


def _new_thread(backend: Backend[Any], dtype: DType, random: Random) -> None:
    """Compute on one fresh thread, read on a second, and drop the last reference on a third."""
    held = [_on_new_thread(lambda: backend.cst(dtype, value=3, count=1000))]
    _on_new_thread(lambda: backend.inplace_unary(held[0], kind="sqr", count=1000))
    require((_on_new_thread(lambda: backend.to_numpy(held[0])) == 9).all(), "wrong result across threads")
    _on_new_thread(held.clear)
    gc.collect()
    require(backend.to_numpy(backend.cst(dtype, value=1, count=1))[0] == 1, "the backend broke after the drop")


def _many_threads(backend: Backend[Any], dtype: DType, random: Random) -> None:
    """Eight threads share the backend, each with its own sizes and values."""

    def work(thread: int) -> bool:
        for turn in range(12):
            rows, cols = 3 + turn * 11, 100 + thread * 150
            x = backend.from_numpy(np.full(rows * cols, thread, dtype.numpy))
            backend.scale_add(x, x, scale=2, add=turn, count=rows * cols)
            sums, products = backend.alloc_uninit(dtype, count=rows), backend.alloc_uninit(dtype, count=rows)
            backend.reduce_sum(sums, x, outer=rows, dim=cols, inner=1)
            ones = backend.cst(dtype, value=1, count=cols)
            backend.gemm(products, x, ones, plan=Gemm(Layout((1, rows, cols)), Layout((1, cols, 1))))
            if any((backend.to_numpy(result) != (2 * thread + turn) * cols).any() for result in (sums, products)):
                return False
        return True

    with ThreadPoolExecutor(8) as threads:
        require(all(list(threads.map(work, range(8)))), "a thread got a wrong result")


def _lookup(backend: Backend[Any], id: int) -> Any:
    result, table = backend.alloc_uninit(float32, count=1), backend.from_numpy(np.array([10, 20, 30], np.float32))
    backend.index_select(
        result, table, backend.from_numpy(np.array([id], np.int64)), outer=1, dim=3, inner=1, id_count=1
    )
    return result


def _works_after_a_bad_id(backend: Backend[Any], dtype: DType, random: Random) -> None:
    """A bad id raises once, at a read-back at the latest, and the next call works."""
    for bad in (3, -4, 2**32 + 1):
        with require_error(IndexError, f"id {bad} of 3"):
            backend.to_numpy(_lookup(backend, bad))
        require(backend.to_numpy(_lookup(backend, 2))[0] == 30, "wrong result after a bad id")


def _bad_id_stays_in_its_thread(backend: Backend[Any], dtype: DType, random: Random) -> None:
    """The error for a bad id goes to the thread that made the call, even if another thread waits first."""

    def bystander() -> None:
        try:
            backend.synchronize()
        except IndexError as error:
            raise MismatchError("another thread got the error") from error

    with require_error(IndexError, "id 3 of 3"):
        _lookup(backend, 3)
        _on_new_thread(bystander)
        backend.synchronize()


def _works_after_out_of_memory(backend: Backend[Any], dtype: DType, random: Random) -> None:
    """An allocation that no device can serve raises MemoryError, and the next call works."""
    with require_error(MemoryError, "allocating 2**58 elements"):
        backend.alloc_uninit(dtype, count=2**58)
    require(backend.to_numpy(_lookup(backend, 0))[0] == 10, "wrong result after running out of memory")


def _numpy_integers(backend: Backend[Any], dtype: DType, random: Random) -> None:
    """Sizes may be NumPy integers, even ones whose product would wrap."""
    x, sizes = backend.cst(dtype, value=0, count=200 * 128), np.array([200, 128], np.uint8)
    backend.softmax(x, x, rows=sizes[0], cols=sizes[1])
    require((backend.to_numpy(x) == 1 / 128).all(), "not every row was computed")


def _hazard_shared_memory_race(backend: Backend[Any], dtype: DType, random: Random) -> None:
    """softmax of (64, 2048) with row r constant at r is 1/2048, with the same bits 200 times."""
    x = backend.from_numpy(np.arange(64, dtype=dtype.numpy).repeat(2048))
    y = backend.alloc_uninit(dtype, count=64 * 2048)
    for turn in range(200):
        backend.softmax(y, x, rows=64, cols=2048)
        require((backend.to_numpy(y) == 1 / 2048).all(), f"wrong in run {turn}")


def _switch_goes_off_again(backend: Backend[Any], dtype: DType, random: Random) -> None:
    """Products with `reduced_precision_f32` on are near, and the same calls are exact once it is off again."""
    fine, ones = backend.cst(dtype, value=1 + 2**-12, count=64 * 72), backend.cst(dtype, value=1, count=64 * 64)
    product = Gemm(Layout((1, 72, 64)), Layout((1, 64, 64)))
    convolution = Conv(Layout((1, 64, 8, 9)), Layout((64, 64, 1, 1)))
    before = backend.reduced_precision_f32
    try:
        for switch, slack in ((True, 2.0**-4), (False, 0.0)):
            backend.reduced_precision_f32 = switch
            results = {op: backend.cst(dtype, value=0, count=64 * 72) for op in ("gemm", "conv2d")}
            backend.gemm(results["gemm"], fine, ones, plan=product)
            backend.conv2d(results["conv2d"], fine, ones, plan=convolution)
            for op, result in results.items():
                error = np.abs(backend.to_numpy(result) - 64.015625).max()
                require(error <= slack, f"{op} is off by {error} with the switch set to {switch}")
    finally:
        backend.reduced_precision_f32 = before


def _replays(backend: Backend[Any], dtype: DType, random: Random) -> None:
    """Capturing writes nothing, and each replay reads the buffers as they are then, bad ids included."""
    table, ids = backend.from_numpy(np.array([10, 20, 30], dtype.numpy)), backend.cst(int64, value=0, count=1)
    found, total = backend.alloc_uninit(dtype, count=1), backend.cst(dtype, value=1, count=1)

    def work(device: Backend[Any]) -> None:
        device.index_select(found, table, ids, outer=1, dim=3, inner=1, id_count=1)
        device.bin_assign(total, found, kind="add", count=1)

    replay = backend.capture(work)
    require(backend.to_numpy(total)[0] == 1, "capturing wrote to a buffer")
    for id in (2, 1, 2):
        backend.fill(ids, value=id, count=1)
        replay()
    require((got := backend.to_numpy(total)[0]) == 81, f"three replays that add 30, 20 and 30 to 1 gave {got}")
    backend.fill(ids, value=3, count=1)
    with require_error(IndexError, "a replay with id 3 of 3"):
        replay()
        backend.synchronize()


def cases() -> Iterator[Case]:
    yield scenario("name", float32, _is_text)
    yield scenario("is_available", float32, _is_true)
    for run in (_calls_run_in_order, _dropped_inputs_stay_valid, _new_thread, _many_threads):
        yield scenario("synchronize", float32, run)
    yield scenario("capture", float32, _replays)
    yield scenario("alloc_uninit", float32, _works_after_out_of_memory)
    yield scenario("gemm", float32, _switch_goes_off_again)
    yield scenario("index_select", float32, _works_after_a_bad_id)
    yield scenario("index_select", float32, _bad_id_stays_in_its_thread)
    yield scenario("softmax", float32, _numpy_integers)
    yield scenario("softmax", float32, _hazard_shared_memory_race)
