import json

import fuzzing
import numpy as np
import pytest
from spoiled_calls import Buffer, Later
from support import ROOT, python

import xnpy
from xnpy import nn
from xnpy.plugin import Conv, ConvTranspose, Layout, Pool, Rope

pytestmark = pytest.mark.slow

CALLS_OF_EACH_OP = 200


def test_spoiled_arguments_give_a_right_result_or_a_contract_error(device):
    done = python(ROOT / "tests/helpers/fuzzing.py", device.name, 0, CALLS_OF_EACH_OP * len(fuzzing.OPS))
    assert done.returncode == 0, done.stderr[done.stderr.rfind("seed ") :]
    *faults, last_line = done.stdout.splitlines()
    assert not faults, "\n".join(faults)
    tally = json.loads(last_line)
    assert sorted(tally["right"]) == sorted(tally["refused"]) == fuzzing.OPS


@pytest.mark.parametrize(("extra", "complaint"), [(0, "elements are wrong"), (1, "a stray write")])
def test_the_fuzz_notices_a_fault(monkeypatch, extra, complaint):
    backend = xnpy.backend("numpy")
    fill = backend.fill
    monkeypatch.setattr(backend, "fill", lambda dst, value, count: fill(dst, value=2 + extra, count=count + extra))
    call = Later("fill", Buffer(xnpy.float32, 4), value=3, count=3)
    with pytest.raises(AssertionError, match=complaint):
        fuzzing.judge(backend, call, ["count"], np.random.default_rng(0))


def convolved(device, op, plan, x, weight):
    dst = device.alloc_uninit(xnpy.float32, count=plan.dst.size)
    getattr(device, op)(dst, *(device.from_numpy(np.float32(each)) for each in (x, weight, [0.5])), plan=plan)
    return (device.to_numpy(dst) - 0.5).tolist()


@pytest.mark.parametrize("far", [2**15, 2**31, 2**32 + 1, 2**61])
def test_a_convolution_of_mostly_padding_needs_no_room_for_it(device, far):
    x, weight, operands = [1, 2, 3], [1, 10, 100], (Layout((1, 1, 3)), Layout((1, 1, 3)))
    assert convolved(device, "conv1d", Conv(*operands, stride=far, padding=far), x, weight) == [0, 321, 0]
    assert convolved(device, "conv1d", Conv(*operands, dilation=far, padding=far), x, weight) == [10, 20, 30]
    plan = ConvTranspose(*operands, stride=far, padding=far)
    assert convolved(device, "conv_transpose1d", plan, x, weight) == [2, 20, 200]
    plan = ConvTranspose(*operands, dilation=far, padding=far)
    assert convolved(device, "conv_transpose1d", plan, x, weight) == [10, 20, 30]


def test_padded_positions_fit_64_bits():
    with pytest.raises(xnpy.ArgumentError, match="padding"):
        Conv(Layout((1, 1, 3)), Layout((1, 1, 3)), padding=2**62, dilation=2**62)


@pytest.mark.parametrize("window", [2**15, 2**40, 2**62])
def test_a_pool_of_mostly_padding_is_refused(window):
    with pytest.raises(xnpy.ArgumentError, match="padding"):
        Pool((1, 1, 2, 2), window, padding=window // 2)


def test_a_pool_with_a_huge_stride_has_one_window(device):
    x = xnpy.asarray(np.arange(16, dtype=np.float32).reshape(1, 1, 4, 4), device=device)
    assert nn.max_pool2d(x, 3, stride=2**63 - 1, padding=1).numpy().tolist() == [[[[5]]]]
    assert Pool(x.shape, 1, stride=2**63 - 1).stride == (4, 4)


def test_a_huge_stride_that_takes_no_step_never_reaches_a_kernel():
    assert Layout((1, 3, 1), (2**62, 2, -(2**31)), 5) == Layout((1, 3, 1), (0, 2, 0), 5)
    assert Layout((1, 2**32)).strides == (2**32, 1)
    assert Rope((1, 1, 1, 2), table_rows=1, table_stride=2**62).table_stride == 0


def test_a_0d_array_is_no_shape():
    with pytest.raises(xnpy.DTypeError):
        Layout(np.array(3))


def test_an_integer_too_long_to_print_is_refused():
    with pytest.raises(xnpy.ArgumentError):
        Layout((10**5000,))
