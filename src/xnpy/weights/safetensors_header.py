"""The header of a safetensors file: its length in 8 bytes, then JSON that places each tensor in the rest of the file.

The safetensors library opens a file by name and maps it, and writes only tensors that are all on the host at once. So
it can neither keep a load to one version nor stream a save.
"""

import codecs
import json
from collections.abc import Mapping
from typing import Any, Final

from xnpy.core.dtypes import DType
from xnpy.core.errors import ArgumentError, FileFormatError, needs
from xnpy.core.messages import quoted, shown
from xnpy.tensor import Tensor
from xnpy.weights import limits, typed_metadata
from xnpy.weights.entries import Entry, Header, bad_tensor, check_rank, layout_of
from xnpy.weights.source import Source

METADATA_KEY: Final = "__metadata__"

_DTYPES: Final = {
    "U64": DType.uint64, "I64": DType.int64, "F64": DType.float64, "F32": DType.float32, "U32": DType.uint32,
    "I32": DType.int32, "BF16": DType.bfloat16, "F16": DType.float16, "U16": DType.uint16, "I16": DType.int16,
    "F8_E4M3": DType.float8_e4m3fn, "F8_E5M2": DType.float8_e5m2, "I8": DType.int8, "U8": DType.uint8,
    "BOOL": DType.bool,
}  # fmt: skip
"""The format's dtypes as its library orders them in a file. The widest come first, which keeps every tensor aligned."""
_DTYPE_NAMES: Final = {dtype: name for name, dtype in _DTYPES.items()}
_LENGTH_BYTES: Final = 8
_PIECE_BYTES: Final = 1 << 20


def read_header(source: Source) -> Header:
    length = int.from_bytes(source.read(0, _LENGTH_BYTES), "little")
    data_start = _LENGTH_BYTES + length
    if length > limits.HEADER_BYTES:
        raise _damaged(source, f"it claims {length} bytes, and the limit is {limits.HEADER_BYTES}")
    if data_start > source.size:
        raise FileFormatError(f"{source} is cut off: its header needs {data_start} bytes, and it has {source.size}")
    described = _read_json(source, data_start)
    metadata = described.pop(METADATA_KEY, None) or {}
    if not (isinstance(metadata, dict) and all(isinstance(value, str) for value in metadata.values())):
        raise _damaged(source, f"its metadata must map names to strings, got {quoted(metadata)}")
    entries = {name: _entry(source, data_start, name, fields) for name, fields in described.items()}
    _check_file_is_covered(source, data_start, entries)
    return Header(entries, typed_metadata.decode(metadata))


def _damaged(source: Source, fault: str) -> FileFormatError:
    return FileFormatError(f"{source} has a damaged safetensors header: {fault}")


def _read_json(source: Source, stop: int) -> dict[str, Any]:
    # In pieces, so that a damaged length is found out as soon as it reaches into the tensors.
    pieces = (source.read(at, min(_PIECE_BYTES, stop - at)) for at in range(_LENGTH_BYTES, stop, _PIECE_BYTES))
    text = ""
    try:
        for piece in codecs.iterdecode(pieces, "utf-8"):
            if "\0" in piece:
                raise ValueError("it holds binary data")
            text += piece
        described: dict[str, Any] = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise _damaged(source, shown(error)) from None
    return described


def _are_sizes(values: list[object]) -> bool:
    for value in values:  # noqa: SIM110 (`all` takes three times as long, for each tensor)
        if type(value) is not int or not 0 <= value < 2**64:
            return False
    return True


def _entry(source: Source, data_start: int, name: str, fields: Any) -> Entry:
    try:
        kind, shape, span = fields["dtype"], fields["shape"], fields["data_offsets"]
    except (KeyError, TypeError):
        raise bad_tensor(source, name, "lacks its dtype, shape or data_offsets") from None
    if not isinstance(kind, str):
        raise bad_tensor(source, name, f"has a damaged dtype {quoted(kind)}")
    if kind not in _DTYPES:
        raise bad_tensor(source, name, f"has type {shown(kind)}, and xnpy reads only {', '.join(_DTYPES)}")
    if not (type(shape) is type(span) is list and len(span) == 2 and _are_sizes(shape + span)):
        raise bad_tensor(source, name, f"has a damaged shape {quoted(shape)} or data_offsets {quoted(span)}")
    check_rank(source, name, len(shape))
    (start, end), dtype, layout = span, _DTYPES[kind], layout_of(source, name, tuple(shape))
    if end - start != layout.size * dtype.itemsize:
        raise bad_tensor(source, name, f"has {end - start} bytes, which does not fit {kind} of shape {shape}")
    return Entry(source, data_start + start, data_start + end, dtype, layout)


def _check_file_is_covered(source: Source, data_start: int, entries: dict[str, Entry]) -> None:
    """The format gives each byte to exactly one tensor."""
    position = data_start
    for offset, end, name in sorted((entry.offset, entry.end, name) for name, entry in entries.items()):
        if offset != position:
            raise bad_tensor(source, name, "overlaps another" if offset < position else "follows a gap")
        position = end
    if position > source.size:
        raise FileFormatError(f"{source} is cut off: its tensors need {position} bytes, and it has {source.size}")
    if position < source.size:
        raise FileFormatError(f"{source} is damaged: {source.size - position} bytes follow its last tensor")


def in_file_order(tensors: Mapping[str, Tensor[Any]]) -> dict[str, Tensor[Any]]:
    place = {dtype: place for place, dtype in enumerate(_DTYPE_NAMES)}
    return {name: tensors[name] for name in sorted(tensors, key=lambda name: (place[tensors[name].dtype], name))}


def header_for(tensors: Mapping[str, Tensor[Any]], metadata: dict[str, str]) -> bytes:
    """The start of a file, which the tensors' bytes must follow in the order given."""
    described: dict[str, Any] = {METADATA_KEY: metadata} if metadata else {}
    end = 0
    for name, tensor in tensors.items():
        start, end = end, end + tensor.size * tensor.dtype.itemsize
        described[name] = {"dtype": _DTYPE_NAMES[tensor.dtype], "shape": tensor.shape, "data_offsets": (start, end)}
    try:
        text = json.dumps(described, ensure_ascii=False, separators=(",", ":")).encode()
    except UnicodeEncodeError as error:
        around = error.object[max(0, error.start - 40) : error.end + 40]
        raise ArgumentError(needs("save", "names and metadata", "valid Unicode", quoted(around))) from None
    text += b" " * (-len(text) % 8)
    if len(text) > limits.HEADER_BYTES:
        raise ArgumentError(needs("save", "names and metadata", f"{limits.HEADER_BYTES} bytes at most", len(text)))
    return len(text).to_bytes(_LENGTH_BYTES, "little") + text
