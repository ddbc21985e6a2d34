"""Compiles beside cuDNN, whose stand-in is a mapped file of its name and one of its optimizer options."""

import os
import signal
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from support import output_of

import xnpy
from xnpy.backends.cuda import clean_process, compiler

pytestmark = [pytest.mark.usefixtures("nvrtc"), pytest.mark.skipif(sys.platform != "linux", reason="needs /proc")]


@pytest.fixture
def beside_cudnn(monkeypatch):
    monkeypatch.setattr(clean_process, "_has_cudnn", lambda: True)
    yield
    clean_process._children.stop()


def test_options_that_cudnn_left_in_nvrtc_do_not_reach_a_kernel(tmp_path):
    (tmp_path / "libcudnn.so.9").write_bytes(b"0")
    code = f"""
        import mmap
        from xnpy.backends.cuda import compiler, nvrtc

        def build():
            return compiler.compile_instances("attention_tiles.cu", ["attend_tiles<bfloat16, 256, true>"], "sm_90")

        clean = build()
        options = b"-arch=sm_90 -Xnvvm -Xopt -Xnvvm -alias-set-saturation-threshold=0".split()
        nvrtc.compile("theirs.cu", b"__global__ void k() {{}}", {{}}, ["k"], options, "sm_90")
        unprotected = build()
        with open({str(tmp_path / "libcudnn.so.9")!r}, "r+b") as file, mmap.mmap(file.fileno(), 1):
            print(unprotected == clean, build() == clean)
    """
    needless, protected = output_of(code, "-W", "error::ResourceWarning").split()
    assert protected == "True"
    if needless == "True":
        pytest.skip("this NVRTC forgets the option")


def test_one_child_serves_every_call_and_outlives_an_error(beside_cudnn):
    child = clean_process.call(os.getpid)
    with pytest.raises(xnpy.DriverError, match=r"(?s)norms\.cu did not compile.*no_such_kernel"):
        compiler.compile_instances("norms.cu", ["no_such_kernel<float32>"], "sm_90")
    assert clean_process.call(os.getpid) == child != os.getpid()


def test_calls_at_once_have_a_child_each_and_one_of_those_stays(beside_cudnn, tmp_path):
    meet = f"""
import os, pathlib, time
(folder := pathlib.Path({str(tmp_path)!r})).joinpath(str(os.getpid())).touch()
while len(os.listdir(folder)) < 3: time.sleep(0.01)
"""
    with ThreadPoolExecutor(3) as pool:
        list(pool.map(lambda _: clean_process.call(exec, meet, {}), range(3)))
    alive = [int(each.name) for each in tmp_path.iterdir() if os.path.exists(f"/proc/{each.name}")]
    assert alive == [clean_process.call(os.getpid)]


def test_a_child_compiles_without_importing_numpy(beside_cudnn):
    compiler.compile_instances("resampling.cu", ["upsample<uint8>"], "sm_90")
    assert clean_process.call(eval, "'numpy' in __import__('sys').modules") is False


def test_a_child_has_nvrtcs_builtins_before_it_compiles(beside_cudnn):
    """The wheel of CUDA 13.0 does not look for them in its own folder."""
    assert "/libnvrtc-builtins.so" in clean_process.call(Path.read_text, Path("/proc/self/maps"))


def test_what_fails_only_in_a_child_runs_here(beside_cudnn):
    assert clean_process.call(eval, f"1 // (__import__('os').getpid() == {os.getpid()})") == 1


def test_a_lost_child_loses_no_call_and_is_replaced(beside_cudnn):
    child = clean_process.call(os.getpid)
    os.kill(child, signal.SIGKILL)
    assert clean_process.call(os.getpid) == os.getpid()
    assert clean_process.call(os.getpid) not in (child, os.getpid())


@pytest.mark.parametrize("executable", [None, "/nowhere/python", "/usr/bin/a-server"])
def test_without_an_interpreter_the_call_runs_here(beside_cudnn, monkeypatch, executable):
    monkeypatch.setattr(sys, "executable", executable)
    assert clean_process.call(os.getpid) == os.getpid()


def test_a_frozen_application_is_not_started_again(beside_cudnn, monkeypatch):
    monkeypatch.setattr(sys, "frozen", True, raising=False)
    assert clean_process.call(os.getpid) == os.getpid()


def test_a_fork_starts_its_own_child_and_an_interrupted_call_leaves_no_reply():
    code = """
        import os, signal, sys, time
        from xnpy.backends.cuda import clean_process
        clean_process._has_cudnn = lambda: True
        child = clean_process.call(os.getpid)
        if not os.fork():
            sys.exit(clean_process.call(os.getppid) != os.getpid())
        print(os.wait()[1], clean_process.call(os.getpid) == child)
        signal.signal(signal.SIGALRM, signal.default_int_handler)
        signal.setitimer(signal.ITIMER_REAL, 0.1)
        try:
            clean_process.call(time.sleep, 60)
        except KeyboardInterrupt:
            print(clean_process.call(abs, -3))
    """
    assert output_of(code, "-W", "ignore::DeprecationWarning").split() == ["0", "True", "3"]
