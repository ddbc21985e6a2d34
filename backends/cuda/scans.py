"""Running sums and products."""

from typing import Final

from typing_extensions import override

from xnpy.backends.bits import NAMES
from xnpy.backends.cuda.arguments import Struct
from xnpy.backends.cuda.declarations import constant
from xnpy.backends.cuda.launch import COMPUTABLE, Template, each, grid_for, grid_of
from xnpy.backends.cuda.memory import CudaOps, CudaStorage
from xnpy.core.dtypes import int64

_INSTANCES: Final = each(("Add", "Multiply"), COMPUTABLE)
_BY_THREAD: Final = Template("scans.cu", "scan_by_thread", _INSTANCES)
_BY_BLOCK: Final = Template("scans.cu", "scan_by_block", _INSTANCES)
_TOTAL_PARTS: Final = Template("scans.cu", "total_parts", _INSTANCES)
_PLAN, _RUN = Struct("scans.cu", "Scan"), constant("scans.cu", "RUN")
_MOST_THREADS: Final = constant("scans.cu", "MOST_THREADS")
_SPLIT_FROM: Final = 4
"""A line of fewer tiles is not worth the kernel that totals its parts."""


class ScanOps(CudaOps):
    @override
    def cumulative_sum(self, dst: CudaStorage, src: CudaStorage, /, *, outer: int, dim: int, inner: int) -> None:
        self._scan("Add", dst, src, outer, dim, inner)

    @override
    def cumulative_prod(self, dst: CudaStorage, src: CudaStorage, /, *, outer: int, dim: int, inner: int) -> None:
        self._scan("Multiply", dst, src, outer, dim, inner)

    def _scan(self, merge: str, dst: CudaStorage, src: CudaStorage, outer: int, dim: int, inner: int) -> None:
        stream, instance, lines = self._stream, (merge, NAMES[src.dtype]), outer * inner
        if dim <= 32 or (inner >= 8 and lines >= 1024):
            _BY_THREAD.launch(
                stream,
                instance,
                grid_for(lines),
                dst=dst.byte_offset,
                src=src.byte_offset,
                outer=outer,
                dim=dim,
                inner=inner,
            )
            return
        threads = min(-(-dim // (32 * _RUN)) * 32, _MOST_THREADS)
        tiles, room = -(-dim // (threads * _RUN)), max(4 * stream.device.processors // lines, 1)
        part_size = threads * _RUN * (tiles if tiles < _SPLIT_FROM else -(-tiles // room))
        parts = -(-dim // part_size)
        totals = self.alloc_uninit(int64, count=lines * parts) if parts > 1 else dst
        grid = grid_of(lines * parts, threads)
        plan = _PLAN.of(totals=totals.byte_offset, dim=dim, inner=inner, parts=parts, part_size=part_size)
        if parts > 1:
            _TOTAL_PARTS.launch(stream, instance, grid, src=src.byte_offset, plan=plan)
        _BY_BLOCK.launch(stream, instance, grid, dst=dst.byte_offset, src=src.byte_offset, plan=plan)
