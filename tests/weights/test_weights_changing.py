"""A load gives one version of a model, or an error, whatever happens to its files meanwhile."""

import json
import os
import sys

import numpy as np
import pytest
import safetensors.numpy
from support import output_of

import xnpy
from xnpy.weights.windows import TensorReader

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="Windows cannot replace a file that is open")


def version(value, names="abc"):
    return safetensors.numpy.save({name: np.full(20_000, value, np.float32) for name in names})


def replace(path, data):
    path.with_name("next").write_bytes(data)
    path.with_name("next").replace(path)


def values_in(weights):
    return set(np.concatenate([each.numpy() for each in weights.values()]).tolist())


@pytest.fixture
def after_first_tensor(monkeypatch):
    """Schedules a change for the middle of the next load."""
    changes, read = [], TensorReader._read_large

    def read_then_change(*arguments):
        tensor = read(*arguments)
        while changes:
            changes.pop()()
        return tensor

    monkeypatch.setattr(TensorReader, "_read_large", read_then_change)
    return changes.append


@pytest.fixture
def single(tmp_path):
    (path := tmp_path / "model.safetensors").write_bytes(version(1))
    os.utime(path, (0, 0))
    return path


def write_shards(folder, names):
    for name in names:
        (folder / name).write_bytes(version(1, [name]))
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": {name: name for name in names}}))


@pytest.mark.parametrize(
    "change",
    [
        lambda path: replace(path, version(2, "bcde")),
        lambda path: path.unlink(),
        lambda path: path.rename(path.with_name("moved")),
        lambda path: path.chmod(0o400),
        lambda path: os.link(path, path.with_name("linked")),
    ],
    ids=["replaced", "removed", "moved", "protected", "linked"],
)
def test_the_version_that_was_opened_is_loaded(single, after_first_tensor, change):
    after_first_tensor(lambda: change(single))
    weights = xnpy.load(single)
    assert (list(weights), values_in(weights)) == (["a", "b", "c"], {1})


def rewrite_and_keep_times(path):
    before = path.stat().st_ctime_ns
    # A file system's clock may tick only every few milliseconds.
    while path.stat().st_ctime_ns == before:
        path.write_bytes(version(2))
        os.utime(path, (0, 0))


@pytest.mark.parametrize(
    "change",
    [lambda path: path.write_bytes(version(2)), lambda path: os.truncate(path, 100), rewrite_and_keep_times],
    ids=["rewritten", "cut", "disguised"],
)
def test_a_write_in_place_is_an_error(single, after_first_tensor, device, change):
    after_first_tensor(lambda: change(single))
    with pytest.raises(xnpy.FileFormatError, match=r"model\.safetensors changed while it was being loaded"):
        xnpy.load(single, device=device)


@pytest.mark.parametrize("name", ["a", "c", "model.safetensors.index.json"])
def test_a_shard_or_index_that_is_replaced_is_an_error(tmp_path, after_first_tensor, name):
    write_shards(tmp_path, "abc")
    after_first_tensor(lambda: replace(tmp_path / name, version(2, [name])))
    with pytest.raises(xnpy.FileFormatError, match=f"/{name} changed while"):
        xnpy.load(tmp_path)


def test_more_shards_than_open_files(tmp_path):
    write_shards(tmp_path, [f"shard{number}" for number in range(50)])
    code = f"""
        import resource, xnpy
        resource.setrlimit(resource.RLIMIT_NOFILE, (16, 16))
        print(len(xnpy.load({str(tmp_path)!r})))
    """
    assert output_of(code) == "50"
