import numpy as np
import pytest
from numpy.testing import assert_array_equal

import xnpy

RANDOM = np.random.default_rng(0)
SPECIALS = np.array([np.nan, -np.nan, np.inf, -np.inf, 0.0, -0.0, 1.5, -1.5, 1e-40], np.float32)


def stable_order(data, axis, descending):
    if not descending:
        return np.argsort(data, axis=axis, kind="stable")
    return data.shape[axis] - 1 - np.flip(np.argsort(np.flip(data, axis), axis=axis, kind="stable"), axis)


@pytest.mark.parametrize("descending", [False, True])
@pytest.mark.parametrize(
    ("data", "axis"),
    [
        (RANDOM.choice(SPECIALS, (3, 300)), -1),
        (RANDOM.choice(SPECIALS, (70, 3, 2)), 0),
        (RANDOM.integers(-3, 3, (4, 9, 5)), 1),
        (RANDOM.integers(0, 256, 1000, dtype=np.uint8), 0),
        (RANDOM.random(90) < 0.5, -1),
        (np.zeros((2, 0), np.float32), 1),
        (np.zeros((0, 2), np.float32), 1),
    ],
)
def test_sorts_are_stable_with_nan_as_the_largest(device, data, axis, descending):
    x, order = xnpy.asarray(data, device=device), stable_order(data, axis, descending)
    values, positions = (function(x, axis=axis, descending=descending) for function in (xnpy.sort, xnpy.argsort))
    assert_array_equal(positions.numpy(), order, strict=True)
    assert values.numpy().tobytes() == np.take_along_axis(data, order, axis).tobytes()
    assert values.layout.is_contiguous and positions.layout.is_contiguous


@pytest.mark.parametrize("k", [1, 7, 300])
@pytest.mark.parametrize("line", [np.arange(5000.0), -np.arange(5000.0), np.arange(5000.0) // 17 % 40])
def test_top_k_of_a_line_that_is_already_in_some_order(device, line, k):
    assert_array_equal(xnpy.top_k(xnpy.asarray(line, device=device), k)[1].numpy(), stable_order(line, 0, True)[:k])


def test_a_compiled_sort_of_long_lines_follows_its_input():
    fast = xnpy.compile(lambda x: xnpy.argsort(x * 2))
    for _ in range(5):
        data = RANDOM.normal(size=(5, 70_000)).astype(np.float32)
        assert_array_equal(fast(xnpy.asarray(data)).numpy(), np.argsort(data, kind="stable"))


@pytest.mark.parametrize("name", ["sort", "argsort"])
@pytest.mark.parametrize(
    ("x", "options", "error"),
    [
        (xnpy.ones(3), {"axis": 1}, ValueError),
        (xnpy.ones(()), {}, ValueError),
        (xnpy.ones(3), {"descending": "yes"}, TypeError),
        (xnpy.ones(3, dtype=xnpy.float8_e5m2), {}, TypeError),
        ([2, 1], {}, TypeError),
    ],
)
def test_a_refusal_names_the_function(name, x, options, error):
    with pytest.raises(error, match=f"^{name}: "):
        getattr(xnpy, name)(x, **options)
