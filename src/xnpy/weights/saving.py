"""Writing safetensors."""

import os
from collections.abc import Mapping
from typing import Any

from xnpy.core import whole_file
from xnpy.core.errors import ArgumentError, DTypeError, needs
from xnpy.core.messages import quoted, shown
from xnpy.tensor import Tensor, arguments
from xnpy.tensor.quantized import QuantizedTensor
from xnpy.weights import safetensors_header, typed_metadata
from xnpy.weights.loading import Weights, checked_path
from xnpy.weights.windows import host_windows


def save(
    path: str | os.PathLike[str],
    tensors: Mapping[str, Tensor[Any] | QuantizedTensor[Any]],
    *,
    metadata: Mapping[str, str] | None = None,
) -> None:
    """Write tensors from any device, by name, as one safetensors file. That format has no quantized tensors.

    The file appears whole or not at all: a failed save raises `FileWriteError`, and leaves the old file. `Weights` are
    saved with their own metadata, unless `metadata` is given.
    """
    path = checked_path("save", path)
    if any(name.lower().endswith(".gguf") for name in (path.name, os.path.realpath(path))):
        needed = "for a safetensors file, the one format that xnpy writes, and not a .gguf name or a link to one"
        raise ArgumentError(needs("save", "path", needed, shown(path)))
    ordered = safetensors_header.in_file_order(_plain_tensors(tensors))
    header = safetensors_header.header_for(ordered, _stored_metadata(tensors, metadata))
    with whole_file.writing("save", path) as file:
        file.write(header)
        for tensor in ordered.values():
            for window in host_windows(tensor):
                file.write(window.data)


def _plain_tensors(tensors: object) -> dict[str, Tensor[Any]]:
    if not isinstance(tensors, Mapping):
        raise DTypeError(needs("save", "tensors", "a mapping from names to tensors", type(tensors).__name__))
    # A mapping may make its values on demand, so it is read once.
    plain = dict(tensors.items())
    for name, tensor in plain.items():
        if not isinstance(name, str) or name == safetensors_header.METADATA_KEY:
            raise ArgumentError(needs("save", "each name", 'a string other than "__metadata__"', quoted(name)))
        if isinstance(tensor, QuantizedTensor):
            needed = "dequantized, or its `packed` bytes, as safetensors has no block formats"
            raise DTypeError(needs("save", shown(name), needed, tensor))
        arguments.tensor("save", shown(name), tensor)
    return plain


def _stored_metadata(tensors: object, given: Mapping[str, str] | None) -> dict[str, str]:
    metadata = (tensors.metadata if given is None and isinstance(tensors, Weights) else given) or {}
    if not isinstance(metadata, Mapping):
        raise DTypeError(needs("save", "metadata", "a mapping", type(metadata).__name__))
    for key, value in metadata.items():
        if not isinstance(key, str) or (given is not None and not isinstance(value, str)):
            needed = "strings (xnpy.Weights(tensors, metadata) carries numbers and lists too)"
            raise DTypeError(needs("save", "metadata", needed, f"{quoted(key)}: {quoted(value)}"))
    return typed_metadata.encode(metadata)
