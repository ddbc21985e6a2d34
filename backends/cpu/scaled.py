"""Products with a scaled weight."""

import functools
from collections.abc import Callable
from typing import Final

from typing_extensions import override

from xnpy.backends.bits import NAMES
from xnpy.backends.cpu.gemm import stretches, tile_shape
from xnpy.backends.cpu.launch import kernel
from xnpy.backends.cpu.memory import CpuStorage
from xnpy.backends.cpu.threads import pool
from xnpy.core.backend import Backend
from xnpy.core.defaults.view import View
from xnpy.core.dtypes import DType
from xnpy.core.layout import CACHE_SIZE
from xnpy.core.plans import ScaledGemm
from xnpy.core.storage import Storage
from xnpy.kernels.cpu.target import LANES

_FEW_ROWS: Final = 8
"""With no more rows than this, widening the weight for each is faster than packing it into tiles."""


@functools.lru_cache(maxsize=CACHE_SIZE)
def _route(plan: ScaledGemm, dtype: DType, codes: DType, threads: int) -> Callable[..., None]:
    m, n, k = plan.m, plan.n, plan.k
    if m <= _FEW_ROWS:
        length, items = stretches(n, k * codes.itemsize)
        name, piece = "scaled.dots", {"length": length}
    else:
        height, width, items = tile_shape(1, m, n)
        name, piece = "scaled.tiled", {"height": height, "width": width}
    chosen = kernel(name, dtype=NAMES[dtype], codes=NAMES[codes], scales=NAMES[dtype.compute])
    return chosen.prepare(items, 50 + max(m, 4) * n * k / LANES / items, plan=plan, **piece)


class ScaledOps(Backend[CpuStorage]):
    @override
    def scaled_gemm(
        self,
        dst: CpuStorage,
        src: CpuStorage,
        weight: CpuStorage,
        scale: CpuStorage | None = None,
        /,
        *,
        plan: ScaledGemm,
    ) -> None:
        compute = dst.dtype.compute
        scales: Storage
        if scale is None:
            scales = self.cst(compute, value=1, count=plan.scales.size)
        else:
            scales = scale if scale.dtype is compute else View(self, scale, plan.scales).copy(compute).storage
        run = _route(plan, dst.dtype, weight.dtype, pool.size)
        run(dst=dst.byte_offset, src=src.byte_offset, weight=weight.byte_offset, scale=scales.byte_offset)
