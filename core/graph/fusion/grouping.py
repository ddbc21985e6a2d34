"""The passes that join kernels. Each goes from the last kernel to the first, and lets it take in earlier ones."""

from collections.abc import Callable, Iterable
from typing import Final, NamedTuple

from xnpy.core.graph.fusion.formula import Formula
from xnpy.core.graph.fusion.kernels import Access, Kernel, is_taken
from xnpy.core.graph.fusion.merging import by_pieces, merge
from xnpy.core.graph.fusion.timeline import Timeline, covers
from xnpy.core.rules import OPS

_MOST_PARTS: Final = 256
"""Copies add no steps, so nothing else would bound a chain of them."""
_MOST_PIECES: Final = 4


class _Rule(NamedTuple):
    """Which earlier kernels a pass offers to a group."""

    find: Callable[[Timeline, Access, int], int | None]
    """Gives the position of a candidate, for one of the group's reads and a position that it must lie before."""
    products: bool = False
    through_broadcasts: bool = False


class _Group:
    """A kernel that is growing. It is out of the timeline, in which it would give the right results at `position`."""

    def __init__(self, timeline: Timeline, position: int, rule: _Rule) -> None:
        self.timeline, self.position, self.rule = timeline, position, rule
        self.kernel = timeline.take(position)
        self.members = {position: self.kernel}
        """What it has taken out of the timeline."""

    def grow(self, source: int | None, *, asks_each_time: bool) -> None:
        """Try the candidates from the latest on, so that a value's users have all come in before its maker does."""
        while source is not None and not self.kernel.product and len(self.kernel.parts) < _MOST_PARTS:
            earlier = self.timeline[source]
            fits = earlier.formula and bool(earlier.product) == self.rule.products
            if fits and not self.timeline.writes_an_alias(earlier, self.kernel):
                _ = self._absorb(source, asks_each_time) or self._repeat(source, asks_each_time)
            source = _candidate(self.timeline, self.kernel, source, self.rule)

    def _absorb(self, source: int, asks: bool) -> bool:
        """Take in the earlier kernel, which comes down to the group, or else the group goes up to it."""
        timeline, earlier, later = self.timeline, self.timeline[source], self.kernel
        comes_down = timeline.can_move(earlier, source, self.position)
        if not comes_down and not timeline.can_move(later, source, self.position):
            return False
        kept = tuple([not covers(later.writes, x) and timeline.is_needed(x, source) for x in earlier.writes])
        joined = self._joined(later.formula, earlier, kept, asks)
        if not joined and not any(kept):
            joined = self._joined(self._by_pieces(earlier), earlier, kept, asks)
        if joined:
            self.kernel, self.members[source] = joined, timeline.take(source)
            self.position = self.position if comes_down else source
        return bool(joined)

    def _repeat(self, source: int, asks: bool) -> bool:
        """Do a fill, a copy or a cast once more. It stays for its other users, until the last of them absorbs it."""
        timeline, earlier = self.timeline, self.timeline[source]
        if not (formula := earlier.program) or not formula.is_free or len(formula.stores) > 1:
            return False
        if formula.loads:
            # Its source must then stay in memory, which pays only if its result goes away and was no smaller.
            written, readers = earlier.writes[0][0], timeline.readers(earlier.writes[0][0])
            stays = timeline.is_visible(written) or not all(timeline[i].program for i in readers[:_MOST_PARTS])
            if stays or formula.loads[0].dtype.itemsize > written.dtype.itemsize or earlier.reads[0][0] is written:
                return False
        if not timeline.stay_unwritten(earlier.reads + earlier.writes, source, self.position):
            return False
        self.kernel = self._joined(self.kernel.formula, earlier, (False,), asks) or self.kernel
        return True

    def _by_pieces(self, earlier: Kernel) -> Formula | None:
        """The group's formula for each piece of a concat, if the earlier kernel writes one of them."""
        timeline, buffer, formula = self.timeline, earlier.writes[0][0], self.kernel.formula
        if not formula or not 2 <= len(writers := timeline.writers(buffer)) <= _MOST_PIECES:
            return None
        pieces = tuple([footprint for i in writers for each, footprint in timeline[i].writes if each is buffer])
        load = next((load for load in formula.loads if self.kernel.buffers[load.slot] is buffer), None)
        return by_pieces(formula, load, pieces) if load and len(pieces) > 1 else None

    def _joined(self, formula: Formula | None, earlier: Kernel, kept: tuple[bool, ...], asks: bool) -> Kernel | None:
        later, product = self.kernel, earlier.product
        if not formula:
            return None
        buffers = later.buffers + tuple([buffer for buffer in earlier.buffers if buffer not in later.buffers])
        slots = tuple(map(buffers.index, earlier.buffers))
        if not (
            merged := merge(formula, earlier.formula, slots, kept, through_broadcasts=self.rule.through_broadcasts)
        ):
            return None
        joined = Kernel(earlier.parts + later.parts, merged, buffers, product)
        if product and not self.timeline.lie_apart(joined.writes, joined.reads[len(merged.loads) :]):
            return None
        return joined if not asks or is_taken(joined, self.timeline.backend) else None


def _candidate(timeline: Timeline, kernel: Kernel, before: int, rule: _Rule) -> int | None:
    found = [position for access in kernel.reads if (position := rule.find(timeline, access, before)) is not None]
    return max(found, default=None)


def _is_dead(timeline: Timeline, position: int, kernel: Kernel) -> bool:
    """A host program's kernel may do anything, and a bad id has to be reported even if no one wants the result."""
    if any(timeline.is_needed(access, position) for access in kernel.writes):
        return False
    op = kernel.parts[0].method.op
    return op.name in OPS and not op.checks_on_device


def _sweep(timeline: Timeline, rule: _Rule, attempts: Iterable[bool] = (False, True)) -> None:
    """The backend is asked about a finished group. If it declines, the group grows again, asking at each step."""
    for position, kernel in timeline.backward():
        if _is_dead(timeline, position, kernel):
            timeline.take(position)
        elif kernel.program and (source := _candidate(timeline, kernel, position, rule)) is not None:
            for asks_each_time in attempts:
                group = _Group(timeline, position, rule)
                group.grow(source, asks_each_time=asks_each_time)
                if group.kernel is kernel or is_taken(group.kernel, timeline.backend):
                    timeline.put(group.position, group.kernel)
                    break
                for member in group.members.items():
                    timeline.put(*member)


def join_producers(timeline: Timeline) -> None:
    """Each program takes in the programs that make what it reads."""
    _sweep(timeline, _Rule(Timeline.last_writer))


def join_small_producers(timeline: Timeline) -> None:
    """Also the cheap ones that it reads through a broadcast. These come second, as a reduction may take them first."""
    _sweep(timeline, _Rule(Timeline.last_writer, through_broadcasts=True))


def join_products(timeline: Timeline) -> None:
    """A program that reads a product's result, element for element, becomes that product's end."""
    _sweep(timeline, _Rule(Timeline.last_writer, products=True), attempts=[True])


def join_siblings(timeline: Timeline) -> None:
    """Programs that read the same elements read them once."""
    _sweep(timeline, _Rule(Timeline.last_reader))
