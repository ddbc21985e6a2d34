"""Faults in transfers, casts, copies and random numbers, and writes to the wrong place."""

import ctypes

import numpy as np

from mutants.making import Base, load, mutant, store
from xnpy import Layout, bfloat16, float32, plugin
from xnpy.backends.numpy import NumpyStorage


@mutant("fill", complaint="guard zone")
def fill_writes_before_the_start(self, dst, *, value, count):
    Base.fill(self, dst, value=value, count=count)
    ctypes.memset(dst.byte_offset - 1, 0, 1)


@mutant("copy/float32", complaint="guard zone")
def copy_writes_whole_vectors(self, dst, src, *, count):
    ctypes.memmove(dst.byte_offset, src.byte_offset, count * 4)
    if count % 4 == 1:
        ctypes.memset(dst.byte_offset + count * 4 + 8, 0, 4)


@mutant("fill", complaint="must leave alone")
def fill_ignores_count(self, dst, *, value, count):
    dst.array[:] = value


@mutant("fill/float32")
def fill_clears_for_minus_zero(self, dst, *, value, count):
    dst.array[:count] = 0 if value == 0 else value


@mutant("fill/bool")
def fill_writes_true_as_255(self, dst, *, value, count):
    dst.array.view(np.uint8)[:count] = 255 * value


@mutant("copy/uint8")
def copy_stops_at_the_grid_limit(self, dst, src, *, count):
    Base.copy(self, dst, src, count=min(count, 65_535))


@mutant("to_numpy", complaint="shares memory")
def to_numpy_returns_a_view(self, src):
    return src.array


@mutant("from_numpy", complaint="shares memory")
def from_numpy_keeps_the_array(self, array):
    storage = Base.from_numpy(self, array)
    return NumpyStorage(self, storage.dtype, array)


@mutant("slice/float32", complaint="byte_offset")
def slice_counts_its_offset_in_elements(self, storage, *, offset, count):
    view = Base.slice(self, storage, offset=offset, count=count)
    view.byte_offset = storage.byte_offset + offset
    return view


@mutant("upload", complaint="wrong contents")
def upload_clears_the_rest(self, dst, array):
    dst.array[:] = 0
    Base.upload(self, dst, array)


@mutant("to_dtype/bfloat16/from-float64")
def cast_rounds_twice(self, dst, src, *, count):
    store(dst, plugin.cast(load(src, count), float32))


@mutant("to_dtype/float32/from-int64")
def cast_of_integers_goes_through_float64(self, dst, src, *, count):
    store(dst, load(src, count).astype(np.float64))


@mutant("to_dtype/bfloat16/from-float32")
def cast_rounds_ties_away_from_zero(self, dst, src, *, count):
    x = load(src, count)
    away = ((x.view(np.uint32) + 0x8000) & 0xFFFF0000).view(np.float32)
    store(dst, plugin.cast(np.where(np.isfinite(x), away, x), bfloat16))


@mutant("to_dtype/int32/from-float32")
def cast_sends_nan_to_the_lowest_integer(self, dst, src, *, count):
    store(dst, np.where(np.isnan(load(src, count)), -np.inf, load(src, count)))


@mutant("to_dtype/uint8/from-int32")
def cast_of_integers_saturates(self, dst, src, *, count):
    store(dst, load(src, count).clip(0, 255))


@mutant("copy_strided")
def copy_strided_ignores_the_sign_of_a_stride(self, dst, src, *, dst_layout, src_layout):
    forward = Layout(src_layout.shape, [abs(stride) for stride in src_layout.strides], src_layout.start)
    Base.copy_strided(self, dst, src, dst_layout=dst_layout, src_layout=forward)


@mutant("copy2d", complaint="must leave alone")
def copy2d_clears_between_the_rows(self, dst, src, *, rows, cols, dst_stride, dst_offset, **source):
    if dst_stride > 0:
        dst.array[dst_offset : dst_offset + (rows - 1) * dst_stride] = 0
    Base.copy2d(self, dst, src, rows=rows, cols=cols, dst_stride=dst_stride, dst_offset=dst_offset, **source)


@mutant("transpose/float32")
def transpose_skips_the_corner_past_a_tile(self, dst, src, *, shape, **axes):
    corner = int(np.prod(shape)) - 1
    before = dst.array[corner]
    Base.transpose(self, dst, src, shape=shape, **axes)
    if min(shape) > 32 and all(size % 32 for size in shape):
        dst.array[corner] = before


@mutant("rand_uniform")
def uniform_drops_the_high_word_of_the_seed(self, dst, *, seed, **options):
    Base.rand_uniform(self, dst, seed=seed % 2**32, **options)


@mutant("rand_uniform/bfloat16")
def uniform_rounds_up_to_its_bound(self, dst, *, count, **options):
    wide = self.alloc_uninit(float32, count=count)
    Base.rand_uniform(self, wide, count=count, **options)
    store(dst, wide.array)


@mutant("rand_uniform/float32")
def uniform_fuses_multiply_and_add(self, dst, *, count, lo, up, **stream):
    Base.rand_uniform(self, dst, count=count, lo=0.0, up=1.0, **stream)
    lo, up = np.float32(lo), np.float32(up)
    store(dst, load(dst, count).astype(np.float64) * (up - lo) + lo)


@mutant("randn")
def randn_has_a_32_bit_counter(self, dst, *, offset, **options):
    Base.randn(self, dst, offset=offset % 2**34 if isinstance(offset, int) else offset, **options)


@mutant("assemble/float32", complaint="must leave alone")
def assemble_clears_what_no_part_covers(self, *buffers, plan):
    buffers[0].strided(plan.layouts[0])[...] = 0
    Base.assemble(self, *buffers, plan=plan)


@mutant("assemble/uint8")
def assemble_takes_only_15_parts(self, dst, *sources, plan):
    for src, (dst_layout, src_layout) in zip(sources[:15], plan.copies(), strict=False):
        self.copy_strided(dst, src, dst_layout=dst_layout, src_layout=src_layout)
