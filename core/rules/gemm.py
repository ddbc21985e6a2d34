"""The rule for matrix products."""

from xnpy.core.defaults.view import View
from xnpy.core.dtypes import FLOATS
from xnpy.core.plans import Gemm
from xnpy.core.rules.checks import AnyBackend, Method, Rule, plan_of, strided_separate, strided_target
from xnpy.core.storage import Storage


def gemm(run: Method) -> Method:
    def checked(backend: AnyBackend, dst: Storage, lhs: Storage, rhs: Storage, /, *, plan: Gemm) -> None:
        plan_of("gemm", plan, Gemm)
        written = plan.dst
        same = (strided_target("gemm", backend, dst, FLOATS, written),)
        strided_separate("gemm", "lhs", backend, lhs, same, plan.lhs, dst, written)
        strided_separate("gemm", "rhs", backend, rhs, same, plan.rhs, dst, written)
        if written.size and plan.k:
            run(backend, dst, lhs, rhs, plan=plan)
        elif written.size:
            View(backend, dst, written).assign(0)

    return checked


RULES: dict[str, Rule] = {"gemm": gemm}
