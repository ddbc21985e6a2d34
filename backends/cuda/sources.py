"""The text of the CUDA sources."""

import functools
from pathlib import Path

from xnpy.core.formats import BLOCK_FORMATS
from xnpy.kernels import cuda as kernel_files


def _block_sizes() -> str:
    """A header that hands each block format's record to its unpacker."""
    struct = "struct {0.name}_sizes {{ static constexpr int VALUES = {0.block_values}, BYTES = {0.block_bytes}; }};"
    return "\n".join(["#pragma once", *map(struct.format, BLOCK_FORMATS.values()), ""])


@functools.cache
def sources() -> dict[str, bytes]:
    """Every .cu file and header by name. They are read once, so a cache key and its compile see the same text."""
    folder = Path(next(iter(kernel_files.__path__)))
    on_disk = {path.name: path.read_bytes() for path in sorted(folder.glob("*.cu*"))}
    return {**on_disk, "block_sizes.cuh": _block_sizes().encode()}


def with_headers(file: str) -> list[bytes]:
    """The file and every header that it could include."""
    return [text for name, text in sources().items() if name == file or name.endswith(".cuh")]
