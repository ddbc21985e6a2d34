"""The ops along one axis."""

import math
from collections.abc import Iterator
from typing import Any

from xnpy.conformance import data
from xnpy.conformance.case import Buffer, Call, Case, call, label, ordered, out
from xnpy.core.dtypes import COMPUTABLE, FLOATS, UNSIGNED, DType, int64, uint64
from xnpy.core.layout import Shape

_SIZES = (
    (0, 3, 2), (1, 1, 1), (3, 1, 5), (5, 7, 1), (9, 33, 1), (3, 1025, 1), (2, 7, 3), (3, 65, 33), (2, 300, 64),
    (1, 5, 1030),
)  # fmt: skip
_LONG = ((1, 300_001, 1), (1, 70_001, 3), (70_001, 3, 1), (1, 1030, 260), (33, 4096, 1))
_NAMED = ("sum", "max", "min", "argmax", "argmin", "mean")
NEAR_ONE = data.Data(
    "near 1 or -1", lambda random, _, count: random.choice((1, -1), count) * 2 ** random.normal(0, 0.01, count)
)
"""Factors whose products stay in range."""


def along_axis(
    op: str,
    dtype: DType,
    name: str,
    sizes: Shape,
    values: data.Data,
    shift: int = 0,
    result: DType | None = None,
    **options: Any,
) -> Call:
    """A call of any op in this family."""
    outer, dim, inner = sizes
    sums = "sum" in op or "prod" in op or options.get("kind") == "sum"
    kept = dim if op in ("cumulative_sum", "cumulative_prod", "sort") else options.get("k", 1)
    results = [out(result or (int64 if "arg" in op else dtype.summed if sums else dtype), outer * kept * inner)]
    if op in ("top_k", "sort"):
        results.append(out(int64, outer * kept * inner))
    src = Buffer(dtype, outer * dim * inner, values, shift)
    return call(op, dtype, name, *results, src, outer=outer, dim=dim, inner=inner, **options)


def _contents(dtype: DType, dim: int, ordering: bool) -> dict[str, data.Data]:
    contents = {"ties": data.integers(-2, 2)} if ordering else {}
    if dtype.is_float:
        contents["specials"] = data.sprinkled(data.TYPICAL, min(0.3, 1.5 / dim), math.nan, math.inf, -math.inf)
    if ordering:
        lowest, highest = (-math.inf, math.inf) if dtype.is_float else (dtype.integer_range[0], dtype.integer_range[-1])
        contents |= {"lowest": data.values(lowest), "highest": data.values(highest), "edges": data.MIXED}
        if dtype.is_float:
            contents["zeros"] = data.sprinkled(data.values(0.0), 0.5, -0.0)
        if dtype.itemsize >= 4:
            # Too close for a narrower float to tell apart.
            top = 2**dtype.precision - 1
            contents["neighbours"] = data.integers(top - 40, top)
    return contents


def _reductions() -> Iterator[Case]:
    for op in (*(f"reduce_{kind}" for kind in _NAMED), "cumulative_sum"):
        ordering = op.endswith(("max", "min"))
        for dtype in ordered(FLOATS if op == "reduce_mean" else COMPUTABLE):
            long = _LONG if dtype in (DType.int32, DType.bfloat16, DType.float32) else _LONG[:2]
            for turn, sizes in enumerate((*_SIZES, *long)):
                yield along_axis(op, dtype, label(sizes), sizes, data.TYPICAL, shift=turn % 2)
            for sizes in ((9, 37, 1), (2, 37, 19), (3, 5000, 1)):
                for name, values in _contents(dtype, sizes[1], ordering).items():
                    yield along_axis(op, dtype, label(sizes, name), sizes, values)
            yield along_axis(op, dtype, "empty-axis", (2, 0, 3), data.TYPICAL, raises=ValueError if ordering else None)
            if dtype.is_float and not ordering and (op, dtype) != ("cumulative_sum", DType.float64):
                # Equal terms make the errors of a sum in order add up.
                for sizes in ((1, 1 << 19, 1), (1, 1 << 17, 2), (1, 1 << 13, 32)):
                    yield along_axis(op, dtype, label(sizes, "long-sum"), sizes, data.values(0.1))
    for op, kinds in (("reduce", ("sum", "max", "min")), ("arg_reduce", ("max", "min"))):
        for dtype in ordered(COMPUTABLE):
            for kind in kinds:
                for sizes in ((9, 33, 1), (3, 65, 33)):
                    yield along_axis(op, dtype, label(kind, sizes), sizes, data.TYPICAL, kind=kind)


def _unsigned_sums(dtype: DType) -> Iterator[Case]:
    """Sums into whichever of int64 and uint64 the other cases do not use."""
    result = int64 if dtype.summed is uint64 else uint64
    for op in ("reduce_sum", "cumulative_sum"):
        for sizes in ((9, 33, 1), (3, 65, 33)):
            yield along_axis(op, dtype, label(sizes, into=result), sizes, data.MIXED, result=result)


def _products(op: str, dtype: DType) -> Iterator[Case]:
    odd = data.Data("odd", lambda random, _, count: data.TYPICAL.draw(random, dtype, count) | 1)
    factors = NEAR_ONE if dtype.is_float else odd
    for turn, sizes in enumerate(((2, 0, 3), (5, 7, 1), (3, 1025, 1), (3, 65, 33), (2, 12_289, 1))):
        yield along_axis(op, dtype, label(sizes), sizes, factors, shift=turn % 2)
    specials = data.sprinkled(factors, 0.03, 0, *[math.nan, math.inf] * dtype.is_float)
    for sizes in ((9, 37, 1), (2, 37, 19)):
        yield along_axis(op, dtype, label(sizes, "specials"), sizes, specials)
    if dtype in (DType.int32, DType.float32):
        for sizes in ((1, 70_001, 3), (1, 40, 1030)):
            yield along_axis(op, dtype, label(sizes), sizes, factors)


def _top_k(dtype: DType) -> Iterator[Case]:
    for sizes, k in (
        ((2, 0, 3), 0), ((2, 5, 3), 0), ((1, 1, 1), 1), ((5, 7, 1), 7), ((3, 65, 5), 3), ((2, 1025, 1), 33),
        ((1, 49_152, 1), 50),
        ((1, 5000, 2), 2500), ((1, 4099, 1), 4099), ((3000, 3, 1), 2),
    ):  # fmt: skip
        yield along_axis("top_k", dtype, label(sizes, k=k), sizes, data.TYPICAL, k=k)
    for sizes in ((3, 37, 2), (1, 5000, 1)):
        for name, values in _contents(dtype, sizes[1], ordering=True).items():
            yield along_axis("top_k", dtype, label(sizes, name), sizes, values, k=20)
    # A sort may count digits past some length, and select before it sorts below some share of the line.
    for sizes, k in (((3, 64, 2), 64), ((3, 65, 2), 65), ((2, 700, 1), 25), ((2, 700, 1), 222), ((2, 700, 1), 223)):
        for name, values in _contents(dtype, sizes[1], ordering=True).items():
            if name not in ("lowest", "highest"):
                yield along_axis("top_k", dtype, label(sizes, name, k=k), sizes, values, k=k)
    # A sort may take a line of one tile whole, and keep the best of each tile of a longer one, in one round or several.
    for sizes, k in (
        ((2, 4096, 1), 4096), ((2, 4097, 2), 1024), ((2, 4097, 2), 1025), ((1, 17_000, 1), 1000), ((300, 257, 1), 9),
    ):  # fmt: skip
        for name, values in (("ties", data.integers(-2, 2)), ("edges", data.MIXED)):
            yield along_axis("top_k", dtype, label(sizes, name, k=k), sizes, values, k=k)
    if dtype.is_float:
        yield along_axis("top_k", dtype, "zeros-tie", (1, 8, 1), data.values(-0.0, 0.0, -math.nan), k=6)
    yield along_axis("top_k", dtype, "k-past-dim", (2, 3, 1), data.TYPICAL, k=4, raises=ValueError)


def _sorts(dtype: DType) -> Iterator[Case]:
    for turn, sizes in enumerate(
        ((2, 0, 3), (1, 1, 1), (5, 7, 1), (3, 64, 2), (300, 65, 1), (1, 4096, 1), (2, 4097, 2))
    ):
        yield along_axis("sort", dtype, label(sizes), sizes, data.TYPICAL, shift=turn % 2)
    for sizes in ((3, 37, 2), (2, 700, 1), (1, 5000, 1)):
        for name, values in _contents(dtype, sizes[1], ordering=True).items():
            yield along_axis("sort", dtype, label(sizes, name), sizes, values)
    # A radix sort may skip the bytes in which all values agree.
    for bits in range(1, 64, 8) if dtype.itemsize == 8 and not dtype.is_float else ():
        low = -(2**bits) if bits % 16 == 9 and dtype.category == "signed" else 0
        yield along_axis("sort", dtype, label(bits=bits), (2, 9000, 1), data.integers(low, low + 2**bits - 1))


def cases() -> Iterator[Case]:
    yield from _reductions()
    for dtype in ordered(UNSIGNED):
        yield from _unsigned_sums(dtype)
    for dtype in ordered(COMPUTABLE):
        yield from _top_k(dtype)
        yield from _sorts(dtype)
        for op in ("reduce_prod", "cumulative_prod"):
            yield from _products(op, dtype)
    yield along_axis("top_k", DType.float32, "many-rows", (70_001, 2, 1), data.TYPICAL, k=1)
    for sizes in ((1, 65_536, 1), (2, 65_537, 1)):
        yield along_axis("top_k", DType.float32, label(sizes, "vocabulary"), sizes, data.TYPICAL, k=sizes[1])
    # With many long lines, a part of one has several tiles.
    yield along_axis("top_k", DType.bfloat16, "many-long-rows", (90, 9000, 1), data.TYPICAL, k=8000)
    # Among many lines, a selection may pay for a larger k.
    for lines, k in ((15, 2048), (16, 2048), (16, 2049)):
        yield along_axis("top_k", DType.bfloat16, label("many-lines", lines, k=k), (lines, 5243, 1), data.TYPICAL, k=k)
    # A scan may split a line from some length on.
    for dtype in (DType.int32, DType.float32):
        for sizes in ((2, 12_288, 1), (2, 12_289, 1), (100, 17_000, 1)):
            yield along_axis("cumulative_sum", dtype, label(sizes), sizes, data.TYPICAL)
    # More rows than a backend may have entries for in its list of work.
    yield along_axis("reduce_sum", DType.float32, "a-million-rows", (1_000_000, 1, 1), data.TYPICAL)
