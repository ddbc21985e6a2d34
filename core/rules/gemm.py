"""Matrix products."""

from xnpy.core.defaults.view import View
from xnpy.core.dtypes import FLOATS
from xnpy.core.op import Op
from xnpy.core.plans import Gemm
from xnpy.core.rules.checks import strided_separate, strided_target
from xnpy.core.storage import AnyBackend, Storage


def _gemm(op: str, backend: AnyBackend, dst: Storage, lhs: Storage, rhs: Storage, plan: Gemm) -> bool:
    written = plan.dst
    same = (strided_target(op, backend, dst, FLOATS, written),)
    strided_separate(op, "lhs", backend, lhs, same, plan.lhs, dst, written)
    strided_separate(op, "rhs", backend, rhs, same, plan.rhs, dst, written)
    if written.size and not plan.k:
        View(backend, dst, written).assign(0)
    return written.size * plan.k > 0


OPS = (Op("gemm", _gemm, lambda plan: [plan.dst, plan.lhs, plan.rhs]),)
