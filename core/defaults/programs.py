"""A program step by step, and a fused product as its parts."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any, Final, NamedTuple

from xnpy.core.defaults.view import View
from xnpy.core.dtypes import DType, Scalar, bool_
from xnpy.core.kinds import BINARY_KINDS, COMPARE_KINDS, REDUCE_KINDS
from xnpy.core.layout import CACHE_SIZE, Layout, Shape, dense
from xnpy.core.plans import Conv, Gemm
from xnpy.core.programs.plans import FusedProduct, ProgramPlan
from xnpy.core.programs.program import WITH_PARAMETER
from xnpy.core.scalars import nearest
from xnpy.core.storage import AnyBackend, Storage, spans_meet

_NEVER_ROUND: Final = ("abs", "neg", "maximum", "minimum", "max", "min", "where", *COMPARE_KINDS)


class _Instruction(NamedTuple):
    """A step, with what its plan decides about it."""

    kind: Any
    operands: tuple[int, ...]
    works_in: DType
    """The dtype of its operands, but for a condition. That is a half type where widening would change nothing."""
    held_in: DType
    shape: Shape
    """Of length 1 on the axes that its value does not vary along."""
    dying: tuple[int, ...]
    """The operands that no later step needs."""
    buffer: int | None
    """The one that it loads or stores, or that it can compute into, since it is only stored."""
    number: Scalar


class _Schedule(NamedTuple):
    layouts: list[Layout]
    instructions: list[_Instruction]
    shape: Shape
    row: slice


def _axis_order(plan: ProgramPlan) -> list[int]:
    """That of the largest operand in memory, so that temporaries lie as it does. The axes of a row stay together."""
    leader = max(plan.layouts, key=lambda layout: _without_repeats(layout).size)
    axes = list(range(len(plan.shape)))
    order = sorted(axes, key=lambda axis: -abs(leader.strides[axis]))
    row = [i for i, axis in enumerate(order) if axis >= len(axes) - plan.row_axes]
    return order if not row or row[-1] - row[0] < plan.row_axes else axes


def _without_repeats(layout: Layout) -> Layout:
    shape = [extent if stride else 1 for extent, stride in zip(layout.shape, layout.strides, strict=True)]
    return Layout(shape, layout.strides, layout.offset)


def _half_that_serves(operands: Sequence[_Instruction]) -> DType | None:
    """The half type that holds all of these values exactly, if there is one."""
    halves = {each.held_in for each in operands if each.kind != "scalar"}
    if len(halves) != 1 or not (half := halves.pop()).is_half:
        return None
    return half if all(nearest(each.number, half) == each.number for each in operands) else None


@functools.lru_cache(maxsize=CACHE_SIZE // 8)
def _schedule(plan: ProgramPlan) -> _Schedule:
    steps, order = plan.program.steps, _axis_order(plan)
    layouts = [_without_repeats(layout.permute(order)) for layout in plan.layouts]
    whole, ones = tuple(plan.shape[axis] for axis in order), (1,) * len(order)
    first = min((i for i, axis in enumerate(order) if axis >= len(order) - plan.row_axes), default=0)
    row = slice(first, first + plan.row_axes)
    buffers = [i for kind in ("store", "load") for i, step in enumerate(steps) if step.kind == kind]
    scalars, done = iter(plan.scalars), list[_Instruction]()
    for position, (kind, dtype, operands) in enumerate(steps):
        users = [i for i in range(position, len(steps)) if position in steps[i].operands]
        converted_to = steps[users[0]].dtype if len(users) == 1 and steps[users[0]].kind in ("store", "cast") else None
        given = [done[i] for i in operands[kind == "where" : 1 if kind in WITH_PARAMETER else None]]
        works_in = held_in = dtype
        if kind not in ("load", "scalar", "store", "cast"):
            half = _half_that_serves(given)
            works_in = half if half and (kind in _NEVER_ROUND or half is converted_to) else given[0].held_in.compute
            held_in = bool_ if kind in COMPARE_KINDS else works_in
        shape = tuple(map(max, zip(ones, *(done[i].shape for i in operands), strict=True)))
        if kind in REDUCE_KINDS:
            shape = (*shape[: row.start], *ones[row], *shape[row.stop :])
        buffer = buffers.index(position) if position in buffers else None
        if kind == "load":
            shape = layouts[buffers.index(position)].shape
        elif converted_to is held_in and users[0] in buffers:
            dst = layouts[buffers.index(users[0])]
            buffer = buffers.index(users[0]) if dst.shape == shape and dst.is_contiguous else None
        dying = tuple({i for i in operands if not any(i in later.operands for later in steps[position + 1 :])})
        number = next(scalars) if kind == "scalar" else 0
        done.append(_Instruction(kind, operands, works_in, held_in, shape, dying, buffer, number))
    return _Schedule(layouts, done, whole, row)


class _Run:
    def __init__(self, backend: AnyBackend, buffers: Sequence[Storage], plan: ProgramPlan) -> None:
        self._backend, self._schedule = backend, _schedule(plan)
        self._views = [View(backend, *each) for each in zip(buffers, self._schedule.layouts, strict=True)]
        self._values: dict[int, View] = {}
        self._temporaries: set[int] = set()
        for i, source in enumerate(self._views[plan.writes :], plan.writes):
            # Every load sees the old values.
            if any(_meet(source, dst) for dst in self._views[: plan.writes]):
                self._views[i] = source.copy()

    def run(self) -> None:
        for position, step in enumerate(self._schedule.instructions):
            if step.kind == "load":
                self._values[position] = self._buffer_of(step)
            elif step.kind == "store":
                self._store(self._buffer_of(step), step.operands[0])
            elif step.kind != "scalar":
                self._values[position] = self._compute(step)
                self._temporaries.add(position)
            for each in step.dying:
                self._values.pop(each, None)

    def _buffer_of(self, step: _Instruction) -> View:
        assert step.buffer is not None
        return self._views[step.buffer]

    def _value(self, position: int, dtype: DType | None = None) -> View:
        step = self._schedule.instructions[position]
        if step.kind == "scalar":
            constant = self._backend.cst(dtype or step.held_in, value=step.number, count=1)
            return View(self._backend, constant, dense(step.shape))
        value = self._values[position]
        if dtype and dtype is not value.dtype and dtype is value.dtype.compute:
            value = self._values[position] = value.copy(dtype)
            self._temporaries.add(position)
        return value

    def _store(self, dst: View, position: int) -> None:
        value = self._value(position)
        if value.storage is not dst.storage or value.layout != dst.layout:
            for axis, extent in enumerate(dst.shape):
                value = value.narrow(axis, 0, 1) if extent < value.shape[axis] else value
            dst.assign(value)

    def _operands(self, step: _Instruction) -> list[View]:
        if step.kind == "cast":
            return [self._value(step.operands[0])]
        positions = step.operands[:1] if step.kind in WITH_PARAMETER else step.operands
        dtypes = [bool_] * (step.kind == "where") + [step.works_in] * 2
        # A value that was widened for an earlier step is exact in its half type.
        return [self._value(i, dtype).astype(dtype) for i, dtype in zip(positions, dtypes, strict=False)]

    def _room_for(self, step: _Instruction) -> View:
        """Its destination, or an operand that is no longer needed, or else new memory."""
        if step.buffer is not None:
            return self._buffer_of(step)
        for i in step.dying if step.kind not in ("cast", *REDUCE_KINDS) else ():
            if i in self._temporaries and (old := self._values[i]).shape == step.shape and old.dtype is step.held_in:
                return old
        storage = self._backend.alloc_uninit(step.held_in, count=math.prod(step.shape))
        return View(self._backend, storage, dense(step.shape))

    def _compute(self, step: _Instruction) -> View:
        kind, (x, *others) = step.kind, self._operands(step)
        result = self._room_for(step)
        if kind == "cast":
            result.assign(x)
        elif kind == "where":
            others[0].keep(x, others[1], into=result)
        elif kind in BINARY_KINDS:
            x.binary(kind, others[0], into=result)
        elif kind in COMPARE_KINDS:
            x.compare(kind, others[0], into=result)
        elif kind in REDUCE_KINDS:
            row = self._schedule.row
            parts = x.shape[: row.start], self._schedule.shape[row], x.shape[row.stop :]
            (outer, dim, inner), rows = map(math.prod, parts), x.broadcast_to(sum(parts, ())).contiguous()
            self._backend.reduce(
                result.contiguous().storage, rows.storage, kind=kind, outer=outer, dim=dim, inner=inner
            )
        else:
            parameter = self._schedule.instructions[step.operands[-1]].number if kind in WITH_PARAMETER else 0.0
            buffers = result.contiguous().storage, x.contiguous().storage
            self._backend.unary(*buffers, kind=kind, count=result.layout.size, parameter=parameter)
        return result


def _meet(x: View, y: View) -> bool:
    return spans_meet(x.storage, x.layout.start, x.layout.stop, y.storage, y.layout.start, y.layout.stop)


def run_program(backend: AnyBackend, buffers: Sequence[Storage], plan: ProgramPlan) -> None:
    _Run(backend, buffers, plan).run()


def fused_product(backend: AnyBackend, buffers: Sequence[Storage], plan: FusedProduct) -> None:
    (before, lhs, rhs, destinations, sources), product, after = plan.split(buffers), plan.product, plan.after
    if plan.before:
        backend.run_program(*before, plan=plan.before)
    result = backend.alloc_uninit(plan.dtype, count=product.dst.size)
    if isinstance(product, Conv):
        backend.conv2d(result, lhs, rhs, plan=product)
    elif not isinstance(product, Gemm):
        backend.conv_transpose2d(result, lhs, rhs, plan=product)
    else:
        if product.dst.stop > product.dst.size:
            # Nobody sees where the result lies, so gaps in it need no memory.
            product, after = Gemm(product.lhs, product.rhs), after.reading_first(dense(after.shape))
        backend.gemm(result, lhs, rhs, plan=product)
    backend.run_program(*destinations, result, *sources, plan=after)
