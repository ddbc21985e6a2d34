"""The array API standard, against its strict reference implementation on seeded arguments."""

import itertools
import operator

import numpy as np
import pytest
from drawn import array_of, assert_equal, scattered, shape_of, without_the_host

import xnpy
from xnpy import float32, float64

strict = pytest.importorskip("array_api_strict")

FLOATS = (float32, float64)
INTEGERS = tuple(xnpy.DType[name] for name in ("int8", "int32", "int64", "uint8", "uint16", "uint64"))
NUMBERS = FLOATS + INTEGERS
ALL = (*NUMBERS, xnpy.bool)
EXTENSIONS_AND_COMPLEX = {"linalg", "fft", "complex64", "complex128"}


@pytest.fixture(autouse=True)
def _revision():
    with strict.ArrayAPIStrictFlags(api_version=xnpy.__array_api_version__), np.errstate(all="ignore"):
        yield


def compare(device, random, function, *arrays, tolerance=1e-5):
    """`function` takes a namespace and its arrays."""
    expected = function(strict, *map(strict.asarray, arrays))
    tensors = [scattered(random, each, device) for each in arrays]
    found = without_the_host(device, lambda: function(xnpy, *tensors))
    assert_equal(found, expected, tolerance, about=arrays)
    assert {each.device.name for each in (found if isinstance(found, tuple | list) else [found])} <= {device.name}


def test_every_name_is_there():
    later = {"broadcast_shapes", "isin"}
    own = {name for name in strict.__all__ if "strict" in name.lower() or name in ("Device", "__version__")}
    assert set(strict.__all__) - set(xnpy.__all__) - own - later <= EXTENSIONS_AND_COMPLEX
    assert xnpy.ones(1).__array_namespace__() is xnpy.ones(1).__array_namespace__(api_version="2023.12") is xnpy
    with pytest.raises(ValueError, match="api_version"):
        xnpy.ones(1).__array_namespace__(api_version="2020.10")


ELEMENTWISE = [
    *itertools.product(["abs", "sign", "negative", "trunc", "isinf", "round", "real", "conj"], [1], [NUMBERS]),
    *itertools.product(["add", "multiply", "maximum", "less", "equal", "floor_divide", "remainder"], [2], [NUMBERS]),
    *itertools.product(["bitwise_and", "bitwise_or", "bitwise_xor"], [2], [(*INTEGERS, xnpy.bool)]),
    ("bitwise_invert", 1, (*INTEGERS, xnpy.bool)),
    *itertools.product(["atan2", "copysign", "hypot", "logaddexp", "nextafter", "pow", "divide"], [2], [FLOATS]),
]  # fmt: skip


@pytest.mark.parametrize(("name", "count", "dtypes"), ELEMENTWISE, ids=[each[0] for each in ELEMENTWISE])
def test_elementwise_functions_broadcast_and_promote(device, name, count, dtypes):
    random = np.random.default_rng(0)
    for first in dtypes * 2:
        second = xnpy.int8 if first is xnpy.uint8 else float32 if first is float64 else first
        shape = shape_of(random)
        shapes = shape, tuple(random.choice([1, extent]) for extent in shape[random.integers(0, 2) :])
        arrays = [
            array_of(random, *each, edges=0 if first.is_float else 0.3)
            for each in zip(shapes, (first, second), strict=True)
        ]
        compare(device, random, lambda xp, *given: getattr(xp, name)(*given), *arrays[:count])


@pytest.mark.parametrize("name", ["and", "or", "xor", "lshift", "rshift", "pow", "floordiv", "mod"])
def test_operators_take_scalars_on_either_side_and_work_in_place(device, name):
    random, plain, in_place = (
        np.random.default_rng(1),
        getattr(operator, f"__{name}__"),
        getattr(operator, f"__i{name}__"),
    )
    for dtype in (xnpy.int32, xnpy.uint8, *FLOATS[: name in ("pow", "floordiv", "mod")]):
        x, y = np.abs(array_of(random, (2, 3, 5), dtype))
        compare(device, random, lambda xp, x, y: [plain(x, y), plain(x, 3), plain(5, y)], x, y)
        compare(device, random, lambda xp, x, y: in_place(in_place(xp.asarray(x, copy=True), y), 2), x, y)


def axes_of(random, rank):
    axes = tuple(random.permutation(rank)[: random.integers(0, rank + 1)].tolist())
    return None if random.random() < 0.2 else axes[0] - rank if len(axes) == 1 else axes


@pytest.mark.parametrize("name", ["prod", "count_nonzero", "sum", "any", "all"])
def test_reductions(device, name):
    random = np.random.default_rng(2)
    for dtype in NUMBERS * 4:
        x = array_of(random, shape_of(random), dtype)
        options = {"axis": axes_of(random, x.ndim), "keepdims": bool(random.integers(2))}
        compare(
            device,
            random,
            lambda xp, x, options=options: getattr(xp, name)(x, **options),
            x / 2 if dtype.is_float else x,
            tolerance=1e-4,
        )


@pytest.mark.parametrize("shape", [(63,), (64,), (3, 71), (2, 5003), (9, 70), (1030, 3)])
def test_long_products(device, shape):
    random = np.random.default_rng(3)
    for x in (random.uniform(0.9, 1.1, shape).astype(np.float32), random.integers(-9, 9, shape).astype(np.int8) | 1):
        compare(device, random, lambda xp, x: [xp.prod(x, axis=0), xp.prod(x, axis=-1), xp.prod(x)], x, tolerance=1e-4)


def test_a_half_product_is_rounded_once(device):
    x = xnpy.asarray([[300.0, 300.0, 1 / 256, 1 / 256] * 2], dtype=xnpy.float16, device=device)
    assert xnpy.prod(x, axis=1).tolist() == [np.float16((300 / 256) ** 4)]


ALONG_AN_AXIS = {
    "cumulative_prod": lambda xp, x, axis, n: xp.cumulative_prod(x, axis=axis, include_initial=n > 1),
    "diff": lambda xp, x, axis, n: [xp.diff(x, axis=axis, n=n), xp.diff(x, axis=axis, n=n, prepend=x, append=x)],
    "roll": lambda xp, x, axis, n: [xp.roll(x, n - 7), xp.roll(x, n, axis=axis), xp.roll(x, (n, -9), axis=(axis, 0))],
    "vecdot": lambda xp, x, axis, n: xp.vecdot(x, xp.flip(x), axis=axis),
    "tensordot": lambda xp, x, axis, n: xp.tensordot(x, x, axes=([axis], [axis])),
    "matmul": lambda xp, x, axis, n: [x @ x.mT, x[..., None, :] @ x[..., None]] if x.ndim > 1 else x @ x,
    "nonzero": lambda xp, x, axis, n: xp.nonzero(x),
    "meshgrid": lambda xp, x, axis, n: xp.meshgrid(
        *(xp.reshape(x, (-1,))[i::7] for i in range(min(n, x.size))), indexing="xy" if axis % 2 else "ij"
    ),
}


@pytest.mark.parametrize("name", ALONG_AN_AXIS)
def test_functions_of_an_axis(device, name):
    random = np.random.default_rng(4)
    for dtype in NUMBERS * 4:
        x = array_of(random, shape_of(random, 1, least=name == "meshgrid"), dtype)
        axis, n = int(random.integers(-x.ndim, 0)), int(random.integers(0, 4))
        compare(device, random, lambda xp, x, axis=axis, n=n: ALONG_AN_AXIS[name](xp, x, axis, n), x, tolerance=1e-4)


def test_a_large_product_of_integers_is_done_in_pieces(device):
    random = np.random.default_rng(5)
    for shapes in (((70, 300), (300, 210)), ((1, 70_000), (70_000, 70))):
        compare(
            device,
            random,
            lambda xp, x, y: x @ y,
            *(random.integers(-99, 99, each).astype(np.int16) for each in shapes),
        )


@pytest.mark.parametrize("dtype", ALL, ids=str)
def test_unique_and_searchsorted(device, dtype):
    random = np.random.default_rng(6)
    for _ in range(6):
        x = array_of(random, shape_of(random), dtype, edges=0.6)
        wanted = np.unique(x, return_index=True, return_inverse=True, return_counts=True, equal_nan=False)
        tensor = scattered(random, x, device)
        found = without_the_host(device, lambda tensor=tensor: xnpy.unique_all(tensor))
        assert_equal([found.values, found.indices, found.inverse_indices, found.counts], list(wanted))
        assert_equal([xnpy.unique_values(tensor), *xnpy.unique_inverse(tensor)], [wanted[0], wanted[0], wanted[2]])
        assert_equal(xnpy.unique_counts(tensor).counts, wanted[3])
        table = array_of(random, (random.integers(0, 40),), dtype, edges=0.6)
        for side in ("left", "right"):
            entries = scattered(random, table, device)
            places = xnpy.searchsorted(entries, tensor, side=side, sorter=xnpy.argsort(entries))
            assert_equal(places, np.searchsorted(np.sort(table), x, side))


def test_repeat_by_a_tensor(device):
    random = np.random.default_rng(7)
    for dtype in (xnpy.uint8, xnpy.int64) * 8:
        x = array_of(random, shape_of(random, 1), float32)
        counts = np.abs(array_of(random, (random.choice([1, x.shape[-1]]),), dtype))
        compare(device, random, lambda xp, x, counts: xp.repeat(x, counts, axis=-1), x, counts)
    for counts in ([2, -1], [2**62] * 5):
        with pytest.raises(xnpy.ArgumentError, match="repeats must be at least 0"):
            xnpy.repeat(xnpy.ones(len(counts), device=device), xnpy.asarray(counts, device=device))


def test_dtypes_are_described_as_the_reference_describes_them():
    names = xnpy.__array_namespace_info__().dtypes()
    assert names.keys() == strict.__array_namespace_info__().dtypes().keys() - EXTENSIONS_AND_COMPLEX
    for name, dtype in names.items():
        theirs = getattr(strict, name)
        for kind in (
            "bool",
            "signed integer",
            "unsigned integer",
            "integral",
            "real floating",
            "complex floating",
            "numeric",
        ):
            assert xnpy.isdtype(dtype, kind) == strict.isdtype(theirs, kind)
        if dtype is not xnpy.bool:
            ours, wanted = (
                xp.finfo(each) if dtype.is_float else xp.iinfo(each) for xp, each in ((xnpy, dtype), (strict, theirs))
            )
            assert ours._asdict() == vars(wanted) | {"dtype": dtype}
        for other in names:
            assert xnpy.can_cast(dtype, names[other]) == strict.can_cast(theirs, getattr(strict, other))
    assert xnpy.finfo(xnpy.bfloat16)[:3] == (16, 2**-7, 255 * 2.0**120)
    assert xnpy.result_type(xnpy.uint8, xnpy.ones(1, dtype=xnpy.int8), 3) is xnpy.int16
    for arguments in ((xnpy.int8, 0.5), (xnpy.int8, float32), (xnpy.float16, float32), ("float32",)):
        with pytest.raises(xnpy.DTypeError):
            xnpy.result_type(*arguments)


def test_the_namespace_lists_its_devices(device):
    info = xnpy.__array_namespace_info__()
    assert device in info.devices() and info.default_device() == "cpu"
    assert info.default_dtypes(device=device)["real floating"] is xnpy.ones(1, device=device).dtype
    assert info.dtypes(device=device, kind=("bool", float64)) == {"bool": xnpy.bool, "float64": float64}
    assert xnpy.ones((1,) * info.capabilities()["max dimensions"]).size == 1


def test_where_takes_two_scalars(device):
    condition = xnpy.asarray([True, False], device=device)
    assert_equal(xnpy.where(condition, 0.0, -1e9), np.float32([0, -1e9]))
    assert_equal(xnpy.where(condition, 1, 0.5), np.float32([1, 0.5]))
    assert_equal(
        [xnpy.where(condition, 1, 7), xnpy.where(condition, False, True)], [np.array([1, 7]), np.array([False, True])]
    )


def test_an_integer_of_rank_0_is_an_index(device):
    three = xnpy.asarray(3, device=device)
    assert ("abcd"[three], complex(three)) == ("d", 3)
    for other in (three[None], three > 0, three.astype(float32)):
        with pytest.raises(TypeError, match="an integer of rank 0"):
            operator.index(other)
