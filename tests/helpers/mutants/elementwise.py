"""Faults in the elementwise ops."""

import numpy as np

from mutants.making import Base, load, mutant, rounded, store
from xnpy import Layout


def formula(kind, dtype):
    """Register a function of x as the backend's own code for one unary kind."""

    def register(function):
        def unary(self, dst, src, **options):
            if options["kind"] == kind:
                store(dst, function(load(src, options["count"])))
            else:
                Base.unary(self, dst, src, **options)

        unary.__name__ = function.__name__
        return mutant(f"unary/{dtype}/{kind},", unary_kinds=Base.unary_kinds | {kind})(unary)

    return register


@formula("tanh", "float32")
def tanh_overflows(x):
    return np.where(np.isinf(np.exp(2 * x)) & np.isfinite(x), np.nan, np.tanh(x))


@formula("elu", "float32")
def elu_subtracts_one_from_exp(x):
    return np.where(x > 0, x, np.exp(x) - 1)


@formula("round", "float32")
def round_sends_halves_away(x):
    return np.copysign(np.floor(np.abs(x).astype(np.float64) + 0.5), x)


@formula("relu", "float16")
def relu_drops_nan(x):
    return np.fmax(x, 0)


@formula("exp", "float32")
def exp_rounds_its_argument_in_base_2(x):
    return np.exp2(x * np.float32(np.log2(np.e)))


@formula("gelu_erf", "float16")
def gelu_erf_is_gelu_tanh(x):
    return x * 0.5 * (1 + np.tanh(np.sqrt(2 / np.pi) * (x + 0.044715 * x**3)))


@formula("sin", "float32")
def sin_reduces_its_argument_in_float32(x):
    return np.sin(np.fmod(x, np.float32(2 * np.pi)))


@formula("sigmoid", "float16")
def sigmoid_rounds_its_denominator(x):
    return 1 / (1 + np.exp(-x)).astype(np.float16).astype(np.float32)


@formula("log", "float64")
def log_has_the_precision_of_float32(x):
    return np.log(x).astype(np.float32)


@formula("abs", "float32")
def abs_keeps_minus_zero(x):
    return np.where(x < 0, -x, x)


@mutant("unary/float32/sqrt", complaint="in the second run")
def unary_leaves_nan_results_unwritten(self, dst, src, *, count, **options):
    before = load(dst, count)
    Base.unary(self, dst, src, count=count, **options)
    store(dst, np.where(np.isnan(load(dst, count)), before, load(dst, count)))


@mutant("binary/float32/sub")
def binary_copies_lhs_into_dst_first(self, dst, lhs, rhs, *, kind, count):
    self.copy(dst, lhs, count=count)
    Base.binary(self, dst, dst, rhs, kind=kind, count=count)


@mutant("binary/float32/maximum")
def maximum_drops_a_nan_on_the_left(self, dst, lhs, rhs, *, kind, count):
    store(dst, np.where(load(lhs, count) > load(rhs, count), load(lhs, count), load(rhs, count)))


@mutant("binary/int32/div")
def integer_div_rounds_down(self, dst, lhs, rhs, *, kind, count):
    store(dst, load(lhs, count) // load(rhs, count))


@mutant("bin_assign/float32/mul")
def mul_flushes_subnormal_results(self, dst, src, *, kind, count):
    product = load(dst, count) * load(src, count)
    store(dst, np.where(np.abs(product) < 2.0**-126, 0, product))


@mutant("broadcast_binary/float32")
def div_swaps_a_scalar_lhs_to_the_right(self, dst, lhs, rhs, *, kind, dst_layout, lhs_layout, rhs_layout):
    if kind == "div" and not any(lhs_layout.strides) and rhs_layout.is_contiguous and dst_layout.size > 1:
        lhs, rhs, lhs_layout, rhs_layout = rhs, lhs, rhs_layout, lhs_layout
    layouts = {"dst_layout": dst_layout, "lhs_layout": lhs_layout, "rhs_layout": rhs_layout}
    Base.broadcast_binary(self, dst, lhs, rhs, kind=kind, **layouts)


@mutant("scale_add/float16")
def scale_add_rounds_its_scalars_to_half(self, dst, src, *, scale, add, count):
    store(dst, load(src, count) * float(np.float16(scale)) + float(np.float16(add)))


@mutant("scale_add/bfloat16")
def scale_add_rounds_its_product(self, dst, src, *, scale, add, count):
    store(dst, rounded(load(src, count) * scale, dst.dtype) + add)


@mutant("compare/int64")
def compare_goes_through_float64(self, dst, lhs, rhs, **options):
    Base.compare(self, dst, *(self.from_numpy(x.array.astype(np.float64)) for x in (lhs, rhs)), **options)


@mutant("compare/float32")
def ge_is_not_lt(self, dst, lhs, rhs, *, kind, **layouts):
    Base.compare(self, dst, lhs, rhs, kind="lt" if kind == "ge" else kind, **layouts)
    dst.strided(layouts["dst_layout"])[...] ^= kind == "ge"


@mutant("where/float32")
def where_blends_by_multiplying(self, dst, condition, on_true, on_false, **layouts):
    mask = condition.strided(layouts["condition_layout"])
    blend = mask * on_true.strided(layouts["true_layout"]) + ~mask * on_false.strided(layouts["false_layout"])
    dst.strided(layouts["dst_layout"])[...] = blend


@mutant("where")
def where_ignores_the_offset_of_a_dense_condition(self, *buffers, condition_layout, **layouts):
    layout = Layout(condition_layout.shape) if condition_layout.is_contiguous else condition_layout
    Base.where(self, *buffers, condition_layout=layout, **layouts)
