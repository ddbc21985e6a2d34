"""Reading a weight file onto a device."""

import functools
import itertools
import os
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, Final, final

from xnpy.core.backend import Backend
from xnpy.core.dtypes import FLOATS, DType
from xnpy.core.errors import ArgumentError, DTypeError, FileFormatError, MissingFileError, needs
from xnpy.core.messages import listed, missing_weight, quoted, shown
from xnpy.core.rules.checks import known_dtype
from xnpy.core.storage import S
from xnpy.tensor import Tensor
from xnpy.tensor.creation import resolve
from xnpy.tensor.quantized import QuantizedTensor
from xnpy.weights import folders, gguf_parts, safetensors_header, shard_index
from xnpy.weights.entries import Header
from xnpy.weights.sniffing import sniff
from xnpy.weights.source import Source
from xnpy.weights.windows import TensorReader

_HEADER_READERS: Final = {
    "safetensors": safetensors_header.read_header,
    "index": shard_index.read_header,
    "gguf": gguf_parts.read_header,
}


# Stored pickles name this module, so the class must stay importable from it.
@final
class Weights(dict[str, Tensor[S] | QuantizedTensor[S]]):
    """A dict of tensors by name, as `load` returns it, with the file's metadata in the dict `metadata`.

    Looking up a name that it lacks raises `MissingWeightError`, which suggests the nearest one.
    """

    def __init__(self, tensors: Mapping[str, Tensor[S] | QuantizedTensor[S]], metadata: dict[str, Any]) -> None:
        super().__init__(tensors)
        self.metadata = metadata

    @functools.cached_property
    def _looked_up(self) -> set[str]:
        return set()

    def __getstate__(self) -> dict[str, Any]:
        """A copy gets its own set of the names that were looked up."""
        return vars(self) | {"_looked_up": set(self._looked_up)}

    def __getitem__(self, name: str, /) -> Tensor[S] | QuantizedTensor[S]:
        if name not in self:
            raise missing_weight("Weights", name, self)
        self._looked_up.add(name)
        return super().__getitem__(name)

    if not TYPE_CHECKING:
        # dict's own `get` would go around `__getitem__`. This one is hidden from type checkers, which keep dict's.
        def get(self, name, default=None, /):
            """The entry `name`, which then counts as looked up, or `default` if there is none."""
            return self[name] if name in self else default  # noqa: SIM401

    def unused(self) -> list[str]:
        """The names that nothing has looked up, such as those of a layer that a port forgot.

        `weights[name]`, `get` and `tensor` look a name up. A loop over the names, values or items does not.
        """
        return [name for name in self if name not in self._looked_up]

    def tensor(self, name: str) -> Tensor[S]:
        """The entry `name`, for code that needs a plain `Tensor`: a `QuantizedTensor` is a `DTypeError`."""
        found = self[name]
        if isinstance(found, QuantizedTensor):
            raise DTypeError(needs("Weights.tensor", shown(name), "a plain tensor", found))
        return found


def load(
    path: str | os.PathLike[str], *, device: Backend[S] | str | None = None, dtype: DType | None = None
) -> Weights[S]:
    """Every tensor of a safetensors file, an index of shards, a GGUF file, or a folder that holds one of these.

    The tensors are copied to `device`, by default `"cpu"`, and those in a block format become `QuantizedTensor`s. Any
    part of a split GGUF file loads the whole model. Every header is checked before any tensor is read, and a damaged or
    unknown file is a `FileFormatError`.

    With `dtype`, floats are converted to it on the way, and a finite weight that would become infinite is an error.
    float8 tensors and the scales `weight_scale` and `weight_scale_inv` stay as they are.
    """
    path = checked_path("load", path)
    if dtype is not None:
        known_dtype("load", dtype, FLOATS)
    reader = TensorReader(resolve(device), dtype)
    try:
        files = folders.model_in(path) if path.is_dir() else [path]
        source = Source(files[0])
        with source.opened():
            header = _HEADER_READERS[sniff(source)](source)
            if len(files) > 1 and not header.parts:
                raise FileFormatError(
                    f"{source} is named like a part of a split GGUF file, but its header says that it is whole: "
                    f"name one of {listed(file.name for file in files)}"
                )
            return _read_tensors(header, reader)
    except FileFormatError:
        raise
    except FileNotFoundError as error:
        raise MissingFileError(f"{shown(error.filename or path)} does not exist") from None
    except OSError as error:
        raise FileFormatError(f"{shown(error.filename or path)} cannot be read: {error.strerror or error}") from error


def checked_path(op: str, path: str | os.PathLike[str]) -> Path:
    """The path, with `~` as the home folder."""
    if not isinstance(path, str | os.PathLike):
        raise DTypeError(needs(op, "path", "a path", type(path).__name__))
    if "\0" in (name := os.fsdecode(path)):
        raise ArgumentError(needs(op, "path", "free of null characters", quoted(name)))
    return Path(os.path.expanduser(name))


def _read_tensors(header: Header, reader: TensorReader[S]) -> Weights[S]:
    tensors: dict[str, Tensor[S]] = {}
    for source, entries in itertools.groupby(header.entries.items(), lambda named: named[1].source):
        with source.opened():
            tensors.update(reader.read(entries))
    for part in header.parts:
        part.check_still_in_place()
    weights: Weights[S] = Weights({}, header.metadata)
    for name, entry in header.entries.items():
        weights[name] = QuantizedTensor(tensors[name], entry.format) if entry.format else tensors[name]
    return weights
