"""`xnpy.capture` means the same on every backend."""

import contextlib
import functools
import gc
import pickle
import threading
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import numpy as np
import pytest
from support import live_bytes

import xnpy
from xnpy import nn
from xnpy.backends.cpu import CpuBackend
from xnpy.backends.cpu.launch import Kernel
from xnpy.backends.numpy import NumpyBackend


def normal(device, *shape, seed=0, dtype=xnpy.float32):
    return xnpy.randn(shape, seed=seed, dtype=dtype, device=device)


def test_a_replay_gives_the_bits_of_a_call_and_runs_no_python(device):
    weight, gain, runs = normal(device, 96, 64), normal(device, 96, seed=1), []

    def layer(x):
        runs.append(1)
        return nn.softmax(nn.rms_norm(nn.linear(x, weight), gain) * 2 + xnpy.arange(96.0, device=device))

    step = xnpy.capture(layer, normal(device, 3, 64))
    inputs = [normal(device, 3, 64, seed=seed) for seed in range(3)]
    results = [step(x) for x in inputs]
    assert len(runs) == 1
    for x, result in zip(inputs, results, strict=True):
        np.testing.assert_array_equal(result.numpy(), layer(x).numpy())


OPS = {
    "host defaults": lambda x: (
        *xnpy.top_k(x, 3),
        xnpy.cumulative_sum(x, axis=1),
        xnpy.randn(5, seed=0, device=x.device),
    ),
    "quantized": lambda x: (nn.linear(x, xnpy.quantize(x, "q4_0")), nn.linear(x[:1], xnpy.quantize(x, "q8_0"))),
    "products": lambda x: (x @ x.mT, x[:, ::2] @ x[::-1, ::2].mT, x[0] @ x.mT),
    "reductions": lambda x: (xnpy.sum(xnpy.tile(x, (40, 40))), xnpy.argmax(x, axis=0), xnpy.var(x, axis=1)),
    "convolutions": lambda x: (
        nn.conv1d(x[None], xnpy.reshape(x[:, :32], (8, 16, 4)), x[0, :8]),
        nn.conv_transpose1d(x[None], xnpy.reshape(x[:, :32], (16, 8, 4)), stride=2),
        nn.conv1d(x[None], xnpy.reshape(x[:, :32], (8, 16, 4)), padding=1000, stride=500),
    ),
    "attention": lambda x: tuple(nn.attention(*[y[None, None]] * 3, causal=True) for y in (x, xnpy.tile(x, (1, 5)))),
    "casts": lambda x: (xnpy.astype(x, xnpy.int64), xnpy.where(x > 0, x, 0.5), xnpy.concat([x, x[:0], x[::3]])),
}


@pytest.mark.parametrize("dtype", [xnpy.float32, xnpy.bfloat16])
@pytest.mark.parametrize("name", OPS)
def test_ops_with_scratch_and_constants_replay(device, name, dtype):
    step = xnpy.capture(OPS[name], normal(device, 16, 64, dtype=dtype))
    for seed in (1, 2):
        x = normal(device, 16, 64, seed=seed, dtype=dtype)
        wanted = [each.numpy() for each in OPS[name](x)]
        for got, each in zip(step(x), wanted, strict=True):
            np.testing.assert_array_equal(got.numpy(), each)


def test_capturing_changes_nothing_and_replays_write_through(device):
    total, x = xnpy.zeros(4, device=device), xnpy.ones((4, 2), device=device)

    def accumulate(column):
        column *= 2
        total[1:] += column[1:]
        return total

    step = xnpy.capture(accumulate, x[:, 0])
    assert (total.tolist(), x.tolist()) == ([0] * 4, [[1, 1]] * 4)
    first, second = step(x[:, 1]), step(x[:, 1])
    assert (first.tolist(), second.tolist(), x.tolist()) == ([0, 2, 2, 2], [0, 6, 6, 6], [[1, 4]] * 4)
    second += 1
    assert total.tolist() == [0, 6, 6, 6]


def test_python_values_and_host_data_are_frozen(device):
    factor, host = [2], np.ones(3, np.float32)

    def scaled(x):
        offsets = xnpy.asarray(host, device=device)
        offsets += x
        return offsets * factor[0]

    step = xnpy.capture(scaled, x := xnpy.ones(3, device=device))
    factor[0], host[:] = 5, 7
    assert step(x).tolist() == step(x).tolist() == [4] * 3


class Pair(NamedTuple):
    low: object
    high: object


def test_results_keep_their_structure(device):
    x = normal(device, 2, 32)
    result = xnpy.capture(lambda x: {"a": [x, None], "b": Pair(3, x.mT), "c": xnpy.quantize(x, "q8_0")}, x)(x)
    assert (result["a"][0].tolist(), result["a"][1], result["b"].low) == (x.tolist(), None, 3)
    assert result["b"].high.tolist() == x.mT.tolist() and result["c"].tobytes() == xnpy.quantize(x, "q8_0").tobytes()
    assert xnpy.capture(lambda: None)() is None
    with pytest.raises(TypeError, match="results must be tensors"):
        xnpy.capture(lambda x: {x.shape}, x)


def test_buffers_live_as_long_as_the_capture(device):
    def make():
        weight = xnpy.full((256, 256), 0.5, device=device)
        return xnpy.capture(lambda x: (x + 1) @ weight, xnpy.zeros((2, 256), device=device))

    step = make()
    gc.collect()
    litter = [xnpy.full(size, 9.0, device=device) for size in (512, 256 * 256) * 4]
    assert step(xnpy.ones((2, 256), device=device)).tolist() == [[256] * 256] * 2
    assert all(xnpy.all(each == 9).item() for each in litter)


def test_a_tensor_that_each_call_keeps_has_memory_of_its_own(device):
    kept, weight = [], xnpy.ones(3, device=device)

    def remember(x):
        doubled = (weight + 1) * 2
        kept[:] = [xnpy.empty_like(x)[1:]]
        kept[0][...] = doubled[1:]
        return (doubled + x) + 1

    step = xnpy.capture(remember, x := xnpy.ones(3, device=device))
    assert kept[0].tolist() == [4] * 2
    weight += 1
    assert (step(x).tolist(), kept[0].tolist()) == ([8] * 3, [6] * 2)


@pytest.mark.parametrize("fails", [False, True])
def test_a_table_goes_with_its_function_without_the_collector(tuned, fails):
    def capture_and_drop():
        tables = {}

        def function():
            if not tables:
                tables[0] = xnpy.ones(1 << 18, device=tuned) * 2
            return tables[0][0].item() if fails else tables[0] + 1

        with contextlib.suppress(xnpy.CaptureError):
            xnpy.capture(function)
        assert tuned.memory_stats().live - before >= 1 << 20

    before = live_bytes(tuned)
    gc.disable()
    try:
        capture_and_drop()
        assert tuned.memory_stats().live - before < 1 << 20
    finally:
        gc.enable()


def test_temporaries_share_memory_which_goes_with_the_capture(tuned):
    def chain(x):
        for _ in range(50):
            x = x + 1
        return x

    x = xnpy.zeros(1 << 18, device=tuned)
    before = live_bytes(tuned)
    step = xnpy.capture(chain, x)
    assert tuned.memory_stats().live - before <= 4 << 20 and step(x)[-1].item() == 50
    del step
    assert tuned.memory_stats().live == before


def test_arguments_may_share_memory_with_what_is_written(device):
    state = xnpy.ones(2, device=device)

    def bump(a, b):
        a += 1
        state[...] += b
        return a + b

    step, x = xnpy.capture(bump, state, state), xnpy.ones(2, device=device)
    assert (step(x, x).tolist(), x.tolist(), state.tolist()) == ([4, 4], [2, 2], [3, 3])
    assert (step(x, state).tolist(), state.tolist()) == ([9, 9], [6, 6])
    with pytest.raises(ValueError, match="argument 1 must be contiguous to share memory"):
        step(x, state[::-1])
    assert (x.tolist(), state.tolist()) == ([3, 3], [6, 6])


def test_a_replay_can_be_captured(device):
    def double(x):
        x *= 2
        return x + 1

    inner, x = xnpy.capture(double, xnpy.ones(2, device=device)), xnpy.ones(4, device=device)
    outer = xnpy.capture(lambda x: inner(inner(x[::2])), x)
    assert (x.tolist(), outer(x).tolist(), x.tolist()) == ([1] * 4, [7, 7], [2, 1, 2, 1])


@pytest.mark.parametrize(
    "read", [xnpy.Tensor.item, xnpy.Tensor.tolist, bool, repr, np.asarray, lambda x: np.from_dlpack(x, device="cpu")]
)
def test_a_read_back_is_refused(device, read):
    x = xnpy.ones(1, device=device)
    with pytest.raises(xnpy.CaptureError, match="read a tensor back"):
        xnpy.capture(lambda y: read(x.__iadd__(y)), x)
    assert (x + 1).item() == 2


def test_other_arguments_are_refused_before_anything_is_written(device):
    count, x = xnpy.zeros(1, device=device), xnpy.ones(3, device=device)
    step = xnpy.capture(lambda y: (count.__iadd__(1), y.__iadd__(1)), x)
    elsewhere = "cpu" if device.name == "numpy" else "numpy"
    for arguments, error, message in (
        ([x[1:]], ValueError, r"argument 0 must be of shape \(3,\), as captured, got \(2,\)"),
        ([xnpy.astype(x, xnpy.int64)], TypeError, "float32, as captured"),
        ([x.to_device(elsewhere)], xnpy.DeviceMismatchError, "as captured"),
        ([xnpy.broadcast_to(x[:1], 3)], ValueError, "its own position"),
        ([1.0], TypeError, "a Tensor"),
        ([], TypeError, "1 in number"),
    ):
        with pytest.raises(error, match=message):
            step(*arguments)
    assert count.item() == 0
    with pytest.raises(xnpy.DeviceMismatchError, match="every op must be on"):
        xnpy.capture(lambda y: xnpy.ones(1, device=elsewhere), x)
    with pytest.raises(TypeError, match="example 0 must be a Tensor"):
        xnpy.capture(lambda n: n, 3)


def test_a_bad_id_is_raised_once_in_the_thread_that_replays(device):
    table = xnpy.asarray([10.0, 20.0, 30.0], device=device)
    step = xnpy.capture(lambda ids: xnpy.take(table + 1, ids) * 2, xnpy.asarray([0], device=device))

    def look_up(id):
        return step(xnpy.asarray([id], device=device)).item()

    with ThreadPoolExecutor(1) as thread:
        with pytest.raises(IndexError, match="ids must be from -3 to 2, got 3"):
            thread.submit(look_up, 3).result()
        assert (look_up(2), thread.submit(look_up, 0).result()) == (62, 22)


def test_other_threads_compute_during_a_capture_and_share_a_replay(device):
    x, inside, done = xnpy.ones(8, device=device), threading.Event(), threading.Event()

    def slow(x):
        inside.set()
        done.wait(60)
        return xnpy.sum(x * x)

    with ThreadPoolExecutor(4) as threads:
        capturing = threads.submit(xnpy.capture, slow, x)
        inside.wait(60)
        meanwhile = (x + x).tolist()
        done.set()
        step = capturing.result()
        sums = threads.map(lambda n: step(xnpy.full(8, float(n), device=device)).item(), range(200))
        assert (meanwhile, list(sums)) == ([2] * 8, [8 * n * n for n in range(200)])


def test_a_method_that_was_looked_up_earlier_and_another_instance_are_recorded_too():
    x = xnpy.ones(2, device=CpuBackend())
    fill = xnpy.backend("cpu").fill
    step = xnpy.capture(lambda: (fill(x.storage, value=3, count=2), x + 1)[1])
    assert (x.tolist(), step().tolist()) == ([1, 1], [4, 4])


def test_the_cpu_replays_without_launching_from_python(monkeypatch):
    weight = normal("cpu", 512, 512, dtype=xnpy.float64)
    wanted = nn.gelu(nn.gelu(weight) @ weight).numpy()
    result = xnpy.empty_like(weight)
    step = xnpy.capture(lambda: result.__setitem__(..., nn.gelu(nn.gelu(weight) @ weight)))
    monkeypatch.delattr(Kernel, "run")
    step()
    np.testing.assert_array_equal(result.numpy(), wanted)


def test_a_plugin_that_captures_falls_back_for_a_default_on_the_host():
    class Rehearsing(NumpyBackend):
        def capture(self, work):
            work(self)
            raise AssertionError("top_k went through the host unnoticed")

    x = xnpy.asarray([1.0, 3.0, 2.0], device=Rehearsing())
    assert xnpy.capture(lambda x: xnpy.top_k(x, 1)[1], x)(x).item() == 1


def test_a_table_that_is_first_made_in_a_capture_is_filled(device):
    offset, count = xnpy.full(3, 100.0, device=device), xnpy.zeros(1, device=device)
    table = functools.cache(lambda: xnpy.arange(3.0, device=device) * 2 + offset)

    def work(x):
        count[...] += 1
        return x + table()

    x = xnpy.ones(3, device=device)
    step = xnpy.capture(work, x)
    assert (table().tolist(), count.item()) == ([100, 102, 104], 0)
    assert step(x).tolist() == work(x).tolist() == [101, 103, 105]


def test_only_a_cache_that_the_function_makes_can_grow_in_a_capture(device):
    outer, x = nn.KVCache(4), xnpy.ones((1, 1, 1, 2), device=device)
    with pytest.raises(xnpy.CaptureError, match="rope_and_cache"):
        xnpy.capture(outer.append, x, x)
    with pytest.raises(xnpy.CaptureError, match="truncate"):
        xnpy.capture(outer.truncate)
    assert outer.length == 0 and xnpy.capture(lambda k: nn.KVCache(4).append(k, k)[0], x)(x).tolist() == x.tolist()
    for _ in range(3):
        kept = []
        xnpy.capture(lambda: kept.append(nn.KVCache(4)))  # noqa: B023
        gc.collect()
        with pytest.raises(xnpy.CaptureError):
            xnpy.capture(kept[0].append, x, x)


class WithOwnNegation(CpuBackend):
    def unary(self, dst, src, *, kind, count, parameter=0.0):
        dst.array[:count] = -src.array[:count]


def test_a_subclass_of_a_built_in_backend_replays_its_own_code_and_pickles():
    x = xnpy.asarray([1.0, 2.0], device=WithOwnNegation())
    assert xnpy.capture(xnpy.negative, x)(x).tolist() == [-1, -2]
    assert type(pickle.loads(pickle.dumps(x)).device) is WithOwnNegation
    with pytest.raises(xnpy.DeviceMismatchError, match=r"WithOwnNegation.*CpuBackend"):
        x + xnpy.ones(2)
