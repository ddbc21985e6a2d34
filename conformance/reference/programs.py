"""Programs, step by step on bounds, alone and around a product."""

from collections.abc import Sequence

import numpy as np

from xnpy.conformance.data import wide_type
from xnpy.conformance.reference import bounds, convolution, gemm
from xnpy.conformance.reference.arrays import positions, read
from xnpy.conformance.tolerance import Bounds, Expected, round_to
from xnpy.core.dtypes import Array, DType
from xnpy.core.kinds import BINARY_KINDS, COMPARE_KINDS, REDUCE_KINDS, STEP_ONLY_KINDS
from xnpy.core.layout import Layout, Shape
from xnpy.core.plans import Gemm
from xnpy.core.programs.plans import FusedProduct, ProgramPlan

__all__ = ["fused_product", "run_program"]


def _spread(x: Bounds, shape: Shape) -> Bounds:
    low, high, is_open = (np.broadcast_to(each, shape) for each in x)
    return Bounds(low, low if x.low is x.high else high, is_open)


def _stored(x: Bounds, layout: Layout) -> Expected:
    kept = Bounds(*(np.asarray(each[tuple(map(slice, layout.shape))]) for each in x))
    return Expected(kept.low, None, positions(layout), kept)


def _run(plan: ProgramPlan, sources: Sequence[Bounds]) -> list[Expected]:
    if 0 in plan.shape:
        return [Expected(np.zeros(0))] * plan.writes
    loads, scalars, destinations = iter(sources), iter(plan.scalars), iter(plan.layouts)
    values: list[Bounds] = []
    results = []
    for kind, dtype, operands in plan.program.steps:
        x = [values[i] for i in operands]
        if kind == "load":
            value = next(loads)
        elif kind == "scalar":
            value = bounds.exactly(np.array([next(scalars)], wide_type(dtype)))
        elif kind in ("cast", "store"):
            value = bounds.cast(dtype, *x)
        elif kind == "where":
            value = bounds.where(*x)
        elif kind in BINARY_KINDS:
            value = bounds.binary(dtype, kind, *x)
        elif kind in STEP_ONLY_KINDS:
            value = bounds.step_only(dtype, kind, *x)
        elif kind in COMPARE_KINDS:
            value = bounds.compare(kind, *x)
        elif kind in REDUCE_KINDS:
            value = bounds.reduce(dtype, kind, _spread(x[0], plan.shape), plan.row_axes)
        else:
            value = bounds.unary(dtype, kind, x[0], x[1].low.item(0) if x[1:] else 0.0)
        values.append(value)
        if kind == "store":
            results.append(_stored(_spread(value, plan.shape or (1,)), next(destinations)))
    return results


def _loaded(sources: Sequence[Array], layouts: Sequence[Layout]) -> list[Bounds]:
    """The sources as exact bounds. A broadcast axis gets length 1, so that steps on parameters alone cost little."""
    loaded = []
    for source, layout in zip(sources, layouts, strict=True):
        shape = [
            extent if stride else min(extent, 1) for extent, stride in zip(layout.shape, layout.strides, strict=True)
        ]
        loaded.append(bounds.exactly(np.atleast_1d(read(source, Layout(shape, layout.strides, layout.offset)))))
    return loaded


def run_program(dtype: DType, *buffers: Array, plan: ProgramPlan) -> tuple[Expected, ...]:
    return tuple(_run(plan, _loaded(buffers[plan.writes :], plan.layouts[plan.writes :])))


def _product(plan: FusedProduct, lhs: Array, rhs: Array) -> Expected:
    if isinstance(plan.product, Gemm):
        return gemm.gemm(plan.dtype, lhs, lhs, rhs, plan=plan.product)
    return convolution.conv2d(plan.dtype, lhs, lhs, rhs, plan=plan.product)


def _product_of_bounds(plan: FusedProduct, lhs: Array, rhs: Array, written: Expected) -> tuple[Expected, Array]:
    """The product when a program has written lhs: on the middle of its bounds, with a slack for their width."""
    assert written.bounds
    (low, high, is_open), middle, radius = written.bounds, lhs.copy(), np.zeros_like(lhs)
    middle[written.positions] = low / 2 + high / 2
    radius[written.positions] = np.where(is_open, np.inf, np.where(low < high, (high - low) / 2, 0))
    product, moved = _product(plan, middle, rhs), _product(plan, radius, np.abs(rhs))
    assert moved.slack is not None and product.slack is not None
    return Expected(product.values, moved.values + moved.slack + product.slack), ~np.isfinite(moved.values)


def fused_product(dtype: DType, *buffers: Array, plan: FusedProduct) -> tuple[Expected, ...]:
    (before, lhs, rhs, _, sources), after = plan.split(buffers), plan.after
    early = run_program(dtype, *before, plan=plan.before) if plan.before else ()
    if early and early[0].bounds:
        product, is_open = _product_of_bounds(plan, lhs, rhs, early[0])
    else:
        product, is_open = _product(plan, lhs, rhs), np.zeros(after.shape, bool)
    ends = bounds.extremes(product)
    result = bounds.hull([*ends, *(round_to(end, plan.dtype) for end in ends)], plan.dtype.compute, is_open)
    return (*early, *_run(after, [result, *_loaded(sources, after.layouts[after.writes + 1 :])]))
