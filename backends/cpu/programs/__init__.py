"""Programs, which also serve the elementwise ops on strided operands.

stages     cuts a program at its reductions, into elementwise stages that each compile to a small kernel
tiling     chooses the tiles in which the operands are walked
calls      lists the kernels to call on a tile: stages, reductions, and copies for strided operands
launches   puts those together for one call's layouts
epilogues  lists such calls for the tiles of a product
"""

import functools
from collections.abc import Callable, Sequence
from typing import Final

from typing_extensions import override

from xnpy.backends.cpu import convolution, gemm
from xnpy.backends.cpu.entry import int64s
from xnpy.backends.cpu.memory import CpuStorage
from xnpy.backends.cpu.programs.calls import stage_kernel
from xnpy.backends.cpu.programs.epilogues import Sums, as_matrices, table_after
from xnpy.backends.cpu.programs.launches import launcher, packed_scalars
from xnpy.backends.cpu.threads import pool
from xnpy.core.accepting import accepts
from xnpy.core.backend import Backend
from xnpy.core.layout import CACHE_SIZE
from xnpy.core.plans import Conv, Gemm
from xnpy.core.programs.plans import FusedProduct, ProgramPlan
from xnpy.core.programs.program import Program

MOST_STAGES: Final = 4096
"""New programs are declined past this many stages. Code is never freed, as a tape or a thread may still use it."""

_taken: Final[set[Program]] = set()


def _has_room_for(program: Program) -> bool:
    if program in _taken:
        return True
    if max(len(_taken), stage_kernel.cache_info().currsize) >= MOST_STAGES:
        return False
    _taken.add(program)
    return True


def _takes(plan: ProgramPlan) -> bool:
    return _has_room_for(plan.program)


@functools.lru_cache(maxsize=CACHE_SIZE)
def prepared(plan: ProgramPlan) -> Callable[[Sequence[CpuStorage]], None]:
    """A launch that needs only the buffers. Its kernels are compiled or loaded here."""
    run = launcher(plan.program, plan.shape, plan.layouts, plan.row_axes)
    return functools.partial(run, packed_scalars(plan.scalars))


@functools.lru_cache(maxsize=CACHE_SIZE)
def _has_tiles(plan: FusedProduct) -> bool:
    """Whether the program can run on the product's tiles.

    Fusing gains nothing for other products: their results are small beside their operands, or do not come in tiles.
    """
    product = plan.product
    if isinstance(product, Conv):
        is_tiled = not (found := convolution.as_product(product)) or gemm.is_tiled(found[0], plan.dtype)
    else:
        is_tiled = isinstance(product, Gemm) and gemm.is_tiled(product, plan.dtype)
    return is_tiled and not plan.before and as_matrices(plan.after) is not None


def _takes_product(plan: FusedProduct) -> bool:
    return _has_tiles(plan) and _has_room_for(plan.after.program)


@functools.lru_cache(maxsize=CACHE_SIZE)
def _table(plan: FusedProduct) -> bytes:
    product = plan.product
    sums = Sums() if isinstance(product, Gemm) else Sums(*convolution.tile_of_sums(product, plan.dtype))
    return table_after(plan.after, as_matrices(plan.after) or (), sums)


class ProgramOps(Backend[CpuStorage]):
    @override
    @accepts(when=_takes)
    def run_program(self, /, *buffers: CpuStorage, plan: ProgramPlan) -> None:
        prepared(plan)(buffers)

    @override
    @accepts(when=_takes_product)
    def fused_product(self, /, *buffers: CpuStorage, plan: FusedProduct) -> None:
        product, writes = plan.product, plan.writes
        # The program takes one buffer, the sums, where the product takes two. Its address is not read.
        addresses = [each.byte_offset for each in buffers[:writes] + buffers[writes + 1 :]]
        after, lhs, rhs = _table(plan) + int64s(*addresses), buffers[writes], buffers[writes + 1]
        if isinstance(product, Gemm):
            gemm.route(product, plan.dtype, pool.size)[0](after, dst=0, lhs=lhs.byte_offset, rhs=rhs.byte_offset)
        else:
            convolution.convolve(None, lhs, rhs, None, product, after)
