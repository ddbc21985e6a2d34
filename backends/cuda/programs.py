"""`run_program`: which kernel takes a plan, and on what grid."""

import functools
import operator
from typing import Final, NamedTuple

from typing_extensions import override

from xnpy.backends.cuda.arguments import Struct
from xnpy.backends.cuda.declarations import constant
from xnpy.backends.cuda.device import Device
from xnpy.backends.cuda.generated import MOST_SCALARS, Launch, ProgramTemplate, addresses_of, aligned_among, divisor
from xnpy.backends.cuda.launch import BLOCK, grid_of, row_threads
from xnpy.backends.cuda.memory import CudaOps, CudaStorage
from xnpy.backends.cuda.program_walk import Walk, size_of, walk_of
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
TUNE = dict(elements=2, rows=4, scattered_rows=2, long=2, long_threads=512, fill=4, few=1)


class Route(NamedTuple):
    template: ProgramTemplate
    arguments: tuple[int, ...]
    """The template's, after the program and the lanes."""
    grid: Grid
    splits: int = 1


def route_of(walk: Walk, processors: int) -> Route:
    windows, rows, row_axes = size_of(walk.windows), size_of(walk.rows), len(walk.windows)
    if not walk.rows:
        held = TUNE["elements"] if walk.lanes.packed else 1
        return Route(_ELEMENTS, (held,), grid_of(-(-windows // (held * BLOCK))))
    is_few = rows * windows <= processors * _MOST_THREADS * TUNE["few"] and windows <= _MOST_THREADS
    held = 1 if is_few else TUNE["rows"] if walk.lanes.packed else TUNE["scattered_rows"]
    if walk.are_rows_interleaved:
        # A warp takes neighbouring rows, and of each only the elements that lie together.
        together = size_of(walk.windows[: [axis.column for axis in walk.windows].index(1)])
        width = min(1 << (max(together, 4) - 1).bit_length(), 32)
        height = min(BLOCK // width, rows + -rows % (32 // width))
    else:
        width, height = row_threads(min(-(-windows // held), _MOST_THREADS))
    blocks = -(-rows // height)
    if width * held >= windows:
        return Route(_SHORT_ROWS, (row_axes, held), grid_of(blocks, width, height))
    # More launches pay only if the rows alone leave much of the card idle.
    wanted = processors * TUNE["fill"] * _MOST_THREADS // (blocks * width * height)
    splits = min(wanted, windows // (width * TUNE["long"] * 2), 16 * width)
    splits = splits if splits >= 4 else 1
    return Route(_LONG_ROWS, (row_axes, TUNE["long"]), grid_of(blocks * splits, width, height), splits)


@functools.lru_cache(maxsize=CACHE_SIZE)
def fits(plan: ProgramPlan) -> bool:
    """Whether the kernels' parameters hold the plan, however its buffers are aligned."""
    size = functools.reduce(operator.mul, plan.shape, 1)
    if len(plan.scalars) > MOST_SCALARS:
        return False
    # Tiles add an axis, and so may a lack of rows.
    if len(plan.shape) + 2 <= _MOST_AXES and size <= _MOST_WINDOWS:
        return True
    walks = walk_of(plan, 0), walk_of(plan, -1)
    return all(
        len(x.windows) + len(x.rows) <= _MOST_AXES and max(size_of(x.windows), size_of(x.rows)) <= _MOST_WINDOWS
        for x in walks
    )


@functools.lru_cache(maxsize=CACHE_SIZE)
def _laid_out(device: Device, plan: ProgramPlan, aligned: int) -> tuple[Launch, int, int]:
    """The launch, and where blocks share a row, the number of reductions and the bytes of their partial totals."""
    walk = walk_of(plan, aligned)
    template, arguments, grid, splits = route_of(walk, device.processors)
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
        least_lanes=min(least_lanes, walk.lanes.count),
        longer_until=longer_until,
        lane_stride=walk.along.every(walk.lane_step, 1).strides,
        scalar=(),
        splits=divisor(splits),
        axis=[_AXIS.of(extent=divisor(axis.extent), column=axis.column, stride=axis.strides) for axis in axes],
    )
    reductions = sum(step.kind in REDUCE_KINDS for step in plan.program.steps) if splits > 1 else 0
    return launch, reductions, 8 * reductions * size_of(walk.rows) * splits


@functools.lru_cache(maxsize=CACHE_SIZE)
def _prepared(device: Device, plan: ProgramPlan, aligned: int) -> tuple[Launch, int, int]:
    """A program such as `x / t` may bring a new number in every call, which must not cost a new layout."""
    launch, reductions, partial_bytes = _laid_out(device, plan.with_scalars([0] * len(plan.scalars)), aligned)
    return launch.with_scalars(plan), reductions, partial_bytes


class ProgramOps(CudaOps):
    @override
    @accepts(when=lambda plan: fits(plan))
    def run_program(self, /, *buffers: CudaStorage, plan: ProgramPlan) -> None:
        stream, addresses = self._stream, addresses_of(buffers, plan.layouts)
        launch, reductions, partial_bytes = _prepared(stream.device, plan, aligned_among(addresses))
        if not reductions:
            return launch(stream, addresses)
        partials = self.alloc_uninit(uint8, count=partial_bytes)
        addresses += [0] * (MOST_BUFFERS - len(addresses))
        for stage in range(reductions + 1):
            launch(stream, (*addresses, partials.byte_offset, stage))
        return None
