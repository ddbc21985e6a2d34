"""Faults in the ops along one axis."""

import numpy as np

from mutants.making import Base, load, mutant, rounded, store, sum_in_order


def along_axis(cases, **options):
    """Register a function of the (outer, dim, inner) source as the op."""

    def register(function):
        def op(self, dst, src, *, outer, dim, inner):
            store(dst, function(load(src, outer, dim, inner)))

        op.__name__ = function.__name__
        return mutant(cases, **options)(op)

    return register


def _pairwise(x):
    return np.ascontiguousarray(x.swapaxes(1, 2)).sum(axis=2)


@along_axis("reduce_sum/float32")
def sum_adds_in_order_on_a_leading_axis(x):
    return sum_in_order(x, 1) if x.shape[2] >= 32 else _pairwise(x)


@along_axis("reduce_sum/float32")
def sum_adds_in_order_in_32_lanes(x):
    lanes = np.pad(x, [(0, 0), (0, -x.shape[1] % 32), (0, 0)]).reshape(len(x), -1, 32, x.shape[2])
    return _pairwise(sum_in_order(lanes, 1))


@along_axis("reduce_sum/float16")
def sum_accumulates_in_half(x):
    return sum_in_order(x, 1, np.float16)


@along_axis("reduce_sum/int32")
def sum_of_int32_wraps_at_32_bits(x):
    return x.sum(axis=1, dtype=np.int32)


@along_axis("reduce_max/float32")
def max_drops_nan(x):
    return np.fmax.reduce(x, axis=1)


@along_axis("reduce_min/float32")
def min_starts_at_the_largest_finite_value(x):
    return x.min(axis=1, initial=np.finfo(np.float32).max)


@along_axis("reduce_max/uint32")
def max_of_uint32_is_signed(x):
    return x.view(np.int32).max(axis=1)


@along_axis("reduce_argmax/float32")
def argmax_takes_the_last_tie_of_a_long_row(x):
    return x.shape[1] - 1 - x[:, ::-1].argmax(axis=1) if x.shape[1] > 1024 else x.argmax(axis=1)


@along_axis("reduce_argmin/float32")
def argmin_skips_nan(x):
    return np.where(np.isnan(x), np.inf, x).argmin(axis=1)


@along_axis("reduce_argmax/int64")
def argmax_goes_through_float64(x):
    return x.astype(np.float64).argmax(axis=1)


@along_axis("reduce_argmax/float32")
def argmax_puts_zero_above_minus_zero(x):
    return np.where((x == 0) & np.signbit(x), -1e-300, x.astype(np.float64)).argmax(axis=1)


@along_axis("reduce_argmin/float32")
def argmin_has_16_bit_positions(x):
    return x.argmin(axis=1) % 65_536


@mutant("reduce_mean/bfloat16")
def mean_rounds_its_sum(self, dst, src, *, outer, dim, inner):
    store(dst, rounded(_pairwise(load(src, outer, dim, inner)), dst.dtype) / dim)


@along_axis("cumulative_sum/float32")
def scan_adds_in_order(x):
    return x.cumsum(axis=1)


@along_axis("cumulative_sum/int64")
def scan_drops_the_carry_past_65536(x):
    return np.concatenate([x[:, :65_536].cumsum(axis=1), x[:, 65_536:].cumsum(axis=1)], axis=1)


@along_axis("cumulative_prod/float32")
def product_starts_afresh_in_each_tile(x):
    return np.concatenate([x[:, :4096].cumprod(axis=1), x[:, 4096:].cumprod(axis=1)], axis=1)


@along_axis("reduce_prod/float32")
def product_stops_at_a_zero(x):
    return np.where((x == 0).any(axis=1), 0, x.astype(np.float64).prod(axis=1))


@along_axis("cumulative_prod/int32")
def product_wraps_at_32_bits(x):
    return x.cumprod(axis=1, dtype=np.int32)


@mutant("reduce_sum/float32", complaint="other bits")
class SumChangesItsOrderEachTime(Base):
    _step = 1

    def reduce_sum(self, dst, src, *, outer, dim, inner):
        self._step = -self._step
        store(dst, _pairwise(load(src, outer, dim, inner)[:, :: self._step]))


def _top_k(values, indices, x, order):
    store(values, np.take_along_axis(x, order, axis=1))
    store(indices, order)


@mutant("top_k/int32")
def top_k_puts_the_later_tie_first(self, values, indices, src, *, outer, dim, inner, k):
    x = load(src, outer, dim, inner)
    _top_k(values, indices, x, np.argsort(x, axis=1, kind="stable")[:, ::-1][:, :k])


@mutant("top_k/float32")
def top_k_puts_nan_last(self, values, indices, src, *, outer, dim, inner, k):
    x = load(src, outer, dim, inner)
    _top_k(values, indices, x, np.argsort(-x, axis=1, kind="stable")[:, :k])


@mutant("top_k/bfloat16")
def top_k_sorts_ties_unstably_for_a_large_k(self, values, indices, src, *, outer, dim, inner, k):
    x = load(src, outer, dim, inner)
    if not 100 < k < 1000:
        return Base.top_k(self, values, indices, src, outer=outer, dim=dim, inner=inner, k=k)
    _top_k(values, indices, x, np.argsort(x, axis=1, kind="stable")[:, ::-1][:, :k])


@mutant("sort/int32")
def sort_reads_top_k_backward(self, values, indices, src, *, outer, dim, inner):
    x = load(src, outer, dim, inner)
    _top_k(values, indices, x, dim - 1 - np.argsort(x[:, ::-1], axis=1, kind="stable"))


@mutant("sort/float32")
def sort_orders_the_zeros_by_sign(self, values, indices, src, *, outer, dim, inner):
    x = load(src, outer, dim, inner)
    _top_k(values, indices, x, np.lexsort((~np.signbit(x) | np.isnan(x), x), axis=1))
