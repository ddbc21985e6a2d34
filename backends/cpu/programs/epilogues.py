"""A program after a product. The product's kernel runs its table of calls on each tile of sums, in the cache."""

import functools
from collections.abc import Sequence
from typing import Final, NamedTuple, cast

from xnpy.backends.cpu.programs.calls import Place, Table
from xnpy.backends.cpu.programs.launches import Operands, operands_of, packed_scalars, places_of
from xnpy.backends.cpu.programs.stages import Ahead, Map, cut
from xnpy.backends.cpu.programs.tiling import Axis, Tiling
from xnpy.core.layout import CACHE_SIZE, Layout
from xnpy.core.programs.plans import ProgramPlan
from xnpy.core.programs.program import Program
from xnpy.kernels.cpu.target import IN_SCRATCH, SUMS_PITCH, TILE_COLUMNS, TILE_ROWS, TILE_SUMS

_MOST_GATHERED: Final = 3
"""How many operands that are not adjacent along a tile's rows find room in scratch, beside the sums."""


class Sums(NamedTuple):
    """The largest tile, and where it lies in scratch."""

    height: int = TILE_ROWS
    width: int = TILE_COLUMNS
    pitch: int = SUMS_PITCH
    offset: int = 0


def as_matrices(after: ProgramPlan) -> list[Layout] | None:
    """The program's layouts as (entries, rows, columns), where a plane is one row. None if tiles cannot serve them."""
    layouts = list(after.layouts)
    if len(after.shape) == 4:
        *outer, height, width = after.shape
        for i, layout in enumerate(layouts):
            *strides, down, across = layout.strides
            if min(height, width) > 1 and down != across * width:
                return None
            layouts[i] = Layout((*outer, height * width), (*strides, across if width > 1 else down), layout.offset)
    steps = [layout.strides[2] for layout in layouts]
    gathered = sum(step != 1 and (step != 0 or i < after.writes) for i, step in enumerate(steps) if i != after.writes)
    return layouts if gathered <= _MOST_GATHERED else None


@functools.lru_cache(maxsize=CACHE_SIZE)
def _on_sums(program: Program) -> tuple[Map, Operands]:
    """The program's one stage, which reads the sums as they are, not rounded to a half type."""
    steps = list(program.steps)
    first = next(i for i, step in enumerate(steps) if step.kind == "load")
    steps[first] = steps[first]._replace(dtype=steps[first].dtype.compute)
    program = Program(steps)
    return cast(Map, cut(program.steps, ()).stages[0]), operands_of(program)


def table_after(after: ProgramPlan, layouts: Sequence[Layout], sums: Sums) -> bytes:
    """The table of calls on a tile of sums. The caller appends the addresses of the program's buffers."""
    stage, operands = _on_sums(after.program)
    axes = [Axis(layouts[0].shape[i], False, tuple([each.strides[i] for each in layouts])) for i in (2, 1, 0)]
    tiling = Tiling(axes, down=1, across=0, height=sums.height, width=sums.width)
    places = places_of(operands, tiling, (1, 1, 1))
    for (name, dtype), layout in zip(operands[len(after.scalars) :], layouts, strict=True):
        places[name] = places[name]._replace(offset=layout.offset * dtype.itemsize)
    name, dtype = operands[len(after.scalars) + after.writes]
    places[name] = Place(IN_SCRATCH, sums.offset * dtype.itemsize, dtype, sums.pitch, 1, [0, 0, 0])
    table = Table(tiling, places, {}, used=2 * TILE_SUMS * dtype.itemsize)
    # Each row of a tile is a short stream of its own, which the processor would not fetch in time.
    names = [name for name, _ in operands[len(after.scalars) :]]
    fetched = [names[i] for i, each in enumerate(layouts) if i != after.writes and 0 not in each.strides[1:]]
    stage = stage.prefetching(fetched[:2], Ahead.LATER_ROW, after.program.steps)
    return table.packed([stage]) + packed_scalars(after.scalars)
