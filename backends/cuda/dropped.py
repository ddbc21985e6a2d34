"""Memory whose tensors have gone.

The garbage collector can drop a tensor at any moment, also while the host program captures a CUDA graph, which most
driver calls would ruin. So dropping only puts the memory in a list, and a later allocation or wait frees it.
"""

import collections
import contextlib
import threading
import weakref
from collections.abc import Iterable, Iterator
from typing import Generic, TypeAlias, TypeVar

from xnpy.backends.cuda.device import Device
from xnpy.backends.cuda.events import Event

Item = TypeVar("Item")
Owner = TypeVar("Owner")
Memory: TypeAlias = tuple[int, int, object]
"""(address, size, None) for a block that xnpy allocated, or (0, size, keeper) for a loan.

A loan is memory of another library. It goes back to that library when the last reference to its keeper goes.
"""

_MOST_BYTES_HELD, _LEAST_BYTES_COUNTED = 256 << 20, 64 << 10
"""The quarantine is emptied past the first size. A block counts as at least the second, which bounds their number."""


def drain(items: list[Item], keep: int = 0) -> Iterator[Item]:
    """Take items out of a list that other threads use too. One at a time, so that Ctrl-C loses one at most."""
    with contextlib.suppress(IndexError):
        while len(items) > keep:
            yield items.pop()


class Dropped:
    """Dropped memory that only one stream has used. It can reuse that without a wait, as its work runs in order."""

    def __init__(self, spare_sizes: Iterable[int]) -> None:
        self.spares: dict[int, list[Memory]] = {size: [] for size in spare_sizes}
        """Small blocks by size, which come back into use without a call to the driver."""
        self.blocks: list[Memory] = []
        self.loans: list[Memory] = []

    def lists(self) -> list[list[Memory]]:
        return [self.blocks, self.loans, *self.spares.values()]

    def holds_any(self) -> bool:
        return any(self.lists())


class Quarantine(Generic[Owner]):
    """Dropped memory that any stream of a device may still be using: it was exported, or its own stream has gone.

    It can be freed only once all streams have finished their work, and the one way to wait for unknown streams without
    ruining a graph capture blocks the host. That is slow, so the memory is collected and freed in large batches.
    """

    def __init__(self, device: Device) -> None:
        self._device, self._lock = device, threading.RLock()
        self.dropped: list[Memory] = []
        self._held: list[Memory] = []
        self._held_bytes = 0
        self._of_stream: dict[weakref.ref[Owner], Dropped] = {}
        self._gone: list[weakref.ref[Owner]] = []
        self.returning: collections.deque[tuple[Event, list[Memory]]] = collections.deque()
        """Dropped loans that queued kernels may still read, each batch with the event that follows those kernels."""

    def watch(self, stream: Owner, dropped: Dropped) -> Dropped:
        """Once the stream is gone, what is left in its `dropped` comes here."""
        self._of_stream[weakref.ref(stream, self._gone.append)] = dropped
        return dropped

    def streams(self) -> list[Owner]:
        return [stream for each in list(self._of_stream) if (stream := each())]

    def release_if_over(self, limit: int) -> list[Memory]:
        """If more than `limit` bytes are held, wait for every stream and return all the memory, to be freed."""
        if not (self.dropped or self._gone or self._held):
            return []
        with self._lock:
            left = [each for stream in drain(self._gone) for each in self._of_stream.pop(stream).lists()]
            for memory in (memory for each in (self.dropped, *left) for memory in drain(each)):
                self._held_bytes += max(memory[1], _LEAST_BYTES_COUNTED)
                self._held.append(memory)
            if self._held_bytes <= min(limit, _MOST_BYTES_HELD):
                return []
            self._device.backlog.flush()
            self._device.wait_for_all_streams()
            released, self._held, self._held_bytes = self._held, [], 0
            return released
