"""One record for each op, beside the rule that checks its owners, dtypes, sizes, bounds and overlaps."""

from typing import Final

from xnpy.core.op import Op
from xnpy.core.rules import (
    attention,
    convolution,
    copies,
    elementwise,
    experts,
    fused,
    gemm,
    indexing,
    norms,
    programs,
    quantized,
    random,
    reductions,
    resampling,
    rope,
    sampling,
    scaled,
    searching,
    storage,
)

_FAMILIES: Final = (
    storage, random, elementwise, copies, indexing, gemm, scaled, quantized, experts, norms, rope, attention,
    reductions, searching, sampling, convolution, resampling, fused, programs,
)  # fmt: skip

OPS: Final[dict[str, Op]] = {op.name: op for family in _FAMILIES for op in family.OPS}
