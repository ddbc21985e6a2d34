"""Compiled functions among errors, other hooks, threads, forks and many signatures."""

import concurrent.futures
import cProfile
import functools
import gc
import inspect
import pickle
import random
import sys
import threading
import types
import weakref

import numpy as np
import pytest
from compiled import assert_same, no_warnings, ramp, replays, signatures, warmed
from support import live_bytes, output_of

import xnpy
from xnpy import nn
from xnpy.backends.numpy import NumpyBackend
from xnpy.tensor.compile import budget, cache
from xnpy.tensor.compile.signature import Signature

pytestmark = no_warnings


@xnpy.compile
def doubled(x, factor=2):
    """Twice x."""
    return x * factor


def network(x, weight):
    for _ in range(4):
        x = xnpy.tanh(x @ weight) + x
    return x


def test_a_product_with_a_bias_replays_on_views_that_start_within_their_storage(device):
    whole = xnpy.randn((120, 32), seed=1, device=device)
    compiled = xnpy.compile(lambda x, weight, bias: nn.linear(x, weight, bias))
    for first in (8, 8, 8, 16, 0):
        operands = whole[first : first + 32], whole[first + 40 : first + 72], whole[first + 80]
        np.testing.assert_allclose(compiled(*operands).numpy(), nn.linear(*operands).numpy(), atol=1e-4)
    assert replays(compiled)


def test_it_looks_and_pickles_like_the_function():
    assert (doubled.__name__, doubled.__doc__, str(inspect.signature(doubled))) == (
        "doubled",
        "Twice x.",
        "(x, factor=2)",
    )
    assert pickle.loads(pickle.dumps(doubled)) is doubled


def test_importing_xnpy_does_not_load_it():
    assert output_of("import sys, xnpy; print([name for name in sys.modules if 'tensor.compile' in name])") == "[]"


@pytest.mark.parametrize("error", [ValueError, KeyboardInterrupt])
@pytest.mark.parametrize("failing_call", [0, 1])
def test_an_error_reaches_the_caller_after_the_writes_before_it(device, error, failing_call, monkeypatch):
    def function(x):
        x += 1
        sys.displayhook(None)
        return x * 2

    def fail(_):
        raise error

    fast, x, trace = xnpy.compile(function), xnpy.zeros(1, device=device), sys.gettrace()
    for _ in range(failing_call):
        fast(x)
    with monkeypatch.context() as patch, pytest.raises(error):
        patch.setattr(sys, "displayhook", fail)
        fast(x)
    assert (x.item(), sys.gettrace()) == (failing_call + 1, trace)
    assert [fast(x).item() - 2 * failing_call for _ in range(4)] == [4, 6, 8, 10]
    assert replays(fast) >= 1


def test_a_bad_id_is_raised_by_each_kind_of_call(device):
    table = ramp(device, 4, 2)

    def function(ids, count):
        for _ in range(4):
            count[...] = xnpy.cumulative_sum(count) + 1
        return xnpy.take(table, ids, axis=0) * 2

    fast = xnpy.compile(function)
    for _ in range(4):
        count = xnpy.zeros(1, device=device)
        with pytest.raises(xnpy.IndexRangeError, match="got 9"):
            fast(xnpy.asarray([9], device=device), count).numpy()
        assert count.item() == 4
        assert_same(fast(xnpy.asarray([1], device=device), count), table[1:2] * 2)
    assert replays(fast) >= 2


def test_draws_without_a_seed_differ_and_those_with_one_do_not(device):
    @xnpy.compile
    def function():
        return (
            xnpy.rand_uniform(8, device=device) * 2,
            xnpy.randn(8, device=device),
            xnpy.randn(8, seed=1, device=device),
        )

    uniform, normal, seeded = (
        {each.numpy().tobytes() for each in column} for column in zip(*(function() for _ in range(5)), strict=True)
    )
    assert (len(uniform), len(normal), len(seeded), replays(function)) == (5, 5, 1, 3)


def test_a_kv_cache_of_its_own(device):
    def prefill(x):
        kept = nn.KVCache(8)
        return nn.attention(x, *kept.append(x, x * 2)), kept

    fast = warmed(prefill, ramp(device, 1, 1, 2, 8))
    x = ramp(device, 1, 1, 2, 8, start=1)
    (found, ours), (expected, theirs) = fast(x), prefill(x)
    assert_same([found, ours.length, ours.append(x, x)], [expected, 2, theirs.append(x, x)])


def test_compiled_functions_within_one_another(device):
    state = types.SimpleNamespace(gain=2.0)
    inner = warmed(lambda x: x * state.gain, x := ramp(device, 4))
    outer = warmed(lambda x: inner(inner(x)) + 1, x)
    state.gain = 3.0
    assert_same(outer(x), x * 9 + 1)

    @xnpy.compile
    def power(x, n):
        return x * power(x, n - 1) if n else x

    for _ in range(4):
        assert_same(power(x, 2), x * x * x)
    assert replays(power) == 2


def test_within_a_capture_and_around_one(device):
    weight, x = ramp(device, 4, 4) / 8, ramp(device, 2, 4)
    fast = warmed(lambda x: network(x, weight), x)
    captured = xnpy.capture(fast, x)
    around = warmed(lambda x: captured(x + 1) * 2, x)
    weight *= 2
    np.testing.assert_array_equal(captured(x).numpy(), network(x, weight).numpy())
    assert_same(around(x), network(x + 1, weight) * 2)


def test_a_profile_sees_replays_and_a_check_the_function(device):
    fast, x = xnpy.compile(lambda x: xnpy.log(x) * 2), xnpy.ones(4, device=device)
    with xnpy.profile():
        assert [fast(x).tolist() for _ in range(4)] == [[0] * 4] * 4
    assert replays(fast) == 2
    with pytest.raises(xnpy.XnpyError, match="log"), xnpy.check_finite():
        fast(-x)
    assert replays(fast) == 2


def test_under_pythons_own_profiler():
    with cProfile.Profile() as profiler:
        warmed(lambda x: x + 1, xnpy.ones(2))
    assert profiler.getstats()


def test_a_plugin_that_counts_its_calls():
    class Counting(NumpyBackend):
        calls = 0

        def gemm(self, dst, lhs, rhs, /, *, plan):
            self.calls += 1
            super().gemm(dst, lhs, rhs, plan=plan)

    device = Counting()
    warmed(network, ramp(device, 2, 4), ramp(device, 4, 4))
    assert device.calls == 12


def test_a_tensor_of_another_instance_for_the_device():
    first, second = NumpyBackend(), NumpyBackend()
    weight = ramp(second, 4)
    fast = warmed(lambda x, y: x * weight + y, ramp(first, 4), ramp(second, 4))
    x, y = ramp(first, 4, start=1), ramp(second, 4, start=2)
    assert_same(fast(x, y), x * weight + y)
    assert replays(fast) == 2


@pytest.fixture
def short_turns():
    before = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    yield
    sys.setswitchinterval(before)


def test_threads_call_at_once_from_the_first_call_on(device, short_turns):
    weight = ramp(device, 8, 8) / 16
    fast, barrier = xnpy.compile(lambda x: network(x, weight)), threading.Barrier(6)

    def work(thread):
        barrier.wait()
        inputs = [ramp(device, 1 + i % 3, 8, start=thread + i) for i in range(40)]
        return [(x, fast(x)) for x in inputs]

    with concurrent.futures.ThreadPoolExecutor(6) as pool:
        for pairs in pool.map(work, range(6)):
            for x, found in pairs:
                assert_same(found, network(x, weight))
    assert replays(fast) > 0


class Machine:
    """State of every kind, and a seeded series of calls and changes. Its numbers stay small and whole."""

    def __init__(self, device):
        self.device, self.pool = device, ramp(device, 32)
        self.weights, self.gain, self.extra = [self.pool[:4], ramp(device, 4)], 1, {}

    def step(self, x, y, mode):
        total = xnpy.cumulative_sum(x * self.weights[0]) + sum(self.extra.values())
        if mode & 1:
            y[...] = xnpy.clip(total - y, -9.0, 9.0)
        if mode & 2:
            self.weights[1] *= -1
        return xnpy.cumulative_sum(total * self.gain + self.weights[1]) + y, x[1:], self.weights[0]

    def tensor(self, rng):
        start = rng.choice([0, 0, 2, 4, 8])
        views = [self.pool[start : start + 4], self.pool[start : start + 8 : 2], *self.weights]
        return rng.choice(views) if rng.random() < 0.3 else ramp(self.device, 4, start=rng.randrange(11))

    def run(self, step, seed):
        rng, seen = random.Random(seed), []
        for _ in range(30):
            match rng.randrange(8):
                case 0:
                    self.weights[rng.randrange(2)] = self.tensor(rng)
                case 1:
                    self.gain = rng.choice([1, 1.0, -2])
                case 2:
                    self.extra = rng.choice([{}, {"bias": self.tensor(rng)}])
            x, y, mode = self.tensor(rng), self.tensor(rng), rng.randrange(4)
            for _ in range(rng.choice([1, 4])):
                total, view, weight = step(self, x, y, mode)
                view *= -1
                seen.append(
                    [weight is self.weights[0], *(each.tolist() for each in (total, x, y, self.pool, *self.weights))]
                )
        return seen


@pytest.fixture
def unlimited(monkeypatch):
    """Every signature is recorded when it comes again, however many there are."""
    monkeypatch.setattr(budget, "FEW", 10_000)


def test_threads_write_their_own_rows_of_one_argument(tuned, short_turns):
    @xnpy.compile
    def fill(out, row, x):
        for k in range(6):
            out[row, k] += xnpy.cumulative_sum(x + k, axis=0)

    x, barrier = xnpy.ones(4, device=tuned), threading.Barrier(2, timeout=60)
    outs = [xnpy.zeros((2, 6, 4), device=tuned) for _ in range(1000)]

    def work(row):
        for out in outs:
            barrier.wait()
            fill(out, row, x)

    with concurrent.futures.ThreadPoolExecutor(2) as pool:
        list(pool.map(work, range(2)))
    expected = np.outer(np.arange(1, 7), np.arange(1, 5))
    assert (xnpy.stack(outs).numpy() == expected).all()
    assert replays(fill) > 1000


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.usefixtures("unlimited", "short_turns")
def test_seeded_series_of_calls_and_changes(device, seed):
    fast, seeds = xnpy.compile(Machine.step), range(10 * seed, 10 * seed + 1 + seed)
    with concurrent.futures.ThreadPoolExecutor(len(seeds)) as pool:
        found = list(pool.map(lambda each: Machine(device).run(fast, each), seeds))
    assert found == [Machine(device).run(Machine.step, each) for each in seeds]
    assert replays(fast) > 10


def test_a_call_in_the_middle_of_a_review_starts_no_second_one(monkeypatch):
    """Of two reviews, one would find the counts already taken, and warn that no signature ever repeats."""
    fast, x, others = xnpy.compile(lambda x, n: x + n), xnpy.ones(2), [-1]
    take_new_replays = Signature.take_new_replays

    def after_another_threads_call(signature):
        while others:
            with concurrent.futures.ThreadPoolExecutor(1) as pool:
                pool.submit(fast, x, others.pop()).result()
        return take_new_replays(signature)

    monkeypatch.setattr(Signature, "take_new_replays", after_another_threads_call)
    for n in [0] * 5 + list(range(1, 80)):
        assert fast(x, n).tolist() == [n + 1] * 2
    assert not others
    assert "new signature" not in fast.explain()


@pytest.mark.usefixtures("unlimited")
def test_the_cache_is_bounded(monkeypatch):
    monkeypatch.setattr(cache, "MOST_RECORDINGS", 4)
    monkeypatch.setattr(cache, "MOST_SIGNATURES", 8)
    fast, hot = xnpy.compile(lambda x: x * 2 + 1), xnpy.ones(100)
    for n in range(1, 30):
        for x in [xnpy.ones(n), hot] * 3:
            assert_same(fast(x), x * 2 + 1)
    assert fast.explain().count("replayed") == 4
    assert signatures(fast) <= 8
    assert "87 calls, 85 replayed" in fast.explain()


def test_among_many_shapes_only_the_frequent_ones_are_recorded():
    fast, inputs = xnpy.compile(lambda x: x * 2 + 1), [xnpy.ones(n) for n in range(1, 200)]
    with pytest.warns(xnpy.CompileWarning, match="keeps changing"):
        for x in inputs * 2:
            fast(x)
    assert "replayed" not in fast.explain()
    for _ in range(20_000):
        fast(inputs[7])
    assert fast.explain().count("replayed") == 1


def test_signatures_share_their_temporaries(tuned):
    def function(x):
        return xnpy.sum(xnpy.cumulative_sum(xnpy.cumulative_sum(x, axis=1), axis=1))

    x, fast = xnpy.ones((1024, 256), device=tuned), xnpy.compile(function)
    start = live_bytes(tuned)
    for rows in [*range(128, 1025, 128), 128, 512]:
        for _ in range(3):
            assert_same(fast(x[:rows]), function(x[:rows]))
    assert replays(fast) == 14
    assert live_bytes(tuned) - start < 3.5 * 4 * x.size
    del fast
    assert live_bytes(tuned) - start < 4096


def test_a_replaced_weight_is_freed_at_once(tuned):
    state = types.SimpleNamespace(weight=xnpy.ones((512, 512), device=tuned))
    fast = warmed(lambda x: network(x, state.weight), xnpy.ones((1, 512), device=tuned))
    before, storage = live_bytes(tuned), weakref.ref(state.weight.storage)
    gc.disable()
    try:
        state.weight = None
        assert storage() is None
        assert before - tuned.memory_stats().live >= 512 * 512 * 4
    finally:
        gc.enable()
    with pytest.raises(TypeError):
        fast(xnpy.ones((1, 512), device=tuned))


class Capturing(NumpyBackend):
    """Counts the products that are called outside a captured stretch."""

    direct, is_replaying = 0, 0

    def capture(self, work, /):
        def replay():
            self.is_replaying = 1
            work(self)
            self.is_replaying = 0

        return replay

    def gemm(self, dst, lhs, rhs, /, *, plan):
        self.direct += not self.is_replaying
        super().gemm(dst, lhs, rhs, plan=plan)


def test_large_tensors_that_stay_or_come_back_lie_within_one_stretch():
    def function(x, weight):
        for _ in range(8):
            x = xnpy.tanh(x) @ weight
        return x * 2

    device = Capturing()
    weights = [xnpy.zeros((512, 512), device=device) + i / 512 for i in range(2)]
    fast, call = xnpy.compile(function), functools.partial(ramp, device, 1, 512)

    def direct_products(order):
        device.direct = 0
        for i in order:
            fast(call(), weights[i])
        return device.direct

    assert direct_products([0] * 6) == 16
    direct_products([0, 1] * 8)
    assert direct_products([0, 1] * 2) == 0
    for weight in weights:
        assert_same(fast(call(), weight), function(call(), weight))


def test_explain_lists_equal_layers_once(tuned):
    weights = [ramp(tuned, 8, 8) / 16 for _ in range(12)]

    def model(x, scale):
        for weight in weights:
            x = xnpy.cumulative_sum(xnpy.cumulative_sum(xnpy.tanh(x) * scale, axis=0) @ weight, axis=0)
        return x

    fast = warmed(model, ramp(tuned, 2, 8), 0.5)
    fast(ramp(tuned, 3, 8), 0.5)
    text, line = fast.explain(), f"{__file__}:{model.__code__.co_firstlineno + 2}"
    assert "(x: float32[2, 8], scale=0.5): 3 calls, 1 replayed; 60 ops in 48 kernels" in text
    assert "(x: float32[3, 8], scale=0.5): 1 call, uncompiled: seen once" in text
    assert f"12 x gemm -> float32[1, 2, 8] at {line}" in text
    assert "tanh" in text and len(text.splitlines()) < 12


@pytest.mark.gpu
def test_a_kernel_of_the_users(cuda):
    from xnpy.backends.cuda import CudaKernel, Reads, Writes

    source = 'extern "C" __global__ void add(const float* x, float* y) { y[threadIdx.x] += x[threadIdx.x]; }'
    kernel = CudaKernel(source, "add", [Reads(xnpy.float32), Writes(xnpy.float32)])

    @xnpy.compile
    def function(x):
        y = x * 2
        kernel.launch(cuda, x, y, blocks=1, threads=4)
        return y + 1

    rows = ramp(cuda, 5, 4)
    for x in rows:
        assert_same(function(x), x * 3 + 1)
    assert replays(function) == 3
