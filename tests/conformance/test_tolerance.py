"""Which results pass as close enough to the reference."""

import numpy as np
import pytest

from xnpy import bfloat16, float16, float32, int64
from xnpy import bool as bool_
from xnpy.conformance.tolerance import Expected, narrow, round_to, worst_mismatch
from xnpy.core import dtypes


def passes(got, wanted, slack, dtype=float32, positions=None):
    with np.errstate(all="ignore"):
        return worst_mismatch(np.array(got, dtype.numpy), Expected(np.array(wanted), slack, positions), dtype) is None


@pytest.mark.parametrize("slack", [None, 0.0, 1e-3, 1e300, np.inf, np.nan])
@pytest.mark.parametrize("dtype", [float16, bfloat16, float32, dtypes.float64])
def test_nan_and_infinity_match_only_themselves(slack, dtype):
    assert passes([np.nan, np.inf, -np.inf], [np.nan, np.inf, -np.inf], slack, dtype)
    for got, wanted in [
        (np.nan, 1.0),
        (1.0, np.nan),
        (np.inf, np.nan),
        (np.nan, np.inf),
        (-np.inf, np.inf),
        (1, np.inf),
    ]:
        assert not passes([got], [wanted], slack, dtype)


def test_a_slack_that_is_not_finite_allows_nothing():
    assert not passes([2.0], [1.0], np.inf)
    assert not passes([2.0], [1.0], np.nan)


def test_slack_is_per_element():
    assert passes([1.5, 2.0], [1.0, 2.0], np.array([0.5, 0.0]))
    assert not passes([1.0, 2.5], [1.0, 2.0], np.array([0.5, 0.0]))


def test_a_half_result_may_round_either_way_only_near_a_tie():
    tie, up = 1 + 2.0**-11, 1 + 2.0**-10
    assert passes([1.0, up], [tie + 1e-8, tie - 1e-8], 1e-7, float16)
    assert not passes([1.0], [tie + 1e-6], 1e-7, float16)


def test_moved_data_and_integers_are_exact():
    assert not passes([0.0], [-0.0], None)
    assert passes([0.0], [-0.0], 0.0)
    assert not passes([2**62], [2**62 + 1], 1e9, int64)
    assert worst_mismatch(np.array([2], np.uint8).view(bool), Expected(np.array([1])), bool_)


def test_a_position_that_is_listed_twice_may_hold_either_value():
    results = [passes([0, got], [5.0, 6.0], None, positions=np.array([1, 1])) for got in (5, 6, 11)]
    assert results == [True, True, False]


def test_the_worst_element_is_the_one_furthest_out_in_units_of_its_tolerance():
    expected = Expected(np.array([100.0, 1.0, 5.0]), np.array([1.0, 2.0**-10, 1.0]))
    assert worst_mismatch(np.float32([103, 1.5, 5]), expected, float32) == (
        "2 of 3 elements are wrong. The worst is element 1: "
        "got 1.5, expected 1.0, tolerance 0.9990234375 to 1.0009765625"
    )


@pytest.mark.parametrize("dtype", [float16, bfloat16])
def test_rounding_at_every_tie_of_a_half_type(dtype):
    infinity = int(np.array(np.inf, dtype.numpy).view(np.uint16))
    values = np.arange(infinity + 1, dtype=np.uint16).view(dtype.numpy).astype(np.float64)
    below, above = values[:-1], values[1:]
    ties = below + np.append(np.diff(below), below[-1] - below[-2]) / 2
    even = np.where(np.arange(infinity) % 2, above, below)
    with np.errstate(all="ignore"):
        for given, wanted in ((ties, even), (np.nextafter(ties, 0), below), (np.nextafter(ties, np.inf), above)):
            assert np.array_equal(round_to(given, dtype), wanted)
            assert np.array_equal(narrow(-given, dtype).astype(np.float64), -wanted)
        assert repr(round_to(np.array([-1e-300, 1e308, -np.inf, np.nan]), dtype).tolist()) == "[-0.0, inf, -inf, nan]"
