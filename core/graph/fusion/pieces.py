"""Writing a formula out for each piece of an axis, as for the two halves of a rotation."""

import functools
from typing import Final

from xnpy.core.footprints import Footprint
from xnpy.core.graph.fusion.formula import CACHED_FORMULAS, Draft, Formula, Step
from xnpy.core.graph.fusion.walks import Walk, locate, merged_axes, outermost_first
from xnpy.core.programs.program import StepKind

MOST_PIECES: Final = 4

_COMBINED_BY: Final[dict[str, StepKind]] = {"sum": "add", "max": "maximum", "min": "minimum"}


def _as_one(pieces: tuple[Footprint, ...]) -> Footprint | None:
    """Equal pieces at equal distances as one footprint, whose first axis chooses the piece. Else None."""
    plain = sorted(merged_axes([x], outermost_first(x, range(len(x.shape)))).of(x) for x in pieces)
    (shape, strides, first), gap = plain[0], plain[1].offset - plain[0].offset
    is_even = all(piece == (shape, strides, first + i * gap) for i, piece in enumerate(plain))
    return Footprint((len(plain), *shape), (gap, *strides), first) if gap and is_even else None


def _unrolled(formula: Formula, axis: int) -> Formula | None:
    """The formula without this axis: each step is written out once for each entry of the axis."""
    others = [each for each in range(len(formula.shape)) if each != axis]
    shape, moves = tuple([formula.shape[each] for each in others]), tuple([(each, 1) for each in others])
    walks = [Walk(shape, moves, (*[0] * axis, entry)) for entry in range(formula.shape[axis])]
    rows = [i for i, each in enumerate(others) if each in formula.rows]
    draft, positions = Draft(), [list[int]() for _ in walks]

    def combined(step: Step) -> Step:
        """A reduction takes in all the pieces of its row."""
        total, *rest = (known[step.operands[0]] for known in positions)
        for value in rest:
            total = draft.add(Step(_COMBINED_BY[step.kind], step.dtype, (total, value)))
        return step._replace(operands=(total,))

    for step in formula.steps:
        for walk, known in zip(walks, positions, strict=True):
            if step.kind == "load":
                known.append(draft.add(step.at(walk.of(step.footprint))))
            else:
                spans_pieces = step.kind in _COMBINED_BY and axis in formula.rows
                known.append(draft.add(combined(step) if spans_pieces else step.reading(known)))
    for store in formula.stores:
        # A result of the whole row is the same store for each piece.
        stores = (
            store.at(walk.of(store.footprint)).reading(known) for walk, known in zip(walks, positions, strict=True)
        )
        draft.stores += dict.fromkeys(stores)
    return draft.finish(rows) if rows or not formula.row_axes else None


@functools.lru_cache(maxsize=CACHED_FORMULAS)
def by_pieces(formula: Formula, access: Footprint, pieces: tuple[Footprint, ...]) -> Formula | None:
    """The formula over the shape of one piece, if one of its loads or stores consists of these equal pieces."""
    if not (whole := _as_one(pieces)) or not (found := locate(access, whole)):
        return None
    across = [axis for axis, (digit, step) in enumerate(found[1].moves) if step and not digit]
    return _unrolled(formula.split(found[0]), across[0]) if len(across) == 1 else None
