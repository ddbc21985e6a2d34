"""What is particular to uint64, the narrow integers and float8 in the array functions."""

import math
import operator
import pickle

import numpy as np
import pytest

import xnpy
from xnpy import nn
from xnpy.backends.numpy import NumpyBackend
from xnpy.core.dtypes import REQUIRED

FLOAT8S = [xnpy.float8_e4m3fn, xnpy.float8_e5m2]
TOP = 2**64 - 1


def every_value(dtype):
    return np.arange(256, dtype=np.uint8).view(dtype.numpy)


def test_python_integers_reach_the_top_of_uint64(device):
    x = xnpy.asarray([TOP, 2**63, 1], dtype=xnpy.uint64, device=device)
    assert x.tolist() == [TOP, 2**63, 1] and str(TOP) in repr(x)
    assert xnpy.full_like(x, TOP).tolist() == [TOP] * 3
    assert ((x + TOP).tolist(), (x - TOP).tolist()) == ([TOP - 1, 2**63 - 1, 0], [0, 2**63 + 1, 2])
    assert ((x * TOP).tolist(), (TOP - x).tolist()) == ([1, 2**63, TOP], [0, 2**63 - 1, TOP - 1])
    assert ((x // 2**63).tolist(), (x % (TOP - 1)).tolist()) == ([1, 1, 0], [1, 2**63, 1])
    assert (x > 2**63).tolist() == (x == TOP).tolist() == [True, False, False]
    assert (x > -1).tolist() == (x < 2**64).tolist() == [True] * 3
    assert xnpy.arange(TOP - 1, 2**64, dtype=xnpy.uint64, device=device).tolist() == [TOP - 1, TOP]
    assert xnpy.arange(TOP, 0, -(2**63), dtype=xnpy.uint64, device=device).tolist() == [TOP, 2**63 - 1]
    for beyond in (2**64, -1):
        for use in (x.__add__, lambda n: xnpy.full_like(x, n), lambda n: xnpy.arange(n, n + 1, dtype=xnpy.uint64)):
            with pytest.raises(xnpy.ArgumentError):
                use(beyond)


@pytest.mark.parametrize("bad", [2**63, TOP])
def test_a_large_uint64_id_is_reported_as_it_is(device, bad):
    with pytest.raises(IndexError, match=f"got {bad}"):
        xnpy.take(xnpy.ones(3, device=device), xnpy.asarray([bad], dtype=xnpy.uint64, device=device)).numpy()


@pytest.mark.parametrize("replayed", [False, True])
@pytest.mark.parametrize("op", ["rope", "rope_and_cache", "attention"])
def test_a_large_uint64_position_is_reported_as_it_is(op, replayed):
    x, table = xnpy.ones((1, 1, 1, 4)), xnpy.ones((1, 2))
    step = {
        "rope": lambda at: nn.rope(x, table, table, pos=at),
        "rope_and_cache": lambda at: nn.rope_and_cache(x, x, x, table, table, x.copy(), x.copy(), pos=at),
        "attention": lambda at: nn.attention(x, x, x, kv_len=at),
    }[op]
    step = xnpy.capture(step, xnpy.zeros(1, dtype=xnpy.uint64)) if replayed else step
    with pytest.raises(IndexError, match=f"{op}: .* got {TOP}"):
        step(xnpy.asarray([TOP], dtype=xnpy.uint64)).numpy()


@pytest.mark.parametrize("name", ["bool", "int8", "uint8", "int16", "uint16", "uint32", "uint64"])
def test_sums_have_numpys_dtype(device, name):
    array = np.array([[2**63 + 250, 7], [2**62 + 200, 9]], np.uint64).astype(name)
    x = xnpy.asarray(array, device=device)
    for got, wanted in (xnpy.sum(x), array.sum()), (xnpy.cumulative_sum(x, axis=0), array.cumsum(axis=0)):
        assert (got.dtype.name, got.tolist()) == (wanted.dtype.name, wanted.tolist())


def test_without_uint64_unsigned_sums_are_int64():
    class Few(NumpyBackend):
        dtypes = REQUIRED

    x = xnpy.full(3, 255, dtype=xnpy.uint8, device=Few())
    assert xnpy.sum(x).dtype is xnpy.cumulative_sum(x).dtype is xnpy.int64 and xnpy.sum(x).item() == 765


@pytest.mark.parametrize(
    ("dtype", "largest", "infinity"), [(xnpy.float8_e4m3fn, 448, math.nan), (xnpy.float8_e5m2, 57344, math.inf)]
)
def test_every_way_into_float8_saturates_finite_values_alone(device, dtype, largest, infinity):
    values, wanted = [1e300, -1e6, math.inf, math.nan, 0.3], [largest, -largest, infinity, math.nan, 0.3125]
    written = xnpy.zeros(5, dtype=dtype, device=device)
    for i, value in enumerate(values):
        written[i] = value
    for x in (
        written,
        xnpy.asarray(values, dtype=dtype, device=device),
        xnpy.astype(xnpy.asarray(values, dtype=xnpy.float64, device=device), dtype),
        xnpy.stack([xnpy.full((), value, dtype=dtype, device=device) for value in values]),
    ):
        np.testing.assert_array_equal(x.tolist(), wanted)


@pytest.mark.parametrize("dtype", FLOAT8S)
def test_casts_within_float8s_range_are_pytorchs(torch, device, dtype):
    theirs = getattr(torch, dtype.name)
    halves = torch.arange(2**16, dtype=torch.int32).to(torch.uint16).view(torch.float16)
    halves = halves[halves.abs() <= torch.finfo(theirs).max]
    got = xnpy.astype(xnpy.asarray(halves.numpy(), device=device), dtype).numpy()
    assert got.tobytes() == halves.to(theirs).view(torch.uint8).numpy().tobytes()


@pytest.mark.parametrize("dtype", FLOAT8S)
def test_float8_moves_with_its_bits(device, dtype):
    array = every_value(dtype).reshape(16, 16)
    x, ids = xnpy.asarray(array, device=device), xnpy.asarray([-1, 7], dtype=xnpy.int8, device=device)
    for got, wanted in (
        (xnpy.concat([x.T, xnpy.flip(x)]), np.concatenate([array.T, array[::-1, ::-1]])),
        (xnpy.take(x, ids, axis=1), array[:, [-1, 7]]),
        (xnpy.tril(x), np.tril(array)),
        (pickle.loads(pickle.dumps(x)), array),
        (xnpy.capture(lambda x: xnpy.contiguous(x.T), x)(x), array.T),
    ):
        assert got.dtype is dtype and got.numpy().tobytes() == wanted.tobytes()
    assert repr(x[4, :1]).startswith(f"Tensor([2.], dtype={dtype}") and x[4, 0].item() == 2.0


@pytest.mark.parametrize("dtype", FLOAT8S)
def test_float8_has_no_arithmetic(dtype):
    x = xnpy.ones((2, 2), dtype=dtype, device="numpy")
    names = [
        "exp",
        "abs",
        "sum",
        "mean",
        "max",
        "argmin",
        "var",
        "any",
        "all",
        "isnan",
        "isinf",
        "isfinite",
        "floor",
        "clip",
    ]
    calls = {name: lambda name=name: getattr(xnpy, name)(x) for name in names}
    calls |= {name: lambda name=name: getattr(xnpy, name)(x, x) for name in ("add", "maximum", "equal", "matmul")}
    calls |= {name: lambda name=name: getattr(xnpy, name)(x, 1) for name in ("multiply", "less", "pow", "top_k")}
    calls |= {"cumulative_sum": lambda: xnpy.cumulative_sum(x[0]), "subtract": lambda: operator.isub(x, 1)}
    calls |= {"softmax": lambda: nn.softmax(x), "randn": lambda: xnpy.randn(2, dtype=dtype)}
    for name, call in calls.items():
        with pytest.raises(xnpy.DTypeError, match=f"^{name}: .* got {dtype}"):
            call()
