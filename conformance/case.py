"""What a case is: one call of one op described as data, or a short scenario."""

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeAlias

from xnpy.conformance.data import TYPICAL, Data, Random
from xnpy.core.backend import Backend
from xnpy.core.dtypes import DType
from xnpy.core.errors import XnpyError
from xnpy.core.kinds import UNARY_KINDS
from xnpy.core.programs.plans import FusedProduct, ProgramPlan
from xnpy.core.programs.program import Program


@dataclass(frozen=True)
class Buffer:
    """A storage argument. One without `data` starts out poisoned."""

    dtype: DType
    count: int
    data: Data | None = TYPICAL
    shift: int = 0
    """How many elements past a well-aligned position it starts."""
    readonly: bool = False

    def __str__(self) -> str:
        shift = f", misaligned by {self.shift}" if self.shift else ""
        return f"{self.dtype}[{self.count}] ({self.data.label if self.data else 'poison'}{shift})"


def out(dtype: DType, count: int, shift: int = 0) -> Buffer:
    """A destination."""
    return Buffer(dtype, count, None, shift)


@dataclass(frozen=True)
class Within:
    """A storage argument that is a view of an earlier one, from `offset` on."""

    argument: int
    offset: int = 0


@dataclass(frozen=True)
class Foreign:
    """A storage argument that belongs to another backend."""

    dtype: DType
    count: int


@dataclass(frozen=True)
class Literal:
    """A result written out in advance, and how far the written figures may be from the true ones."""

    values: Sequence[float]
    within: float = 0.0


@dataclass(frozen=True)
class Call:
    """One call. It is judged by the reference, and by `literal` too if there is one, unless it must raise."""

    id: str
    op: str
    dtype: DType
    arguments: tuple[Buffer | Within | Foreign | None, ...]
    options: Mapping[str, Any]
    literal: Literal | None = None
    raises: type[Exception] | None = None
    large: bool = False

    @property
    def by_key(self) -> dict[int | str, Any]:
        """The arguments by position and the options by name."""
        return dict(
            zip((*range(len(self.arguments)), *self.options), (*self.arguments, *self.options.values()), strict=True)
        )

    @property
    def programs(self) -> tuple[Program, ...]:
        plan = self.options.get("plan")
        return plan.programs if isinstance(plan, ProgramPlan | FusedProduct) else ()

    @property
    def dtypes(self) -> set[DType]:
        stored = {each.dtype for each in self.by_key.values() if isinstance(each, Buffer)}
        return stored.union(*(program.dtypes for program in self.programs))

    @property
    def unary_kinds(self) -> set[str]:
        kinds = {self.options.get("kind")}.union(*(program.kinds for program in self.programs))
        return {kind for kind in UNARY_KINDS if kind in kinds}

    def describe(self) -> str:
        parts = [*map(str, self.arguments), *(f"{name}={value}" for name, value in self.options.items())]
        return f"{self.op}({', '.join(parts)})"


@dataclass(frozen=True)
class Scenario:
    """A sequence of calls that checks its own outcome, for what one call cannot show."""

    id: str
    op: str
    dtype: DType
    run: Callable[[Backend[Any], DType, Random], None] = field(repr=False)
    large: bool = False

    @property
    def dtypes(self) -> set[DType]:
        return {self.dtype}

    def describe(self) -> str:
        return self.run.__doc__ or self.id


Case: TypeAlias = Call | Scenario


class MismatchError(AssertionError):
    """The backend did something that the contract rules out."""


def require(condition: object, complaint: str) -> None:
    """Like `assert`, which `python -O` would remove."""
    if not condition:
        raise MismatchError(complaint)


@contextlib.contextmanager
def require_error(builtin: type[Exception], what: str) -> Iterator[None]:
    """The block must raise an `XnpyError` that is also a `builtin`."""
    try:
        yield
    except builtin as error:
        require(isinstance(error, XnpyError), f"{what} raised a {type(error).__name__} that is no XnpyError")
    else:
        raise MismatchError(f"{what} raised no {builtin.__name__}")


def call(op: str, dtype: DType, label: str, /, *arguments: Buffer | Within | Foreign | None, **options: Any) -> Call:
    """A `Call` with the id op/dtype/label. The keywords are the op's, and `literal` or `raises` if the case has one."""
    literal, raises = options.pop("literal", None), options.pop("raises", None)
    return Call(f"{op}/{dtype}/{label}", op, dtype, arguments, options, literal, raises)


def scenario(
    op: str, dtype: DType, run: Callable[[Backend[Any], DType, Random], None], *, large: bool = False
) -> Scenario:
    """A `Scenario` named after its function."""
    return Scenario(f"{op}/{dtype}/{run.__name__.strip('_').replace('_', '-')}", op, dtype, run, large)


def ordered(dtypes: frozenset[DType]) -> list[DType]:
    """A set of dtypes in a fixed order."""
    return [dtype for dtype in DType if dtype in dtypes]


def label(*parts: object, **options: object) -> str:
    """A part of an id that needs no quotes in a shell."""

    def text(value: object) -> str:
        return "x".join(map(str, value)) or "scalar" if isinstance(value, tuple) else str(value)

    return ",".join([*map(text, parts), *(f"{name}={text(value)}" for name, value in options.items())])
