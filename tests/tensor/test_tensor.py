import copy
import math
import operator

import ml_dtypes
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import xnpy
from xnpy import Layout, Tensor, nn

DATA = np.random.default_rng(0).normal(size=(3, 4, 5)).astype(np.float32)


@pytest.fixture
def x(device):
    return xnpy.asarray(DATA, device=device)


def same(ours, theirs, tolerance=0.0):
    assert (ours.shape, ours.dtype.name) == (np.shape(theirs), np.asarray(theirs).dtype.name)
    assert_allclose(ours.numpy(), theirs, rtol=tolerance, atol=tolerance)


@pytest.mark.parametrize(
    ("data", "dtype"),
    [
        ([1.5, 2], "float32"),
        (3, "int64"),
        ([[True]], "bool"),
        ([], "float32"),
        (range(3), "int64"),
        (np.ones(2), "float64"),
        ([np.ones(2)], "float64"),
        (np.ones(2, ">f4"), "float32"),
        (np.uint8(3), "uint8"),
    ],
)
def test_asarray_picks_the_dtype(data, dtype):
    result = xnpy.asarray(data)
    assert (result.dtype.name, result.device.name) == (dtype, "cpu")
    assert_array_equal(result.numpy(), data)


@pytest.mark.parametrize(
    ("data", "dtype", "error"),
    [
        ([[1], [2, 3]], None, ValueError),
        (["a"], None, TypeError),
        ([1j], None, TypeError),
        ([2**70], None, TypeError),
        ([2**63], None, ValueError),
        ([300], xnpy.uint8, ValueError),
        (np.ones(2, np.complex64), None, TypeError),
        ([1], np.float32, TypeError),
        (None, None, TypeError),
    ],
)
def test_asarray_refuses(data, dtype, error):
    with pytest.raises(error, match="asarray: ") as caught:
        xnpy.asarray(data, dtype=dtype)
    assert isinstance(caught.value, xnpy.XnpyError)


def test_bfloat16_is_rounded_once_and_comes_back_as_ml_dtypes(device):
    result = xnpy.asarray([1 + 2.0**-8 + 2.0**-40], dtype=xnpy.bfloat16, device=device)
    assert result.numpy().dtype == ml_dtypes.bfloat16
    assert result.tolist() == [1 + 2.0**-7] == [result.item()]


def test_asarray_numpy_and_copy_always_copy(device):
    host = np.ones(3, np.float32)
    x = xnpy.asarray(host, device=device)
    copies = x.copy(), copy.copy(x), copy.deepcopy(x)
    host[:] = x.numpy()[:] = 5
    assert x.tolist() == [1, 1, 1]
    x += 1
    assert [each.tolist() for each in copies] == [[1, 1, 1]] * 3


def test_creation(device):
    same(xnpy.zeros((2, 0), device=device), np.zeros((2, 0), np.float32))
    same(xnpy.full(2, 7, device=device), np.full(2, 7))
    same(xnpy.ones_like(xnpy.empty((1, 2), dtype=xnpy.uint8, device=device)), np.ones((1, 2), np.uint8))
    same(xnpy.arange(5, -4, -3, device=device), np.arange(5, -4, -3))
    same(xnpy.arange(1, step=0.25, device=device), np.float32([0, 0.25, 0.5, 0.75]))
    same(xnpy.linspace(0, 1, 3, device=device), np.float32([0, 0.5, 1]))
    same(xnpy.eye(2, 3, k=1, device=device), np.eye(2, 3, 1, np.float32))
    assert xnpy.zeros_like(xnpy.ones(1, device=device)).device is device


def test_a_tensor_is_checked_against_its_storage(x):
    assert Tensor(x.storage, Layout((2,), (5,), 1)).tolist() == DATA.ravel()[[1, 6]].tolist()
    with pytest.raises(ValueError, match="within the storage's 60 elements"):
        Tensor(x.storage, Layout((61,)))


def test_scalars_are_not_rounded_to_a_half_type_first(device):
    x, scalar = xnpy.asarray([1.0, 3.0, 100.0, 255.0], dtype=xnpy.bfloat16, device=device), 1.003
    wide = np.float32([1, 3, 100, 255])
    for op in (operator.add, operator.sub, operator.mul, operator.truediv):
        assert_array_equal(op(x, scalar).numpy(), op(wide, scalar).astype(ml_dtypes.bfloat16))
        assert_array_equal(op(scalar, x).numpy(), op(scalar, wide).astype(ml_dtypes.bfloat16))
    assert (x < scalar).tolist() == [True, False, False, False]
    assert (np.float64(2) * x).dtype is xnpy.bfloat16


def test_scaling_keeps_the_sign_of_zero(device):
    assert np.signbit((xnpy.asarray([-0.0, 0.0], device=device) * 2).numpy()).tolist() == [True, False]


def test_integer_arithmetic(device):
    a, b = np.int32([7, -7, 7, -7, 5, -(2**31)]), np.int32([2, 2, -2, -2, 0, -1])
    x, y = xnpy.asarray(a, device=device), xnpy.asarray(b, device=device)
    with np.errstate(all="ignore"):
        for op in (operator.add, operator.sub, operator.mul, operator.floordiv, operator.mod):
            same(op(x, y), op(a, b))
            same(op(3, y), op(3, b))
        same(x**3, a**3)
    small = xnpy.asarray([0, 255], dtype=xnpy.uint8, device=device)
    assert ((small - 1).tolist(), (1 - small).tolist()) == ([255, 254], [1, 2])
    assert [(small < 300).tolist(), (small == -1).tolist(), xnpy.less(-1, small).tolist()] == [
        [True] * 2,
        [False] * 2,
        [True] * 2,
    ]


def test_logic(device):
    a, b = np.array([True, True, False, False]), np.array([True, False, True, False])
    x, y = xnpy.asarray(a, device=device), xnpy.asarray(b, device=device)
    for expression in (lambda p, q: p & ~q, lambda p, q: p | q, lambda p, q: p ^ q, lambda p, q: True ^ p):
        same(expression(x, y), expression(a, b))


@pytest.mark.parametrize(
    "name",
    [
        "abs",
        "negative",
        "positive",
        "sign",
        "square",
        "sqrt",
        "reciprocal",
        "exp",
        "log",
        "sin",
        "cos",
        "tanh",
        "floor",
        "ceil",
        "round",
        "isnan",
        "isinf",
        "isfinite",
    ],
)
def test_unary_functions(device, name):
    values = np.float32([-2.5, -1, 0, 0.5, 1.5, 7, np.nan, np.inf])
    with np.errstate(all="ignore"):
        same(getattr(xnpy, name)(xnpy.asarray(values, device=device)[::-1]), getattr(np, name)(values[::-1]), 1e-6)


def test_where_clip_and_triangles(x):
    same(xnpy.where(x > 0, x, -1), np.where(DATA > 0, DATA, -1))
    same(xnpy.where(x[0, 0] > 0, 2.0, x), np.where(DATA[0, 0] > 0, 2, DATA))
    same(xnpy.clip(x, -0.5, x[0]), np.clip(DATA, -0.5, DATA[0]))
    same(xnpy.tril(x, k=1), np.tril(DATA, 1))
    same(xnpy.triu(x), np.triu(DATA))


@pytest.mark.parametrize(
    ("expression", "error", "message"),
    [
        (lambda x: x + xnpy.astype(x, xnpy.float16), TypeError, "add: x2 must be float32 too .*astype"),
        (lambda x: xnpy.astype(x, xnpy.int32) * 0.5, TypeError, "astype"),
        (lambda x: xnpy.astype(x, xnpy.int32) / 2, TypeError, "astype"),
        (lambda x: xnpy.astype(x, xnpy.uint8) + 256, ValueError, "at most 255, got 256"),
        (lambda x: xnpy.exp(x > 0), TypeError, "exp: x must be float16"),
        (lambda x: x & x, TypeError, "bitwise_and: x must be bool"),
        (lambda x: x + DATA, TypeError, "asarray"),
        (lambda x: x + x[:, :3], ValueError, r"add: shapes must be broadcastable, got \(3, 4, 5\) and \(3, 3, 5\)"),
        (lambda x: x * x.to_device("cpu" if x.device.name == "numpy" else "numpy"), ValueError, "to_device"),
        (lambda x: x[0, :0, :3] @ x[0, :, :2], ValueError, "matmul: the shapes"),
        (lambda x: x[3], IndexError, "from -3 to 2, got 3"),
        (lambda x: x[0, 0, 0, 0], IndexError, "for 3 axes"),
        (lambda x: x[[0.5]], TypeError, "of integers or bools"),
        (lambda x: x[x], TypeError, "an index must be bool"),
        (lambda x: x[True], TypeError, "got bool"),
        (lambda x: x[::0], ValueError, "step"),
        (lambda x: bool(x), ValueError, "one element"),
        (lambda x: xnpy.reshape(x, (7, -1)), ValueError, "reshape: shape"),
        (lambda x: xnpy.reshape(x.mT, -1, copy=False), ValueError, "copy=False"),
        (lambda x: xnpy.permute_dims(x, (0, 1)), ValueError, "each axis"),
        (lambda x: xnpy.sum(x, axis=3), ValueError, "sum: axis"),
        (lambda x: xnpy.sum(x, axis=(0, -3)), ValueError, "repeats"),
        (lambda x: xnpy.max(x[:0], axis=0), ValueError, "max: x must be not empty"),
        (lambda x: xnpy.concat([x, x[0]]), ValueError, "concat: each array"),
        (lambda x: xnpy.as_strided(x, (61,), (1,)), ValueError, "within the storage"),
        (lambda x: xnpy.as_strided(x, (2,), (-1,)), ValueError, "within the storage"),
        (lambda x: operator.iadd(x[0], x), ValueError, "broadcastable"),
        (lambda x: operator.iadd(xnpy.broadcast_to(x[0], x.shape), x), ValueError, "its own position"),
        (lambda x: xnpy.take(x, x, axis=0), TypeError, "take: indices"),
        (lambda x: xnpy.take(x, xnpy.asarray([3], device=x.device), axis=0).numpy(), IndexError, "from -3 to 2, got 3"),
        (lambda x: xnpy.top_k(x, 6), ValueError, "top_k: k must be at most 5"),
        (lambda x: xnpy.rand_uniform(1, lo=1, up=1, device=x.device), ValueError, "a range that holds"),
        (lambda x: xnpy.zeros(2**50, device=x.device), MemoryError, "no room for"),
    ],
)
def test_bad_calls_get_a_clear_error_and_change_nothing(x, expression, error, message):
    with pytest.raises(error, match=message) as caught:
        expression(x)
    assert isinstance(caught.value, xnpy.XnpyError)
    same(x, DATA)


def test_overlapping_updates_give_numpys_result(x):
    host = DATA.copy()
    for array in (x, host):
        array[1:] += array[:-1]
        array[...] = array[::-1]
        array *= array[0]
        array[:, :, :4] -= array[:, :, :4].mT
        array[::2, None, 1] /= 3
        array[0, ::2] = 7
    same(x, host, 1e-6)


def test_views_share_memory_and_reshape_respects_strides(x):
    same(xnpy.reshape(x.mT, (5, -1)), DATA.swapaxes(1, 2).reshape(5, -1))
    windows = xnpy.as_strided(x[1], (3, 2), (1, 1), offset=1)
    xnpy.reshape(x, -1)[22] = 9
    assert windows.tolist()[0][1] == windows.tolist()[1][0] == 9
    assert xnpy.contiguous(x) is x


def test_joining_and_repeating(x):
    for expression in (
        lambda m, a: m.concat([a, a[:, ::-2], a[:, :0]], axis=1), lambda m, a: m.concat([a, a[0]], axis=None),
        lambda m, a: m.stack([a, a[::-1]], axis=-1), lambda m, a: m.repeat(a, 2, axis=1), lambda m,
        a: m.tile(a, (2, 1, 1, 3)),
        lambda m, a: m.moveaxis(a, (0, 1), (2, 0)), lambda m, a: m.flip(a, axis=(0, 2)),
        lambda m, a: m.squeeze(m.expand_dims(a, axis=-2), axis=2), lambda m, a: m.broadcast_arrays(a[:, :1], a[0])[0],
    ):  # fmt: skip
        same(expression(xnpy, x), expression(np, DATA))
    assert [part.tolist() for part in xnpy.unstack(x, axis=1)] == DATA.swapaxes(0, 1).tolist()


@pytest.mark.parametrize(
    ("lhs", "rhs"),
    [
        ((4,), (4,)),
        ((4,), (2, 4, 3)),
        ((2, 3, 4), (4,)),
        ((2, 3, 4), (4, 5)),
        ((3, 4), (2, 4, 5)),
        ((2, 1, 3, 4), (5, 4, 2)),
        ((2, 3, 4), (1, 1, 4, 2)),
        ((2, 3, 0), (2, 0, 4)),
        ((0, 3, 4), (4, 2)),
    ],
)
def test_matmul_broadcasts(device, lhs, rhs):
    a, b = (np.random.default_rng(len(shape)).integers(-4, 5, shape).astype(np.float32) for shape in (lhs, rhs))
    same(xnpy.asarray(a, device=device) @ xnpy.asarray(b, device=device), a @ b)


@pytest.mark.parametrize("name", ["sum", "mean", "max", "min", "var", "std", "any", "all"])
@pytest.mark.parametrize("axis", [None, 0, -1, (0, 2), (2, 1), ()])
def test_reductions(x, name, axis):
    for keepdims in (False, True):
        ours = getattr(xnpy, name)(xnpy.maximum(x, 0).mT, axis=axis, keepdims=keepdims)
        same(ours, getattr(np, name)(np.maximum(DATA, 0).swapaxes(1, 2), axis=axis, keepdims=keepdims), 1e-5)


def test_a_half_sum_over_separate_axes_is_rounded_once(device):
    assert xnpy.sum(xnpy.ones((3, 1, 257), dtype=xnpy.bfloat16, device=device), axis=(0, 2)).tolist() == [772]


@pytest.mark.parametrize("order", [(0, 2, 1), (1, 2, 0), (2, 0, 1), (2, 1, 0)])
@pytest.mark.parametrize("keepdims", [False, True])
def test_a_permuted_operand_is_reduced_where_it_lies(x, order, keepdims):
    view, data = xnpy.permute_dims(x, order), DATA.transpose(order)
    for name, axis in (("max", 0), ("min", (2, 0)), ("mean", (1, 2)), ("sum", None), ("argmax", 1), ("argmin", None)):
        result = getattr(xnpy, name)(view, axis=axis, keepdims=keepdims)
        same(result, getattr(np, name)(data, axis=axis, keepdims=keepdims), 1e-5)
        assert result.layout.is_contiguous
    with xnpy.profile() as profile:
        xnpy.sum(view)
    assert "copy" not in str(profile)


def test_positions_scans_and_top_k(x):
    same(xnpy.argmax(x.mT), DATA.swapaxes(1, 2).argmax())
    same(xnpy.argmin(x, axis=1, keepdims=True), DATA.argmin(axis=1, keepdims=True))
    same(xnpy.sum(x > 0), (DATA > 0).sum())
    same(xnpy.cumulative_sum(x, axis=1), DATA.cumsum(axis=1), 1e-6)
    assert xnpy.cumulative_sum(x[0, 0] == x[0, 0], include_initial=True).tolist() == [0, 1, 2, 3, 4, 5]
    values, indices = xnpy.top_k(x, 2, axis=1)
    same(indices, np.argsort(-DATA, axis=1)[:, :2])
    same(values, -np.sort(-DATA, axis=1)[:, :2])
    assert xnpy.any(x[:0]).item() is False and xnpy.all(x[:0]).item() is True and math.isnan(xnpy.mean(x[:0]))


def test_take_with_strided_ids_of_any_rank(x):
    ids = np.array([[0, 9, -1, 9], [2, 9, 1, 9]], np.int32)
    same(xnpy.take(x, xnpy.asarray(ids, device=x.device)[:, ::2], axis=1), DATA.take(ids[:, ::2], axis=1))
    along = np.array([[[4, 0]]])
    same(xnpy.take_along_axis(x, xnpy.asarray(along, device=x.device)), np.take_along_axis(DATA, along, -1))


def test_scatters_write_through_views_and_broadcast_their_ids(x):
    host, ids = DATA.copy(), xnpy.asarray([2, 0, 2], device=x.device)
    xnpy.scatter_set(x[0].T, ids[:2, None], x[0].T[1:3], axis=0)
    host[0].T[[2, 0]] = host[0].T[1:3].copy()
    xnpy.scatter_add(x[1], ids, x[2, :, :3], axis=1)
    np.add.at(host[1], (slice(None), [2, 0, 2]), host[2, :, :3])
    xnpy.index_add(x, ids, x)
    np.add.at(host, [2, 0, 2], host.copy())
    same(x, host, 1e-6)


def test_random_streams_are_the_same_everywhere(device):
    whole = xnpy.rand_uniform(10, seed=3).numpy()
    same(xnpy.rand_uniform((2, 3), seed=3, offset=xnpy.asarray(4, device=device)), whole[4:].reshape(2, 3))
    normal = xnpy.randn(20_000, mean=2, std=3, seed=1, device=device).numpy()
    assert (round(normal.mean()), round(normal.std())) == (2, 3)


def test_python_protocols(x):
    assert (len(x), [row.shape for row in x], float(x[1, 2, 3])) == (3, [(4, 5)] * 3, DATA[1, 2, 3])
    assert_array_equal(np.asarray(x), DATA)
    assert x not in (None, "x")
    assert repr(xnpy.asarray([1.5], dtype=xnpy.bfloat16)) == "Tensor([1.5], dtype=bfloat16, device=cpu)"


def test_asarray_copies_as_asked(x):
    assert xnpy.asarray(x).storage is xnpy.asarray(x, copy=False).storage is x.storage
    xnpy.asarray(x, device=x.device, copy=True)[...] = 0
    assert_array_equal(x.numpy(), DATA)
    for needs_a_copy, dtype in ((DATA, None), (x, xnpy.float16)):
        with pytest.raises(ValueError, match="copy must be"):
            xnpy.asarray(needs_a_copy, dtype=dtype, copy=False)


def test_astype_can_change_the_device(x):
    moved = xnpy.astype(x, xnpy.float16, device="numpy")
    assert moved.device is xnpy.backend("numpy")
    assert_array_equal(moved.numpy(), DATA.astype(np.float16), strict=True)


def test_a_bfloat16_scalar_is_a_number(x):
    half = ml_dtypes.bfloat16(0.5)
    assert_array_equal((x * half + xnpy.full(1, half, device=x.device)).numpy(), DATA * 0.5 + 0.5)
    with pytest.raises(TypeError, match="astype"):
        xnpy.arange(2) * half


def test_a_range_that_the_host_cannot_hold_is_out_of_memory():
    for make in (lambda: xnpy.arange(2**61), lambda: xnpy.arange(1e30), lambda: xnpy.linspace(0, 1, 2**58)):
        with pytest.raises(xnpy.OutOfMemoryError, match="no room"):
            make()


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


def test_the_repr_of_a_large_tensor_reads_back_only_its_corners(device, monkeypatch):
    x, read, to_numpy = xnpy.reshape(xnpy.arange(10**6, device=device), (2, -1)), [], device.to_numpy
    monkeypatch.setitem(vars(device), "to_numpy", lambda storage: read.append(storage.length) or to_numpy(storage))
    assert "".join(repr(x).split()) == (
        "Tensor([[0,1,2,...,499997,499998,499999],[500000,500001,500002,...,999997,999998,999999]],"
        f"shape=(2,500000),dtype=int64,device={device.name})"
    )
    assert read == [14]
