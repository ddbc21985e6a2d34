"""Programs.

stages     cuts a program at its reductions, into elementwise stages that each compile to a small kernel
tiling     chooses the tiles in which the operands are walked
calls      lists the kernels to call on a tile: stages, reductions, and copies for strided operands
launches   puts those together for one call's layouts
"""

import functools
from collections.abc import Callable, Sequence
from typing import Final

from typing_extensions import override

from xnpy.backends.cpu.memory import CpuStorage
from xnpy.backends.cpu.programs.calls import stage_kernel
from xnpy.backends.cpu.programs.launches import launches, packed_scalars
from xnpy.core.accepting import accepts
from xnpy.core.backend import Backend
from xnpy.core.layout import CACHE_SIZE
from xnpy.core.programs.plans import ProgramPlan
from xnpy.core.programs.program import Program

MOST_STAGES: Final = 4096
"""Loaded code is never freed, as a tape or another thread may be using it. So past this, new programs are declined."""

_taken: Final[set[Program]] = set()


def has_room_for(program: Program) -> bool:
    if program in _taken:
        return True
    if max(len(_taken), stage_kernel.cache_info().currsize) >= MOST_STAGES:
        return False
    _taken.add(program)
    return True


def _takes(plan: ProgramPlan) -> bool:
    return plan.program in _taken or has_room_for(plan.program)


@functools.lru_cache(maxsize=CACHE_SIZE)
def _prepared(plan: ProgramPlan) -> Callable[[Sequence[CpuStorage]], None]:
    run = launches(plan.program, plan.shape, plan.layouts, plan.row_axes)
    return functools.partial(run, packed_scalars(plan.scalars))


class ProgramOps(Backend[CpuStorage]):
    @override
    @accepts(when=_takes)
    def run_program(self, /, *buffers: CpuStorage, plan: ProgramPlan) -> None:
        _prepared(plan)(buffers)
