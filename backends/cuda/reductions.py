"""Reductions along one axis."""

import functools
from typing import Final

from typing_extensions import override

from xnpy.backends.bits import NAMES
from xnpy.backends.cuda.arguments import Slots, Struct
from xnpy.backends.cuda.declarations import constant
from xnpy.backends.cuda.device import Device
from xnpy.backends.cuda.launch import (
    BLOCK,
    COMPUTABLE,
    FLOATS,
    PACK_BYTES,
    Template,
    each,
    grid_for,
    grid_of,
    grids_of,
    power_of_two,
    row_threads,
)
from xnpy.backends.cuda.memory import CudaOps, CudaStorage
from xnpy.backends.cuda.stream import Grid
from xnpy.core.dtypes import int64
from xnpy.core.kinds import ArgReduceKind, ReduceKind
from xnpy.core.layout import CACHE_SIZE

_REDUCERS: Final = [*each(["sum", "prod", "max", "min", "argmax", "argmin"], COMPUTABLE), *each(["mean"], FLOATS)]
_ROWS: Final = Template("reductions.cu", "reduce_rows", _REDUCERS, scope="Kind")
_COLUMNS: Final = Template("reductions.cu", "reduce_columns", _REDUCERS, scope="Kind")
_MERGE_PARTS: Final = Template("reductions.cu", "merge_parts", _REDUCERS, scope="Kind")
_PLAN: Final = Struct("reductions.cu", "Reduction")

_IN_FLIGHT: Final = constant("reductions.cu", "IN_FLIGHT")
_BLOCKS_PER_PROCESSOR: Final = 4


@functools.lru_cache(maxsize=CACHE_SIZE)
def _grids(device: Device, lanes: int, outer: int, dim: int, inner: int) -> tuple[list[tuple[int, Grid]], int, Slots]:
    """The grids, each with its first block. Then the parts that a line is split into, and the kernels' `Reduction`."""
    if inner == 1:
        # With rows enough to fill the GPU, one warp for each spares the barriers.
        widest = 32 if outer >= 32 * device.processors else BLOCK
        width, height = row_threads(min(-(-dim // (lanes * _IN_FLIGHT)), widest))
        blocks, turn = -(-outer // height), width * lanes * _IN_FLIGHT
    else:
        windows = -(-inner // min(lanes, 8))
        width = min(power_of_two(windows), 32 if dim > 8 * _IN_FLIGHT else BLOCK)
        height = min(power_of_two(-(-dim // _IN_FLIGHT)), BLOCK // width)
        blocks, turn = outer * -(-windows // width), height * _IN_FLIGHT
    # A part is worth a second kernel only if it has several turns of the loop.
    turns = max(-(-dim // turn // max(device.processors * _BLOCKS_PER_PROCESSOR // blocks, 1)), 4)
    parts = -(-dim // (turns * turn))
    plan = _PLAN.of(outer=outer, dim=dim, inner=inner, parts=parts, part_size=turns * turn)
    grids = [(0, grid_of(blocks * parts, width, height))] if inner == 1 else grids_of(blocks * parts, width, height)
    return list(grids), parts, plan


def _reduce(backend: CudaOps, kind: str, dst: CudaStorage, src: CudaStorage, outer: int, dim: int, inner: int) -> None:
    stream, instance = backend._stream, (kind, NAMES[src.dtype])
    grids, parts, plan = _grids(stream.device, PACK_BYTES // src.dtype.itemsize, outer, dim, inner)
    states = backend.alloc_uninit(int64, count=2 * outer * inner * parts) if parts > 1 else dst
    for first, grid in grids:
        if inner == 1:
            _ROWS.launch(stream, instance, grid, dst=states.byte_offset, src=src.byte_offset, plan=plan)
        else:
            _COLUMNS.launch(
                stream, instance, grid, first_block=first, dst=states.byte_offset, src=src.byte_offset, plan=plan
            )
    if parts > 1:
        grid = grid_for(32 * outer * inner)
        _MERGE_PARTS.launch(stream, instance, grid, dst=dst.byte_offset, parts=states.byte_offset, plan=plan)


class ReductionOps(CudaOps):
    @override
    def reduce(
        self, dst: CudaStorage, src: CudaStorage, /, *, kind: ReduceKind, outer: int, dim: int, inner: int
    ) -> None:
        _reduce(self, kind, dst, src, outer, dim, inner)

    @override
    def arg_reduce(
        self, dst: CudaStorage, src: CudaStorage, /, *, kind: ArgReduceKind, outer: int, dim: int, inner: int
    ) -> None:
        _reduce(self, "arg" + kind, dst, src, outer, dim, inner)

    @override
    def reduce_mean(self, dst: CudaStorage, src: CudaStorage, /, *, outer: int, dim: int, inner: int) -> None:
        _reduce(self, "mean", dst, src, outer, dim, inner)

    @override
    def reduce_prod(self, dst: CudaStorage, src: CudaStorage, /, *, outer: int, dim: int, inner: int) -> None:
        _reduce(self, "prod", dst, src, outer, dim, inner)
