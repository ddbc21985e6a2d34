"""The fused steps of a transformer layer as programs, for a backend that generates kernels for those."""

import functools

from typing_extensions import override

from xnpy.core.accepting import accepts
from xnpy.core.backend import Backend
from xnpy.core.dtypes import DType
from xnpy.core.kinds import GateKind
from xnpy.core.layout import CACHE_SIZE, Layout, dense
from xnpy.core.programs import formulas
from xnpy.core.programs.builder import Builder
from xnpy.core.programs.plans import ProgramPlan
from xnpy.core.rules.parameters import FLOAT32_PARAMETERS
from xnpy.core.storage import S


@functools.lru_cache(maxsize=CACHE_SIZE)
def add_rms_norm_plan(dtype: DType, parameters: DType, rows: int, cols: int, eps: float) -> ProgramPlan:
    builder = Builder()
    lhs, rhs, weight = builder.load(dtype), builder.load(dtype), builder.load(parameters)
    total = (lhs + rhs).cast(dtype)
    formulas.rms_norm(total, weight, builder.scalar(cols, dtype), builder.scalar(eps, dtype)).store(dtype)
    total.store(dtype)
    layouts = [*[dense((rows, cols))] * 4, dense((cols,))]
    return ProgramPlan(builder.program(), (rows, cols), layouts, builder.scalars, row_axes=1)


@functools.lru_cache(maxsize=CACHE_SIZE)
def gated_activation_plan(dtype: DType, kind: GateKind, rows: int, cols: int, *strides: int) -> ProgramPlan:
    builder = Builder()
    formulas.gated_activation(builder.load(dtype), builder.load(dtype), kind).store(dtype)
    layouts = [Layout((rows, cols), (stride, 1)) for stride in (cols, *strides)]
    return ProgramPlan(builder.program(), (rows, cols), layouts)


class AsPrograms(Backend[S]):
    @override
    @accepts(options=[FLOAT32_PARAMETERS])
    def add_rms_norm(self, dst: S, total: S, lhs: S, rhs: S, weight: S, /, *, rows: int, cols: int, eps: float) -> None:
        self.run_program(dst, total, lhs, rhs, weight, plan=add_rms_norm_plan(dst.dtype, weight.dtype, rows, cols, eps))

    @override
    def gated_activation(
        self, dst: S, gate: S, up: S, /, *, kind: GateKind, rows: int, cols: int, gate_stride: int, up_stride: int
    ) -> None:
        self.run_program(dst, gate, up, plan=gated_activation_plan(dst.dtype, kind, rows, cols, gate_stride, up_stride))
