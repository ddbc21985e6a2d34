"""max, min, argmax and argmin along the middle axis of (outer, dim, inner). NaN wins, and so does the first of equals.

The work is divided as in `reductions`: into rows if inner = 1, and else into strips of `width` columns.
"""

import math
from typing import Any

from xnpy.kernels.cpu.lanes import maximum, minimum, splat, workspace
from xnpy.kernels.cpu.language import (
    Data,
    Pointer,
    Result,
    Vec,
    any_lane,
    as_vec,
    constant,
    extreme,
    kernel,
    lane_numbers,
    select,
)
from xnpy.kernels.cpu.streams import at_each, four_apart, four_vectors
from xnpy.kernels.cpu.target import LANES, STRIP_COLUMNS


def _worst(kind: str, src: Pointer) -> Vec:
    return extreme(src.compute, highest=kind.endswith("min"))


def _better(kind: str, a: Vec, b: Vec) -> Vec:
    return maximum(a, b) if kind.endswith("max") else minimum(a, b)


def _ignoring_nan(kind: str, a: Vec, b: Vec) -> Vec:
    """The better of the two in one instruction, where `_better` takes three."""
    return select(a > b if kind.endswith("max") else a < b, a, b)


def _challenged(kind: str, bests: Vec, nans: Vec, vectors: tuple[Vec, ...]) -> tuple[Vec, Vec]:
    """The bests after these vectors, without regard to NaN, and the lanes in which a NaN has been seen."""
    for x in vectors:
        nans |= x.differs(x)
    while len(vectors) > 1:
        vectors = tuple(_ignoring_nan(kind, a, b) for a, b in zip(vectors[::2], vectors[1::2], strict=True))
    return _ignoring_nan(kind, vectors[0], bests), nans


def _best_lane(kind: str, bests: Vec, nans: Vec) -> Any:
    best = bests.fold(lambda a, b: _ignoring_nan(kind, a, b))
    return select(any_lane(nans), math.nan, best) if best.is_float else best


def _finds_position(kind: str) -> bool:
    return kind.startswith("arg")


def _holds(x: Vec, best: Vec) -> Any:
    return any_lane(x.equals(best) | x.differs(x))


def _first_lane(x: Vec, best: Vec) -> Any:
    return select(x.equals(best) | x.differs(x), lane_numbers("int32"), LANES).fold(minimum)


@kernel
def extreme_rows(start: int, stop: int, scratch: Pointer, kind: str, dst: Result, src: Data, dim: int) -> None:
    """A position takes a second pass over the row, which stops at the first match."""
    worst, in_fours = _worst(kind, src), dim - dim % (4 * LANES)
    for row in range(start, stop):
        x, bests, nans = src + row * dim, worst.splat(), constant(False, "mask", LANES)
        for i in range(0, in_fours, 4 * LANES):
            bests, nans = _challenged(kind, bests, nans, four_vectors(x + i))
        for i in range(in_fours, dim, LANES):
            # A last vector that steps back is faster to read than a partial one.
            first = max(min(i, dim - LANES), 0)
            bests, nans = _challenged(kind, bests, nans, ((x + first).load_part(dim - first, fill=worst),))
        best = _best_lane(kind, bests, nans)
        if not _finds_position(kind):
            dst[row] = best
            continue
        for i in range(0, dim, LANES):
            candidates = (x + i).load_part(dim - i, fill=worst)
            if _holds(candidates, best):
                dst[row] = i + _first_lane(candidates, best)
                break


def _positions(scratch: Pointer) -> Pointer:
    return scratch.viewed("int64") + STRIP_COLUMNS


def _challenge(kind: str, bests: Pointer, positions: Pointer, rows: tuple[Pointer, ...], count: int, top: int) -> None:
    """Update a vector of bests with four rows from `top` on. The last row may be repeated: a tie does not win."""
    best = bests.load()
    if not _finds_position(kind):
        a, b, c, d = (row.load_part(count) for row in rows)
        bests.store(_better(kind, best, _better(kind, _better(kind, a, b), _better(kind, c, d))))
        return
    position = positions.load()
    for i, row in enumerate(rows):
        x = row.load_part(count)
        wins = (x > best if kind.endswith("max") else x < best) | (x.differs(x) & best.equals(best))
        best, position = select(wins, x, best), select(wins, as_vec(top + i), position)
    bests.store(best)
    positions.store(position)


def _winners(kind: str, bests: Pointer, positions: Pointer) -> Vec:
    return (positions if _finds_position(kind) else bests).load()


@kernel
def extreme_columns(
    start: int, stop: int, scratch: Pointer, kind: str, dst: Result, src: Data, dim: int, inner: int, width: int
) -> None:
    strips, bests, positions = (inner + width - 1) // width, workspace(scratch, src), _positions(scratch)
    for item in range(start, stop):
        outer, left = item // strips, item % strips * width
        x, count = src + (outer * dim * inner + left), min(width, inner - left)
        for j in range(0, count, LANES):
            (bests + j).store(_worst(kind, src).splat())
            (positions + j).store(splat(positions, 0))
        for top in range(0, dim, 4):
            rows = four_apart(top, 1, dim - 1)
            for j in range(0, count, LANES):
                _challenge(kind, bests + j, positions + j, at_each(x + j, rows, inner), count - j, top)
        for j in range(0, count, LANES):
            (dst + (outer * inner + left + j)).store_part(count - j, _winners(kind, bests + j, positions + j))
