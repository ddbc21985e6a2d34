"""Pooling, upsampling and resampling."""

import functools
from typing import Final

from typing_extensions import override

from xnpy.backends.bits import NAMES, WORDS
from xnpy.backends.cuda.arguments import Slots, Struct
from xnpy.backends.cuda.declarations import constant
from xnpy.backends.cuda.launch import (
    BOTH,
    FLOATS,
    HALVES,
    OR_WIDER,
    PACK_BYTES,
    WIDTHS,
    Template,
    each,
    grid_for,
    windows_per_row,
)
from xnpy.backends.cuda.memory import CudaOps, CudaStorage
from xnpy.core.accepting import accepts
from xnpy.core.layout import CACHE_SIZE
from xnpy.core.plans import Pool

_POOL: Final = Template("resampling.cu", "pool", [*each([True], BOTH, FLOATS), *each([False], [False], FLOATS)])
_UPSAMPLE: Final = Template("resampling.cu", "upsample", each(WIDTHS))
_PLAN, _AXIS = Struct("resampling.cu", "Pool"), Struct("resampling.cu", "PoolAxis")
_LINES, _LAST_AXIS = (
    Template("resampling.cu", name, [*OR_WIDER, *each(["float32"], HALVES)])
    for name in ("resample_lines", "resample_last_axis")
)
_FILTER, _RESAMPLED_ROWS = Struct("resampling.cu", "Filter"), constant("resampling.cu", "RESAMPLED_ROWS")


@functools.lru_cache(maxsize=CACHE_SIZE)
def _axes(plan: Pool) -> Slots:
    down, across = (
        _AXIS.of(
            inputs=plan.src.shape[i],
            outputs=plan.dst.shape[i],
            window=plan.window[i],
            stride=plan.stride[i],
            padding=plan.padding[i],
            counted_padding=plan.padding[i] * plan.count_include_pad,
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
        (average, average and (plan.ceil_mode or not plan.count_include_pad), NAMES[dst.dtype]),
        grid_for(total),
        dst=dst.byte_offset,
        src=src.byte_offset,
        total=total,
        plan=_axes(plan),
    )


class ResamplingOps(CudaOps):
    @override
    @accepts(options=["ceil_mode", "excluded_padding"])
    def avg_pool2d(self, dst: CudaStorage, src: CudaStorage, /, *, plan: Pool) -> None:
        _pool(self, True, dst, src, plan)

    @override
    @accepts(options=["ceil_mode"])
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

    @override
    def resample(
        self,
        dst: CudaStorage,
        src: CudaStorage,
        starts: CudaStorage,
        weights: CudaStorage,
        /,
        *,
        outer: int,
        dim: int,
        inner: int,
        size: int,
        taps: int,
    ) -> None:
        stream, instance = self._stream, (NAMES[dst.dtype], NAMES[src.dtype])
        filter = _FILTER.of(starts=starts.byte_offset, weights=weights.byte_offset, dim=dim, size=size, taps=taps)
        given = {"dst": dst.byte_offset, "src": src.byte_offset, "filter": filter}
        if inner == 1:
            _LAST_AXIS.launch(stream, instance, grid_for(-(-outer // _RESAMPLED_ROWS) * size), **given, rows=outer)
            return
        lanes = PACK_BYTES // max(dst.dtype.itemsize, src.dtype.itemsize)
        windows = windows_per_row(dst.byte_offset, dst.dtype.itemsize, inner, inner, lanes)
        total = outer * size * windows
        _LINES.launch(stream, instance, grid_for(total), **given, total=total, windows=windows, inner=inner)
