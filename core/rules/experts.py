"""Products with the experts that ids choose."""

from xnpy.core.dtypes import FLOATS, INTEGERS, uint8
from xnpy.core.errors import IndexRangeError, needs
from xnpy.core.op import Op
from xnpy.core.plans import ExpertGemm
from xnpy.core.rules.checks import separate, strided_separate, target
from xnpy.core.storage import AnyBackend, Storage


def _expert_gemm(
    op: str, backend: AnyBackend, dst: Storage, src: Storage, weight: Storage, ids: Storage, plan: ExpertGemm
) -> bool:
    count = plan.dst.size
    same = (target(op, "dst", backend, dst, FLOATS, count),)
    separate(op, "src", backend, src, same, plan.src.size, dst, count)
    strided_separate(op, "weight", backend, weight, (uint8,) if plan.format else same, plan.weight, dst, plan.dst)
    separate(op, "ids", backend, ids, INTEGERS, plan.ids.size, dst, count)
    if count and not plan.experts:
        raise IndexRangeError(needs(op, "ids", "empty without experts", f"{plan.ids.size} of them"))
    if not plan.k:
        backend.fill(dst, value=0, count=count)
    return count * plan.k > 0


OPS = (
    Op(
        "expert_gemm",
        _expert_gemm,
        lambda plan: [plan.dst, plan.src, plan.weight, plan.ids],
        is_declared=lambda backend, plan: plan.format is None or plan.format in backend.quantized_formats,
        checks_on_device=("ids",),
        runs_on_host=True,
    ),
)
