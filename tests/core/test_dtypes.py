"""Each fact about a dtype, against an outside source. A new dtype fails here if it needs more than its row in DType."""

import math

import ml_dtypes
import numpy as np
import pytest

import xnpy
from xnpy import DType, plugin
from xnpy.conformance.tolerance import round_to
from xnpy.core import scalars
from xnpy.tensor import dlpack

FLOATS = [dtype for dtype in DType if dtype.is_float]
INTEGERS = [dtype for dtype in DType if dtype.category in ("signed", "unsigned")]


@pytest.mark.parametrize("dtype", DType)
def test_a_dtype_is_exported_and_is_numpys(dtype):
    assert dtype.name in xnpy.__all__ and getattr(xnpy, dtype.name) is dtype
    assert (dtype.numpy.name, dtype.numpy.itemsize) == (dtype.name, dtype.itemsize)
    assert DType.from_numpy(dtype.numpy) is dtype


@pytest.mark.parametrize("dtype", INTEGERS)
def test_an_integer_has_numpys_range(dtype):
    limits = np.iinfo(dtype.numpy)
    assert dtype.integer_range == range(limits.min, limits.max + 1)
    ends = np.array([limits.min, limits.max], dtype.numpy)
    assert round_to(ends, dtype).tolist() == ends.tolist()


@pytest.mark.parametrize("dtype", FLOATS)
def test_a_float_has_numpys_limits_and_rounding(dtype):
    limits = ml_dtypes.finfo(dtype.numpy)
    largest, smallest = float(limits.max), float(limits.smallest_subnormal)
    assert (dtype.precision, scalars.largest(dtype), scalars.spacing(0, dtype)) == (limits.nmant + 1, largest, smallest)
    values = np.array([0.1, -2.7, largest, smallest, 0.75 * smallest, 0.25 * smallest, math.nan])
    wanted = values.astype(dtype.numpy).astype(np.float64)
    np.testing.assert_array_equal([scalars.nearest(value, dtype) for value in values.tolist()], wanted)
    np.testing.assert_array_equal(round_to(values, dtype), wanted)


@pytest.mark.parametrize("dtype", DType)
def test_a_numpy_scalar_of_each_dtype_is_a_number_with_the_right_bits(dtype):
    one = dtype.numpy.type(1)
    assert xnpy.full((), one, dtype=dtype, device="numpy").numpy() == one
    assert plugin.bit_pattern(one.item(), dtype).to_bytes(8, "little")[: dtype.itemsize] == one.tobytes()


@pytest.mark.parametrize("dtype", DType)
def test_the_dlpack_code_is_pytorchs(torch, dtype):
    capsule = torch.zeros(1, dtype=getattr(torch, dtype.name)).__dlpack__()
    assert dlpack.consume(capsule).dtype is dtype


@pytest.mark.parametrize("dtype", xnpy.DType)
def test_a_dtype_equals_its_other_spellings_and_nothing_else(dtype):
    for other in xnpy.DType:
        for spelling in (other, other.name, other.numpy, other.numpy.type):
            assert (dtype == spelling) == (spelling == dtype) == (dtype is other) != (dtype != spelling)
    assert all(dtype != each for each in (None, 3, "nonsense", np.complex64, object()))
