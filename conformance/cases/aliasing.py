"""Arguments that share memory. Most cases are an op's own, with some buffers made into one."""

import dataclasses
import functools
import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from xnpy.conformance import data
from xnpy.conformance.case import Buffer, Call, Case, Same, Within, call, label, ordered, out
from xnpy.conformance.cases import formulas
from xnpy.conformance.cases.choices import MODEL_DTYPES, stable_hash
from xnpy.conformance.cases.layouts import binary_layouts, holding, view, where_layouts
from xnpy.conformance.cases.programs import planned
from xnpy.conformance.cases.typical import Typical
from xnpy.core.dtypes import FLOATS, Array, DType, bfloat16, bool_, float16, float32, int64
from xnpy.core.kinds import BINARY_KINDS, COMPARE_KINDS
from xnpy.core.layout import Layout
from xnpy.core.plans import Assembly, Attention, Gemm, RopeCache


def _with(case: Call, name: str, changed: dict[int, Buffer | Within]) -> Call:
    arguments = tuple(changed.get(index, each) for index, each in enumerate(case.arguments))
    return dataclasses.replace(case.prefixed(name), arguments=arguments, literal=None)


def _float_sources(case: Call) -> dict[int, Buffer]:
    """The sources of the call's own dtype, by position. Any finite values suit them, so they can share a buffer."""
    sources = enumerate(case.arguments[case.writes :], case.writes)
    return {index: each for index, each in sources if isinstance(each, Buffer) and each.dtype is case.dtype}


def _shared(case: Call, name: str, sources: dict[int, Buffer], gap: int = 0) -> Call:
    """The sources are one storage, or views of it that each start `gap` elements after the last."""
    (holder, first), *others = sources.items()
    count = max(each.count for each in sources.values()) + gap * len(others)
    views = {index: Within(holder, gap * turn) if gap else Same(holder) for turn, (index, _) in enumerate(others, 1)}
    return _with(case, name, {holder: Buffer(first.dtype, count, data.normal(), first.shift), **views})


def _side_by_side(case: Call, dst: Buffer, sources: dict[int, Buffer]) -> Call:
    """dst and then the sources fill one allocation, as the temporaries of a compiled function do."""
    parts = [dst, *sources.values()]

    def draw(random: data.Random, dtype: DType, count: int) -> Array:
        return np.concatenate([(each.data or data.TYPICAL).draw(random, dtype, each.count) for each in parts])

    *starts, total = itertools.accumulate(each.count for each in parts)
    views = {index: Within(0, start) for index, start in zip(sources, starts, strict=True)}
    return _with(case, "side-by-side", {0: Buffer(dst.dtype, total, data.Data("dst and the sources", draw)), **views})


def _in_place(case: Call) -> Iterator[Call]:
    """The in-place call with one storage object as both dst and src, since a backend may test them with `is`."""
    same = {i: Same(each.argument) for i, each in enumerate(case.arguments) if type(each) is Within and not each.offset}
    if same:
        yield _with(case, "same-object", dict(same))


def _of_typical(case: Call, variants: Sequence[Mapping[str, Any]]) -> Iterator[Call]:
    sources, dst = _float_sources(case), case.arguments[0]
    for pair in itertools.combinations(sources, 2):
        yield _shared(case, label("shared", pair), {index: sources[index] for index in pair})
    if len(sources) > 2:
        yield _shared(case, "shared", sources)
    if len(sources) > 1:
        yield _shared(case, "overlapping", sources, gap=16)
        yield _shared(case, "overlapping-backwards", dict(reversed(sources.items())), gap=16)
        for number, options in enumerate(variants):
            yield _shared(dataclasses.replace(case, options=options), label("shared", variant=number), sources)
    if sources and isinstance(dst, Buffer) and dst.dtype is case.dtype:
        yield _side_by_side(case, dst, sources)
    yield from _in_place(case)


def _of_ordinary(case: Call) -> Iterator[Call]:
    """A sample of the small calls, for their odd layouts and options."""
    if case.dtype in MODEL_DTYPES and not case.raises and 0 < case.size < 30_000:
        sources = _float_sources(case)
        if len(sources) > 1 and stable_hash(case.id) % 5 == 0:
            yield _shared(case, "shared", sources)
        if case.dtype is float32 or stable_hash(case.id) % 3 == 0:
            yield from _in_place(case)


def _views_of_a_square(side: int) -> dict[str, Layout]:
    kinds = ("dense", "transposed", "flipped", "offset", "repeat-first")
    return {kind: view((side, side), kind) for kind in kinds}


def _elementwise(dtype: DType) -> Iterator[Case]:
    """x - x is not 0, nor is x == x true, where x is NaN or the layouts differ."""
    views = _views_of_a_square(33)
    square, x = views["dense"], Buffer(dtype, 33 * 33 + 1, data.MIXED)
    kind: str
    for kind in BINARY_KINDS:
        yield call("binary", dtype, f"{kind},shared", out(dtype, 1025), x, Same(1), kind=kind, count=1025)
        yield call("binary", dtype, f"{kind},all-one", x, Same(0), Same(0), kind=kind, count=1025)
    for name, other in views.items():
        layouts = binary_layouts(square, square, other)
        for op, kinds, result in (("broadcast_binary", BINARY_KINDS, dtype), ("compare", COMPARE_KINDS, bool_)):
            for kind in kinds:
                yield call(
                    op, dtype, label(kind, "shared", name), out(result, square.size), x, Same(1), kind=kind, **layouts
                )
        layouts = where_layouts(square, square, square, other)
        buffers = out(dtype, square.size), holding(bool_, square), x, Same(2)
        yield call("where", dtype, label("shared", name), *buffers, **layouts)


def _products(dtype: DType) -> Iterator[Case]:
    """Only some products of a matrix with itself are symmetric."""
    for side, batch in ((7, 3), (72, 1)):
        views = {kind: view((batch, side, side), kind) for kind in _views_of_a_square(side)}
        x = Buffer(dtype, batch * side * side + 1)
        for (left, lhs), (right, rhs) in itertools.product(views.items(), repeat=2):
            if {left, right} & {"dense", "transposed"}:
                plan, name = Gemm(lhs, rhs), label("shared", (batch, side, side), lhs=left, rhs=right)
                yield call("gemm", dtype, name, out(dtype, plan.dst.size), x, Same(1), plan=plan)
    for m, n, k in ((1, 1, 300), (40, 40, 96), (130, 130, 33), (1, 40, 96), (24, 40, 96)):
        for start in (0, 5):
            # The first m rows of a matrix times n of its rows, transposed.
            rows = Layout((1, max(m, n) + 5, k))
            plan = Gemm(rows.narrow(1, 0, m), rows.narrow(1, start, n).permute((0, 2, 1)))
            name = label("shared-rows", (m, n, k), start=start)
            yield call("gemm", dtype, name, out(dtype, m * n), holding(dtype, rows), Same(1), plan=plan)


def _attention(dtype: DType) -> Iterator[Case]:
    for steps, queries, causal in itertools.product((9, 70), (1, None), (False, True)):
        projected = Layout((2, steps, 3 * 2, 64))
        q, k, v = (projected.narrow(2, 2 * part, 2).permute((0, 2, 1, 3)) for part in range(3))
        q = q.narrow(2, 0, queries or steps)
        # One projection for all three; keys that are the values too; and values that are the start of each key.
        for name, layouts in (("projection", (q, k, v)), ("keys", (q, k, k)), ("latent", (q, k, k.narrow(3, 0, 48)))):
            plan = Attention(*layouts, causal=causal)
            buffers = out(dtype, plan.dst.size), holding(dtype, projected, data.normal()), Same(1), Same(1), None, None
            yield call("attention", dtype, label(f"shared-{name}", q.shape, steps, causal=causal), *buffers, plan=plan)


def _parts(whole: Buffer, starts: list[int], as_slices: bool, position: int) -> list[Buffer | Within]:
    """The arguments from `position` on, as parts of `whole` at `starts`. The part at 0 owns the buffer."""
    holder = position + starts.index(0)
    return [whole if not start else Within(holder, start) if as_slices else Same(holder) for start in starts]


def _parts_of_a_projection(dtype: DType) -> Iterator[Case]:
    """Models put q, k and v, or the gate and its factor, in any order. They come as layouts, or as slices."""
    for steps, order, as_slices in itertools.product((1, 20), itertools.permutations(range(3)), (False, True)):
        projected, starts = Layout((1, steps, 3 * 2, 32)), [2 * 32 * part for part in order]
        first, name = projected.narrow(2, 0, 2).permute((0, 2, 1, 3)), label("shared-parts", order, steps, as_slices)
        layouts = [first if as_slices else first._shifted(start) for start in starts]
        parts = functools.partial(_parts, holding(dtype, projected, data.normal()), starts, as_slices)
        plan = Attention(*layouts)
        yield call("attention", dtype, name, out(dtype, plan.dst.size), *parts(1), None, None, plan=plan)
        cached = RopeCache(*layouts, capacity=steps + 3, table_rows=steps + 3)
        written = (out(dtype, each.size) for each in (cached.q, cached.k_cache, cached.v_cache))
        table = Buffer(dtype, cached.rope.table_size, data.uniform(-1, 1))
        yield call("rope_and_cache", dtype, name, *written, *parts(3), table, table, plan=cached, pos=2)
    for rows, kind in itertools.product((1, 9), ("silu", "gelu_tanh")):
        both, sizes = Buffer(dtype, rows * 192), {"rows": rows, "cols": 96, "gate_stride": 192, "up_stride": 192}
        for name, halves in (("gate-first", (both, Within(1, 96))), ("up-first", (Within(2, 96), both))):
            yield call(
                "gated_activation",
                dtype,
                label("shared", name, kind, rows),
                out(dtype, rows * 96),
                *halves,
                kind=kind,
                **sizes,
            )


def _products_of_frames(dtype: DType) -> Iterator[Case]:
    """The rows of one operand overlap, as the frames of a signal do."""
    for frames, others in ((4, 48), (40, 48), (40, 1)):
        signal, basis = Layout((1, frames, 400), (0, 160, 1)), Layout((1, others, 400))
        for side, (lhs, rhs) in (("lhs", (signal, basis)), ("rhs", (basis, signal))):
            plan, name = Gemm(lhs, rhs.permute((0, 2, 1))), label("overlapping-rows", side, frames, others)
            yield call(
                "gemm", dtype, name, out(dtype, plan.dst.size), holding(dtype, lhs), holding(dtype, rhs), plan=plan
            )


def _keys_beside_values(dtype: DType) -> Iterator[Case]:
    """Each row of one cache holds a key and then a narrower value, or they overlap at its end."""
    cache = Layout((1, 2, 40, 160))
    for queries, (key_width, start) in itertools.product((1, 20), ((96, 96), (160, 96))):
        q = Layout((1, 4, queries, key_width))
        plan = Attention(q, cache.narrow(3, 0, key_width), cache.narrow(3, start, 64))
        sources = holding(dtype, q, data.normal()), holding(dtype, cache, data.normal()), Same(2), None, None
        name = label("shared-rows", queries, key_width)
        yield call("attention", dtype, name, out(dtype, plan.dst.size), *sources, plan=plan)


def _parts_of_one_source(dtype: DType) -> Iterator[Case]:
    """`assemble` reorders the parts of one source, as a roll does, or a rotation that swaps two halves."""
    for rows, order, as_slices in itertools.product((1, 5), ((1, 0), *itertools.permutations(range(3))), (False, True)):
        whole, starts = Layout((rows, len(order) * 32)), [32 * part for part in order]
        layouts = [whole.narrow(1, 0 if as_slices else start, 32) for start in starts]
        plan = Assembly(whole, [((0, 32 * place), layout) for place, layout in enumerate(layouts)])
        name = label("shared-parts", order, rows, as_slices)
        sources = _parts(holding(dtype, whole), starts, as_slices, 1)
        yield call("assemble", dtype, name, out(dtype, whole.size), *sources, plan=plan)


def _all_one(dtype: DType) -> Iterator[Case]:
    """A destination that is two of the sources as well."""
    x, square = Buffer(dtype, 9 * 72), Layout((9, 72))
    norm = out(dtype, x.count), x, Same(1), Same(1), Buffer(dtype, 72)
    yield call("add_rms_norm", dtype, "all-one", *norm, rows=9, cols=72, eps=1e-5)
    layouts = binary_layouts(square, square, square)
    yield call("broadcast_binary", dtype, "all-one", x, Same(0), Same(0), kind="mul", **layouts)
    if dtype in (float32, bfloat16):
        plan = planned(formulas.bias(dtype), square.shape, ["dense"])
        yield call("run_program", dtype, "all-one", x, Same(0), Same(0), plan=plan)


def _integers_and_flags() -> Iterator[Case]:
    ids, sizes = Buffer(int64, 300, data.integers(-300, 299)), {"outer": 1, "dim": 300, "inner": 1, "id_count": 300}
    for op in ("gather", "index_select"):
        yield call(op, int64, "shared-ids", out(int64, 300), ids, Same(1), **sizes)
    for op in ("scatter_set", "scatter_add", "index_add"):
        yield call(op, int64, "shared-ids", Buffer(int64, 300), ids, Same(1), **sizes)
    square, turned, *_ = _views_of_a_square(33).values()
    layouts = where_layouts(square, square, turned, square)
    yield call(
        "where", bool_, "shared-condition", out(bool_, square.size), holding(bool_, square), Same(1), Same(1), **layouts
    )


def cases(typical: Sequence[Typical], ordinary: Sequence[Case]) -> Iterator[Case]:
    for case, variants in typical:
        yield from _of_typical(case, variants)
    for other in ordinary:
        if isinstance(other, Call):
            yield from _of_ordinary(other)
    for dtype in (int64, float16, bfloat16, float32):
        yield from _elementwise(dtype)
    for dtype in ordered(FLOATS):
        yield from _products(dtype)
        yield from _attention(dtype)
        yield from _parts_of_a_projection(dtype)
        yield from _all_one(dtype)
    yield from _integers_and_flags()
    for dtype in (float32, bfloat16):
        yield from _keys_beside_values(dtype)
        yield from _parts_of_one_source(dtype)
    for dtype in ordered(FLOATS):
        yield from _products_of_frames(dtype)
