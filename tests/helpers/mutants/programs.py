"""Faults in the ops that run programs."""

import numpy as np

from mutants.making import Base, changed, mutant, store, sum_in_order
from xnpy import Backend, float32, float64, int64
from xnpy.core.programs.builder import Builder
from xnpy.core.programs.program import STEP_KINDS
from xnpy.plugin import FusedProduct, Gemm, Layout, ProgramPlan


def faulty(cases, **options):
    return mutant(cases, step_kinds=frozenset(STEP_KINDS), **options)


def rewritten(plan, rewrite):
    """`rewrite(builder, kind, dtype, *operands)` may give another term for a step."""
    builder, terms = Builder(), []
    for kind, dtype, operands in plan.program.steps:
        given = [terms[i] for i in operands]
        terms.append(rewrite(builder, kind, dtype, *given) or builder.add(kind, dtype, *given))
    return ProgramPlan(
        builder.program(), plan.shape, plan.layouts, [*plan.scalars, *builder.scalars], row_axes=plan.row_axes
    )


def rewrites(cases):
    """Register a `rewrite` as a fault of run_program, or of the program after a product."""

    def register(rewrite):
        def run_program(self, *buffers, plan):
            Base.run_program(self, *buffers, plan=rewritten(plan, rewrite))

        def fused_product(self, *buffers, plan):
            plan = FusedProduct(plan.product, rewritten(plan.after, rewrite), plan.before)
            Base.fused_product(self, *buffers, plan=plan)

        override = run_program if cases.startswith("run_program") else fused_product
        override.__name__ = rewrite.__name__
        return faulty(cases)(override)

    return register


def widened(term):
    return term.cast(float64 if term.dtype.is_float else int64)


@rewrites("run_program/float32/chain")
def program_contracts_a_product_with_a_sum(builder, kind, dtype, *x):
    if kind == "add" and (step := builder.steps[x[0].position]).kind == "mul":
        lhs, rhs = (widened(type(x[0])(builder, i, dtype)) for i in step.operands)
        return (lhs * rhs + widened(x[1])).cast(dtype)


@rewrites("run_program/bfloat16/chain")
def program_rounds_each_product_to_a_half_type(builder, kind, dtype, *x):
    return kind == "mul" and x[0].apply(kind, x[1]).cast(builder.steps[0].dtype)


@rewrites("run_program/bfloat16/add-rms-norm")
def program_skips_a_cast_to_a_half_type(builder, kind, dtype, *x):
    return kind == "cast" and dtype.is_half and x[0]


@rewrites("run_program/float64/stores")
def program_stores_a_half_type_through_float32(builder, kind, dtype, *x):
    return kind == "store" and dtype.is_half and builder.add(kind, dtype, x[0].cast(float32))


@rewrites("run_program/float32/apart")
def program_takes_a_power_through_a_logarithm(builder, kind, dtype, *x):
    return kind == "power" and (x[0].apply("log") * x[1]).apply("exp")


@rewrites("run_program/float32/apart")
def program_takes_a_remainder_from_a_rounded_quotient(builder, kind, dtype, *x):
    return kind == "fmod" and x[0] - (x[0] / x[1]).cast(int64).cast(dtype) * x[1]


@rewrites("run_program/float32/apart")
def program_sees_no_sign_on_a_zero(builder, kind, dtype, *x):
    return kind in ("atan2", "copysign") and x[0].apply(kind, x[1].apply("abs").keep(x[1].apply("eq", 0), x[1]))


@rewrites("run_program/int64/apart")
def program_shifts_by_the_low_bits_of_the_count(builder, kind, dtype, *x):
    return kind == "shift_left" and x[0].apply(kind, x[1].apply("bitwise_and", 63))


@rewrites("run_program/int8/arithmetic")
def program_keeps_a_small_integer_wide(builder, kind, dtype, *x):
    if kind == "maximum" and (step := builder.steps[x[0].position]).kind == "sub":
        lhs, rhs = (widened(type(x[0])(builder, i, dtype)) for i in step.operands)
        return (lhs - rhs).apply(kind, widened(x[1]))


@rewrites("run_program/float32/arithmetic")
def program_negates_by_subtracting(builder, kind, dtype, *x):
    return kind == "neg" and x[0].keep(x[0].apply("ne", x[0]), x[0].apply("sign") - x[0].apply("sign")) - x[0]


@rewrites("run_program/float32/arithmetic")
def program_maximum_drops_a_nan(builder, kind, dtype, *x):
    return kind == "maximum" and x[0].keep(x[0] > x[1], x[1])


@rewrites("run_program/float32/statistics")
def program_starts_a_maximum_at_zero(builder, kind, dtype, *x):
    return kind == "max" and x[0].apply("relu").apply(kind)


@rewrites("fused_product/bfloat16/bias-activation")
def product_relu_drops_a_nan(builder, kind, dtype, *x):
    is_number = kind == "relu" and x[0].apply("eq", x[0])
    return is_number and x[0].apply(kind).keep(is_number, is_number.cast(dtype))


@rewrites("fused_product/float32/bias-activation")
def product_takes_the_tanh_gelu_for_both(builder, kind, dtype, *x):
    return kind == "gelu_erf" and x[0].apply("gelu_tanh")


@mutant("run_program/float32/statistics", member="reduce")
def program_sums_in_order(self, dst, src, *, kind, outer, dim, inner):
    if kind != "sum":
        return Base.reduce(self, dst, src, kind=kind, outer=outer, dim=dim, inner=inner)
    return store(dst, sum_in_order(src.dense(outer, dim, inner), 1))


@faulty("run_program/float32/layer-norm")
def program_reduces_only_the_last_axis(self, *buffers, plan):
    Base.run_program(self, *buffers, plan=changed(plan, row_axes=1))


@faulty("run_program/float32/chain,in-place")
def program_loads_after_it_has_stored(self, *buffers, plan):
    first = self.from_numpy(buffers[0].array)
    Base.run_program(self, first, self.from_numpy(buffers[1].array), *buffers[2:], plan=plan)
    late = first if buffers[-1].byte_offset == buffers[0].byte_offset else buffers[-1]
    Base.run_program(self, *buffers[:-1], late, plan=plan)


@faulty("run_program/float32/chain")
def program_ignores_offsets(self, *buffers, plan):
    sources = [Layout(x.shape, x.strides, x.offset - x.start) for x in plan.layouts[plan.writes :]]
    Base.run_program(self, *buffers, plan=changed(plan, layouts=(*plan.layouts[: plan.writes], *sources)))


@faulty("fused_product/float32/bias-residual")
def product_overwrites_a_residual_in_place(self, *buffers, plan):
    if plan.after.layouts[0] == plan.product.dst and isinstance(plan.product, Gemm) and not plan.before:
        self.gemm(*buffers[:3], plan=plan.product)
    Base.fused_product(self, *buffers, plan=plan)


@faulty("fused_product/bfloat16/plain,add-rms-norm")
def product_never_writes_the_second_result_before_it(self, *buffers, plan):
    Base.fused_product(self, buffers[0], self.from_numpy(buffers[1].array), *buffers[2:], plan=plan)


@faulty("fused_product/float32/plain,rms-norm")
def product_takes_lhs_from_the_start_of_what_came_before(self, *buffers, plan):
    if isinstance(product := plan.product, Gemm):
        plan = FusedProduct(Gemm(Layout(product.lhs.shape), product.rhs), plan.after, plan.before)
    Base.fused_product(self, *buffers, plan=plan)


@faulty("fused_product/float32/batch-norm")
def product_reads_the_residual_as_dst_lies(self, *buffers, plan):
    after = changed(plan.after, layouts=(*plan.after.layouts[:-1], plan.after.layouts[0]))
    Base.fused_product(self, *buffers, plan=FusedProduct(plan.product, after))


class FewSteps(Base):
    """Takes programs of a few kinds on the required dtypes, so that no bundle of kinds reaches it."""

    dtypes = Backend.dtypes
    step_kinds = frozenset({"load", "store", "cast", "add", "div", "tanh", "sum"})

    def run_program(self, *buffers, plan):
        Backend.run_program(self, *buffers, plan=plan)
        self._spoil(*(each.strided(layout) for each, layout in zip(buffers, plan.layouts, strict=True)), plan=plan)

    def _stores_of(self, kind, plan, arrays):
        stores = [step for step in plan.program.steps if step.kind == "store"]
        return [
            dst for step, dst in zip(stores, arrays, strict=False) if plan.program.steps[step.operands[0]].kind == kind
        ]


@mutant("run_program/int64/declared-kinds")
class ProgramDividesByZero(FewSteps):
    def _spoil(self, *arrays, plan):
        for dst in self._stores_of("div", plan, arrays):
            dst[arrays[-1] == 0] = 7


@mutant("run_program/float32/declared-kinds")
class ProgramsTanhOverflows(FewSteps):
    def _spoil(self, *arrays, plan):
        for dst in self._stores_of("tanh", plan, arrays):
            dst[arrays[plan.writes] > 45] = np.nan


@mutant("run_program/float32/declared-casts")
class ProgramsStoreWraps(FewSteps):
    def _spoil(self, *arrays, plan):
        for dst in self._stores_of("load", plan, arrays):
            dst[...] = arrays[-1].astype(np.int64) if dst.dtype == np.uint8 else dst


@mutant("run_program/float32/apart")
class ProgramIgnoresANegativeStride(FewSteps):
    def _spoil(self, *arrays, plan):
        if min(plan.layouts[1].strides) < 0:
            arrays[0][...] = arrays[0][..., ::-1]
