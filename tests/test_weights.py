import json
import os
import pickle
import sys
import zipfile

import numpy as np
import pytest
import safetensors.numpy
from support import output_of

import xnpy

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
    wanted = {name: array if array.dtype.kind in "biu" else array.astype(np.float16) for name, array in ARRAYS.items()}
    assert_holds(xnpy.load(single, dtype=xnpy.float16), wanted)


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


def test_unknown_tensor_types_are_named(tmp_path):
    write_gguf(tmp_path / "m.gguf", "F32", "Q5_0")
    with pytest.raises(ValueError, match=r"m\.gguf: tensor 'Q5_0' has type Q5_0"):
        xnpy.load(tmp_path / "m.gguf")
    safetensors.numpy.save_file({"codes": np.ones(2, np.int8)}, tmp_path / "m.safetensors")
    with pytest.raises(ValueError, match=r"m\.safetensors: tensor 'codes' has type I8"):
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
    assert safetensors.numpy.load_file(tmp_path / "out.safetensors")["view"].tolist() == wanted["view"].tolist()
    assert os.listdir(tmp_path) == ["out.safetensors"]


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
