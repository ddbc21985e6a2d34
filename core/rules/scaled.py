"""Products with a weight that has scales, or a narrower dtype than the activations."""

from typing import Final

from xnpy.core.dtypes import FLOAT8S, FLOATS, bfloat16, float16, float32, int8
from xnpy.core.layout import Layout, dense
from xnpy.core.op import Op
from xnpy.core.plans import ScaledGemm
from xnpy.core.rules.checks import separate, target
from xnpy.core.storage import AnyBackend, Storage

SCALE_NAMES: Final = ("weight_scale", "weight_scale_inv")
"""What checkpoints call a weight's scale. Despite its name, the second multiplies too."""
CODES: Final = FLOAT8S | {int8}
"""The dtypes of weights that mean little without a scale."""

WEIGHT_DTYPES: Final = {dtype: CODES | {dtype, *((float16, bfloat16) if dtype is float32 else ())} for dtype in FLOATS}
"""What a weight may be, for each dtype of the activations."""


def _scaled_gemm(
    op: str, backend: AnyBackend, dst: Storage, src: Storage, weight: Storage, scale: Storage | None, plan: ScaledGemm
) -> bool:
    written = plan.m * plan.n
    dtype = target(op, "dst", backend, dst, FLOATS, written)
    separate(op, "src", backend, src, (dtype,), plan.m * plan.k, dst, written)
    separate(op, "weight", backend, weight, WEIGHT_DTYPES[dtype], plan.n * plan.k, dst, written)
    if scale is not None:
        separate(op, "scale", backend, scale, FLOATS, plan.scales.size, dst, written)
    if not plan.k:
        backend.fill(dst, value=0, count=written)
    return written * plan.k > 0


def _layouts(plan: ScaledGemm) -> list[Layout]:
    return [dense((plan.m, plan.n)), dense((plan.m, plan.k)), dense((plan.n, plan.k)), plan.scales]


OPS = (Op("scaled_gemm", _scaled_gemm, _layouts),)
