"""The header of a GGUF file, versions 2 and 3.

The gguf package's reader makes several NumPy objects for each string of a vocabulary, which takes seconds and more
memory than a small model does.
"""

import itertools
import struct
from pathlib import Path
from typing import Any, BinaryIO, Final

from xnpy.core.dtypes import bfloat16, float16, float32, float64, int32, int64, uint8
from xnpy.core.errors import FileFormatError
from xnpy.core.kinds import BLOCK_VALUES, QuantFormat, packed_bytes
from xnpy.weights.entries import Entry, Header

_SCALARS: Final = {0: "B", 1: "b", 2: "H", 3: "h", 4: "I", 5: "i", 6: "f", 7: "?", 10: "Q", 11: "q", 12: "d"}
_STRING, _ARRAY = 8, 9
_DEEPEST_ARRAY: Final = 8

_PLAIN: Final = {0: float32, 1: float16, 26: int32, 27: int64, 28: float64, 30: bfloat16}
_QUANTIZED: Final[dict[int, QuantFormat]] = {2: "q4_0", 8: "q8_0"}
_OTHER_NAMES: Final = {
    3: "Q4_1", 6: "Q5_0", 7: "Q5_1", 9: "Q8_1", 10: "Q2_K", 11: "Q3_K", 12: "Q4_K", 13: "Q5_K", 14: "Q6_K", 15: "Q8_K",
    16: "IQ2_XXS", 17: "IQ2_XS", 18: "IQ3_XXS", 19: "IQ1_S", 20: "IQ4_NL", 21: "IQ3_S", 22: "IQ2_S", 23: "IQ4_XS",
    24: "I8", 25: "I16", 29: "IQ1_M", 34: "TQ1_0", 35: "TQ2_0", 39: "MXFP4",
}  # fmt: skip


class _Reader:
    def __init__(self, path: Path, file: BinaryIO) -> None:
        self.path, self.file, self.size, self.position = path, file, path.stat().st_size, 0

    def take(self, count: int) -> bytes:
        self.position += count
        if self.position > self.size:
            raise FileFormatError(f"{self.path} is cut off or damaged: its header runs past its {self.size} bytes")
        return self.file.read(count)

    def numbers(self, code: str, count: int) -> tuple[Any, ...]:
        data = self.take(count * struct.calcsize(code))
        return struct.unpack(f"<{count}{code}", data)

    def unsigned(self, size: int) -> int:
        return int.from_bytes(self.take(size), "little")

    def string(self) -> str:
        # Some vocabularies hold pieces of characters.
        return self.take(self.unsigned(8)).decode(errors="surrogateescape")

    def value(self, kind: int, depth: int = 0) -> Any:
        if kind in _SCALARS:
            return self.numbers(_SCALARS[kind], 1)[0]
        if kind == _STRING:
            return self.string()
        if kind != _ARRAY or depth == _DEEPEST_ARRAY:
            raise FileFormatError(f"{self.path} is damaged: it has metadata of type {kind} at depth {depth}")
        kind, count = self.unsigned(4), self.unsigned(8)
        return (
            list(self.numbers(_SCALARS[kind], count))
            if kind in _SCALARS
            else [self.value(kind, depth + 1) for _ in range(count)]
        )

    def entry(self, name: str) -> Entry:
        shape, kind, offset = self.numbers("Q", self.unsigned(4))[::-1], self.unsigned(4), self.unsigned(8)
        if kind in _PLAIN:
            return Entry(self.path, offset, _PLAIN[kind], shape)
        if kind not in _QUANTIZED:
            readable = "F32, F16, BF16, F64, I32, I64, Q8_0 and Q4_0"
            raise FileFormatError(
                f"{self.path}: tensor {name!r} has type {_OTHER_NAMES.get(kind, kind)}, and xnpy reads only {readable}"
            )
        if not shape or shape[-1] % BLOCK_VALUES:
            raise FileFormatError(
                f"{self.path}: quantized tensor {name!r} has shape {shape}, which is not whole blocks"
            )
        return Entry(
            self.path, offset, uint8, (*shape[:-1], packed_bytes(_QUANTIZED[kind], shape[-1])), _QUANTIZED[kind]
        )


def read_header(path: Path) -> Header:
    with path.open("rb") as file:
        reader, header = _Reader(path, file), Header({}, {})
        reader.take(4)
        if (version := reader.unsigned(4)) not in (2, 3):
            found = "big-endian" if version >> 24 else f"version {version}"
            raise FileFormatError(f"{path} is {found} GGUF, and xnpy reads little-endian versions 2 and 3")
        tensors, values = reader.numbers("Q", 2)
        for _ in range(values):
            key = reader.string()
            header.metadata[key] = reader.value(reader.unsigned(4))
        for _ in range(tensors):
            if (name := reader.string()) in header.entries:
                raise FileFormatError(f"{path} holds tensor {name!r} twice")
            header.entries[name] = reader.entry(name)
    if header.metadata.get("split.count", 1) not in (0, 1):
        raise FileFormatError(f"{path} is one part of a split GGUF file: join the parts with llama-gguf-split --merge")
    alignment = header.metadata.get("general.alignment", 32)
    if type(alignment) is not int or alignment < 1:
        raise FileFormatError(f"{path} is damaged: its general.alignment is {alignment!r}")
    data_start = reader.position + -reader.position % alignment
    for name, entry in header.entries.items():
        header.entries[name] = entry = entry._replace(offset=data_start + entry.offset)
        if entry.bytes and entry.offset + entry.bytes > reader.size:
            raise FileFormatError(
                f"{path} is cut off: tensor {name!r} ends at byte {entry.offset + entry.bytes} of {reader.size}"
            )
    spans = sorted((entry.offset, entry.bytes, name) for name, entry in header.entries.items() if entry.bytes)
    for (start, size, name), (following, _, other) in itertools.pairwise(spans):
        if start + size > following:
            raise FileFormatError(f"{path} is damaged: tensors {name!r} and {other!r} overlap")
    return header
