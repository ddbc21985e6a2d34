"""Where a traced function would have done something else, had an argument had other strides."""

from collections.abc import Mapping
from typing import NamedTuple

from xnpy.core.graph.graph import Buffer
from xnpy.core.layout import Layout, Shape
from xnpy.core.lifetime import WeakMap
from xnpy.core.storage import Storage


class StridesMatter(NamedTuple):
    """A line at which an argument's strides change what the function does, unless they allow a view of `shape`."""

    line: str
    shape: Shape | None = None


class _ViewOrCopy(NamedTuple):
    """A result that is a view or a copy according to an argument's strides."""

    argument: Buffer
    writes: int
    """How often the argument had been written when the result was made."""
    where: StridesMatter


class StrideNotes:
    """Finds, for each argument, the lines at which a dense copy of it would not behave as the argument itself."""

    def __init__(self, write_counts: Mapping[Buffer, int]) -> None:
        self.where_they_matter: dict[Buffer, dict[StridesMatter, None]] = {}
        self._write_counts, self._views_or_copies = write_counts, WeakMap[Storage, _ViewOrCopy]()

    def argument_behind(self, storage: Storage) -> Buffer | None:
        entry = self._views_or_copies.get(storage)
        return entry.argument if entry else None

    def view_or_copy(
        self, argument: Buffer, source: Storage, layout: Layout, result: Storage, shape: Shape | None, line: str
    ) -> None:
        earlier = self._views_or_copies.get(source)
        is_whole = not earlier and layout.is_contiguous and layout.size == argument.count
        writes = earlier.writes if earlier else self._write_counts[argument]
        self._views_or_copies[result] = _ViewOrCopy(argument, writes, StridesMatter(line, shape if is_whole else None))

    def sliced(self, storage: Storage, view: Storage) -> None:
        if entry := self._views_or_copies.get(storage):
            self._views_or_copies[view] = entry

    def used(self, storage: Storage, *, is_written: bool) -> None:
        # A view and a copy hold the same values until either side is written.
        entry = self._views_or_copies.get(storage)
        if entry and (is_written or self._write_counts[entry.argument] > entry.writes):
            self.relied_on(entry.argument, *entry.where)

    def relied_on(self, argument: Buffer, line: str, shape: Shape | None = None) -> None:
        self.where_they_matter.setdefault(argument, {})[StridesMatter(line, shape)] = None

    def close(self) -> None:
        self._views_or_copies.clear()
