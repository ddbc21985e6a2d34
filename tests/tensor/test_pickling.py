"""Tensors travel through pickle."""

import copy
import multiprocessing
import operator
import pickle

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from support import VIEWS, sample

import xnpy


@pytest.mark.parametrize("protocol", [2, 4, 5])
def test_tensors_pickle(device, protocol):
    for dtype in xnpy.DType:
        for key in VIEWS:
            back = pickle.loads(pickle.dumps(xnpy.asarray(sample(dtype), device=device).T[key], protocol))
            assert_array_equal(back.numpy(), sample(dtype).T[key], strict=True)
            assert back.device is device and not back.storage.readonly
    weights = xnpy.Weights({"q": xnpy.quantize(xnpy.randn((2, 32), device=device), "q4_0")}, {"a": 1})
    back = pickle.loads(pickle.dumps(weights, protocol))
    assert (back["q"].tobytes(), back["q"].shape, back.metadata) == (weights["q"].tobytes(), (2, 32), {"a": 1})


def test_protocol_5_carries_the_bytes_out_of_band_without_a_copy():
    x, buffers = xnpy.arange(100_000), []
    header = pickle.dumps(x, 5, buffer_callback=buffers.append)
    assert len(header) < 200 and np.shares_memory(np.asarray(buffers[0]), np.asarray(x))
    assert pickle.loads(header, buffers=[bytes(buffers[0])])[-1].item() == 99_999


def test_multiprocessing_carries_tensors():
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        assert pool.apply(operator.neg, [xnpy.arange(3.0)]).tolist() == [0, -1, -2]


@pytest.mark.parametrize("copied", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_a_copy_of_a_model_holds_the_backend_of_its_tensors(device, copied):
    model = copied({"device": device, "weight": xnpy.ones(2, device=device)})
    assert model["device"] is model["weight"].device is device


def test_a_shallow_copy_of_a_backend_has_settings_of_its_own(device):
    twin = copy.copy(device)
    twin.reduced_precision_f32 = True
    assert (type(twin), twin.name, device.reduced_precision_f32) == (type(device), device.name, False)
