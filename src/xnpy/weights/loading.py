"""Reading a weight file onto a device."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Final, final

import numpy as np

from xnpy.core.backend import Backend
from xnpy.core.dtypes import FLOATS, DType, bool_, describe
from xnpy.core.errors import ArgumentError, DTypeError, FileFormatError, MissingFileError, needs
from xnpy.core.layout import Layout
from xnpy.core.storage import S
from xnpy.tensor import Tensor
from xnpy.tensor.creation import resolve
from xnpy.tensor.quantized import QuantizedTensor
from xnpy.tensor.tensor import allocate
from xnpy.weights import gguf_header, safetensors_header
from xnpy.weights.entries import Entry, Header
from xnpy.weights.sniffing import sniff

_WINDOW_BYTES: Final = 4 << 20
"""How much of a file is mapped at a time. Mapped pages count toward a process's memory."""

_READERS: Final = {
    "safetensors": safetensors_header.read_header,
    "index": safetensors_header.read_index,
    "gguf": gguf_header.read_header,
}


@final
class Weights(dict[str, Tensor[S] | QuantizedTensor[S]]):
    """Tensors by name, and the file's `metadata`."""

    def __init__(self, tensors: Mapping[str, Tensor[S] | QuantizedTensor[S]], metadata: dict[str, Any]) -> None:
        super().__init__(tensors)
        self.metadata = metadata

    def tensor(self, name: str) -> Tensor[S]:
        """`self[name]` for code that needs a plain tensor: a quantized one is an error."""
        found = self[name]
        if isinstance(found, QuantizedTensor):
            raise DTypeError(needs("Weights.tensor", name, "a plain tensor", found))
        return found


def load(
    path: str | os.PathLike[str], *, device: Backend[S] | str | None = None, dtype: DType | None = None
) -> Weights[S]:
    """Every tensor of a safetensors file, an index of shards, a GGUF file, or a folder that holds one of these.

    With `dtype`, floats are converted to it on the way. Every header is checked before any tensor is read.
    """
    if not isinstance(path, str | os.PathLike):
        raise DTypeError(needs("load", "path", "a path", type(path).__name__))
    if dtype is not None and dtype not in FLOATS:
        raise DTypeError(needs("load", "dtype", describe(FLOATS), dtype))
    backend = resolve(device)
    try:
        header = _read_header(Path(path))
        layouts = {name: _layout(name, entry) for name, entry in header.entries.items()}
        return Weights(
            {name: _read(backend, entry, layouts[name], dtype) for name, entry in header.entries.items()},
            header.metadata,
        )
    except FileFormatError:
        raise
    except FileNotFoundError as error:
        raise MissingFileError(f"{error.filename or path} does not exist") from None
    except OSError as error:
        raise FileFormatError(f"{error.filename or path} cannot be read: {error.strerror or error}") from error


def _read_header(path: Path) -> Header:
    if path.is_dir():
        path = _only_file(path)
    return _READERS[sniff(path)](path)


def _only_file(folder: Path) -> Path:
    patterns = (
        "model.safetensors",
        "model.safetensors.index.json",
        "*.safetensors.index.json",
        "*.safetensors",
        "*.gguf",
    )
    # Checkpoints are looked for last, so that the error can say what is wrong with them.
    for pattern in (*patterns, "*.bin", "*.pt", "*.pth"):
        found = sorted(path for path in folder.glob(pattern) if not path.name.startswith("."))
        if len(found) > 1 and pattern in patterns:
            raise FileFormatError(
                f"{folder} holds several weight files and no index: name one of {', '.join(p.name for p in found)}"
            )
        if found:
            return found[0]
    raise MissingFileError(f"{folder} holds no safetensors or GGUF file")


def _layout(name: str, entry: Entry) -> Layout:
    try:
        return Layout(entry.shape)
    except ArgumentError as error:
        raise FileFormatError(f"{entry.path}: tensor {name!r} cannot be held: {error}") from None


def _read(backend: Backend[S], entry: Entry, layout: Layout, dtype: DType | None) -> Tensor[S] | QuantizedTensor[S]:
    result = allocate(backend, dtype if dtype and entry.dtype.is_float else entry.dtype, layout)
    size, stored = entry.dtype.itemsize, entry.dtype.numpy
    for start in range(0, layout.size, _WINDOW_BYTES // size):
        count = min(_WINDOW_BYTES // size, layout.size - start)
        window = np.memmap(entry.path, np.uint8, "r", entry.offset + start * size, count * size)
        values, part = (
            window != 0 if entry.dtype is bool_ else window.view(stored),
            backend.slice(result.storage, offset=start, count=count),
        )
        if result.dtype is entry.dtype:
            backend.upload(part, values)
        else:
            backend.to_dtype(part, backend.from_numpy(values), count=count)
    return QuantizedTensor(result, entry.format) if entry.format else result
