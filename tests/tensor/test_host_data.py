"""`asarray` changes no integer on the way, and drops no mask."""

import collections

import numpy as np
import pytest

import xnpy


@pytest.mark.parametrize(
    ("data", "dtype"),
    [
        ([1, 2**63], None),
        ([[-1], [2**63]], None),
        ((True, np.uint64(2**63), -1), None),
        (range(2**63 - 1, 2**63 + 1), None),
        (collections.deque([1, 2**63]), None),
        ([2**64], None),
        ([np.array(1), 2**63], None),
        ([np.array([1]), [2**63]], None),
        (collections.UserList([300]), xnpy.uint8),
        ([np.array([300])], xnpy.uint8),
        ([-1, 2**63], xnpy.int64),
        ([np.int64(300)], xnpy.uint8),
        ([[np.int32(-1), 1]], xnpy.uint32),
        ([0.5, 300], xnpy.uint8),
        (np.int64(2**31), xnpy.int32),
    ],
)
def test_an_integer_that_the_dtype_cannot_hold_is_refused(data, dtype):
    with pytest.raises(xnpy.XnpyError, match=r"at most|at least|64 bits"):
        xnpy.asarray(data, dtype=dtype)


@pytest.mark.parametrize(
    ("data", "dtype", "result", "values"),
    [
        ([np.uint64(2**60 + 1), -1], None, xnpy.int64, [2**60 + 1, -1]),
        ([2**60 + 1, 2.5], xnpy.int64, xnpy.int64, [2**60 + 1, 2]),
        ([1, 2**63], xnpy.float64, xnpy.float64, [1, 2**63]),
        ([1.5, 2**70], None, xnpy.float32, [1.5, 2**70]),
        (2**64, xnpy.float64, xnpy.float64, 2**64),
        ([np.array([0.5]), [1]], None, xnpy.float64, [[0.5], [1]]),
        ([1, 2.5], None, xnpy.float32, [1, 2.5]),
        ([np.uint8(3)], None, xnpy.uint8, [3]),
        ([[], []], None, xnpy.float32, [[], []]),
        (np.array([300]), xnpy.uint8, xnpy.uint8, [44]),
    ],
)
def test_an_integer_that_fits_is_exact(data, dtype, result, values):
    x = xnpy.asarray(data, dtype=dtype)
    assert x.dtype is result and x.tolist() == values


@pytest.mark.filterwarnings("ignore:.*masked element")
def test_a_masked_array_is_refused_wherever_an_array_is_taken():
    masked = np.ma.masked_array([1.0, 999.0], [False, True])
    variable = type("Variable", (), {"__array__": lambda self, dtype=None, copy=None: masked})()
    for data in (masked, [masked, masked], [[1.0, 2.0], masked], [1.0, np.ma.masked], variable, [variable]):
        with pytest.raises(xnpy.DTypeError, match="masked"):
            xnpy.asarray(data)
    for take in (xnpy.from_dlpack, xnpy.backend("cpu").from_numpy):
        with pytest.raises(xnpy.DTypeError, match="masked"):
            take(masked)
