"""Faults in gemm."""

import numpy as np

from mutants.making import Base, as_tf32, changed, mutant, rounded, sum_in_order
from xnpy import Layout, plugin
from xnpy.plugin import Gemm


def _factors(lhs, rhs, plan):
    return plugin.widen(lhs.strided(plan.lhs)), plugin.widen(rhs.strided(plan.rhs))


@mutant("gemm/float32")
def gemm_uses_tf32_for_large_products(self, dst, lhs, rhs, *, plan):
    if min(plan.m, plan.n, plan.k) >= 256:
        lhs, rhs = as_tf32(self, lhs), as_tf32(self, rhs)
    Base.gemm(self, dst, lhs, rhs, plan=plan)


@mutant("gemm/float32/switch", complaint="switch set to False")
class GemmCachesItsPrecision(Base):
    _tf32 = False

    def gemm(self, dst, lhs, rhs, *, plan):
        self._tf32 |= self.reduced_precision_f32
        super().gemm(dst, as_tf32(self, lhs) if self._tf32 else lhs, rhs, plan=plan)


@mutant("gemm/float16")
def gemm_accumulates_in_half(self, dst, lhs, rhs, *, plan):
    a, b = _factors(lhs, rhs, plan)
    dst.strided(plan.dst)[...] = sum_in_order(a[..., None] * b[:, None], 2, np.float16)


@mutant("gemm/bfloat16")
def gemm_rounds_the_halves_of_a_long_sum(self, dst, lhs, rhs, *, plan):
    (a, b), cut = _factors(lhs, rhs, plan), plan.k // 2 if plan.k > 4096 else 0
    dst.strided(plan.dst)[...] = rounded(a[..., :cut] @ b[:, :cut], dst.dtype) + a[..., cut:] @ b[:, cut:]


@mutant("gemm/float32")
def gemm_scales_dst_by_zero(self, dst, lhs, rhs, *, plan):
    dst.strided(plan.dst)[...] = 0 * dst.strided(plan.dst) + np.matmul(*_factors(lhs, rhs, plan))


@mutant("gemm/float32")
def gemm_drops_the_last_term_past_4096(self, dst, lhs, rhs, *, plan):
    k = plan.k - (plan.k > 4096)
    Base.gemm(self, dst, lhs, rhs, plan=Gemm(plan.lhs.narrow(2, 0, k), plan.rhs.narrow(1, 0, k), plan.dst))


@mutant("gemm/float32")
def gemm_ignores_a_transposed_dst_with_a_shared_rhs(self, dst, lhs, rhs, *, plan):
    if plan.batch > 1 and plan.rhs.strides[0] == 0 and plan.dst.strides[1] == 1:
        plan = changed(plan, dst=Layout(plan.dst.shape))
    Base.gemm(self, dst, lhs, rhs, plan=plan)


@mutant("gemm/float32/hazard")
def gemm_stops_at_65535_batches(self, dst, lhs, rhs, *, plan):
    layouts = (layout.narrow(0, 0, min(plan.batch, 65_535)) for layout in (plan.lhs, plan.rhs, plan.dst))
    Base.gemm(self, dst, lhs, rhs, plan=Gemm(*layouts))
