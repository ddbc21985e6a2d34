"""The kernels in their order, and who reads and writes which memory when."""

import bisect
from collections.abc import Iterable, Iterator, Sequence
from typing import Final, TypeAlias

from xnpy.core.definition import takes
from xnpy.core.footprints import bounds_meet, may_share
from xnpy.core.graph.fusion.kernels import Access, Kernel, call_of
from xnpy.core.graph.fusion.walks import locate
from xnpy.core.graph.graph import Buffer, Graph

MOST_LOOKS: Final = 16
"""A search looks at this many users of a memory, and then assumes a conflict. That keeps fusion's time linear."""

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
        self._answers: dict[object, bool] = {}
        self.reset(kernels)

    def reset(self, kernels: Iterable[Kernel]) -> None:
        """Start again with other kernels, for a pass that needs more places."""
        listed = list(kernels)
        self.kernels: list[Kernel | None] = [None] * len(listed)
        self._writers: _Index = {}
        self._readers: _Index = {}
        self._checks = [i for i, kernel in enumerate(listed) if kernel.parts[0].method.op.checks_on_device]
        for each in enumerate(listed):
            self.put(*each)

    def __iter__(self) -> Iterator[Kernel]:
        return filter(None, self.kernels)

    def backward(self) -> Iterator[tuple[int, Kernel]]:
        """Each position and its kernel, from the last to the first. The caller may change the timeline meanwhile."""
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
        """Whether the caller can see a buffer's memory: it is an input, a result, or has a storage."""
        return self._memories.get(buffer, buffer) in self._visible

    def is_outside(self, buffer: Buffer) -> bool:
        """Whether the caller has a buffer's memory even if the call fails, which is not so for a result."""
        return self._memories.get(buffer, buffer) in self._outside

    def sole_link(self, buffer: Buffer) -> tuple[int, int] | None:
        """The positions of its writer and its reader, if it is a temporary with one of each."""
        writers, readers = self.writers(buffer), self.readers(buffer)
        return (writers[0], readers[0]) if len(writers) == len(readers) == 1 and not self.is_visible(buffer) else None

    def readers(self, buffer: Buffer) -> Sequence[int]:
        """A position for each read of its memory, in order."""
        return self._readers.get(self._memories.get(buffer, buffer), ())

    def writers(self, buffer: Buffer) -> Sequence[int]:
        return self._writers.get(self._memories.get(buffer, buffer), ())

    def _may_be_seen(self, buffer: Buffer, start: int, stop: int) -> bool:
        """Whether a bad id could end the run between two positions, and leave the caller with this memory."""
        return self.is_outside(buffer) and bisect.bisect(self._checks, start) != bisect.bisect(self._checks, stop)

    def _meets(self, accesses: list[Access], access: Access) -> bool:
        buffer, footprint = access
        for other, elements in accesses:
            if other is buffer:
                if elements == footprint or may_share(elements, footprint):
                    return True
            elif self._memories and self.graph.may_share(other, buffer):
                return True
        return False

    def _nearest(self, access: Access, positions: Iterable[int], *, writing: bool) -> int | None:
        """The first of these users of a memory that may write these elements, or else read them."""
        for looks, position in enumerate(positions):
            kernel = self[position]
            if looks == MOST_LOOKS or self._meets(kernel.writes if writing else kernel.reads, access):
                return position
        return None

    def _between(self, accesses: Iterable[Access], start: int, stop: int, *, writing: bool) -> Iterator[int]:
        """For each access, the first kernel between two positions that may write its elements, or else read them."""
        index = self._writers if writing else self._readers
        for access in accesses:
            users = index.get(self._memories.get(access[0], access[0]))
            if users and users[-1] > start and users[first := bisect.bisect_right(users, start)] < stop:
                nearest = self._nearest(access, users[first : first + MOST_LOOKS + 1], writing=writing)
                if nearest is not None and nearest < stop:
                    yield nearest

    def latest(self, accesses: Iterable[Access], before: int, *, writing: bool) -> int | None:
        """The last kernel before a position that may write any of these elements, or else read them."""
        index, found = self._writers if writing else self._readers, -1
        for access in accesses:
            users = index.get(self._memories.get(access[0], access[0]))
            if users and (stop := bisect.bisect_left(users, before)) and users[stop - 1] > found:
                nearest = self._nearest(access, users[max(stop - MOST_LOOKS - 1, 0) : stop][::-1], writing=writing)
                found = found if nearest is None else max(found, nearest)
        return found if found >= 0 else None

    def is_needed(self, access: Access, after: int) -> bool:
        """Whether a later kernel or the caller may see what these elements hold at a position."""
        end, writers = len(self.kernels), self.writers(access[0])
        reader, first = next(self._between([access], after, end, writing=False), end), bisect.bisect(writers, after)
        for writer in writers[first : first + MOST_LOOKS]:
            if writer < reader and covers(self[writer].writes, access):
                return self._may_be_seen(access[0], after, writer)
        return reader < end or self.is_visible(access[0])

    def stay_unwritten(self, accesses: Iterable[Access], start: int, stop: int) -> bool:
        return next(self._between(accesses, start, stop, writing=True), None) is None

    def can_move(self, kernel: Kernel, start: int, stop: int) -> bool:
        """Whether it can pass the kernels between two positions."""
        if stop == start + 1:
            return True
        if self._checks and any(self._may_be_seen(buffer, start, stop) for buffer, _ in kernel.writes):
            return False
        is_unread = next(self._between(kernel.writes, start, stop, writing=False), None) is None
        return is_unread and self.stay_unwritten(kernel.reads + kernel.writes, start, stop)

    def is_taken(self, kernel: Kernel) -> bool:
        """Whether the backend's own code would run it. Equal layers ask the backend once."""
        if kernel.node:
            return True
        if not (call := call_of(kernel)):
            return False
        if (answer := self._answers.get(call.plan)) is None:
            answer = self._answers[call.plan] = takes(self.backend, call.op, call.plan)
        return answer

    def lie_apart(self, writes: Iterable[Access], others: Sequence[Access]) -> bool:
        """Whether the writes lie apart from the others as a rule demands: they may not even interleave."""
        return not any(
            bounds_meet(footprint, elements) if buffer is other else self.graph.may_share(buffer, other)
            for buffer, footprint in writes
            for other, elements in others
        )

    def writes_an_alias(self, *kernels: Kernel) -> bool:
        """Whether the kernels write a buffer and use another that may overlap it, which a formula cannot express."""
        if not self._memories:
            return False
        used = {buffer for kernel in kernels for buffer, _ in kernel.reads + kernel.writes}
        written = (buffer for kernel in kernels for buffer, _ in kernel.writes)
        return any(other is not buffer and self.graph.may_share(other, buffer) for buffer in written for other in used)
