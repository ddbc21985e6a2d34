"""Sums of tens of millions of equal terms. Every addition rounds the same way, so errors pile up and never cancel."""

import math

import numpy as np
import pytest

import xnpy
from xnpy import nn

COUNT = 2**26
TENTH = float(np.float32(0.1))
A_FEW_ROUNDINGS = 5e-7

LINES = {
    "a row": lambda x: x,
    "a strided row": lambda x: x[::2],
    "a broadcast row": lambda x: xnpy.broadcast_to(x[:1], (4 * COUNT,)),
    "columns": lambda x: x.reshape(-1, 2),
    "columns with gaps": lambda x: x.reshape(-1, 4)[:, :3],
}


@pytest.fixture(scope="module")
def tenths(tuned):
    return xnpy.full((COUNT,), TENTH, device=tuned)


@pytest.mark.parametrize("lines", LINES)
def test_the_mean_of_equal_terms_is_that_term(tenths, lines):
    np.testing.assert_allclose(xnpy.mean(LINES[lines](tenths), axis=0).numpy(), TENTH, rtol=A_FEW_ROUNDINGS)


def test_a_long_row_is_normed_as_a_short_one_is(tuned):
    short = xnpy.asarray([0.1, 0.1, 0.7, 0.7], device=tuned)
    long = xnpy.tile(short, (COUNT // 4,))
    for norm in (
        lambda x: nn.softmax(x)[:4] * x.size,
        lambda x: nn.rms_norm(x, xnpy.ones_like(x))[:4],
        lambda x: nn.layer_norm(x, xnpy.ones_like(x), xnpy.zeros_like(x))[:4],
    ):
        np.testing.assert_allclose(norm(long).numpy(), norm(short).numpy(), rtol=A_FEW_ROUNDINGS)


@pytest.mark.parametrize("shape", [(2**20,), (2**19, 2)])
@pytest.mark.parametrize(
    ("first", "others", "expected"),
    [
        (math.inf, -1.0, math.inf),
        (-math.inf, 1.0, -math.inf),
        (0.0, 1e35, math.inf),
        (0.0, -1e35, -math.inf),
        (math.nan, 1.0, math.nan),
    ],
)
def test_a_sum_that_leaves_the_finite_numbers_stays_where_it_went(tuned, shape, first, others, expected):
    x = xnpy.full(shape, others, device=tuned)
    x[0] = first
    np.testing.assert_array_equal(xnpy.sum(x, axis=0).numpy(), expected)
