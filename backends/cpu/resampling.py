"""Pooling, upsampling and resampling."""

from typing_extensions import override

from xnpy.backends.bits import NAMES, WORDS
from xnpy.backends.cpu.launch import kernel
from xnpy.backends.cpu.memory import CpuStorage
from xnpy.core.accepting import accepts
from xnpy.core.backend import Backend
from xnpy.core.plans import Pool


def _pool(backend: Backend[CpuStorage], kind: str, dst: CpuStorage, src: CpuStorage, plan: Pool) -> None:
    (batch, channels, height, width), area = plan.dst.shape, plan.window[0] * plan.window[1]
    if plan.is_global:
        reduce = backend.reduce_max if kind == "max" else backend.reduce_mean
        reduce(dst, src, outer=batch * channels, dim=area, inner=1)
        return
    pool = kernel("resampling.pool", kind=kind, dtype=NAMES[dst.dtype])
    given = {"dst": dst.byte_offset, "src": src.byte_offset, "counts_padding": plan.count_include_pad}
    pool.run(batch * channels * height, area * (20 + width / 2), **given, plan=plan)


class ResamplingOps(Backend[CpuStorage]):
    @override
    @accepts(options=["ceil_mode", "excluded_padding"])
    def avg_pool2d(self, dst: CpuStorage, src: CpuStorage, /, *, plan: Pool) -> None:
        _pool(self, "clipped avg" if plan.ceil_mode or not plan.count_include_pad else "avg", dst, src, plan)

    @override
    @accepts(options=["ceil_mode"])
    def max_pool2d(self, dst: CpuStorage, src: CpuStorage, /, *, plan: Pool) -> None:
        _pool(self, "max", dst, src, plan)

    @override
    def upsample_nearest2d(
        self,
        dst: CpuStorage,
        src: CpuStorage,
        /,
        *,
        planes: int,
        height: int,
        width: int,
        dst_height: int,
        dst_width: int,
    ) -> None:
        kernel("resampling.upsample", dtype=WORDS[dst.dtype]).run(
            planes * dst_height,
            30 + 2 * dst_width,
            dst=dst.byte_offset,
            src=src.byte_offset,
            height=height,
            width=width,
            dst_height=dst_height,
            dst_width=dst_width,
        )

    @override
    def resample(
        self,
        dst: CpuStorage,
        src: CpuStorage,
        starts: CpuStorage,
        weights: CpuStorage,
        /,
        *,
        outer: int,
        dim: int,
        inner: int,
        size: int,
        taps: int,
    ) -> None:
        dtypes = {"result": NAMES[dst.dtype], "dtype": NAMES[src.dtype], "parameters": NAMES[weights.dtype]}
        given = {"dst": dst.byte_offset, "src": src.byte_offset, "starts": starts.byte_offset}
        given |= {"weights": weights.byte_offset, "dim": dim, "size": size, "taps": taps}
        if inner == 1:
            kernel("resampling.resample_last_axis", **dtypes).run(outer, taps * (20 + size), **given)
        else:
            kernel("resampling.resample_lines", **dtypes).run(
                outer * size, taps * (10 + inner / 4), **given, inner=inner
            )
