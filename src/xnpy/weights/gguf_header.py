"""The header of one GGUF file, versions 2 and 3.

The gguf package's reader makes several NumPy objects for each string of a vocabulary, which takes seconds and more
memory than a small model does.
"""

import itertools
import struct
from typing import Any, Final, TypeAlias

from xnpy.core.dtypes import DType, bfloat16, float16, float32, float64, int8, int16, int32, int64, uint8
from xnpy.core.errors import FileFormatError
from xnpy.core.formats import BLOCK_FORMATS, QuantFormat, packed_bytes
from xnpy.core.layout import Layout, Shape
from xnpy.core.messages import quoted
from xnpy.weights import limits
from xnpy.weights.entries import Entry, Header, bad_tensor, check_rank, layout_of
from xnpy.weights.source import Source

ALIGNMENT_KEY: Final = "general.alignment"

_SCALARS: Final = {0: "B", 1: "b", 2: "H", 3: "h", 4: "I", 5: "i", 6: "f", 7: "?", 10: "Q", 11: "q", 12: "d"}
_STRING, _ARRAY = 8, 9
_ERRORS: Final = "surrogateescape"
"""How text is decoded. Some vocabularies hold pieces of characters, which are not valid UTF-8."""

_PLAIN: Final = {0: float32, 1: float16, 30: bfloat16, 28: float64, 24: int8, 25: int16, 26: int32, 27: int64}
_QUANTIZED: Final = {record.gguf_type: record for record in BLOCK_FORMATS.values()}
_OTHER_NAMES: Final = {
    9: "Q8_1", 15: "Q8_K", 16: "IQ2_XXS", 17: "IQ2_XS", 18: "IQ3_XXS", 19: "IQ1_S", 21: "IQ3_S", 22: "IQ2_S",
    29: "IQ1_M", 31: "Q4_0_4_4", 32: "Q4_0_4_8", 33: "Q4_0_8_8", 34: "TQ1_0", 35: "TQ2_0", 36: "IQ4_NL_4_4",
    37: "IQ4_NL_4_8", 38: "IQ4_NL_8_8", 40: "NVFP4", 41: "Q1_0",
}  # fmt: skip

_Form: TypeAlias = tuple[DType, Layout, QuantFormat | None]


class _Reader:
    def __init__(self, source: Source) -> None:
        self.source, self.stop = source, min(source.size, limits.HEADER_BYTES)
        self.position = source.file.seek(0)
        self.read, self.array_items = source.file.read, 0
        self.forms: dict[bytes, _Form] = {}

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
        """A metadata value. A string outside an array stays bytes, for `read_header` to decode last."""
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

    def tensor(self, name: str) -> tuple[int, _Form]:
        """The offset and the form that follow a tensor's name."""
        rank = int.from_bytes(self.take(4), "little")
        check_rank(self.source, name, rank)
        fields = self.take(8 * rank + 12)
        # A model has many tensors of each shape and type.
        if (form := self.forms.get(described := fields[:-8])) is None:
            *extents, kind = struct.unpack(f"<{rank}QI", described)
            form = self.forms[described] = _form(self.source, name, tuple(extents[::-1]), kind)
        return int.from_bytes(fields[-8:], "little"), form


def _form(source: Source, name: str, shape: Shape, kind: int) -> _Form:
    if kind in _PLAIN:
        return _PLAIN[kind], layout_of(source, name, shape), None
    if kind not in _QUANTIZED:
        advice = f"use a mix such as Q4_K_M, or any other of {', '.join(sorted(BLOCK_FORMATS)).upper()} and floats"
        raise bad_tensor(source, name, f"has type {_OTHER_NAMES.get(kind, kind)}, which xnpy does not read: {advice}")
    record, row = _QUANTIZED[kind], shape[-1] if shape else 1
    if row % record.block_values:
        blocks = f"{record.name.upper()}'s blocks of {record.block_values}"
        raise bad_tensor(source, name, f"has shape {shape}, and a row of {row} values is no whole number of {blocks}")
    return uint8, layout_of(source, name, (*shape[:-1], packed_bytes(record.name, row))), record.name


def read_header(source: Source, model_alignment: int | None = None) -> Header:
    """`model_alignment` is what the first part of a split model states."""
    reader = _Reader(source)
    reader.take(4)
    if (version := reader.unsigned(4)) not in (2, 3):
        found = "big-endian" if version >> 24 else f"version {version}"
        raise FileFormatError(f"{source} is {found} GGUF, and xnpy reads little-endian versions 2 and 3")
    tensors, keys = reader.count("tensors", limits.GGUF_TENSORS), reader.count("metadata keys", limits.GGUF_KEYS)
    values = {reader.name(): reader.value(reader.unsigned(4)) for _ in range(keys)}
    described: dict[str, tuple[int, _Form]] = {}
    for _ in range(tensors):
        if (name := reader.name()) in described:
            raise FileFormatError(f"{source} holds tensor {quoted(name)} twice")
        described[name] = reader.tensor(name)
    # Strings are decoded last. One with a damaged length has raised by now, and as text it could take far more memory.
    metadata = {key: value.decode("utf-8", _ERRORS) if type(value) is bytes else value for key, value in values.items()}
    alignment = metadata.get(ALIGNMENT_KEY, 32)
    if type(alignment) is not int or alignment < 1:
        raise FileFormatError(f"{source} is damaged: its {ALIGNMENT_KEY} is {quoted(alignment)}")
    # The gguf package pads all parts to the first one's alignment, but states it only there. The file's size shows it.
    if model_alignment and ALIGNMENT_KEY not in metadata:
        ends = (offset + layout.size * dtype.itemsize for offset, (dtype, layout, _) in described.values())
        if _padded(reader.position, model_alignment) + _padded(max(ends, default=0), model_alignment) == source.size:
            alignment = model_alignment
    data_start = _padded(reader.position, alignment)
    entries = {}
    for name, (offset, (dtype, layout, format)) in described.items():
        # An empty tensor's offset means nothing, and may lie anywhere.
        start = data_start + offset if layout.size else 0
        entries[name] = Entry(source, start, start + layout.size * dtype.itemsize, dtype, layout, format)
    _check_places(source, entries)
    return Header(entries, metadata)


def _padded(size: int, alignment: int) -> int:
    return size + -size % alignment


def _check_places(source: Source, entries: dict[str, Entry]) -> None:
    spans = sorted((entry.offset, entry.end, name) for name, entry in entries.items() if entry.layout.size)
    for _, end, name in spans:
        if end > source.size:
            raise FileFormatError(f"{source} is cut off: tensor {quoted(name)} ends at byte {end} of {source.size}")
    for (_, end, name), (following, _, other) in itertools.pairwise(spans):
        if end > following:
            raise FileFormatError(f"{source} is damaged: tensors {quoted(name)} and {quoted(other)} overlap")
