"""The arithmetic of indexing by arrays.

The key's other parts make a view. The ids then become those of one axis of a table, for one lookup or scatter.
"""

import functools
import math
from typing import NamedTuple

from xnpy.core.errors import ArgumentError, IndexRangeError, needs
from xnpy.core.layout import CACHE_SIZE, Layout, Shape, broadcast_shapes, dense
from xnpy.tensor.subscripts import WHOLE, Part, select


class Index(NamedTuple):
    """An array in a key."""

    shape: Shape
    is_mask: bool


class Selection(NamedTuple):
    """What a key selects, before any ids are known."""

    view: Layout
    """What the basic parts select. The indexed axes lie together, and those of a mask are one if strides allow."""
    unmerged: Layout
    """`view` with a mask's axes left apart."""
    place: int
    """The position of the first indexed axis."""
    extents: list[Shape]
    """For each index, the lengths of its axes in `view`."""


def _merged(layout: Layout, first: int, stop: int) -> Layout | None:
    return layout.reshape((*layout.shape[:first], math.prod(layout.shape[first:stop]), *layout.shape[stop:]))


def _indexed_view(layout: Layout, key: tuple[Part | Index, ...]) -> tuple[Layout, int]:
    """The view that the key's basic parts make, with the indexed axes together, and the first of those."""
    basic, is_indexed = list[Part](), list[bool | None]()
    for part in key:
        if isinstance(part, Index):
            # A mask of rank 0 indexes a new axis, and an empty axis of a mask fits any length.
            covered: list[Part] = [WHOLE if extent else (0, 0, None) for extent in part.shape]
            added = (covered or [None]) if part.is_mask else [WHOLE]
            basic += added
            is_indexed += [True] * len(added)
        else:
            basic.append(part)
            is_indexed += [] if isinstance(part, int) else [None if part is ... else False]
    view = select(layout, *basic)
    at = is_indexed.index(None) if None in is_indexed else len(is_indexed)
    is_indexed[at : at + 1] = [False] * (len(view.shape) - len(is_indexed) + (None in is_indexed))
    indexed, others = ([axis for axis, each in enumerate(is_indexed) if each is side] for side in (True, False))
    # As in NumPy, integers count as indices here, and indices that do not stand together go first.
    places = [i for i, part in enumerate(key) if isinstance(part, int | Index)]
    place = indexed[0] if places[-1] - places[0] < len(places) else 0
    return view.permute([*others[:place], *indexed, *others[place:]]), place


@functools.lru_cache(maxsize=CACHE_SIZE)
def selection(layout: Layout, *key: Part | Index) -> Selection:
    unmerged, place = _indexed_view(layout, key)
    view, axis, extents = unmerged, place, []
    for shape, is_mask in (part for part in key if isinstance(part, Index)):
        count = len(shape) if is_mask and shape else 1
        if is_mask and (wanted := view.shape[axis : axis + count]) != (shape or (1,)):
            raise IndexRangeError(needs("indexing", "a mask", f"of shape {wanted}", shape))
        if count > 1 and (merged := _merged(view, axis, axis + count)):
            view, count = merged, 1
        extents.append(view.shape[axis : axis + count])
        axis += count
    return Selection(view, unmerged, place, extents)


class Term(NamedTuple):
    """An axis of the view whose positions, times `step`, add to the table's ids."""

    number: int | None
    """Which of the key's ids it takes, or None for an axis that is taken whole."""
    shape: Shape
    """The shape in which its positions broadcast with those of the other terms."""
    extent: int
    step: int


class Lookup(NamedTuple):
    """One lookup along `axis` of `table`, whose result has the layout `picked`."""

    table: Layout
    axis: int
    picked: Layout
    first: int = 0
    """The table's id for the view's first element."""
    terms: tuple[Term, ...] = ()
    """Empty if there is one index, whose ids serve as they are."""


def _as_rows(view: Layout, least: int) -> tuple[Layout, int]:
    """All the memory that the view spans, in the longest rows that it takes whole, and the first axis of those."""

    def are_rows(cut: int) -> bool:
        row = Layout(view.shape[cut:], view.strides[cut:])
        return row.is_contiguous and not any(view.strides[i] % row.size for i in range(cut) if view.shape[i] > 1)

    cut = next(filter(are_rows, range(least, len(view.shape) + 1)))
    width = math.prod(view.shape[cut:])
    return Layout(((view.stop - view.start) // width, width), None, view.start), cut


@functools.lru_cache(maxsize=CACHE_SIZE)
def lookup(view: Layout, place: int, *ids: Shape) -> Lookup:
    """The lookup for ids of these shapes, one for each axis of the view from `place` on."""
    shape, after = view.shape, place + len(ids)
    try:
        together = broadcast_shapes("indexing", *ids)
    except ArgumentError as error:
        raise IndexRangeError(str(error)) from None
    picked = dense((*shape[:place], *together, *shape[after:]))
    if len(ids) == 1:
        return Lookup(view, place, picked)
    if merged := _merged(view, place, after):
        terms = [Term(i, each, shape[place + i], math.prod(shape[place + i + 1 : after])) for i, each in enumerate(ids)]
        return Lookup(merged, place, picked, 0, tuple(terms))
    (rows, cut), terms = _as_rows(view, after), []
    for axis in range(cut):
        number = axis - place if place <= axis < after else None
        own = (shape[axis],) if number is None else ids[number]
        later = cut - max(axis + 1, after) + (place - 1 - axis + len(together)) * (axis < place)
        terms.append(Term(number, (*own, *[1] * later), shape[axis], view.strides[axis] // rows.shape[1]))
    return Lookup(rows, 0, picked, (view.offset - view.start) // rows.shape[1], tuple(terms))
