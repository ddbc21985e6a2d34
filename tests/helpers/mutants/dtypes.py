"""Faults that come with the narrow integers, uint64 and float8."""

import numpy as np

from mutants.making import Base, load, mutant, store
from xnpy import float16, float32, plugin


@mutant("to_dtype/float8_e4m3fn/from-float32")
def cast_to_float8_overflows_to_nan(self, dst, src, *, count):
    dst.array[:count] = load(src, count).astype(dst.array.dtype)


@mutant("to_dtype/float8_e5m2/from-float64")
def cast_to_float8_keeps_the_infinity_of_float32(self, dst, src, *, count):
    x = load(src, count)
    store(dst, np.where(np.isinf(x.astype(np.float32)), x * np.inf, x))


@mutant("to_dtype/float8_e4m3fn/from-bfloat16")
def cast_to_float8_saturates_infinity(self, dst, src, *, count):
    store(dst, load(src, count).clip(-448, 448))


@mutant("to_dtype/float8_e4m3fn/from-float64")
def cast_to_float8_goes_through_float32(self, dst, src, *, count):
    x = load(src, count)
    store(dst, np.where(np.abs(x) < 1e30, plugin.cast(x, float32), x))


@mutant("to_dtype/float8_e5m2/from-int32")
def cast_to_float8_goes_through_float16(self, dst, src, *, count):
    store(dst, plugin.cast(load(src, count).clip(-60_000, 60_000), float16))


@mutant("to_dtype/float8_e4m3fn/from-float32")
def cast_to_float8_flushes_subnormals(self, dst, src, *, count):
    x = load(src, count)
    store(dst, np.where(np.abs(x) < 2.0**-6, x * 0, x))


@mutant("to_dtype/float32/from-float8_e4m3fn")
def cast_reads_the_nan_of_float8_as_480(self, dst, src, *, count):
    x = load(src, count)
    store(dst, np.where(np.isnan(x), 480, x))


@mutant("to_dtype/int8/from-float32")
def cast_to_int8_stops_at_minus_127(self, dst, src, *, count):
    store(dst, load(src, count).clip(-127, 127))


@mutant("to_dtype/uint64/from-float64")
def cast_to_uint64_saturates_as_int64(self, dst, src, *, count):
    store(dst, load(src, count).clip(0, 2.0**63))


@mutant("to_dtype/float32/from-uint64")
def cast_reads_uint64_as_signed(self, dst, src, *, count):
    store(dst, load(src, count).view(np.int64))


@mutant("to_dtype/int32/from-int8")
def cast_does_not_extend_the_sign_of_int8(self, dst, src, *, count):
    store(dst, load(src, count).view(np.uint8))


def _as_signed(backend, storage):
    return backend.from_numpy(storage.array.view(np.int64)) if storage.array.dtype == np.uint64 else storage


@mutant("compare/uint64")
def compare_reads_uint64_as_signed(self, dst, lhs, rhs, **options):
    Base.compare(self, dst, _as_signed(self, lhs), _as_signed(self, rhs), **options)


@mutant("reduce_argmax/uint64", member="arg_reduce")
def argmax_reads_uint64_as_signed(self, dst, src, **options):
    Base.arg_reduce(self, dst, _as_signed(self, src), **options)


@mutant("gather/float32", complaint="no IndexError")
def gather_reads_uint64_ids_as_signed(self, dst, src, ids, **sizes):
    Base.gather(self, dst, src, _as_signed(self, ids), **sizes)


@mutant("gather")
def gather_counts_back_within_int8(self, dst, src, ids, *, dim, **sizes):
    if ids.array.dtype == np.int8:
        ids = self.from_numpy(np.where(ids.array < 0, ids.array.astype(np.int64) + dim, ids.array).astype(np.int8))
    Base.gather(self, dst, src, ids, dim=dim, **sizes)


@mutant("scale_add/uint64/scale=9")
def scale_add_holds_its_scalars_in_float64(self, dst, src, *, scale, add, count):
    Base.scale_add(self, dst, src, scale=int(float(scale)) % 2**64, add=add, count=count)


@mutant("reduce_sum/uint32", member="reduce")
def sum_into_uint64_wraps_at_32_bits(self, dst, src, *, outer, inner, **options):
    Base.reduce(self, dst, src, outer=outer, inner=inner, **options)
    if dst.array.dtype == np.uint64:
        dst.array[: outer * inner] %= 2**32
