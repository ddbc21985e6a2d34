"""Products with chosen experts, from the formulas of the plain and the quantized product."""

import numpy as np

from xnpy.conformance.reference import gemm, quantized
from xnpy.conformance.reference.arrays import first, read
from xnpy.conformance.tolerance import Expected
from xnpy.core.dtypes import Array, DType
from xnpy.core.layout import dense
from xnpy.core.plans import ExpertGemm, Gemm

__all__ = ["expert_gemm"]


def expert_gemm(dtype: DType, dst: Array, src: Array, weight: Array, ids: Array, *, plan: ExpertGemm) -> Expected:
    (tokens, used), n, k = plan.ids.shape, plan.n, plan.k
    chosen, rows = first(ids, tokens, used), first(src, *plan.src.shape)
    x = rows if rows.ndim == 3 else np.broadcast_to(rows[:, None], (tokens, used, k))
    y, slack = np.zeros((2, tokens, used, n))
    for expert in np.unique(chosen) if y.size else ():
        own, matrix = x[chosen == expert], read(weight, plan.weight)[expert].ravel()
        if plan.format:
            product = quantized.quantized_gemm(
                dtype, dst, own.ravel(), matrix, format=plan.format, m=len(own), n=n, k=k
            )
        else:
            sides = Gemm(dense((1, len(own), k)), dense((1, n, k)).permute((0, 2, 1)))
            product = gemm.gemm(dtype, dst, own.ravel(), matrix, plan=sides)
        y[chosen == expert], slack[chosen == expert] = product.values, product.slack
    return Expected(y, slack)
