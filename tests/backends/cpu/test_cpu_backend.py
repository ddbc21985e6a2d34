import gc
import os
import sys
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from support import output_of, package_with_dtypes, python

import xnpy
from xnpy import nn
from xnpy.backends import disk_cache
from xnpy.backends.cpu import gemm, launch, memory
from xnpy.core import cores

ADD = """
    import sys, xnpy
    x = xnpy.asarray([1.0, 2.0])
    compiler = {f"xnpy.kernels.cpu.{name}" for name in ("frontend", "language", "elementwise")}
    print((x + x).tolist(), bool(compiler & set(sys.modules)))
"""


@pytest.fixture
def cpu():
    backend = xnpy.backend("cpu")
    before = backend.threads
    yield backend
    backend.threads = before


def test_results_do_not_depend_on_the_thread_count(cpu):
    x, w = xnpy.randn((1, 40, 3001), seed=0), xnpy.randn((50, 40, 3), seed=1)
    results = set()
    for cpu.threads in (1, 2, 5):
        outputs = (
            nn.softmax(x),
            xnpy.sum(x, axis=1),
            x[0] @ x[0].T,
            x[0, :1] @ x[0].T,
            nn.conv1d(x, w),
            nn.conv1d(x[..., :99], w),
            xnpy.contiguous(x.mT),
        )
        results.add(b"".join(each.numpy().tobytes() for each in outputs))
    assert len(results) == 1
    with pytest.raises(ValueError, match="threads must be at least 1"):
        cpu.threads = 0


@pytest.mark.parametrize("threads", [2, 3, 7, 64])
def test_each_chunk_of_a_job_is_done_once(cpu, threads):
    cpu.threads = threads
    # From fewer chunks than threads to the most there can be.
    counts = [xnpy.zeros(size) for size in (60_000, 150_000, 400_000, 7_000_000)]
    for _ in range(30):
        for each in counts:
            each += 1
    assert all((each.numpy() == 30).all() for each in counts)


def test_callers_on_many_threads_share_the_pool(cpu):
    cpu.threads = 3

    def work(value):
        return all(
            xnpy.sum(xnpy.full((300, 1000), value) + 1, axis=1).tolist() == [1000 * (value + 1)] * 300
            for _ in range(100)
        )

    with ThreadPoolExecutor(6) as pool:
        assert all(pool.map(work, range(6)))


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_a_forked_child_computes_with_its_own_workers():
    code = """
        import os, threading, xnpy
        x = xnpy.ones(10**6)
        xnpy.sum(x + x)
        if os.fork() == 0:
            print(xnpy.sum(x + x).item(), threading.active_count(), flush=True)
            os._exit(0)
        os.wait()
    """
    assert output_of(code, "-Wignore::DeprecationWarning", XNPY_NUM_THREADS=2) == "2000000.0 2"


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_a_fork_beside_another_threads_product_does_not_hang():
    code = """
        import os, threading, xnpy
        x, done = xnpy.ones((400, 400), dtype=xnpy.float64), threading.Event()
        def multiply():
            while not done.is_set():
                x @ x
        threading.Thread(target=multiply).start()
        for _ in range(20):
            if os.fork() == 0:
                os._exit(int((x @ x).numpy()[0, 0]) - 400)
            print(os.wait()[1], end="", flush=True)
        done.set()
    """
    assert output_of(code, "-Wignore::DeprecationWarning", OPENBLAS_NUM_THREADS=2, timeout=120) == "0" * 20


@pytest.mark.parametrize("dtype", [xnpy.float32, xnpy.float64])
def test_large_products_go_to_blas(monkeypatch, dtype):
    calls, matmul = [], np.matmul
    monkeypatch.setitem(gemm._BLAS_FROM, dtype, 1000)
    monkeypatch.setattr(np, "matmul", lambda *operands, out: calls.append(matmul(*operands, out=out)))
    x = xnpy.astype(xnpy.reshape(xnpy.arange(1200), (2, 20, 30)), dtype)[:, 1:] / 64
    np.testing.assert_allclose((x @ x.mT).numpy(), x.numpy() @ x.numpy().swapaxes(1, 2), rtol=1e-6)
    assert len(calls) == 1


@pytest.mark.parametrize(
    ("membership", "files"),
    [
        ("0::/a/b", {"a/b/cpu.max": "max 100000", "a/cpu.max": "50000 100000"}),
        *(
            (
                f"7:cpuset:/\n3:{said}:/a/b",
                {f"{folder}/a/cpu.cfs_quota_us": "500", f"{folder}/a/cpu.cfs_period_us": "1000"},
            )
            for said in ("cpu,cpuacct", "cpuacct,cpu", "cpu")
            for folder in ("cpu,cpuacct", "cpuacct,cpu", "cpu")
        ),
    ],
)
def test_control_groups_limit_the_default_thread_count(tmp_path, monkeypatch, membership, files):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(8), raising=False)
    for name, text in {**files, "membership": membership}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    assert cores.usable_cores(tmp_path, tmp_path / "membership") == 1


@pytest.mark.parametrize(
    ("name", "least"), [("XNPY_NUM_THREADS", 1), ("XNPY_CPU_CACHE_MB", 0), ("XNPY_CACHE_LIMIT_MB", 0)]
)
def test_a_bad_setting_is_named_when_the_backend_starts(name, least):
    done = python("-m", "xnpy", "conformance", "-k", "softmax/float32", **{name: "many"})
    assert done.returncode == 2 and f"{name} must be a whole number from {least} on, got 'many'" in done.stderr


def test_freed_memory_is_reused_up_to_a_limit(monkeypatch):
    address = xnpy.empty(100_000).storage.byte_offset
    assert xnpy.empty(100_000).storage.byte_offset == address
    monkeypatch.setattr(memory.cache, "limit", 1 << 20)
    for n in range(1, 129):
        xnpy.empty(n << 14)
    assert 0 < memory.cache.cached == sum(size * len(stack) for size, stack in memory.cache.free.items()) <= 1 << 20


def test_dropped_memory_goes_back_without_another_call(monkeypatch):
    monkeypatch.setattr(memory.cache, "limit", 8 << 20)
    tracemalloc.start()
    try:
        weights = [xnpy.empty(size) for size in (1 << 12, 1 << 18, 3 << 20) for _ in range(20)]
        held = tracemalloc.get_traced_memory()[0]
        del weights
        assert held > 250 << 20 and tracemalloc.get_traced_memory()[0] < 9 << 20
    finally:
        tracemalloc.stop()


def test_a_tensor_in_a_cycle_of_garbage_is_counted_once(cpu):
    gc.collect()
    before, cycle = cpu.memory_stats().live, [xnpy.empty(1000)]
    cycle.append(cycle)
    del cycle
    gc.collect()
    assert cpu.memory_stats().live == before
    cpu.release_memory()
    assert cpu.memory_stats().reserved == before


def test_a_warm_cache_spares_the_compiler_and_a_damaged_one_is_rebuilt(tmp_path):
    assert output_of(ADD, XNPY_CACHE_DIR=tmp_path / "cache") == "[2.0, 4.0] True"
    assert output_of(ADD, XNPY_CACHE_DIR=tmp_path / "cache") == "[2.0, 4.0] False"
    (entry,) = (tmp_path / "cache/cpu").iterdir()
    assert (entry.stat().st_mode & 0o077, entry.parent.stat().st_mode & 0o077) == (0, 0)
    entry.write_bytes(entry.read_bytes()[:-9])
    assert output_of(ADD, XNPY_CACHE_DIR=tmp_path / "cache") == "[2.0, 4.0] True"
    assert output_of(ADD, XNPY_CACHE_DIR=entry / "not-a-folder") == "[2.0, 4.0] True"


def test_the_disk_cache_keeps_to_its_limit_and_distrusts_shared_files(tmp_path, monkeypatch):
    monkeypatch.setenv("XNPY_CACHE_DIR", str(tmp_path))
    monkeypatch.setenv("XNPY_CACHE_LIMIT_MB", "1")
    cache = disk_cache.DiskCache("test")
    for key in range(40):
        cache.write(str(key), bytes(100_000))
    assert 500_000 < sum(path.stat().st_size for path in cache.folder.iterdir()) <= 1 << 20
    cache.write("last", b"code")
    assert cache.read("last") == b"code"
    (cache.folder / "last.kernel").chmod(0o666)
    assert cache.read("last") is None


@pytest.mark.skipif(sys.platform != "linux", reason="the folders are Linux's")
def test_the_cache_folder_is_the_users_and_without_a_home_there_is_none(tmp_path):
    unset = {"XNPY_CACHE_DIR": "", "XDG_CACHE_HOME": "", "cwd": tmp_path}
    assert output_of(ADD, **unset, HOME=tmp_path / "home") == "[2.0, 4.0] True"
    assert output_of(ADD, **{**unset, "XDG_CACHE_HOME": tmp_path / "home/.cache"}) == "[2.0, 4.0] False"
    homeless = """
    import os, pwd
    os.environ.pop("HOME", None)
    pwd.getpwuid = {}.__getitem__"""
    assert output_of(homeless + ADD, **unset) == "[2.0, 4.0] True"
    assert output_of(homeless + ADD, XNPY_CACHE_DIR="~/kernels", cwd=tmp_path) == "[2.0, 4.0] True"
    tilde = {"XNPY_CACHE_DIR": "~/.cache/xnpy", "HOME": tmp_path / "home", "cwd": tmp_path}
    assert output_of(ADD, **tilde) == "[2.0, 4.0] False"
    assert [path.name for path in tmp_path.iterdir()] == ["home"]


@pytest.mark.parametrize("edit", ["Function(operator.__sub__,", "Function(("])
def test_nothing_is_compiled_once_the_kernels_files_have_changed(tmp_path, edit):
    code = f"""
        import pathlib, xnpy
        x = xnpy.asarray([5.0])
        file = pathlib.Path(xnpy.__file__).parent / "kernels/cpu/functions.py"
        original = file.read_text()
        for text in (original.replace("Function(operator.add,", "{edit}"), original):
            file.write_text(text)
            try:
                x + x
            except xnpy.DriverError as error:
                print(error)
    """
    copy = {"path": [package_with_dtypes(tmp_path)], "XNPY_CACHE_DIR": tmp_path / "cache"}
    assert output_of(code, **copy).splitlines() == 2 * [
        "xnpy's files changed while this program was running; restart it"
    ]
    assert output_of(ADD, **copy) == "[2.0, 4.0] True"


def test_a_launch_takes_its_arguments_by_name_only():
    softmax = launch.kernel_for("norms.softmax", xnpy.float32)
    with pytest.raises(TypeError, match=r"norms.softmax\(\) got an unexpected keyword argument 'columns'"):
        softmax.run(0, 0, dst=0, src=0, columns=0)
    with pytest.raises(TypeError, match="positional"):
        softmax.run(0, 0, 0, 0, 0)
    with pytest.raises(TypeError, match="missing 1 required keyword-only argument: 'cols'"):
        softmax.prepare(0, 0)
    with pytest.raises(TypeError, match=r"norms.softmax\(\) missing 1 required keyword-only argument: 'src'"):
        softmax.prepare(0, 0, cols=0)(dst=0)


def test_a_worker_that_was_about_to_sleep_stays_for_a_replay():
    script = """
import sys, time, xnpy
from xnpy.backends.cpu.threads import pool
backend = xnpy.backend("cpu")
x = xnpy.zeros(1 << 22, device=backend).storage
replay = backend.capture(lambda b: [b.unary(x, x, kind="tanh", count=x.length) for _ in range(20)])
replay()
sys.setswitchinterval(100)
replay()
# The worker stops spinning meanwhile, but needs the GIL to count itself as asleep.
end = time.perf_counter() + 0.1
while time.perf_counter() < end:
    pass
replay()
print(pool.asleep)
"""
    assert output_of(script, XNPY_NUM_THREADS=2) == "0"


@pytest.mark.slow
def test_layer_norm_of_a_huge_row_far_from_zero_stays_accurate():
    """Each lane takes more terms than a float32 can count."""
    cpu, half = xnpy.backend("cpu"), 2**28 + 16
    x, twos = (cpu.cst(xnpy.float16, value=value, count=2 * half) for value in (999, 2))
    cpu.fill(x, value=1001, count=half)
    cpu.layer_norm(x, x, twos, twos, rows=1, cols=2 * half, eps=0.0, remove_mean=True)
    assert cpu.to_numpy(cpu.slice(x, offset=half - 1, count=2)).tolist() == pytest.approx([4, 0], abs=2**-10)
