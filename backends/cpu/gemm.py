"""Matrix products."""

import functools
from collections.abc import Callable
from typing import Final

from typing_extensions import override

from xnpy.backends.bits import NAMES
from xnpy.backends.cpu import blas
from xnpy.backends.cpu.launch import kernel, piece_size, run_in_python
from xnpy.backends.cpu.memory import CpuStorage
from xnpy.backends.cpu.selection import selected
from xnpy.backends.cpu.threads import pool
from xnpy.core import host
from xnpy.core.backend import Backend
from xnpy.core.dtypes import DType, float32, float64
from xnpy.core.layout import CACHE_SIZE, Layout
from xnpy.core.plans import Gemm
from xnpy.kernels.cpu.target import LANES, STRIP_COLUMNS, TILE_COLUMNS, TILE_ROWS

FEW_ROWS: Final = 8
"""With no more rows than this, reading the other operand where it lies is faster than packing it into tiles."""

ROW_MULTIPLE: Final = 12
"""A tile whose height is a multiple of this has only whole panels, on any target."""

_STRETCH_BYTES: Final = 1 << 19
"""A work item that streams this many bytes is long enough for the processor's prefetcher."""

_BLAS_FROM: Final = {float32: 1 << 33, float64: 1 << 21}
"""The multiply-adds for one matrix from which BLAS takes a product.

BLAS's threads keep spinning after a call, which slows the next kernels. Only a long product gains more than that costs.
"""


def tile_shape(others: int, m: int, n: int) -> tuple[int, int, int]:
    """The height and width of the tiles of `others` (m, n) results, and how many tiles there are."""
    panel_columns = selected().target.panel_columns
    width = piece_size(n, TILE_COLUMNS, panel_columns, others * -(-m // TILE_ROWS) if n > m else pool.size)
    height = piece_size(m, TILE_ROWS, ROW_MULTIPLE, others * -(-n // width))
    return height, width, others * -(-m // height) * -(-n // width)


def stretches(rows: int, row_bytes: float) -> tuple[int, int]:
    """How many rows of a streamed operand a work item takes, and how many items there are.

    The processor's prefetcher needs time to pick up each new item, so a thread gets several only if they are long.
    """
    each = max(1, min(int(rows * row_bytes) // (pool.size * _STRETCH_BYTES), 4))
    length = -(-rows // (pool.size * each))
    return length, -(-rows // length)


def _is_adjacent(layout: Layout, axis: int) -> bool:
    return layout.strides[axis] == 1 or layout.shape[axis] == 1


@functools.lru_cache(maxsize=CACHE_SIZE)
def route(plan: Gemm, dtype: DType, threads: int) -> tuple[Callable[..., None], bool]:
    """The launch for a plan, and whether it takes the operands swapped, to compute the transposed product.

    As in the other cached launches, `threads` is only part of the key: the tiles depend on the pool's size.
    """
    swapped = plan.n < plan.m and plan.n <= FEW_ROWS
    plan = plan.transposed() if swapped else plan
    batch, m, n, k = plan.batch, plan.m, plan.n, plan.k
    piece: dict[str, object]
    if m <= FEW_ROWS and k >= LANES and _is_adjacent(plan.lhs, 2) and _is_adjacent(plan.rhs, 1):
        length, items = stretches(batch * n, k * dtype.itemsize)
        name, piece = "gemm.dots", {"length": length}
    elif m <= FEW_ROWS and _is_adjacent(plan.rhs, 2):
        width = piece_size(n, STRIP_COLUMNS, LANES, batch)
        name, items, piece = "gemm.scaled_rows", batch * -(-n // width), {"width": width}
    else:
        height, width, items = tile_shape(batch, m, n)
        name, piece = "gemm.tiled", {"height": height, "width": width, "after": b""}
    cycles = 50 + batch * max(m, 4) * n * k / LANES / items
    return kernel(name, dtype=NAMES[dtype]).prepare(items, cycles, plan=plan, **piece), swapped


def _suits_blas(plan: Gemm, dtype: DType) -> bool:
    def is_matrix(layout: Layout) -> bool:
        (_, rows, columns), (_, row, column) = layout.shape, layout.strides
        return (column == 1 and row >= columns) or (row == 1 and column >= rows)

    return (
        plan.m * plan.n * plan.k >= _BLAS_FROM[dtype]
        and min(plan.m, plan.n) > FEW_ROWS
        and all(map(is_matrix, (plan.dst, plan.lhs, plan.rhs)))
    )


def is_tiled(plan: Gemm, dtype: DType) -> bool:
    """Whether the product is sure to go to the tiled kernel, with its operands as they are."""
    return min(plan.m, plan.n) > FEW_ROWS and not (dtype in _BLAS_FROM and _suits_blas(plan, dtype))


class GemmOps(Backend[CpuStorage]):
    @override
    def gemm(self, dst: CpuStorage, lhs: CpuStorage, rhs: CpuStorage, /, *, plan: Gemm) -> None:
        dtype = dst.dtype
        if plan.m > FEW_ROWS and dtype in _BLAS_FROM and _suits_blas(plan, dtype):
            operands = host.strided(lhs.array, plan.lhs), host.strided(rhs.array, plan.rhs)
            run_in_python(functools.partial(blas.multiply, host.strided(dst.array, plan.dst), *operands))
            return
        run, swapped = route(plan, dtype, pool.size)
        if swapped:
            lhs, rhs = rhs, lhs
        run(dst=dst.byte_offset, lhs=lhs.byte_offset, rhs=rhs.byte_offset)
