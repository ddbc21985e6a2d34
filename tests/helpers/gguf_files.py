"""Seeded blocks and small GGUF files, by way of the gguf package."""

import numpy as np
import pytest

from xnpy.conformance import data
from xnpy.core.dtypes import uint8
from xnpy.core.formats import packed_bytes


def kind_of(name):
    return pytest.importorskip("gguf").GGMLQuantizationType[name.upper()]


def values_of(packed, format):
    return pytest.importorskip("gguf").dequantize(packed, kind_of(format))


def seeded_blocks(format, rows, cols, seed=0, scale=0.01):
    """The bytes of a matrix in any format, as the gguf package packs only some."""
    blocks = data.blocks(format, data.normal(scale))
    return blocks.draw(np.random.default_rng(seed), uint8, packed_bytes(format, rows * cols)).reshape(rows, -1)


def write(path, tensors, metadata=None, architecture="test", alignment=None, **splitting):
    """A tensor is an array, or its bytes and their type's name. Gives the files, of which a split makes several."""
    gguf = pytest.importorskip("gguf")
    writer = gguf.GGUFWriter(path, architecture, **splitting)
    if alignment:
        writer.add_custom_alignment(alignment)
    for key, value in (metadata or {}).items():
        writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    for name, tensor in tensors.items():
        array, kind = (tensor[0], kind_of(tensor[1])) if isinstance(tensor, tuple) else (tensor, None)
        writer.add_tensor(name, array, raw_dtype=kind)
    writer.write_header_to_file(), writer.write_kv_data_to_file(), writer.write_tensors_to_file(), writer.close()
    return writer.format_shard_names(path)
