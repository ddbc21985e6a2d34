"""An elementwise result keeps the permutation that its operands share, and is otherwise contiguous."""

import itertools

import numpy as np
import pytest

import xnpy
from xnpy import float16, float64, int32, nn
from xnpy.core import hooks

SHAPE = (2, 3, 4)
ORDERS = list(itertools.permutations(range(3)))


def permuted(device, order, seed=0, dtype=np.float32, shape=SHAPE):
    """An array whose axes lie in memory in this order, and a tensor like it that starts within its storage."""
    stored = np.random.default_rng(seed).integers(-8, 9, (2, *(shape[axis] for axis in order))).astype(dtype)
    back = tuple(np.argsort(order).tolist())
    return stored[seed % 2].transpose(back), xnpy.permute_dims(xnpy.asarray(stored, device=device)[seed % 2], back)


def strides_of(array):
    return tuple(stride // array.itemsize for stride in array.strides)


def calls_of(work):
    calls = []
    hooks.with_hook(lambda call: calls.append(call) if call.writes else call.run(), work)
    return calls


def cast(lib, x, dtype):
    return x.astype(dtype.numpy) if lib is np else xnpy.astype(x, dtype)


def batch_norm(lib, x, y):
    mean, variance = y[0, :, 0], y[0, :, 1] ** 2 + 1
    return (x - mean[:, None]) / np.sqrt(variance[:, None]) if lib is np else nn.batch_norm(x, mean, variance, eps=0)


FUNCTIONS = {
    "unary": lambda lib, x, y: lib.tanh(x),
    "scalar": lambda lib, x, y: 2 - x,
    "quotient": lambda lib, x, y: x / 4,
    "binary": lambda lib, x, y: x * y,
    "broadcast": lambda lib, x, y: y[0, 0] + x,
    "repeated": lambda lib, x, y: lib.broadcast_to(y[:, :1], SHAPE) + x,
    "comparison": lambda lib, x, y: x < y,
    "settled comparison": lambda lib, x, y: cast(lib, x, int32) < 2**40,
    "where": lambda lib, x, y: lib.where(x > 0, x, y),
    "where with a scalar": lambda lib, x, y: lib.where(y[0] > 0, 0.5, x),
    "cast": lambda lib, x, y: cast(lib, x, float16),
    "cast to the same": lambda lib, x, y: cast(lib, x, xnpy.float32),
    "promoted": lambda lib, x, y: x + cast(lib, y, float64),
    "half": lambda lib, x, y: cast(lib, x, float16) / 4,
    "clip": lambda lib, x, y: lib.clip(x, -2, 3),
    "leaky_relu": lambda lib, x, y: np.maximum(x, x / 2) if lib is np else nn.leaky_relu(x, negative_slope=0.5),
    "batch_norm": batch_norm,
    "positive": lambda lib, x, y: +x,
    "whole": lambda lib, x, y: lib.round(cast(lib, x, int32)),
    "powers": lambda lib, x, y: sum(cast(lib, x, int32) ** exponent for exponent in range(4)),
    "remainder": lambda lib, x, y: cast(lib, x, int32) % 3,
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_a_shared_permutation_is_kept(device, name):
    for order, seed in itertools.product(ORDERS, (0, 1)):
        (a, x), (b, y) = permuted(device, order, seed), permuted(device, order, 2)
        result = FUNCTIONS[name](xnpy, x, y)
        np.testing.assert_allclose(result.numpy(), FUNCTIONS[name](np, a, b), rtol=1e-6)
        assert result.layout.strides == strides_of(a)


@pytest.mark.parametrize("name", FUNCTIONS)
def test_it_makes_the_calls_of_contiguous_operands(name):
    def ops(order):
        (_, x), (_, y) = permuted("numpy", order), permuted("numpy", order, 2)
        calls = calls_of(lambda: FUNCTIONS[name](xnpy, x, y))
        assert all(call.keywords["dst_layout"].is_contiguous for call in calls if "dst_layout" in call.keywords)
        return [call.method.op.name for call in calls]

    # Slices of y are contiguous in only some orders.
    if name == "batch_norm":
        assert ops((2, 0, 1))[-1] == "run_program"
    else:
        assert ops((2, 0, 1)) == ops((0, 1, 2))


def test_a_large_permuted_operand_with_whole_rows_takes_a_dense_op(tuned):
    _, x = permuted(tuned, (1, 0, 2), shape=(16, 64, 64))
    assert [call.method.op.name for call in calls_of(lambda: xnpy.exp(x) * 2)] == ["unary", "scale_add"]


@pytest.mark.parametrize("replayed", [xnpy.capture, lambda function, *_: xnpy.compile(function)])
@pytest.mark.parametrize("name", FUNCTIONS)
def test_a_replay_keeps_it_too(device, name, replayed):
    (a, x), (b, y) = permuted(device, (2, 0, 1), 1), permuted(device, (2, 0, 1), 2)
    function = FUNCTIONS[name]
    replay = replayed(lambda x, y: function(xnpy, x, y), x, y)
    for _ in range(4):
        result = replay(x, y)
        np.testing.assert_allclose(result.numpy(), function(np, a, b), rtol=1e-6)
        assert result.layout.strides == strides_of(a)


@pytest.mark.parametrize(
    "function",
    [
        lambda lib, x, y: x + y, lambda lib, x, y: x + lib.asarray(y, copy=True), lambda lib, x, y: x[:, :, ::2] * 2,
        lambda lib, x, y: -x[::-1], lambda lib, x, y: x + x[::-1], lambda lib, x, y: x[:, :1] * x[:1],
        lambda lib, x, y: lib.where(y > 0, x, x), lambda lib, x, y: lib.abs(lib.broadcast_to(x[:, :1], SHAPE)),
        lambda lib, x, y: lib.clip(x, y, 9), lambda lib, x, y: x[:0] + 1, lambda lib, x, y: x.copy(),
    ],
)  # fmt: skip
def test_any_other_result_is_contiguous(device, function):
    (a, x), (b, y) = permuted(device, (2, 0, 1)), permuted(device, (1, 0, 2), 1)
    result = function(xnpy, x, y)
    np.testing.assert_array_equal(result.numpy(), function(np, a, b))
    assert result.layout.is_contiguous


def test_the_stride_of_an_axis_of_length_one_does_not_count(device):
    (a, x), (b, y) = (permuted(device, order, shape=(3, 1, 4)) for order in ((1, 2, 0), (2, 0, 1)))
    result = x[None] + y
    np.testing.assert_array_equal(result.numpy(), a[None] + b)
    assert result.layout.strides[1::2] == (1, 3)


def test_an_update_by_a_scalar_is_one_dense_op(device):
    a, x = permuted(device, (2, 0, 1), 1)
    assert [call.method.op.name for call in calls_of(lambda: x.__imul__(3))] == ["scale_add"]
    x *= 3
    np.testing.assert_array_equal(x.numpy(), a * 3)
