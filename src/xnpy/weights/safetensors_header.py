"""The header of a safetensors file, or of all the shards that an index names."""

import json
from pathlib import Path
from typing import Final

from xnpy.core.dtypes import DType
from xnpy.core.errors import FileFormatError, MissingFileError
from xnpy.weights.entries import Entry, Header
from xnpy.weights.sniffing import sniff

_DTYPES: Final = dict(zip(("BOOL", "U8", "I32", "U32", "I64", "F16", "BF16", "F32", "F64"), DType, strict=True))


def read_header(path: Path) -> Header:
    import safetensors

    size = path.stat().st_size
    with path.open("rb") as file:
        data_start = 8 + int.from_bytes(file.read(8), "little")
        if data_start > size:
            raise FileFormatError(f"{path} is cut off: its header needs {data_start} bytes, and it has {size}")
        try:
            described = json.loads(file.read(data_start - 8))
            metadata = described.pop("__metadata__", None) or {}
            end = data_start + max((each["data_offsets"][1] for each in described.values()), default=0)
            unknown = {name: each["dtype"] for name, each in described.items() if each["dtype"] not in _DTYPES}
        except (ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
            raise FileFormatError(f"{path} has a damaged safetensors header: {error!r}") from None
    if end > size:
        raise FileFormatError(f"{path} is cut off: its tensors need {end} bytes, and it has {size}")
    for name, dtype in unknown.items():
        raise FileFormatError(f"{path}: tensor {name!r} has type {dtype}, and xnpy reads only {', '.join(_DTYPES)}")
    # The library checks the rest. It does not tell where a tensor lies, which reading in pieces needs.
    try:
        with safetensors.safe_open(path, "numpy"):
            pass
    except safetensors.SafetensorError as error:
        raise FileFormatError(f"{path} is not a valid safetensors file: {error}") from None
    entries = {
        name: Entry(path, data_start + each["data_offsets"][0], _DTYPES[each["dtype"]], tuple(each["shape"]))
        for name, each in described.items()
    }
    return Header(entries, metadata)


def read_index(path: Path) -> Header:
    try:
        shard_of = json.loads(path.read_text(encoding="utf-8-sig"))["weight_map"]
        shards = {name: path.parent / name for name in sorted(set(shard_of.values()))}
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
        raise FileFormatError(f"{path} is not an index of safetensors shards with a weight_map: {error!r}") from None
    whole = Header({}, {})
    for name, shard in shards.items():
        if Path(name).is_absolute() or ".." in Path(name).parts:
            raise FileFormatError(f"{path} names the shard {name!r}, which lies outside its folder")
        if not shard.is_file():
            raise MissingFileError(f"{path} names the shard {name}, which does not exist")
        if sniff(shard) != "safetensors":
            raise FileFormatError(f"{path} names the shard {name}, which is not a safetensors file")
        part = read_header(shard)
        for twice in part.entries.keys() & whole.entries.keys():
            raise FileFormatError(f"{path}: tensor {twice!r} is in both {whole.entries[twice].path.name} and {name}")
        whole.entries.update(part.entries)
        whole.metadata.update(part.metadata)
    for missing in shard_of.keys() - whole.entries.keys():
        raise FileFormatError(f"{path} lists tensor {missing!r}, which {shard_of[missing]} does not hold")
    return whole
