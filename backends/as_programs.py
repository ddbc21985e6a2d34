"""Ops as programs, for a backend that generates kernels for those."""

import functools

from xnpy.backends.bits import WORDS
from xnpy.core.dtypes import DType, bool_
from xnpy.core.kinds import COMPARE_KINDS, GateKind
from xnpy.core.layout import CACHE_SIZE, Layout, dense
from xnpy.core.programs import formulas
from xnpy.core.programs.builder import Builder
from xnpy.core.programs.plans import ProgramPlan
from xnpy.core.programs.program import Program, StepKind


@functools.cache
def one_step(kind: StepKind | None, dtype: DType) -> Program:
    """A binary function, a comparison, `where`, or for None a copy. The last two move the bits of any dtype."""
    builder = Builder()
    if kind in (None, "where"):
        dtype = DType[WORDS[dtype]]
    result = builder.load(bool_ if kind == "where" else dtype)
    if kind == "where":
        result = builder.load(dtype).keep(result, builder.load(dtype))
    elif kind:
        result = result.apply(kind, builder.load(dtype))
    result.store(bool_ if kind in COMPARE_KINDS else dtype)
    return builder.program()


@functools.cache
def _add_rms_norm(dtype: DType, parameters: DType) -> Program:
    """The program's scalars are the length of a row, and eps."""
    builder = Builder()
    lhs, rhs, weight = builder.load(dtype), builder.load(dtype), builder.load(parameters)
    total = (lhs + rhs).cast(dtype)
    formulas.rms_norm(total, weight, builder.scalar(0, dtype), builder.scalar(0, dtype)).store(dtype)
    total.store(dtype)
    return builder.program()


@functools.lru_cache(maxsize=CACHE_SIZE)
def add_rms_norm_plan(dtype: DType, parameters: DType, rows: int, cols: int, eps: float) -> ProgramPlan:
    layouts = [*[dense((rows, cols))] * 4, dense((cols,))]
    return ProgramPlan(_add_rms_norm(dtype, parameters), (rows, cols), layouts, (cols, eps), row_axes=1)


@functools.cache
def _gated_activation(dtype: DType, kind: GateKind) -> Program:
    builder = Builder()
    formulas.gated_activation(builder.load(dtype), builder.load(dtype), kind).store(dtype)
    return builder.program()


@functools.lru_cache(maxsize=CACHE_SIZE)
def gated_activation_plan(dtype: DType, kind: GateKind, rows: int, cols: int, *strides: int) -> ProgramPlan:
    layouts = [Layout((rows, cols), (stride, 1)) for stride in (cols, *strides)]
    return ProgramPlan(_gated_activation(dtype, kind), (rows, cols), layouts)
