"""Cutting a program at its reductions, into stages that each make one pass over a tile.

An operand is named by the position of its load, scalar or store step. A temporary that holds the value of step i for a
later stage is named ~i.
"""

from collections.abc import Collection, Sequence
from enum import Enum, IntEnum
from typing import Final, NamedTuple, TypeAlias

from xnpy.backends.bits import NAMES
from xnpy.core.dtypes import DType
from xnpy.core.kinds import REDUCE_KINDS
from xnpy.core.programs.program import Step

Steps: TypeAlias = tuple[tuple[str, str, tuple[int, ...]], ...]

_MOST_PREFETCHED: Final = 2
_MOST_CENTRES: Final = 2


class Ahead(Enum):
    """Which elements of an operand a stage prefetches, beside those that it works on. A number counts rows."""

    THIS_TILE = 0
    LATER_ROW = 2
    NEXT_TILE = -1


class Map(NamedTuple):
    """Elementwise steps, for each element or only for the first of each row."""

    steps: Steps
    """As the kernel `stages.apply` takes them."""
    reads: tuple[int, ...]
    writes: tuple[int, ...]
    is_per_row: bool
    prefetches: tuple[tuple[int, Ahead], ...] = ()

    def prefetching(self, names: Sequence[int], ahead: Ahead, steps: Sequence[Step]) -> "Map":
        added = [("prefetch", NAMES[steps[name].dtype], ()) for name in names]
        prefetches = (*self.prefetches, *[(name, ahead) for name in names])
        return self._replace(steps=(*self.steps, *added), prefetches=prefetches)


class Reduction(NamedTuple):
    kind: str
    source: int
    result: int
    squares: bool
    """Whether each element is squared first."""
    centring: Map | None = None
    """The stage that makes the source, by subtracting its other reads from its first. Nothing else needs it."""

    @property
    def reads(self) -> tuple[int, ...]:
        return self.centring.reads if self.centring else (self.source,)


Stage: TypeAlias = Map | Reduction


class Temporary(NamedTuple):
    dtype: DType
    is_per_row: bool


class Staged(NamedTuple):
    stages: tuple[Stage, ...]
    temporaries: dict[int, Temporary]


class _Varies(IntEnum):
    NEVER = 0
    BY_ROW = 1
    BY_ELEMENT = 2


class _Draft(NamedTuple):
    """A `Map` that later stages may still ask to keep a value."""

    fetched: set[int]
    computed: set[int]
    stores: dict[int, int]
    """For each operand that it writes, the position of the value."""
    is_per_row: bool


class _Cutter:
    def __init__(self, steps: tuple[Step, ...]) -> None:
        self._steps = steps
        self.varies: list[_Varies] = []
        for kind, _, operands in steps:
            inherited = max((self.varies[i] for i in operands), default=_Varies.NEVER)
            is_reduction = kind in REDUCE_KINDS
            self.varies.append(_Varies.BY_ELEMENT if kind == "load" else _Varies.BY_ROW if is_reduction else inherited)
        self.stages: list[_Draft | Reduction] = []
        self.kept: set[int] = set()
        self.centred: dict[int, DType] = {}
        self._computed_in: dict[int, _Draft] = {}

    def reduce(self, position: int) -> None:
        kind, _, (source,) = self._steps[position]
        inner, _, factors = self._steps[source]
        # Every norm sums squares, which need no pass of their own.
        squares = kind == "sum" and inner in ("sqr", "mul") and factors[0] == factors[-1]
        source = factors[0] if squares else source
        terms, *centres = self._centred(source) if kind == "sum" else [source]
        for each in (terms, *centres):
            if self._steps[each].kind != "load":
                self._keep([each], is_per_row=self.varies[each] is _Varies.BY_ROW)
        reads = tuple([each if self._steps[each].kind == "load" else ~each for each in (terms, *centres)])
        if centres:
            # The difference gets a name past the last position, which no other temporary can have.
            self.centred[name := ~(len(self._steps) + position)] = self._steps[source].dtype
            self.stages.append(Reduction(kind, name, ~position, squares, self._centring(reads, name)))
        else:
            self.stages.append(Reduction(kind, reads[0], ~position, squares))
        self.kept.add(position)

    def _centred(self, position: int) -> list[int]:
        """The position of x and then those of the centres, if the value is x - centre - ...

        The reduction subtracts them itself, which saves a norm one pass over its row.
        """
        found = [position]
        while self._steps[found[0]].kind == "sub" and len(found) <= _MOST_CENTRES and found[0] not in self._computed_in:
            terms, centre = self._steps[found[0]].operands
            may_be_one_value = self._steps[centre].kind == "load" or self.varies[centre] is _Varies.BY_ROW
            if self.varies[terms] is not _Varies.BY_ELEMENT or not may_be_one_value:
                break
            found[:1] = terms, centre
        return found

    def _centring(self, reads: tuple[int, ...], name: int) -> Map:
        dtypes = [self._steps[each].dtype if each >= 0 else self._steps[~each].dtype.compute for each in reads]
        steps: list[tuple[str, str, tuple[int, ...]]] = [("load", NAMES[dtype], ()) for dtype in dtypes]
        compute, last = NAMES[dtypes[0].compute], 0
        for centre in range(1, len(reads)):
            steps.append(("sub", compute, (last, centre)))
            last = len(steps) - 1
        return Map((*steps, ("store", compute, (last,))), reads, (name,), is_per_row=False)

    def add(self, stores: dict[int, int], *, is_per_row: bool) -> None:
        """A stage that computes what no earlier one has."""
        draft, pending = _Draft(set(), set(), stores, is_per_row), list(stores.values())
        while pending:
            if self._is_fetched(position := pending.pop(), is_per_row):
                draft.fetched.add(position)
            elif position not in draft.computed:
                draft.computed.add(position)
                pending += self._steps[position].operands
        self._keep(draft.fetched, is_per_row=True)
        self.stages.append(draft)
        own = _Varies.BY_ROW if is_per_row else _Varies.BY_ELEMENT
        self._computed_in |= {i: draft for i in draft.computed if self.varies[i] is own and self._steps[i].operands}

    def _is_fetched(self, position: int, is_per_row: bool) -> bool:
        """Whether a new stage reads this value from a temporary, and does not compute it."""
        is_computed = position in self._computed_in
        if self.varies[position] is _Varies.BY_ROW:
            return is_computed or not is_per_row or self._steps[position].kind in REDUCE_KINDS
        return is_computed and not is_per_row

    def _keep(self, positions: Collection[int], *, is_per_row: bool) -> None:
        """Make sure that temporaries hold these values. Those that no stage computes yet get a new stage."""
        missing: dict[int, int] = {}
        for i in sorted(set(positions) - self.kept):
            (self._computed_in[i].stores if i in self._computed_in else missing)[~i] = i
        if missing:
            self.add(missing, is_per_row=is_per_row)
        self.kept.update(positions)

    def finished(self, draft: _Draft) -> Map:
        # A stage is fastest if its first load is the one that moves along the rows, as a whole temporary does.
        whole = [i for i in sorted(draft.fetched) if self.varies[i] is _Varies.BY_ELEMENT]
        order = [*whole, *sorted((draft.fetched | draft.computed) - {*whole})]
        new_position, steps, reads = {old: new for new, old in enumerate(order)}, [], []
        for i in order:
            kind, dtype, operands = self._steps[i]
            if i in draft.fetched:
                kind, dtype, operands = "load", dtype.compute, ()
            steps.append((str(kind), NAMES[dtype], tuple([new_position[each] for each in operands])))
            reads += [] if operands else [~i if i in draft.fetched else i]
        for name, value in draft.stores.items():
            dtype = self._steps[value].dtype.compute if name < 0 else self._steps[name].dtype
            steps.append(("store", NAMES[dtype], (new_position[value],)))
        return Map(tuple(steps), tuple(reads), tuple(draft.stores), draft.is_per_row)


def _overlapped(stages: list[Stage], steps: tuple[Step, ...]) -> tuple[Stage, ...]:
    """Add prefetches, as memory would idle between the first pass over a tile and the last.

    The first pass fetches this tile's destinations, and the last the next tile's sources.
    """
    passes = {i: stage for i, stage in enumerate(stages) if isinstance(stage, Map) and not stage.is_per_row}
    if passes and len(stages) > 1:
        first, last = min(passes), max(passes)
        sources = [name for name in stages[0].reads if name >= 0 and steps[name].kind == "load"]
        stages[last] = passes[last].prefetching(sources[:_MOST_PREFETCHED], Ahead.NEXT_TILE, steps)
        if first < last:
            destinations = [name for name in passes[last].writes if name >= 0]
            stages[first] = passes[first].prefetching(destinations[:_MOST_PREFETCHED], Ahead.THIS_TILE, steps)
    return tuple(stages)


def cut(steps: tuple[Step, ...], per_row: Collection[int]) -> Staged:
    """`per_row` holds the stores that take one value for each row.

    The other stores come last, after every load, since their destinations may be sources too.
    """
    cutter = _Cutter(steps)
    for position, step in enumerate(steps):
        if step.kind in REDUCE_KINDS:
            cutter.reduce(position)
    stores = {i: step.operands[0] for i, step in enumerate(steps) if step.kind == "store"}
    for is_per_row in (True, False):
        if chosen := {i: value for i, value in stores.items() if (i in per_row) is is_per_row}:
            cutter.add(chosen, is_per_row=is_per_row)
    stages = [each if isinstance(each, Reduction) else cutter.finished(each) for each in cutter.stages]
    temporaries = {~i: Temporary(steps[i].dtype.compute, cutter.varies[i] is _Varies.BY_ROW) for i in cutter.kept}
    temporaries |= {name: Temporary(dtype, False) for name, dtype in cutter.centred.items()}
    return Staged(_overlapped(stages, steps), temporaries)
