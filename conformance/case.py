"""What a case is: one call of one op described as data, or a short scenario."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence, Set
from dataclasses import dataclass, field, replace
from typing import Any, TypeAlias

from xnpy.conformance.data import TYPICAL, Data, Random
from xnpy.core.backend import Backend
from xnpy.core.dtypes import DType
from xnpy.core.errors import XnpyError
from xnpy.core.kinds import UNARY_KINDS
from xnpy.core.programs.plans import FusedProduct, ProgramPlan
from xnpy.core.programs.program import Program
from xnpy.core.rules import OPS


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
    """A destination, which starts out poisoned."""
    return Buffer(dtype, count, None, shift)


@dataclass(frozen=True)
class Within:
    """A storage argument that is a view of an earlier one, from `offset` on."""

    argument: int
    offset: int = 0


class Same(Within):
    """The very storage of an earlier argument, and not a view of it."""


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
    """A case that is one call of one op, described as data. Its result is judged against the float64 reference."""

    id: str
    """`op/dtype/label`, which is the same in every release."""
    op: str
    """The name of the `Backend` method that is called."""
    dtype: DType
    """The dtype that the op works on. Some buffers, such as ids, may have another."""
    arguments: tuple[Buffer | Within | Foreign | None, ...]
    """A description of each positional argument, with the destinations first."""
    options: Mapping[str, Any]
    """The keyword arguments. A `Buffer` among them stands for a storage."""
    literal: Literal | None = None
    """Values that the first destination must match too."""
    raises: type[Exception] | None = None
    """The built-in kind of error that the call must raise, if it is a bad call."""
    large: bool = False
    """Whether the case runs only on request, because it needs gigabytes."""

    @property
    def label(self) -> str:
        """The part of the id after the op and the dtype."""
        return self.id.split("/", 2)[2]

    @functools.cached_property
    def by_key(self) -> dict[int | str, Any]:
        """The arguments by position and the options by name."""
        return dict(
            zip((*range(len(self.arguments)), *self.options), (*self.arguments, *self.options.values()), strict=True)
        )

    @property
    def writes(self) -> int:
        """How many of the first arguments are destinations."""
        return OPS[self.op].written(self.options)

    @property
    def size(self) -> int:
        """The number of elements in all positional buffers."""
        return sum(each.count for each in self.arguments if isinstance(each, Buffer))

    @property
    def is_repeatable(self) -> bool:
        """Whether each run must give the same bits. Floats may be added by id in any order."""
        adds_by_id = self.op in ("scatter_add", "index_add") or self.options.get("add") is True
        return not (adds_by_id and self.dtype.is_float)

    @property
    def programs(self) -> tuple[Program, ...]:
        """The programs in the call's plan, if it has any."""
        plan = self.options.get("plan")
        return plan._programs if isinstance(plan, ProgramPlan | FusedProduct) else ()

    @property
    def dtypes(self) -> set[DType]:
        """The dtypes that a backend must declare to run the case."""
        stored = {each.dtype for each in self.by_key.values() if isinstance(each, Buffer)}
        return stored.union(*(program.dtypes for program in self.programs))

    @property
    def unary_kinds(self) -> set[str]:
        """The unary kinds that the case uses. A backend that does not declare one may refuse the case."""
        kinds = {self.options.get("kind")}.union(*(program.kinds for program in self.programs))
        return {kind for kind in UNARY_KINDS if kind in kinds}

    def prefixed(self, word: str) -> "Call":
        """The same call with a label that starts with `word`."""
        return replace(self, id=f"{self.op}/{self.dtype}/{word},{self.label}")

    def describe(self) -> str:
        """The call as a failure shows it, with each buffer's dtype, length and contents."""
        parts = [*map(str, self.arguments), *(f"{name}={value}" for name, value in self.options.items())]
        return f"{self.op}({', '.join(parts)})"


@dataclass(frozen=True)
class Scenario:
    """A case that makes several calls and checks its own outcome, for what one call cannot show."""

    id: str
    """`op/dtype/label`, which is the same in every release."""
    op: str
    """The member of `Backend` that the case checks, or `"model"`."""
    dtype: DType
    """The dtype that `run` is given."""
    run: Callable[[Backend[Any], DType, Random], None] = field(repr=False)
    """Makes the calls, and raises if the backend is wrong. A failure shows its docstring."""
    large: bool = False
    """Whether the case runs only on request, because it needs gigabytes."""
    about: Call | None = None
    """The call that the scenario makes again and again, if there is one."""
    unary_kinds: Set[str] = frozenset()
    """The unary kinds that the case uses. A backend that does not declare one may refuse the case."""

    @property
    def dtypes(self) -> set[DType]:
        """The dtypes that a backend must declare to run the case."""
        return self.about.dtypes if self.about else {self.dtype}

    def describe(self) -> str:
        """What the case does, as a failure shows it."""
        return "\n".join([self.run.__doc__ or self.id, *([self.about.describe()] if self.about else [])])


Case: TypeAlias = Call | Scenario
"""One conformance case: a single call of an op, or a short scenario. `select_cases` lists them.

Each has an `id` of the form `op/dtype/label`, which is the same in every release, and that id's `op` and `dtype`.
"""


class MismatchError(AssertionError):
    """The backend did something that the contract rules out."""


class NotOfferedError(Exception):
    """The backend lacks what the case is for, such as an optional member."""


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
    """A `Scenario` whose label is the name of `run`, so renaming that function changes an id."""
    return Scenario(f"{op}/{dtype}/{_name_of(run)}", op, dtype, run, large)


def story(tell: Callable[..., None], about: Call, *details: Any) -> Scenario:
    """A scenario that runs `tell(backend, about, random, *details)`. Its label is `tell`'s name, then `about`'s."""

    def run(backend: Backend[Any], dtype: DType, random: Random) -> None:
        tell(backend, about, random, *details)

    run.__doc__, id = tell.__doc__, about.prefixed(_name_of(tell)).id
    return Scenario(id, about.op, about.dtype, run, about=about, unary_kinds=about.unary_kinds)


def _name_of(function: Callable[..., None]) -> str:
    return function.__name__.strip("_").replace("_", "-")


def ordered(dtypes: frozenset[DType]) -> list[DType]:
    """A set of dtypes in a fixed order."""
    return [dtype for dtype in DType if dtype in dtypes]


def label(*parts: object, **options: object) -> str:
    """A part of an id that needs no quotes in a shell."""

    def text(value: object) -> str:
        return "x".join(map(str, value)) or "scalar" if isinstance(value, tuple) else str(value)

    return ",".join([*map(text, parts), *(f"{name}={text(value)}" for name, value in options.items())])
