"""`run_program`: which kernel takes a plan, and on what grid."""

import functools
import math
from collections.abc import Iterator
from typing import Final, NamedTuple

from typing_extensions import override

from xnpy.backends.cuda.arguments import Struct
from xnpy.backends.cuda.declarations import constant
from xnpy.backends.cuda.device import Device
from xnpy.backends.cuda.generated import (
    Launch,
    ProgramTemplate,
    TemplateArguments,
    addresses_of,
    aligned_among,
    for_all_buffers,
    has_room_for_scalars,
)
from xnpy.backends.cuda.launch import BLOCK, divisor, grid_of, power_of_two, row_threads
from xnpy.backends.cuda.memory import CudaOps, CudaStorage
from xnpy.backends.cuda.program_walk import Walk, most_axes, odd_among, size_of, walk_of
from xnpy.backends.cuda.stream import Grid
from xnpy.core.accepting import accepts
from xnpy.core.dtypes import uint8
from xnpy.core.kinds import REDUCE_KINDS
from xnpy.core.layout import CACHE_SIZE
from xnpy.core.programs.plans import ProgramPlan
from xnpy.core.programs.program import MOST_BUFFERS

_MOST_AXES, _MOST_THREADS = constant("programs.cu", "MOST_AXES"), constant("programs.cu", "MOST_THREADS")
_MOST_WINDOWS: Final = 2**31 - 2**22
_ELEMENTS, _SHORT_ROWS, _LONG_ROWS = (
    ProgramTemplate("programs.cu", name, MOST_BUFFERS + 2)
    for name in ("map_elements", "map_short_rows", "map_long_rows")
)
_AXIS: Final = Struct("programs.cu", "ProgramAxis")
_HELD_BY_ELEMENTS, _HELD_BY_LONG_ROWS = 2, 2
"""The windows that a thread holds at a time."""
_BLOCKS_TO_FILL: Final = 4
"""The blocks of the largest size that fill one processor."""


class Route(NamedTuple):
    template: ProgramTemplate
    arguments: tuple[int, ...]
    """The template arguments after the program and the lanes."""
    grid: Grid
    splits: int = 1


def _held_by_short_rows(walk: Walk, processors: int) -> int:
    windows = size_of(walk.windows)
    if windows <= _MOST_THREADS and size_of(walk.rows) * windows <= processors * _MOST_THREADS:
        # The card is not full, so the time is that of one thread.
        return 1
    return 4 if walk.lanes.in_packs and windows > 16 else 2


def _route_of(walk: Walk, itemsize: int, processors: int) -> Route:
    windows, rows, row_axes = size_of(walk.windows), size_of(walk.rows), len(walk.windows)
    if not walk.rows:
        held = _HELD_BY_ELEMENTS if walk.lanes.in_packs else 1
        return Route(_ELEMENTS, (held,), grid_of(-(-windows // (held * BLOCK))))
    held = _held_by_short_rows(walk, processors)
    if walk.are_rows_interleaved:
        # A warp takes a sector of neighbouring rows, and of each row only the elements that lie together.
        width = min(power_of_two(max(size_of(walk.windows[: walk.place]), itemsize)), 32)
        height = min(BLOCK // width, rows + -rows % (32 // width))
    else:
        width, height = row_threads(min(-(-windows // held), _MOST_THREADS))
    blocks = -(-rows // height)
    if width * held >= windows:
        return Route(_SHORT_ROWS, (row_axes, held), grid_of(blocks, width, height))
    wanted = processors * _BLOCKS_TO_FILL * _MOST_THREADS // (blocks * width * height)
    splits = min(wanted, windows // (2 * width * _HELD_BY_LONG_ROWS), 16 * width)
    # More launches pay only if the rows alone leave most of the card idle.
    splits = splits if splits >= _BLOCKS_TO_FILL else 1
    return Route(_LONG_ROWS, (row_axes, _HELD_BY_LONG_ROWS), grid_of(blocks * splits, width, height), splits)


def instances_for(plan: ProgramPlan) -> Iterator[tuple[ProgramTemplate, TemplateArguments]]:
    """The kernels for buffers that lie like the plan's, of any size and alignment."""
    for walk in (walk_of(plan, -1), walk_of(plan, 0)):
        start, row_axes = (plan.program, walk.lanes), len(walk.windows)
        if not walk.rows:
            yield _ELEMENTS, (*start, *_route_of(walk, 1, 1).arguments)
            continue
        yield _LONG_ROWS, (*start, row_axes, _HELD_BY_LONG_ROWS)
        yield from ((_SHORT_ROWS, (*start, row_axes, held)) for held in (1, 2, 4)[: 3 if walk.lanes.in_packs else 2])


@functools.lru_cache(maxsize=CACHE_SIZE)
def fits(plan: ProgramPlan) -> bool:
    """Whether the kernels' parameters hold the plan, however its buffers are aligned."""
    if not has_room_for_scalars(plan):
        return False
    # Tiles add an axis, and so may a lack of rows.
    if len(plan.shape) + 2 <= _MOST_AXES and math.prod(plan.shape) <= _MOST_WINDOWS:
        return True
    walks = walk_of(plan, 0), walk_of(plan, -1)
    counts = (size_of(axes) for walk in walks for axes in (walk.windows, walk.rows))
    return most_axes(plan) <= _MOST_AXES and max(counts) <= _MOST_WINDOWS


@functools.lru_cache(maxsize=CACHE_SIZE)
def _laid_out(device: Device, plan: ProgramPlan, aligned: int, odd: int) -> tuple[Launch, int, int]:
    """The launch, and where blocks share a row, the number of reductions and the bytes of their partial totals."""
    walk = walk_of(plan, aligned, odd)
    template, arguments, grid, splits = _route_of(walk, plan.dtypes[walk.lead].itemsize, device.processors)
    axes, (least_lanes, longer_until) = [*walk.windows, *walk.rows], divmod(walk.along.extent, walk.lane_step)
    launch = template.prepare(
        device,
        (plan.program, walk.lanes, *arguments),
        grid,
        address=(),
        partials=0,
        stage=0,
        rank=len(axes),
        windows=size_of(walk.windows),
        rows=size_of(walk.rows),
        least_lanes=min(least_lanes, walk.lanes.length),
        longer_until=longer_until,
        lane_stride=walk.along.every(walk.lane_step, 1).strides,
        scalar=(),
        splits=divisor(splits),
        axis=[_AXIS.of(extent=divisor(axis.extent), column=axis.column, stride=axis.strides) for axis in axes],
    )
    reductions = sum(step.kind in REDUCE_KINDS for step in plan.program.steps) if splits > 1 else 0
    return launch, reductions, 8 * reductions * size_of(walk.rows) * splits


@functools.lru_cache(maxsize=CACHE_SIZE)
def _prepared(device: Device, plan: ProgramPlan, aligned: int, odd: int) -> tuple[Launch, int, int]:
    """`_laid_out` with the plan's scalars. It is cached without them, as `x / t` may bring a new one in every call."""
    launch, reductions, partial_bytes = _laid_out(device, plan._with_scalars([0] * len(plan.scalars)), aligned, odd)
    return launch._with_scalars(plan), reductions, partial_bytes


def run(backend: CudaOps, buffers: tuple[CudaStorage, ...], plan: ProgramPlan) -> None:
    """`backend.run_program` for an op that has passed its own guard. A plan that fits skips the second one."""
    if not fits(plan):
        backend.run_program(*buffers, plan=plan)
        return
    stream, addresses = backend._stream, addresses_of(buffers, plan.layouts)
    aligned = aligned_among(addresses)
    odd = 0 if aligned == -1 else odd_among(plan, addresses)
    launch, reductions, partial_bytes = _prepared(stream.device, plan, aligned, odd)
    if not reductions:
        launch(stream, addresses)
        return
    partials = backend.alloc_uninit(uint8, count=partial_bytes)
    for stage in range(reductions + 1):
        launch(stream, (*for_all_buffers(addresses), partials.byte_offset, stage))


class ProgramOps(CudaOps):
    @override
    @accepts(when=lambda plan: fits(plan))
    def run_program(self, /, *buffers: CudaStorage, plan: ProgramPlan) -> None:
        run(self, buffers, plan)
