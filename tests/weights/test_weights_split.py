"""GGUF over several files."""

import os
import re
import shutil

import numpy as np
import pytest
from gguf_files import seeded_blocks, write

import xnpy

PLAIN = {name: np.full((2, 3), i, np.float32) for i, name in enumerate("abcde")}
TENSORS = PLAIN | {"q": (seeded_blocks("q4_k", 2, 512), "q4_k")}
METADATA = {"words": ["a", "é"]}


def contents(weights):
    return weights.metadata, [(name, getattr(x, "packed", x).tolist()) for name, x in weights.items()]


@pytest.fixture
def whole(tmp_path_factory):
    return contents(xnpy.load(*write(tmp_path_factory.mktemp("whole") / "m.gguf", TENSORS, METADATA)))


@pytest.fixture
def parts(tmp_path):
    return write(tmp_path / "m.gguf", TENSORS, METADATA, split_max_tensors=2)


def place(number, count=3, tensors=6):
    return {"split.no": number, "split.count": count, "split.tensors.count": tensors}


@pytest.mark.parametrize("first_is_empty", [False, True])
def test_any_part_or_the_folder_gives_the_whole_model(tmp_path, whole, device, first_is_empty):
    parts = write(tmp_path / "m-2-of-7.gguf", TENSORS, METADATA, split_max_tensors=2, small_first_shard=first_is_empty)
    assert len(parts) == 3 + first_is_empty
    for path in (*parts, tmp_path):
        assert contents(xnpy.load(path, device=device)) == whole


def test_links_to_the_parts(tmp_path_factory, parts, whole):
    (one := tmp_path_factory.mktemp("link") / "model.gguf").symlink_to(parts[1])
    assert contents(xnpy.load(one)) == whole
    for number, part in enumerate(parts):
        part.symlink_to(part.rename(one.with_name(f"blob{number}")))
    assert contents(xnpy.load(parts[0])) == contents(xnpy.load(one)) == whole
    (namesake := one.with_name(parts[2].name)).symlink_to(os.path.relpath(parts[2], one.parent))
    assert contents(xnpy.load(namesake)) == whole


@pytest.mark.parametrize("alignment", [8, 64, 4096])
def test_the_first_parts_alignment_holds_for_parts_that_are_padded_to_it(tmp_path, whole, alignment):
    parts = write(tmp_path / "m.gguf", TENSORS, METADATA, alignment=alignment, split_max_tensors=2)
    write(parts[1], {name: PLAIN[name] for name in "cd"}, place(1))
    for path in parts:
        assert contents(xnpy.load(path))[1] == whole[1]


def test_a_merged_file_keeps_the_keys_with_a_count_of_zero(tmp_path):
    assert xnpy.load(*write(tmp_path / "m.gguf", TENSORS, place(0, count=0))).keys() == TENSORS.keys()


@pytest.mark.parametrize("gone", range(3))
def test_a_missing_part_is_named(tmp_path, parts, gone):
    parts[gone].unlink()
    for path in (parts[gone - 1], tmp_path):
        with pytest.raises(xnpy.MissingFileError, match=f"lacks {parts[gone].name}$"):
            xnpy.load(path)


@pytest.mark.parametrize("size", [0, 30, -40])
@pytest.mark.parametrize("cut", range(3))
def test_a_part_that_is_cut_off_is_named(parts, cut, size):
    parts[cut].write_bytes(parts[cut].read_bytes()[:size])
    with pytest.raises(xnpy.FileFormatError, match=f"{parts[cut].name} is cut off"):
        xnpy.load(parts[0])


@pytest.mark.parametrize(
    ("names", "metadata", "message"),
    [
        ("cd", place(2), "00002-of-00003.gguf is part 3 of 3 .* needs it to be part 2 of 3"),
        ("cd", place(1, count=4), "00002-of-00003.gguf is part 2 of 4"),
        ("cd", place(1, tensors=9), "00002-of-00003.gguf is part 2 of 3 of a model with 9 tensors"),
        ("cd", {}, "00002-of-00003.gguf should be part 2 of 3 .* no part of a split"),
        ("cd", {"split.count": 3}, "00002-of-00003.gguf is damaged: .* split.no is None"),
        ("cd", place(1, count=2**30), "00002-of-00003.gguf is damaged: it claims to be part 2 of 1073741824"),
        ("ad", place(1), "tensor 'a' is in both m-00001-of-00003.gguf and m-00002-of-00003.gguf"),
        ("c", place(1), "00001-of-00003.gguf is .* with 6 tensors, but the parts hold 5"),
    ],
)
def test_a_part_that_does_not_belong_is_named(parts, names, metadata, message):
    write(parts[1], {name: PLAIN[name] for name in names}, metadata)
    with pytest.raises(xnpy.FileFormatError, match=message):
        xnpy.load(parts[0])


def test_a_part_that_was_not_downloaded_is_named(parts):
    parts[2].write_text("version https://git-lfs.github.com/spec/v1\n")
    with pytest.raises(xnpy.FileFormatError, match=f"{parts[2].name} is a Git LFS pointer"):
        xnpy.load(parts[0])


@pytest.mark.parametrize("name", ["model.gguf", "m-00003-of-00003.gguf"])
def test_a_renamed_part_is_told_its_name(parts, name):
    with pytest.raises(xnpy.FileFormatError, match=re.escape("its name must end in -00001-of-00003.gguf")):
        xnpy.load(shutil.copy(parts[0], parts[0].with_name(name)))


def test_a_folder_is_never_loaded_in_part(tmp_path, parts):
    write(parts[0], PLAIN)
    with pytest.raises(xnpy.FileFormatError, match="its header says that it is whole"):
        xnpy.load(tmp_path)
    write(tmp_path / "other.gguf", PLAIN)
    with pytest.raises(xnpy.FileFormatError, match=r"several weight files.* m-00001-of-00003\.gguf, other\.gguf$"):
        xnpy.load(tmp_path)
