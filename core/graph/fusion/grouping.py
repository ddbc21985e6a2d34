"""The passes that join kernels. Each goes from the last kernel to the first, and lets it take in earlier ones."""

import dataclasses
from collections.abc import Iterator
from typing import Final

from xnpy.core.graph.fusion.formula import Formula
from xnpy.core.graph.fusion.kernels import Kernel
from xnpy.core.graph.fusion.merging import merge
from xnpy.core.graph.fusion.pieces import MOST_PIECES, by_pieces
from xnpy.core.graph.fusion.rows import pays
from xnpy.core.graph.fusion.timeline import MOST_LOOKS, Timeline, covers

_MOST_PARTS: Final = 256
"""The most nodes in one kernel. Copies add no steps, so nothing else would bound a chain of them."""


@dataclasses.dataclass
class _Pass:
    """One pass, and what it lets a program take in. Without a flag, that is the programs that write what it reads."""

    timeline: Timeline
    products: bool = False
    siblings: bool = False
    through_broadcasts: bool = False
    declined: int = 0
    """How many finished groups the backend has not taken."""

    def candidate(self, kernel: Kernel, before: int) -> int | None:
        for _ in range(MOST_LOOKS):
            if (position := self.timeline.latest(kernel.reads, before, writing=not self.siblings)) is None:
                break
            if (found := self.timeline[position]).formula and bool(found.product) == self.products:
                return position
            before = position
        return None

    def grow(self, position: int) -> None:
        """Let the program at this position take in all that it can.

        Asking the backend is slow, as it needs a plan. So at first it is asked only about the finished group. If it
        declines that, the group is grown again, and it is asked about each addition.
        """
        timeline, kernel = self.timeline, self.timeline[position]
        if not kernel.program or (source := self.candidate(kernel, position)) is None:
            return
        for asks_each_time in [True] if self.products or self.declined > MOST_LOOKS else [False, True]:
            alone = Kernel(kernel.parts, kernel.formula, kernel.buffers) if asks_each_time else None
            if alone and not self.products and not timeline.is_taken(alone):
                return
            group = _Group(self, position, asks_each_time=asks_each_time)
            group.grow(source)
            is_worthwhile = pays(timeline, group.kernel)
            if group.kernel is kernel or (is_worthwhile and timeline.is_taken(group.kernel)):
                timeline.put(group.position, group.kernel)
                return
            self.declined += is_worthwhile
            for member in group.members.items():
                timeline.put(*member)


class _Group:
    """A kernel that is growing. It is out of the timeline, in which it would give the right results at `position`."""

    def __init__(self, within: _Pass, position: int, *, asks_each_time: bool) -> None:
        self._pass, self._timeline, self._asks_each_time = within, within.timeline, asks_each_time
        self.position, self.kernel = position, self._timeline.take(position)
        self.members = {position: self.kernel}
        """The kernels that it has taken out of the timeline, by position, so that they can be put back."""

    def grow(self, source: int | None) -> None:
        """Try the candidates from the latest back, so that all readers of a value join before its writer does."""
        timeline, misses = self._timeline, 0
        while source is not None and misses < MOST_LOOKS and len(self.kernel.parts) < _MOST_PARTS:
            is_safe = not timeline.writes_an_alias(timeline[source], self.kernel)
            misses += not (is_safe and (self._absorb(source) or self._repeat(source)))
            source = None if self.kernel.product else self._pass.candidate(self.kernel, source)

    def _absorb(self, source: int) -> bool:
        """Take in the kernel at `source`. It moves down to the group's position, or else the group moves up to it."""
        timeline, earlier, later = self._timeline, self._timeline[source], self.kernel
        comes_down = timeline.can_move(earlier, source, self.position)
        if not comes_down and not timeline.can_move(later, source, self.position):
            return False
        needed = [not covers(later.writes, x) and timeline.is_needed(x, source) for x in earlier.writes]
        for own, other, kept in self._forms(earlier, tuple(needed)):
            if joined := self._joined(own, earlier, other, kept):
                self.kernel, self.members[source] = joined, timeline.take(source)
                self.position = self.position if comes_down else source
                return True
        return False

    def _forms(self, earlier: Kernel, kept: tuple[bool, ...]) -> Iterator[tuple[Formula, Formula, tuple[bool, ...]]]:
        """The ways to try a merge, each as the two formulas and which stores of the earlier one stay.

        The formulas come first as they are, and then with one of them cut into pieces.
        """
        own, other, timeline = self.kernel.formula, earlier.formula, self._timeline
        assert own and other
        yield own, other, kept
        if earlier.product:
            return
        # The group reads a concat, of which the earlier kernel writes one piece.
        buffer = earlier.writes[0][0]
        if not any(kept) and len(writers := timeline.writers(buffer)) <= MOST_PIECES:
            pieces = tuple([piece for i in writers for each, piece in timeline[i].writes if each is buffer])
            for each, whole in self.kernel.reads:
                if each is buffer and 1 < len(pieces) <= MOST_PIECES and (cut := by_pieces(own, whole, pieces)):
                    yield cut, other, kept
        # The group reads in pieces what the earlier kernel reads or writes whole.
        slots = {store.slot for store, is_kept in zip(other.stores, kept, strict=True) if is_kept}
        for buffer, whole in earlier.writes + earlier.reads:
            pieces = tuple([piece for each, piece in self.kernel.reads if each is buffer])
            if 1 < len(pieces) <= MOST_PIECES and (cut := by_pieces(other, whole, pieces)):
                yield own, cut, tuple([store.slot in slots for store in cut.stores])

    def _repeat(self, source: int) -> bool:
        """Repeat a fill, a copy or a cast within the group. The original stays until its last reader absorbs it."""
        timeline, earlier, own = self._timeline, self._timeline[source], self.kernel.formula
        formula, written = earlier.program, earlier.writes[0][0]
        if self._pass.siblings or not own or not formula or not formula.is_free or len(formula.stores) > 1:
            return False
        if formula.loads:
            # The group would read the copy's source. That pays only if the copy goes away, and its source is no wider.
            readers, (origin, _) = timeline.readers(written)[:MOST_LOOKS], earlier.reads[0]
            stays = timeline.is_visible(written) or not all(timeline[i].program for i in readers)
            if stays or origin is written or origin.dtype.itemsize > written.dtype.itemsize:
                return False
        is_current = timeline.stay_unwritten(earlier.reads + earlier.writes, source, self.position)
        if joined := self._joined(own, earlier, formula, (False,)) if is_current else None:
            self.kernel = joined
        return bool(joined)

    def _joined(self, own: Formula, earlier: Kernel, other: Formula, kept: tuple[bool, ...]) -> Kernel | None:
        later, product = self.kernel, earlier.product
        buffers = later.buffers + tuple([buffer for buffer in earlier.buffers if buffer not in later.buffers])
        slots = tuple(map(buffers.index, earlier.buffers))
        if not (merged := merge(own, other, slots, kept, self._pass.through_broadcasts)):
            return None
        joined = Kernel(earlier.parts + later.parts, merged, buffers, product)
        if product and not self._timeline.lie_apart(joined.writes, product.reads):
            return None
        if self._asks_each_time and not (pays(self._timeline, joined) and self._timeline.is_taken(joined)):
            return None
        return joined


def _is_dead(timeline: Timeline, position: int, kernel: Kernel) -> bool:
    for access in kernel.writes:
        if timeline.is_needed(access, position):
            return False
    return kernel.parts[0].is_pure


def join_producers(timeline: Timeline, *, through_broadcasts: bool) -> None:
    """Each program takes in those that make what it reads, and kernels whose results no one needs are dropped."""
    producers = _Pass(timeline, through_broadcasts=through_broadcasts)
    for position, kernel in timeline.backward():
        if _is_dead(timeline, position, kernel):
            timeline.take(position)
        else:
            producers.grow(position)


def join_products(timeline: Timeline) -> None:
    """A program that reads a product's result, element for element, joins that product as its `after`."""
    products = _Pass(timeline, products=True)
    for position, _ in timeline.backward():
        products.grow(position)


def join_siblings(timeline: Timeline) -> None:
    """Programs that read the same elements become one, which reads them once."""
    siblings = _Pass(timeline, siblings=True)
    for position, _ in timeline.backward():
        siblings.grow(position)
