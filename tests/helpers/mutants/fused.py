"""Faults in the fused ops."""

import numpy as np

from mutants.making import Base, changed, load, mutant, store


@mutant("add_rms_norm/bfloat16")
def add_rms_norm_normalises_the_unrounded_sum(self, dst, total, lhs, rhs, weight, *, rows, cols, eps):
    x = load(lhs, rows, cols) + load(rhs, rows, cols)
    store(total, x)
    store(dst, x / np.sqrt((x * x).mean(axis=1, keepdims=True) + eps) * load(weight, cols))


@mutant("gated_activation/float16")
def gated_activation_rounds_twice(self, dst, gate, up, *, kind, rows, cols, gate_stride, up_stride):
    factors = self.alloc_uninit(dst.dtype, count=rows * cols)
    self.copy2d(dst, gate, rows=rows, cols=cols, dst_stride=cols, src_stride=gate_stride)
    self.copy2d(factors, up, rows=rows, cols=cols, dst_stride=cols, src_stride=up_stride)
    self.inplace_unary(dst, kind=kind, count=rows * cols)
    self.bin_assign(dst, factors, kind="mul", count=rows * cols)


@mutant("rope_and_cache/float32", complaint="must leave alone")
def rope_and_cache_takes_the_first_entrys_position(self, *buffers, plan, pos=0):
    Base.rope_and_cache(self, *buffers, plan=plan, pos=pos if isinstance(pos, int) else int(pos.array[0]))


@mutant("rope_and_cache/float32")
def rope_and_cache_never_interleaves(self, *buffers, plan, pos=0):
    Base.rope_and_cache(self, *buffers, plan=changed(plan, interleaved=False), pos=pos)
