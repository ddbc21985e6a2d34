"""Making one formula of two."""

import functools
import itertools
import math
from typing import Final, NamedTuple

from xnpy.core.footprints import Footprint, may_share
from xnpy.core.graph.fusion.formula import CACHED_FORMULAS, Draft, Formula, Step
from xnpy.core.graph.fusion.walks import Walk, distinct_count, in_shape_of, locate, packed
from xnpy.core.kinds import BINARY_KINDS, COMPARE_KINDS

_SMALL: Final = 1 << 16
"""A producer of more elements is no table of parameters, and its own kernel costs little beside its work."""
_CHEAP_KINDS: Final = frozenset(
    {*BINARY_KINDS, *COMPARE_KINDS, "where", "sqr", "sqrt", "rsqrt", "recip", "abs", "neg", "relu"}
)
_MOST_CHEAP_STEPS: Final = 6


class _Link(NamedTuple):
    """A load of the later formula, by its position among the loads, and the earlier one's access to those elements."""

    load: int
    source: Step


def _is_cheap(formula: Formula) -> bool:
    arithmetic = [step.kind for step in formula.steps if step.kind not in ("load", "scalar", "cast", "narrow")]
    return formula.size <= _SMALL and len(arithmetic) <= _MOST_CHEAP_STEPS and _CHEAP_KINDS.issuperset(arithmetic)


def _shared_source(later: Formula, earlier: Formula, slots: tuple[int, ...]) -> list[_Link]:
    """The link between two formulas that both read the same elements, each of them once, if there is one."""
    for (i, load), other in itertools.product(enumerate(later.loads), earlier.loads):
        is_whole = load.slot == slots[other.slot] and distinct_count(other.footprint) == earlier.size == later.size
        if is_whole and distinct_count(load.footprint) == later.size and locate(load.footprint, other.footprint):
            return [_Link(i, other)]
    return []


def _align_elements(later: Formula, links: list[_Link]) -> tuple[Formula, list[Walk]] | None:
    """`later` with its axes split, and for each link the walk over the earlier formula that makes what it loads."""
    for load, source in links:
        if not (found := locate(later.loads[load].footprint, source.footprint)):
            return None
        later = later.split(found[0])
    walks = [walk for load, source in links if (walk := in_shape_of(later.loads[load].footprint, source.footprint))]
    return (later, walks) if len(walks) == len(links) else None


def _with_columns(footprint: Footprint, length: int) -> Footprint:
    """A footprint that has one value for each row, as it would be if each element of the row had a copy of its own."""
    columns = packed(footprint.shape, [axis for axis, stride in enumerate(footprint.strides) if not stride]).strides
    strides = tuple([stride * length + column for stride, column in zip(footprint.strides, columns, strict=True)])
    return Footprint(footprint.shape, strides, footprint.offset * length)


def _align_rows(later: Formula, earlier: Formula, links: list[_Link]) -> tuple[Formula, Walk, list[int]] | None:
    """`_align_elements` for an earlier formula with rows: all links share one walk, which covers whole rows.

    The axes of `later` that run along a row are returned too.
    """
    length = math.prod(earlier.shape[axis] for axis in earlier.rows)
    load, source = max(links, key=lambda link: all(link.source.footprint.strides))
    part, whole = later.loads[load].footprint, source.footprint
    if not all(whole.strides):
        if all(part.strides) and not later.row_axes:
            # `later` uses only each row's result, so it gets the row as one more axis, along which nothing changes.
            longer = Walk((*later.shape, length), (*((axis, 1) for axis in range(len(later.shape))), (0, 0)))
            later, part = later.moved(lambda step: longer.of(step.footprint), 0), longer.of(part)
        part, whole = _with_columns(part, length), _with_columns(whole, length)
    if distinct_count(part) != later.size or not (found := locate(part, whole)):
        return None
    later, walk = later.split(found[0]), found[1]
    columns = walk.of(packed(earlier.shape, earlier.rows))
    rows = [axis for axis, stride in enumerate(columns.strides) if stride]
    if distinct_count(columns) != length or (later.row_axes and rows != list(later.rows)):
        return None
    agrees = all(walk.of(source.footprint) == later.loads[load].footprint for load, source in links)
    return (later, walk, rows) if agrees else None


@functools.lru_cache(maxsize=CACHED_FORMULAS)
def merge(
    later: Formula, earlier: Formula, slots: tuple[int, ...], kept: tuple[bool, ...], through_broadcasts: bool
) -> Formula | None:
    """One formula that does what `earlier` and then `later` do, if there is one that repeats no arithmetic.

    `slots` gives the result's slot for each of `earlier`, and `kept` says which of its stores others still need. With
    `through_broadcasts`, a small and cheap `earlier` is worked out anew for each element that reads it.
    """
    links = [
        _Link(i, store)
        for (i, load), store in itertools.product(enumerate(later.loads), earlier.stores)
        if load.slot == slots[store.slot] and may_share(load.footprint, store.footprint)
    ]
    if not (links := links or _shared_source(later, earlier, slots)):
        return None
    if earlier.row_axes:
        if not (with_rows := _align_rows(later, earlier, links)):
            return None
        later, walks, rows = with_rows[0], [with_rows[1]] * len(links), with_rows[2]
    else:
        if not (aligned := _align_elements(later, links)):
            return None
        later, walks, rows = *aligned, list(aligned[0].rows)
    distinct = list(dict.fromkeys(walks))
    every_point = packed(earlier.shape, range(len(earlier.shape)))
    if any(kept) and (len(distinct) > 1 or distinct_count(walks[0].of(every_point)) != earlier.size):
        return None
    repeats = later.size * len(distinct) > earlier.size
    if repeats and not earlier.is_free and not (through_broadcasts and _is_cheap(earlier)):
        return None

    draft = Draft()

    def placed(step: Step, walk: Walk) -> Step:
        return Step(step.kind, step.dtype, step.operands, slots[step.slot], walk.of(step.footprint))

    def include(walk: Walk) -> list[int]:
        return draft.include(earlier, lambda load: draft.add(placed(load, walk)))

    values = {walk: include(walk) for walk in distinct}
    made = {
        later.loads[load]: values[walk][source.operands[0]]
        for (load, source), walk in zip(links, walks, strict=True)
        if source.kind == "store"
    }
    positions = draft.include(later, lambda load: made[load] if load in made else draft.add(load))
    draft.stores += [
        placed(each, walks[0]).reading(values[walks[0]]) for each in itertools.compress(earlier.stores, kept)
    ]
    draft.stores += [store.reading(positions) for store in later.stores]
    return draft.finish(rows)
