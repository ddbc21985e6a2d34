"""Writing a program as a formula."""

from __future__ import annotations

from typing import TypeAlias

from xnpy.core.dtypes import DType, Scalar, bool_
from xnpy.core.kinds import COMPARE_KINDS
from xnpy.core.programs.program import Program, Step, StepKind

Operand: TypeAlias = "Term | Scalar"


class Builder:
    """Collects steps. A Python number in a formula becomes a scalar step, whose value goes to `scalars`."""

    def __init__(self) -> None:
        self.steps: list[Step] = []
        self.scalars: list[Scalar] = []

    def add(self, kind: StepKind, dtype: DType, *operands: Term) -> Term:
        self.steps.append(Step(kind, dtype, tuple([each.position for each in operands])))
        return Term(self, len(self.steps) - 1, dtype.compute)

    def load(self, dtype: DType) -> Term:
        return self.add("load", dtype)

    def scalar(self, value: Scalar, dtype: DType) -> Term:
        self.scalars.append(value)
        return self.add("scalar", dtype.compute)

    def program(self) -> Program:
        return Program(self.steps)


class Term:
    """A step's value."""

    __slots__ = ("builder", "dtype", "position")

    def __init__(self, builder: Builder, position: int, dtype: DType) -> None:
        self.builder, self.position, self.dtype = builder, position, dtype

    def _term(self, operand: Operand) -> Term:
        return operand if isinstance(operand, Term) else self.builder.scalar(operand, self.dtype)

    def apply(self, kind: StepKind, *others: Operand) -> Term:
        """A function, comparison or reduction with this as its first operand."""
        return self.builder.add(kind, bool_ if kind in COMPARE_KINDS else self.dtype, self, *map(self._term, others))

    def keep(self, condition: Term, otherwise: Operand) -> Term:
        """This value where `condition` holds, else `otherwise`."""
        return self.builder.add("where", self.dtype, condition, self, self._term(otherwise))

    def unless(self, condition: Term, replacement: Operand) -> Term:
        """`replacement` where `condition` holds, else this value."""
        return self._term(replacement).keep(condition, self)

    def cast(self, dtype: DType) -> Term:
        return self if dtype is self.dtype else self.builder.add("cast", dtype, self)

    def store(self, dtype: DType) -> None:
        self.builder.add("store", dtype, self)

    def __add__(self, other: Operand) -> Term:
        return self.apply("add", other)

    def __sub__(self, other: Operand) -> Term:
        return self.apply("sub", other)

    def __mul__(self, other: Operand) -> Term:
        return self.apply("mul", other)

    def __truediv__(self, other: Operand) -> Term:
        return self.apply("div", other)

    def __rsub__(self, other: Scalar) -> Term:
        return self._term(other) - self

    def __neg__(self) -> Term:
        return self.apply("neg")

    def __abs__(self) -> Term:
        return self.apply("abs")

    def equals(self, other: Operand) -> Term:
        return self.apply("eq", other)

    def __lt__(self, other: Operand) -> Term:
        return self.apply("lt", other)

    def __gt__(self, other: Operand) -> Term:
        return self.apply("gt", other)

    def __and__(self, other: Term) -> Term:
        return self.apply("minimum", other)

    def __or__(self, other: Term) -> Term:
        return self.apply("maximum", other)
