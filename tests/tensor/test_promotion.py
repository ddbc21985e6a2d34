"""Which dtypes meet in one function, and what comes of it. NumPy is the judge wherever the standard has a rule."""

import itertools
import operator

import numpy as np
import pytest

import xnpy
from xnpy import DType
from xnpy.core.dtypes import INTEGERS
from xnpy.tensor.promotion import promoted

MIXES = [("int8", "uint8"), ("uint32", "int16"), ("uint64", "uint16"), ("int32", "int64"), ("float32", "float64")]
REFUSED = [("uint64", "int8"), ("int32", "float32"), ("float16", "float32"), ("bfloat16", "float16"), ("bool", "uint8")]


def ends(name):
    if name.startswith("float"):
        return np.array([0.1, -3.3, 1e20, 7], name)
    return np.array([np.iinfo(name).min, np.iinfo(name).max, 3, 7], name)


def assert_same(got, wanted):
    assert (got.dtype.name, got.tolist()) == (wanted.dtype.name, wanted.tolist())


def test_the_table_is_the_standards():
    for a, b in itertools.product(DType, DType):
        both_integers = {a, b} <= INTEGERS and np.result_type(a.numpy, b.numpy).kind != "f"
        has_rule = a is b or both_integers or {a, b} == {xnpy.float32, xnpy.float64}
        assert promoted(a, b) is (DType.from_numpy(np.result_type(a.numpy, b.numpy)) if has_rule else None)


@pytest.mark.parametrize("names", [*MIXES, *(pair[::-1] for pair in MIXES)])
def test_functions_of_two_tensors_promote(device, names):
    a, b = ends(names[0]), ends(names[1])[::-1]
    x, y = (xnpy.asarray(each, device=device) for each in (a, b))
    for name in ("add", "subtract", "multiply", "maximum", "less", "equal"):
        assert_same(getattr(xnpy, name)(x[:, None], y), getattr(np, name)(a[:, None], b))
    assert_same(xnpy.where(x < y, x, y), np.where(a < b, a, b))
    assert_same(xnpy.concat([x, y, x]), np.concatenate([a, b, a]))
    assert_same(xnpy.stack([x, y]), np.stack([a, b]))
    for function in (operator.truediv, operator.matmul) if x.dtype.is_float else (operator.floordiv, operator.mod):
        assert_same(function(x[2:, None], y[None, :2]), function(a[2:, None], b[None, :2]))


@pytest.mark.parametrize("names", [*REFUSED, *(pair[::-1] for pair in REFUSED)])
def test_other_mixes_are_refused(names):
    x, y = (xnpy.ones((2, 2), dtype=DType[name], device="numpy") for name in names)
    for function in (xnpy.maximum, xnpy.equal, lambda x, y: xnpy.where(x == x, x, y), lambda *xs: xnpy.concat(xs)):
        with pytest.raises(xnpy.DTypeError, match=f"{names[0]} too .* got {names[1]}"):
            function(x, y)
    with pytest.raises(xnpy.DTypeError, match=f"{names[0]} too"):
        x[...] = y


def _scatter(function):
    return lambda x, y: function(x, xnpy.asarray([0, 1], device=x.device), y)


WRITES = [
    operator.iadd, operator.imul, lambda x, y: operator.setitem(x, ..., y), lambda x, y: xnpy.clip(x, y),
    _scatter(xnpy.scatter_set), _scatter(xnpy.index_add),
]  # fmt: skip


@pytest.mark.parametrize(
    ("wide", "narrow", "write"),
    [
        *((xnpy.int16, xnpy.uint8, write) for write in (*WRITES, operator.ifloordiv)),
        *((xnpy.float64, xnpy.float32, write) for write in (*WRITES, operator.imatmul)),
    ],
)
def test_a_target_takes_a_narrower_operand_and_is_never_widened(wide, narrow, write):
    def tensor(dtype):
        return xnpy.asarray([[1, 2], [3, 200]], dtype=dtype, device="numpy")

    got, wanted = tensor(wide), tensor(wide)
    write(got, tensor(narrow))
    write(wanted, tensor(wide))
    assert_same(got, wanted)
    target = tensor(narrow)
    with pytest.raises(xnpy.DTypeError, match=f"within {narrow}, which the result keeps"):
        write(target, tensor(wide))
    assert_same(target, tensor(narrow))


def test_promotion_does_not_move_a_tensor_between_devices():
    x, y = xnpy.ones(2, dtype=xnpy.int8, device="numpy"), xnpy.ones(2, dtype=xnpy.int32, device="cpu")
    for function in (xnpy.add, operator.iadd, lambda *xs: xnpy.stack(xs)):
        with pytest.raises(xnpy.DeviceMismatchError):
            function(y, x)
