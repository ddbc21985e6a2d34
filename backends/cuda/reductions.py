"""The ops along one axis."""

from collections.abc import Callable
from typing import Final

from typing_extensions import override

from xnpy.backends.bits import NAMES
from xnpy.backends.cuda.launch import ALL, BLOCK, FLOATS, PACK_BYTES, Template, blocks_for, each, row_threads
from xnpy.backends.cuda.memory import CudaOps, CudaStorage
from xnpy.core.dtypes import int64
from xnpy.core.kinds import ArgReduceKind, ReduceKind

_REDUCERS: Final = [*each(["sum", "max", "min", "argmax", "argmin"], ALL), *each(["mean"], FLOATS)]
_ROWS: Final = Template("reductions.cu", "reduce_rows", "2q5q", _REDUCERS, enum="Kind")
_COLUMNS: Final = Template("reductions.cu", "reduce_columns", "3q5q", _REDUCERS, enum="Kind")
_MERGE_PARTS: Final = Template("reductions.cu", "merge_parts", "2q5q", _REDUCERS, enum="Kind")
_SCAN_BY_THREAD: Final = Template("reductions.cu", "scan_by_thread", "5q", each(ALL))
_SCAN_BY_BLOCK: Final = Template("reductions.cu", "scan_by_block", "5q", each(ALL))
_TOP_K: Final = Template("reductions.cu", "top_k", "7q", each(ALL))

_IN_FLIGHT: Final = 4
_BLOCKS_PER_PROCESSOR: Final = 4


def _power_of_two(at_least: int, at_most: int) -> int:
    return min(1 << (at_least - 1).bit_length(), at_most)


def _reduce(backend: CudaOps, kind: str, dst: CudaStorage, src: CudaStorage, outer: int, dim: int, inner: int) -> None:
    stream, instance, lanes = backend._stream, (kind, NAMES[src.dtype]), PACK_BYTES // src.dtype.itemsize
    launch: Callable[..., None]
    if inner == 1:
        # With rows enough to fill the GPU, one warp for each spares the barriers.
        widest = 32 if outer >= 32 * stream.device.processors else BLOCK
        width, height = row_threads(min(-(-dim // (lanes * _IN_FLIGHT)), widest))
        launch, blocks, turn = _ROWS.launch, -(-outer // height), width * lanes * _IN_FLIGHT
    else:
        windows = -(-inner // min(lanes, 8))
        width = _power_of_two(windows, 32 if dim > 8 * _IN_FLIGHT else BLOCK)
        height = _power_of_two(-(-dim // _IN_FLIGHT), BLOCK // width)
        launch, blocks, turn = _COLUMNS.launch_in_grids, outer * -(-windows // width), height * _IN_FLIGHT
    # A part is worth a second kernel only if it has several turns of the loop.
    turns = max(-(-dim // turn // max(stream.device.processors * _BLOCKS_PER_PROCESSOR // blocks, 1)), 4)
    parts = -(-dim // (turns * turn))
    plan = outer, dim, inner, parts, turns * turn
    states = backend.alloc_uninit(int64, count=2 * outer * inner * parts) if parts > 1 else dst
    launch(stream, instance, blocks * parts, states.byte_offset, src.byte_offset, *plan, width=width, height=height)
    if parts > 1:
        _MERGE_PARTS.launch(
            stream, instance, blocks_for(32 * outer * inner), dst.byte_offset, states.byte_offset, *plan
        )


def _line_threads(dim: int) -> int:
    return max(_power_of_two(-(-dim // 4), 1024), 32)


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
    def cumulative_sum(self, dst: CudaStorage, src: CudaStorage, /, *, outer: int, dim: int, inner: int) -> None:
        instance, arguments = (NAMES[src.dtype],), (dst.byte_offset, src.byte_offset, outer, dim, inner)
        if dim <= 32 or (inner >= 8 and outer * inner >= 1024):
            _SCAN_BY_THREAD.launch(self._stream, instance, blocks_for(outer * inner), *arguments)
        else:
            _SCAN_BY_BLOCK.launch(self._stream, instance, outer * inner, *arguments, width=_line_threads(dim))

    @override
    def top_k(
        self,
        values: CudaStorage,
        indices: CudaStorage,
        src: CudaStorage,
        /,
        *,
        outer: int,
        dim: int,
        inner: int,
        k: int,
    ) -> None:
        buffers = values.byte_offset, indices.byte_offset, src.byte_offset
        _TOP_K.launch_in_grids(
            self._stream, (NAMES[src.dtype],), outer * inner, *buffers, dim, inner, k, width=_line_threads(dim)
        )
