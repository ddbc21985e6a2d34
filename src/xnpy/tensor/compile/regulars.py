"""Noticing tensors that vary, yet come back: each layer's weights in a compiled method, or each request's cache."""

import collections
import weakref
from collections.abc import Sequence
from typing import Any, Final, TypeAlias

from xnpy.core.storage import Storage
from xnpy.tensor.tensor import Tensor

Party: TypeAlias = tuple[tuple[int, int, int], ...]
"""Tensors that come together: for each its position in the call, the id of its storage, and its start in that."""

_MOST_PARTIES: Final = 256
_FEWEST_VISITS, _MOST_VISITS = 4, 64
"""Pinning a party costs several calls, so it must have come this often, and more often as more get pinned."""


class Regulars:
    """Counts how often each party comes. A position whose tensors are new in each call is dropped from the parties."""

    def __init__(self, positions: Sequence[int]) -> None:
        self._positions, self._pinned = positions, 0
        self._visits = collections.Counter[Party]()
        self._latest: dict[int, weakref.ref[Storage]] = {}
        self._died_before: set[int] = set()

    def party_of(self, tensors: Sequence[Tensor[Any]]) -> Party:
        return tuple([(i, id(tensors[i].storage), tensors[i].layout.start) for i in self._positions])

    def is_worth_pinning(self, party: Party, tensors: Sequence[Tensor[Any]]) -> bool:
        """Call this for each visit of a party that is not pinned."""
        died = {i for i, storage in self._latest.items() if storage() is None}
        passing, self._died_before = died & self._died_before, died
        self._latest = {i: weakref.ref(tensors[i].storage) for i in self._positions}
        if len(self._visits) > _MOST_PARTIES:
            distinct = collections.Counter(i for i, _, _ in {each for known in list(self._visits) for each in known})
            passing |= {i for i, _ in distinct.most_common(1)}
        if passing:
            self._positions = [i for i in self._positions if i not in passing]
            self._visits, self._latest = collections.Counter(), {}
            return False
        self._visits[party] += 1
        if self._visits[party] < min(_FEWEST_VISITS + self._pinned // 4, _MOST_VISITS):
            return False
        self._visits.pop(party, None)
        self._pinned += 1
        return True
