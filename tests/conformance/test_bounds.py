"""The bounds of a program's results hold what PyTorch gives, and are narrow enough to mean something."""

import re

import numpy as np
import pytest

from xnpy import float32
from xnpy.conformance import select_cases
from xnpy.conformance.case import Buffer, Call
from xnpy.conformance.reference import REFERENCE, bounds
from xnpy.conformance.tolerance import Bounds, narrow, widen, worst_mismatch


def drawn_and_expected(case):
    random = np.random.default_rng(0)
    arrays = [
        narrow(x.data.draw(random, x.dtype, x.count) if x.data else np.zeros(x.count), x.dtype) for x in case.arguments
    ]
    return arrays, REFERENCE[case.op](case.dtype, *map(widen, arrays), **case.options)


@np.errstate(all="ignore")
def test_few_results_are_left_open_and_most_are_held_closely():
    checked = 0
    for case in select_cases("run_program/float32") + select_cases("fused_product/float32"):
        if type(case) is Call and not case.raises and all(type(x) is Buffer and x.count < 9000 for x in case.arguments):
            for low, high, is_open in (each.bounds for each in drawn_and_expected(case)[1] if each.bounds):
                assert is_open.mean() < 0.01, case.id
                typical = np.median(np.abs(np.nan_to_num(high, posinf=0, neginf=0)))
                is_wide = high - low > 2e-4 * (np.abs(high) + typical + 1)
                # A norm magnifies the rounding of a mean that dwarfs its row's spread.
                assert is_wide.mean() < 0.05 or re.search("layer-norm,(far-from-zero|repeat-last)", case.id), case.id
                checked += 1
    assert checked > 200


@np.errstate(all="ignore")
def test_the_bounds_hold_pytorchs_results(torch):
    functional = torch.nn.functional

    def normed_product(x, gain, weight):
        x = functional.rms_norm(x.reshape(70, 64), (64,), gain, 1e-5)
        return x, x @ weight.reshape(40, 64).T

    for id, function in {
        "run_program/float32/layer-norm,5x33": lambda x, *affine: [
            functional.layer_norm(x.reshape(5, 33), (33,), *affine)
        ],
        "run_program/float32/masked-softmax,hidden": lambda x, keep: [
            (x * 0.5).where(keep, -np.inf).reshape(8, 40).softmax(1)
        ],
        "fused_product/float32/plain,rms-norm,70x40x64": normed_product,
    }.items():
        (case,) = select_cases(id)
        arrays, expected = drawn_and_expected(case)
        for result, each in zip(function(*map(torch.from_numpy, arrays[len(expected) :])), expected, strict=True):
            assert worst_mismatch(result.numpy().ravel(), each, float32) is None
            assert worst_mismatch(result.numpy().ravel() * 1.001, each, float32)


@pytest.mark.parametrize(
    "kind", ["abs", "sqr", "sin", "cos", "silu", "gelu_erf", "gelu_tanh", "recip", "round", "sqrt"]
)
@np.errstate(all="ignore")
def test_a_function_of_bounds_holds_it_at_every_point_between(kind):
    random = np.random.default_rng(0)
    low = random.normal(0, 2, 2000)
    high = low + random.exponential(0.5, low.size)
    whole = bounds.unary(float32, kind, Bounds(low, high, np.zeros(low.size, bool)), 0.0)
    for share in np.linspace(0.01, 0.99, 9):
        point = bounds.unary(float32, kind, bounds.exactly(low + share * (high - low)), 0.0)
        middle = point.low / 2 + point.high / 2
        assert np.all(
            whole.is_open | (whole.low <= middle) & (middle <= whole.high) | np.isnan(middle) & np.isnan(whole.low)
        )
    assert whole.is_open.mean() < 0.2
