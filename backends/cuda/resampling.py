"""Pooling and upsampling."""

import functools
from typing import Final

from typing_extensions import override

from xnpy.backends.bits import NAMES, WORDS
from xnpy.backends.cuda.arguments import Slots, Struct
from xnpy.backends.cuda.launch import BOTH, FLOATS, WIDTHS, Template, each, grid_for, windows_per_row
from xnpy.backends.cuda.memory import CudaOps, CudaStorage
from xnpy.core.layout import CACHE_SIZE
from xnpy.core.plans import Pool

_POOL: Final = Template("resampling.cu", "pool", each(BOTH, FLOATS))
_UPSAMPLE: Final = Template("resampling.cu", "upsample", each(WIDTHS))
_PLAN, _AXIS = Struct("resampling.cu", "Pool"), Struct("resampling.cu", "PoolAxis")


@functools.lru_cache(maxsize=CACHE_SIZE)
def _axes(plan: Pool) -> Slots:
    down, across = (
        _AXIS.of(
            inputs=plan.src.shape[i],
            outputs=plan.dst.shape[i],
            window=plan.window[i],
            stride=plan.stride[i],
            padding=plan.padding[i],
        )
        for i in (-2, -1)
    )
    return _PLAN.of(down=down, across=across)


def _pool(backend: CudaOps, average: bool, dst: CudaStorage, src: CudaStorage, plan: Pool) -> None:
    total = plan.dst.size
    if plan.is_global:
        reduce = backend.reduce_mean if average else backend.reduce_max
        reduce(dst, src, outer=total, dim=plan.src.size // total, inner=1)
        return
    _POOL.launch(
        backend._stream,
        (average, NAMES[dst.dtype]),
        grid_for(total),
        dst=dst.byte_offset,
        src=src.byte_offset,
        total=total,
        plan=_axes(plan),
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
        windows = windows_per_row(dst.byte_offset, dst.dtype.itemsize, dst_width, dst_width)
        total = planes * dst_height * windows
        _UPSAMPLE.launch(
            self._stream,
            (WORDS[dst.dtype],),
            grid_for(total),
            dst=dst.byte_offset,
            src=src.byte_offset,
            total=total,
            windows=windows,
            height=height,
            width=width,
            dst_height=dst_height,
            dst_width=dst_width,
        )
