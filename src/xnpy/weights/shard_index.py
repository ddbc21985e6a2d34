"""An index of safetensors shards, read as one header."""

import json
import os
from pathlib import Path

from xnpy.core.errors import FileFormatError, MissingFileError
from xnpy.core.messages import listed, quoted, shown
from xnpy.weights import limits, safetensors_header
from xnpy.weights.entries import Header
from xnpy.weights.sniffing import sniff
from xnpy.weights.source import Source


def read_header(index: Source) -> Header:
    shard_of = _weight_map(index)
    shards = _shards(index, sorted(set(shard_of.values())))
    whole = Header({}, {}, [index, *shards.values()])
    for name, shard in shards.items():
        # Each is closed again, as a model may have more shards than a process may have open files.
        with shard.opened():
            if sniff(shard) != "safetensors":
                raise FileFormatError(f"{index} names the shard {shown(name)}, which is not a safetensors file")
            part = safetensors_header.read_header(shard)
        whole.take_entries(part, index)
        whole.metadata.update(part.metadata)
    for missing in shard_of.keys() - whole.entries.keys():
        raise FileFormatError(f"{index} lists tensor {quoted(missing)}, which {shown(shard_of[missing])} does not hold")
    return whole


def _weight_map(index: Source) -> dict[str, str]:
    if index.size > limits.HEADER_BYTES:
        raise FileFormatError(f"{index} has {index.size} bytes, and the limit for an index is {limits.HEADER_BYTES}")
    try:
        shard_of = json.loads(index.read(0, index.size)).get("weight_map")
    except (ValueError, RecursionError) as error:
        raise FileFormatError(f"{index} is not an index of safetensors shards: {shown(error)}") from None
    if not (isinstance(shard_of, dict) and shard_of and all(isinstance(name, str) for name in shard_of.values())):
        raise FileFormatError(f"{index} is not an index of safetensors shards: it needs a weight_map of file names")
    return shard_of


def _shards(index: Source, names: list[str]) -> dict[str, Source]:
    folder = index.path.parent
    for name in names:
        if Path(name).anchor or ".." in Path(name).parts:
            raise FileFormatError(f"{index} names the shard {quoted(name)}, which lies outside its folder")
    absent = (name for name in names if not os.path.isfile(folder / name))
    if (first := next(absent, None)) is not None:
        also = f"; nor do {others}" if (others := listed(absent)) else ""
        raise MissingFileError(f"{index} names the shard {shown(first)}, which does not exist{also}")
    return {name: Source(folder / name) for name in names}
