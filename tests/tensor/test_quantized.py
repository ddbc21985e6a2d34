from typing import get_args

import numpy as np
import pytest

import xnpy
from xnpy import QuantizedTensor, nn
from xnpy.core.formats import BLOCK_FORMATS

WEIGHT = np.random.default_rng(0).normal(size=(40, 96)).astype(np.float32)

pytestmark = pytest.mark.parametrize("format", get_args(xnpy.QuantFormat))


def test_bytes_and_values_equal_the_gguf_packages(device, format):
    gguf = pytest.importorskip("gguf")
    kind, q = gguf.GGMLQuantizationType[format.upper()], xnpy.quantize(xnpy.asarray(WEIGHT.T, device=device).T, format)
    packed = gguf.quantize(WEIGHT, kind)
    record = BLOCK_FORMATS[format]
    assert (record.gguf_type, record.block_values, record.block_bytes) == (kind, *gguf.GGML_QUANT_SIZES[kind])
    assert (q.shape, q.tobytes()) == (WEIGHT.shape, packed.tobytes())
    np.testing.assert_array_equal(q.dequantize().numpy(), gguf.dequantize(packed, kind))


def test_moves_and_views_keep_the_bytes(device, format):
    q = xnpy.quantize(xnpy.asarray(WEIGHT), format)
    moved = q.to_device(device)
    assert (moved.device, moved.shape, moved.format, moved.tobytes()) == (device, q.shape, format, q.tobytes())
    assert xnpy.quantize(xnpy.asarray(WEIGHT, device=device), format).tobytes() == q.tobytes()
    view = moved.reshape((2, -1, 32))
    assert view.shape == (2, 60, 32) and view.packed.storage is moved.packed.storage
    assert QuantizedTensor.frombytes(q.tobytes(), q.shape, format, device=device).tobytes() == q.tobytes()


def test_rows_are_looked_up(device, format):
    q, ids = xnpy.quantize(xnpy.asarray(WEIGHT, device=device), format), np.array([[3, -1], [0, 3]])
    rows = nn.Embedding(q, dtype=xnpy.float16)(xnpy.asarray(ids, device=device))
    np.testing.assert_array_equal(rows.numpy(), q.dequantize().numpy()[ids].astype(np.float16), strict=True)
    with pytest.raises(IndexError):
        nn.embedding(xnpy.asarray([40], device=device), q).numpy()


@pytest.mark.parametrize("shape", [(96,), (2, 3, 96), (50, 96)])
def test_linear_is_close_to_the_dequantized_product(device, format, shape):
    q, x = xnpy.quantize(xnpy.asarray(WEIGHT, device=device), format), xnpy.randn(shape, seed=0, device=device)
    wanted = x.numpy() @ q.dequantize().numpy().T + 1
    got = nn.linear(x, q, xnpy.ones(40, device=device)).numpy()
    assert got.shape == wanted.shape and np.linalg.norm(got - wanted) < 0.01 * np.linalg.norm(wanted)


@pytest.mark.parametrize("rows", [1, 50])
def test_an_infinite_activation_gives_nan_or_the_right_infinity(device, format, rows):
    q, x = xnpy.quantize(xnpy.ones((4, 64), device=device), format), xnpy.ones((rows, 64), device=device)
    x[:, 5] = np.inf
    got = nn.linear(x, q).numpy()
    assert (np.isnan(got) | np.isposinf(got)).all()


def test_refusals(format):
    with pytest.raises(ValueError, match="quantize: the last axis must be a multiple of 32"):
        xnpy.quantize(xnpy.ones((32, 33)), format)
    with pytest.raises(ValueError, match="one of q4_0, q8_0"):
        xnpy.quantize(xnpy.ones(32), format.upper())
    with pytest.raises(ValueError, match="frombytes: data"):
        QuantizedTensor.frombytes(b"x", (32,), format)
    with pytest.raises(ValueError, match="multiple of 32"):
        xnpy.quantize(xnpy.ones(64), format).reshape((4, 16))


@pytest.mark.parametrize("rows", [1, 20])
def test_a_nan_in_a_weight_reaches_the_product_through_quantizing(device, format, rows):
    weight = np.ones((33, 64), np.float32)
    weight[np.arange(32), np.arange(32)] = np.nan
    packed = xnpy.quantize(xnpy.asarray(weight, device=device), format)
    is_nan = xnpy.isnan(nn.linear(xnpy.ones((rows, 64), device=device), packed))
    assert is_nan.tolist() == [[True] * 32 + [False]] * rows
