"""Products with chosen experts, by the kernels of plain products on rows that are sorted by expert."""

import functools
from collections.abc import Callable
from typing import Any, Final, NamedTuple

from typing_extensions import override

from xnpy.backends.bits import NAMES
from xnpy.backends.cpu import arguments, gemm, quantized
from xnpy.backends.cpu.entry import this_thread
from xnpy.backends.cpu.launch import Kernel, kernel, raise_if_faulted
from xnpy.backends.cpu.memory import CpuStorage
from xnpy.backends.cpu.selection import selected
from xnpy.backends.cpu.threads import pool
from xnpy.backends.integers import as_int64
from xnpy.core.backend import Backend
from xnpy.core.defaults.view import View
from xnpy.core.dtypes import DType, int64
from xnpy.core.formats import BLOCK_FORMATS
from xnpy.core.layout import CACHE_SIZE, Layout, dense
from xnpy.core.plans import ExpertGemm, Gemm
from xnpy.kernels.cpu.geometry import Experts, Way
from xnpy.kernels.cpu.target import (
    CHUNKS_PER_THREAD,
    LANES,
    PANEL_VECTORS,
    ROUNDED_BLOCK,
    ROUNDED_BYTES,
    STRIP_COLUMNS,
    TILE_COLUMNS,
    TILE_ROWS,
)

_STRIP: Final = 64
"""The rows of an expert's weight in one work item of a streaming kernel. That kernel joins adjacent items."""


class _Inner(NamedTuple):
    """A kernel for plain products, whose addresses are dst, src and the weight."""

    kernel: Kernel
    numbers: dict[str, Any]
    height: int
    width: int
    src_pitch: int

    def packed(self, first_word: int, n: int) -> tuple[Way, bytes]:
        """The record by which `experts.multiply` calls this kernel, and its arguments with every address 0."""
        addresses, slots, _ = signature = self.kernel.signature
        block = arguments.packer(self.kernel.name, signature)(**dict.fromkeys(addresses, 0), **self.numbers)
        m = len(addresses) + next(i for i, slot in enumerate(slots) if slot.parameter + slot.path in ("m", "plan.m"))
        way = Way(self.kernel.address, first_word, len(block) // 8, m, self.height, -(-n // self.width), self.src_pitch)
        return way, block


def _plain(plan: ExpertGemm, dtype: DType) -> tuple[_Inner, _Inner, int]:
    """The kernel for an expert with few rows, that for one with many, and the most rows that are few."""
    n, k, (_, row, column), pitch = plan.n, plan.k, plan.weight.strides, plan.k * dtype.itemsize
    sides = Gemm(dense((1, 2, k)), Layout((1, k, n), (0, column, row), plan.weight.offset))

    def inner(name: str, height: int, width: int, /, **numbers: Any) -> _Inner:
        return _Inner(kernel(name, dtype=NAMES[dtype]), {"plan": sides, **numbers}, height, width, pitch)

    many = inner("gemm.tiled", TILE_ROWS, TILE_COLUMNS, height=TILE_ROWS, width=TILE_COLUMNS, after=b"")
    if column == 1 and k >= LANES:
        return inner("gemm.dots", gemm.FEW_ROWS, _STRIP, length=_STRIP), many, gemm.FEW_ROWS
    if row == 1:
        width = STRIP_COLUMNS // 2
        return inner("gemm.scaled_rows", gemm.FEW_ROWS, width, width=width), many, gemm.FEW_ROWS
    return many, many, 0


def _packed(plan: ExpertGemm, dtype: DType) -> tuple[_Inner, _Inner, int]:
    """As `_plain`, for a quantized weight."""
    assert plan.format
    choices, sizes = {"format": BLOCK_FORMATS[plan.format], "dtype": NAMES[dtype]}, {"m": 0, "n": plan.n, "k": plan.k}
    height, width = quantized.TILE_ROWS, PANEL_VECTORS * selected().target.dot_lanes
    pitch, rounded_pitch = plan.k * dtype.itemsize, plan.k // ROUNDED_BLOCK * ROUNDED_BYTES
    few = _Inner(kernel("quantized_dots.dots", height=1, **choices), {"length": _STRIP, **sizes}, 1, _STRIP, pitch)
    many = _Inner(kernel("quantized_tiles.tiled", **choices), {"height": height, **sizes}, height, width, rounded_pitch)
    return few, many, 2 if quantized.fits_scratch(1, plan.k) else 0


@functools.lru_cache(maxsize=CACHE_SIZE)
def _prepared(plan: ExpertGemm, dtype: DType, threads: int) -> tuple[Callable[..., None], int]:
    """The launch, and how many rows are few."""
    for_few, for_many, few_rows = (_packed if plan.format else _plain)(plan, dtype)
    few, first_block = for_few.packed(0, plan.n)
    many, second_block = for_many.packed(few.words, plan.n)
    pitch = plan.weight.size // plan.experts if plan.format else plan.weight.strides[0] * dtype.itemsize
    experts = Experts(plan.experts, pitch, plan.n * dtype.itemsize, few_rows, reading=8)
    shares = threads * CHUNKS_PER_THREAD
    cycles = 4 * plan.dst.size * plan.k / LANES / shares
    multiply, blocks = kernel("experts.multiply"), first_block + second_block
    return multiply.prepare(shares, cycles, experts=experts, few=few, many=many, shares=shares, blocks=blocks), few_rows


class ExpertOps(Backend[CpuStorage]):
    @override
    def expert_gemm(
        self, dst: CpuStorage, src: CpuStorage, weight: CpuStorage, ids: CpuStorage, /, *, plan: ExpertGemm
    ) -> None:
        pairs, n, k = plan.ids.size, plan.n, plan.k
        ends, sources, places = (self.alloc_uninit(int64, count=count) for count in (plan.experts, pairs, pairs))
        wide = as_int64(self, ids, pairs)
        kernel("experts.sort").run(
            1,
            0,
            ends=ends.byte_offset,
            sources=sources.byte_offset,
            places=places.byte_offset,
            ids=wide.byte_offset,
            fault=this_thread.fault.address,
            pairs=pairs,
            experts=plan.experts,
            pairs_per_row=plan.pairs_per_row,
        )
        raise_if_faulted("expert_gemm", "ids", ids.dtype, 0, plan.experts - 1)
        rows, results = self.alloc_uninit(src.dtype, count=pairs * k), self.alloc_uninit(dst.dtype, count=pairs * n)
        self.index_select(rows, src, sources, outer=1, dim=plan.src.size // k, inner=k, id_count=pairs)
        run, few_rows = _prepared(plan, dst.dtype, pool.size)
        rounded = quantized.rounded(self, rows, plan.format, pairs * k) if plan.format and pairs > few_rows else rows
        run(
            dst=results.byte_offset,
            few_src=rows.byte_offset,
            many_src=rounded.byte_offset,
            weight=View(self, weight, plan.weight).address if plan.format else weight.byte_offset,
            ends=ends.byte_offset,
        )
        self.index_select(dst, results, places, outer=1, dim=pairs, inner=n, id_count=pairs)
