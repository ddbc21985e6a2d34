"""Memory whose tensors have gone.

The garbage collector can drop a tensor at any moment, also while the host program captures a CUDA graph, which most
driver calls would ruin. So dropping only puts the memory in a list, and a later allocation or wait frees it.
"""

import collections
import contextlib
import threading
import weakref
from collections.abc import Iterable, Iterator
from typing import Any, TypeAlias, TypeVar

from xnpy.backends.cuda.device import Device
from xnpy.backends.cuda.events import Event

Item = TypeVar("Item")
Memory: TypeAlias = tuple[int, int, object]
"""The address and size of a block of ours, and None. For a loan: 0, the size, and the object that keeps it."""

_MOST_BYTES_HELD, _LEAST_BYTES_COUNTED = 256 << 20, 64 << 10


def drain(items: list[Item], keep: int = 0) -> Iterator[Item]:
    """Take items out of a list that other threads use too. One at a time, so that Ctrl-C loses one at most."""
    with contextlib.suppress(IndexError):
        while len(items) > keep:
            yield items.pop()


class Dropped:
    """What only one stream has used, and so can be reused in that stream's order."""

    def __init__(self, spare_sizes: Iterable[int]) -> None:
        self.spares: dict[int, list[Memory]] = {size: [] for size in spare_sizes}
        """Small blocks by size, which come back into use without a call to the driver."""
        self.blocks: list[Memory] = []
        self.loans: list[Memory] = []

    def lists(self) -> list[list[Memory]]:
        return [self.blocks, self.loans, *self.spares.values()]

    def holds_any(self) -> bool:
        return any(self.lists())


class Quarantine:
    """What any stream of a device may still be using: memory that was exported, or whose own stream has gone.

    Only the host can wait for unknown streams without ruining a capture, so this memory is freed in large batches.
    """

    def __init__(self, device: Device) -> None:
        self._device, self._lock = device, threading.RLock()
        self.dropped: list[Memory] = []
        self._held: list[Memory] = []
        self._held_bytes = 0
        self._of_stream: dict[weakref.ref[Any], Dropped] = {}
        self._gone: list[weakref.ref[Any]] = []
        self.returning: collections.deque[tuple[Event, list[Memory]]] = collections.deque()
        """Loans that one stream used, each with the point after which it no longer does."""

    def watch(self, stream: object, dropped: Dropped) -> Dropped:
        """Take over what a stream leaves behind."""
        self._of_stream[weakref.ref(stream, self._gone.append)] = dropped
        return dropped

    def streams(self) -> list[Any]:
        return [stream for each in list(self._of_stream) if (stream := each())]

    def release_if_over(self, limit: int) -> list[Memory]:
        """Nothing; or, once more than `limit` bytes are held, all of them, after a wait for every stream."""
        if not (self.dropped or self._gone or self._held):
            return []
        with self._lock:
            left = [each for stream in drain(self._gone) for each in self._of_stream.pop(stream).lists()]
            for memory in (memory for each in (self.dropped, *left) for memory in drain(each)):
                self._held_bytes += max(memory[1], _LEAST_BYTES_COUNTED)
                self._held.append(memory)
            if self._held_bytes <= min(limit, _MOST_BYTES_HELD):
                return []
            self._device.wait_for_all_streams()
            released, self._held, self._held_bytes = self._held, [], 0
            return released
