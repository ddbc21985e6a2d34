"""Plans that differ in one detail, which the key of a cache of kernels or launches may lack.

Each program has few kinds and is on float32, so that it reaches a backend that takes little else.
"""

import dataclasses
from collections.abc import Iterator, Sequence
from typing import Any, Final

from xnpy.conformance.case import Buffer, Call, Case, call, label, story
from xnpy.conformance.cases import formulas
from xnpy.conformance.cases.formulas import Formula
from xnpy.conformance.cases.fused_products import conv_plan, following, product_call
from xnpy.conformance.cases.gemm import gemm_plan
from xnpy.conformance.cases.programs import buffers_for, planned
from xnpy.conformance.data import TYPICAL, Random
from xnpy.conformance.operands import Operands, draw
from xnpy.core.backend import Backend
from xnpy.core.dtypes import float32
from xnpy.core.layout import Layout
from xnpy.core.plans import Conv, ConvTranspose, Gemm
from xnpy.core.programs.plans import FusedProduct, ProgramPlan
from xnpy.core.programs.program import Program, Step

_SHAPE: Final = (3, 8, 8)
_ROOM: Final = 600
"""The length of every buffer, which is enough for each twin's layout."""
_VIEWS: Final = ("offset", "padded", "transposed", "flipped")
_SUMS: Final = formulas.two_sums(float32)


def _twins(backend: Backend[Any], case: Call, random: Random, twins: Sequence[ProgramPlan | FusedProduct]) -> None:
    """The call takes turns, on the same buffers, with others whose plans differ from its own in one detail."""
    operands = Operands(backend, case, draw(case, random))
    operands.check("in the first call")
    for plan in twins:
        operands.check(f"with {plan}", options={"plan": plan})
        operands.check(f"with the first plan again, after {plan}")


def _story(name: str, first: ProgramPlan | FusedProduct, *twins: ProgramPlan | FusedProduct) -> Case:
    if isinstance(first, FusedProduct):
        case = product_call(name, first)
    else:
        case = call("run_program", float32, name, *buffers_for(first, [TYPICAL], {}), plan=first)
    roomy = (dataclasses.replace(x, count=_ROOM) if isinstance(x, Buffer) else x for x in case.arguments)
    return story(_twins, dataclasses.replace(case, arguments=tuple(roomy)), twins)


def _rewired(formula: Formula, position: int, *operands: int) -> Formula:
    steps = list(formula.program.steps)
    steps[position] = Step(steps[position].kind, steps[position].dtype, operands)
    return formula._replace(program=Program(steps))


def _dense(*listed: Formula) -> list[ProgramPlan]:
    return [planned(each, _SHAPE, ["dense"]) for each in listed]


def _with_one_view(formula: Formula, position: int, views: Sequence[str]) -> list[ProgramPlan]:
    """`formula` has three buffers, and the others stay dense."""
    listed = ([each if i == position else "dense" for i in range(3)] for each in ("dense", *views))
    return [planned(formula, _SHAPE, each) for each in listed]


def _families() -> Iterator[tuple[str, list[ProgramPlan]]]:
    """Plans of which each differs from the first in one detail."""
    difference, choice, total = (formulas.apart(float32, (kind,)) for kind in ("sub", "where", "sum"))
    yield "operands", _dense(_SUMS, _rewired(_SUMS, 3, 2, 1), _rewired(_SUMS, 3, 1, 0), _rewired(_SUMS, 4, 2))
    yield "order", _dense(difference, _rewired(difference, 2, 1, 0), formulas.apart(float32, ("add",)))
    yield "third-operand", _dense(choice, _rewired(choice, 3, 2, 0, 0))
    yield "reduced-operand", _dense(total, _rewired(total, 2, 1))
    yield "row-axes", [planned(total, _SHAPE, ["dense"], row_axes) for row_axes in (1, 2, 3)]
    yield "per-row", _with_one_view(total, 0, ["per-row"])
    # Python finds 0.0 equal to -0.0, and gives -1 and -2 one hash.
    numbers = (
        (0.0, -1.0, 1.0, 3.0, 0.5), (-0.0, -1.0, 1.0, 3.0, 0.5), (0.0, -2.0, 1.0, 3.0, 0.5),
        (0.0, -1.0, 1 + 2**-23, 3.0, 0.5), (0.0, -1.0, 3.0, 1.0, 0.5), (0.0, -1.0, 1.0, 3.0, 7.0),
    )  # fmt: skip
    yield "scalars", _dense(*(formulas.scalars(float32, "add")._replace(scalars=each) for each in numbers))
    yield "dst", _with_one_view(_SUMS, 0, _VIEWS)
    for name, position in ("first-source", 1), ("last-source", 2):
        yield name, _with_one_view(_SUMS, position, (*_VIEWS, "row", "per-row", "one"))


def _around(product: Gemm | Conv | ConvTranspose) -> FusedProduct:
    return FusedProduct(product, planned(_SUMS, product.dst.shape, ["dense", product.dst, "dense"]))


def _products() -> Iterator[Case]:
    sizes = (*_SHAPE, 8)
    others = [gemm_plan(sizes, **{side: kind}) for side in ("lhs", "rhs") for kind in ("offset", "padded", "flipped")]
    yield _story("gemm", *map(_around, (gemm_plan(sizes), *others, gemm_plan((*_SHAPE, 7)))))
    layer: dict[str, Any] = {"channels": (4, 4, 1), "size": (5, 5), "kernel": (3, 3), "padding": 1}
    # Each of these keeps the result's shape.
    changes: list[dict[str, Any]] = [
        {}, {"dilation": 2, "padding": 2}, {"stride": 2, "padding": 3}, {"output_padding": 0}, {"channels": (4, 4, 2)},
    ]  # fmt: skip
    convolutions = [conv_plan("dense", "dense", **layer | each) for each in changes]
    convolutions += conv_plan("channels-last", "dense", **layer), conv_plan("dense", "channels-last", **layer)
    yield _story("convolution", *map(_around, convolutions))


def _after_a_product(plan: ProgramPlan) -> FusedProduct:
    return FusedProduct(Gemm(Layout(_SHAPE), Layout(_SHAPE), plan.layouts[plan.writes]), plan)


def cases() -> Iterator[Case]:
    for name, plans in _families():
        yield _story(name, *plans)
        # A product reads the first destination before it densely, and is the first source after it.
        if name not in ("dst", "per-row"):
            yield _story(label("before", name), *map(following, plans))
        if name != "first-source" and not plans[0].row_axes:
            yield _story(label("after", name), *map(_after_a_product, plans))
    yield from _products()
