"""Memory for a graph's temporaries. Those that are never needed together share it."""

import bisect
import collections
import dataclasses
import functools
import weakref
from collections.abc import Container, Sequence
from typing import Any, Final, TypeVar

from xnpy.core.dtypes import DType
from xnpy.core.graph.graph import Buffer, Graph
from xnpy.core.storage import AnyBackend, Storage

Held = TypeVar("Held")

_ALIGNMENT: Final = 256
"""The alignment of each slot in bytes, as the vendors' libraries would get from an allocation of their own."""


@dataclasses.dataclass(eq=False)
class _Slot:
    """An allocation that temporaries use in turn."""

    dtype: DType
    count: int = 0


class PerArena(dict["Arena", Held]):
    """What has been built on each arena's memory. An entry goes when that arena grows."""


class Arena:
    """The memory for the temporaries of several graphs, of which one runs at a time."""

    def __init__(self, backend: AnyBackend) -> None:
        self._backend = backend
        self._blocks: dict[DType, Storage] = {}
        self._users: dict[int, weakref.ref[PerArena[Any]]] = {}
        self.scratch: list[Storage] = []
        """What ops allocate for themselves."""

    def lend(self, user: PerArena[Held], built: Held) -> None:
        """Put what was built on this memory into `user`, until the arena grows."""
        self._users[id(user)] = weakref.ref(user, functools.partial(self._users.pop, id(user)))
        user[self] = built

    def carve(self, slots: Sequence[_Slot]) -> list[Storage]:
        offsets, needed = list[int](), collections.Counter[DType]()
        for slot in slots:
            offsets.append(needed[slot.dtype])
            needed[slot.dtype] += slot.count + -slot.count % (_ALIGNMENT // slot.dtype.itemsize)
        for dtype, count in needed.items():
            if dtype not in self._blocks or self._blocks[dtype].length < count:
                self._grow(dtype, count)
        places = zip(slots, offsets, strict=True)
        return [
            self._backend.slice(self._blocks[slot.dtype], offset=offset, count=slot.count) for slot, offset in places
        ]

    def _grow(self, dtype: DType, count: int) -> None:
        if dtype in self._blocks:
            for user in list(self._users.values()):
                (user() or PerArena()).pop(self, None)
            # It grows by half at least, as all that was built on the old block has to be built again.
            count = max(count, self._blocks.pop(dtype).length * 3 // 2)
        self._blocks[dtype] = self._backend.alloc_uninit(dtype, count=count)


def _take(free: list[_Slot], buffer: Buffer) -> _Slot:
    """The smallest slot that is large enough, or else the one that must grow least. `free` is sorted by size."""
    if not free:
        return _Slot(buffer.dtype)
    return free.pop(min(bisect.bisect_left(free, buffer.count, key=lambda slot: slot.count), len(free) - 1))


def plan_memory(graph: Graph, given: Container[Buffer], arena: Arena | None = None) -> dict[Buffer, Storage]:
    """Allocate for the buffers that the nodes use, apart from those that have a storage or are `given` one."""
    last_user = {value.buffer: node for node in graph.nodes for value in node.values}
    free: dict[DType, list[_Slot]] = collections.defaultdict(list)
    slot_of: dict[Buffer, _Slot] = {}
    for node in graph.nodes:
        used = dict.fromkeys(value.buffer for value in node.values)
        temporaries = [buffer for buffer in used if not buffer.storage and buffer not in given]
        for buffer in temporaries:
            if buffer not in slot_of:
                slot = slot_of[buffer] = _take(free[buffer.dtype], buffer)
                slot.count = max(slot.count, buffer.count)
        for buffer in temporaries:
            if last_user[buffer] is node:
                # It goes before the other slots of its size, so that it is taken next, while it is still in the cache.
                bisect.insort_left(free[buffer.dtype], slot_of[buffer], key=lambda slot: slot.count)
    slots = list(dict.fromkeys(slot_of.values()))
    allocated = (graph.backend.alloc_uninit(slot.dtype, count=slot.count) for slot in slots)
    storages = dict(zip(slots, arena.carve(slots) if arena else allocated, strict=True))
    return {buffer: storages[slot] for buffer, slot in slot_of.items()}
