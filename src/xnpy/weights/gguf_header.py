"""The header of a GGUF file, versions 2 and 3.

The gguf package's reader makes several NumPy objects for each string of a vocabulary, which takes seconds and more
memory than a small model does.
"""

import itertools
import struct
from typing import Any, Final

from xnpy.core.dtypes import uint8
from xnpy.core.errors import FileFormatError
from xnpy.core.formats import BLOCK_FORMATS, packed_bytes
from xnpy.weights import limits
from xnpy.weights.dtype_names import DTYPES_BY_NAME
from xnpy.weights.entries import Entry, Header, bad_tensor, check_rank, layout_of
from xnpy.weights.messages import quoted
from xnpy.weights.source import Source

_SCALARS: Final = {0: "B", 1: "b", 2: "H", 3: "h", 4: "I", 5: "i", 6: "f", 7: "?", 10: "Q", 11: "q", 12: "d"}
_STRING, _ARRAY = 8, 9
_ERRORS: Final = "surrogateescape"
"""Some vocabularies hold pieces of characters."""

_PLAIN_NAMES: Final = {0: "F32", 1: "F16", 30: "BF16", 28: "F64", 24: "I8", 25: "I16", 26: "I32", 27: "I64"}
_PLAIN: Final = {kind: DTYPES_BY_NAME[name] for kind, name in _PLAIN_NAMES.items() if name in DTYPES_BY_NAME}
_QUANTIZED: Final = {record.gguf_type: record for record in BLOCK_FORMATS.values()}
_OTHER_NAMES: Final = {
    3: "Q4_1", 6: "Q5_0", 7: "Q5_1", 9: "Q8_1", 10: "Q2_K", 11: "Q3_K", 12: "Q4_K", 13: "Q5_K", 14: "Q6_K", 15: "Q8_K",
    16: "IQ2_XXS", 17: "IQ2_XS", 18: "IQ3_XXS", 19: "IQ1_S", 20: "IQ4_NL", 21: "IQ3_S", 22: "IQ2_S", 23: "IQ4_XS",
    29: "IQ1_M", 34: "TQ1_0", 35: "TQ2_0", 39: "MXFP4", **_PLAIN_NAMES,
}  # fmt: skip


class _Reader:
    def __init__(self, source: Source) -> None:
        self.source, self.stop = source, min(source.size, limits.HEADER_BYTES)
        self.position = source.file.seek(0)
        self.read, self.array_items = source.file.read, 0

    def past_limit(self, what: str, claimed: int, limit: int) -> FileFormatError:
        return FileFormatError(f"{self.source} is damaged: it claims {claimed} {what}, and the limit is {limit}")

    def take(self, count: int) -> bytes:
        self.position += count
        if self.position <= self.stop and len(data := self.read(count)) == count:
            return data
        if self.position > limits.HEADER_BYTES:
            raise self.past_limit("bytes of header", self.position, limits.HEADER_BYTES)
        raise FileFormatError(f"{self.source} is cut off or damaged: its header runs past its {self.source.size} bytes")

    def numbers(self, code: str, count: int) -> tuple[Any, ...]:
        data = self.take(count * struct.calcsize(code))
        return struct.unpack(f"<{count}{code}", data)

    def unsigned(self, size: int) -> int:
        return int.from_bytes(self.take(size), "little")

    def count(self, what: str, limit: int) -> int:
        if (claimed := int.from_bytes(self.take(8), "little")) > limit:
            raise self.past_limit(what, claimed, limit)
        return claimed

    def name(self) -> str:
        return self.take(self.count("bytes in a name", limits.GGUF_NAME_BYTES)).decode("utf-8", _ERRORS)

    def value(self, kind: int, depth: int = 0) -> Any:
        """A string that is in no array comes as bytes."""
        if kind in _SCALARS:
            return self.numbers(_SCALARS[kind], 1)[0]
        if kind == _STRING:
            return self.take(self.count("bytes in a string", limits.GGUF_STRING_BYTES))
        if kind != _ARRAY or depth == limits.GGUF_ARRAY_DEPTH:
            raise FileFormatError(f"{self.source} is damaged: it has metadata of type {kind} at depth {depth}")
        return self.array(self.unsigned(4), depth + 1)

    def array(self, kind: int, depth: int) -> list[Any]:
        length = self.count("items in an array", limits.GGUF_ARRAY_LENGTH)
        self.array_items += length
        if self.array_items > limits.GGUF_ARRAY_ITEMS:
            raise self.past_limit("items in all its arrays", self.array_items, limits.GGUF_ARRAY_ITEMS)
        if kind in _SCALARS:
            return list(self.numbers(_SCALARS[kind], length))
        if kind == _STRING:
            take, count, longest = self.take, self.count, limits.GGUF_ARRAY_STRING_BYTES
            return [take(count("bytes in an array's string", longest)).decode("utf-8", _ERRORS) for _ in range(length)]
        return [self.value(kind, depth) for _ in range(length)]

    def entry(self, name: str) -> Entry:
        source, rank = self.source, self.unsigned(4)
        check_rank(source, name, rank)
        shape, kind, offset = self.numbers("Q", rank)[::-1], self.unsigned(4), self.unsigned(8)
        if kind in _PLAIN:
            return Entry(source, offset, _PLAIN[kind], layout_of(source, name, shape))
        if kind not in _QUANTIZED:
            *others, last = *(_PLAIN_NAMES[each] for each in _PLAIN), *map(str.upper, BLOCK_FORMATS)
            readable = f"{', '.join(others)} and {last}"
            raise bad_tensor(source, name, f"has type {_OTHER_NAMES.get(kind, kind)}, and xnpy reads only {readable}")
        record = _QUANTIZED[kind]
        if not shape or shape[-1] % record.block_values:
            raise bad_tensor(source, name, f"is quantized and has shape {shape}, which is not whole blocks")
        packed = (*shape[:-1], packed_bytes(record.name, shape[-1]))
        return Entry(source, offset, uint8, layout_of(source, name, packed), record.name)


def read_header(source: Source) -> Header:
    reader = _Reader(source)
    reader.take(4)
    if (version := reader.unsigned(4)) not in (2, 3):
        found = "big-endian" if version >> 24 else f"version {version}"
        raise FileFormatError(f"{source} is {found} GGUF, and xnpy reads little-endian versions 2 and 3")
    tensors, keys = reader.count("tensors", limits.GGUF_TENSORS), reader.count("metadata keys", limits.GGUF_KEYS)
    values = {reader.name(): reader.value(reader.unsigned(4)) for _ in range(keys)}
    entries: dict[str, Entry] = {}
    for _ in range(tensors):
        if (name := reader.name()) in entries:
            raise FileFormatError(f"{source} holds tensor {quoted(name)} twice")
        entries[name] = reader.entry(name)
    # Decoded last: a damaged length has shown by now, and its bytes would take several times the memory as text.
    metadata = {key: value.decode("utf-8", _ERRORS) if type(value) is bytes else value for key, value in values.items()}
    if metadata.get("split.count", 1) not in (0, 1):
        raise FileFormatError(
            f"{source} is one part of a split GGUF file: join the parts with llama-gguf-split --merge"
        )
    alignment = metadata.get("general.alignment", 32)
    if type(alignment) is not int or alignment < 1:
        raise FileFormatError(f"{source} is damaged: its general.alignment is {quoted(alignment)}")
    data_start = reader.position + -reader.position % alignment
    entries = {name: entry._replace(offset=data_start + entry.offset) for name, entry in entries.items()}
    _check_places(source, entries)
    return Header(entries, metadata)


def _check_places(source: Source, entries: dict[str, Entry]) -> None:
    spans = sorted((entry.offset, entry.end, name) for name, entry in entries.items() if entry.layout.size)
    for _, end, name in spans:
        if end > source.size:
            raise FileFormatError(f"{source} is cut off: tensor {quoted(name)} ends at byte {end} of {source.size}")
    for (_, end, name), (following, _, other) in itertools.pairwise(spans):
        if end > following:
            raise FileFormatError(f"{source} is damaged: tensors {quoted(name)} and {quoted(other)} overlap")
