"""Matrix products."""

import numpy as np

from xnpy.conformance.reference.arrays import places, read
from xnpy.conformance.tolerance import Expected, any_order_roundings, unit
from xnpy.core.dtypes import Array, DType
from xnpy.core.plans import Gemm

__all__ = ["gemm"]


def gemm(dtype: DType, dst: Array, lhs: Array, rhs: Array, *, plan: Gemm) -> Expected:
    a, b = read(lhs, plan.lhs), read(rhs, plan.rhs)
    return Expected(a @ b, unit(dtype) * any_order_roundings(plan.k) * (np.abs(a) @ np.abs(b)), places(plan.dst))
