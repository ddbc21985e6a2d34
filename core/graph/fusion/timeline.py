"""The kernels in their order, and who reads and writes which memory when."""

import bisect
from collections.abc import Iterable, Iterator, Sequence
from typing import Final, TypeAlias

from xnpy.core.footprints import bounds_meet, may_share
from xnpy.core.graph.fusion.kernels import Access, Kernel
from xnpy.core.graph.fusion.walks import locate
from xnpy.core.graph.graph import Buffer, Graph

_MOST_LOOKS: Final = 16
"""A question looks at this many users of a memory, and then assumes the worst. That keeps fusion linear."""

_Index: TypeAlias = dict[Buffer, list[int]]


def covers(writes: Iterable[Access], access: Access) -> bool:
    """Whether one of the writes replaces all these elements."""
    buffer, footprint = access
    return any(each is buffer and may_share(whole, footprint) and locate(footprint, whole) for each, whole in writes)


class Timeline:
    """Each kernel has a position. Passes take kernels out, and put others in the places that are free."""

    def __init__(self, graph: Graph, kernels: Iterable[Kernel]) -> None:
        self.graph, self.backend = graph, graph.backend
        self._memories = {x: memory for x in graph.buffers if (memory := graph.memory_of(x)) is not x}
        outside = (*(value.buffer for value in graph.inputs), *(buffer for buffer in graph.buffers if buffer.storage))
        self._outside = set(map(graph.memory_of, outside))
        self._visible = self._outside.union(graph.results)
        self.kernels: list[Kernel | None] = []
        self._writers: _Index = {}
        self._readers: _Index = {}
        for position, kernel in enumerate(kernels):
            self.kernels.append(None)
            self.put(position, kernel)
        self._checks = [i for i, x in enumerate(self) if x.parts[0].method.op.checks_on_device]

    def __iter__(self) -> Iterator[Kernel]:
        return filter(None, self.kernels)

    def backward(self) -> Iterator[tuple[int, Kernel]]:
        """The positions and the kernels, which may change meanwhile."""
        return ((i, kernel) for i in reversed(range(len(self.kernels))) if (kernel := self.kernels[i]))

    def __getitem__(self, position: int) -> Kernel:
        kernel = self.kernels[position]
        assert kernel
        return kernel

    def put(self, position: int, kernel: Kernel) -> None:
        self.kernels[position], memories = kernel, self._memories
        for index, accesses in (self._readers, kernel.reads), (self._writers, kernel.writes):
            for buffer, _ in accesses:
                bisect.insort(index.setdefault(memories.get(buffer, buffer), []), position)

    def take(self, position: int) -> Kernel:
        kernel, memories = self[position], self._memories
        self.kernels[position] = None
        for index, accesses in (self._readers, kernel.reads), (self._writers, kernel.writes):
            for buffer, _ in accesses:
                positions = index[memories.get(buffer, buffer)]
                del positions[bisect.bisect_left(positions, position)]
        return kernel

    def replace(self, position: int, kernel: Kernel) -> None:
        self.take(position)
        self.put(position, kernel)

    def is_visible(self, buffer: Buffer) -> bool:
        """Whether the caller can see it."""
        return self._memories.get(buffer, buffer) in self._visible

    def readers(self, buffer: Buffer) -> Sequence[int]:
        """A position for each read of its memory, in order."""
        return self._readers.get(self._memories.get(buffer, buffer), ())

    def writers(self, buffer: Buffer) -> Sequence[int]:
        return self._writers.get(self._memories.get(buffer, buffer), ())

    def _may_be_seen(self, buffer: Buffer, start: int, stop: int) -> bool:
        """Whether a bad id could end the run between two positions, and leave the caller with this memory."""
        if self._memories.get(buffer, buffer) not in self._outside:
            return False
        return bisect.bisect(self._checks, start) != bisect.bisect(self._checks, stop)

    def _meets(self, accesses: list[Access], access: Access) -> bool:
        buffer, footprint = access
        for other, elements in accesses:
            if (
                may_share(elements, footprint)
                if other is buffer
                else self._memories and self.graph.may_share(other, buffer)
            ):
                return True
        return False

    def _nearest(self, access: Access, start: int, stop: int, *, writing: bool) -> int | None:
        """The position between two, and nearest to `start`, at which these elements may be written, or else read."""
        if not (positions := self.writers(access[0]) if writing else self.readers(access[0])):
            return None
        if start < stop:
            found = range(bisect.bisect_right(positions, start), bisect.bisect_left(positions, stop))
        else:
            found = range(bisect.bisect_left(positions, start) - 1, bisect.bisect_right(positions, stop) - 1, -1)
        for looks, i in enumerate(found):
            kernel = self[positions[i]]
            if looks == _MOST_LOOKS or self._meets(kernel.writes if writing else kernel.reads, access):
                return positions[i]
        return None

    def last_writer(self, access: Access, before: int) -> int | None:
        return self._nearest(access, before, -1, writing=True)

    def last_reader(self, access: Access, before: int) -> int | None:
        return self._nearest(access, before, -1, writing=False)

    def is_needed(self, access: Access, after: int) -> bool:
        """Whether a later kernel or the caller may see what these elements hold at a position."""
        reader, writers = self._nearest(access, after, len(self.kernels), writing=False), self.writers(access[0])
        first = bisect.bisect_right(writers, after)
        for writer in writers[first : first + _MOST_LOOKS]:
            if (reader is None or writer < reader) and covers(self[writer].writes, access):
                return self._may_be_seen(access[0], after, writer)
        return reader is not None or self.is_visible(access[0])

    def stay_unwritten(self, accesses: Iterable[Access], start: int, stop: int) -> bool:
        return all(self._nearest(access, start, stop, writing=True) is None for access in accesses)

    def can_move(self, kernel: Kernel, start: int, stop: int) -> bool:
        """Whether it can pass the kernels between two positions."""
        if stop == start + 1:
            return True
        if any(self._may_be_seen(buffer, start, stop) for buffer, _ in kernel.writes):
            return False
        is_unread = all(self._nearest(access, start, stop, writing=False) is None for access in kernel.writes)
        return is_unread and self.stay_unwritten(kernel.reads + kernel.writes, start, stop)

    def lie_apart(self, writes: Iterable[Access], others: Sequence[Access]) -> bool:
        """As an op's rule wants it: not even between each other's elements."""
        return not any(
            bounds_meet(footprint, elements) if buffer is other else self.graph.may_share(buffer, other)
            for buffer, footprint in writes
            for other, elements in others
        )

    def writes_an_alias(self, *kernels: Kernel) -> bool:
        """Whether they write a buffer and use another that may overlap it. A formula takes buffers to lie apart."""
        if not self._memories:
            return False
        used = {buffer for kernel in kernels for buffer, _ in kernel.reads + kernel.writes}
        written = (buffer for kernel in kernels for buffer, _ in kernel.writes)
        return any(other is not buffer and self.graph.may_share(other, buffer) for buffer in written for other in used)
