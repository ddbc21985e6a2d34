"""What a file's header says, before any tensor is read."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from xnpy.core.dtypes import DType
from xnpy.core.errors import ArgumentError, FileFormatError
from xnpy.core.formats import QuantFormat
from xnpy.core.layout import MAX_RANK, Layout, Shape, dense
from xnpy.core.messages import quoted, shown
from xnpy.weights.source import Source


class Entry(NamedTuple):
    """One tensor's place in a file. A quantized one is uint8, with its shape in bytes."""

    source: Source
    offset: int
    end: int
    dtype: DType
    layout: Layout
    format: QuantFormat | None = None


class Header(NamedTuple):
    entries: dict[str, Entry]
    metadata: dict[str, Any]
    parts: Sequence[Source] = ()
    """Every file of a model that has several. They belong together, so none may be replaced during the load."""

    def take_entries(self, part: "Header", blamed: Source) -> None:
        """Add the tensors of one of the model's files."""
        for name in part.entries:
            if name in self.entries:
                first, second = (shown(each.entries[name].source.path.name) for each in (self, part))
                raise bad_tensor(blamed, name, f"is in both {first} and {second}")
        self.entries.update(part.entries)


def bad_tensor(source: Source, name: str, fault: str) -> FileFormatError:
    return FileFormatError(f"{source}: tensor {quoted(name)} {fault}")


def check_rank(source: Source, name: str, rank: int) -> None:
    if rank > MAX_RANK:
        raise bad_tensor(source, name, f"has rank {rank}, and the limit is {MAX_RANK}")


def layout_of(source: Source, name: str, shape: Shape) -> Layout:
    try:
        return dense(shape)
    except ArgumentError as error:
        raise bad_tensor(source, name, f"cannot be held: {shown(error)}") from None
