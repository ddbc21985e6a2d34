"""The fused steps of a transformer layer as programs, for a backend that generates kernels for those."""

import functools

from xnpy.core.dtypes import DType
from xnpy.core.kinds import GateKind
from xnpy.core.layout import CACHE_SIZE, Layout, dense
from xnpy.core.programs import formulas
from xnpy.core.programs.builder import Builder
from xnpy.core.programs.plans import ProgramPlan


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
