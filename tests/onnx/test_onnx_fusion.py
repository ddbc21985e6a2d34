"""A fused node gives what its nodes give, and they run as they are where it does not fit."""

import numpy as np
import pytest
from compiled import no_warnings
from onnx_graphs import assert_outputs, by_reference, calls_of, nodes_of, normal, parsed, tensors

import xnpy
import xnpy.onnx

LOWEST = np.finfo(np.float32).min


def checked(proto, inputs, device, tolerance=1e-5):
    """The model, and the calls that it makes."""
    model = xnpy.onnx.load(proto, device)
    assert_outputs(model(inputs), by_reference(proto, inputs), tolerance)
    return model, calls_of(model, inputs)


NUMBERS = {
    name: np.float32(value)
    for name, value in {"one": 1, "two": 2, "half": 0.5, "root": 2**0.5, "eps": 1e-5, "other": 1.5}.items()
}
NORM = """
    mean = ReduceMean<axes=[{axis}]>(x) centred = Sub(x, mean) squares = Pow(centred, two)
    variance = ReduceMean<axes=[{axis}]>(squares) raised = Add(variance, eps) spread = Sqrt(raised)
    normed = Div(centred, spread) scaled = Mul(normed, gain) y = Add(scaled, bias)
"""
GELU = "a = Div(x, {root}) b = Erf(a) c = Add(b, one) d = Mul(x, c) y = Mul(d, half)"


@pytest.mark.parametrize(
    ("nodes", "vector", "op", "is_fused"),
    [
        (NORM.format(axis=-1), (6,), "layer_norm", True),
        (NORM.format(axis=1), (6,), "layer_norm", False),
        (NORM.format(axis=-1), (6, 1), "layer_norm", False),
        (GELU.format(root="root"), (6,), "gelu", True),
        (GELU.format(root="other"), (6,), "gelu", False),
        ("a = MatMul(x, weight) y = Add(bias, a)", (6,), "linear", True),
        ("a = MatMul(x, weight) y = Add(bias, a)", (6, 1), "linear", False),
    ],
)
def test_a_layer(nodes, vector, op, is_fused, device):
    weights = {"gain": normal(*vector), "bias": normal(*vector, seed=1), "weight": normal(6, 6), **NUMBERS}
    proto = parsed(f"(float[2, 6, 6] x) => (float[2, 6, 6] y) {{ {nodes} }}", **weights)
    _, calls = checked(proto, {"x": normal(2, 6, 6)}, device)
    assert any(call.name.startswith(op) for call in calls) == is_fused


@pytest.mark.parametrize(
    ("amounts", "value", "is_fused"),
    [([0, 0, 2, 0, 0, 2], 0, True), ([0, 0, 2, 0, 0, 2], 1, False), ([1, 0, 2, 0, 0, 2], 0, False)],
)
def test_a_convolution_takes_in_its_padding(amounts, value, is_fused, device):
    nodes = "a = Pad(x, amounts, value) y = Conv<pads=[1, 1], strides=[2]>(a, weight)"
    weights = {"amounts": amounts, "value": np.float32(value), "weight": normal(3, 2, 3)}
    proto = parsed(f"(float[1, 2, 9] x) => (float[N, 3, L] y) {{ {nodes} }}", **weights)
    _, calls = checked(proto, {"x": normal(1, 2, 9)}, device)
    assert any(call.name.startswith("pad") for call in calls) != is_fused


def test_a_tensor_is_not_copied_for_its_shape_alone():
    nodes = "a = Transpose(x) b = Reshape(a, flat) c = Shape(b) d = Gather(c, last) y = Unsqueeze(d, first)"
    proto = parsed(f"(float[N, 6] x) => (int64[1] y) {{ {nodes} }}", flat=[3, -1], last=-1, first=[0])
    _, calls = checked(proto, {"x": normal(5, 6)}, "cpu")
    assert {call.op for call in calls} == {"upload"}


@no_warnings
def test_a_long_vector_where_a_pattern_has_a_number_is_not_read_back():
    nodes = """
        size = Size(q) places = Range(zero, size, one) factors = Cast<to=1>(places)
        a = Mul(q, factors) b = MatMul(a, k) c = Softmax(b) y = MatMul(c, k)
    """
    proto = parsed(f"(float[1, 1, 300] q, float[1, 300, 300] k) => (float[1, 1, 300] y) {{ {nodes} }}", zero=0, one=1)
    fast, inputs = xnpy.compile(xnpy.onnx.load(proto)), {"q": normal(1, 1, 300) / 3000, "k": normal(1, 300, 300)}
    for _ in range(3):
        assert_outputs(fast(tensors(inputs, "cpu")), by_reference(proto, inputs))


def test_an_inner_value_that_is_needed_elsewhere_is_not_made_twice():
    nodes = "a = Sigmoid(x) y = Mul(x, a)"
    assert nodes_of(xnpy.onnx.load(parsed(f"(float[3] x) => (float[3] y) {{ {nodes} }}"))) == ["silu"]
    model, _ = checked(parsed(f"(float[3] x) => (float[3] y, float[3] a) {{ {nodes} }}"), {"x": normal(3)}, "cpu")
    assert nodes_of(model) == ["Sigmoid", "Mul"]


def test_constants_are_folded_and_equal_nodes_run_once():
    nodes = "a = Exp(w) b = Add(x, a) c = Add(x, a) y = Mul(b, c) unused = Neg(x)"
    proto = parsed(f"(float[300] x) => (float[300] y) {{ {nodes} }}", w=normal(300, seed=1))
    assert nodes_of(checked(proto, {"x": normal(300)}, "cpu")[0]) == ["Add", "Mul"]


def test_equal_random_nodes_draw_apart():
    nodes = "a = RandomNormalLike(x) b = RandomNormalLike(x) y = Sub(a, b)"
    model = xnpy.onnx.load(parsed(f"(float[4000] x) => (float[4000] y) {{ {nodes} }}"))
    first, second = (model({"x": normal(4000)})["y"].numpy() for _ in range(2))
    assert 1.8 < first.var() < 2.2
    assert abs(np.corrcoef(first, second)[0, 1]) < 0.1


@pytest.mark.parametrize("weight_dtype", [np.int8, np.uint8])
@pytest.mark.parametrize("zero", [0, 3])
def test_a_dynamically_quantized_product(weight_dtype, zero, device):
    nodes = """
        codes, step, zero = DynamicQuantizeLinear(x) sums = MatMulInteger(codes, weight, zero, zeros)
        wide = Cast<to=1>(sums) scale = Mul(step, steps) y = Mul(wide, scale)
    """
    weight = np.random.default_rng(0).integers(0, 256, (1100, 300)).astype(weight_dtype)
    weights = {"weight": weight, "zeros": np.full(300, zero, weight_dtype), "steps": abs(normal(300))}
    proto = parsed(f"(float[3, 1100] x) => (float[3, 300] y) {{ {nodes} }}", **weights)
    model, _ = checked(proto, {"x": normal(3, 1100)}, device)
    assert ("linear_of_codes" in nodes_of(model)) == (zero == 0)


def test_integer_products_are_exact_past_the_digits_of_float32(device):
    proto = parsed("(uint8[1, N] a, uint8[N, 1] b) => (int32[1, 1] y) { y = MatMulInteger(a, b) }")
    full = np.full((1, 3001), 255, np.uint8)
    assert xnpy.onnx.load(proto, device)({"a": full, "b": full.T})["y"].item() == 3001 * 255 * 255


def _attention(mask_nodes, fill, *, guard=""):
    """Four heads on two, with `past` keys before the first query."""
    repeat = "{0}1 = Unsqueeze({0}, axis2) {0}2 = Expand({0}1, times) {0}3 = Reshape({0}2, merged)"
    nodes = f"""
        shape = Shape(q) queries = Gather(shape, two) sizes = Shape(k) keys = Gather(sizes, two)
        past = Sub(keys, queries) of_keys = Range(zero, keys, one) range = Range(past, keys, one)
        of_queries = Unsqueeze(range, axis1) is_earlier = LessOrEqual(of_keys, of_queries)
        always = GreaterOrEqual(of_queries, zero) padding = Unsqueeze(is_key, axes12)
        {mask_nodes} mask = Where(seen, nothing, fill)
        {repeat.format("k")} {repeat.format("v")}
        turned = Transpose<perm=[0, 1, 3, 2]>(k3) products = MatMul(q, turned) scores = Mul(products, scale)
        masked = Add(scores, mask) {"weights" if not guard else "raw"} = Softmax<axis=-1>(masked) {guard}
        y = MatMul(weights, v3)
    """
    ports = (
        "(float[2, 4, Q, 8] q, float[2, 2, K, 8] k, float[2, 2, K, 8] v, bool[2, K] is_key) => (float[2, 4, Q, 8] y)"
    )
    integers = {"zero": 0, "one": 1, "two": 2, "axis1": [1], "axis2": [2], "axes12": [1, 2]}
    shapes = {"times": [1, 1, 2, 1, 1], "merged": [2, 4, -1, 8]}
    floats = {"nothing": np.float32(0), "fill": np.float32(fill), "scale": np.float32(0.3)}
    return parsed(f"{ports} {{ {nodes} }}", **integers, **shapes, **floats)


def _inputs(queries, keys):
    """One entry is padded on the left, so that its first queries see no key, and one on the right."""
    is_key = np.stack([np.arange(keys) >= keys // 2, np.arange(keys) < keys - 5])
    return {
        "q": normal(2, 4, queries, 8),
        "k": normal(2, 2, keys, 8),
        "v": normal(2, 2, keys, 8, seed=1),
        "is_key": is_key,
    }


MASKS = {
    "causal": "seen = Identity(is_earlier)",
    "causal with padding": "seen = And(is_earlier, padding)",
    "padding": "seen = And(always, padding)",
    "nothing": "seen = Identity(always)",
    "strictly earlier": "before = Less(of_keys, of_queries) seen = And(before, padding)",
    "by data": "turned_padding = Transpose<perm=[0, 1, 3, 2]>(padding) last = Gather<axis=2>(turned_padding, range) "
    "seen = And(is_earlier, last)",
}
GUARD = "is_nan = IsNaN(raw) weights = Where(is_nan, nothing, raw)"


@pytest.mark.parametrize(("queries", "keys"), [(3, 20), (40, 40), (400, 430)])
@pytest.mark.parametrize(("fill", "guard"), [(LOWEST, ""), (-np.inf, GUARD), (-3, "")])
@pytest.mark.parametrize("mask", MASKS)
def test_attention_with_any_mask(mask, fill, guard, queries, keys, tuned):
    _, calls = checked(_attention(MASKS[mask], fill, guard=guard), _inputs(queries, keys), tuned)
    assert [call.op for call in calls if call.op in ("attention", "softmax", "gemm")] == ["attention"]


@pytest.mark.parametrize(
    ("mask", "dtypes"),
    [("causal", []), ("nothing", []), ("causal with padding", [xnpy.bool]), ("strictly earlier", [xnpy.float32])],
)
def test_the_kernel_gets_only_the_part_of_the_mask_that_depends_on_data(mask, dtypes):
    calls = calls_of(xnpy.onnx.load(_attention(MASKS[mask], LOWEST)), _inputs(400, 400))
    (attention,) = (call for call in calls if call.op == "attention")
    assert [dtype for dtype, _ in attention.operands[4:]] == dtypes


SCORES = {
    "a bias and a mask": ("b = Add(a, bias) c = Add(b, other) weights = Softmax(c)", True),
    "a chosen fill": ("b = Where(seen, a, low) weights = Softmax(b)", True),
    "a fill that hides nothing": ("b = Where(seen, a, cap) weights = Softmax(b)", False),
    "a cap": ("b = Div(a, cap) c = Tanh(b) d = Mul(c, cap) e = Add(d, bias) weights = Softmax(e)", True),
    "no cap": ("b = Div(a, cap) c = Tanh(b) d = Mul(c, two) weights = Softmax(d)", False),
    "along the queries": ("weights = Softmax<axis=2>(a)", False),
}


@pytest.mark.parametrize(("nodes", "is_fused"), SCORES.values(), ids=SCORES)
def test_what_may_stand_between_the_two_products(nodes, is_fused, device):
    ports = "(float[1, 2, 5, 5] q, float[1, 2, 5, 5] k, float[1, 2, 5, 5] v) => (float[1, 2, 5, 5] y)"
    numbers = {"low": np.float32(-1e9), "cap": np.float32(3), "two": np.float32(2)}
    masks = {"bias": normal(2, 5, 5), "other": normal(5), "seen": np.tri(5, k=-1, dtype=bool)}
    proto = parsed(f"{ports} {{ a = MatMul(q, k) {nodes} y = MatMul(weights, v) }}", **numbers, **masks)
    _, calls = checked(proto, {name: normal(1, 2, 5, 5, seed=i) * 4 for i, name in enumerate("qkv")}, device, 3e-5)
    assert any(call.op.endswith("attention") for call in calls) == is_fused


def test_a_softmax_in_float32_between_half_products(device):
    ports = "(float16[1, 2, 16, 16] q, float16[1, 2, 16, 16] k, float16[1, 2, 16, 16] v) => (float16[1, 2, 16, 16] y)"
    nodes = "a = MatMul(q, k) b = Cast<to=1>(a) c = Softmax(b) d = Cast<to=10>(c) y = MatMul(d, v)"
    inputs = {name: normal(1, 2, 16, 16, seed=i).astype(np.float16) / 2 for i, name in enumerate("qkv")}
    assert nodes_of(checked(parsed(f"{ports} {{ {nodes} }}"), inputs, device, 3e-3)[0]) == ["attention"]
