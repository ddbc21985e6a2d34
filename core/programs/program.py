"""A program's instructions. They hold no size, stride or number, so one kernel serves every shape."""

from collections.abc import Iterable
from typing import Final, Literal, NamedTuple, TypeAlias

from xnpy.core.dtypes import ALL, COMPUTABLE, FLOATS, INTEGERS, NUMBERS, DType, bool_, describe
from xnpy.core.errors import ArgumentError, DTypeError, needs
from xnpy.core.kinds import (
    BINARY_KINDS,
    BIT_STEP_KINDS,
    BOOL_BINARY_KINDS,
    COMPARE_KINDS,
    INTEGER_UNARY_KINDS,
    REDUCE_KINDS,
    STEP_ONLY_KINDS,
    UNARY_KINDS,
    BinaryKind,
    CompareKind,
    ReduceKind,
    StepOnlyKind,
    UnaryKind,
)

MOST_STEPS: Final = 128
MOST_BUFFERS: Final = 16
MOST_REDUCTIONS: Final = 8
WITH_PARAMETER: Final = ("elu", "pow")

StepKind: TypeAlias = (
    Literal["load", "scalar", "store", "cast", "where"]
    | UnaryKind
    | BinaryKind
    | CompareKind
    | ReduceKind
    | StepOnlyKind
)
STEP_KINDS: Final[tuple[StepKind, ...]] = (
    "load", "scalar", "store", "cast", "where", *UNARY_KINDS, *BINARY_KINDS, *COMPARE_KINDS, *REDUCE_KINDS,
    *STEP_ONLY_KINDS,
)  # fmt: skip


class Step(NamedTuple):
    """One value for each element, made from those of the earlier steps whose positions are in `operands`.

    load            the next source, of `dtype`
    scalar          the next of the plan's scalars
    store           writes its operand to the next destination, converted to `dtype`; it has no value
    cast            its operand, converted to `dtype`
    where           its second operand where the first holds, else its third
    sum, max, min   of its operand's row, at each element of that row
    atan2, copysign, fmod    of two floats, as in C
    power           as C's pow. Integers wrap, and a negative power of one is truncated: 0, unless the base is 1 or -1
    bitwise_and, bitwise_or, bitwise_xor    of two integers
    shift_left, shift_right    keeping the sign on the right. A count outside 0 to bits - 1 shifts every bit out
    any other kind  as in `unary`, `binary` and `compare`; the second operand of elu and pow is a scalar step

    A value is held in `dtype.compute`. Only load, store and cast may name a half type or a float8, so nothing is
    rounded to one unless the program says so.
    """

    kind: StepKind
    dtype: DType
    operands: tuple[int, ...] = ()


def _allowed_dtypes(kind: StepKind) -> frozenset[DType]:
    """The dtypes that a step of this kind can compute on."""
    if kind in (*COMPARE_KINDS, *BOOL_BINARY_KINDS, "where", "scalar"):
        return COMPUTABLE
    if kind in BIT_STEP_KINDS:
        return INTEGERS
    return NUMBERS if kind in (*BINARY_KINDS, *INTEGER_UNARY_KINDS, "power") else FLOATS


def _check(step: Step, earlier: list[Step]) -> None:
    kind, dtype, operands = step
    if not isinstance(kind, str) or kind not in STEP_KINDS:
        raise ArgumentError(needs("Program", f"the kind of step {len(earlier)}", "one that `Step` lists", repr(kind)))
    name = f"step {len(earlier)} ({kind})"
    count = 0 if kind in ("load", "scalar") else 3 if kind == "where" else 1
    count += kind in (*BINARY_KINDS, *COMPARE_KINDS, *STEP_ONLY_KINDS, *WITH_PARAMETER)
    are_positions = isinstance(operands, tuple | list) and all(
        type(i) is int and 0 <= i < len(earlier) for i in operands
    )
    if not are_positions or len(operands) != count or any(earlier[i].kind == "store" for i in operands):
        raise ArgumentError(needs("Program", f"the operands of {name}", f"{count} earlier values", operands))
    if type(dtype) is not DType:
        raise DTypeError(needs("Program", f"the dtype of {name}", describe(ALL), repr(dtype)))
    if kind in ("load", "store", "cast"):
        return
    given = [earlier[i].dtype.compute for i in operands]
    computed = given[0] if kind in COMPARE_KINDS else dtype
    if computed not in (allowed := frozenset(each.compute for each in _allowed_dtypes(kind))):
        raise DTypeError(needs("Program", f"the values of {name}", describe(allowed), computed))
    wanted = [bool_, dtype, dtype] if kind == "where" else [computed] * count
    if given != wanted:
        raise DTypeError(needs("Program", f"the operands of {name}", f"of {wanted}", given))
    if kind in COMPARE_KINDS and dtype is not bool_:
        raise DTypeError(needs("Program", f"the dtype of {name}", "bool", dtype))
    if kind in WITH_PARAMETER and earlier[operands[1]].kind != "scalar":
        raise ArgumentError(needs("Program", f"the parameter of {name}", "a scalar step", earlier[operands[1]].kind))


class Program:
    """Steps that have been checked. Equal programs hash alike, so a program can be the key of its kernel."""

    __slots__ = ("_hash", "destinations", "dtypes", "has_reductions", "kinds", "scalars", "sources", "steps")

    def __init__(self, steps: Iterable[Step]) -> None:
        checked: list[Step] = []
        for step in steps:
            if not isinstance(step, Step):
                raise DTypeError(needs("Program", "each step", "a Step", type(step).__name__))
            if len(checked) == MOST_STEPS:
                raise ArgumentError(needs("Program", "the steps", f"{MOST_STEPS} at most", "more"))
            _check(step, checked)
            checked.append(step._replace(operands=tuple(step.operands)))
        self.steps: Final = tuple(checked)
        self.destinations: Final = self._dtypes_of("store")
        self.sources: Final = self._dtypes_of("load")
        self.scalars: Final = self._dtypes_of("scalar")
        self.kinds: Final = frozenset(step.kind for step in checked)
        self.dtypes: Final = frozenset(step.dtype for step in checked)
        reductions = sum(step.kind in REDUCE_KINDS for step in checked)
        self.has_reductions: Final = reductions > 0
        self._hash = hash(self.steps)
        if not 0 < len(self.destinations) <= MOST_BUFFERS - len(self.sources):
            got = f"{len(self.destinations)} and {len(self.sources)}"
            raise ArgumentError(needs("Program", "the stores and loads", f"a store, and {MOST_BUFFERS} at most", got))
        if reductions > MOST_REDUCTIONS:
            raise ArgumentError(needs("Program", "the reductions", f"{MOST_REDUCTIONS} at most", reductions))

    def _dtypes_of(self, kind: StepKind) -> tuple[DType, ...]:
        return tuple(step.dtype for step in self.steps if step.kind == kind)

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        return type(other) is Program and other.steps == self.steps

    def __reduce__(self) -> tuple[type["Program"], tuple[tuple[Step, ...]]]:
        return Program, (self.steps,)

    def __repr__(self) -> str:
        """The same text in every process, so it can be a key on disk."""
        steps = (f"{kind} {dtype}{''.join(f' %{i}' for i in operands)}" for kind, dtype, operands in self.steps)
        return f"<Program {'; '.join(steps)}>"
