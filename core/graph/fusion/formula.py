"""A program while it is being fused: what it computes and where, but not yet on which buffers."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Final, Literal, NamedTuple

from xnpy.core.dtypes import DType
from xnpy.core.footprints import Footprint, bounds_meet, may_share
from xnpy.core.graph.fusion.walks import Walk, merged_axes, outermost_first
from xnpy.core.kinds import REDUCE_KINDS
from xnpy.core.layout import MAX_RANK
from xnpy.core.programs.program import MOST_BUFFERS, MOST_REDUCTIONS, MOST_STEPS, StepKind

CACHED_FORMULAS: Final = 1024
"""The bound on each cache whose keys or values are formulas."""

_NOWHERE: Final = Footprint((), ())


class Step(NamedTuple):
    """A program's step together with its operand in memory or its number, so equal steps have equal values.

    It has one more kind: "narrow" is the rounding of an op's result to its half type, which fusion may leave out.
    """

    kind: StepKind | Literal["narrow"]
    dtype: DType
    operands: tuple[int, ...] = ()
    slot: int = -1
    """For a load or a store, its buffer's position among the kernel's."""
    footprint: Footprint = _NOWHERE
    number: str = ""
    """A scalar's `repr`, since Python finds 0.0 equal to -0.0, and NaN unequal to itself."""

    def at(self, footprint: Footprint) -> Step:
        return Step(self.kind, self.dtype, self.operands, self.slot, footprint)

    def reading(self, positions: Sequence[int] | Mapping[int, int]) -> Step:
        """The same step, after its operands have moved to these positions."""
        kind, dtype, operands, slot, footprint, number = self
        return Step(kind, dtype, tuple([positions[i] for i in operands]), slot, footprint, number) if operands else self


class Formula:
    """Steps over the elements of `shape`, whose last `row_axes` axes form the rows. It never changes.

    Formulas compare by identity. They come from caches, so equal layers share their formulas and are fused only once.
    """

    __slots__ = ("is_free", "loads", "row_axes", "shape", "size", "steps", "stores")

    def __init__(self, steps: Iterable[Step], stores: Iterable[Step], row_axes: int) -> None:
        self.steps: Final = tuple(steps)
        self.stores: Final = tuple(stores)
        """A store with stride 0 along the row writes one value for each row."""
        self.row_axes: Final = row_axes
        self.loads: Final = tuple([step for step in self.steps if step.kind == "load"])
        self.shape: Final = self.stores[0].footprint.shape
        self.size: Final = math.prod(self.shape)
        self.is_free: Final = all(step.kind in ("load", "scalar", "cast") for step in self.steps)
        """Whether it has no arithmetic, so that doing it twice costs nothing and gives the same bits."""

    @property
    def rows(self) -> range:
        """The axes of a row."""
        return range(len(self.shape) - self.row_axes, len(self.shape))

    def moved(self, move: Callable[[Step], Footprint], row_axes: int) -> Formula:
        """The same steps, with another footprint for each load and store."""
        steps = [step.at(move(step)) if step.kind == "load" else step for step in self.steps]
        return Formula(steps, [step.at(move(step)) for step in self.stores], row_axes)

    def split(self, walk: Walk) -> Formula:
        """The same formula over a walk that splits its axes."""
        if walk.shape == self.shape:
            return self
        return self.moved(lambda step: walk.of(step.footprint), sum(axis in self.rows for axis, _ in walk.moves))


class Draft:
    """Collects the steps of several formulas, each distinct step once."""

    def __init__(self) -> None:
        self.steps: dict[Step, int] = {}
        self.stores: list[Step] = []

    def add(self, step: Step) -> int:
        return self.steps.setdefault(step, len(self.steps))

    def include(self, formula: Formula, load: Callable[[Step], int]) -> list[int]:
        """Add the steps, with `load` giving the value for each load. Returns the position of each."""
        positions: list[int] = []
        for step in formula.steps:
            positions.append(load(step) if step.kind == "load" else self.add(step.reading(positions)))
        return positions

    def finish(self, rows: Collection[int]) -> Formula | None:
        """The formula with these axes as its rows, unless no program could run it."""
        steps, stores = _without_dead_steps(list(self.steps), self.stores)
        reductions = sum(step.kind in REDUCE_KINDS for step in steps)
        formula = _tidied(Formula(steps, stores, 0), rows if reductions else ())
        fits = (
            len(steps) + len(stores) <= MOST_STEPS
            and len(formula.loads) + len(stores) <= MOST_BUFFERS
            and reductions <= MOST_REDUCTIONS
            and len(formula.shape) <= MAX_RANK
        )
        return formula if fits and _can_store(formula) else None


def _without_dead_steps(steps: list[Step], stores: list[Step]) -> tuple[list[Step], list[Step]]:
    live = {store.operands[0] for store in stores}
    for i in reversed(range(len(steps))):
        if i in live:
            live.update(steps[i].operands)
    if len(live) == len(steps):
        return steps, stores
    positions = {old: new for new, old in enumerate(sorted(live))}
    return [steps[i].reading(positions) for i in positions], [store.reading(positions) for store in stores]


def _tidied(formula: Formula, rows: Collection[int]) -> Formula:
    """The formula with as few axes as can be: those of the rows last, the others as in the first destination."""
    footprints = [step.footprint for step in formula.stores + formula.loads]
    along_rows = next((each for each in footprints if all(each.strides[axis] for axis in rows)), footprints[0])
    others = [axis for axis in range(len(formula.shape)) if axis not in rows]
    outer = merged_axes(footprints, outermost_first(footprints[0], others))
    inner = merged_axes(footprints, outermost_first(along_rows, sorted(rows)))
    walk = Walk(outer.shape + inner.shape, outer.moves + inner.moves)
    if not rows and walk.moves == tuple([(axis, 1) for axis in range(len(formula.shape))]):
        return formula
    return formula.moved(lambda step: walk.of(step.footprint), len(inner.shape))


def _can_store(formula: Formula) -> bool:
    """Whether `run_program` allows the stores: they share no element, and each equals a load or lies apart from it."""
    for i, store in enumerate(formula.stores):
        footprint = store.footprint
        still = [axis for axis, stride in enumerate(footprint.strides) if not stride]
        if still and still != list(formula.rows):
            return False
        if any(other.slot == store.slot and may_share(other.footprint, footprint) for other in formula.stores[:i]):
            return False
        for load in formula.loads:
            if (
                load.slot == store.slot
                and (still or load.footprint != footprint)
                and bounds_meet(load.footprint, footprint)
            ):
                return False
    return True
