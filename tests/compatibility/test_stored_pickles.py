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
