"""Options that are zero or tiny, on data that shows it if one is taken for unset, or raised to a floor."""

import dataclasses
import itertools
from collections.abc import Iterator

from xnpy.conformance import data
from xnpy.conformance.case import Buffer, Call, Case, call, label, ordered, out
from xnpy.conformance.cases import sampling
from xnpy.conformance.cases.attention import attend
from xnpy.conformance.cases.extended_attention import batched, packed, paged
from xnpy.conformance.cases.norms import row_op
from xnpy.core.dtypes import FLOATS, bfloat16, float16, float32, float64, int32


def _with_large_scores(case: Call) -> Call:
    """q and k are so large that scores are of a usual size after a scale of 1e-21."""
    arguments = (
        dataclasses.replace(each, data=data.normal(1e10)) if i in (1, 2) and isinstance(each, Buffer) else each
        for i, each in enumerate(case.arguments)
    )
    return dataclasses.replace(case, arguments=tuple(arguments))


def _attention() -> Iterator[Call]:
    for dtype, queries in itertools.product((float32, bfloat16), (1, 70)):
        sizes = (2, 2, 1, queries, 90, 64, 64)
        yield attend(dtype, sizes, scale=0.0)
        # A key that is hidden before the scale is applied gives 0 * -inf.
        yield attend(dtype, sizes, scale=0.0, causal=True, mask="bool", kv_len=int32)
        yield attend(dtype, sizes, scale=0.0, mask="additive")
        yield batched(dtype, sizes, 20, None, "own", scale=0.0)
        yield batched(dtype, sizes, None, 1.5, scale=0.0, causal=True)
        yield batched(dtype, sizes, None, 1e-30)
        yield from map(_with_large_scores, (attend(dtype, sizes, scale=1e-21), batched(dtype, sizes, 20, scale=1e-21)))
    for dtype, form in itertools.product((float32, bfloat16), (packed, paged)):
        yield form(dtype, "mixed", (2, 1, 64, 64), scale=0.0)


def _norms() -> Iterator[Call]:
    for dtype in ordered(FLOATS):
        # The squares are still normal numbers in the compute type.
        size = {float16: 2e-4, float64: 1e-100}.get(dtype, 1e-15)
        for cols, eps in (33, 0.0), (1024, 0.0), (256, size * size):
            name, values = label(cols, eps=f"{eps:g}"), data.normal(size)
            yield from (row_op(op, dtype, name, 3, cols, values, eps=eps) for op in ("rms_norm", "layer_norm"))
            result, x = out(dtype, 3 * cols), Buffer(dtype, 3 * cols, values)
            yield call(
                "add_rms_norm", dtype, name, result, result, x, x, Buffer(dtype, cols), rows=3, cols=cols, eps=eps
            )


def _others() -> Iterator[Call]:
    dst, x, edges = out(float32, 67), Buffer(float32, 67), Buffer(float32, 67, data.EDGES)
    for kind, parameter in ("elu", 0.0), ("elu", 1e-20), ("pow", 1e-20):
        options = {"kind": kind, "parameter": parameter, "count": 67}
        yield call("unary", float32, label(kind, parameter), dst, x, **options)
        yield call("inplace_unary", float32, label(kind, parameter), x, **options)
    # A scale of 0 still gives NaN for an infinity, so src must be read.
    for src, scale, add in (edges, 0.0, 1.0), (x, 1e-20, 0.0), (x, 0.0, 1e-20):
        yield call("scale_add", float32, label(scale=scale, add=add), dst, src, scale=scale, add=add, count=67)
    for lo, up in (-1.0, 0.0), (0.0, 1e-20):
        yield call("rand_uniform", float32, label(lo=lo, up=up), dst, count=67, lo=lo, up=up, seed=0)
    yield call("randn", float32, "std", dst, count=67, mean=0.0, std=1e-20, seed=0)
    yield sampling.draw(float32, "seed", (20, 9), data.normal(), seed=0)
    yield sampling.draw(float32, "temperature", (20, 9), data.normal(2e-20), temperature=1e-20)


def cases() -> Iterator[Case]:
    for family in (_attention, _norms, _others):
        yield from (case.prefixed("zero-or-tiny") for case in family())
