"""What programs do to a tile besides their own stages: strided copies and reductions. `walks` says how they are called.

The first operand is the destination. A reduction's source is adjacent along the tile's rows.
"""

from collections.abc import Sequence
from functools import reduce
from typing import Any

from xnpy.kernels.cpu.copies import move_block
from xnpy.kernels.cpu.lanes import add_compensated, first_lanes, maximum, minimum, splat
from xnpy.kernels.cpu.language import (
    Data,
    Int64s,
    Pointer,
    Rest,
    Result,
    Vec,
    costs,
    extreme,
    kernel,
    lane_numbers,
    pointer_at,
    select,
)
from xnpy.kernels.cpu.reductions import RUN
from xnpy.kernels.cpu.streams import fetch_ahead
from xnpy.kernels.cpu.target import LANES, SCRATCH_BYTES, STRIP_COLUMNS

_TOGETHER = 4
"""How many vectors or rows are combined before they join a running result."""


@kernel
def move(rows: int, columns: int, scratch: Pointer, strides: Int64s, dst: Data, src: Data) -> None:
    costs(0.5)
    move_block(dst, strides[0], strides[1], src, strides[2], strides[3], rows, columns)


def _is_sum(kind: str) -> bool:
    return kind.startswith("sum")


def _nothing(kind: str, src: Pointer) -> Any:
    """The result for no elements."""
    return 0.0 if _is_sum(kind) else extreme(src.compute, highest=kind == "min")


def _combine(kind: str, a: Vec, b: Vec) -> Vec:
    return a + b if _is_sum(kind) else maximum(a, b) if kind == "max" else minimum(a, b)


def _term(kind: str, x: Vec, centres: Sequence[Vec] = ()) -> Vec:
    x = reduce(Vec.__sub__, centres, x)
    return x * x if kind == "sum_of_squares" else x


def _centres_of_row(dtypes: Sequence[str], strides: Pointer, addresses: Pointer, row: int) -> tuple[Vec, ...]:
    return tuple(pointer_at(addresses[i], dtype)[row * strides[2 * i]].splat() for i, dtype in enumerate(dtypes))


def _combine_four(kind: str, x: Pointer, stride: int, centres: Sequence[Vec] = ()) -> Vec:
    a, b, c, d = (_term(kind, (x + i * stride).load(), centres) for i in range(_TOGETHER))
    return _combine(kind, _combine(kind, a, b), _combine(kind, c, d))


def _join(kind: str, total: Vec, excess: Vec, part: Vec) -> tuple[Vec, Vec]:
    return add_compensated(total, excess, part) if _is_sum(kind) else (_combine(kind, total, part), excess)


def _only_lanes(x: Vec, start: int, stop: int, fill: Any) -> Vec:
    return select(lane_numbers("int32") >= start, first_lanes(x, stop, fill), fill)


def _of_lanes(kind: str, x: Vec) -> Any:
    return x.fold(lambda a, b: _combine(kind, a, b))


@kernel
def reduce_rows(
    rows: int,
    columns: int,
    scratch: Pointer,
    kind: str,
    centres: Sequence[str],
    strides: Int64s,
    dst: Result,
    src: Data,
    addresses: Rest,
) -> None:
    """`centres` are the dtypes of further operands, whose one value for a row is subtracted from its elements."""
    costs(0.15)
    nothing, dst_row, src_row = _nothing(kind, src), strides[0], strides[2]
    for row in range(rows):
        x, total, excess = src + row * src_row, splat(src, nothing), splat(src, 0)
        middles = _centres_of_row(centres, strides + 4, addresses, row)
        for run in range(0, columns, RUN):
            part, end = splat(src, nothing), min(run + RUN, columns)
            whole = end - end % (_TOGETHER * LANES)
            for i in range(run, whole, _TOGETHER * LANES):
                fetch_ahead(x + i, _TOGETHER * LANES)
                part = _combine(kind, part, _combine_four(kind, x + i, LANES, middles))
            for i in range(whole, end, LANES):
                # A last vector that steps back is faster to read than a partial one.
                first = max(min(i, end - LANES), 0)
                terms = _term(kind, (x + first).load_part(end - first), middles)
                part = _combine(kind, part, _only_lanes(terms, i - first, end - first, nothing))
            total, excess = _join(kind, total, excess, part) if run else (part, excess)
        dst[row * dst_row] = _of_lanes(kind, total)


@kernel
def reduce_columns(
    rows: int, columns: int, scratch: Pointer, kind: str, strides: Int64s, dst: Result, src: Data
) -> None:
    """There are at most `STRIP_COLUMNS` columns. Their running results take the end of scratch."""
    costs(0.2)
    nothing, src_row = _nothing(kind, src), strides[2]
    totals = scratch.viewed(dst.dtype) + (SCRATCH_BYTES // dst.itemsize - 2 * STRIP_COLUMNS)
    excesses = totals + STRIP_COLUMNS
    # Short rows without gaps go several to a line, which fills the lanes and keeps many sums under way.
    is_short = src_row == columns and columns * LANES <= STRIP_COLUMNS and rows >= _TOGETHER * LANES
    group = LANES if is_short else 1
    width, pitch, lines = group * columns, group * src_row, (rows + group - 1) // group
    for j in range(0, width, LANES):
        (totals + j).store(splat(src, nothing))
        (excesses + j).store(splat(src, 0))
    for top in range(0, lines, _TOGETHER):
        whole = width - width % LANES if (top + _TOGETHER) * group <= rows else 0
        for j in range(0, width, LANES):
            part = _combine_four(kind, src + (top * pitch + j), pitch) if j < whole else splat(src, nothing)
            for i in range(top, top if j < whole else min(top + _TOGETHER, lines)):
                count = min(width, (rows - i * group) * columns) - j
                part = _combine(kind, part, _term(kind, (src + (i * pitch + j)).load_part(count, fill=nothing)))
            total, excess = _join(kind, (totals + j).load(), (excesses + j).load(), part)
            (totals + j).store(total)
            (excesses + j).store(excess)
    for j in range(0, columns, LANES):
        total, excess = splat(src, nothing), splat(src, 0)
        for row in range(group):
            part = (totals + (row * columns + j)).load_part(columns - j, fill=nothing)
            total, excess = _join(kind, total, excess, part)
        (dst + j).store_part(columns - j, total)
