"""Faults in convolutions, pools and upsampling."""

import numpy as np

from mutants.making import Base, as_tf32, changed, load, mutant, rounded, store
from xnpy import Layout
from xnpy.plugin import accepts


@mutant("conv1d/float32")
def conv_assumes_dense_weights(self, *buffers, plan):
    Base.conv1d(self, *buffers, plan=changed(plan, weight=Layout(plan.weight.shape, None, plan.weight.offset)))


@mutant("conv1d/float32")
def conv_ignores_dilation_in_groups(self, *buffers, plan):
    Base.conv1d(self, *buffers, plan=changed(plan, dilation=(1,)) if plan.groups > 1 else plan)


@mutant("conv2d/float32")
def conv_uses_tf32_from_64_channels(self, dst, src, weight, bias, *, plan):
    Base.conv2d(self, dst, as_tf32(self, src) if plan.src.shape[1] >= 64 else src, weight, bias, plan=plan)


@mutant("conv2d/float32")
def conv_gives_every_group_the_first_bias(self, dst, src, weight, bias, *, plan):
    if bias is not None:
        bias = self.from_numpy(np.tile(bias.dense(plan.dst.shape[1] // plan.groups), plan.groups))
    Base.conv2d(self, dst, src, weight, bias, plan=plan)


@mutant("conv2d/float32")
def conv_drops_nan(self, dst, src, *rest, plan):
    Base.conv2d(self, dst, self.from_numpy(np.nan_to_num(src.array)), *rest, plan=plan)


@mutant("conv_transpose1d/float32")
def conv_transpose_leaves_output_padding_at_the_bias(self, dst, src, weight, bias, *, plan):
    Base.conv_transpose1d(self, dst, src, weight, bias, plan=plan)
    (stride,), (padding,), (dilation,) = plan.stride, plan.padding, plan.dilation
    plain = (plan.src.shape[2] - 1) * stride - 2 * padding + dilation * (plan.weight.shape[2] - 1) + 1
    dst.strided(plan.dst)[..., plain:] = 0 if bias is None else bias.dense(plan.dst.shape[1], 1)


@mutant("conv_transpose2d/float16")
def conv_transpose_adds_its_rows_of_taps_in_half(self, dst, src, weight, bias, *, plan):
    total = np.zeros(plan.dst.size, np.float16)
    for row in range(plan.weight.shape[2]):
        taps = self.cst(weight.dtype, value=0, count=weight.length)
        taps.strided(plan.weight)[:, :, row] = weight.strided(plan.weight)[:, :, row]
        Base.conv_transpose2d(self, dst, src, taps, None if row else bias, plan=plan)
        total += dst.dense(total.size)
    store(dst, total)


def _windows(x, plan, padding):
    padded = np.pad(x, [(0, 0), (0, 0), *((p, p) for p in plan.padding)], constant_values=padding)
    windows = np.lib.stride_tricks.sliding_window_view(padded, plan.window, (2, 3))
    return windows[:, :, :: plan.stride[0], :: plan.stride[1]]


@mutant("avg_pool2d/float32")
def avg_pool_does_not_count_padding(self, dst, src, *, plan):
    x = load(src, *plan.src.shape).astype(np.float64)
    store(dst, _windows(x, plan, 0).sum(axis=(4, 5)) / _windows(np.ones_like(x), plan, 0).sum(axis=(4, 5)))


@mutant("avg_pool2d/float32")
@accepts(options=["excluded_padding"])
def avg_pool_always_counts_padding(self, dst, src, *, plan):
    Base.avg_pool2d(self, dst, src, plan=changed(plan, count_include_pad=True))


@mutant("max_pool2d/float32")
@accepts(options=["ceil_mode"])
def max_pool_finds_zeros_past_the_padding(self, dst, src, *, plan):
    Base.max_pool2d(self, dst, src, plan=plan)
    last = dst.dense(*plan.dst.shape)[..., -1]
    last[...] = np.maximum(last, 0) if plan.ceil_mode else last


@mutant("max_pool2d/float32")
def max_pool_pads_with_zero(self, dst, src, *, plan):
    store(dst, _windows(load(src, *plan.src.shape), plan, 0).max(axis=(4, 5)))


@mutant("max_pool2d/float16")
def max_pool_drops_nan(self, dst, src, *, plan):
    store(dst, np.fmax.reduce(_windows(load(src, *plan.src.shape), plan, -np.inf), axis=(4, 5)))


@mutant("upsample_nearest1d/float32")
def upsample_uses_a_float_scale(self, dst, src, *, rows, width, dst_width):
    picked = np.arange(dst_width, dtype=np.float32) * np.float32(width / dst_width)
    store(dst, load(src, rows, width)[:, picked.astype(np.int64)])


@mutant("upsample_nearest2d/float32")
def upsample_stops_at_65535_planes(self, dst, src, *, planes, **sizes):
    Base.upsample_nearest2d(self, dst, src, planes=min(planes, 65_535), **sizes)


def _resampled(dst, src, starts, weights, outer, dim, inner, size, taps, *, place=np.clip, skips_zeros=True):
    positions = place(np.clip(starts.dense(size), -taps, dim) + np.arange(taps)[:, None], 0, dim - 1)
    factors = weights.dense(taps, size, 1).astype(np.float64)
    with np.errstate(invalid="ignore"):
        terms = load(src, outer, dim, inner)[:, positions] * factors
        store(dst, np.where((factors == 0) & skips_zeros, 0, terms).sum(axis=1))


@mutant("resample/float32")
def resample_multiplies_by_a_weight_of_zero(self, *buffers, **sizes):
    _resampled(*buffers, **sizes, skips_zeros=False)


@mutant("resample/float32")
def resample_wraps_around_the_ends(self, *buffers, **sizes):
    _resampled(*buffers, **sizes, place=lambda positions, _, last: positions % (last + 1))


@mutant("resample/bfloat16")
def resample_rounds_its_weights(self, dst, src, starts, weights, **sizes):
    _resampled(dst, src, starts, self.from_numpy(rounded(weights.array, dst.dtype)), **sizes)
