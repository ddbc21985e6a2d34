"""Tiled bfloat16 products, which some processors do in pairs with an instruction that flushes subnormals."""

import numpy as np
import pytest

import xnpy
from xnpy import nn

PRODUCTS = {
    "linear": (nn.linear, (21, 1030), (70, 1030)),
    "odd depth": (nn.linear, (21, 515), (33, 515)),
    "matmul": (xnpy.matmul, (21, 515), (515, 45)),
    "convolution": (lambda x, w: nn.conv2d(x, w, padding=1), (1, 61, 9, 20), (13, 61, 3, 3)),
    "a last lone plane": (nn.conv2d, (1, 3, 12, 20), (13, 3, 10, 10)),
    "small images": (nn.conv2d, (5, 301, 3, 3), (40, 301, 1, 1)),
    "transposed": (lambda x, w: nn.conv_transpose1d(x, w, stride=2), (1, 131, 50), (131, 13, 5)),
}


def computed(function, *arrays):
    result = function(*(xnpy.asarray(each, dtype=xnpy.bfloat16) for each in arrays))
    return xnpy.astype(result, xnpy.float64).numpy()


@pytest.mark.parametrize("powers", [(0, 0), (-130, 100), (100, -130), (-56, -56), (-57, -56), (-60, -73)], ids=str)
@pytest.mark.parametrize("name", PRODUCTS)
def test_subnormal_operands_and_sums_count(name, powers):
    function, *shapes = PRODUCTS[name]
    rng = np.random.default_rng(0)
    x, w = (rng.integers(-1, 2, shape).astype(np.float64) for shape in shapes)
    sums = function(*(xnpy.asarray(each, device="numpy") for each in (x, w))).numpy()
    assert 0 < np.abs(sums).max() <= 256
    np.testing.assert_array_equal(
        computed(function, x * 2.0 ** powers[0], w * 2.0 ** powers[1]), sums * 2.0 ** sum(powers)
    )


@pytest.mark.parametrize("function", [nn.linear, lambda x, w: nn.conv1d(x.T[None], w[:, :, None])[0].T])
def test_a_subnormal_sum_outlasts_later_terms(function):
    x, w = np.zeros((20, 2000)), np.ones((40, 2000))
    x[:, 0], w[:, 0] = 2.0**-70, 2.0**-60
    assert (computed(function, x, w) == 2.0**-130).all()


@pytest.mark.parametrize("name", ["linear", "matmul"])
def test_a_subnormal_changes_no_bit_of_other_rows(name):
    function, *shapes = PRODUCTS[name]
    rng = np.random.default_rng(0)
    x, w = map(rng.standard_normal, shapes)
    # Large terms that cancel leave results whose last bits show the order of the sum.
    x[:, 2], x[:, -3], (w if name == "linear" else w.T)[:, [2, -3]] = 2.0**20, -(2.0**20), 1
    before, x[0, 0] = computed(function, x, w), 1e-39
    np.testing.assert_array_equal(computed(function, x, w)[1:], before[1:])
