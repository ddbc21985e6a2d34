"""Reading a model and its external data, with the errors that `xnpy.load` gives."""

import contextlib
import math
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Final

import numpy as np
import onnx
from google.protobuf.message import DecodeError
from onnx import external_data_helper, numpy_helper

import xnpy
from xnpy import FileFormatError
from xnpy.onnx.values import Host

_MOST_BYTES: Final = 2**31
"""protobuf cannot parse a longer message."""
_LFS_POINTER: Final = b"version https://git-lfs"
_IS_LFS_POINTER: Final = "is a Git LFS pointer, not the weights: run `git lfs pull`"


def shown(text: object) -> str:
    """A file's text for a message, where it must not steer a terminal or fill a log."""
    text = str(text)
    return text if len(text) <= 500 and text.isprintable() else repr(text[:500])


@contextlib.contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        if path.exists() and not path.is_file():
            raise FileFormatError(f"{shown(path)} is a folder, pipe or device, and not a file")
        yield
    except FileNotFoundError as error:
        if isinstance(error, FileFormatError):
            raise
        raise xnpy.MissingFileError(f"{shown(path)} does not exist") from None
    except OSError as error:
        raise FileFormatError(f"{shown(path)} cannot be read: {error.strerror or error}") from error


def _why_no_model(start: bytes) -> str:
    if _LFS_POINTER in start:
        return _IS_LFS_POINTER
    if start.lstrip().startswith(b"<"):
        return "is a web page, not the model: download it again"
    if start.startswith((b"PK\3\4", b"\x80")):
        return (
            "is a pickle checkpoint, which xnpy never opens because it can run code: export it with torch.onnx.export"
        )
    if start.startswith(b"GGUF") or start[4:9] == b"\0\0\0\0{":
        return "holds weights without a graph, which `xnpy.load` reads"
    # A model begins with its version of the format.
    return "is cut off or damaged" if start[:1] in b"\x08" else "is not an ONNX model"


def _parsed(path: Path) -> onnx.ModelProto:
    with _reading(path), path.open("rb") as file:
        start = file.peek(256)[:256]
        with contextlib.suppress(DecodeError):
            if os.fstat(file.fileno()).st_size < _MOST_BYTES:
                model = onnx.load_model_from_string(file.read())
                # The opsets follow the graph, so a file that is cut between two fields lacks them.
                if model.HasField("graph") and model.opset_import:
                    return model
    raise FileFormatError(f"{shown(path)} {_why_no_model(start)}")


class Source:
    """A model, and the file that it came from, if any."""

    def __init__(self, given: str | os.PathLike[str] | onnx.ModelProto) -> None:
        if not isinstance(given, str | os.PathLike | onnx.ModelProto):
            raise xnpy.DTypeError(f"onnx.load: the model must be a path or a ModelProto, got {type(given).__name__}")
        self._path: Path | None = None
        if not isinstance(given, onnx.ModelProto):
            if "\0" in (name := os.fsdecode(given)):
                raise xnpy.ArgumentError(f"onnx.load: the path must be free of null characters, got {shown(name)}")
            self._path = Path(os.path.expanduser(name))
            given = _parsed(self._path)
        self.model = given
        if not given.HasField("graph") or not given.opset_import:
            raise self.damaged("it has no graph, or no opset")

    def __str__(self) -> str:
        return shown(self._path or "the model")

    def damaged(self, how: object) -> FileFormatError:
        return FileFormatError(f"{self} is damaged: {shown(how)}")

    def array(self, tensor: onnx.TensorProto) -> Host:
        try:
            if min(tensor.dims, default=0) < 0:
                raise ValueError("an extent is negative")
            is_external = external_data_helper.uses_external_data(tensor)
            return self._external(tensor) if is_external else numpy_helper.to_array(tensor)
        except FileFormatError:
            raise
        except ValueError as error:
            raise self.damaged(f"the tensor {tensor.name!r} cannot be read: {error}") from None

    def _data_file(self, location: str) -> Path:
        if not self._path:
            raise xnpy.MissingFileError(
                f"the model's external data {shown(location)} is not loaded, and a ModelProto has no folder: "
                "pass the model's path"
            )
        path, is_relative = self._path.parent / location, not Path(location).anchor and ".." not in Path(location).parts
        # In the Hugging Face cache, the model and its data are both links into one other folder.
        folders = map(os.path.realpath, (self._path.parent, Path(os.path.realpath(self._path)).parent))
        if not (is_relative and any(map(Path(os.path.realpath(path)).is_relative_to, folders))):
            raise FileFormatError(f"{self} names external data outside its own folder: {shown(location)}")
        return path

    def _external(self, tensor: onnx.TensorProto) -> Host:
        # onnx's own reader refuses links, and so every model that was downloaded from the hub.
        where = external_data_helper.ExternalDataInfo(tensor)
        dtype = onnx.helper.tensor_dtype_to_np_dtype(tensor.data_type)
        path, start, size = self._data_file(where.location), where.offset or 0, math.prod(tensor.dims) * dtype.itemsize
        if where.length not in (None, size):
            raise ValueError(f"its shape needs {size} bytes, and its external data has {where.length}")
        with _reading(path), path.open("rb") as file:
            if file.peek(len(_LFS_POINTER)).startswith(_LFS_POINTER):
                raise FileFormatError(f"{shown(path)} {_IS_LFS_POINTER}")
            if (length := os.fstat(file.fileno()).st_size) < start + size:
                raise FileFormatError(f"{shown(path)} is cut off: it has {length} bytes, and needs {start + size}")
            return np.fromfile(file, np.uint8, size, offset=start).view(dtype).reshape(tuple(tensor.dims))
