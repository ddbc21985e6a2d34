"""Writing safetensors."""

import os
import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from xnpy.core.errors import ArgumentError, DTypeError, FileWriteError, needs
from xnpy.tensor import Tensor, arguments
from xnpy.tensor.quantized import QuantizedTensor


def save(
    path: str | os.PathLike[str],
    tensors: Mapping[str, Tensor[Any] | QuantizedTensor[Any]],
    *,
    metadata: Mapping[str, str] | None = None,
) -> None:
    """Write tensors as one safetensors file. The file appears whole or not at all: a failed save leaves the old one."""
    import safetensors
    import safetensors.numpy

    if not isinstance(path, str | os.PathLike) or not isinstance(tensors, Mapping):
        got = f"{type(path).__name__} and {type(tensors).__name__}"
        raise DTypeError(needs("save", "the arguments", "a path and a mapping from names to tensors", got))
    if Path(path).suffix == ".gguf":
        raise ArgumentError(needs("save", "path", "for a safetensors file, the one format that xnpy writes", path))
    for key, value in (metadata or {}).items():
        if not isinstance(key, str) or not isinstance(value, str):
            raise DTypeError(needs("save", "metadata", "strings", f"{key!r}: {value!r}"))
    arrays = {}
    for name, tensor in tensors.items():
        if not isinstance(name, str) or name == "__metadata__":
            raise ArgumentError(needs("save", "each name", 'a string other than "__metadata__"', repr(name)))
        if isinstance(tensor, QuantizedTensor):
            raise DTypeError(needs("save", name, "dequantized, as safetensors has no block formats", tensor))
        arguments.tensor("save", name, tensor)
        arrays[name] = tensor.numpy()

    # Through a link, so that the link survives.
    target = Path(os.path.realpath(path))
    if os.path.exists(path) and not os.path.isfile(path):
        raise FileWriteError(f"save: {path} was not written: it is a folder, pipe or device, and not a file")
    draft = target.with_name(f".{target.name[:100]}.{os.urandom(6).hex()}.draft")
    try:
        draft.touch(exist_ok=False)
        mode = draft.stat().st_mode
        try:
            safetensors.numpy.save_file(arrays, draft, dict(metadata) if metadata else None)
            with draft.open("rb+") as file:
                os.fsync(file.fileno())
            if target.exists():
                shutil.copymode(target, draft)
            else:
                draft.chmod(mode)
            draft.replace(target)
        finally:
            draft.unlink(missing_ok=True)
    except (OSError, safetensors.SafetensorError) as error:
        raise FileWriteError(f"save: {path} was not written: {getattr(error, 'strerror', None) or error}") from error
