"""A program as calls of the other ops.

Each step is computed only at the shape that it varies over, in the memory of a value that has died if there is one.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any, Final, NamedTuple, TypeAlias

from xnpy.core.dtypes import DType, bool_
from xnpy.core.kinds import BINARY_KINDS, COMPARE_KINDS, REDUCE_KINDS, STEP_ONLY_KINDS
from xnpy.core.layout import CACHE_SIZE, Layout, Shape, dense
from xnpy.core.programs.plans import ProgramPlan
from xnpy.core.programs.program import WITH_PARAMETER, Program, Step
from xnpy.core.scalars import nearest

ON_HOST: Final = "on host"
"""Stands in an instruction for the op's name, if the step has no op and runs on the host."""

_NEVER_ROUND: Final = ("abs", "neg", "maximum", "minimum", "max", "min", "where", *COMPARE_KINDS)


class Instruction(NamedTuple):
    """A call of an op on numbered storages. The program's buffers come first, and then each call's result in turn."""

    op: str
    operands: tuple[int | DType, ...]
    keywords: dict[str, Any]
    scalars: tuple[tuple[str, int], ...] = ()
    """Further keywords, each with the position of its value among the plan's scalars."""
    dying: tuple[int, ...] = ()
    """The storages that no later call needs."""


class _Array(NamedTuple):
    storage: int
    dtype: DType
    layout: Layout


class _Scalar(NamedTuple):
    position: int
    dtype: DType


_Value: TypeAlias = _Array | _Scalar


@functools.lru_cache(maxsize=CACHE_SIZE)
def instructions_for(plan: ProgramPlan) -> tuple[Instruction, ...]:
    halves = [dtype for dtype in plan.program.dtypes if dtype.is_half]
    exact = frozenset((i, half) for i, x in enumerate(plan.scalars) for half in halves if nearest(x, half) == x)
    return _instructions(plan.program, plan.shape, plan.layouts, plan.row_axes, exact)


@functools.lru_cache(maxsize=CACHE_SIZE // 8)
def _instructions(
    program: Program, shape: Shape, layouts: tuple[Layout, ...], row_axes: int, exact: frozenset[tuple[int, DType]]
) -> tuple[Instruction, ...]:
    """`exact` says which scalars each half type holds exactly. Plans that agree in that share their instructions."""
    order = _axis_order(layouts, row_axes)
    first = min((i for i, axis in enumerate(order) if axis >= len(order) - row_axes), default=0)
    arrays = [
        _Array(i, dtype, _without_repeats(layout.permute(order)))
        for i, (dtype, layout) in enumerate(zip(program.destinations + program.sources, layouts, strict=True))
    ]
    row = {i: shape[order[i]] for i in range(first, first + row_axes)}
    calls = _Writer(program, arrays, row, exact).write()
    last_use = {each: i for i, call in enumerate(calls) for each in call.operands if type(each) is int}
    return tuple(
        call._replace(dying=tuple([each for each, last in last_use.items() if last == i]))
        for i, call in enumerate(calls)
    )


def _without_repeats(layout: Layout) -> Layout:
    shape = [extent if stride else 1 for extent, stride in zip(layout.shape, layout.strides, strict=True)]
    return Layout(shape, layout.strides, layout.offset)


def _axis_order(layouts: Sequence[Layout], row_axes: int) -> list[int]:
    """The axes as they lie in the largest operand, so that temporaries match it. A row's axes stay together."""
    leader = max(layouts, key=lambda layout: _without_repeats(layout).size)
    axes = list(range(len(leader.shape)))
    order = sorted(axes, key=lambda axis: -abs(leader.strides[axis]))
    row = [i for i, axis in enumerate(order) if axis >= len(axes) - row_axes]
    return order if not row or row[-1] - row[0] < row_axes else axes


class _Calls:
    """Writes calls down, with the copies that dense ops need."""

    def __init__(self, buffers: int) -> None:
        self.calls: list[Instruction] = []
        self._buffers = buffers

    def call(self, op: str, *operands: int | DType, scalars: Sequence[tuple[str, int]] = (), **keywords: Any) -> int:
        self.calls.append(Instruction(op, operands, keywords, tuple(scalars)))
        return self._buffers + len(self.calls) - 1

    def strided(self, op: str, names: str, *arrays: _Array, **keywords: Any) -> None:
        shape = arrays[0].layout.shape
        keywords |= {
            f"{name}_layout": x.layout.broadcast_to(shape) for name, x in zip(names.split(), arrays, strict=True)
        }
        self.call(op, *(x.storage for x in arrays), **keywords)

    def new(self, dtype: DType, shape: Shape) -> _Array:
        return _Array(self.call("alloc_uninit", dtype, count=math.prod(shape)), dtype, dense(shape))

    def flat(self, x: _Array) -> int:
        layout = x.layout
        if not layout.is_contiguous:
            return self.assign(self.new(x.dtype, layout.shape), x).storage
        return self.call("slice", x.storage, offset=layout.start, count=layout.size) if layout.start else x.storage

    def assign(self, dst: _Array, src: _Array) -> _Array:
        if src.dtype is dst.dtype:
            self.strided("copy_strided", "dst src", dst, src)
        elif dst.layout.is_contiguous and dst.layout.shape == src.layout.shape:
            self.call("to_dtype", self.flat(dst), self.flat(src), count=dst.layout.size)
        else:
            self.assign(dst, self.assign(self.new(dst.dtype, src.layout.shape), src))
        return dst


class _Writer(_Calls):
    def __init__(
        self, program: Program, buffers: list[_Array], row: dict[int, int], exact: frozenset[tuple[int, DType]]
    ) -> None:
        """`row` has the length of each axis of a row."""
        super().__init__(len(buffers))
        self._steps, self._row, self._exact = program.steps, row, exact
        self._destinations, self._sources = buffers[: len(program.destinations)], buffers[len(program.destinations) :]
        self._ones = (1,) * len(buffers[0].layout.shape)
        self._users = [
            [i for i, step in enumerate(self._steps) if each in step.operands] for each in range(len(self._steps))
        ]
        self._values: dict[int, _Value] = {}

    def write(self) -> list[Instruction]:
        destinations, sources, scalars = iter(self._destinations), iter(self._sources), iter(range(len(self._steps)))
        for position, step in enumerate(self._steps):
            if step.kind == "load":
                self._values[position] = next(sources)
            elif step.kind == "scalar":
                self._values[position] = _Scalar(next(scalars), step.dtype)
            elif step.kind == "store":
                self._store(next(destinations), self._array(step.operands[0]))
            else:
                self._values[position] = self._compute(position, step)
        return self.calls

    def _array(self, position: int, dtype: DType | None = None) -> _Array:
        value = self._values[position]
        dtype = dtype or value.dtype
        if isinstance(value, _Scalar):
            return _Array(
                self.call("cst", dtype, count=1, scalars=[("value", value.position)]), dtype, dense(self._ones)
            )
        if dtype is not value.dtype:
            value = self._values[position] = self.assign(self.new(dtype, value.layout.shape), value)
        return value

    def _store(self, dst: _Array, value: _Array) -> None:
        if value != dst:
            kept = list(map(min, dst.layout.shape, value.layout.shape))
            self.assign(dst, value._replace(layout=Layout(kept, value.layout.strides, value.layout.offset)))

    def _working_dtype(self, position: int, step: Step, operands: Sequence[int]) -> DType:
        """The dtype to compute a step in: its operands' half type if that gives the same bits, else the wider one."""
        values = [self._values[i] for i in operands]
        held = {each.dtype for each in values if isinstance(each, _Array)}
        if len(held) == 1 and (half := held.pop()).is_half:
            users = [self._steps[i][:2] for i in self._users[position]]
            rounds_alike = step.kind in _NEVER_ROUND or users in ([("store", half)], [("cast", half)])
            if rounds_alike and all((x.position, half) in self._exact for x in values if isinstance(x, _Scalar)):
                return half
        return values[0].dtype.compute

    def _room(self, position: int, dtype: DType, shape: Shape, operands: Sequence[_Array]) -> _Array:
        """Where an elementwise step's value goes. The last destination serves as a temporary until it is stored."""
        needed = [value for i, value in self._values.items() if max(self._users[i], default=0) > position]
        last = self._destinations[-1:] if self._steps[-1].kind == "store" else []
        for room in (*last, *(x for x in operands if x.storage >= self._buffers)):
            fits = room.dtype is dtype and room.layout.shape == shape and room.layout.is_contiguous
            if fits and room not in needed:
                return room
        return self.new(dtype, shape)

    def _compute(self, position: int, step: Step) -> _Array:
        kind, operands = step.kind, step.operands[: 1 if step.kind in WITH_PARAMETER else None]
        if kind == "cast":
            x = self._array(operands[0])
            return self.assign(self.new(step.dtype, x.layout.shape), x)
        dtype = self._working_dtype(position, step, operands[kind == "where" :])
        given = [self._array(each, None if kind == "where" and not i else dtype) for i, each in enumerate(operands)]
        if kind in REDUCE_KINDS:
            return self._reduce(kind, given[0])
        shape = tuple(map(max, zip(*(x.layout.shape for x in given), strict=True)))
        result = self._room(position, bool_ if kind in COMPARE_KINDS else dtype, shape, given)
        arrays, count = (result, *given), math.prod(shape)
        if kind == "where":
            self.strided("where", "dst condition true false", *arrays)
        elif kind in COMPARE_KINDS:
            self.strided("compare", "dst lhs rhs", *arrays, kind=kind)
        elif kind in STEP_ONLY_KINDS:
            self.strided(ON_HOST, "dst lhs rhs", *arrays, kind=kind)
        elif kind not in BINARY_KINDS:
            parameters = [("parameter", self._values[i][0]) for i in step.operands[1:]]
            self.call("unary", *map(self.flat, arrays), kind=kind, count=count, scalars=parameters)
        elif all(x.layout.is_contiguous and x.layout.shape == shape for x in given):
            self.call("binary", *map(self.flat, arrays), kind=kind, count=count)
        else:
            self.strided("broadcast_binary", "dst lhs rhs", *arrays, kind=kind)
        return result

    def _reduce(self, kind: str, x: _Array) -> _Array:
        before, after = x.layout.shape[: min(self._row)], x.layout.shape[max(self._row) + 1 :]
        rows = self.flat(x._replace(layout=x.layout.broadcast_to((*before, *self._row.values(), *after))))
        result = self.new(x.dtype, (*before, *[1] * len(self._row), *after))
        outer, dim, inner = map(math.prod, (before, self._row.values(), after))
        self.call("reduce", result.storage, rows, kind=kind, outer=outer, dim=dim, inner=inner)
        return result
