"""Running a formula on tensors as one program, which crosses memory once and rounds once."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any, TypeAlias

from xnpy.core.dtypes import DType, bool_
from xnpy.core.layout import CACHE_SIZE, Layout, Shape, broadcast_shapes, dense
from xnpy.core.programs.builder import Builder, Term
from xnpy.core.programs.plans import ProgramPlan
from xnpy.core.programs.program import Program
from xnpy.core.storage import S
from xnpy.tensor.memory_order import broadcast
from xnpy.tensor.tensor import Tensor, wrap

Formula: TypeAlias = Callable[..., Term]


def evaluate(
    op: str, formula: Formula, *operands: Tensor[S] | float | str | None, along: Shape = (), per_row: bool = False
) -> Tensor[S]:
    """The formula of operands that the caller has checked, as a new tensor of bool, or else of the first one's dtype.

    Tensors broadcast, and numbers get the first tensor's compute type. The formula sees both as terms, and a name or
    None as it is. It reduces `along` those axes, which have length 1 in a result that is `per_row`.
    """
    buffers = []
    key: list[Any] = []
    for each in operands:
        if type(each) is Tensor:
            buffers.append(storage := each.storage)
            key.append((storage.dtype, each.layout))
        else:
            # The sign keeps 0.0 and -0.0 apart.
            key.append(each if each is None or type(each) is str else (math.copysign(1, each), each))  # type: ignore[arg-type]
    plan, dtype, layout = _plan(op, formula, along, per_row, *key)
    backend = buffers[0].owner
    dst = backend.alloc_uninit(dtype, count=layout.size)
    if plan:
        backend.run_program(dst, *buffers, plan=plan)
    return wrap(dst, layout)


@functools.lru_cache(maxsize=CACHE_SIZE)
def _plan(
    op: str, formula: Formula, along: Shape, per_row: bool, *key: Any
) -> tuple[ProgramPlan | None, DType, Layout]:
    """The plan, or None if there is no work, and the result's dtype and layout.

    `key` has an entry for each operand: a tensor's dtype and layout, a number's sign and value, or a name or None.
    """
    pairs = [each for each in key if type(each) is tuple]
    layouts = tuple([value for _, value in pairs if type(value) is Layout])
    numbers = [value for _, value in pairs if type(value) is not Layout]
    kinds = [each if type(each) is not tuple else each[0] if type(each[1]) is Layout else float for each in key]
    program, constants = program_of(formula, *kinds)
    plan, result = _placed(op, program, layouts, along, per_row)
    return plan and plan._with_scalars((*numbers, *constants)), program.destinations[0], result


@functools.lru_cache(maxsize=CACHE_SIZE)
def program_of(formula: Formula, *kinds: DType | type[float] | str | None) -> tuple[Program, tuple[float, ...]]:
    """The program for tensors of these dtypes, with `float` for a number, and the formula's own numbers."""
    builder, dtype = Builder(), next(each for each in kinds if type(each) is DType)
    operands = [
        builder.load(each) if type(each) is DType else builder.scalar(0, dtype) if each is float else each
        for each in kinds
    ]
    given, result = len(builder.scalars), formula(*operands)
    result.store(bool_ if result.dtype is bool_ else dtype)
    return builder.program(), tuple(builder.scalars[given:])


@functools.lru_cache(maxsize=CACHE_SIZE)
def _placed(
    op: str, program: Program, layouts: tuple[Layout, ...], along: Shape, per_row: bool
) -> tuple[ProgramPlan | None, Layout]:
    """The plan with all its scalars 0, and the result's layout.

    It is cached apart from the scalars, so that a number that changes in every call costs little.
    """
    result, *placed = _in_rows(op, layouts, along, per_row) if along else broadcast(op, *layouts)
    if not placed[1].size:
        return None, result
    return ProgramPlan(program, placed[1].shape, placed, [0] * len(program.scalars), row_axes=len(along)), result


def _in_rows(op: str, layouts: tuple[Layout, ...], along: Shape, per_row: bool) -> tuple[Layout, ...]:
    """As `broadcast`, but the result is contiguous, and the backend's layouts have the axes `along` last."""
    shape = broadcast_shapes(op, *(layout.shape for layout in layouts))
    result = dense(tuple([1 if per_row and axis in along else extent for axis, extent in enumerate(shape)]))
    order = [*(axis for axis in range(len(shape)) if axis not in along), *sorted(along)]
    placed = (result, *(layout.broadcast_to(shape) for layout in layouts))
    return result, *(placed if order == sorted(order) else [layout.permute(order) for layout in placed])


@functools.lru_cache(maxsize=CACHE_SIZE)
def _first_layout(layout: Layout, axes: Shape) -> Layout:
    strides = [0 if axis in axes else stride for axis, stride in enumerate(layout.strides)]
    return Layout(layout.shape, strides, layout.offset)


def first_along(x: Tensor[S], axes: Shape) -> Tensor[S]:
    """A view of x's shape that repeats the first entry along each of `axes`."""
    return wrap(x.storage, _first_layout(x.layout, axes))
