"""Values that could come out wrong without a word."""

import collections
import os
import random
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from support import output_of, wide

import xnpy
from xnpy import nn
from xnpy.backends.numpy import NumpyBackend


@pytest.mark.parametrize(
    ("data", "dtype"),
    [
        ([1, 2**63], None),
        ([[-1], [2**63]], None),
        ((True, np.uint64(2**63), -1), None),
        (range(2**63 - 1, 2**63 + 1), None),
        (collections.deque([1, 2**63]), None),
        ([2**64], None),
        ([np.array(1), 2**63], None),
        ([np.array([1]), [2**63]], None),
        (collections.UserList([300]), xnpy.uint8),
        ([np.array([300])], xnpy.uint8),
        ([-1, 2**63], xnpy.int64),
        ([np.int64(300)], xnpy.uint8),
        ([[np.int32(-1), 1]], xnpy.uint32),
        ([0.5, 300], xnpy.uint8),
        (np.int64(2**31), xnpy.int32),
    ],
)
def test_an_integer_that_the_dtype_cannot_hold_is_refused(data, dtype):
    with pytest.raises(xnpy.XnpyError, match=r"at most|at least|64 bits"):
        xnpy.asarray(data, dtype=dtype)


@pytest.mark.parametrize(
    ("data", "dtype", "result", "values"),
    [
        ([np.uint64(2**60 + 1), -1], None, xnpy.int64, [2**60 + 1, -1]),
        ([2**60 + 1, 2.5], xnpy.int64, xnpy.int64, [2**60 + 1, 2]),
        ([1, 2**63], xnpy.float64, xnpy.float64, [1, 2**63]),
        ([1.5, 2**70], None, xnpy.float32, [1.5, 2**70]),
        (2**64, xnpy.float64, xnpy.float64, 2**64),
        ([np.array([0.5]), [1]], None, xnpy.float64, [[0.5], [1]]),
        ([1, 2.5], None, xnpy.float32, [1, 2.5]),
        ([np.uint8(3)], None, xnpy.uint8, [3]),
        ([[], []], None, xnpy.float32, [[], []]),
        (np.array([300]), xnpy.uint8, xnpy.uint8, [44]),
    ],
)
def test_an_integer_that_fits_is_exact(data, dtype, result, values):
    x = xnpy.asarray(data, dtype=dtype)
    assert x.dtype is result and x.tolist() == values


@pytest.mark.filterwarnings("ignore:.*masked element")
def test_a_masked_array_is_refused_wherever_an_array_is_taken():
    masked = np.ma.masked_array([1.0, 999.0], [False, True])
    variable = type("Variable", (), {"__array__": lambda self, dtype=None, copy=None: masked})()
    for data in (masked, [masked, masked], [[1.0, 2.0], masked], [1.0, np.ma.masked], variable, [variable]):
        with pytest.raises(xnpy.DTypeError, match="masked"):
            xnpy.asarray(data)
    for take in (xnpy.from_dlpack, xnpy.backend("cpu").from_numpy):
        with pytest.raises(xnpy.DTypeError, match="masked"):
            take(masked)


@pytest.mark.parametrize("dtype", xnpy.DType)
def test_a_dtype_equals_its_other_spellings_and_nothing_else(dtype):
    for other in xnpy.DType:
        for spelling in (other, other.name, other.numpy, other.numpy.type):
            assert (dtype == spelling) == (spelling == dtype) == (dtype is other) != (dtype != spelling)
    assert all(dtype != each for each in (None, 3, "nonsense", np.complex64, object()))


def test_a_device_equals_its_name(device):
    class Numbered(NumpyBackend):
        name = "card:0"

    assert xnpy.ones(1, device=device).device == device.name and device != "card" and device in {device}
    assert [Numbered() == name for name in ("card", "card:0", "card:1", "cpu")] == [True, True, False, False]


@pytest.mark.parametrize("draw", [xnpy.randn, xnpy.rand_uniform])
def test_draws_without_a_seed_differ_in_each_call_and_thread(device, draw):
    def sample(_):
        random.seed(0), np.random.seed(0)
        return tuple(draw(8, offset=4, device=device).tolist())

    with ThreadPoolExecutor(4) as threads:
        assert len({*threads.map(sample, range(20)), sample(0), sample(0)}) == 22
    assert draw(8, seed=0, device=device).tolist() == draw(8, seed=0, device=device).tolist()


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_draws_without_a_seed_differ_after_a_fork():
    code = """
        import os, xnpy
        step = xnpy.capture(lambda: xnpy.randn(4))
        child = os.fork()
        child and os.wait()
        print(xnpy.randn(4).tolist(), step().tolist(), sep="\\n", flush=True)
    """
    assert len(set(output_of(code, "-Wignore::DeprecationWarning").splitlines())) == 4


@pytest.mark.parametrize("dtype", [xnpy.float32, xnpy.float64])
@pytest.mark.parametrize("cols", [3, 100, 768, 20_001, 300_000])
def test_a_large_mean_costs_a_norm_and_a_variance_no_accuracy(device, dtype, cols):
    levels = np.array([[987.654], [0.0], [-1e6 / 3], [1e30]]).astype(dtype.numpy)
    steps = np.random.default_rng(0).integers(-3, 4, (4, cols)) * [[1], [0], [1], [0]]
    offsets = steps * np.spacing(np.abs(levels)).astype(np.float64)
    x, centred = xnpy.asarray(levels + offsets, dtype=dtype, device=device), offsets - offsets.mean(1, keepdims=True)
    variance = np.square(centred).mean(1, keepdims=True)
    for normed in (nn.layer_norm(x, eps=1e-30), nn.group_norm(x[:, None], 1, eps=1e-30)[:, 0]):
        np.testing.assert_allclose(wide(normed), centred / np.sqrt(variance + 1e-30), atol=1e-5)
    np.testing.assert_allclose(wide(xnpy.var(x, axis=1, keepdims=True)), variance, rtol=1e-5)


def test_a_rows_norm_does_not_depend_on_a_constant_neighbour(device):
    for cols in (8, 64, 300, 1000):
        x = xnpy.randn((4096, cols), seed=0, device=device)
        alone = nn.layer_norm(x)[1::2].numpy()
        x[::2] = 987.654
        np.testing.assert_array_equal(nn.layer_norm(x)[1::2].numpy(), alone)


@pytest.mark.parametrize("rows", [1, 20])
@pytest.mark.parametrize("format", ["q4_0", "q8_0"])
def test_a_nan_in_a_weight_reaches_the_product_through_quantizing(device, format, rows):
    weight = np.ones((33, 64), np.float32)
    weight[np.arange(32), np.arange(32)] = np.nan
    packed = xnpy.quantize(xnpy.asarray(weight, device=device), format)
    is_nan = xnpy.isnan(nn.linear(xnpy.ones((rows, 64), device=device), packed))
    assert is_nan.tolist() == [[True] * 32 + [False]] * rows


@pytest.mark.parametrize("dtype", [xnpy.uint8, xnpy.int64])
def test_the_advice_for_an_integer_mask_hides_the_padding(dtype):
    q, mask = xnpy.randn((1, 1, 3, 8), seed=1), xnpy.asarray([[1, 1, 0]], dtype=dtype)
    with pytest.raises(xnpy.DTypeError, match="mask != 0") as refusal:
        nn.attention(q, q, q, mask)
    assert "astype" not in str(refusal.value)
    np.testing.assert_allclose(wide(nn.attention(q, q, q, mask != 0)), wide(nn.attention(q, *[q[:, :, :2]] * 2)), 1e-5)


HIGHEST_RANK = {
    "repeat": (lambda x: xnpy.repeat(x, 3, axis=2), lambda a: np.repeat(a, 3, axis=2)),
    "tile": (lambda x: xnpy.tile(x, (2, 1, 1, 1, 1, 1, 1, 3)), lambda a: np.tile(a, (2, 1, 1, 1, 1, 1, 1, 3))),
    "take": (lambda x: xnpy.take(x, xnpy.asarray([1, 0, 1]), axis=3), lambda a: np.take(a, [1, 0, 1], axis=3)),
    "matmul": (lambda x: x @ x[0], lambda a: a @ a[0]),
    "vector product": (lambda x: x @ x[(0,) * 7], lambda a: a @ a[(0,) * 7]),
    "var": (lambda x: xnpy.var(x, axis=(0, 5)), lambda a: a.var(axis=(0, 5))),
    "tril": (xnpy.tril, np.tril),
    "cumulative_sum": (lambda x: xnpy.cumulative_sum(x, axis=4), lambda a: a.cumsum(4)),
    "pad": (lambda x: nn.pad(x, (1, 1), mode="reflect"), lambda a: np.pad(a, [(0, 0)] * 7 + [(1, 1)], "reflect")),
    "take_along_axis": (
        lambda x: xnpy.take_along_axis(x, xnpy.argmax(x, axis=1, keepdims=True), axis=1),
        lambda a: a.max(1, keepdims=True),
    ),
}


@pytest.mark.parametrize("name", HIGHEST_RANK)
def test_functions_work_at_the_highest_rank(name):
    (ours, theirs), array = HIGHEST_RANK[name], np.arange(256.0).reshape((2,) * 8)
    np.testing.assert_allclose(ours(xnpy.asarray(array).mT).numpy(), theirs(array.swapaxes(-1, -2)))


def test_a_plugins_own_names_may_have_a_prefix():
    class Prefixed(NumpyBackend):
        cl_quantized_formats = my_unary_kinds = frozenset({"mine"})

        def cl_apply_causality_mask(self, dst, /, *, batch, queries, keys, offset=0):
            raise AssertionError

    assert xnpy.ones(1, device=Prefixed()).item() == 1


def test_a_flipped_view_is_exported_only_as_a_copy(tuned):
    x = xnpy.reshape(xnpy.arange(6.0, device=tuned), (2, 3))
    for flipped in (x[::-1], x[:, ::-2]):
        for options in ({}, {"copy": False}, {"max_version": (1, 0)}):
            with pytest.raises(xnpy.ExchangeError, match="negative strides"):
                flipped.__dlpack__(**options)
        assert xnpy.from_dlpack(flipped.__dlpack__(copy=True)).tolist() == np.asarray(flipped).tolist()
    assert xnpy.from_dlpack(x[:1][::-1].__dlpack__()).tolist() == [[0, 1, 2]]


@pytest.mark.parametrize("place", [(8, 0), (10, 0), (2, 99)])
def test_an_array_that_no_backend_can_share_is_copied_through_the_host(device, place):
    class Elsewhere:
        def __dlpack_device__(self):
            return place

        def __dlpack__(self, *, stream=None, max_version=None, dl_device=None, copy=None):
            assert (dl_device, stream) == ((1, 0), None)
            return np.arange(3.0).__dlpack__(max_version=max_version)

    x = xnpy.from_dlpack(Elsewhere(), device=device)
    assert x.device is device and x.tolist() == [0, 1, 2]
    for options in ({}, {"device": device, "copy": False}):
        with pytest.raises((xnpy.ExchangeError, xnpy.BackendUnavailableError)):
            xnpy.from_dlpack(Elsewhere(), **options)
