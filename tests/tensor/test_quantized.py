import platform

import numpy as np
import pytest
from gguf_files import kind_of, seeded_blocks, values_of

import xnpy
from xnpy import QuantizedTensor, nn
from xnpy.core.formats import BLOCK_FORMATS, PACKABLE_FORMATS, QUANT_FORMATS

every_format = pytest.mark.parametrize("format", QUANT_FORMATS)
packable = pytest.mark.parametrize("format", PACKABLE_FORMATS)


def seeded(format, device):
    return QuantizedTensor(xnpy.asarray(seeded_blocks(format, 40, 768), device=device), format)


@packable
def test_packed_bytes_equal_the_gguf_packages(device, format):
    gguf, random = pytest.importorskip("gguf"), np.random.default_rng(0)
    weight = (random.normal(size=(400, 96)) * 2.0 ** random.integers(-30, 12, (400, 1))).astype(np.float32)
    weight[0], weight[1], weight[2] = 0, 3, np.abs(weight[2]) + 1
    # MXFP4's exponent changes where the logarithm rounds up, which is a little below a power of two.
    weight[3:40] = np.float32(2.0**-9 * (1 - np.arange(37)[:, None] * 2.0**-24))
    q = xnpy.quantize(xnpy.asarray(weight.T, device=device).T, format)
    assert (q.shape, q.tobytes()) == (weight.shape, gguf.quantize(weight, kind_of(format)).tobytes())


@packable
def test_a_block_whose_inverse_scale_overflows_has_codes_of_zero(device, format):
    gguf, weight = pytest.importorskip("gguf"), np.linspace(-1e-39, 2e-39, 96, dtype=np.float32).reshape(32, 3).T
    packed = xnpy.quantize(xnpy.asarray(weight, device=device), format).packed.numpy()
    if format != "mxfp4":
        assert not packed[:, 2 * len(BLOCK_FORMATS[format].scale_offsets) :].any()
    # The package casts infinities to bytes, which gives other codes on other processors.
    if platform.machine() in ("x86_64", "AMD64"):
        with np.errstate(all="ignore"):
            assert packed.tobytes() == gguf.quantize(weight, kind_of(format)).tobytes()


@every_format
def test_the_values_of_any_bytes_equal_the_gguf_packages(device, format):
    record, kind = BLOCK_FORMATS[format], kind_of(format)
    sizes = pytest.importorskip("gguf").GGML_QUANT_SIZES[kind]
    assert (record.gguf_type, record.block_values, record.block_bytes) == (kind, *sizes)
    packed = np.random.default_rng(0).integers(0, 256, (300, 3 * record.block_bytes), np.uint8)
    with np.errstate(all="ignore"):
        wanted = values_of(packed, format)
    q = QuantizedTensor(xnpy.asarray(packed, device=device), format)
    assert q.block_values == record.block_values
    np.testing.assert_array_equal(q.dequantize().numpy(), wanted, strict=True)


@every_format
def test_moves_and_views_keep_the_bytes(device, format):
    q = seeded(format, "numpy")
    moved = q.to_device(device)
    assert (moved.device, moved.shape, moved.format, moved.tobytes()) == (device, q.shape, format, q.tobytes())
    view = moved.reshape((2, -1, 256))
    assert view.shape == (2, 60, 256) and view.packed.storage is moved.packed.storage
    assert QuantizedTensor.frombytes(q.tobytes(), q.shape, format, device=device).tobytes() == q.tobytes()


@every_format
def test_rows_are_looked_up(device, format):
    q, ids = seeded(format, device), np.array([[3, -1], [0, 3]])
    rows = nn.Embedding(q, dtype=xnpy.float16)(xnpy.asarray(ids, device=device))
    np.testing.assert_array_equal(rows.numpy(), q.dequantize().numpy()[ids].astype(np.float16), strict=True)
    with pytest.raises(IndexError):
        nn.embedding(xnpy.asarray([40], device=device), q).numpy()


@every_format
@pytest.mark.parametrize("shape", [(768,), (2, 3, 768), (50, 768)])
def test_linear_is_close_to_the_dequantized_product(device, format, shape):
    q, x = seeded(format, device), xnpy.randn(shape, seed=0, device=device)
    wanted = x.numpy() @ q.dequantize().numpy().T + 1
    got = nn.linear(x, q, xnpy.ones(40, device=device)).numpy()
    assert got.shape == wanted.shape and np.linalg.norm(got - wanted) < 0.01 * np.linalg.norm(wanted)


@packable
@pytest.mark.parametrize("rows", [1, 50])
def test_an_infinite_activation_gives_nan_or_the_right_infinity(device, format, rows):
    q, x = xnpy.quantize(xnpy.ones((4, 64), device=device), format), xnpy.ones((rows, 64), device=device)
    x[:, 5] = np.inf
    got = nn.linear(x, q).numpy()
    assert (np.isnan(got) | np.isposinf(got)).all()


@pytest.mark.parametrize("format", sorted({*QUANT_FORMATS} - {*PACKABLE_FORMATS}))
def test_a_format_without_a_packer_names_the_tool_that_has_one(device, format):
    with pytest.raises(xnpy.ArgumentError, match=f"got '{format}'.*llama-quantize"):
        xnpy.quantize(xnpy.ones(32, device=device), format)
    with pytest.raises(xnpy.ArgumentError, match="llama-quantize"):
        device.quantize(
            seeded(format, device).packed.storage, xnpy.ones(256, device=device).storage, format=format, count=256
        )


@packable
def test_refusals(format):
    with pytest.raises(ValueError, match="quantize: the last axis must be a multiple of 32"):
        xnpy.quantize(xnpy.ones((32, 33)), format)
    for other in (format.upper(), "q4_k_m", "iq2_xs", [format]):
        with pytest.raises(ValueError, match=f"one of {', '.join(PACKABLE_FORMATS)}, got .*llama-quantize"):
            xnpy.quantize(xnpy.ones(32), other)
    with pytest.raises(ValueError, match="frombytes: data"):
        QuantizedTensor.frombytes(b"x", (32,), format)
    with pytest.raises(ValueError, match="multiple of 32"):
        xnpy.quantize(xnpy.ones(64), format).reshape((4, 16))


@packable
@pytest.mark.parametrize("rows", [1, 20])
def test_a_nan_in_a_weight_reaches_the_product_through_quantizing(device, format, rows):
    weight = np.ones((33, 64), np.float32)
    weight[np.arange(32), np.arange(32)] = np.nan
    packed = xnpy.quantize(xnpy.asarray(weight, device=device), format)
    result = nn.linear(xnpy.ones((rows, 64), device=device), packed).numpy()
    # MXFP4 has no NaN, and stores infinities instead.
    assert (~np.isfinite(result) if format == "mxfp4" else np.isnan(result)).tolist() == [[True] * 32 + [False]] * rows
