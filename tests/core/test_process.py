"""Exit, Ctrl-C and fork may come at any moment."""

import dis
import functools
import gc
import itertools
import os
import sys

import numpy as np
import pytest
from support import output_of

import xnpy
from xnpy import nn

needs_fork = pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork and timers")

DAEMON_WORK = {
    "scratch": "nn.softmax(x)",
    "a table": "nn.linear(x[:2], packed)",
    "BLAS": "square @ square",
    "a replay": "step(x)",
}


@pytest.mark.parametrize("name", DAEMON_WORK)
def test_exit_while_daemon_threads_compute(tuned, name):
    code = f"""
        import atexit, threading, time
        atexit.register(lambda: (last := threading.Event(), asked.append(last), last.wait()))
        import xnpy
        from xnpy import nn
        x, asked = xnpy.randn((2048, 4096), device="{tuned.name}"), []
        square, packed = xnpy.astype(x[:600, :600], xnpy.float64), xnpy.quantize(xnpy.tile(x, (4, 1)), "q4_0")
        step = xnpy.capture(nn.softmax, x)
        def work():
            while True:
                {DAEMON_WORK[name]}
                x.device.synchronize()
                asked and asked[0].set()
        {DAEMON_WORK[name]}
        for _ in range(3):
            threading.Thread(target=work, daemon=True).start()
        time.sleep(0.05)
    """
    assert [output_of(code, timeout=120, OPENBLAS_NUM_THREADS=2) for _ in range(2)] == [""] * 2


def test_exit_while_a_daemon_thread_compiles(tuned, tmp_path):
    code = f"""
        import threading, time, xnpy
        x = xnpy.asarray([1.0], device="{tuned.name}")
        floats = xnpy.float16, xnpy.bfloat16, xnpy.float32, xnpy.float64
        work = lambda: [f(xnpy.astype(x, each)) for each in floats for f in (xnpy.sin, xnpy.exp, xnpy.erf, xnpy.tanh)]
        x + x
        threading.Thread(target=work, daemon=True).start()
        time.sleep(0.2)
    """
    assert output_of(code, XNPY_CACHE_DIR=tmp_path) == ""


def looks_for_signals(frame, event):
    """Python does so as a function starts or resumes, and after a call.

    Closing a generator that `any` has abandoned is reported as a call too, but no signal is handled there.
    """
    return event == "c_return" or (event == "call" and frame.f_code.co_code[frame.f_lasti] == dis.opmap["RESUME"])


def interrupted_everywhere(work, every=1):
    """Run `work` once for each Python call and return in it, with Ctrl-C there. Yields whether it came through."""
    for moment in itertools.count(step=every):
        events = itertools.count()

        def strike(frame, event, argument):
            if looks_for_signals(frame, event) and next(events) == moment:  # noqa: B023
                raise KeyboardInterrupt

        try:
            sys.setprofile(strike)
            work()
            came_through = False
        except KeyboardInterrupt:
            came_through = True
        finally:
            sys.setprofile(None)
        if next(events) <= moment:
            return
        yield came_through


def test_ctrl_c_is_never_lost_in_ops_and_spoils_nothing(tuned):
    x, array = xnpy.ones((300, 300), dtype=xnpy.float64, device=tuned), np.ones(4)
    step = xnpy.capture(lambda y: y + y, x)

    def work():
        return nn.softmax(x[:2] + 1).size, step(x @ x).size, xnpy.from_dlpack(array.__dlpack__()).size

    work(), gc.collect(), gc.disable()
    try:
        for came_through in interrupted_everywhere(work):
            assert came_through and xnpy.sum(step(x)).item() == 2 * x.size
    finally:
        gc.enable()


def test_ctrl_c_leaves_the_cpus_memory_figures_true():
    cpu = xnpy.backend("cpu")
    gc.collect(), gc.disable()
    try:
        before = cpu.memory_stats().live
        for _ in interrupted_everywhere(lambda: ([xnpy.empty(n).size for n in (9, 9, 10**6)], cpu.release_memory())):
            assert cpu.memory_stats().live == before
    finally:
        gc.enable()


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
def test_ctrl_c_in_a_capture_leaves_the_thread_computing_and_a_table_right(tuned, monkeypatch):
    x = xnpy.ones(4, device=tuned)
    table = functools.cache(lambda: x * 3)

    def work():
        table.cache_clear()
        xnpy.capture(lambda y: y + table(), x)

    # A collection takes far longer than the rest, and this has no garbage.
    monkeypatch.setattr(gc, "collect", int)
    work()
    for _ in interrupted_everywhere(work):
        assert (x + table()).tolist() == [4] * 4


@pytest.mark.filterwarnings("error::xnpy.CompileWarning")
@pytest.mark.parametrize("earlier_calls", [0, 1, 2])
def test_ctrl_c_in_a_compiled_function_is_raised_and_spoils_nothing(earlier_calls):
    x, trace, compiled = xnpy.ones(4, device="numpy"), sys.gettrace(), []

    def prepare():
        compiled[:] = [xnpy.compile(lambda y: y + y + x)]
        for _ in range(earlier_calls):
            compiled[0](x)

    prepare(), compiled[0](x), prepare()
    for came_through in interrupted_everywhere(lambda: compiled[0](x), every=1 if earlier_calls == 2 else 23):
        assert came_through and sys.gettrace() is trace
        assert [compiled[0](x).tolist() for _ in range(3)] == [[3] * 4] * 3
        assert "replayed" in compiled[0].explain()
        prepare()


@needs_fork
@pytest.mark.parametrize("work", ["step(x)", "[fast(x) for fast in [xnpy.compile(slow)] * 2]"])
def test_a_fork_works_while_another_thread_is_in_a_compiled_function(work):
    code = f"""
        import os, signal, threading, time, xnpy
        from xnpy import nn
        x, done = xnpy.zeros((512, 2048)), threading.Event()
        slow = lambda y: (time.sleep(0.01), nn.softmax(nn.softmax(y)))[1]
        step = xnpy.compile(slow)
        def work():
            while not done.is_set():
                {work}
        step(x), step(x), step(x)
        threading.Thread(target=work).start()
        for _ in range(4):
            if os.fork() == 0:
                signal.alarm(60)
                new = xnpy.compile(slow)
                is_right = all(each(x)[0, 0].item() == 1 / 2048 for each in (step, new, new, new))
                os._exit(not is_right or "1 replayed" not in new.explain())
            print(os.wait()[1], end="", flush=True)
        done.set()
    """
    assert output_of(code, "-Wignore::DeprecationWarning") == "0" * 4


@needs_fork
@pytest.mark.parametrize("delay", [0.02, 0.1, 0.4])
def test_ctrl_c_in_the_first_compile_is_raised_and_the_next_call_works(tmp_path, delay):
    code = f"""
        import signal, time, xnpy
        signal.signal(signal.SIGALRM, signal.default_int_handler)
        x = xnpy.asarray([1.0])
        try:
            signal.setitimer(signal.ITIMER_REAL, {delay})
            xnpy.exp(x)
            time.sleep(30)
        except KeyboardInterrupt:
            print(xnpy.exp(x - 1).item())
    """
    assert output_of(code, XNPY_CACHE_DIR=tmp_path) == "1.0"


@needs_fork
@pytest.mark.parametrize("work", ["step(x)", "xnpy.capture(lambda y: (time.sleep(0.01), y + y), x)"])
def test_a_fork_works_while_another_thread_replays_or_captures(work):
    code = f"""
        import os, signal, threading, time, xnpy
        from xnpy import nn
        x = xnpy.zeros((512, 2048))
        step, done = xnpy.capture(nn.softmax, x), threading.Event()
        def work():
            while not done.is_set():
                {work}
        step(x), xnpy.capture(lambda y: y + y, x)
        threading.Thread(target=work).start()
        for _ in range(8):
            if os.fork() == 0:
                signal.alarm(60)
                os._exit(step(x)[0, 0].item() != 1 / 2048 or xnpy.capture(nn.softmax, x)(x)[0, 0].item() != 1 / 2048)
            print(os.wait()[1], end="", flush=True)
        done.set()
    """
    assert output_of(code, "-Wignore::DeprecationWarning") == "0" * 8


def test_a_frozen_application_is_not_started_again_for_conformance(monkeypatch):
    from xnpy import conformance

    monkeypatch.setattr(sys, "frozen", True, raising=False)
    with pytest.raises(xnpy.BackendUnavailableError, match="frozen"):
        conformance.run("cpu", keyword="softmax/float32/9x7")


def test_a_tensor_can_be_logged_while_its_kernel_compiles(tmp_path):
    code = """
        import logging, os, xnpy
        logging.basicConfig(level=logging.DEBUG, filename=os.devnull)
        logging.info("%s", xnpy.asarray([[1.0, 2.0], [3.0, 4.0]]).mT)
    """
    assert output_of(code, XNPY_CACHE_DIR=tmp_path, timeout=120) == ""


@needs_fork
def test_a_compile_leaves_the_hosts_native_signal_handler_in_place():
    code = """
        import ctypes, os, signal, xnpy
        signal.signal(signal.SIGINT, signal.default_int_handler)  # A shell's background job starts without it.
        ctypes.CDLL(None).signal(signal.SIGINT, ctypes.c_void_p(signal.SIG_IGN.value))
        xnpy.exp(xnpy.ones(1))
        os.kill(os.getpid(), signal.SIGINT)
        print(signal.getsignal(signal.SIGINT).__name__)
    """
    assert output_of(code) == "default_int_handler"
