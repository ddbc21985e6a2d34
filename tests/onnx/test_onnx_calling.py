"""What goes into a model, and what comes out."""

import copy
import re
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from compiled import no_warnings
from onnx_graphs import normal, parsed
from support import output_of

import xnpy
import xnpy.onnx

WEIGHT = normal(300, 3)


def lookup(device=None, dtype=None):
    ports = "(int64[batch, 2] ids, float[batch, ?, 3] bias) => (float[batch, 2, 3] y, int64[3] sizes)"
    proto = parsed(f"{ports} {{ rows = Gather(w, ids) y = Add(rows, bias) sizes = Shape(y) }}", w=WEIGHT)
    return xnpy.onnx.load(proto, device, dtype)


IDS, BIAS = np.array([[1, 2], [299, -1]]), normal(2, 1, 3)


def test_it_describes_its_inputs_and_outputs_in_order():
    model = lookup()
    described = [(name, port.dtype, port.shape) for name, port in (model.inputs | model.outputs).items()]
    assert described == [
        ("ids", xnpy.int64, ("batch", 2)),
        ("bias", xnpy.float32, ("batch", None, 3)),
        ("y", xnpy.float32, ("batch", 2, 3)),
        ("sizes", xnpy.int64, (3,)),
    ]
    assert repr(model).startswith("<Model on cpu: ('ids': int64['batch', 2], 'bias': float32['batch', ?, 3]) -> ")


def test_it_takes_tensors_arrays_and_lists(device):
    model = lookup(device)
    for form in lambda x: xnpy.asarray(x, device=device), np.asarray, np.ndarray.tolist:
        results = model({"bias": form(BIAS), "ids": form(IDS)})
        assert [(name, x.device) for name, x in results.items()] == [("y", device), ("sizes", device)]
        assert np.array_equal(results["y"].numpy(), WEIGHT[IDS] + BIAS)
        assert results["sizes"].tolist() == [2, 2, 3]


@pytest.mark.parametrize(
    ("inputs", "error", "says"),
    [
        ({"ids": IDS}, xnpy.ArgumentError, "must be ['ids', 'bias'], got ['ids']"),
        ({"ids": IDS, "bias": BIAS, "mask": IDS}, xnpy.ArgumentError, "got ['ids', 'bias', 'mask']"),
        ([IDS, BIAS], xnpy.DTypeError, "a dict of its inputs ['ids', 'bias'], got list"),
        ({"ids": IDS.astype("i4"), "bias": BIAS}, xnpy.DTypeError, "'ids' must be int64['batch', 2], got int32[2, 2]"),
        ({"ids": [[0.5, 1]], "bias": BIAS}, xnpy.DTypeError, "'ids' must be int64"),
        ({"ids": [[1], [1, 2]], "bias": BIAS}, xnpy.ArgumentError, "'ids' must be int64['batch', 2]"),
        ({"ids": None, "bias": BIAS}, xnpy.DTypeError, "'ids' must be int64['batch', 2]"),
        ({"ids": IDS[0], "bias": BIAS}, xnpy.ArgumentError, "'ids' must be int64['batch', 2], got int64[2]"),
        ({"ids": IDS[:, :1], "bias": BIAS}, xnpy.ArgumentError, "got int64[2, 1]"),
        ({"ids": IDS, "bias": normal(3, 1, 3)}, xnpy.ArgumentError, "one length, got 2 in 'ids' and 3 in 'bias'"),
        ({"ids": IDS + 1, "bias": BIAS}, xnpy.IndexRangeError, "Gather 'rows': "),
        ({"ids": xnpy.asarray(IDS, device="numpy"), "bias": BIAS}, xnpy.DeviceMismatchError, "'ids' must be on cpu"),
    ],
)  # fmt: skip
def test_a_wrong_input_names_what_was_expected(inputs, error, says):
    with pytest.raises(error, match=re.escape(says)):
        lookup()(inputs)


@pytest.mark.parametrize("dtype", [xnpy.bfloat16, xnpy.float64], ids=str)
def test_a_dtype_casts_the_floats_and_nothing_else(dtype, device):
    model = lookup(device, dtype)
    results = model({"ids": IDS, "bias": BIAS})
    assert [x.dtype for x in results.values()] == [x.dtype for x in model.outputs.values()] == [dtype, xnpy.int64]
    assert np.array_equal(results["y"].numpy(), WEIGHT.astype(dtype.numpy)[IDS] + BIAS.astype(dtype.numpy))


@pytest.mark.filterwarnings("error::RuntimeWarning")
@pytest.mark.parametrize(
    ("nodes", "number", "expected"),
    [
        ("bound = Clip(x, number) y = Div(x, bound)", 1e-12, [0, 1]),
        ("bound = Max(x, number) y = Div(x, bound)", 1e-12, [0, 1]),
        ("none = Less(x, x) hidden = Where(none, x, number) y = Softmax(hidden)", -1e9, [0.5, 0.5]),
        ("y = Div(x, number)", 2**17, [0, 2**-7]),
    ],
)
def test_a_lone_number_keeps_its_purpose_in_float16(nodes, number, expected, device):
    proto = parsed(f"(float[2] x) => (float[2] y) {{ {nodes} }}", number=np.float32(number))
    assert xnpy.onnx.load(proto, device, xnpy.float16)({"x": np.float16([0, 1024])})["y"].tolist() == expected


def test_a_float32_input_keeps_its_digits_until_it_meets_a_weight(device):
    rates = np.geomspace(1, 1e-4, 160, dtype=np.float32)
    proto = parsed("(float[1] time) => (float[160] y) { angles = Mul(time, rates) y = Sin(angles) }", rates=rates)
    result = xnpy.onnx.load(proto, device, xnpy.bfloat16)({"time": [999]})["y"]
    np.testing.assert_allclose(result.numpy().astype(float), np.sin(999 * rates), atol=4e-3)


@pytest.mark.parametrize("wrap", [lambda model: model, xnpy.compile])
def test_an_output_shares_no_memory(wrap, device):
    ports = """(float[2, 3] x)
        => (float[2, 3] x, float[3, 2] turned, float[300, 3] w, float[2] small, float[2, 3] a, float[2, 3] b)"""
    proto = parsed(f"{ports} {{ turned = Transpose(x) a = Neg(x) b = Neg(x) }}", w=WEIGHT, small=normal(2))
    model, x = wrap(xnpy.onnx.load(proto, device)), xnpy.asarray(given := normal(2, 3), device=device)
    for _ in range(4):
        for result, expected in zip(
            model({"x": x}).values(), [given, given.T, WEIGHT, normal(2), -given, -given], strict=True
        ):
            assert result.layout.is_contiguous
            assert np.array_equal(result.numpy(), expected)
            result[...] = 0


def test_a_copy_runs_and_convert_says_where_to_ask():
    holder = {"encoder": lookup()}
    assert np.array_equal(copy.deepcopy(holder)["encoder"]({"ids": IDS, "bias": BIAS})["y"].numpy(), WEIGHT[IDS] + BIAS)
    with pytest.raises(xnpy.ArgumentError, match=r"model\['encoder'\] is an ONNX model; .*onnx\.load"):
        xnpy.nn.convert(holder, dtype=xnpy.float16)


def test_a_mask_that_is_too_short_to_look_up_in_names_the_axis():
    nodes = "size = Size(ids) places = Range(zero, size, one) y = Gather(mask, places)"
    model = xnpy.onnx.load(parsed(f"(int64[N] ids, int64[N] mask) => (int64[N] y) {{ {nodes} }}", zero=0, one=1))
    with pytest.raises(xnpy.ArgumentError, match="'N' must have one length, got 3 in 'ids' and 2 in 'mask'"):
        model({"ids": [5, 6, 7], "mask": [1, 1]})


def test_threads_share_a_model(tuned):
    model = lookup(tuned)

    def work(seed):
        ids, bias = np.full((seed + 1, 2), seed), normal(seed + 1, 1, 3)
        return all(
            np.array_equal(model({"ids": ids, "bias": bias})["y"].numpy(), WEIGHT[ids] + bias) for _ in range(50)
        )

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(work, range(4))) == [True] * 4


@no_warnings
def test_two_models_under_one_compiled_function_keep_their_own_weights(tuned):
    fast, x = xnpy.compile(lambda model, x: model({"x": x})["y"]), xnpy.ones(300, device=tuned)
    text = "(float[300] x) => (float[300] y) { a = Mul(x, w) y = Add(a, small) }"
    protos = [parsed(text, w=np.full(300, i, np.float32), small=np.float32(i)) for i in (1, 2)]
    models = [xnpy.onnx.load(proto, tuned) for proto in protos]
    assert [fast(model, x)[0].item() for model in models * 4] == [2, 4] * 4


def test_a_call_frees_each_value_after_its_last_use_and_a_dropped_model_its_weights(tmp_path):
    """In a process of its own, since the peak is the process's."""
    size, nodes = 1 << 18, " ".join(f"x{i + 1} = Add(x{i}, w)" for i in range(40))
    proto = parsed(f"(float[{size}] x0) => (float[{size}] x40) {{ {nodes} }}", w=np.ones(size, np.float32))
    (path := tmp_path / "model.onnx").write_bytes(proto.SerializeToString())
    code = f"""
        import xnpy.onnx
        total = xnpy.onnx.load({str(path)!r})({{"x0": xnpy.zeros({size})}})["x40"][0].item()
        stats = xnpy.backend("cpu").memory_stats()
        print(total, stats.peak, stats.live)
    """
    total, peak, live = map(float, output_of(code).split())
    assert total == 40 and peak <= 5 * 4 * size and live < size
