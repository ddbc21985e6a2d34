"""Pooling and upsampling."""

from typing import Final

from typing_extensions import override

from xnpy.backends.bits import NAMES, WORDS
from xnpy.backends.cuda.launch import BOTH, FLOATS, WIDTHS, Template, blocks_for, each
from xnpy.backends.cuda.memory import CudaOps, CudaStorage
from xnpy.core.plans import Pool

_POOL: Final = Template("resampling.cu", "pool", "3q10q", each(BOTH, FLOATS))
_UPSAMPLE: Final = Template("resampling.cu", "upsample", "7q", each(WIDTHS))


def _pool(backend: CudaOps, average: bool, dst: CudaStorage, src: CudaStorage, plan: Pool) -> None:
    total = plan.dst.size
    if plan.is_global:
        reduce = backend.reduce_mean if average else backend.reduce_max
        reduce(dst, src, outer=total, dim=plan.src.size // total, inner=1)
        return
    down, across = zip(plan.src.shape[2:], plan.dst.shape[2:], plan.window, plan.stride, plan.padding, strict=True)
    _POOL.launch(
        backend._stream,
        (average, NAMES[dst.dtype]),
        blocks_for(total),
        dst.byte_offset,
        src.byte_offset,
        total,
        *down,
        *across,
    )


class ResamplingOps(CudaOps):
    @override
    def avg_pool2d(self, dst: CudaStorage, src: CudaStorage, /, *, plan: Pool) -> None:
        _pool(self, True, dst, src, plan)

    @override
    def max_pool2d(self, dst: CudaStorage, src: CudaStorage, /, *, plan: Pool) -> None:
        _pool(self, False, dst, src, plan)

    @override
    def upsample_nearest2d(
        self,
        dst: CudaStorage,
        src: CudaStorage,
        /,
        *,
        planes: int,
        height: int,
        width: int,
        dst_height: int,
        dst_width: int,
    ) -> None:
        total = planes * dst_height * dst_width
        sizes = total, height, width, dst_height, dst_width
        _UPSAMPLE.launch(self._stream, (WORDS[dst.dtype],), blocks_for(total), dst.byte_offset, src.byte_offset, *sizes)
