"""The composed functions of a math library, against NumPy in a wider type, over the whole range of each dtype."""

import numpy as np
import pytest

import xnpy
from xnpy.conformance.data import edge_values
from xnpy.conformance.tolerance import round_to

DTYPES = pytest.mark.parametrize("dtype", [xnpy.float16, xnpy.bfloat16, xnpy.float32, xnpy.float64], ids=str)
UNARY = ["expm1", "log1p", "log2", "log10", "tan", "asin", "acos", "atan", "sinh", "cosh", "asinh", "acosh", "atanh"]
MOST_ULPS = 6


def samples(dtype, seed):
    random, info = np.random.default_rng(seed), xnpy.finfo(dtype)
    sizes = [2 ** random.uniform(np.log2(info.smallest_normal), np.log2(info.max), 2000), random.uniform(0, 4, 2000)]
    sizes += [
        1 + random.choice([1, -1], 500) * 2 ** random.uniform(-dtype.precision, 0, 500),
        np.log(info.max) + random.uniform(-1, 1, 200),
    ]
    values = np.concatenate(sizes)
    return round_to(random.permutation(values) * random.choice([1, -1], values.size), dtype)


def every_pair(dtype):
    edges = round_to(np.array([*edge_values(dtype), 3, -3, 0.1]), dtype)
    first, second = np.meshgrid(edges, edges)
    return np.concatenate([first.ravel(), samples(dtype, 0)]), np.concatenate([second.ravel(), samples(dtype, 1)])


def run(name, device, dtype, *arrays):
    result = getattr(xnpy, name)(*(xnpy.asarray(each, dtype=dtype, device=device) for each in arrays))
    return result.numpy().astype(np.float64)


def assert_within(ulps, found, exact, dtype, floor=0.0):
    """Special values and the signs of zeros must match. `floor` is the least size that an error is measured against."""
    info, rounded = xnpy.finfo(dtype.compute), round_to(exact.astype(np.float64), dtype)
    slack = ulps * np.maximum(np.maximum(np.abs(exact), floor) * info.eps, info.smallest_normal * info.eps)
    low, high = (round_to((exact + side * slack).astype(np.float64), dtype) for side in (-1, 1))
    is_right = (found == rounded) | ((low <= found) & (found <= high)) | (np.isnan(found) & np.isnan(rounded))
    is_right &= (exact != 0) | (np.asarray(floor) > 0) | ((found == 0) & (np.signbit(found) == np.signbit(exact)))
    assert is_right.all(), (np.flatnonzero(~is_right)[:5], found[~is_right][:5], rounded[~is_right][:5])


@DTYPES
@pytest.mark.parametrize("name", UNARY)
@np.errstate(all="ignore")
def test_functions_of_one_operand(device, name, dtype):
    # A value's neighbours may decide which code computes its vector, so the edges also come in runs.
    edges = round_to(np.array(edge_values(dtype)), dtype)
    x = np.concatenate([np.repeat(edges, 128), edges, samples(dtype, 0)])
    assert_within(MOST_ULPS, run(name, device, dtype, x), getattr(np, name)(x.astype(np.longdouble)), dtype)


@DTYPES
@pytest.mark.parametrize("name", ["sin", "tanh", "sqrt", "floor", "ceil", "round", "trunc"])
def test_zeros_keep_their_signs(device, name, dtype):
    zeros = np.tile([0.0, -0.0], 50)
    assert run(name, device, dtype, zeros).tobytes() == zeros.tobytes()


@DTYPES
@pytest.mark.parametrize("name", ["atan2", "hypot", "pow", "logaddexp"])
@np.errstate(all="ignore")
def test_functions_of_two_operands(device, name, dtype):
    x, y = every_pair(dtype)
    exact = getattr(np, name)(x.astype(np.longdouble), y.astype(np.longdouble))
    # Its two terms may cancel.
    assert_within(MOST_ULPS, run(name, device, dtype, x, y), exact, dtype, floor=float(name == "logaddexp"))


@DTYPES
@np.errstate(all="ignore")
def test_exact_functions(device, dtype):
    x, y = every_pair(dtype)
    assert_within(0, run("trunc", device, dtype, x), np.trunc(x), dtype)
    assert_within(0, run("remainder", device, dtype, x, y), np.remainder(x, y), dtype)
    x, y = (each[~np.isnan(y)] for each in (x, y))
    assert_within(0, run("copysign", device, dtype, x, y), np.copysign(x, y), dtype)
    assert np.array_equal(run("signbit", device, dtype, y), np.signbit(y))


@DTYPES
@np.errstate(all="ignore")
def test_nextafter_gives_the_neighbour(device, dtype):
    x, y = every_pair(dtype)
    if dtype.is_half:
        x = np.arange(1 << 16, dtype=np.uint16).view(dtype.numpy).astype(np.float64).repeat(2)
        y = np.tile([np.inf, -np.inf], 1 << 16)
    wanted = np.where(x == y, y, np.nextafter(x.astype(dtype.numpy), y.astype(dtype.numpy)).astype(np.float64))
    assert_within(0, run("nextafter", device, dtype, x, y), wanted, dtype)


@DTYPES
@np.errstate(all="ignore")
def test_floor_divide_is_pythons_but_for_the_standards_infinities(device, dtype):
    x, y = every_pair(dtype)
    wanted = np.where(np.isinf(x) | np.isinf(y), x / y, np.floor_divide(x, y))
    found, is_small = run("floor_divide", device, dtype, x, y), np.abs(wanted) < 2**21
    assert_within(0, found[is_small], wanted[is_small], dtype)
    assert_within(2, found, wanted, dtype)


@pytest.mark.parametrize("dtype", [xnpy.float32, xnpy.float64], ids=str)
def test_whole_powers_and_their_logarithms_are_exact(device, dtype):
    for base, name, counts in ((2.0, "log2", np.arange(-140, 128.0)), (10.0, "log10", np.arange(-37, 39.0))):
        assert np.array_equal(run(name, device, dtype, base**counts), counts)
    counts = np.arange(11.0)
    for base in (2, -3, 10):
        assert (base ** xnpy.asarray(counts, dtype=dtype, device=device)).tolist() == (base**counts).tolist()


def test_a_negative_power_of_an_integer_is_truncated(device):
    bases, exponents = xnpy.asarray([[-2], [-1], [0], [1]], device=device), xnpy.asarray([-2, -1, 0, 65], device=device)
    assert (bases**exponents).tolist() == [[0, 0, 1, 0], [1, -1, 1, -1], [0, 0, 1, 0], [1, 1, 1, 1]]
