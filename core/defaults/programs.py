"""A program step by step, and a fused product as its parts."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from xnpy.core.defaults.view import View
from xnpy.core.kinds import BINARY_KINDS, COMPARE_KINDS, REDUCE_KINDS
from xnpy.core.plans import Conv, Gemm
from xnpy.core.programs.plans import FusedProduct, ProgramPlan
from xnpy.core.storage import AnyBackend, Storage


def run_program(backend: AnyBackend, buffers: Sequence[Storage], plan: ProgramPlan) -> None:
    views = [View(backend, *each) for each in zip(buffers, plan.layouts, strict=True)]
    sources, scalars, outer = iter(views[plan.writes :]), iter(plan.scalars), len(plan.shape) - plan.row_axes
    values: list[View] = []
    numbers: dict[int, float] = {}
    kind: Any
    for kind, dtype, operands in plan.program.steps:
        x = [values[i] for i in operands]
        if kind == "load":
            value = next(sources).copy(dtype.compute)
        elif kind == "scalar":
            numbers[len(values)] = number = next(scalars)
            value = View.dense(backend, backend.cst(dtype, value=number, count=1)).broadcast_to(plan.shape)
        elif kind in ("store", "cast"):
            value = x[0].astype(dtype).widened() if kind == "cast" else x[0]
        elif kind == "where":
            value = x[1].keep(x[0], x[2])
        elif kind in BINARY_KINDS or kind in COMPARE_KINDS:
            value = (x[0].binary if kind in BINARY_KINDS else x[0].compare)(kind, x[1])
        elif kind in REDUCE_KINDS:
            rows = x[0].reshape(math.prod(plan.shape[:outer]), math.prod(plan.shape[outer:]))
            value = rows.reduce(kind, 1).reshape(*plan.shape[:outer], *[1] * plan.row_axes).broadcast_to(plan.shape)
        else:
            value, parameter = x[0].new(plan.shape), numbers.get(operands[-1], 0.0) if len(x) > 1 else 0.0
            count = value.layout.size
            backend.unary(value.storage, x[0].contiguous().storage, kind=kind, count=count, parameter=parameter)
        values.append(value)
    stored = (value for step, value in zip(plan.program.steps, values, strict=True) if step.kind == "store")
    for dst, value in zip(views, stored, strict=False):
        for axis in range(outer, len(plan.shape)):
            value = value.narrow(axis, 0, dst.shape[axis])
        dst.assign(value)


def fused_product(backend: AnyBackend, buffers: Sequence[Storage], plan: FusedProduct) -> None:
    (before, lhs, rhs, destinations, sources), product = plan.split(buffers), plan.product
    if plan.before:
        backend.run_program(*before, plan=plan.before)
    result = backend.alloc_uninit(plan.dtype, count=product.dst.stop)
    if isinstance(product, Gemm):
        backend.gemm(result, lhs, rhs, plan=product)
    elif isinstance(product, Conv):
        backend.conv2d(result, lhs, rhs, plan=product)
    else:
        backend.conv_transpose2d(result, lhs, rhs, plan=product)
    backend.run_program(*destinations, result, *sources, plan=plan.after)
