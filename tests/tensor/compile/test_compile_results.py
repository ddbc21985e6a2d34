"""A replay returns what the function does: the same structure, strides and sharing."""

import collections
import dataclasses
import types

import numpy as np
import pytest
from compiled import assert_same, no_warnings, ramp, replays, warmed

import xnpy
from xnpy import nn

pytestmark = no_warnings

Pair = collections.namedtuple("Pair", "first second")

RESULTS = {
    "transposed": lambda x: (x + 1).mT,
    "a corner": lambda x: (x + 1)[2:, 3:],
    "flipped": lambda x: xnpy.flip(x * 2, axis=1),
    "broadcast": lambda x: xnpy.broadcast_to(xnpy.sum(x, axis=0), (3, 4)),
    "empty": lambda x: ((x + 1)[:0], x[:0], xnpy.concat([x[:0], x])),
    "constants": lambda x: (
        xnpy.arange(3, device=x.device),
        xnpy.asarray([1.5], device=x.device),
        xnpy.asarray([True, False], device=x.device),
        xnpy.eye(2, device=x.device),
    ),
    "nested": lambda x: {"a": [x + 1, (x * 2, None)], 2: Pair(-x, "text"), "dtype": x.dtype, "shape": x.shape},
    "ordered": lambda x: collections.OrderedDict(b=x + 1, a=x - 1),
}


@pytest.mark.parametrize("function", RESULTS.values(), ids=RESULTS)
def test_results_are_fresh_and_no_later_call_touches_them(device, function):
    fast, arguments = xnpy.compile(function), [ramp(device, 4, 4, start=i) for i in range(5)]
    results = [fast(x) for x in arguments]
    for x, result in zip(arguments, results, strict=True):
        assert_same(result, function(x))
    assert replays(fast) == 3


def test_a_write_to_a_result_does_not_reach_the_next(device):
    fast = warmed(lambda: xnpy.zeros(4, device=device))
    fast()[...] = 7
    assert fast().tolist() == [0] * 4


def test_arguments_and_outside_tensors_come_back_as_they_are_or_as_views(device):
    weight, big = ramp(device, 4), ramp(device, 5, 4)

    @xnpy.compile
    def function(x, cache):
        x += 1
        return x, x[1::2], weight, weight[None, 2:], cache

    for i in (3, 1, 4, 0):
        x, cache = big[i], [ramp(device, 2)]
        same, view, same_weight, weights_view, same_cache = function(x, cache)
        assert same is x and same_weight is weight and same_cache is cache
        view[...], weights_view[...] = 20 + i, 30 + i
        assert (big[i].tolist()[1::2], weight.tolist()[2:]) == ([20 + i] * 2, [30 + i] * 2)
    assert replays(function) == 2


def test_results_share_what_the_functions_share(device):
    @xnpy.compile
    def function(x):
        y = x * 2
        return y, y, y[1:], y[:2], y.copy()

    for _ in range(4):
        y, again, tail, head, copy = function(ramp(device, 4))
        tail[...] = 9
        assert again is y
        assert (y.tolist(), head.tolist(), copy.tolist()) == ([-6, 9, 9, 9], [-6, 9], [-6, -4, -2, 0])
    assert replays(function) == 2


@dataclasses.dataclass(frozen=True, slots=True)
class Frozen:
    value: object

    def __post_init__(self):
        object.__setattr__(self, "value", self.value + 1)


class Output(collections.OrderedDict):
    def __init__(self, value):
        super().__init__(logits=value)
        self.value = value + 1


class Row(list):
    def __init__(self, value):
        super().__init__([value])
        self.value = value + 1


@pytest.mark.parametrize("make", [Frozen, Output, Row, lambda value: types.SimpleNamespace(value=value + 1)])
def test_objects(device, make):
    fast = warmed(lambda x: make(x * 2), ramp(device, 4))
    first, second = fast(x := ramp(device, 4, start=1)), fast(ramp(device, 4))
    expected = make(x * 2)
    assert type(first) is type(expected) and first is not second
    assert_same(first.value, expected.value)
    if isinstance(expected, dict | list):
        assert_same(first, expected)


def test_a_quantized_tensor(device):
    fast = warmed(lambda x: xnpy.quantize(x * 2, "q8_0"), ramp(device, 2, 32))
    x = ramp(device, 2, 32, start=1)
    assert fast(x).tobytes() == xnpy.quantize(x * 2, "q8_0").tobytes()


@pytest.mark.parametrize("function", [lambda x: 5, lambda x: x, lambda x: x.shape, lambda x: x[1:]])
def test_a_function_without_ops_just_runs(device, function):
    fast, x = xnpy.compile(function), ramp(device, 4)
    for _ in range(4):
        assert_same(fast(x), function(x))
    assert "it has no ops" in fast.explain()


def test_writes_reach_strided_arguments_and_leave_their_gaps(device):
    def function(x, y):
        for _ in range(6):
            x[...] = xnpy.cumulative_sum(x, axis=0) * 0.5
            y[1] += x[0]

    fast = xnpy.compile(function)
    for i in range(5):
        ours, theirs = ramp(device, 3, 8, start=i), ramp(device, 3, 8, start=i)
        fast(ours[:, :2], ours[:, 4:6])
        function(theirs[:, :2], theirs[:, 4:6])
        np.testing.assert_array_equal(ours.numpy(), theirs.numpy())
    assert replays(fast) == 3


@pytest.mark.parametrize("value", [1e18, 1e20, 1e30, -3e38])
def test_a_fused_layer_norm_of_a_constant_row_and_of_rows_with_one_huge_value(tuned, value):
    def function(x):
        return nn.layer_norm(x + 1, weight, weight) * 2

    rows = np.where(np.eye(19), value, np.arange(19))
    x = xnpy.asarray(np.vstack([rows, np.full(19, 1e10)]).astype(np.float32), device=tuned)
    weight = xnpy.ones(19, device=tuned)
    assert_same(warmed(function, x)(x), function(x))
