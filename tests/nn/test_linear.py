"""`nn.linear` and `nn.Linear` with scales, and with weights of another dtype than x."""

import tracemalloc

import numpy as np
import pytest

import xnpy
from xnpy import nn

OUT, IN = 200, 288
SCALE_SHAPES = [(), (1,), (OUT,), (OUT, 1), (2, 3)]


def drawn(shape, dtype, device, std=1.0):
    return xnpy.astype(xnpy.randn(shape, seed=len(shape) + sum(shape), device=device) * std, dtype)


def wide(x):
    return (x.dequantize() if isinstance(x, xnpy.QuantizedTensor) else x).numpy().astype(np.float64)


def scaled(weight, scale):
    factors = wide(scale)
    if factors.shape == (2, 3):
        return wide(weight) * np.kron(factors, np.ones((128, 128)))[:OUT, :IN]
    return wide(weight) * factors.reshape(-1, 1)


def assert_near(result, wanted, share):
    assert result.shape == wanted.shape
    assert np.abs(wide(result) - wanted).max() < share * np.abs(wanted).max()


@pytest.mark.parametrize("shape", SCALE_SHAPES, ids=str)
@pytest.mark.parametrize("kind", ["int8", "float8_e4m3fn", "float8_e5m2", "float16", "q8_0"])
def test_a_scale_multiplies_any_weight_before_float16_can_overflow(device, kind, shape):
    weight = drawn((OUT, IN), xnpy.float32 if kind == "q8_0" else xnpy.DType[kind], device, 40)
    weight = xnpy.quantize(weight, kind) if kind == "q8_0" else weight
    x, bias = drawn((2, 3, IN), xnpy.float16, device, 1000), drawn((OUT,), xnpy.float16, device, 10)
    scale = drawn(shape, xnpy.bfloat16, device, 1e-4)
    result = nn.linear(x, weight, bias, scale=scale)
    assert result.dtype is xnpy.float16
    assert_near(result, wide(x) @ scaled(weight, scale).T + wide(bias), 0.02 if kind == "q8_0" else 0.002)


@pytest.mark.parametrize("rows", [(), (0,), (40,)], ids=str)
@pytest.mark.parametrize("half", [xnpy.float16, xnpy.bfloat16])
def test_float32_keeps_its_accuracy_on_a_half_weight_and_bias(device, half, rows):
    x = drawn((*rows, IN), xnpy.float32, device, 1e5)
    weight, bias = drawn((IN, OUT), half, device).mT, drawn((OUT,), half, device, 1e3)
    result = nn.linear(x, weight, bias)
    assert result.dtype is xnpy.float32
    np.testing.assert_allclose(result.numpy(), wide(x) @ wide(weight).T + wide(bias), rtol=0, atol=10)


def test_a_float32_bias_is_not_rounded_beside_half_activations(device):
    x, weight = (xnpy.full((1, 1), value, dtype=xnpy.float16, device=device) for value in (60_000, 1))
    result = nn.linear(x, weight, xnpy.asarray([-70_000.0], device=device))
    assert result.dtype is xnpy.float16 and result.tolist() == [[-10_000]]


@pytest.mark.parametrize("rows", [1, 37, 64])
@pytest.mark.parametrize("shape", SCALE_SHAPES[2:], ids=str)
@pytest.mark.parametrize("codes", [xnpy.int8, xnpy.float8_e4m3fn])
def test_a_layer_that_may_round_its_input_replays(device, codes, shape, rows):
    layer = nn.Linear(drawn((OUT, IN), codes, device, 40), scale=drawn(shape, xnpy.float32, device), round_input=True)
    x = drawn((rows, IN), xnpy.bfloat16, device)
    result = xnpy.capture(layer, xnpy.zeros_like(x))(x)
    assert result.tolist() == layer(x).tolist()
    assert_near(result, wide(x) @ scaled(layer.weight, layer.scale).T, 0.06)


def test_the_default_never_expands_a_weight_whole():
    weight = xnpy.ones((8192, 4096), dtype=xnpy.int8, device="numpy")
    x, scale = xnpy.ones(4096, device="numpy"), xnpy.full((64, 32), 0.5, device="numpy")
    tracemalloc.start()
    try:
        assert nn.linear(x, weight, scale=scale).tolist() == [2048] * 8192
        assert tracemalloc.get_traced_memory()[1] < 2 * weight.size
    finally:
        tracemalloc.stop()


def tensors(**shapes):
    dtypes = {"weight": xnpy.float8_e4m3fn, "weight_zero_point": xnpy.int8}
    return {f"up.{name}": xnpy.full(shape, 2, dtype=dtypes.get(name, xnpy.float32)) for name, shape in shapes.items()}


@pytest.mark.parametrize("name", ["weight_scale", "weight_scale_inv"])
def test_a_layer_loads_either_scale_and_multiplies_by_it(name):
    weights = tensors(weight=(3, 4), **{name: (3, 1)})
    layer = nn.Linear.load(weights, "up", round_input=True)
    assert layer.scale is weights[f"up.{name}"] and layer.round_input
    assert layer(xnpy.ones(4, dtype=xnpy.float16)).tolist() == [16] * 3


@pytest.mark.parametrize(
    ("layer", "shapes", "complaint"),
    [
        (nn.Linear, {}, "up.weight_scale or up.weight_scale_inv, since up.weight is float8_e4m3fn"),
        (
            nn.Linear,
            {"weight_scale_inv": (4,)},
            r"up.weight_scale_inv must be of shape \(\), .* of \(3, 4\), got \(4,\)",
        ),
        (nn.Linear, {"weight_scale": (), "weight_scale_inv": ()}, "one scale for up.weight"),
        (nn.Linear, {"weight_scale": (), "weight": (3,)}, "up.weight must be of rank 2"),
        (nn.Linear, {"weight_scale": (), "weight_zero_point": ()}, "up.weight_zero_point must be all 0"),
        (nn.Embedding, {"weight_scale": ()}, "without up.weight_scale, which it cannot use"),
    ],
)
def test_loading_names_the_tensor_that_is_wrong(layer, shapes, complaint):
    with pytest.raises(xnpy.ArgumentError, match=complaint):
        layer.load(tensors(**{"weight": (3, 4), **shapes}), "up")


def test_an_embedding_never_ignores_a_scale():
    with pytest.raises(xnpy.ArgumentError, match=r"without up\.weight_scale"):
        nn.Embedding.load({"up.weight": xnpy.ones((3, 4)), "up.weight_scale": xnpy.full((), 2.0)}, "up")


@pytest.mark.parametrize(
    ("weight", "options", "error", "complaint"),
    [
        (xnpy.int8, {}, ValueError, "scale must be given for a weight of int8"),
        (xnpy.int8, {"scale": xnpy.ones((1, 3))}, ValueError, "scale must be of shape"),
        (xnpy.int8, {"scale": xnpy.ones(3, dtype=xnpy.int8)}, TypeError, "scale must be float16"),
        (xnpy.int8, {"scale": 0.5}, TypeError, "scale must be a Tensor"),
        (xnpy.int8, {"scale": xnpy.ones(3, device="numpy")}, ValueError, "scale must be on cpu"),
        (xnpy.float16, {"round_input": "yes"}, TypeError, "round_input"),
        (xnpy.float16, {"bias": xnpy.ones(3, dtype=xnpy.bfloat16)}, TypeError, "bias must be"),
        (xnpy.float32, {}, TypeError, "weight must be float16 .*, or int8 or a float8 with a scale, got float32"),
        (xnpy.uint8, {"scale": xnpy.ones(3)}, TypeError, "weight must be"),
    ],
)
def test_bad_arguments_are_named(weight, options, error, complaint):
    with pytest.raises(error, match=f"linear: {complaint}"):
        nn.linear(xnpy.ones(4, dtype=xnpy.float16), xnpy.ones((3, 4), dtype=weight), **options)
