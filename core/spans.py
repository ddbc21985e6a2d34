"""Overlaps among many ranges of memory, in the time that it takes to sort them."""

import bisect
from collections.abc import Hashable, Iterable, Iterator, Sequence
from typing import TypeAlias

from xnpy.core.storage import Storage

Span: TypeAlias = tuple[int, int, int]
"""Bytes as (space, start, stop). The space is given by its hash, as spaces themselves cannot be sorted."""


def span_of(storage: Storage, start: int = 0, stop: int | None = None) -> Span:
    """The elements from `start` to `stop`, or else all of them."""
    first, size = storage.byte_offset, storage.dtype.itemsize
    return hash(storage.space), first + start * size, first + (storage.length if stop is None else stop) * size


def clusters(spans: Sequence[Span]) -> Iterator[list[int]]:
    """The positions of the spans, in groups that are linked by shared bytes. Empty spans are left out."""
    group: list[int] = []
    last_space: Hashable = None
    reach = 0
    for i in sorted(range(len(spans)), key=spans.__getitem__):
        space, start, stop = spans[i]
        if start == stop:
            continue
        if space == last_space and start < reach:
            group.append(i)
            reach = max(reach, stop)
        else:
            if group:
                yield group
            group, last_space, reach = [i], space, stop
    if group:
        yield group


class Region:
    """The bytes of several spans together."""

    def __init__(self, spans: Iterable[Span] = ()) -> None:
        self._apart: list[Span] = []
        for span in sorted(spans):
            self.add(span)

    def add(self, span: Span) -> None:
        space, start, stop = span
        first = last = bisect.bisect_left(self._apart, (space, stop))
        while first and self._apart[first - 1][0] == space and self._apart[first - 1][2] > start:
            first -= 1
        if start < stop:
            merged = [span, *self._apart[first:last]]
            self._apart[first:last] = [(space, min(each[1] for each in merged), max(each[2] for each in merged))]

    def __bool__(self) -> bool:
        return bool(self._apart)

    def bounds(self) -> list[int]:
        """Each start and stop in turn, without their spaces."""
        return [bound for _, start, stop in self._apart for bound in (start, stop)]

    def meets(self, span: Span) -> bool:
        space, start, stop = span
        # Of the spans that start before `stop`, the last one reaches furthest.
        last = bisect.bisect_left(self._apart, (space, stop)) - 1
        return start < stop and last >= 0 and self._apart[last][0] == space and self._apart[last][2] > start


def region_of(storages: Iterable[Storage]) -> Region:
    return Region(map(span_of, storages))
