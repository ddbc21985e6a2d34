"""The ops that run programs."""

from __future__ import annotations

from collections.abc import Sequence

from xnpy.core.errors import DTypeError, needs
from xnpy.core.layout import Layout
from xnpy.core.op import Op
from xnpy.core.programs.plans import FusedProduct, ProgramPlan
from xnpy.core.rules.checks import strided_separate, strided_separate_or_same, strided_target
from xnpy.core.storage import AnyBackend, Storage


def _check_count(op: str, buffers: Sequence[Storage], layouts: Sequence[Layout]) -> None:
    if len(buffers) != len(layouts):
        raise DTypeError(needs(op, "the buffers", f"{len(layouts)} in number, as in the plan", len(buffers)))


def _run_program(op: str, backend: AnyBackend, buffers: tuple[Storage, ...], plan: ProgramPlan) -> bool:
    _check_count(op, buffers, plan.layouts)
    operands = list(zip(buffers, plan.dtypes, plan.layouts, strict=True))
    for i, (dst, dtype, written) in enumerate(operands[: plan.writes]):
        strided_target(op, backend, dst, (dtype,), written)
        for j, (other, dtype, layout) in enumerate(operands[i + 1 :], i + 1):
            may_be_same = j >= plan.writes and written.shape == plan.shape
            check = strided_separate_or_same if may_be_same else strided_separate
            check(op, f"buffer {j}", backend, other, (dtype,), layout, dst, written)
    return 0 not in plan.shape


def _fused_product(op: str, backend: AnyBackend, buffers: tuple[Storage, ...], plan: FusedProduct) -> bool:
    _check_count(op, buffers, plan.layouts)
    return 0 not in plan.after.shape


OPS = (
    Op("run_program", _run_program, lambda plan: plan.layouts, writes=None),
    Op("fused_product", _fused_product, lambda plan: plan.layouts, writes=None),
)
