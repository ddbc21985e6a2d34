"""Matrix products."""

import math
from collections.abc import Iterator

from xnpy.conformance import data
from xnpy.conformance.case import Call, Case, call, label, ordered
from xnpy.conformance.cases.choices import pairs
from xnpy.conformance.cases.draws import Draws
from xnpy.conformance.cases.layouts import VIEWS, WRITABLE_VIEWS, holding, view
from xnpy.core.dtypes import FLOATS, DType, float32
from xnpy.core.layout import Shape
from xnpy.core.plans import Gemm

# batch, m, n, k
_SMALL = ((1, 1, 1, 1), (3, 1, 37, 50), (2, 35, 1, 17), (2, 5, 7, 1), (2, 3, 65, 33), (1, 33, 17, 65), (3, 16, 32, 64))
_EMPTY = ((0, 2, 3, 4), (2, 0, 3, 4), (2, 3, 0, 4), (2, 3, 4, 0))
# A model's projections when it decodes and prefills, its attention, and sizes past the usual tiles.
_LARGE = (
    (1, 1, 1536, 576), (1, 1, 67, 4099), (1, 4, 193, 1536), (1, 130, 192, 576), (9, 33, 33, 64), (1, 257, 259, 261),
    (1, 7, 5, 20_000), (2, 200, 530, 300), (1, 520, 516, 528),
)  # fmt: skip


def gemm_plan(sizes: Shape, lhs: str = "dense", rhs: str = "transposed", dst: str = "dense") -> Gemm:
    batch, m, n, k = sizes
    return Gemm(view((batch, m, k), lhs), view((batch, k, n), rhs), view((batch, m, n), dst))


def product(
    dtype: DType, sizes: Shape, lhs: str, rhs: str, dst: str = "dense", values: data.Data = data.TYPICAL, name: str = ""
) -> Call:
    plan = gemm_plan(sizes, lhs, rhs, dst)
    buffers = holding(dtype, plan.dst, None), holding(dtype, plan.lhs, values), holding(dtype, plan.rhs, values)
    return call("gemm", dtype, name + label(sizes, lhs=lhs, rhs=rhs, dst=dst), *buffers, plan=plan)


def drawn_gemm(draws: Draws) -> Gemm:
    batch, m, n = draws.one_of(1, 3), *(draws.one_of(1, 2, 8, 9, 14, 40) for _ in range(2))
    k, lhs_repeats = draws.one_of(1, 2, 16, 19), draws.one_in(2)
    lhs = draws.layout((batch, m, k), may_repeat=lhs_repeats)
    return Gemm(lhs, draws.layout((batch, k, n), may_repeat=not lhs_repeats), draws.layout((batch, m, n)))


def cases() -> Iterator[Case]:
    for dtype in ordered(FLOATS):
        for each in pairs(sizes=_SMALL, lhs=VIEWS, rhs=VIEWS, dst=WRITABLE_VIEWS):
            yield product(dtype, **each)
        for sizes in _EMPTY:
            yield product(dtype, sizes, "dense", "dense", "padded")
        for sizes in _LARGE:
            yield product(dtype, sizes, "dense", "transposed")
            yield product(dtype, sizes, "offset", "dense", "padded")
        for k in (3, 14, 64, 9001):
            # Each row of the matrix, and the vector, at an alignment of its own.
            yield product(dtype, (1, 37, 1, k), "offset", "dense")
            yield product(dtype, (1, 1, 37, k), "offset", "transposed", "stepped")
        yield product(dtype, (2, 260, 270, 280), "transposed", "repeat-first", "transposed")
        yield product(dtype, (1, 260, 270, 280), "stepped", "flipped", "stepped")
        for m in (1, 20):
            specials = data.sprinkled(data.TYPICAL, 0.01, math.nan, math.inf, 0.0)
            yield product(dtype, (2, m, 40, 24), "dense", "transposed", values=specials, name="specials,")
            # Positive terms, whose sum stalls if it is kept in a half type.
            yield product(dtype, (1, m, 8, 4096), "dense", "transposed", values=data.uniform(0.5, 1), name="positive,")
    for number in range(80):
        plan = drawn_gemm(Draws("gemm", number))
        buffers = holding(float32, plan.dst, None), holding(float32, plan.lhs), holding(float32, plan.rhs)
        yield call("gemm", float32, label("drawn", number), *buffers, plan=plan)
    yield product(float32, (2, 1, 1, 40), "stepped", "dense")
    # Each of these is one more than a usual tile.
    for sizes in ((1, 260, 257, 16), (8, 193, 40, 16)):
        yield product(float32, sizes, "dense", "dense")
    # A few rows times an (in, out) weight whose width is a whole number of strips, for any number of threads.
    for m, n in ((2, 4096), (5, 12_288), (8, 2047)):
        yield product(float32, (1, m, n, 9), "dense", "dense")
