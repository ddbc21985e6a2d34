"""Faults in the scaled product."""

import numpy as np

from mutants.making import Base, as_tf32, load, mutant, rounded, store
from xnpy import int8


def _operands(src, weight, scale, plan):
    """The input, the codes and a scale for each code, in float32."""
    scales = np.ones(plan.scales.shape) if scale is None else load(scale, *plan.scales.shape)
    scales = scales[np.arange(plan.n)[:, None] // plan.block_rows, np.arange(plan.k) // plan.block_cols]
    return load(src, plan.m, plan.k), weight.dense(plan.n, plan.k).astype(np.float32), scales.astype(np.float32)


@mutant("scaled_gemm/float16/tiny-scales")
def scaled_gemm_overflows_before_its_scale(self, dst, src, weight, scale=None, *, plan):
    x, codes, scales = _operands(src, weight, scale, plan)
    store(dst, rounded(x @ codes.T, dst.dtype) * scales[:, 0])


@mutant("scaled_gemm/float16")
def scaled_gemm_expands_its_weight_in_the_range_of_float16(self, dst, src, weight, scale=None, *, plan):
    x, codes, scales = _operands(src, weight, scale, plan)
    store(dst, x @ rounded(codes * scales, dst.dtype).T)


@mutant("scaled_gemm/float32")
def scaled_gemm_gives_a_short_last_block_the_scale_before(self, dst, src, weight, scale=None, *, plan):
    x, codes, scales = _operands(src, weight, scale, plan)
    whole = plan.k - plan.k % plan.block_cols
    scales[:, whole:] = scales[:, whole - 1 : whole]
    store(dst, x @ (codes * scales).T)


@mutant("scaled_gemm/float32/half-weight")
def scaled_gemm_rounds_float32_to_the_precision_of_a_half_weight(self, dst, src, *rest, plan):
    Base.scaled_gemm(self, dst, as_tf32(self, src), *rest, plan=plan)


@mutant("scaled_gemm/float32")
def scaled_gemm_rounds_its_input_unasked(self, dst, src, weight, scale=None, *, plan):
    x, codes, scales = _operands(src, weight, scale, plan)
    step = np.abs(x).max(axis=1, keepdims=True) / 127
    store(dst, (np.rint(x / step) * step if weight.dtype is int8 else x) @ (codes * scales).T)


@mutant("scaled_gemm/bfloat16/whole-steps")
def scaled_gemm_rounds_all_rows_in_the_same_steps(self, dst, src, weight, scale=None, *, plan):
    x, codes, scales = _operands(src, weight, scale, plan)
    step = np.abs(x).max() / 127
    store(dst, (np.rint(x / step) * step if weight.dtype is int8 else x) @ (codes * scales).T)


@mutant("scaled_gemm/float32/whole-steps")
def scaled_gemm_reads_the_scales_of_blocks_by_column(self, dst, src, weight, scale=None, *, plan):
    by_column = scale.dense(*plan.scales.shape[::-1]).T
    Base.scaled_gemm(self, dst, src, weight, self.from_numpy(by_column), plan=plan)
