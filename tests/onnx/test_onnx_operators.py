"""Options that the onnx package has no node case for, against onnxruntime."""

import numpy as np
import pytest
from compiled import no_warnings
from onnx_graphs import assert_outputs, by_onnxruntime, normal, parsed

import xnpy
import xnpy.onnx


def check(text, inputs, device, opset=17, **weights):
    proto = parsed(text, opset, **weights)
    assert_outputs(xnpy.onnx.load(proto, device)(inputs), by_onnxruntime(proto, inputs))


@pytest.mark.parametrize("lengths", ["", "lengths"])
@pytest.mark.parametrize("direction", ["forward", "reverse", "bidirectional"])
@pytest.mark.parametrize(
    ("name", "gates", "options"),
    [("RNN", 1, ""), ("GRU", 3, ""), ("GRU", 3, ", linear_before_reset=1"), ("LSTM", 4, ""), ("LSTM", 4, ", clip=0.5")],
)
def test_a_recurrent_layer(name, gates, options, direction, lengths, tuned):
    ways = 1 + (direction == "bidirectional")
    weights = {"w": normal(ways, gates * 4, 3), "r": normal(ways, gates * 4, 4) / 2, "b": normal(ways, gates * 8)}
    node = f'y, last = {name}<hidden_size=4, direction="{direction}"{options}>(x, w, r, b, "{lengths}", h)'
    inputs = {"x": normal(5, 3, 3), "h": normal(ways, 3, 4), "lengths": np.array([3, 5, 0], np.int32)}
    ports = "(float[T, B, 3] x, float[D, B, 4] h, int32[B] lengths) => (float[T, D, B, 4] y, float[D, B, 4] last)"
    check(f"{ports} {{ {node} }}", inputs, tuned, **weights)


@pytest.mark.parametrize(
    ("node", "x", "w"),
    [
        (
            "Conv<group=2, strides=[2, 1, 2], dilations=[2, 1, 1], pads=[1, 0, 2, 2, 1, 0]>(x, w)",
            (2, 4, 7, 5, 6),
            (6, 2, 2, 3, 2),
        ),
        ('Conv<auto_pad="SAME_LOWER", strides=[2]>(x, w)', (1, 2, 9), (3, 2, 4)),
        (
            "ConvTranspose<group=2, strides=[2, 3], pads=[0, 1, 2, 0], output_padding=[1, 0]>(x, w)",
            (1, 4, 3, 4),
            (4, 3, 3, 3),
        ),
        ("ConvTranspose<strides=[2, 1, 2], pads=[1, 0, 0, 1, 0, 1]>(x, w)", (2, 2, 3, 3, 2), (2, 3, 3, 2, 2)),
        ("MaxPool<kernel_shape=[3, 2], strides=[2, 2], pads=[0, 1, 2, 0], ceil_mode=1>(x)", (1, 2, 8, 7), ()),
        ("AveragePool<kernel_shape=[3], strides=[2], pads=[2, 0]>(x)", (2, 2, 8), ()),
    ],
)
def test_a_window(node, x, w, tuned):
    axes = ", ".join("?" * len(x))
    check(f"(float[{axes}] x) => (float[{axes}] y) {{ y = {node} }}", {"x": normal(*x)}, tuned, w=normal(*w))


@pytest.mark.parametrize("scales", [[1, 1, 2, 3], [1, 1, 0.6, 1.7]])
@pytest.mark.parametrize("coordinates", ["half_pixel", "align_corners", "asymmetric", "pytorch_half_pixel"])
@pytest.mark.parametrize("mode", ["nearest", "linear", "cubic"])
def test_resizing(mode, coordinates, scales, tuned):
    node = f'y = Resize<mode="{mode}", coordinate_transformation_mode="{coordinates}">(x, "", scales)'
    text = f"(float[1, 2, 7, 8] x) => (float[1, 2, H, W] y) {{ {node} }}"
    check(text, {"x": normal(1, 2, 7, 8)}, tuned, scales=np.float32(scales))


@pytest.mark.parametrize("scale", [0.6, 0.8, 1.1, 1.2])
@pytest.mark.parametrize(
    ("node", "opset"),
    [
        ('Resize<coordinate_transformation_mode="asymmetric", nearest_mode="floor">(x, "", scales)', 17),
        ('Resize(x, "", scales)', 17),
        ("Resize(x, scales)", 10),
    ],
)
def test_the_nearest_pixel_far_along_an_axis(node, opset, scale):
    text = f"(float[1, 1, 100, 9] x) => (float[1, 1, H, W] y) {{ y = {node} }}"
    check(text, {"x": normal(1, 1, 100, 9)}, "cpu", opset, scales=np.float32([1, 1, scale, 2]))


COLLECTING = """(float[N, 3] x, float limit) => (float[3] total, float[M, 3] totals, float[M, 3] rows) {
    shape = Shape(x) count = Gather(shape, zero) none = SequenceEmpty<dtype=1>() yes = Cast<to=9>(count)
    total, list, totals = Loop<body = step (int64 i, bool on, float[3] sum, seq(float[3]) seen)
        => (bool goes_on, float[3] new, seq(float[3]) more, float[3] shown) {
        row = Gather(x, i) new = Add(sum, row) more = SequenceInsert(seen, row) shown = Identity(new)
        peak = ReduceMax<keepdims=0>(new) goes_on = Less(peak, limit)
    }>(count, yes, start, none)
    rows = ConcatFromSequence<axis=0, new_axis=1>(list)
}"""


@pytest.mark.parametrize("limit", [0, 2, 100])
def test_a_loop_that_data_ends(limit, tuned):
    inputs = {"x": abs(normal(6, 3)), "limit": np.array(limit, np.float32)}
    check(COLLECTING, inputs, tuned, zero=0, start=np.zeros(3, np.float32))


BRANCHING = """(float[N] x) => (float[M] y) {
    size = Size(x) is_four = Equal(size, four)
    y = If<
        then_branch = a () => (float[2] top) { two = Reshape(x, square) top = ReduceMax<axes=[1], keepdims=0>(two) },
        else_branch = b () => (float[N] minus) { minus = Neg(x) }
    >(is_four)
}"""


@no_warnings
def test_a_branch_that_shapes_choose_is_compiled(tuned):
    proto = parsed(BRANCHING, four=4, square=[2, 2])
    fast = xnpy.compile(xnpy.onnx.load(proto, tuned))
    for seed, size in enumerate([3, 4] * 3):
        x = normal(size, seed=seed)
        assert_outputs(fast({"x": xnpy.asarray(x, device=tuned)}), by_onnxruntime(proto, {"x": x}))
    assert fast.explain().count("1 replayed") == 2


@no_warnings
def test_a_shape_that_is_made_of_long_vectors_is_not_read_back(tuned):
    nodes = """
        size = Shape(x) ones = ConstantOfShape<value=float[1] {1}>(size) found = NonZero(ones)
        places = Gather(found, zero) halves = Gather(table, places) end = ReduceMax(halves)
        head = Slice(x, start, end) y = Neg(head)
    """
    proto = parsed(f"(float[N] x) => (float[M] y) {{ {nodes} }}", zero=0, start=[0], table=np.arange(900) // 2)
    fast, x = xnpy.compile(xnpy.onnx.load(proto, tuned)), xnpy.asarray(normal(601), device=tuned)
    for _ in range(3):
        assert np.array_equal(fast({"x": x})["y"].numpy(), -normal(601)[:300])


def test_older_opsets_keep_their_meaning(tuned):
    nodes = """
        a = Softmax(x) b = Slice<starts=[1], ends=[9], axes=[2]>(a) c = Clip<max=0.1>(b)
        y = Pad<pads=[0, 1, 0, 0, 0, 2], value=7.0>(c)
    """
    check(f"(float[2, 3, 4] x) => (float[2, 4, 5] y) {{ {nodes} }}", {"x": normal(2, 3, 4)}, tuned, 9)


def test_older_bounds_suit_a_half_type(tuned):
    check("(float16[9] x) => (float16[9] y) { y = Clip<min=0.25>(x) }", {"x": normal(9).astype("f2")}, tuned, 9)
