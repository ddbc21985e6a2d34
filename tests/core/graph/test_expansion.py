"""A replay allocates only its results, whichever of its ops the backend leaves to the defaults."""

import collections
import gc
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from compiled import no_warnings, warmed
from dry_cuda import DryStream, dry_backend

import xnpy
from xnpy import nn, plugin
from xnpy.backends.numpy import NumpyBackend
from xnpy.conformance.origins import origin
from xnpy.core import hooks
from xnpy.core.defaults import view
from xnpy.core.graph.graph import Graph
from xnpy.core.graph.passes import expansion
from xnpy.core.graph.tracing import Tracer
from xnpy.core.programs.program import STEP_KINDS
from xnpy.core.rules import OPS
from xnpy.plugin import FusedProduct, Gemm, Layout, Program, ProgramPlan, Step

pytestmark = no_warnings
f32 = xnpy.float32


def counting(base):
    class Counting(base):
        def __init__(self):
            self.allocated, self.arrays, self.uploads = [], [], 0
            super().__init__()

        def alloc_uninit(self, dtype, /, *, count):
            self.allocated.append(count * dtype.itemsize)
            storage = super().alloc_uninit(dtype, count=count)
            if isinstance(self, NumpyBackend):
                self.arrays.append(weakref.ref(storage.array))
            return storage

        def upload(self, dst, array, /):
            self.uploads += 1
            super().upload(dst, array)

    return Counting()


class Capturing(NumpyBackend):
    """Its capture writes the calls down, as a queue of commands would."""

    def capture(self, work):
        calls = []
        hooks.with_hook(lambda call: calls.append(call) if call.writes else call.run(), lambda: work(self))
        return lambda: collections.deque((call.run() for call in calls), 0)


class Declining(NumpyBackend):
    @plugin.accepts(when=lambda dst, cols: dst.dtype is xnpy.float64 and cols > 1)
    def softmax(self, dst, src, /, *, rows, cols):
        raise AssertionError("declined")

    @plugin.accepts(when=lambda backend, plan: not backend.name)
    def conv2d(self, dst, src, weight, bias=None, /, *, plan):
        raise AssertionError("declined")

    def quantized_gemm(self, dst, src, weight, /, *, format, m, n, k):
        raise AssertionError("no format is declared")


class Fusing(NumpyBackend):
    step_kinds = frozenset({"load", "scalar", "store", "add", "sub", "mul", "exp", "sum", "max"})

    @plugin.accepts(when=lambda plan: plan.program.dtypes == {f32})
    @np.errstate(all="ignore")
    def run_program(self, /, *buffers, plan):
        # On another instance, and past any hook, so that it counts as one kernel.
        other = NumpyBackend()
        its_buffers = [type(each)(other, each.dtype, each.array) for each in buffers]
        hooks.with_hook(None, lambda: other.run_program(*its_buffers, plan=plan))


@pytest.fixture(params=["numpy", "capturing", "declining", "fusing", "opencl"])
def plugged(request):
    if request.param == "opencl":
        return counting(type(request.getfixturevalue("opencl")))
    bases = {"numpy": NumpyBackend, "capturing": Capturing, "declining": Declining, "fusing": Fusing}
    return counting(bases[request.param])


def tensor(device, *shape, seed=0):
    return xnpy.asarray(np.random.default_rng(seed).standard_normal(shape, np.float32), device=device)


DOUBLED = Program([Step("load", f32), Step("add", f32, (0, 0)), Step("store", f32, (1,))])


def doubled_product(x, _):
    plan, result = Gemm(Layout((1, 8, 32)), Layout((1, 32, 8))), xnpy.empty((8, 8), device=x.device)
    after = ProgramPlan(DOUBLED, plan.dst.shape, [plan.dst] * 2)
    x.device.fused_product(result.storage, x.storage, x.storage, plan=FusedProduct(plan, after))
    return result


def selected(x, ids):
    result = xnpy.empty((2, 256), device=x.device)
    x.device.index_select(result.storage, x.storage, ids.storage, outer=1, dim=2, inner=256, id_count=2)
    return result


def cached(x, ids):
    keys, values = xnpy.zeros((2, 2, 6, 32), device=x.device), xnpy.zeros((2, 2, 6, 32), device=x.device)
    return nn.rope_and_cache(x, x, x, *tables(x), keys, values, pos=ids), keys, values


def scattered(x, ids):
    table = x.copy()
    xnpy.scatter_set(table.mT, xnpy.broadcast_to(ids[:, None, None, None], (2, 2, 32, 4)), x.mT)
    return table


def tables(x):
    return xnpy.reshape(x, (32, 16))[:8], xnpy.reshape(x, (32, 16))[8:16]


def matrix(x):
    return xnpy.reshape(x, (16, 32))


def half(x):
    return xnpy.astype(x, xnpy.float16)


def packed(x):
    return xnpy.QuantizedTensor(xnpy.astype(xnpy.abs(matrix(x)[:, :18]) * 9, xnpy.uint8), "q4_0")


# Each takes floats of (2, 2, 4, 32), and two ids.
FUNCTIONS = {
    "unary": lambda x, _: (nn.gelu(x), nn.silu(half(x)), nn.elu(x), xnpy.round(x), xnpy.abs(x), x * 2 + 1),
    "softmax": lambda x, _: (nn.softmax(x), nn.softmax(half(x))),
    "norms": lambda x, _: (nn.layer_norm(x, x[0, 0, 0], x[0, 0, 1]), nn.rms_norm(half(x), x[0, 0, 0])),
    "fused": lambda x, _: (*nn.add_rms_norm(x, x, x[0, 0, 0]), nn.gated_activation(x, x)),
    "programs": lambda x, _: (nn.log_softmax(x), xnpy.var(x, axis=1), xnpy.clip(x, -1, 1), xnpy.mean(x, axis=2)),
    "fused product": doubled_product,
    "rope": lambda x, ids: (nn.rope(x, *tables(x), pos=1), nn.rope(half(x), *tables(x), pos=ids, interleaved=True)),
    "cache": cached,
    "attention": lambda x, ids: (
        nn.attention(x, x[:, :1], x[:, 1:], causal=True, kv_len=ids + 2),
        nn.attention(half(x), half(x), half(x), x[..., :4]),
        nn.attention(x, x, x, kv_len=ids + 2, window=2, softcap=3.0, sinks=x[0, :, 0, 0]),
        nn.apply_causality_mask(x),
    ),
    "indexing": lambda x, ids: (xnpy.take(x.mT, ids, axis=2), selected(x, ids), scattered(x, ids)),
    "weights": lambda x, _: (
        nn.linear(x, packed(x)),
        packed(x).dequantize(),
        nn.linear(x, xnpy.astype(matrix(x) * 9, xnpy.int8), scale=matrix(x)[:, :1]),
    ),
    "convolutions": lambda x, _: (
        nn.conv2d(x, x[..., :3, :3], x[0, 0, 0, :2], padding=1),
        nn.conv2d(x, x[..., :1, :1], stride=1000),
        nn.conv1d(x[0], x[1, ..., :3]),
        nn.conv_transpose2d(x, x[..., :2, :2], stride=2),
        nn.conv_transpose1d(x[0], xnpy.reshape(x, (4, 2, 64))[..., :3]),
    ),
    "resampling": lambda x, _: (
        nn.max_pool2d(x, 2, padding=1),
        nn.avg_pool2d(x, 2),
        nn.upsample_nearest(x, (7, 40)),
        nn.upsample_nearest(x[0], 50),
        nn.interpolate(half(x), (7, 9), mode="bicubic"),
    ),
    "searching": lambda x, _: xnpy.searchsorted(xnpy.arange(-3.0, 3.0, device=x.device), x),
}


def arguments(device, seed=0):
    return tensor(device, 2, 2, 4, 32, seed=seed), xnpy.asarray([seed % 2, 1 - seed % 2], device=device)


def listed(results):
    return list(results) if isinstance(results, tuple) else [results]


def replayed(how, function, *examples):
    return xnpy.capture(function, *examples) if how == "capture" else warmed(function, *examples)


def replayed_on_others(how, function, *examples):
    """A compiled function lays its memory out once more when it first gets other tensors."""
    step = replayed(how, function, *examples)
    step(*(each.copy() for each in examples))
    return step


both_ways = pytest.mark.parametrize("how", ["capture", "compile"])


def test_the_functions_reach_every_composed_default():
    device, reached = NumpyBackend(), set()
    for function in FUNCTIONS.values():
        hooks.with_hook(lambda x: reached.add(x.method.op.name) or x.run(), lambda: function(*arguments(device)))  # noqa: B023
    composed = {name for name, op in OPS.items() if op.writes != 0 and origin(device, name) == "composed"}
    assert len(composed) > 20 and composed - reached == set()


@both_ways
@pytest.mark.parametrize("name", FUNCTIONS)
def test_a_replay_allocates_only_its_results(plugged, how, name):
    step = replayed_on_others(how, FUNCTIONS[name], *arguments(plugged))
    for seed in (1, 2):
        given = arguments(plugged, seed)
        plugged.allocated, plugged.uploads = [], 0
        found = listed(step(*given))
        assert (len(plugged.allocated), plugged.uploads) == (len(found), 0)
        for ours, eager in zip(found, listed(FUNCTIONS[name](*given)), strict=True):
            if how == "compile" and plugged.step_kinds:
                # A fused kernel may round less often, and sum in another order.
                tolerance = 2e-3 if ours.dtype is xnpy.float16 else 1e-5
                np.testing.assert_allclose(ours.numpy(), eager.numpy(), rtol=tolerance, atol=tolerance, strict=True)
            else:
                assert ours.numpy().tobytes() == eager.numpy().tobytes()


@both_ways
def test_defaults_on_the_host_run_afresh(plugged, how):
    def function(x):
        return xnpy.sort(nn.softmax(x)), xnpy.cumulative_sum(x, axis=1)

    step, x = replayed_on_others(how, function, tensor(plugged, 3, 5)), tensor(plugged, 3, 5, seed=1)
    plugged.allocated = []
    ordered, sums = step(x)
    assert len(plugged.allocated) == 2
    np.testing.assert_allclose(ordered.numpy(), np.sort(nn.softmax(x).numpy()), rtol=1e-6)
    assert sums.tolist() == xnpy.cumulative_sum(x, axis=1).tolist()


@both_ways
def test_steps_on_the_host_run_afresh(plugged, how):
    step = replayed_on_others(how, lambda x: xnpy.asin(xnpy.tanh(x)) * 2, tensor(plugged, 3, 5))
    x = tensor(plugged, 3, 5, seed=1)
    np.testing.assert_allclose(step(x).numpy(), np.arcsin(np.tanh(x.numpy())) * 2, rtol=1e-5)


@both_ways
@pytest.mark.parametrize("name", ["indexing", "rope", "attention", "cache"])
def test_a_bad_id_is_reported_even_if_no_result_depends_on_it(plugged, how, name):
    def function(x, ids):
        FUNCTIONS[name](x, ids)
        return x + 1

    x, ids = arguments(plugged)
    step = replayed(how, function, x, ids)
    with pytest.raises(xnpy.IndexRangeError):
        step(x, ids + 50).tolist()
    assert step(x, ids).tolist() == (x + 1).tolist()


SWAP = Program([Step("load", f32), Step("load", f32), Step("store", f32, (1,)), Step("store", f32, (0,))])


@both_ways
@pytest.mark.parametrize("recorded_in_place", [False, True])
def test_a_program_sees_the_old_values_of_arguments_that_it_overwrites(how, recorded_in_place):
    def swap(first, second, x, y):
        buffers = (each.storage for each in (first, second, x, y))
        x.device.run_program(*buffers, plan=ProgramPlan(SWAP, (2,), [Layout((2,))] * 4))
        return nn.softmax(first)

    device = counting(NumpyBackend)
    a, b, c, d = (xnpy.full(2, float(i), device=device) for i in range(4))
    step = replayed(how, swap, *((a, b, a, b) if recorded_in_place else (a, b, c, d)))
    for _ in range(4):
        a[...], b[...] = 0, 1
        assert step(a, b, a, b).tolist() == [0.5, 0.5]
        assert (a.tolist(), b.tolist()) == ([1, 1], [0, 0])


@both_ways
def test_a_test_that_reads_a_buffers_place_is_asked_in_each_replay(how):
    taken = []

    class Aligned(NumpyBackend):
        @plugin.accepts(when=lambda src: src.array.ctypes.data % 8 == 0)
        def softmax(self, dst, src, /, *, rows, cols):
            taken.append(cols)
            super().softmax(dst, src, rows=rows, cols=cols)

    x = xnpy.zeros(5, device=Aligned())
    step = replayed(how, nn.softmax, x[:4])
    taken.clear()
    assert step(x[:4]).tolist() == step(x[1:]).tolist() == [0.25] * 4
    assert taken == [4]


@both_ways
@pytest.mark.parametrize("base", [NumpyBackend, Fusing])
def test_pieces_and_layers_share_their_memory(monkeypatch, how, base):
    def layers(x):
        for _ in range(3):
            x = nn.conv2d(nn.attention(x, x, x, causal=True), x[:, :, :9, :7], padding=(4, 3))
        return x

    monkeypatch.setattr(view, "SCRATCH_ELEMENTS", 1 << 14)
    device = counting(base)
    x = tensor(device, 1, 1, 512, 8)
    step = replayed(how, layers, x)
    gc.collect()
    kept = sum(array().nbytes for array in device.arrays if array() is not None)
    # The scores of one layer alone are 16 pieces.
    assert 4 * view.SCRATCH_ELEMENTS < kept < 8 * 4 * view.SCRATCH_ELEMENTS
    device.allocated = []
    step(x)
    assert len(device.allocated) == 1


def test_a_default_with_too_many_calls_stays_whole(monkeypatch):
    monkeypatch.setattr(view, "SCRATCH_ELEMENTS", 64)
    monkeypatch.setattr(expansion, "MOST_CALLS", 100)
    device = counting(NumpyBackend)
    x = tensor(device, 1, 1, 64, 8)
    step = xnpy.capture(lambda x: nn.attention(x, x, x), x)
    device.allocated = []
    found = step(x)
    assert len(device.allocated) > 100 and found.tolist() == nn.attention(x, x, x).tolist()


@both_ways
def test_threads_do_not_share_a_defaults_temporaries(how):
    inputs = [tensor("numpy", 200, 300, seed=seed) for seed in range(3)]
    step = replayed(how, nn.softmax, inputs[0])

    def is_always_right(x):
        wanted = nn.softmax(x).numpy()
        return all(np.array_equal(step(x).numpy(), wanted) for _ in range(100))

    with ThreadPoolExecutor(3) as pool:
        assert all(pool.map(is_always_right, inputs))


def profiled_attention(device):
    x = tensor(device, 1, 2, 4, 8)
    step = warmed(lambda x: nn.attention(x, x, x), x)
    with xnpy.profile() as profile:
        step(x)
    return step.explain(), [(call.name, call.origin) for call in profile.calls]


def test_without_programs_a_default_is_shown_as_one_op():
    explained, calls = profiled_attention(NumpyBackend())
    assert "1 op in 1 kernel" in explained and calls == [("attention", "composed")]


def test_with_programs_the_steps_in_a_default_are_fused_and_shown_with_its_name():
    explained, calls = profiled_attention(type("Programs", (Fusing,), {"step_kinds": frozenset(STEP_KINDS)})())
    assert "gemm in attention" in explained and "part of attention at" in explained
    assert calls.count(("gemm in attention", "composed")) == 2 and ("fused part of attention", "own") in calls


@pytest.mark.parametrize("name", ["cpu", "cuda"])
def test_the_built_in_backends_graphs_stay_as_they_are(name):
    device, tracer = xnpy.backend("cpu") if name == "cpu" else dry_backend(DryStream()), Tracer()
    given = xnpy.empty((2, 2, 4, 32), device=device), xnpy.empty(2, dtype=xnpy.int64, device=device)
    for function in FUNCTIONS.values():
        hooks.with_hook(tracer, lambda: function(*given))  # noqa: B023
    graph = Graph(device, tracer.nodes, [], [])
    changed = set(graph.nodes) - set(expansion.expand_defaults(graph).nodes)
    # They leave two calls to the defaults: the convolution with a huge stride, and the tiny fused product.
    assert sorted(node.name for node in changed) == ["conv2d", "fused_product"] and len(graph.nodes) > 50
