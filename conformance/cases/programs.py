"""run_program: a few programs on many shapes and layouts."""

import dataclasses
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from xnpy.conformance import data
from xnpy.conformance.case import Buffer, Call, Case, Within, call, label, require, scenario
from xnpy.conformance.cases import formulas
from xnpy.conformance.cases.choices import pairs
from xnpy.conformance.cases.draws import Draws
from xnpy.conformance.cases.formulas import Formula
from xnpy.conformance.cases.layouts import COUNTS, LONG, VIEWS, WRITABLE_VIEWS, holding, view
from xnpy.core.backend import Backend
from xnpy.core.dtypes import DType, bfloat16, bool_, float16, float32, float64, int64
from xnpy.core.layout import Layout, Shape
from xnpy.core.programs.plans import FusedProduct, ProgramPlan

_SHAPES = ((), (0, 5), (67,), (5, 33), (3, 1, 4, 16), (2, 24, 5, 8), (2, 3, 2, 1, 2, 3, 2, 3))
_ROWS = (
    (0, 5), (1, 1), (3, 2), (5, 33), (33, 128), (1, 576), (300, 64), (3, 1025), (9, 4096), (2, 12_001), (1, 200_000),
    (70_001, 2),
)  # fmt: skip
_SPECIALS = data.sprinkled(data.TYPICAL, 0.01, math.nan, math.inf, -math.inf, 0.0, -0.0)
_HIDING = data.computed("rows of 40 that are hidden whole, in part or not at all", lambda i: i % 40 < i // 40 * 7)


def placed(shape: Shape, kind: str, row_axes: int = 1) -> Layout:
    """One of the `VIEWS`, or a layout that programs often meet."""
    outer = len(shape) - row_axes
    if kind == "channels-last" and len(shape) > 2:
        return Layout((shape[0], *shape[2:], shape[1])).permute((0, len(shape) - 1, *range(1, len(shape) - 1)))
    if kind == "columns":
        return Layout((*shape[outer:], *shape[:outer])).permute((*range(row_axes, len(shape)), *range(row_axes)))
    small = {
        "one": (), "row": shape[outer:], "per-row": (*shape[:outer], *[1] * row_axes),
        "per-channel": (*shape[1:2], *[1] * (len(shape) - 2)),
    }  # fmt: skip
    return Layout(small[kind]) if kind in small else view(shape, "dense" if kind == "channels-last" else kind)


def planned(formula: Formula, shape: Shape, views: Sequence[str | Layout], row_axes: int = 1) -> ProgramPlan:
    """`views` are those of the destinations, then of the sources. The last one also stands for any that are missing."""
    program = formula.program
    views = [*views, *[views[-1]] * (len(program.destinations) + len(program.sources) - len(views))]
    layouts = [each if isinstance(each, Layout) else placed(shape, each, row_axes) for each in views]
    scalars = formulas.with_row_length(formula, math.prod(shape[len(shape) - row_axes :]))
    return ProgramPlan(program, shape, layouts, scalars, row_axes=row_axes * program.has_reductions)


def buffers_for(
    plan: ProgramPlan | FusedProduct, values: Sequence[data.Data], in_place: dict[int, int]
) -> list[Buffer | Within]:
    """`values` are for the sources, and the last for any further ones. `in_place` maps sources to destinations."""
    buffers: list[Buffer | Within] = []
    for i, (dtype, layout) in enumerate(zip(plan.dtypes, plan.layouts, strict=True)):
        source = i if i >= plan.writes else next((key for key, dst in in_place.items() if dst == i), None)
        contents = None if source is None else values[min(source - plan.writes, len(values) - 1)]
        if contents and dtype is bool_ and contents not in (data.EDGES, data.EDGES_SLOWLY, _HIDING):
            contents = data.integers(0, 1)
        buffers.append(Within(in_place[i]) if i in in_place else holding(dtype, layout, contents))
    return buffers


def program_call(
    formula: Formula,
    name: str,
    shape: Shape,
    *views: str | Layout,
    values: Sequence[data.Data] = (data.TYPICAL,),
    row_axes: int = 1,
    in_place: dict[int, int] | None = None,
) -> Call:
    plan = planned(formula, shape, views or ("dense",), row_axes)
    buffers = buffers_for(plan, values, in_place or {})
    return call("run_program", formula.dtype, label(formula.name, *[name] * bool(name), shape), *buffers, plan=plan)


def _misaligned(case: Call, *shifts: int) -> Call:
    """The buffers themselves start off a vector's boundary, which no layout shows."""
    arguments = [
        dataclasses.replace(each, shift=shifts[i % len(shifts)]) if isinstance(each, Buffer) else each
        for i, each in enumerate(case.arguments)
    ]
    return dataclasses.replace(case, id=f"{case.id},{label(shifts=shifts)}", arguments=tuple(arguments))


def _steps() -> Iterator[Case]:
    for dtype in DType:
        yield program_call(formulas.arithmetic(dtype), "edges", (1000,), values=(data.EDGES, data.EDGES_SLOWLY))
        yield program_call(formulas.arithmetic(dtype), "typical", (2049,))
    everything = {"bits": data.BITS, "edges": data.EDGES, "typical": data.TYPICAL}
    for name, values in everything.items():
        for dtype, group in itertools.product((float32, float64), formulas.FUNCTIONS):
            yield program_call(formulas.functions(dtype, group), label(group, name), (2049,), values=(values,))
        for formula in (formulas.stores(float64), formulas.stores(int64), formulas.round_trips(float32)):
            yield program_call(formula, name, (2049,), values=(values,))
    yield program_call(formulas.functions(bfloat16, "activations"), "activations,bits", (65536,), values=(data.BITS,))
    near_ties = data.computed("beside the ties of narrow floats", lambda i: 1 + i // 3 / 2048 + (i % 3 - 1) * 2.0**-40)
    yield program_call(formulas.stores(float64), "near-ties", (2049,), values=(near_ties,))
    for seed, dtype in enumerate((float32, bfloat16, float16)):
        for name, values in (("typical", data.TYPICAL), ("specials", _SPECIALS)):
            yield program_call(formulas.seeded(dtype, seed), label(seed, name), (37, 65), values=(values,))
    for kind in ("dense", "padded"):
        yield program_call(formulas.constant(float32), kind, (5, 33), kind)


def _layouts(formula: Formula) -> Iterator[Case]:
    """`formula` is a `chain`, whose buffers are two destinations, x, y, a condition and z."""
    sources = (*VIEWS, "channels-last", "one", "per-channel")
    for turn, each in enumerate(pairs(shape=_SHAPES, dst=(*WRITABLE_VIEWS, "channels-last"), x=sources)):
        if turn % 2 == formula.dtype.is_half:
            shape, dst, x = each.values()
            y = sources[turn // 2 % len(sources)]
            yield program_call(formula, label(dst=dst, x=x, y=y), shape, dst, dst, x, y, x, dst, values=(data.MIXED,))
    for count in (*COUNTS, LONG):
        yield program_call(formula, "dense", (count,))
    for shifts in ((1,), (0, 0, 3), (1, 2, 3, 0)):
        yield _misaligned(program_call(formula, "dense", (1025,)), *shifts)
        yield _misaligned(program_call(formula, "row", (9, 64), "dense", "dense", "dense", "row", "dense"), *shifts)
    for shape, dst, x, y in (
        ((70_001, 3), "dense", "dense", "row"), ((65, 1027), "dense", "transposed", "per-row"),
        ((130, 512), "transposed", "dense", "row"), ((3, 40, 28, 28), "dense", "dense", "per-channel"),
        ((3, 40, 28, 28), "channels-last", "channels-last", "per-channel"),
        ((3, 40, 27, 29), "channels-last", "dense", "per-channel"), ((3, 3, 96, 97), "dense", "channels-last", "one"),
    ):  # fmt: skip
        yield program_call(formula, label("large", dst=dst, x=x, y=y), shape, dst, dst, x, y, x)
    for kind in ("dense", "padded", "flipped", "transposed"):
        # The first store overwrites z before the program loads it.
        yield program_call(formula, label("in-place", kind), (37, 65), kind, in_place={5: 0, 3: 1})


def _rows() -> Iterator[Case]:
    shape: Shape
    norms = [formulas.layer_norm(dtype) for dtype in (float32, float16, float64)]
    for turn, shape in enumerate(_ROWS):
        yield program_call(norms[turn % 3], "", shape, "dense", "dense", "row")
        yield program_call(formulas.masked_softmax((float32, bfloat16)[turn % 2]), "", shape)
        yield program_call(formulas.statistics(float32), "", shape, "per-row", "per-row", "per-row", "dense")
        yield program_call(formulas.add_rms_norm(bfloat16), "in-place", shape, *["dense"] * 4, "row", in_place={2: 1})
    for shape, row_axes in (((7, 37), 1), ((3, 4, 520), 1), ((2, 3, 5, 24), 2), ((3, 4, 9, 7), 3), ((6, 50), 2)):
        for turn, kind in enumerate((*VIEWS[1:], "columns", "channels-last")):
            dst, name = kind if "repeat" not in kind else "dense", label(kind, row_axes=row_axes)
            if (turn + len(shape) + row_axes) % 2:
                yield program_call(norms[0], name, shape, dst, kind, "per-channel", "row", row_axes=row_axes)
            else:
                small = view(placed(shape, "per-row", row_axes).shape, dst if dst in VIEWS else "dense")
                yield program_call(formulas.statistics(float32), name, shape, *[small] * 3, kind, row_axes=row_axes)
    softmax = formulas.masked_softmax(float32)
    for shape in ((300, 70), (3, 9001), (5000, 3)):
        yield program_call(softmax, "columns", shape, "columns")
        yield program_call(softmax, "in-place", shape, in_place={1: 0})
    yield program_call(formulas.statistics(float32), "whole", (7, 37), "dense", "per-row", "transposed", "dense")
    yield program_call(norms[0], "first-of-each-row", (7, 37), "per-row", "dense", "row")
    yield program_call(norms[0], "groups", (2, 4, 8, 30, 30), "dense", "dense", Layout((4, 8, 1, 1)), row_axes=3)
    yield program_call(
        norms[0], "far-from-zero", (4, 300), "dense", "dense", "row", values=(data.normal(1, 300), data.TYPICAL)
    )
    for rows in (31, 32):
        # With enough long rows, a backend may give each to one thread.
        yield program_call(norms[0], "long-rows", (rows, 33_000), "dense", "dense", "row")
    for shifts in ((1,), (0, 3, 1)):
        yield _misaligned(program_call(norms[1], "", (5, 256), "dense", "dense", "row"), *shifts)
    for dtype in (float32, bfloat16):
        yield program_call(formulas.masked_softmax(dtype), "hidden", (8, 40), values=(data.normal(30.0), _HIDING))
    reduced = "per-row", "per-row", "per-row", "dense"
    for name, shape, values in (
        ("specials", (60, 70), _SPECIALS), ("negative", (5, 37), data.uniform(-9, -1)),
        ("positive", (2, 200_000), data.values(0.1)),
    ):  # fmt: skip
        yield program_call(formulas.statistics(float32), name, shape, *reduced, values=(values,))
    for shape in ((5, 33), (2, 3000)):
        yield program_call(formulas.at_the_limits(float32), "", shape)


def _interleaved_destinations(backend: Backend[Any], dtype: DType, random: data.Random) -> None:
    """Two results share a buffer: as the halves of each row, and as its even and odd elements."""
    for rows, cols in ((3, 5), (70, 64)):
        x = random.integers(-9, 9, (rows, cols)).astype(dtype.numpy)
        source, keep = backend.from_numpy(x), backend.cst(bool_, value=True, count=x.size)
        for axis, strides, gap in ((1, (2 * cols, 1), cols), (2, (2 * cols, 2), 1)):
            both = backend.alloc_uninit(dtype, count=2 * x.size)
            layouts = [Layout(x.shape, strides, offset) for offset in (0, gap)]
            plan = planned(formulas.chain(dtype), x.shape, [*layouts, "dense"])
            backend.run_program(both, both, source, source, keep, source, plan=plan)
            wanted = np.stack([x * x + 0.5, x * x + 0.5 - x], axis).ravel()
            require(np.array_equal(backend.to_numpy(both), wanted), f"wrong results with {layouts}")


def _refusals() -> Iterator[Case]:
    def refused(name: str, case: Call, *arguments: Any, raises: type[Exception] = ValueError) -> Call:
        return call(
            "run_program", float32, f"refuses-{name}", *arguments or case.arguments, **case.options, raises=raises
        )

    chain, shape = formulas.chain(float32), (6, 6)
    good = program_call(chain, "", shape)
    yield refused("too-few-buffers", good, *good.arguments[:-1], raises=TypeError)
    yield refused("too-many-buffers", good, *good.arguments, good.arguments[-1], raises=TypeError)
    yield refused("one-destination-twice", good, good.arguments[0], Within(0), *good.arguments[2:])
    yield refused("dst-that-overlaps-itself", program_call(chain, "", shape, "dense", "repeat-first", "dense"))
    yield refused(
        "layout-before-the-buffer", program_call(chain, "", shape, "dense", "dense", Layout(shape, (-6, 1), 7))
    )
    transposed = program_call(chain, "", shape, "dense", "dense", "transposed", "dense", in_place={2: 0})
    yield refused("in-place-with-another-layout", transposed)
    per_row = program_call(formulas.statistics(float32), "", shape, "per-row", in_place={3: 0})
    yield refused("per-row-dst-that-is-a-source", per_row)


def _drawn() -> Iterator[Case]:
    """Rows of several axes that do not merge, and any mix of whole destinations and those with a value for each row."""
    listed = (
        formulas.chain(float32), formulas.layer_norm(float32), formulas.statistics(float32),
        formulas.masked_softmax(float32), formulas.nearly_norms(bfloat16),
    )  # fmt: skip
    for number in range(160):
        draws = Draws("program", number)
        formula = draws.one_of(*listed) if number % 2 else formulas.drawn_rows(float32, number // 2 % 3)
        shape = [draws.one_of(1, 2, 3, 4, 7) for _ in range(draws.one_of(1, 2, 3, 3, 4))]
        shape[draws.one_of(*range(len(shape)))] = draws.one_of(2, 5, 19, 70, 70, 300 if len(shape) < 4 else 9)
        row_axes, program = draws.one_of(*range(1, len(shape) + 1)), formula.program
        whole, per_row = tuple(shape), (*shape[:-row_axes], *[1] * row_axes)
        views = [
            draws.layout(per_row if program.has_reductions and draws.one_in(3) else whole) for _ in program.destinations
        ]
        views += [draws.layout(per_row if draws.one_in(5) else whole) for _ in program.sources]
        yield program_call(formula, label("drawn", number), whole, *views, row_axes=row_axes)


def _rows_with_gaps() -> Iterator[Case]:
    """Rows of two axes that do not merge, so that a row may take several passes. Two more axes count the rows."""
    for number in range(24):
        draws = Draws("rows with gaps", number)
        formula = draws.one_of(formulas.masked_softmax, formulas.layer_norm)(float32)
        shape = draws.one_of(3, 17, 190), draws.one_of(1, 2, 9), draws.one_of(2, 6), draws.one_of(2, 11)
        gaps = Layout((*shape[:2], shape[2] + 1, shape[3] + 1)).narrow(2, 0, shape[2]).narrow(3, 0, shape[3])
        views = draws.layout(shape), draws.layout(shape), gaps
        yield program_call(formula, label("gaps", number), shape, *views, row_axes=2)


def _corners() -> Iterator[Case]:
    for odd_one, (kind, others) in itertools.product(range(4), (("dense", "per-row"), ("per-row", "dense"))):
        views = [kind if i == odd_one else others for i in range(5)]
        yield program_call(formulas.reused(float32), label(odd_one, kind), (5, 33), *views, "dense")
    yield program_call(formulas.nearly_norms(bfloat16), "columns", (19, 33), *["per-row"] * 7, "columns", "one")
    yield program_call(formulas.layer_norm(float32), "stepped", (4000, 19), "dense", "stepped", "row")
    # Every tile must find the plan's numbers as they are, to the last bit.
    yield program_call(formulas.arithmetic(int64), "many-tiles", (20_001,))
    # Each source may need a copy in a backend's working memory: of a tile, of many short rows, or of one long row.
    yield program_call(formulas.many_sources(float64, False), "turned", (130, 140), "dense", "transposed")
    yield program_call(formulas.masked_softmax(float32), "columns", (128, 5000), "columns")
    yield program_call(formulas.masked_softmax(float32), "padded", (800, 800), "padded", row_axes=2)
    stepped_columns = Layout((1024, 64), (2, 2048))
    yield program_call(formulas.many_sources(float64, True), "columns", (1024, 64), "per-row", stepped_columns)
    yield program_call(formulas.many_sources(float64, True), "one-row", (1, 30_000), "per-row", "stepped")
    sources: list[str | Layout] = ["one"] * 9
    sources.append(Layout((60_000,), (2,)))
    yield program_call(formulas.many_sources(float64, True), "long-rows", (32, 60_000), "per-row", *sources)
    # A backend may write a result that is too large for the cache with streaming stores, which must be aligned.
    yield program_call(formulas.bias_residual(float64), "past-the-cache", (2049, 1025), "offset", "per-row", "row")
    yield from _rows_with_gaps()
    yield from _drawn()
    # Reductions down columns that are just more than a usual strip, with few lines and with very many.
    for shape in ((1025, 2), (2050, 3), (1025, 9), (2048, 520)):
        yield program_call(formulas.statistics(float32), "columns", shape, *["per-row"] * 3, "columns")
    # More rows than working memory could hold the temporaries of; and lines that overlap, which are no single run.
    yield program_call(formulas.masked_softmax(float32), "", (700, 1024))
    overlapping = Layout((3, 5, 40), (50, 1, 1))
    yield program_call(formulas.statistics(float32), "sliding", (3, 5, 40), *["per-row"] * 3, overlapping, row_axes=2)
    # Many strided sources whose innermost axis is short, so that a tile may take all of it.
    sliding = Layout((100_000, 5), (3, 1))
    yield program_call(formulas.many_sources(float64, False), "short-lines", sliding.shape, "dense", sliding)


def cases() -> Iterator[Case]:
    yield from _steps()
    for dtype in (float32, bfloat16):
        yield from _layouts(formulas.chain(dtype))
    yield from _rows()
    yield scenario("run_program", float32, _interleaved_destinations)
    yield from _refusals()
    yield from _corners()
