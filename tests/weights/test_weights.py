import contextlib
import json
import os
import pickle
import sys
import zipfile

import numpy as np
import pytest
import safetensors.numpy
from gguf_files import seeded_blocks, write
from support import output_of

import xnpy
from xnpy.backends.numpy import NumpyBackend
from xnpy.core.formats import QUANT_FORMATS

VALUES = np.arange(-60, 68).reshape(2, 64) / 7
ARRAYS = {dtype.name: np.abs(VALUES).astype(dtype.numpy) for dtype in xnpy.DType}
ARRAYS |= {"scalar": np.array(2.5, np.float32), "empty": np.ones((0, 3), np.float32)}


def assert_holds(weights, arrays):
    assert weights.keys() == arrays.keys()
    for name, array in arrays.items():
        np.testing.assert_array_equal(weights[name].numpy(), array, strict=True)


@pytest.fixture
def single(tmp_path):
    safetensors.numpy.save_file(ARRAYS, tmp_path / "model.safetensors", {"made": "here"})
    return tmp_path / "model.safetensors"


@pytest.fixture
def index(tmp_path):
    shard_of = {name: f"part-{i % 2}.safetensors" for i, name in enumerate(ARRAYS)}
    for shard in set(shard_of.values()):
        safetensors.numpy.save_file(
            {name: ARRAYS[name] for name in ARRAYS if shard_of[name] == shard}, tmp_path / shard
        )
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps({"weight_map": shard_of}))
    return tmp_path / "model.safetensors.index.json"


def write_gguf(path, *kinds, alignment=32):
    gguf = pytest.importorskip("gguf")
    writer, wanted = gguf.GGUFWriter(path, "test"), {}
    writer.add_custom_alignment(alignment)
    writer.add_array("words", ["a", "é"])
    writer.add_array("numbers", [1, -2])
    writer.add_float32("half", 0.5)
    for name in kinds:
        kind = gguf.GGMLQuantizationType[name]
        packed = gguf.quantize(VALUES.astype(np.float32), kind)
        writer.add_tensor(name, packed, raw_dtype=kind)
        wanted[name] = gguf.dequantize(packed, kind)
    writer.write_header_to_file(), writer.write_kv_data_to_file(), writer.write_tensors_to_file(), writer.close()
    return wanted


def test_safetensors_of_every_dtype(single, device):
    weights = xnpy.load(single, device=device)
    assert_holds(weights, ARRAYS)
    assert weights.metadata == {"made": "here"} and weights["bool"].device is device
    assert_holds(xnpy.load(str(single.parent)), ARRAYS)


def test_floats_are_converted_on_request(single):
    floats = "float16", "bfloat16", "float32", "float64", "scalar", "empty"
    wanted = ARRAYS | {name: ARRAYS[name].astype(np.float16) for name in floats}
    assert_holds(xnpy.load(single, dtype=xnpy.float16), wanted)


@pytest.mark.parametrize("count", [1, 20_000])
def test_scales_are_not_converted(single, count):
    scales = {
        name: np.full(count, 1e-9, np.float32) for name in ("a.weight_scale", "b.weight_scale_inv", "weight_scale")
    }
    safetensors.numpy.save_file(scales | {"weight_scale.bias": np.ones(count, np.float32)}, single)
    assert_holds(xnpy.load(single, dtype=xnpy.float16), scales | {"weight_scale.bias": np.ones(count, np.float16)})


def test_every_dtype_that_pytorch_saves(single, torch):
    theirs = pytest.importorskip("safetensors.torch")
    tensors = {dtype.name: torch.arange(6).to(getattr(torch, dtype.name)) for dtype in xnpy.DType}
    theirs.save_file(tensors, single)
    weights = xnpy.load(single)
    assert {name: (x.dtype.name, x.tolist()) for name, x in weights.items()} == {
        name: (name, x.tolist()) for name, x in tensors.items()
    }
    xnpy.save(single, weights)
    assert single.read_bytes() == theirs.save(tensors)


@pytest.mark.parametrize("dtype", [None, xnpy.float16])
def test_small_tensors_share_allocations_but_no_elements(tmp_path, device, dtype):
    kinds, counts = (np.float64, np.int32, np.float32), (0, 1, 7, 1000, 8192, 8193)
    arrays = {f"t{i}": np.full(counts[i % 6], i, kinds[i // 6 % 3]) for i in range(400)}
    weights = xnpy.load(*write(tmp_path / "m.gguf", arrays), device=device, dtype=dtype)
    assert list(weights) == list(arrays) and all(x.storage.byte_offset % 16 == 0 for x in weights.values())
    for name in list(arrays)[::2]:
        weights[name][...] = arrays[name][...] = -1
    assert_holds(
        weights, {name: x.astype(np.float16) if dtype and x.dtype.kind == "f" else x for name, x in arrays.items()}
    )


def test_the_one_small_tensor_that_overflows_is_named(single, device):
    safetensors.numpy.save_file({f"t{i}": np.full(3, 1e5 if i == 6 else 1, np.float32) for i in range(9)}, single)
    with pytest.raises(xnpy.ArgumentError, match=r"'t6' .* holds 100000"):
        xnpy.load(single, device=device, dtype=xnpy.float16)


def test_shards(index):
    assert_holds(xnpy.load(index), ARRAYS)
    index.write_bytes(b"\xef\xbb\xbf\r\n" + index.read_bytes())
    assert_holds(xnpy.load(index.parent), ARRAYS)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"extra": "part-0.safetensors"}, "lists tensor 'extra'"),
        ({"bool": "gone.safetensors"}, "gone.safetensors, which does not exist"),
        ({"bool": "../part-0.safetensors"}, "outside its folder"),
        ({"bool": "copy.safetensors"}, "is in both"),
        ({"bool": 3}, "not an index"),
    ],
)
def test_a_wrong_index_is_refused(index, change, message):
    os.link(index.with_name("part-0.safetensors"), index.with_name("copy.safetensors"))
    index.write_text(json.dumps({"weight_map": json.loads(index.read_text())["weight_map"] | change}))
    with pytest.raises(xnpy.FileFormatError, match=message):
        xnpy.load(index)


def test_shards_without_their_index_are_not_guessed_at(index):
    index.unlink()
    with pytest.raises(xnpy.FileFormatError, match="several weight files"):
        xnpy.load(index.parent)


def test_an_index_that_powershell_wrote(index):
    index.write_text(index.read_text(), encoding="utf-16")
    assert_holds(xnpy.load(index), ARRAYS)


@pytest.mark.parametrize(
    ("names", "message"),
    [
        (["m-00002-of-00003.safetensors"], "lacks m-00001-of-00003.safetensors, m-00003-of-00003.safetensors$"),
        (["M-1-OF-3.SAFETENSORS", "M-3-OF-3.SAFETENSORS"], "lacks M-2-OF-3.SAFETENSORS$"),
        (["m-00001-of-00002.fp16.safetensors"], "lacks m-00002-of-00002.fp16.safetensors$"),
        (["m-00001-of-00002.gguf"], "lacks m-00002-of-00002.gguf$"),
        (["m-1-of-999999999999.safetensors"], "m-6-of-999999999999.safetensors and more$"),
        (["m-1-of-2.safetensors", "m-2-of-2.safetensors"], "not their index"),
    ],
)
def test_loose_shards_are_no_model_but_each_can_be_named(tmp_path, names, message):
    for name in names:
        safetensors.numpy.save_file(ARRAYS, tmp_path / name)
    with pytest.raises(xnpy.MissingFileError, match=message):
        xnpy.load(tmp_path)
    assert_holds(xnpy.load(tmp_path / names[0]), ARRAYS)


@pytest.mark.parametrize("name", ["model-00001-of-00001.safetensors", "Tuned.SafeTensors", "w" * 243 + ".safetensors"])
def test_the_one_file_of_a_folder(single, name):
    assert_holds(xnpy.load(single.rename(single.with_name(name)).parent), ARRAYS)


def test_an_index_in_capitals(index):
    assert_holds(xnpy.load(index.rename(index.with_name(index.name.upper())).parent), ARRAYS)


def test_a_tilde_is_the_home_folder(tmp_path, monkeypatch):
    for variable in ("HOME", "USERPROFILE"):
        monkeypatch.setenv(variable, str(tmp_path))
    xnpy.save("~/out.safetensors", {"x": xnpy.arange(3)})
    assert os.listdir(tmp_path) == ["out.safetensors"] and xnpy.load("~")["x"].tolist() == [0, 1, 2]


@pytest.mark.parametrize("sign", [1, -1])
@pytest.mark.parametrize(
    ("stored", "wanted", "too_large"),
    [
        (xnpy.float32, xnpy.float16, 65520.0),
        (xnpy.bfloat16, xnpy.float16, 65536.0),
        (xnpy.float64, xnpy.float16, 65520.0),
        (xnpy.float32, xnpy.bfloat16, float.fromhex("0x1.ffp127")),
        (xnpy.float64, xnpy.bfloat16, float.fromhex("0x1.ffp127")),
        (xnpy.float64, xnpy.float32, float.fromhex("0x1.ffffffp127")),
    ],
)
def test_no_finite_weight_becomes_infinite(single, device, stored, wanted, too_large, sign):
    values = np.zeros(300_000, stored.numpy)
    values[-4:] = np.inf, -np.inf, np.nan, sign * too_large
    safetensors.numpy.save_file({"fc.weight": values}, single)
    with pytest.raises(xnpy.ArgumentError, match=f"'fc.weight' .* infinite as {wanted}"):
        xnpy.load(single, device=device, dtype=wanted)
    # One step toward zero.
    values.view(f"u{stored.itemsize}")[-1] -= 1
    safetensors.numpy.save_file({"fc.weight": values}, single)
    *special, largest = xnpy.load(single, device=device, dtype=wanted)["fc.weight"][-4:].tolist()
    np.testing.assert_array_equal(special, [np.inf, -np.inf, np.nan])
    assert 0.99 * too_large < sign * largest < too_large


@pytest.mark.parametrize("dtype", [None, xnpy.float64])
def test_tensors_of_several_windows(single, device, dtype):
    ramp, flags = np.arange(4_500_001, dtype=np.float32), np.arange(600_001).astype(np.uint8)
    safetensors.numpy.save_file({"ramp": ramp, "flags": flags.view(bool)}, single)
    weights = xnpy.load(single, device=device, dtype=dtype)
    assert np.array_equal(weights["ramp"].numpy(), ramp)
    assert np.array_equal(weights["flags"].numpy().view(np.uint8), np.minimum(flags, 1))


def test_a_load_within_a_capture(single):
    step = xnpy.capture(lambda x: x + xnpy.load(single)["scalar"], xnpy.ones(1))
    assert [step(xnpy.ones(1)).item() for _ in range(2)] == [3.5, 3.5]


@pytest.mark.parametrize("alignment", [32, 256])
def test_gguf(tmp_path, device, alignment):
    wanted = write_gguf(tmp_path / "m.gguf", "Q4_0", "F32", "Q8_0", "F16", "BF16", alignment=alignment)
    weights = xnpy.load(tmp_path / "m.gguf", device=device)
    assert [weights.metadata[key] for key in ("words", "numbers", "half")] == [["a", "é"], [1, -2], 0.5]
    assert (weights["Q4_0"].format, weights["Q8_0"].shape, weights.tensor("BF16").dtype) == (
        "q4_0",
        (2, 64),
        xnpy.bfloat16,
    )
    assert_holds(
        {name: x.dequantize() if "Q" in name else xnpy.astype(x, xnpy.float32) for name, x in weights.items()}, wanted
    )


def test_gguf_of_every_dtype_that_the_format_has(tmp_path):
    gguf = pytest.importorskip("gguf")
    writer, written = gguf.GGUFWriter(tmp_path / "m.gguf", "test"), {}
    for dtype in xnpy.DType:
        # The writer refuses the dtypes that GGUF lacks, and bfloat16, which test_gguf has.
        with contextlib.suppress(ValueError):
            writer.add_tensor(dtype.name, ARRAYS[dtype.name])
            written[dtype.name] = ARRAYS[dtype.name]
    writer.write_header_to_file(), writer.write_kv_data_to_file(), writer.write_tensors_to_file(), writer.close()
    assert written.keys() >= {"int8", "int16", "int32", "int64", "float16", "float32", "float64"}
    assert_holds(xnpy.load(tmp_path / "m.gguf"), written)


def test_gguf_of_every_block_format(tmp_path, device):
    blocks = {format: (seeded_blocks(format, 3, 512), format) for format in QUANT_FORMATS}
    weights = xnpy.load(*write(tmp_path / "m.gguf", blocks), device=device, dtype=xnpy.float16)
    assert [(x.format, x.shape, x.tobytes()) for x in weights.values()] == [
        (format, (3, 512), packed.tobytes()) for packed, format in blocks.values()
    ]


def test_unknown_tensor_types_are_named(tmp_path):
    gguf = pytest.importorskip("gguf")
    read = {*QUANT_FORMATS, "f16", "bf16", "f32", "f64", "i8", "i16", "i32", "i64"}
    for kind in (kind for kind in gguf.GGMLQuantizationType if kind.name.lower() not in read):
        write(tmp_path / "m.gguf", {"w": (np.zeros(gguf.GGML_QUANT_SIZES[kind][1], np.uint8), kind.name)})
        # The gguf package may be newer than xnpy, which then gives the type's number.
        named = kind.name if kind <= 41 else f"({kind.name}|{kind.value})"
        with pytest.raises(xnpy.FileFormatError, match=rf"m\.gguf: tensor 'w' has type {named}, .* such as Q4_K_M"):
            xnpy.load(tmp_path / "m.gguf")
    safetensors.numpy.save_file({"codes": np.ones(2, np.complex64)}, tmp_path / "m.safetensors")
    with pytest.raises(ValueError, match=r"m\.safetensors: tensor 'codes' has type C64"):
        xnpy.load(tmp_path / "m.safetensors")


@pytest.mark.parametrize("kind", ["safetensors", "gguf"])
def test_a_cut_or_damaged_file_is_an_error_or_loads(single, kind):
    if kind == "gguf":
        write_gguf(single, "Q8_0", "F32")
    whole = single.read_bytes()
    for size in (*range(40), *range(40, len(whole), 37)):
        single.write_bytes(whole[:size])
        with pytest.raises(xnpy.FileFormatError, match=r"model\.safetensors is cut off"):
            xnpy.load(single)
    refused = 0
    for position in range(300):
        single.write_bytes(whole[:position] + bytes([whole[position] ^ 0xC1]) + whole[position + 1 :])
        try:
            xnpy.load(single)
        except xnpy.FileFormatError as error:
            refused += single.name in str(error)
    assert refused > 100


class Trap:
    def __reduce__(self):
        return pytest.fail, ("a checkpoint was unpickled",)


def test_other_files_are_recognised(tmp_path):
    (tmp_path / "lfs.safetensors").write_text("version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 9\n")
    (tmp_path / "old.bin").write_bytes(pickle.dumps(Trap(), 2))
    (tmp_path / "page.gguf").write_text("<!DOCTYPE html>")
    (tmp_path / "folder").mkdir()
    with zipfile.ZipFile(tmp_path / "folder/pytorch_model.bin", "w") as archive:
        archive.writestr("data.pkl", pickle.dumps(Trap()))
    for name, cause in {
        "lfs.safetensors": "Git LFS",
        "old.bin": "pickle",
        "page.gguf": "web page",
        "folder": "pickle",
    }.items():
        with pytest.raises(ValueError, match=f"{name}.* is a {cause}"):
            xnpy.load(tmp_path / name)
    with pytest.raises(FileNotFoundError, match="nothing does not exist"):
        xnpy.load(tmp_path / "nothing")


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_peak_memory_stays_near_the_files_size(tmp_path):
    path = tmp_path / "large.safetensors"
    safetensors.numpy.save_file({"large": np.ones(2**25 + 7, np.float32), "other": np.ones(2**22, np.float32)}, path)
    code = f"""
        import re, safetensors, xnpy
        peak = lambda: 1024 * int(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1])
        xnpy.backend("cpu")
        before, weights = peak(), xnpy.load({str(path)!r})
        print(peak() - before, weights["large"][-1].item())
    """
    grown, last = output_of(code).split()
    assert int(grown) < 1.2 * path.stat().st_size and last == "1.0"


def test_save_round_trips_views(tmp_path, device):
    tensors = {name: xnpy.asarray(array, device=device) for name, array in ARRAYS.items()}
    xnpy.save(tmp_path / "out.safetensors", {**tensors, "view": tensors["int32"].T[::-2]}, metadata={"a": "b"})
    wanted = {**ARRAYS, "view": ARRAYS["int32"].T[::-2]}
    assert_holds(xnpy.load(tmp_path / "out.safetensors"), wanted)
    with safetensors.safe_open(tmp_path / "out.safetensors", "numpy") as theirs:
        assert theirs.get_tensor("view").tolist() == wanted["view"].tolist()
    assert os.listdir(tmp_path) == ["out.safetensors"]


def test_save_writes_the_bytes_that_the_safetensors_library_does(tmp_path, device):
    arrays = ARRAYS | {'é "\n\N{LLAMA}': ARRAYS["int32"]}
    tensors = {name: xnpy.asarray(array, device=device) for name, array in arrays.items()}
    xnpy.save(tmp_path / "out", tensors, metadata={"ü": "\t"})
    assert (tmp_path / "out").read_bytes() == safetensors.numpy.save(arrays, {"ü": "\t"})
    xnpy.save(tmp_path / "out", {})
    assert xnpy.load(tmp_path / "out") == safetensors.numpy.load_file(tmp_path / "out") == {}


def test_save_of_views_that_span_several_windows(tmp_path, device):
    array = np.arange(2 * 1100 * 1000, dtype=np.int32).reshape(2, 1100, 1000)
    x = xnpy.asarray(array, device=device)
    views = {"offset": lambda x: x[1], "transposed": lambda x: x.mT, "flipped": lambda x: x[::-1, 1:, ::-1]}
    xnpy.save(tmp_path / "out", {name: view(x) for name, view in views.items()})
    saved = safetensors.numpy.load_file(tmp_path / "out")
    assert all(np.array_equal(saved[name], view(array)) for name, view in views.items())


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.parametrize("backend", ["numpy", "cpu"])
def test_save_holds_no_second_copy(tmp_path, backend):
    code = f"""
        import re, xnpy
        peak = lambda: int(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1]) >> 10
        xnpy.save("out", {{"warm": xnpy.ones((512, 512), device={backend!r}).T}})
        x = xnpy.ones((4096, 4096), device={backend!r})
        before = peak()
        xnpy.save("out", {{"dense": x, "strided": x.T}})
        print(peak() - before)
    """
    assert int(output_of(code, cwd=tmp_path)) < 32


@pytest.mark.parametrize(("given", "saved"), [(None, {"made": "here"}), ({"a": "b"}, {"a": "b"}), ({}, {})])
def test_save_keeps_loaded_metadata_unless_some_is_given(single, given, saved):
    xnpy.save(single, xnpy.load(single), metadata=given)
    assert xnpy.load(single).metadata == saved


def test_gguf_metadata_survives_a_save(tmp_path):
    write_gguf(tmp_path / "m.gguf", "F32")
    weights = xnpy.load(tmp_path / "m.gguf")
    weights.metadata |= {"half a character": "\udce2", "pieces": [["\udc80"], []], "digits": "12", "flag": True}
    xnpy.save(tmp_path / "out", weights)
    assert repr(xnpy.load(tmp_path / "out").metadata) == repr(weights.metadata)
    with safetensors.safe_open(tmp_path / "out", "numpy") as file:
        assert [file.metadata()[key] for key in ("general.architecture", "numbers")] == ["test", "[1,-2]"]


def test_metadata_that_was_edited_elsewhere_stays_text(single):
    edited = {"xnpy.json_keys": '["size"]', "size": "large"}
    safetensors.numpy.save_file(ARRAYS, single, edited)
    assert xnpy.load(single).metadata == edited


def test_save_refuses_what_a_header_cannot_hold(single, monkeypatch):
    x = xnpy.ones(1)
    monkeypatch.setattr("xnpy.weights.limits.HEADER_BYTES", 2000)
    for message, (tensors, metadata) in {
        "valid Unicode": ({"\udc80": x}, None),
        "metadata must be strings": ({"x": x}, {"steps": 1}),
        "metadata 'x' must be a string, a number": (xnpy.Weights({}, {"x": x}), None),
        "2000 bytes at most": ({"x" * 2000: x}, None),
        r"'\\x1b' must be a Tensor": ({"\x1b": [1.0]}, None),
    }.items():
        with pytest.raises(xnpy.XnpyError, match=message):
            xnpy.save(single, tensors, metadata=metadata)
    assert_holds(xnpy.load(single), ARRAYS)


def test_save_refuses_a_gguf_name(tmp_path):
    (tmp_path / "link").symlink_to("real.gguf")
    for name in ("m.gguf", "m.Gguf", ".gguf", "link"):
        with pytest.raises(xnpy.ArgumentError, match=r"not a \.gguf name"):
            xnpy.save(tmp_path / name, {"x": xnpy.ones(1)})
    assert os.listdir(tmp_path) == ["link"]


def test_save_keeps_a_link_and_the_files_mode(single):
    single.chmod(0o640)
    link = single.with_name("link")
    link.symlink_to(single)
    xnpy.save(link, {"x": xnpy.ones(1)})
    assert link.is_symlink() and list(xnpy.load(single)) == ["x"] and single.stat().st_mode & 0o777 == 0o640


@pytest.mark.skipif(sys.platform == "win32", reason="limits the file size")
def test_a_failed_save_leaves_the_old_file_whole(single):
    with pytest.raises(TypeError, match="dequantized"):
        xnpy.save(single, {"x": xnpy.ones(2), "q": xnpy.quantize(xnpy.ones(32), "q8_0")})
    code = f"""
        import resource, xnpy
        large = xnpy.ones(10**6, device="numpy")
        resource.setrlimit(resource.RLIMIT_FSIZE, (10**5, 10**5))
        try:
            xnpy.save({str(single)!r}, {{"x": large}})
        except xnpy.FileWriteError as error:
            print(error)
    """
    assert "model.safetensors was not written" in output_of(code)
    assert os.listdir(single.parent) == [single.name]
    assert_holds(xnpy.load(single), ARRAYS)


@pytest.mark.skipif(not hasattr(os, "mkfifo"), reason="needs a named pipe")
def test_save_replaces_nothing_but_a_file(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    for path in (tmp_path / "pipe", tmp_path):
        with pytest.raises(xnpy.FileWriteError, match="not a file"):
            xnpy.save(path, {"x": xnpy.ones(1)})
    assert (tmp_path / "pipe").is_fifo() and os.listdir(tmp_path) == ["pipe"]


@pytest.mark.parametrize("dtype", [None, xnpy.float64])
def test_a_tensor_of_many_windows_reaches_a_device_with_its_own_memory(tmp_path, dtype):
    class Card(NumpyBackend):
        dlpack_device = 4, 0

    arrays = {str(count): np.arange(count, dtype=np.float32) for count in (0, 5, 1 << 19, (1 << 19) + 1, 3_000_001)}
    xnpy.save(tmp_path / "w.safetensors", {name: xnpy.asarray(array) for name, array in arrays.items()})
    for name, tensor in xnpy.load(tmp_path, device=Card(), dtype=dtype).items():
        np.testing.assert_array_equal(tensor.numpy(), arrays[name])
