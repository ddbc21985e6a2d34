"""Sizes past 65,535, which is all that the second and third axes of a GPU's grid hold. The other sizes are tiny.

The families have such cases for their most usual axes. These are for the rest.
"""

import itertools
from collections.abc import Iterator
from typing import Any, Final

import numpy as np

from xnpy.conformance import data
from xnpy.conformance.case import Buffer, Call, Case, NotOfferedError, call, label, out, scenario
from xnpy.conformance.cases import formulas, sampling
from xnpy.conformance.cases.attention import attend
from xnpy.conformance.cases.convolution import convolve
from xnpy.conformance.cases.experts import routed
from xnpy.conformance.cases.extended_attention import batched
from xnpy.conformance.cases.fused import rope_and_cache
from xnpy.conformance.cases.fused_products import conv_plan, following, fused, product_call
from xnpy.conformance.cases.gemm import gemm_plan, product
from xnpy.conformance.cases.indexing import indexed
from xnpy.conformance.cases.layouts import holding, view
from xnpy.conformance.cases.programs import planned, program_call
from xnpy.conformance.cases.quantized import packed_product
from xnpy.conformance.cases.reductions import along_axis
from xnpy.conformance.cases.resampling import resample
from xnpy.conformance.cases.rope import rotation
from xnpy.conformance.cases.scaled import scaled_product
from xnpy.conformance.cases.strided_indexing import indexing_plan, strided_call
from xnpy.conformance.data import TYPICAL, Random
from xnpy.conformance.operands import Operands, draw, require_close
from xnpy.conformance.origins import origin
from xnpy.conformance.tolerance import Expected, widen
from xnpy.core.backend import Backend
from xnpy.core.definition import takes
from xnpy.core.dtypes import DType, bfloat16, float32, int8, int64
from xnpy.core.layout import Layout
from xnpy.core.plans import Assembly, ExtendedAttention

_MANY: Final = 65_601


def _programs() -> Iterator[Call]:
    """Each has one add or one sum, which even a backend with few kinds takes."""
    added, summed = (formulas.apart(float32, (kind,)) for kind in ("add", "sum"))
    yield program_call(added, "add", (_MANY, 2), "dense", "dense", "row")
    yield program_call(added, "add", (_MANY, 2, 2), "dense", "transposed", "row")
    yield program_call(summed, "sum", (_MANY, 2), "dense", "dense", "one")
    yield program_call(summed, "sum", (257, 256, 2), "per-row", "transposed", "one")
    yield program_call(summed, "sum,columns", (_MANY, 2), "per-row", "columns", "one")
    bias = formulas.bias(float32)
    for sizes in (_MANY, 1, 1, 2), (1, _MANY, 2, 2), (1, 1, _MANY, 2):
        yield fused(label(sizes), gemm_plan(sizes), bias)
    yield fused(
        "images", conv_plan("dense", "dense", channels=(1, 1, 1), size=(1, 2), kernel=(1, 2), batch=_MANY), bias
    )
    yield product_call("rows-before", following(planned(summed, (_MANY, 2), ["dense", "dense", "one"])))


def _attention() -> Iterator[Call]:
    for dtype, sizes in (
        (float32, (_MANY, 1, 1, 1, 2, 2, 1)), (float32, (4100, 16, 2, 2, 2, 2, 1)),
        (bfloat16, (4100, 16, 2, 1, 2, 8, 8)),
    ):  # fmt: skip
        yield attend(dtype, sizes, causal=True)
        yield batched(dtype, sizes, None, 1.5)
    for op in ("rope", "rope_i"):
        yield rotation(op, float32, (1, 1, _MANY, 2), pos="five", tables="shared", place="aligned")
    yield rope_and_cache(float32, "steps", (1, 1, 1, _MANY, 2, 1), 5, "dense", False, "shared")


def _products() -> Iterator[Call]:
    yield product(float32, (1, _MANY, 2, 2), "dense", "transposed")
    for sizes in (_MANY, 2, 2), (2, _MANY, 2):
        yield scaled_product(float32, int8, sizes, "rows")
    yield packed_product("q8_0", float32, "{}", (_MANY, 1, 32), TYPICAL)
    yield routed(float32, (_MANY, 1, 3, 2, 2))
    for op in ("conv2d", "conv_transpose2d"):
        yield convolve(op, float32, "images", channels=(1, 1, 1), size=(1, 2), kernel=(1, 2), batch=_MANY)
        yield convolve(op, float32, "channels", channels=(1, _MANY, 1), size=(1, 2), kernel=(1, 2), batch=1)


def _along_an_axis() -> Iterator[Call]:
    options: dict[str, dict[str, Any]] = {
        "reduce": {"kind": "sum"}, "arg_reduce": {"kind": "max"}, "reduce_mean": {}, "reduce_prod": {},
        "cumulative_sum": {}, "cumulative_prod": {}, "sort": {}, "top_k": {"k": 1},
    }  # fmt: skip
    for op, sizes in itertools.product(options, ((_MANY, 2, 1), (1, 2, _MANY))):
        yield along_axis(op, float32, label(sizes), sizes, TYPICAL, **options[op])
    for op in ("gather", "index_select", "scatter_set", "scatter_add", "index_add"):
        yield indexed(op, float32, "inner", (1, 2, _MANY, 1), int64, data.integers(-2, 1))
    for kind in ("gather", "set", "add"):
        yield strided_call(kind, float32, "lines", indexing_plan((_MANY, 2), 1, 1, "transposed", "dense", "dense"))
    yield resample(float32, float32, (1, 2, _MANY, 1, 2))


def _copies() -> Iterator[Call]:
    x, flat = Buffer(float32, _MANY), out(float32, 4 * _MANY)
    yield call("inplace_unary", float32, "floor", x, kind="floor", count=_MANY)
    yield call("bin_assign", float32, "add", x, x, kind="add", count=_MANY)
    for shape in (_MANY, 2), (_MANY, 2, 2):
        dst, src, name = Layout(shape), view(shape, "transposed"), label(shape)
        buffers, last = (flat, holding(float32, src)), len(shape) - 1
        yield call("copy_strided", float32, name, *buffers, dst_layout=dst, src_layout=src)
        yield call("transpose", float32, name, *buffers, shape=shape, first_axis=last - 1, second_axis=last)
    part = Layout((_MANY, 2))
    plan = Assembly(Layout((_MANY, 4)), [((0, 0), part), ((0, 2), part)])
    yield call("assemble", float32, "rows", flat, *[holding(float32, part)] * 2, plan=plan)


# The defaults and the reference take sequences and sampled rows one at a time, which for so many would take seconds.
# So the two scenarios below are only for a backend's own code, and have results that are known without a formula.


def _results(backend: Backend[Any], case: Call, random: Random) -> Operands:
    operands = Operands(backend, case, draw(case, random))
    operands.call()
    operands.read_back()
    return operands


def _declared_sequences_past_the_grid(backend: Backend[Any], dtype: DType, random: Random) -> None:
    """Each of 65,601 packed or paged sequences has one query and one key, so its result is that key's value."""
    tokens, batch, pages = Layout((1, 1, _MANY, 8)), Layout((_MANY, 1, 1, 8)), Layout((7, 1, 16, 8))
    starts, ones = Buffer(int64, _MANY + 1, data.ARANGE), Buffer(int64, _MANY, data.values(1))
    table, each = Buffer(int64, _MANY, data.computed("i % 7", lambda i: i % 7)), np.arange(_MANY)
    forms = (
        (ExtendedAttention(tokens, tokens, tokens, packed_sequences=_MANY), (None, None, starts, starts, None), each),
        (ExtendedAttention(batch, pages, pages, most_pages=1), (ones, None, None, None, table), each % 7 * 16),
    )
    if not (taken := [form for form in forms if takes(backend, "extended_attention", form[0])]):
        raise NotOfferedError("the backend's own extended_attention takes no packed or paged sequences")
    for plan, further, keys in taken:
        sources = (holding(dtype, layout, data.normal()) for layout in (plan.q, plan.k, plan.v))
        case = call("extended_attention", dtype, "", out(dtype, plan.dst.size), *sources, None, *further, plan=plan)
        placed = _results(backend, case, random).placed
        values = widen(placed[3].values).reshape(-1, 8)[keys].ravel()
        require_close(placed[0].values, Expected(values, np.abs(values) / 64), dtype, f"with {plan}: ")


def _declared_rows_past_the_grid(backend: Backend[Any], dtype: DType, random: Random) -> None:
    """Each of 65,601 rows has one logit above -inf, so that token must be drawn."""
    if origin(backend, "sample") != "own":
        raise NotOfferedError("the backend has no sample of its own")
    winners = random.integers(0, 3, _MANY)
    logits = data.computed("one finite in each row", lambda i: np.where(i % 3 == winners[i // 3], 1.0, -np.inf))
    for options in {"temperature": 0.0}, {}, {"top_k": 2, "top_p": 0.9}:
        placed = _results(backend, sampling.draw(dtype, "", (_MANY, 3), logits, 0, **options), random).placed
        require_close(placed[0].values, Expected(winners), int64, f"with {options}: ")


def cases() -> Iterator[Case]:
    for family in (_programs, _attention, _products, _along_an_axis, _copies):
        yield from (case.prefixed("past-the-grid") for case in family())
    for dtype in (float32, bfloat16):
        yield scenario("extended_attention", dtype, _declared_sequences_past_the_grid)
    yield scenario("sample", float32, _declared_rows_past_the_grid)
