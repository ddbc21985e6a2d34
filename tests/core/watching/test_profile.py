import itertools
import json
import sys
import threading
import time

import pytest

import xnpy
from xnpy import nn, plugin
from xnpy.backends.numpy import NumpyBackend
from xnpy.core import hooks, setup_time
from xnpy.core.watching import profiling, timing


def here():
    return f"{__file__}:{sys._getframe(1).f_lineno}"


@pytest.fixture
def slow(monkeypatch):
    """A plugin with a made-up clock, on which its work is queued until the next wait."""

    class Slow(NumpyBackend):
        now = queued = 0

        def synchronize(self):
            self.now, self.queued = self.now + self.queued, 0

        def gemm(self, dst, lhs, rhs, /, *, plan):
            self.queued += 5
            super().gemm(dst, lhs, rhs, plan=plan)

        def reduce(self, dst, src, /, **options):
            setup_time.counted(lambda: setattr(self, "now", self.now + 100))
            self.queued += 1
            super().reduce(dst, src, **options)

        @plugin.accepts(when=lambda cols: cols == 3)
        def softmax(self, dst, src, /, *, rows, cols):
            self.fill(dst, value=0, count=rows * cols)
            self.fill(dst, value=1 / 3, count=rows * cols)

        def rms_norm(self, dst, src, weight, /, **options):
            super().rms_norm(dst, src, weight, **options)

    backend = Slow()
    clock = type("Clock", (), {"perf_counter": staticmethod(lambda: backend.now)})
    monkeypatch.setattr(timing, "time", clock)
    monkeypatch.setattr(setup_time, "time", clock)
    return backend


def test_each_call_has_its_name_operands_and_line(device):
    x, weight = xnpy.ones((2, 8), device=device), xnpy.ones((3, 8), device=device)
    with xnpy.profile() as profile:
        line, y = here(), nn.softmax(xnpy.exp(nn.linear(x, weight)))
        assert y.tolist() == [[pytest.approx(1 / 3)] * 3] * 2
    x + 1
    assert [call.name for call in profile.calls] == ["linear: gemm", "unary exp", "softmax", "to_numpy"]
    product = profile.calls[0]
    assert (product.op, product.line, product.device) == ("gemm", line, device.name)
    assert [(dtype, shape[-2:]) for dtype, shape in product.operands] == [
        (xnpy.float32, shape) for shape in [(2, 3), (2, 8), (8, 3)]
    ]
    assert all(call.seconds > 0 for call in profile.calls) and hooks.this_thread.hook is None


def test_only_an_ops_own_work_counts(slow):
    x = xnpy.ones((4, 4), device=slow)
    x @ x
    with xnpy.profile() as profile:
        nn.softmax(x @ x)
    assert [(call.op, call.seconds) for call in profile.calls] == [("gemm", 5), ("softmax", 2)]


def test_a_check_takes_no_time_and_an_inner_profile_shares_its_calls(slow):
    x = xnpy.ones((4, 4), device=slow)
    with xnpy.profile() as outer, xnpy.check_finite():
        x @ x
        with xnpy.profile() as inner:
            x @ x
    assert (outer.seconds, len(outer.calls), inner.seconds) == (10, 2, 5)


def test_defaults_are_marked_unless_they_only_pass_the_call_on(slow):
    x = xnpy.ones((4, 4), device=slow)
    taken, gain = xnpy.ones(3, device=slow), xnpy.ones(4, device=slow)
    with xnpy.profile() as profile:
        nn.softmax(taken), nn.softmax(x), nn.rms_norm(x, gain), x + x, xnpy.cumulative_sum(gain)
        xnpy.randn(4, device=slow)
    assert [call.origin for call in profile.calls] == ["own", "composed", "composed", "own", "host", "host"]


def test_the_table_groups_and_sorts(slow):
    x = xnpy.ones((4, 4), device=slow)
    with xnpy.profile() as profile:
        for _ in range(2):
            line, _ = here().rpartition("/")[2], nn.softmax(x) @ x
        xnpy.sum(x)
    assert [row.split() for row in profile.table(rows=2).splitlines()] == [
        ["ms", "share", "calls", "op", "default", "operands", "line"],
        ["10000.000", "66.7%", "2", "matmul:", "gemm", "float32[1,", "4,", "4]", line],
        ["4000.000", "26.7%", "2", "softmax", "composed", "float32[4,", "4]", line],
        ["1000.000", "6.7%", "1", "1", "more"],
        ["15000.000", "100.0%", "5", "all", "on", "numpy"],
    ]
    assert str(profile) == profile.table(rows=None) and str(xnpy.profile()) == "no op ran"


def test_a_files_name_cannot_steer_the_terminal():
    with xnpy.profile() as profile:
        exec(compile("xnpy.ones(2, device='numpy')", "evil\x1b[2J.py", "exec"))
    assert r"evil\x1b[2J.py:1" in str(profile)


def test_the_trace(device, tmp_path, monkeypatch):
    monkeypatch.setattr(profiling, "_MOST_PENDING", 2)
    with xnpy.profile() as profile:
        x = xnpy.asarray([1.0, 2.0], device=device)
        for _ in range(4):
            x = xnpy.tanh(x)
    profile.save(tmp_path / "trace.json")
    track, *events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    assert track["args"] == {"name": device.name}
    assert [event["name"] for event in events] == ["asarray: upload", *["unary tanh"] * 4]
    assert sum(event["dur"] for event in events) == pytest.approx(profile.seconds * 1e6)
    assert all(one["ts"] + one["dur"] <= other["ts"] for one, other in itertools.pairwise(events))
    with pytest.raises(xnpy.FileWriteError):
        profile.save(tmp_path / "no folder" / "trace.json")
    with pytest.raises(xnpy.DTypeError):
        profile.save(1)
    assert [each.name for each in tmp_path.iterdir()] == ["trace.json"]


def test_a_replay_shows_its_ops_at_their_lines(device):
    x = xnpy.ones(4, device=device)
    line, replay = here(), xnpy.capture(lambda x: xnpy.sin(xnpy.cos(x)), x)
    with xnpy.profile() as profile:
        replay(x)
    assert [(call.name, call.line) for call in profile.calls] == [("unary cos", line), ("unary sin", line)]


def test_an_error_ends_the_block_and_keeps_its_calls(device):
    x = xnpy.ones(4, device=device)
    with pytest.raises(xnpy.IndexRangeError), xnpy.profile() as profile:
        xnpy.sin(x)
        xnpy.take(x, xnpy.asarray([9], device=device)).numpy()
    assert profile.calls[0].name == "unary sin" and hooks.this_thread.hook is None


def test_threads_have_profiles_of_their_own(device):
    x, meeting, names = xnpy.ones(4, device=device), threading.Barrier(2), {}

    def work(function):
        with xnpy.profile() as profile:
            meeting.wait()
            for _ in range(50):
                function(x)
            meeting.wait()
        names[function] = [call.name for call in profile.calls if call.seconds > 0]

    (thread := threading.Thread(target=work, args=(xnpy.sin,))).start()
    work(xnpy.cos)
    thread.join()
    assert names == {xnpy.sin: ["unary sin"] * 50, xnpy.cos: ["unary cos"] * 50}


def test_a_compiled_function_shows_its_kernels(tuned):
    x = xnpy.ones(4, device=tuned)
    line, fast = here(), xnpy.compile(lambda x: xnpy.sin(xnpy.cos(x)) * x)
    with xnpy.profile() as warm_up:
        fast(x), fast(x)
    with xnpy.profile() as profile:
        result = fast(x)
    assert [call.name for call in warm_up.calls] == ["unary cos", "unary sin", "binary mul"] * 2
    (kernel,) = profile.calls
    assert (kernel.op, kernel.line, kernel.origin) == ("run_program", line, "own") and kernel.name.startswith("fused ")
    assert [each for _, each in kernel.parts] == [line] * 3 and result.tolist() == [pytest.approx(0.514395)] * 4


def test_the_gpu_waits_for_a_slow_library_call_but_not_for_ever(cuda):
    has_passed = []

    def slow_call():
        event = cuda.record_event()
        time.sleep(0.0003)
        has_passed.append(event.is_done())

    # A busy host may outlast the hold now and then.
    for _ in range(20):
        cuda._time_launches(lambda: cuda._stream.submit(slow_call))()
    assert not all(has_passed)
    assert cuda._time_launches(lambda: cuda._stream.submit(cuda.synchronize))() >= 0


def test_a_default_that_begins_with_a_constant_counts_as_composed():
    x = xnpy.ones(3, device="numpy")
    with xnpy.profile() as profile:
        nn.relu(x), xnpy.clip(x, 0, 1)
    assert [call.origin for call in profile.calls] == ["composed"] * 2
