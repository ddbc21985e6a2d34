"""Tensors that are made of many parts."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import xnpy
from xnpy import nn
from xnpy.plugin import Assembly, Layout


@pytest.mark.parametrize("count", [1, 16, 17, 40])
def test_any_number_of_parts_is_joined(device, count):
    arrays = [np.arange(3 * (i % 4), dtype=np.int32).reshape(-1, 3).T + 100 * i for i in range(1, count + 1)]
    joined = xnpy.concat([xnpy.asarray(each.T, device=device).T for each in arrays], axis=1)
    assert_array_equal(joined.numpy(), np.concatenate(arrays, axis=1), strict=True)


def test_a_padding_may_have_more_parts_than_one_call_takes(device):
    data = np.arange(60, dtype=np.int32).reshape(3, 4, 5)
    padded = nn.pad(xnpy.asarray(data, device=device), (2,) * 6, mode="reflect")
    assert_array_equal(padded.numpy(), np.pad(data, 2, "reflect"), strict=True)


@pytest.mark.parametrize(
    ("parts", "error", "complaint"),
    [
        ([], ValueError, "number of parts"),
        ([((0, 0), Layout((0, 0)))] * 17, ValueError, "number of parts"),
        ([((3, 0), Layout((2, 5)))], ValueError, "within"),
        ([((0,), Layout((2,)))], ValueError, "within"),
        ([((-1, 0), Layout((2, 2)))], ValueError, "corner"),
        ([((0, 0), Layout((2, 3))), ((1, 2), Layout((2, 3)))], ValueError, "apart"),
        ([Layout((2, 3))], TypeError, "corner"),
    ],
)
def test_a_plan_checks_its_parts(parts, error, complaint):
    with pytest.raises(error, match=complaint):
        Assembly(Layout((4, 5)), parts)
