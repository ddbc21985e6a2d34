"""The CUDA backend beside other libraries and streams. All but the compile tests need a GPU."""

import gc
import importlib.util
import textwrap
from concurrent.futures import ThreadPoolExecutor

import custom_kernel
import numpy as np
import pytest
from support import live_bytes, output_of, python

import xnpy
from xnpy.backends.cuda import CudaBackend, CudaKernel, Reads, Writes, driver

CYCLES = 300_000_000
DELAY = CudaKernel(
    "__global__ void delay(long long n) { for (long long start = clock64(); clock64() - start < n;); }",
    "delay",
    [xnpy.int64],
)


def delay(backend):
    DELAY.launch(backend, CYCLES, blocks=1, threads=1)


@pytest.fixture
def warm(cuda, torch):
    """Loading a kernel waits for the GPU, which would hide a missing order. So every kernel in use runs once first."""
    x, y = xnpy.ones(256, device=cuda), torch.zeros(256, device="cuda")
    x += x
    delay(cuda), xnpy.sum(x).item(), x.copy(), y.fill_(3).sum().item(), torch.cuda._sleep(1), torch.cuda.Stream()
    torch.cuda.synchronize()
    return cuda


@pytest.fixture
def side(torch, warm):
    stream = torch.cuda.Stream()
    with torch.cuda.stream(stream):
        [torch.zeros(256, device="cuda").sum() for _ in range(4)]
    torch.cuda.synchronize()
    return stream


def test_an_export_waits_for_our_stream(warm, torch, side):
    x = xnpy.zeros(256, device=warm)
    warm.synchronize()
    delay(warm)
    x += xnpy.full(256, 3.0, device=warm)
    with torch.cuda.stream(side):
        shared = torch.from_dlpack(x)
        assert not warm.record_event().is_done()
        assert shared.sum().item() == 768


def test_an_import_waits_for_their_stream(warm, torch, side):
    with torch.cuda.stream(side):
        theirs = torch.zeros(256, device="cuda")
        torch.cuda._sleep(CYCLES)
        x = xnpy.from_dlpack(theirs.fill_(3))
    assert not side.query()
    assert xnpy.sum(x).item() == 768


def test_exported_memory_is_not_reused_under_the_consumer(warm, torch, side):
    x = xnpy.ones(256, device=warm)
    with torch.cuda.stream(side):
        shared = torch.from_dlpack(x)
        torch.cuda._sleep(CYCLES)
        total = shared.sum()
        del x, shared
        later = [xnpy.full(256, 9.0, device=warm) for _ in range(8)]
        assert not side.query()
        assert total.item() == 256 and xnpy.sum(later[0]).item() == 9 * 256


@pytest.mark.parametrize("in_a_cycle", [False, True])
def test_imported_memory_goes_back_only_after_our_kernels(warm, torch, side, in_a_cycle):
    with torch.cuda.stream(side):
        gc.collect(), warm.release_memory()
        before = torch.cuda.memory_allocated()
        held = [xnpy.from_dlpack(torch.ones(256, device="cuda"))]
        delay(warm)
        total = xnpy.sum(held[0])
        held.append(held if in_a_cycle else None)
        del held
        gc.collect(1)
        later = [torch.full((256,), 9.0, device="cuda") for _ in range(8)]
        assert total.item() == 256
        del later
        assert torch.cuda.memory_allocated() == before


def test_cupy_shares_through_both_interfaces(warm):
    cupy = pytest.importorskip("cupy")

    class OnlyInterface:
        def __init__(self, array):
            self.array, self.__cuda_array_interface__ = array, array.__cuda_array_interface__

    for export, wrap in ((cupy.from_dlpack, lambda array: array), (cupy.asarray, OnlyInterface)):
        with cupy.cuda.Stream(non_blocking=True):
            x = xnpy.zeros((16, 32), device=warm)
            delay(warm)
            x += xnpy.full((16, 32), 3.0, device=warm)
            theirs = export(x.T[1::2])
            assert float(theirs.sum()) == 768
            theirs += 1
            back = xnpy.from_dlpack(wrap(theirs))
        assert (back.shape, xnpy.sum(back).item(), xnpy.sum(x).item()) == ((16, 16), 1024, 1792)
    gc.collect()
    warm.synchronize()


def test_jax_shares_both_ways(cuda):
    """In a process of its own, as JAX's threads would now and then end the graph captures of later tests."""
    if not importlib.util.find_spec("jax"):
        pytest.skip("JAX is not installed")
    code = """
        import jax.numpy as jnp, xnpy
        x = xnpy.reshape(xnpy.arange(6, dtype=xnpy.bfloat16, device="cuda"), (2, 3))
        # JAX gives a dropped array back on a thread of its own, which aborts if Python is exiting by then.
        shared, turned = jnp.from_dlpack(x), jnp.from_dlpack(x.T)
        assert shared.unsafe_buffer_pointer() == x.storage.byte_offset
        theirs = turned * 2
        back = xnpy.from_dlpack(theirs)
        assert (back.tolist(), back.dtype) == ((x.T * 2).tolist(), xnpy.bfloat16)
        assert back.storage.byte_offset == theirs.unsafe_buffer_pointer()
    """
    done = python("-c", textwrap.dedent(code), XLA_PYTHON_CLIENT_PREALLOCATE="false")
    assert done.returncode == 0, done.stderr


@pytest.mark.parametrize("default", [False, True])
def test_a_host_gives_its_stream(warm, torch, side, default):
    stream = torch.cuda.default_stream() if default else side
    backend = CudaBackend(stream=stream)
    with torch.cuda.stream(stream):
        theirs = torch.zeros((16, 16), device="cuda")
        x = xnpy.from_dlpack(theirs, device=backend)
        x @ x
        torch.cuda._sleep(CYCLES)
        theirs.fill_(3)
    assert backend.stream == (stream.cuda_stream or 1) and xnpy.sum(x @ x).item() == 9 * 16**3


def test_instances_on_two_streams_keep_call_order(warm, side):
    other = CudaBackend(stream=side)
    x, y = xnpy.zeros(256, device=warm), xnpy.zeros(256, device=other)
    delay(warm)
    x += xnpy.ones(256, device=warm)
    y += x
    delay(other)
    y += x
    x += x
    assert (xnpy.sum(x).item(), xnpy.sum(y).item()) == (512, 512)


def test_events_order_and_time(warm, side):
    other, start = CudaBackend(stream=side), warm.record_event(timing=True)
    delay(warm)
    delayed = warm.record_event()
    other.wait_event(delayed.handle)
    end = other.record_event(timing=True)
    assert not end.is_done() and end.seconds_since(start) > 0 and end.is_done()
    with pytest.raises(ValueError, match="timing=True"):
        other.record_event().seconds_since(start)


def test_the_hosts_own_context_stays_current(cuda):
    context = driver.call("cuCtxCreate", *[None] * (driver.module("bindings.driver").CUDA_VERSION >= 13000), 0, 0)
    try:
        for backend in (cuda, CudaBackend(stream=0)):
            x = xnpy.asarray(np.ones((300, 300), np.float32), device=backend)
            assert (x @ x + x).numpy().min() == 301
        assert int(driver.call("cuCtxGetCurrent")) == int(context)
    finally:
        driver.call("cuCtxDestroy", context)


def test_transfers_across_many_staging_pieces(cuda):
    for count in (2**20, 2**20 + 1, 2**22, 21 * 2**19 - 3):
        host = np.arange(count, dtype=np.int32)
        x = xnpy.asarray(host, device=cuda)
        host *= -1
        np.testing.assert_array_equal((-x).numpy(), host)


def test_the_custom_kernel_example(cuda):
    x = xnpy.randn((33, 40), seed=0, dtype=xnpy.float64, device=cuda).T
    np.testing.assert_allclose(
        custom_kernel.snake(x, 1.5).numpy(), x.numpy() + np.sin(1.5 * x.numpy()) ** 2 / 1.5, rtol=1e-12
    )
    assert custom_kernel.snake(xnpy.zeros(0, dtype=xnpy.bfloat16, device=cuda), 1.0).shape == (0,)
    kernel, y = custom_kernel.kernel(xnpy.float64), x.copy()
    for arguments, error, message in (
        ((y, x, 1, 1.0), ValueError, "argument 1 must be contiguous"),
        ((y, y > 0, 1, 1.0), TypeError, "must be float64"),
        ((y, y, 0.5, 1.0), TypeError, "an integer"), ((y, y), TypeError, "4 in number"),
        ((y, y.to_device("cpu"), 1, 1.0), ValueError, "must be on"),
    ):  # fmt: skip
        with pytest.raises(error, match=message):
            kernel.launch(cuda, *arguments, blocks=1, threads=1)
    wrong = CudaKernel(
        custom_kernel.SOURCE, "snake<float64>", [Writes(y.dtype), Reads(y.dtype), xnpy.int32, xnpy.float32]
    )
    with pytest.raises(ValueError, match=r"of \[8, 8, 8, 4\] bytes"):
        wrong.launch(cuda, y, y, 1, 1.0, blocks=1, threads=1)


def test_a_fatal_error_is_called_fatal_and_exit_stays_quiet(cuda):
    code = """
        import xnpy
        from xnpy.backends.cuda import CudaKernel
        x = xnpy.ones((8, 8), device="cuda")
        kept = x @ x, xnpy.from_dlpack(x.__dlpack__()), x.device.record_event()
        CudaKernel("__global__ void stop() { __trap(); }", "stop", []).launch(x.device, blocks=1, threads=1)
        for attempt in (x.numpy, lambda: (x + x).numpy()):
            try:
                attempt()
            except xnpy.DriverError as error:
                print("this error is fatal" in str(error))
    """
    assert output_of(code) == "True\nTrue"


def test_a_pinned_array_is_free_again_after_its_upload(warm, torch):
    pinned = torch.ones(1 << 16).pin_memory().numpy()
    delay(warm)
    x = xnpy.asarray(pinned, device=warm)
    pinned[:] = 9
    assert xnpy.sum(x).item() == 1 << 16


def test_a_hosts_kernel_is_captured_in_order(cuda):
    x = xnpy.randn((33, 40), seed=0, device=cuda)
    step = xnpy.capture(lambda x: custom_kernel.snake(x + 1, 1.5) * 2, xnpy.empty_like(x))
    assert step(x).tolist() == xnpy.capture(step, x)(x).tolist() == (custom_kernel.snake(x + 1, 1.5) * 2).tolist()


def test_memory_that_is_passed_on_goes_back_only_after_the_last_user(warm, torch, side):
    x = xnpy.from_dlpack(torch.ones(256, device="cuda"))
    with torch.cuda.stream(side):
        shared = torch.from_dlpack(x)
        torch.cuda._sleep(CYCLES)
        total = shared.sum()
    del x, shared
    warm.synchronize()
    later = [torch.full((256,), 9.0, device="cuda") for _ in range(8)]
    assert not side.query()
    side.synchronize()
    assert (total.item(), later[0][0].item()) == (256, 9)


def test_memory_that_came_back_through_another_library_is_not_counted_once_dropped(warm, torch):
    before = live_bytes(warm)
    x = xnpy.from_dlpack(torch.from_dlpack(xnpy.ones(1 << 20, device=warm)))
    delay(warm)
    del x
    assert warm.memory_stats().live == before


def test_another_thread_cannot_use_up_the_order_between_streams(warm, side):
    other, x = CudaBackend(stream=side), xnpy.zeros(256, device=warm)
    other.adopt(x.storage)
    with ThreadPoolExecutor(1) as thread:
        thread.submit(xnpy.ones, 1, device=warm).result()
    delay(other)
    CudaBackend.fill.__wrapped__(other, x.storage, value=3, count=256)
    assert xnpy.sum(x).item() == 768


def test_a_stream_may_be_destroyed_once_its_backend_is_gone(warm):
    handle, x = warm._stream.device.call("cuStreamCreate", 1), xnpy.zeros(256, device=warm)
    other = CudaBackend(stream=int(handle))
    delay(other)
    other.fill(x.storage, value=3, count=256)
    del other
    warm._stream.device.call("cuStreamDestroy", handle)
    assert xnpy.sum(x).item() == 768


def test_a_bad_id_is_raised_by_a_read_back_on_another_stream(warm, side):
    x, ids = (xnpy.asarray([5], device=CudaBackend(stream=side)) for _ in range(2))
    with pytest.raises(IndexError, match="got 5"):
        xnpy.take(x, ids).to_device(warm).numpy()


def test_the_cache_limit_holds_when_the_host_does_the_waiting(cuda, monkeypatch):
    monkeypatch.setattr(cuda._stream.pool, "cache_limit", 64 << 20)
    before = cuda.memory_stats().reserved
    xnpy.empty(1 << 28, device=cuda)
    for _ in range(100):
        xnpy.empty(1 << 18, device=cuda)
        cuda.record_event().synchronize()
    assert cuda._stream.pool.stats().reserved < before + (256 << 20)


def test_a_hosts_kernel_is_unloaded_with_its_object(cuda, monkeypatch):
    kernel, calls, call = CudaKernel("__global__ void nothing() {}", "nothing", []), [], driver.call
    kernel.launch(cuda, blocks=1, threads=1)
    monkeypatch.setattr(driver, "call", lambda *arguments: calls.append(arguments[0]) or call(*arguments))
    del kernel
    assert calls[-1] == "cuModuleUnload"


def test_the_array_interface_is_safe_for_a_consumer_that_ignores_its_stream(warm, torch, side):
    x = xnpy.zeros(256, device=warm)
    with torch.cuda.stream(side):
        delay(warm)
        x += x + 3
        assert torch.as_tensor(x, device="cuda").sum().item() == 768
    with pytest.raises(xnpy.ExchangeError, match="negative strides"):
        x[::-1].__cuda_array_interface__  # noqa: B018


@pytest.mark.parametrize("form", ["version 2", "capsule"])
def test_an_import_that_names_no_stream_waits_for_all(warm, torch, side, form):
    with torch.cuda.stream(side):
        theirs = torch.zeros(256, device="cuda")
        interface = {"shape": (256,), "typestr": "<f4", "data": (theirs.data_ptr(), False), "version": 2}
        old = type("Old", (), {"__cuda_array_interface__": interface})()
        producer = torch.utils.dlpack.to_dlpack(theirs) if form == "capsule" else old
        torch.cuda._sleep(CYCLES)
        theirs.fill_(3)
    assert xnpy.sum(xnpy.from_dlpack(producer)).item() == 768


def test_exported_memory_comes_back_in_batches_and_only_after_its_consumer(warm, torch, side):
    before, totals = warm.memory_stats().live, []
    for _ in range(12):
        with torch.cuda.stream(side):
            shared = torch.from_dlpack(xnpy.ones(1 << 24, device=warm))
            torch.cuda._sleep(CYCLES // 10)
            totals.append(shared.sum())
            del shared
        xnpy.full(1 << 24, 9.0, device=warm)
        assert warm._stream.pool.stats().live - before <= 512 << 20
    side.synchronize()
    assert [each.item() for each in totals] == [1 << 24] * 12 and warm.memory_stats().live <= before


def test_a_bool_array_with_other_bytes_than_one_is_refused(cuda, torch):
    theirs = torch.tensor([0, 255, 1, 0], dtype=torch.uint8, device="cuda").view(torch.bool)
    assert xnpy.from_dlpack(theirs[::2].expand(3, 2)).tolist() == [[False, True]] * 3
    with pytest.raises(xnpy.ExchangeError, match="true as 1"):
        xnpy.from_dlpack(theirs)
