"""Faults in gemm and the quantized ops."""

import numpy as np

from mutants.making import Base, as_tf32, changed, load, mutant, rounded, store, sum_in_order
from xnpy import Layout, float32, plugin
from xnpy.core.formats import BLOCK_FORMATS, QUANT_FORMATS
from xnpy.plugin import Gemm

FORMATS = frozenset(QUANT_FORMATS)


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


@mutant("quantize/float32/q8_0", quantized_formats=FORMATS)
def q8_0_rounds_halves_to_even(self, dst, src, *, format, count):
    Base.quantize(self, dst, src, format=format, count=count)
    x = load(src, count // 32, 32)
    scale = np.abs(x).max(axis=1, keepdims=True) / 127
    dst.dense(count // 32, 34)[:, 2:] = np.rint(x * np.where(scale, 1 / scale, 0)).astype(np.int8).view(np.uint8)


@mutant("quantize/float32/q4_0", quantized_formats=FORMATS)
def q4_0_takes_the_last_of_two_peaks(self, dst, src, *, format, count):
    backward = self.from_numpy(src.dense(count // 32, 32)[:, ::-1])
    Base.quantize(self, dst, backward, format=format, count=count)
    codes = dst.dense(count // 32, 18)[:, 2:]
    codes[...] = (codes >> 4 | codes << 4)[:, ::-1]


@mutant("quantize/float32/keeps", complaint="with a NaN", quantized_formats=FORMATS)
def quantize_passes_over_a_nan(self, dst, src, *, format, count):
    x = load(src, count)
    Base.quantize(self, dst, self.from_numpy(np.where(np.isnan(x), 0, x)), format=format, count=count)


@mutant("dequantize/float32", quantized_formats=FORMATS)
def dequantize_flushes_subnormal_scales(self, dst, src, *, format, count):
    blocks = load(src, count // 32, BLOCK_FORMATS[format].block_bytes)
    blocks[(blocks[:, 1] & 0x7C) == 0, :2] = 0
    Base.dequantize(self, dst, self.from_numpy(blocks), format=format, count=count)


@mutant("quantized_gemm/float32", quantized_formats=FORMATS)
def quantized_gemm_drops_one_term_of_a_long_row(self, dst, src, weight, *, m, k, **options):
    x = load(src, m, k)
    x[:, 1024:1025] = 0
    Base.quantized_gemm(self, dst, self.from_numpy(x), weight, m=m, k=k, **options)


@mutant("quantized_gemm/bfloat16", quantized_formats=FORMATS)
def quantized_gemm_adds_its_blocks_in_half(self, dst, src, weight, *, format, m, n, k):
    w = self.alloc_uninit(float32, count=n * k)
    self.dequantize(w, weight, format=format, count=n * k)
    blocks = np.einsum("mbi,nbi->mnb", load(src, m, k // 32, 32), w.dense(n, k // 32, 32))
    store(dst, sum_in_order(blocks, 2, dst.dtype.numpy))


@mutant("quantized_gemm/float32", quantized_formats=FORMATS)
def quantized_gemm_truncates_its_activations(self, dst, src, weight, *, m, k, **options):
    x = load(src, m * k // 32, 32)
    step = np.abs(x).max(axis=1, keepdims=True) / 127
    truncated = np.where(step, np.trunc(x / step) * step, 0)
    Base.quantized_gemm(self, dst, self.from_numpy(truncated), weight, m=m, k=k, **options)
