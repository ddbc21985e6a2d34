"""Sums, means and products along the middle axis of (outer, dim, inner).

With inner = 1 a work item is a row. Otherwise it is a strip of `width` columns, whose running results stay in scratch
while the rows stream past.
"""

import functools
from typing import Any, Literal

from xnpy.kernels.cpu.lanes import add_compensated, lane_sum
from xnpy.kernels.cpu.language import Data, Pointer, Result, Vec, as_vec, constant, helper, kernel
from xnpy.kernels.cpu.streams import fetch_ahead, four_vectors
from xnpy.kernels.cpu.target import LANES, STRIP_COLUMNS

_TERMS = 16
"""How many terms are added in order before they join the compensated total."""

RUN = _TERMS * LANES
"""The elements of a row that give each lane that many terms."""


def _sum_type(src: Pointer) -> str:
    return src.compute if "float" in src.dtype else "int64"


def _no_terms(src: Pointer) -> Vec:
    return constant(0, _sum_type(src), LANES)


def _totals(scratch: Pointer, src: Pointer) -> Pointer:
    return scratch.viewed(_sum_type(src))


def _finish(kind: str, total: Any, dim: int) -> Any:
    return total / as_vec(dim).to(total.dtype) if kind == "mean" else total


@helper
def row_sum(x: Pointer, count: int) -> Any:
    total = excess = _no_terms(x)
    for run in range(0, count, RUN):
        partial = _no_terms(x)
        for i in range(run, min(run + RUN, count), LANES):
            partial += (x + i).load_part(count - i)
        total, excess = add_compensated(total, excess, partial)
    return lane_sum(total)


def _run_sum(x: Pointer) -> Vec:
    """The sum of a whole run in each lane. It is added as a tree, so that no addition waits for the one before."""
    fetch_ahead(x, RUN)
    terms = [(x + i).load().to(_sum_type(x)) for i in range(0, RUN, LANES)]
    while len(terms) > 1:
        terms = [a + b for a, b in zip(terms[::2], terms[1::2], strict=True)]
    return terms[0]


@helper
def _row_sums(x: Pointer, y: Pointer, count: int) -> tuple[Any, Any]:
    """`row_sum` of two rows at once."""
    x_total = x_excess = y_total = y_excess = _no_terms(x)
    for run in range(0, count, RUN):
        x_partial, y_partial = (
            (_run_sum(x + run), _run_sum(y + run)) if run + RUN <= count else (_no_terms(x), _no_terms(x))
        )
        for i in range(run, count if run + RUN > count else run, LANES):
            x_partial += (x + i).load_part(count - i)
            y_partial += (y + i).load_part(count - i)
        x_total, x_excess = add_compensated(x_total, x_excess, x_partial)
        y_total, y_excess = add_compensated(y_total, y_excess, y_partial)
    return lane_sum(x_total), lane_sum(y_total)


@kernel
def sum_rows(start: int, stop: int, scratch: Pointer, kind: str, dst: Result, src: Data, dim: int) -> None:
    """Two rows go at once, half the range apart: a core reads memory faster along two streams than along one."""
    half = (stop - start + 1) // 2
    for row in range(start, start + half):
        other = min(row + half, stop - 1)
        first, second = _row_sums(src + row * dim, src + other * dim, dim)
        dst[row], dst[other] = _finish(kind, first, dim), _finish(kind, second, dim)


def _sum_of_four_rows(x: Pointer, pitch: int) -> Vec:
    """Also prefetches the next four rows, as a strip of a row is too short for the hardware to do that."""
    for i in range(4, 8):
        (x + i * pitch).prefetch()
    a, b, c, d = ((x + i * pitch).load().to(_sum_type(x)) for i in range(4))
    return (a + b) + (c + d)


def _sum_of_rows(x: Pointer, pitch: int, count: int) -> Vec:
    return functools.reduce(Vec.__add__, [_sum_of_four_rows(x + i * pitch, pitch) for i in range(0, count, 4)])


@kernel
def sum_columns(
    start: int,
    stop: int,
    scratch: Pointer,
    kind: str,
    height: Literal[4, 16],
    dst: Result,
    src: Data,
    dim: int,
    inner: int,
    width: int,
) -> None:
    """`height` rows are added up before they join the totals."""
    strips, totals = (inner + width - 1) // width, _totals(scratch, src)
    excesses = totals + STRIP_COLUMNS
    for item in range(start, stop):
        outer, left = item // strips, item % strips * width
        x, count = src + (outer * dim * inner + left), min(width, inner - left)
        for j in range(0, count, LANES):
            (totals + j).store(_no_terms(src))
            (excesses + j).store(_no_terms(src))
        for top in range(0, dim, height):
            for j in range(0, count, LANES):
                partial = _no_terms(src)
                if top + height <= dim and j + LANES <= count:
                    partial = _sum_of_rows(x + (top * inner + j), inner, height)
                else:
                    for i in range(top, min(top + height, dim)):
                        partial += (x + (i * inner + j)).load_part(count - j)
                total, excess = add_compensated((totals + j).load(), (excesses + j).load(), partial)
                (totals + j).store(total)
                (excesses + j).store(excess)
        for j in range(0, count, LANES):
            (dst + (outer * inner + left + j)).store_part(count - j, _finish(kind, (totals + j).load(), dim))


def _ones(src: Pointer) -> Vec:
    return constant(1, _sum_type(src), LANES)


def _times(product: Vec, *factors: Vec) -> Vec:
    return product * functools.reduce(Vec.__mul__, [each.to(product.dtype) for each in factors])


def _lane_product(x: Vec) -> Any:
    return x.fold(Vec.__mul__)


@kernel
def product_rows(start: int, stop: int, scratch: Pointer, dst: Result, src: Data, dim: int) -> None:
    in_fours = dim - dim % (4 * LANES)
    for row in range(start, stop):
        x, product = src + row * dim, _ones(src)
        for i in range(0, in_fours, 4 * LANES):
            a, b, c, d = four_vectors(x + i)
            product = _times(product, a, b, c, d)
        for i in range(in_fours, dim, LANES):
            product = _times(product, (x + i).load_part(dim - i, fill=1))
        dst[row] = _lane_product(product)


@kernel
def product_columns(
    start: int, stop: int, scratch: Pointer, dst: Result, src: Data, dim: int, inner: int, width: int
) -> None:
    strips, products = (inner + width - 1) // width, _totals(scratch, src)
    for item in range(start, stop):
        outer, left = item // strips, item % strips * width
        x, count = src + (outer * dim * inner + left), min(width, inner - left)
        for j in range(0, count, LANES):
            (products + j).store(_ones(src))
        for row in range(dim):
            for j in range(0, count, LANES):
                (x + ((row + 4) * inner + j)).prefetch()
                (products + j).store(_times((products + j).load(), (x + (row * inner + j)).load_part(count - j)))
        for j in range(0, count, LANES):
            (dst + (outer * inner + left + j)).store_part(count - j, (products + j).load())
