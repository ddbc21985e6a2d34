"""Memory for a graph's temporaries. Those that are never needed together share it."""

import bisect
import collections
import dataclasses
from collections.abc import Container

from xnpy.core.dtypes import DType
from xnpy.core.graph.graph import Buffer, Graph
from xnpy.core.storage import Storage


@dataclasses.dataclass(eq=False)
class _Slot:
    """An allocation that temporaries use in turn."""

    dtype: DType
    count: int = 0


def _take(free: list[_Slot], buffer: Buffer) -> _Slot:
    """The smallest slot that is large enough, or else the one that must grow least. `free` is sorted by size."""
    if not free:
        return _Slot(buffer.dtype)
    return free.pop(min(bisect.bisect_left(free, buffer.count, key=lambda slot: slot.count), len(free) - 1))


def plan_memory(graph: Graph, given: Container[Buffer]) -> dict[Buffer, Storage]:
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
                # In front of its equals, so that the slot that is still in cache is the next to be taken.
                bisect.insort_left(free[buffer.dtype], slot_of[buffer], key=lambda slot: slot.count)
    slots = dict.fromkeys(slot_of.values())
    storages = {slot: graph.backend.alloc_uninit(slot.dtype, count=slot.count) for slot in slots}
    return {buffer: storages[slot] for buffer, slot in slot_of.items()}
