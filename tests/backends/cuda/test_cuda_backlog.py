"""Launches that are put off while kernels compile keep their order, their memory and their errors."""

import functools
import signal
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from dry_cuda import nothing
from random_functions import Function
from support import output_of

import xnpy
from xnpy import nn
from xnpy.backends.cuda import CudaBackend, allocator
from xnpy.backends.cuda.backlog import Backlog
from xnpy.backends.cuda.stream import Stream
from xnpy.core import postponing


def for_ever():
    return True


def test_steps_wait_until_their_kernels_have_compiled_or_the_stretch_ends():
    backlog, done, compiling = Backlog(), [], [True]

    def work():
        backlog.add(lambda: done.append(1), lambda: compiling[0])
        backlog.add(lambda: done.append(2))
        assert not done
        compiling[0] = False
        backlog.add(lambda: done.append(3))
        assert done == [1, 2, 3]
        backlog.add(lambda: done.append(4), for_ever)
        raise KeyError

    with pytest.raises(KeyError):
        postponing.allowed(work)
    assert done == [1, 2, 3, 4] and not backlog and postponing.this_thread.endings is None


def test_an_error_goes_to_the_thread_whose_step_failed_and_ends_only_its_steps():
    backlog, done = Backlog(), []

    def work(pool):
        backlog.add(lambda: 1 / 0, for_ever)
        backlog.add(lambda: done.append("mine"))
        pool.submit(postponing.allowed, backlog.add, lambda: done.append("theirs")).result()
        assert not backlog

    with ThreadPoolExecutor(1) as pool, pytest.raises(ZeroDivisionError):
        postponing.allowed(work, pool)
    postponing.allowed(backlog.add, lambda: done.append("later"))
    assert done == ["theirs", "later"]


def test_ctrl_c_or_a_flush_within_a_step_loses_and_repeats_none(request):
    backlog, done = Backlog(), []
    # A process that was started in the background ignores Ctrl-C.
    earlier = signal.signal(signal.SIGINT, signal.default_int_handler)
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, earlier))

    def work():
        for each in (functools.partial(signal.raise_signal, signal.SIGINT), backlog.flush, nothing):
            backlog.add(lambda each=each: (each(), done.append(len(done))), for_ever)

    with pytest.raises(KeyboardInterrupt):
        postponing.allowed(work)
    assert done == [0, 1, 2]


@pytest.fixture
def behind(cuda, monkeypatch):
    """A backend that puts off all that it may, as if a kernel never finished compiling."""

    def stalled(method):
        def call(stream, *arguments):
            if stream._may_postpone():
                stream.backlog.add(nothing, for_ever)
            method(stream, *arguments)

        return call

    monkeypatch.setattr(cuda._stream, "may_be_captured", False)
    monkeypatch.setattr(cuda._stream, "leaders", {})
    for name in ("launch", "submit"):
        monkeypatch.setattr(Stream, name, stalled(getattr(Stream, name)))
    return cuda


@pytest.mark.parametrize("seed", range(8))
def test_seeded_functions_are_right(behind, seed):
    Function(seed).check(behind)


@pytest.mark.parametrize("most_bytes", [1 << 30, 1 << 20])
def test_dropped_memory_outlasts_the_launches_that_use_it(behind, monkeypatch, most_bytes):
    monkeypatch.setattr(allocator, "_BYTES_BEHIND", most_bytes)
    x, weight = xnpy.randn((300, 16, 32, 32), seed=0, device=behind), xnpy.randn((16, 16, 3, 3), device=behind)
    lengths = []

    def work():
        total = xnpy.zeros((32, 32), device=behind)
        for images in range(300, 200, -2):
            total += xnpy.mean(nn.relu(nn.conv2d(x[:images], weight, padding=1) @ x[0, 0]), axis=(0, 1))
            lengths.append(len(behind._stream.backlog))
        return total

    found = postponing.allowed(work).numpy()
    assert max(lengths) > 20 if most_bytes > 1 << 20 else max(lengths) < 20
    np.testing.assert_array_equal(found, work().numpy())


@pytest.mark.parametrize("reader", ["the host", "a thread", "a stream", "pytorch", "a profile"])
def test_whoever_else_reads_a_result_finds_it_written(behind, torch, reader):
    other = CudaBackend(stream=torch.cuda.Stream())

    def profiled(x):
        with xnpy.profile() as profile:
            y = x + 0
        assert 0 < profile.seconds < 1e-3
        return y

    read = {
        "the host": lambda x: x,
        "a thread": lambda x: pool.submit(lambda: x + 0).result(),
        "a stream": lambda x: x.to_device(other) + 0,
        "pytorch": lambda x: torch.from_dlpack(x).clone(),
        "a profile": profiled,
    }[reader]

    def work():
        x = xnpy.full(1000, len(reader), dtype=xnpy.float32, device=behind) * 2
        assert behind._stream.backlog
        return read(x).tolist()

    with ThreadPoolExecutor(1) as pool:
        assert postponing.allowed(work) == [2 * len(reader)] * 1000


def test_nothing_is_put_off_once_the_host_program_has_the_stream(behind):
    def work():
        x = xnpy.ones(9, device=behind)
        assert behind._stream.backlog and behind.stream
        assert x + x is not None and not behind._stream.backlog

    postponing.allowed(work)


def test_a_first_call_compiles_its_kernels_side_by_side(cuda, tmp_path):
    code = """
        import threading, numpy as np, xnpy
        from xnpy.backends.cuda import compiler
        x, together, plain = xnpy.asarray([0.5, 1.0], device="cuda"), threading.Barrier(2), compiler.compile_instances

        def in_pairs(*arguments, **options):
            together.wait(60)
            return plain(*arguments, **options)

        compiler.compile_instances = in_pairs
        print(np.allclose(xnpy.compile(lambda x: xnpy.exp(xnpy.sin(x)))(x).numpy(), np.exp(np.sin([0.5, 1.0]))))
    """
    assert output_of(code, XNPY_CACHE_DIR=tmp_path) == "True"
