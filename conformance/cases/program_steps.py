"""run_program on a backend that takes only some programs.

The other cases bundle many kinds and dtypes into each program, as each costs a compile. One step that a backend lacks
sends the whole bundle to the default. So these cases are made of what the backend declares.
"""

import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Final, TypeVar

from xnpy.conformance import data
from xnpy.conformance.case import Call, Case, NotOfferedError, label, scenario
from xnpy.conformance.cases import formulas
from xnpy.conformance.cases.choices import pairs
from xnpy.conformance.cases.formulas import Formula
from xnpy.conformance.cases.layouts import VIEWS, WRITABLE_VIEWS
from xnpy.conformance.cases.programs import program_call
from xnpy.conformance.data import Random
from xnpy.conformance.operands import Operands, draw
from xnpy.core.backend import Backend
from xnpy.core.definition import takes
from xnpy.core.dtypes import DType, bool_, float32, float64, int8, int16, int32, int64, uint8, uint16, uint32, uint64
from xnpy.core.programs.program import StepKind

Part = TypeVar("Part")

_EXACT: Final[tuple[StepKind, ...]] = ("eq", "ne", "lt", "le", "gt", "ge", "maximum", "minimum", "where")
_ARITHMETIC: Final[tuple[StepKind, ...]] = ("add", "sub", "mul", "div", "abs", "neg", "sign", "sqr")
_REDUCTIONS: Final[tuple[StepKind, ...]] = ("sum", "max", "min")
_DTYPES: Final = tuple(DType[name] for name in formulas.CAST_TO)
_CONTENTS: Final = ((data.EDGES, data.EDGES_SLOWLY), (data.BITS, data.TYPICAL), (data.TYPICAL,))
_SMALL_COUNTS: Final = (data.MIXED, data.integers(-3, 66))
_PARTS_IN_A_PROGRAM: Final = 12


def _taken_calls(
    backend: Backend[Any],
    parts: Sequence[Part],
    formula: Callable[[tuple[Part, ...]], Formula],
    contents: Sequence[Sequence[data.Data]] = _CONTENTS,
) -> Iterator[Call]:
    """Calls of a program of several `parts` if the backend takes it, or else of each single part that it takes."""

    def calls(chosen: Sequence[Part]) -> list[Call]:
        made = [program_call(formula(tuple(chosen)), "", (25, 40), values=values) for values in contents]
        return made if takes(backend, "run_program", made[0].options["plan"]) else []

    for start in range(0, len(parts), _PARTS_IN_A_PROGRAM):
        bundle = parts[start : start + _PARTS_IN_A_PROGRAM]
        yield from calls(bundle) or [case for part in bundle for case in calls([part])]


def _check_all(backend: Backend[Any], random: Random, calls: Sequence[Call]) -> None:
    if not calls:
        raise NotOfferedError("the backend's own run_program takes no such program")
    for case in calls:
        Operands(backend, case, draw(case, random)).check(case.describe())


def _declared_kinds(backend: Backend[Any], dtype: DType, random: Random) -> None:
    """Each kind of step that the backend declares, in a program that has no other kinds."""
    groups = [_EXACT if dtype is bool_ else _EXACT + _ARITHMETIC]
    if dtype.is_float:
        groups += [*(tuple(dict.fromkeys(each)) for each in formulas.FUNCTIONS.values()), _REDUCTIONS]
    formula, calls = functools.partial(formulas.apart, dtype), list[Call]()
    for kinds in groups:
        calls += _taken_calls(backend, [kind for kind in kinds if kind in backend.step_kinds], formula)
    _check_all(backend, random, calls)


def _kinds_of_no_op(dtype: DType) -> tuple[StepKind, ...]:
    return formulas.ONLY_STEPS_ON_FLOATS if dtype.is_float else formulas.ONLY_STEPS_ON_INTEGERS


def _declared_kinds_of_no_op(backend: Backend[Any], dtype: DType, random: Random) -> None:
    """Each declared kind of step that exists only in programs, also with small integers as its second operand."""
    kinds = [kind for kind in _kinds_of_no_op(dtype) if kind in backend.step_kinds]
    formula = functools.partial(formulas.apart, dtype)
    _check_all(backend, random, list(_taken_calls(backend, kinds, formula, (*_CONTENTS, _SMALL_COUNTS))))


def _declared_casts(backend: Backend[Any], dtype: DType, random: Random) -> None:
    """A store in each dtype that the backend declares, and a cast to each."""
    targets = [target for target in _DTYPES if target in backend.dtypes]
    stores = _taken_calls(backend, targets, lambda chosen: formulas.casts(dtype, chosen, False))
    steps = _taken_calls(backend, targets, lambda chosen: formulas.casts(dtype, chosen, True))
    _check_all(backend, random, [*stores, *steps])


def _fewest_kinds() -> Iterator[Call]:
    """Many layouts and rows with programs of one add or one sum, which even a backend with few kinds takes."""
    shapes = (67,), (5, 33), (3, 1, 4, 16), (2, 3, 2, 1, 2, 3, 2, 3), (300, 257)
    added, summed = (formulas.apart(float32, (kind,)) for kind in ("add", "sum"))
    for each in pairs(shape=shapes, dst=WRITABLE_VIEWS, x=(*VIEWS, "one")):
        shape, dst, x = each.values()
        yield program_call(added, label(dst=dst, x=x), shape, dst, x, "row")
    for kind in ("dense", "flipped", "transposed"):
        yield program_call(added, label("in-place", kind), (37, 65), kind, in_place={1: 0})
    for each in pairs(
        shape=((7, 1), (5, 33), (3, 4, 520), (2, 12_001)), dst=("dense", "per-row"), x=VIEWS, axes=(1, 2)
    ):
        shape, dst, x, row_axes = each.values()
        yield program_call(summed, label(dst=dst, x=x, row_axes=row_axes), shape, dst, x, row_axes=row_axes)
    yield program_call(summed, "in-place", (5, 300), in_place={1: 0})
    yield program_call(summed, "long-sum", (2, 200_000), values=(data.values(0.1),))


def cases() -> Iterator[Case]:
    for dtype in (bool_, uint8, int32, int64, float32, float64):
        yield scenario("run_program", dtype, _declared_kinds)
    for dtype in _DTYPES:
        yield scenario("run_program", dtype, _declared_casts)
    yield from _fewest_kinds()
    for dtype in (int8, int16, uint8, uint16, int32, uint32, int64, uint64, float32, float64):
        yield scenario("run_program", dtype, _declared_kinds_of_no_op)
    named = zip(("edges", "bits", "typical", "counts"), (*_CONTENTS, _SMALL_COUNTS), strict=True)
    for (name, values), dtype in itertools.product(named, (uint8, int64, float32, float64)):
        formula = formulas.apart(dtype, _kinds_of_no_op(dtype))
        yield program_call(formula, label("kinds-of-no-op", name), (25, 40), values=values)
