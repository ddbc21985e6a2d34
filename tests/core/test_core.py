import itertools
import math
import pickle

import numpy as np
import pytest
from support import output_of

import xnpy
from xnpy import Layout, plugin
from xnpy.core import layout as layouts
from xnpy.core import scalars
from xnpy.plugin import Attention, Conv, ConvTranspose, Gemm, Pool, Rope


def test_a_layout_knows_its_span():
    flipped = Layout((2, 3), (-3, 1), 3)
    assert (flipped.size, flipped.start, flipped.stop, flipped.is_contiguous) == (6, 0, 6, False)
    assert Layout((2, 1, 3), (3, 99, 1), 5).is_contiguous
    assert (Layout((0, 3), (9, 9), 7).start, Layout((0, 3), (9, 9), 7).stop) == (0, 0)
    assert pickle.loads(pickle.dumps(flipped)) == flipped


def test_numpy_integers_cannot_wrap_in_a_layout():
    assert Layout(np.array([65536, 65536], np.int32)).size == 2**32


@pytest.mark.parametrize(
    ("arguments", "error"),
    [
        (((1,) * 9,), ValueError),
        (((-1,),), ValueError),
        (((2.0,),), TypeError),
        (((2,), (1, 1)), ValueError),
        (((2,), (1,), -1), ValueError),
        (((2**62, 4), (0, 0)), ValueError),
        ((3,), TypeError),
    ],
)
def test_bad_layouts_are_refused(arguments, error):
    with pytest.raises(error) as caught:
        Layout(*arguments)
    assert isinstance(caught.value, xnpy.XnpyError)


@pytest.mark.parametrize("axis", [2, -3])
def test_narrow_refuses_an_axis_that_is_not_there(axis):
    with pytest.raises(xnpy.ArgumentError, match="narrow: axis"):
        Layout((2, 3), (3, 1)).narrow(axis, 0, 1)


def test_self_overlap_is_exact():
    for shape in itertools.product((1, 2, 3), repeat=2):
        for strides in itertools.product(range(-4, 5), repeat=2):
            positions = [i * strides[0] + j * strides[1] for i in range(shape[0]) for j in range(shape[1])]
            assert layouts.overlaps_itself(Layout(shape, strides, 20)) == (len(set(positions)) < len(positions))


@pytest.mark.parametrize("dtype", [xnpy.float16, xnpy.float32])
def test_scalars_round_as_numpy_does(dtype):
    values = np.random.default_rng(0).normal(size=3000) * 10.0 ** np.linspace(-47, 40, 3000)
    with np.errstate(over="ignore"):
        assert [scalars.nearest(value, dtype) for value in values.tolist()] == values.astype(dtype.numpy).tolist()
    assert scalars.nearest(1.7e308, dtype) == math.inf == scalars.nearest(np.finfo(float).max.item(), dtype)


def test_plans_work_out_their_results():
    assert Conv(Layout((2, 4, 10)), Layout((6, 2, 3)), stride=2, padding=1, dilation=2, groups=2).dst.shape == (2, 6, 4)
    assert ConvTranspose(
        Layout((1, 1, 3)), Layout((1, 1, 3)), stride=2, dilation=3, padding=1, output_padding=1
    ).dst.shape == (1, 1, 10)
    assert Pool((1, 2, 7, 9), 3, stride=(2, 3), padding=1).dst.shape == (1, 2, 4, 3)
    assert Attention(Layout((1, 4, 2, 16)), Layout((1, 2, 5, 16)), Layout((1, 2, 5, 8))).scale == 0.25


@pytest.mark.parametrize(
    ("plan", "message"),
    [
        (lambda: Gemm(Layout((1, 0, 3)), Layout((1, 4, 2))), r"gemm: rhs must be of shape \(1, 3, n\)"),
        (lambda: Conv(Layout((1, 1, 2)), Layout((1, 1, 3))), "conv1d: the output must be at least 1 long"),
        (lambda: Conv(Layout((1, 3, 9)), Layout((2, 1, 3)), groups=2), "groups must be a divisor"),
        (lambda: Conv(Layout((1, 1, 9)), Layout((1, 1, 3)), stride=0), "stride must be at least 1, got 0"),
        (lambda: ConvTranspose(Layout((1, 1, 9)), Layout((1, 1, 3)), output_padding=1), "output_padding must be less"),
        (lambda: Pool((1, 1, 4, 4), 2, padding=2), "padding must be at most half"),
        (lambda: Rope((1, 1, 1, 3), table_rows=1), "head_dim must be even, got 3"),
        (lambda: Attention(Layout((1, 3, 1, 8)), Layout((1, 2, 1, 8)), Layout((1, 2, 1, 8))), "a divisor of q's 3"),
    ],
)
def test_plans_check_themselves(plan, message):
    with pytest.raises(xnpy.ArgumentError, match=message):
        plan()


def test_overlap_is_judged_by_bytes_in_use(device):
    whole = device.cst(xnpy.float32, value=1, count=8)
    device.binary(whole, device.slice(whole, offset=4, count=4), whole, kind="add", count=4)
    assert device.to_numpy(whole).tolist() == [2] * 4 + [1] * 4
    with pytest.raises(ValueError, match="binary: lhs must lie apart from dst"):
        device.binary(whole, device.slice(whole, offset=3, count=4), whole, kind="add", count=4)
    with pytest.raises(ValueError, match="rms_norm: weight must lie apart from dst"):
        device.rms_norm(whole, whole, whole, rows=1, cols=8, eps=0.1)


def test_a_view_of_read_only_storage_is_read_only(device):
    storage = device.cst(xnpy.float32, value=1, count=8)
    storage.readonly = True
    with pytest.raises(ValueError, match="fill: dst must be writable"):
        device.fill(device.slice(storage, offset=1, count=2), value=0, count=2)


def test_a_name_always_gives_one_instance(device):
    assert xnpy.backend(device.name) is device is xnpy.backend(device)
    assert xnpy.backend("auto") is xnpy.backend("auto")
    with pytest.raises(xnpy.BackendUnavailableError, match="no backend 'cdua'; the known ones are cpu, cuda"):
        xnpy.backend("cdua")


def test_instances_of_one_class_accept_each_others_storage(device):
    other = type(device)()
    assert (xnpy.ones(2, device=other) + xnpy.ones(2, device=device)).tolist() == [2, 2]
    assert xnpy.ones(2, device=device).to_device(other).device is other


def test_a_host_default_warns_once():
    code = """
        import warnings, xnpy
        with warnings.catch_warnings(record=True) as seen:
            warnings.simplefilter("always")
            for device in ("numpy", "numpy", "cpu"):
                xnpy.randn(3, device=device)
        print([str(each.message) for each in seen])
    """
    assert output_of(code) == "['randn runs on the host because NumpyBackend has no randn of its own']"


def test_importing_is_light():
    code = """
        import os, sys, threading, numpy
        before = dict(os.environ)
        import xnpy
        heavy = {"llvmlite", "ml_dtypes", "platformdirs", "cuda", "torch", "safetensors", "rich"} & set(sys.modules)
        print(heavy, threading.active_count(), before == os.environ)
    """
    assert output_of(code) == "set() 1 True"


def test_a_backend_can_be_told_from_other_objects(device):
    assert isinstance(device, xnpy.Backend) and not isinstance(device.name, xnpy.Backend)


def test_plans_are_frozen_values():
    plan, same = (plugin.Conv(Layout((1, 2, 9)), Layout((3, 2, 3)), stride=2) for _ in range(2))
    assert plan == same == pickle.loads(pickle.dumps(plan)) != plan.as_2d() and hash(plan) == hash(same)
    for name in ("stride", "strides"):
        with pytest.raises(AttributeError):
            setattr(plan, name, 1)


def test_a_transposed_plan_knows_its_output_padding():
    plan = plugin.ConvTranspose(Layout((1, 2, 9)), Layout((2, 3, 3)), stride=3, padding=1, output_padding=2)
    assert (plan.output_padding, plan.as_2d().output_padding) == ((2,), (0, 2))
