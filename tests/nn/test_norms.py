"""Norms stay accurate on rows that are hard for them."""

import numpy as np
import pytest
from support import wide

import xnpy
from xnpy import nn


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
