"""The files in pickles/ were written by the release that they name, and are never written again."""

import pickle

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from support import ROOT

import xnpy

MATRIX = np.arange(6).reshape(2, 3)
RAMP_AS_Q4_0 = bytes.fromhex("0040809191a2a2b3b3c4c4d5d5e6e6f7f7f8")


@pytest.fixture(params=["0.1.0-protocol-2", "0.1.0-protocol-5"])
def stored(request):
    return pickle.loads((ROOT / f"tests/compatibility/pickles/{request.param}.pickle").read_bytes())


def test_dtypes_and_tensors_of_each(stored):
    names = ["bool", "uint8", "int32", "uint32", "int64", "float16", "bfloat16", "float32", "float64"]
    for name, (dtype, x) in zip(names, stored["tensors"].items(), strict=True):
        assert dtype is x.dtype is getattr(xnpy, name) and x.device is xnpy.backend("cpu")
        assert_array_equal(x.numpy(), MATRIX.T.astype(dtype.numpy), strict=True)


def test_a_tensor_returns_to_its_backend(stored):
    assert stored["on_numpy"].device is xnpy.backend("numpy") and stored["on_numpy"].tolist() == MATRIX.tolist()


def test_quantized_tensors(stored):
    q4_0, q8_0 = stored["quantized"].values()
    assert (q4_0.format, q4_0.shape, q4_0.tobytes()) == ("q4_0", (32,), RAMP_AS_Q4_0)
    assert (q8_0.format, q8_0.dequantize().tolist()) == ("q8_0", list(range(96, 128)))


def test_a_layout(stored):
    assert stored["layout"] == xnpy.Layout((2, 3), (-3, 1), 3)


def test_weights(stored):
    weights = stored["weights"]
    assert type(weights) is xnpy.Weights and weights.metadata == {"format": "pt"}
    assert (weights.tensor("plain").tolist(), weights["quantized"].tobytes()) == (MATRIX.tolist(), RAMP_AS_Q4_0)


def test_a_stored_pickle_still_opens():
    stored = b"\x80\x03cxnpy.tensor.pickling\nrebuild\n"
    stored += b"(C\x04\x80?\x00@Vbfloat16\nK\x02\x85Vcpu\nVxnpy.backends.cpu:CpuBackend\ntR."
    assert repr(pickle.loads(stored)) == "Tensor([1., 2.], dtype=bfloat16, device=cpu)"


def test_stored_pickles_of_the_other_values_still_open():
    packed = b"cxnpy.tensor.pickling\nrebuild\n(C\x12\x00@" + b"\x99" * 16
    packed += b"Vuint8\nK\x12\x85Vcpu\nVxnpy.backends.cpu:CpuBackend\ntR"
    weight = pickle.loads(b"\x80\x03cxnpy.tensor.quantized\nQuantizedTensor\n(" + packed + b"Vq4_0\ntR.")
    assert weight.dequantize().tolist() == [2] * 32
    assert pickle.loads(b"cbuiltins\ngetattr\n(cxnpy.core.dtypes\nDType\nVint32\ntR.") is xnpy.int32
    layout = pickle.loads(b"\x80\x03cxnpy.core.layout\nLayout\n(K\x02\x85K\x03\x85K\x01tR.")
    assert layout == xnpy.Layout((2,), (3,), 1)
