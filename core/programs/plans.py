"""A program with the layouts and numbers of one call, alone or around a product."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Generic, NamedTuple, TypeAlias, TypeVar

from xnpy.core.dtypes import FLOATS, DType, Scalar, describe
from xnpy.core.errors import ArgumentError, DTypeError, needs
from xnpy.core.layout import Layout, Shape, broadcast_argument, overlaps_itself
from xnpy.core.plans import Conv, ConvTranspose, Gemm
from xnpy.core.plans.base import Plan, assign
from xnpy.core.programs.program import Program
from xnpy.core.scalars import as_element, as_int

Buffer = TypeVar("Buffer")

Spans: TypeAlias = tuple[tuple[DType, int, int, int, bool], ...]
"""For the rules' quick test: each buffer's dtype, least length, first byte, end in bytes, and whether it is written."""


def _spans_of(dtypes: Sequence[DType], layouts: Sequence[Layout], written: Sequence[Layout], writes: int) -> Spans:
    """The spans, or none at all if a layout is wrong for any buffer. The rule's full checks then report it."""
    if any(layout.start < 0 for layout in (*layouts, *written)) or any(map(overlaps_itself, written)):
        return ()
    return tuple(
        (dtype, layout.stop, layout.start * dtype.itemsize, layout.stop * dtype.itemsize, i < writes)
        for i, (dtype, layout) in enumerate(zip(dtypes, layouts, strict=True))
    )


def _check_count(name: str, items: object, count: int) -> None:
    if not isinstance(items, tuple | list):
        raise DTypeError(needs("run_program", name, "a tuple or a list", type(items).__name__))
    if len(items) != count:
        raise ArgumentError(needs("run_program", name, f"{count} in number, as in the program", len(items)))


@dataclass(frozen=True, init=False, repr=False, eq=False)
class ProgramPlan(Plan):
    """A program over the elements of `shape`, whose last `row_axes` axes form the rows that it reduces.

    `layouts` are those of the destinations, then of the sources. A source's is stored broadcast to `shape`. A
    destination has that shape too, or else length 1 on the axes of the row: it then gets each row's first value.
    """

    program: Program
    shape: Shape
    layouts: tuple[Layout, ...]
    scalars: tuple[Scalar, ...]
    """Each is a value that its step's dtype holds exactly."""
    row_axes: int
    writes: int
    """How many of the buffers are destinations."""
    _spans: Spans

    def __init__(
        self,
        program: Program,
        shape: Sequence[int],
        layouts: Sequence[Layout],
        scalars: Sequence[Scalar] = (),
        *,
        row_axes: int = 0,
    ) -> None:
        op, shape = "run_program", Layout(shape).shape
        if not isinstance(program, Program):
            raise DTypeError(needs(op, "program", "a Program", type(program).__name__))
        writes = len(program.destinations)
        _check_count("layouts", layouts, writes + len(program.sources))
        if not all(isinstance(each, Layout) for each in layouts):
            raise DTypeError(needs(op, "layouts", "Layouts", layouts))
        row_axes = as_int(op, "row_axes", row_axes, *((1, len(shape)) if program.has_reductions else (0, 0)))
        if row_axes and 0 in shape[-row_axes:]:
            raise ArgumentError(needs(op, "a row", "at least 1 long", f"shape {shape}"))
        per_row = (*shape[: len(shape) - row_axes], *[1] * row_axes)
        for layout in layouts[:writes]:
            if layout.shape not in (shape, per_row):
                raise ArgumentError(needs(op, "a destination", f"of shape {shape} or {per_row}", layout.shape))
        layouts = (*layouts[:writes], *(broadcast_argument(op, "a source", x, shape) for x in layouts[writes:]))
        assign(self, program=program, shape=shape, layouts=layouts, row_axes=row_axes, writes=writes)
        assign(self, _spans=_spans_of(self.dtypes, layouts, layouts[:writes], writes))
        self._set_scalars(scalars)

    def _set_scalars(self, scalars: Sequence[Scalar]) -> None:
        _check_count("scalars", scalars, len(self.program.scalars))
        typed = zip(scalars, self.program.scalars, strict=True)
        scalars = tuple([as_element("run_program", "a scalar", *each) for each in typed])
        # `_signs` tells 0.0 from -0.0, which Python finds equal. Plans are keys of caches, so that matters.
        assign(self, scalars=scalars, _signs=repr(scalars))

    def _with_scalars(self, scalars: Sequence[Scalar]) -> ProgramPlan:
        """The same plan with other numbers, which is much quicker than making it anew."""
        plan = object.__new__(ProgramPlan)
        assign(plan, **vars(self))
        plan._set_scalars(scalars)
        return plan

    def __repr__(self) -> str:
        return f"ProgramPlan({self.program}, {self.shape}, {self.layouts}, {self.scalars}, row_axes={self.row_axes})"

    def _reading_first(self, layout: Layout) -> ProgramPlan:
        """The same plan with another layout for its first source."""
        layouts = (*self.layouts[: self.writes], layout, *self.layouts[self.writes + 1 :])
        return ProgramPlan(self.program, self.shape, layouts, self.scalars, row_axes=self.row_axes)

    @property
    def dtypes(self) -> tuple[DType, ...]:
        """The dtypes of the buffers."""
        return self.program.destinations + self.program.sources

    @property
    def _programs(self) -> tuple[Program, ...]:
        return (self.program,)


class ProductBuffers(NamedTuple, Generic[Buffer]):
    """The buffers of a `fused_product` call, by their roles."""

    before: tuple[Buffer, ...]
    """The buffers of the program before the product, as `run_program` takes them. Empty if there is none."""
    lhs: Buffer
    rhs: Buffer
    destinations: tuple[Buffer, ...]
    sources: tuple[Buffer, ...]
    """The sources of the program after the product, without the product itself."""


@dataclass(frozen=True, init=False, repr=False, eq=False)
class FusedProduct(Plan):
    """A product or a 2-D convolution without a bias, whose result only the program `after` sees, as its first source.

    That program has the shape of the result, and no reductions. If there is a program `before`, its first
    destination holds the product's lhs. A convolution's lhs is its input, and its rhs the weight.
    """

    product: Gemm | Conv | ConvTranspose
    after: ProgramPlan
    before: ProgramPlan | None
    dtype: DType
    """The dtype of the product's operands."""
    operands: tuple[Layout, Layout]
    """The layouts of lhs and rhs."""
    layouts: tuple[Layout, ...]
    """The layouts of the buffers."""
    writes: int
    _spans: Spans

    def __init__(
        self, product: Gemm | Conv | ConvTranspose, after: ProgramPlan, before: ProgramPlan | None = None
    ) -> None:
        op = "fused_product"
        are_plans = isinstance(after, ProgramPlan) and isinstance(before, ProgramPlan | None)
        if not are_plans or not isinstance(product, Gemm | Conv | ConvTranspose):
            raise DTypeError(needs(op, "the arguments", "a product's plan and ProgramPlans", (product, after, before)))
        result, sources = product.dst, after.program.sources
        if not isinstance(product, Gemm) and len(result.shape) != 4:
            raise ArgumentError(needs(op, "a convolution", "2-D (as_2d makes one)", f"shape {result.shape}"))
        if after.row_axes or not sources or after.layouts[after.writes] != result:
            needed = f"one without reductions that first loads the result, as {result}"
            raise ArgumentError(needs(op, "the program after the product", needed, after))
        if sources[0] not in FLOATS or (before and before.program.destinations[0] is not sources[0]):
            raise DTypeError(needs(op, "the product's operands", f"all {describe(FLOATS)}", sources[0]))
        assign(self, product=product, after=after, before=before, dtype=sources[0])
        assign(self, writes=after.writes + (before.writes if before else 0))
        operands = (product.lhs, product.rhs) if isinstance(product, Gemm) else (product.src, product.weight)
        destinations, others = after.layouts[: after.writes], after.layouts[after.writes + 1 :]
        layouts = self._join(ProductBuffers(before.layouts if before else (), *operands, destinations, others))
        assign(self, operands=operands, layouts=layouts)
        assign(self, _spans=_spans_of(self.dtypes, layouts, (result, *layouts[: self.writes]), self.writes))

    def __repr__(self) -> str:
        return f"FusedProduct({self.product}, {self.after}, {self.before})"

    @property
    def _programs(self) -> tuple[Program, ...]:
        return (self.before.program, self.after.program) if self.before else (self.after.program,)

    def _join(self, parts: ProductBuffers[Buffer]) -> tuple[Buffer, ...]:
        """The buffers in the op's order, which has the destinations first."""
        before, lhs, rhs, destinations, sources = parts
        early = self.before.writes if self.before else 0
        return (*before[:early], *destinations, *(before[early:] if before else (lhs,)), rhs, *sources)

    def split(self, buffers: Sequence[Buffer]) -> ProductBuffers[Buffer]:
        """The buffers of a call by their roles: `before`, `lhs`, `rhs`, `destinations` and `sources`."""
        early, writes, rhs = self.writes - self.after.writes, self.writes, -len(self.after.program.sources)
        before = (*buffers[:early], *buffers[writes:rhs]) if early else ()
        lhs, rest = buffers[0 if early else writes], tuple(buffers[rhs:])
        return ProductBuffers(before, lhs, rest[0], tuple(buffers[early:writes]), rest[1:])

    @property
    def dtypes(self) -> tuple[DType, ...]:
        """The dtypes of the buffers."""
        after, before = self.after.program, self.before.dtypes if self.before else ()
        return self._join(ProductBuffers(before, self.dtype, self.dtype, after.destinations, after.sources[1:]))
