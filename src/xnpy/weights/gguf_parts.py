"""A GGUF model that llama-gguf-split has spread over several files, read as one header."""

import os
from collections.abc import Iterator
from pathlib import Path
from typing import Final, NamedTuple

from xnpy.core.errors import FileFormatError, MissingFileError
from xnpy.core.messages import listed, quoted, shown
from xnpy.weights import gguf_header, limits
from xnpy.weights.entries import Header
from xnpy.weights.folders import SHARD_NAME, sibling
from xnpy.weights.sniffing import sniff
from xnpy.weights.source import Source

_KEYS: Final = ("split.no", "split.count", "split.tensors.count")


class _Place(NamedTuple):
    """What a part says of itself and of the whole model."""

    number: int
    parts: int
    tensors: int

    def __str__(self) -> str:
        return f"part {self.number} of {self.parts} of a model with {self.tensors} tensors"


def read_header(source: Source) -> Header:
    """The header of the whole model, from any of its files. The metadata is the first part's."""
    header = gguf_header.read_header(source)
    if (place := _place(source, header)) is None:
        return header
    paths = _paths(source, place)
    parts = [source if number == place.number else Source(path) for number, path in enumerate(paths, 1)]
    whole = Header({}, {}, parts)
    for number, part in enumerate(parts, 1):
        alignment = whole.metadata.get(gguf_header.ALIGNMENT_KEY)
        is_read = part is source and alignment is None
        found = header if is_read else _part_header(part, place._replace(number=number), source, alignment)
        whole.take_entries(found, part)
        if number == 1:
            whole.metadata.update({key: value for key, value in found.metadata.items() if key not in _KEYS})
    if len(whole.entries) != place.tensors:
        raise FileFormatError(
            f"{source} is {place}, but the parts hold {len(whole.entries)}: they are not all from one split"
        )
    return whole


def _place(source: Source, header: Header) -> _Place | None:
    # Merging the parts leaves a count of 0.
    if header.metadata.get("split.count", 1) in (0, 1):
        return None
    for key in _KEYS:
        if type(value := header.metadata.get(key)) is not int:
            raise FileFormatError(f"{source} is damaged: it is part of a split model, and its {key} is {quoted(value)}")
    index, parts, tensors = (header.metadata[key] for key in _KEYS)
    place = _Place(index + 1, parts, tensors)
    if not 0 <= index < parts <= limits.GGUF_PARTS:
        raise FileFormatError(f"{source} is damaged: it claims to be {place}")
    return place


def _along_links(path: Path) -> Iterator[Path]:
    yield path
    if path.is_symlink():
        yield from _along_links(path.parent / path.readlink())


def _paths(source: Source, place: _Place) -> list[Path]:
    # A link may have any name, and a hub's cache links the parts' names to files that are named by their hashes.
    lacks = []
    for path in _along_links(source.path):
        name = SHARD_NAME.fullmatch(path.name)
        if name and (int(name["number"]), int(name["total"])) == (place.number, place.parts):
            names = [sibling(name, number) for number in range(1, place.parts + 1)]
            if not (missing := listed(each for each in names if not os.path.exists(path.with_name(each)))):
                return [path.with_name(each) for each in names]
            lacks.append(f"{shown(path.absolute().parent)} lacks {missing}")
    if lacks:
        raise MissingFileError(f"{source} is {place}, but {lacks[-1]}")
    raise FileFormatError(
        f"{source} is {place}, so its name must end in -{place.number:05}-of-{place.parts:05}.gguf: "
        "the other parts are found by that"
    )


def _part_header(part: Source, wanted: _Place, opened: Source, alignment: int | None) -> Header:
    # It is closed again, as a model may have more parts than a process may have open files.
    with part.opened():
        header = gguf_header.read_header(part, alignment) if sniff(part) == "gguf" else None
    if header is None or (found := _place(part, header)) is None:
        raise FileFormatError(f"{part} should be {wanted}, but it is no part of a split GGUF file")
    if found != wanted:
        raise FileFormatError(f"{part} is {found}, but {shown(opened.path.name)} needs it to be {wanted}")
    return header
