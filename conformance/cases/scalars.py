"""Numbers that are easily misspelled in generated source, or changed on their way to a kernel."""

import math
from collections.abc import Iterator, Sequence
from typing import Final

from xnpy.conformance.case import Buffer, Call, Case, call, label, ordered, out
from xnpy.conformance.cases import formulas
from xnpy.conformance.cases.fused_products import fused, product_call
from xnpy.conformance.cases.gemm import gemm_plan
from xnpy.conformance.cases.programs import planned, program_call
from xnpy.core.dtypes import INTEGERS, DType, Scalar, float32, float64
from xnpy.core.programs.plans import FusedProduct
from xnpy.core.programs.program import StepKind
from xnpy.core.scalars import largest, spacing

_DIGITS: Final = {
    float32: (1000 + 2**-14, -(1000 + 2**-14), 1 + 2**-23, 2.0**24, -(10 + 11 * 2**-20)),
    float64: (0.1 + 0.2, -(1 + 2**-52), 2.0**53, 1e23, -(0.1 + 0.2)),
}
"""Most of these need all 9 or 17 digits. The whole one is no valid float in C without its point."""


def _numbers(dtype: DType) -> dict[str, Sequence[Scalar]]:
    """Sets of five. The last of each is an operand, and mostly negative, as `x--1` does not compile."""
    if not dtype.is_float:
        low, high = dtype.integer_range[0], dtype.integer_range[-1]
        return {"extremes": (low, high, low + 1, high // 2 + 2, low or high)}
    most, least = largest(dtype), spacing(0.0, dtype)
    return {
        "not-finite": (math.nan, math.inf, -math.inf, 1.0, -math.inf),
        "nan": (1.0, 2.0, 3.0, 4.0, math.nan),
        "zeros": (-0.0, 0.0, least, -least, -0.0),
        "digits": _DIGITS[dtype],
        "extremes": (most, -most, least * 2 ** (dtype.precision - 1), 1e-30, -1e30),
    }


def _programs(dtype: DType, kind: StepKind) -> Iterator[Call]:
    for name, numbers in _numbers(dtype).items():
        yield program_call(formulas.scalars(dtype, kind)._replace(scalars=tuple(numbers)), label(kind, name), (67,))


def _products() -> Iterator[Call]:
    for name, numbers in _numbers(float32).items():
        formula = formulas.scalars(float32, "add")._replace(scalars=tuple(numbers))
        for rows in (1, 40):
            yield fused(label("after", name, rows), gemm_plan((1, rows, 24, 16)), formula)
        # The product reads the first number, so that one is harmless here.
        before = planned(formula._replace(scalars=(1.0, *numbers[:3], numbers[4])), (1, 16), ["dense"])
        product = gemm_plan((1, 1, 24, 16))
        after = planned(formulas.plain(float32), product.dst.shape, ["dense"])
        yield product_call(label("scalars", "before", name), FusedProduct(product, after, before))


def _ops(dtype: DType) -> Iterator[Call]:
    buffers = out(dtype, 67), Buffer(dtype, 67)
    if dtype.is_float:
        yield call("fill", dtype, "scalars,digits", buffers[0], value=_DIGITS[dtype][0], count=67)
    limits = (math.nan, math.inf, -math.inf) if dtype.is_float else (dtype.integer_range[0], dtype.integer_range[-1])
    for number in filter(None, limits):
        for scale, add in (number, 1), (1, number):
            name = label("scalars", scale=scale, add=add)
            yield call("scale_add", dtype, name, *buffers, scale=scale, add=add, count=67)


def cases() -> Iterator[Case]:
    yield from _programs(float32, "add")
    for dtype in (float32, float64, *ordered(INTEGERS)):
        yield from _programs(dtype, "sub")
        if dtype.itemsize >= 4:
            yield from _ops(dtype)
    yield from _products()
