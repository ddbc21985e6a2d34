"""Files, and what is refused."""

import os
import pickle

import numpy as np
import onnx
import pytest
from onnx_graphs import normal, parsed

import xnpy
import xnpy.onnx

WEIGHT = normal(30, 20)
POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 9\n"


def product():
    return parsed("(float[N, 30] x) => (float[N, 20] y) { y = MatMul(x, w) }", w=WEIGHT)


def assert_loads(path):
    assert np.array_equal(xnpy.onnx.load(path)({"x": np.eye(30, dtype=np.float32)})["y"].numpy(), WEIGHT)


@pytest.fixture
def split(tmp_path):
    """A model with its weight in model.data."""
    (tmp_path / "folder").mkdir()
    onnx.save(product(), path := tmp_path / "folder/model.onnx", save_as_external_data=True, location="model.data")
    return path


def with_entry(path, key, value):
    proto = onnx.load(path, load_external_data=False)
    (entry,) = (each for each in proto.graph.initializer[0].external_data if each.key == key)
    entry.value = str(value)
    path.write_bytes(proto.SerializeToString())


def test_a_path_of_any_name_or_a_proto_loads(split, tmp_path, monkeypatch):
    (named := tmp_path / "modèle 1.json").write_bytes(product().SerializeToString())
    monkeypatch.setenv("HOME", str(tmp_path))
    for given in product(), named, split, "~/folder/model.onnx":
        assert_loads(given)


def test_the_proto_is_left_as_it_is_and_the_files_are_not_needed_again(split):
    proto = product()
    xnpy.onnx.load(proto, dtype=xnpy.float16)
    assert proto == product()
    model = xnpy.onnx.load(split)
    split.with_suffix(".data").write_bytes(bytes(2400))
    assert np.array_equal(model({"x": np.eye(30, dtype=np.float32)})["y"].numpy(), WEIGHT)


def test_a_file_that_is_cut_anywhere_is_refused(tmp_path):
    whole, path = parsed("(float[2] x) => (float[2] y) { y = Add(x, w) }", w=normal(2)), tmp_path / "cut.onnx"
    del whole.opset_import[1:]
    for length in range(whole.ByteSize()):
        path.write_bytes(whole.SerializeToString()[:length])
        with pytest.raises(xnpy.FileFormatError, match=r"cut\.onnx is cut off"):
            xnpy.onnx.load(path)


@pytest.mark.parametrize(
    ("content", "says"),
    [
        (POINTER, "Git LFS pointer"),
        (b"\xef\xbb\xbf" + POINTER.replace(b"\n", b"\r\n"), "Git LFS pointer"),
        (b"<!DOCTYPE html><html>", "web page"),
        (pickle.dumps({}), "pickle"),
        (b"GGUF\3\0\0\0", "xnpy.load"),
        (b"some words", "not an ONNX model"),
    ],
)
def test_another_kind_of_file_is_named(content, says, tmp_path):
    (path := tmp_path / "model.onnx").write_bytes(content)
    with pytest.raises(xnpy.FileFormatError, match=rf"model\.onnx .*{says}"):
        xnpy.onnx.load(path)


@pytest.mark.parametrize("fault", ["missing", "pointer", "cut", "pipe"])
@pytest.mark.parametrize("suffix", [".onnx", ".data"])
def test_a_bad_file_gets_the_error_that_load_gives(suffix, fault, split, tmp_path):
    xnpy.save(weights := tmp_path / "model.safetensors", {"w": xnpy.asarray(WEIGHT)})
    for path in weights, split.with_suffix(suffix):
        content = path.read_bytes()
        path.unlink()
        if fault == "pipe":
            os.mkfifo(path)
        elif fault != "missing":
            path.write_bytes(POINTER if fault == "pointer" else content[:-20])
    with pytest.raises(xnpy.FileFormatError) as theirs:
        xnpy.load(weights)
    with pytest.raises(xnpy.FileFormatError, match=f"model{suffix}") as ours:
        xnpy.onnx.load(split)
    assert ours.type is theirs.type


@pytest.mark.parametrize("way", ["parent", "absolute", "link", "linked folder"])
def test_external_data_comes_only_from_the_own_folder(way, split, tmp_path):
    outside = split.with_suffix(".data").rename(tmp_path / "model.data")
    split.with_name("link").symlink_to(tmp_path if way == "linked folder" else outside)
    locations = {"parent": "../model.data", "absolute": outside, "link": "link", "linked folder": "link/model.data"}
    with_entry(split, "location", locations[way])
    with pytest.raises(xnpy.FileFormatError, match="outside its own folder"):
        xnpy.onnx.load(split)


def test_a_model_in_the_hubs_cache_finds_its_data(split, tmp_path):
    (tmp_path / "blobs").mkdir()
    for number, path in enumerate([split, split.with_suffix(".data")]):
        path.rename(tmp_path / f"blobs/{number}")
        path.symlink_to(f"../blobs/{number}")
    assert_loads(split)


@pytest.mark.parametrize(("key", "value"), [("offset", -4), ("offset", 10**30), ("length", 8), ("offset", "x")])
def test_external_data_that_does_not_fit(key, value, split):
    with_entry(split, key, value)
    with pytest.raises(xnpy.FileFormatError, match=r"model\.(onnx|data)"):
        xnpy.onnx.load(split)


def test_a_proto_has_no_folder(split, monkeypatch):
    monkeypatch.chdir(split.parent)
    with pytest.raises(xnpy.MissingFileError, match="pass the model's path"):
        xnpy.onnx.load(onnx.load(split, load_external_data=False))


def test_one_error_lists_all_that_is_lacking():
    nodes = """
        a = other.Own(x) b = other.Own(a) c = Det(b) d = Relu<slope=2>(c)
        e = ScatterElements<reduction="mul">(d, ids, d) f, places = MaxPool<kernel_shape=[1]>(e)
        y = If<then_branch = one () => (float[2] p) { p = other.Inner(f) },
               else_branch = two () => (float[2] q) { q = Neg(f) }>(flag)
    """
    with pytest.raises(xnpy.UnsupportedError) as caught:
        xnpy.onnx.load(parsed(f"(float[2] x, int64[2] ids, bool flag, string[1] text) => (float[2] y) {{ {nodes} }}"))
    assert [line.strip() for line in str(caught.value).splitlines()[1:]] == [
        "Det",
        "MaxPool with 2 outputs",
        "Relu with the attribute slope",
        "ScatterElements with reduction='mul'",
        "other.Inner",
        "other.Own (2 times)",
        "the dtype string",
    ]


@pytest.mark.parametrize(
    ("nodes", "opset", "says"),
    [("y = Neg(x)", 99, "opset 99"), ("y = Add<broadcast=1>(x, x)", 6, "Add with the attribute broadcast")],
)
def test_an_opset_whose_meaning_is_unknown_is_refused(nodes, opset, says):
    with pytest.raises(xnpy.UnsupportedError, match=says):
        xnpy.onnx.load(parsed(f"(float[2] x) => (float[2] y) {{ {nodes} }}", opset))


def test_a_dtype_that_the_backend_lacks_is_refused_unless_it_is_cast():
    class Narrow(type(xnpy.backend("numpy"))):
        dtypes = frozenset({xnpy.float32, xnpy.int64, xnpy.uint8, xnpy.bool})

    proto = parsed("(double[2] x) => (double[2] y) { y = Add(x, w) }", w=[1.0, 2.0])
    with pytest.raises(xnpy.UnsupportedError, match="the dtype float64"):
        xnpy.onnx.load(proto, Narrow())
    assert xnpy.onnx.load(proto, Narrow(), xnpy.float32)({"x": [1, 1]})["y"].tolist() == [2, 3]


def _calling(functions):
    """Each function calls the next one twice, and the last has these nodes."""
    proto = parsed("(float[2] x) => (float[2] y) { y = other.f0(x) }")
    for i, nodes in enumerate(functions):
        header = '<domain: "other", opset_import: ["": 17, "other": 1]>'
        proto.functions.append(onnx.parser.parse_function(f"{header} f{i} (x) => (y) {{ {nodes} }}"))
    return proto


def _doubling(levels):
    return _calling([*(f"a = other.f{i + 1}(x) y = other.f{i + 1}(a)" for i in range(levels)), "y = Add(x, x)"])


def test_a_models_own_functions_are_expanded():
    assert xnpy.onnx.load(_doubling(2))({"x": [1, 2]})["y"].tolist() == [16, 32]


def test_functions_past_the_limits_are_refused():
    with pytest.raises(xnpy.UnsupportedError, match="levels of nesting"):
        xnpy.onnx.load(_calling(["y = other.f0(x)"]))
    with pytest.raises(xnpy.UnsupportedError, match="more than 250,000 nodes"):
        xnpy.onnx.load(_doubling(40))


def test_a_value_that_nothing_makes_is_damage():
    with pytest.raises(xnpy.FileFormatError, match="uses the value 'y' before any node makes it"):
        xnpy.onnx.load(parsed("(float[2] x) => (float[2] y) { y = Add(x, y) }"))


@pytest.mark.parametrize(
    ("old", "new"), [(b"second", b"first_"), (b"other", b"total"), (b"Add", b"A\xffd"), (b"first_", b"fi\xffst_")]
)
def test_names_that_repeat_or_are_not_text_are_refused(old, new, tmp_path):
    ports = "(float[2] first_, float[2] second) => (float[2] total, float[2] other)"
    proto = parsed(f"{ports} {{ total = Add(first_, second) other = Neg(total) }}")
    (path := tmp_path / "model.onnx").write_bytes(proto.SerializeToString().replace(old, new))
    with pytest.raises((xnpy.FileFormatError, xnpy.UnsupportedError), match=r"model\.onnx"):
        xnpy.onnx.load(path)


@pytest.mark.parametrize(
    ("nodes", "says"),
    [
        (
            "a, y = If<then_branch = p () => (b) { b = Neg(x) }, else_branch = q () => (c) { c = Abs(x) }>(flag)",
            "2 out",
        ),
        ("y = SequenceConstruct(x)", "got a sequence"),
        (
            "a = If<then_branch = p () => (b) { b = SequenceConstruct(x) }, "
            "else_branch = q () => (c) { c = Abs(x) }>(flag) y = Neg(a)",
            "got a sequence",
        ),
    ],
)
def test_a_fault_that_shows_only_in_a_call_is_named(nodes, says):
    model = xnpy.onnx.load(parsed(f"(float[2] x, bool flag) => (float[2] y) {{ {nodes} }}"))
    with pytest.raises(xnpy.XnpyError, match=says):
        model({"x": [1, 2], "flag": True})


def test_a_files_names_cannot_steer_a_terminal():
    proto = parsed("(float[2] x) => (float[2] y) { y = other.Own(x) }")
    proto.graph.node[0].op_type = "\x1b[2J"
    with pytest.raises(xnpy.UnsupportedError) as caught:
        xnpy.onnx.load(proto)
    assert "\x1b" not in str(caught.value)


def test_a_weight_that_the_dtype_cannot_hold_is_named():
    proto = parsed("(float[2] x) => (float[2] y) { y = Add(x, large) }", large=np.float32([1, 1e6]))
    with pytest.raises(xnpy.ArgumentError, match=r"'large' .* 1e\+06, which would be infinite as float16"):
        xnpy.onnx.load(proto, dtype=xnpy.float16)


@pytest.mark.parametrize("arguments", [(b"bytes",), (None,), (product(), "cpu", xnpy.int8), (product(), "cpu", "half")])
def test_an_argument_of_the_wrong_type(arguments):
    with pytest.raises(xnpy.DTypeError, match=r"onnx\.load: .* must be"):
        xnpy.onnx.load(*arguments)
