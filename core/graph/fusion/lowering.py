"""From a formula to the plan that a backend runs."""

import functools
from typing import Final, NamedTuple

from xnpy.core.footprints import Footprint, footprint_of
from xnpy.core.graph.fusion.formula import CACHED_FORMULAS, Formula
from xnpy.core.graph.fusion.walks import in_shape_of
from xnpy.core.kinds import COMPARE_KINDS
from xnpy.core.layout import CACHE_SIZE, Layout
from xnpy.core.plans import Conv, ConvTranspose, Gemm
from xnpy.core.programs.plans import FusedProduct, ProgramPlan
from xnpy.core.programs.program import Program, Step

_JUMPS: Final = frozenset({*COMPARE_KINDS, "floor", "ceil", "round", "sign"})
"""The least change to an operand of these can change the result entirely."""

_program: Final = functools.lru_cache(maxsize=CACHED_FORMULAS)(Program)
layout_of: Final = functools.lru_cache(maxsize=CACHE_SIZE)(Layout)


class Lowered(NamedTuple):
    plan: ProgramPlan
    slots: tuple[int, ...]
    """The formula's slot for each of the plan's buffers."""


def _roundings(formula: Formula) -> set[int]:
    """The positions of the casts and narrowings that must stay as steps.

    A store converts by itself. A narrowing that other steps use stays only if its value is stored too, or goes into
    one of `_JUMPS` or a cast to an integer.
    """
    steps = formula.steps
    stored = {store.operands[0] for store in formula.stores if steps[store.operands[0]].dtype is store.dtype}
    used, exposed = set[int](), set[int]()
    for step in (*steps, *(store for store in formula.stores if steps[store.operands[0]].dtype is not store.dtype)):
        used.update(step.operands)
        if step.kind in _JUMPS or (step.kind == "cast" and not step.dtype.is_float):
            exposed.update(step.operands)
    return {i for i in used if steps[i].kind == "cast" or i in stored or i in exposed}


def _program_of(formula: Formula) -> Program:
    roundings = _roundings(formula)
    steps: list[Step] = []
    positions: list[int] = []
    for i, (kind, dtype, operands, *_) in enumerate(formula.steps + formula.stores):
        if kind in ("cast", "narrow") and i not in roundings:
            positions.append(positions[operands[0]])
        else:
            positions.append(len(steps))
            steps.append(Step("cast" if kind == "narrow" else kind, dtype, tuple([positions[j] for j in operands])))
    return _program(tuple(steps))


def _lowered(formula: Formula, layouts: list[Layout]) -> Lowered:
    scalars = [(float if x.dtype.is_float else int)(x.number) for x in formula.steps if x.kind == "scalar"]
    plan = ProgramPlan(_program_of(formula), formula.shape or (1,), layouts, scalars, row_axes=formula.row_axes)
    return Lowered(plan, tuple([step.slot for step in formula.stores + formula.loads]))


@functools.lru_cache(maxsize=CACHED_FORMULAS)
def lower(formula: Formula, first_slot: int | None = None) -> Lowered:
    """The plan of a formula that runs alone. If there is a `first_slot`, its store comes first."""
    if first_slot is not None:
        formula = Formula(formula.steps, sorted(formula.stores, key=lambda x: x.slot != first_slot), formula.row_axes)
    layouts = []
    for step in formula.stores + formula.loads:
        shape, strides, offset = step.footprint if formula.shape else ((1,), (1,), step.footprint.offset)
        if step.kind == "store":
            shape = tuple([extent if stride else 1 for extent, stride in zip(shape, strides, strict=True)])
        layouts.append(layout_of(shape, strides, offset))
    return _lowered(formula, layouts)


def _beside(result: Layout, footprint: Footprint) -> Layout:
    """An operand's layout in the result's shape. If it lies as the result does, its strides are exactly equal too."""
    axes = zip(result.shape, result.strides, footprint.strides, strict=True)
    is_alike = all(extent == 1 or stride == own for extent, stride, own in axes)
    return layout_of(result.shape, result.strides if is_alike else footprint.strides, footprint.offset)


@functools.lru_cache(maxsize=CACHED_FORMULAS)
def lower_product(
    product: Gemm | Conv | ConvTranspose, formula: Formula, before: ProgramPlan | None
) -> tuple[FusedProduct, tuple[int, ...]] | None:
    """The plan and the slots of a product with `formula` after it, or None if that does not fit the result's shape.

    The formula's first load is the product's result.
    """
    (result, *others), shape = formula.loads, product.dst
    if formula.row_axes or formula.size != shape.size or any(load.slot == result.slot for load in others):
        return None
    if not (walk := in_shape_of(footprint_of(shape), result.footprint)):
        return None
    formula = formula.moved(lambda step: walk.of(step.footprint), 0)
    after, slots = _lowered(formula, [_beside(shape, step.footprint) for step in formula.stores + formula.loads])
    return FusedProduct(product, after, before), slots
