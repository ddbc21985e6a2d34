"""Faults of a backend that generates source for its kernels, and keeps what it has compiled."""

import math

from mutants.making import Base, changed, mutant, override
from xnpy import Backend
from xnpy.core.dtypes import bool_, float32, float64, int32, int64, uint64
from xnpy.plugin import Layout, ProgramPlan, accepts, coalesce

_FEW_KINDS = frozenset({"load", "store", "scalar", "add", "sub", "sum", "where"})


def with_few_kinds(name, cases, change, dtype=float32, **options):
    """Register a backend that takes a few kinds on one dtype, and runs `change(backend, plan)` in place of a plan."""

    @accepts(when=lambda plan: set(plan.dtypes) <= {dtype, bool_})
    def faulty(self, *buffers, plan):
        if plan := change(self, plan):
            getattr(Backend, op)(self, *buffers, plan=plan)

    op = cases.partition("/")[0]
    mutant(cases, **options)(type(f"{op}_{name}", (Base,), {op: faulty, "step_kinds": _FEW_KINDS}))


def _steps_without(plan, forget):
    steps = tuple((step.kind, step.dtype, forget(step)) for step in plan.program.steps)
    return changed(plan, program=steps)


def _layout_without(plan, position, field):
    layouts = list(plan.layouts)
    layouts[position] = [getattr(layouts[position], each) for each in {"shape", "strides", "offset"} - {field}]
    return changed(plan, layouts=layouts)


def _key(plan):
    return repr((getattr(plan.program, "steps", plan.program), plan.shape, plan.layouts, plan.scalars, plan.row_axes))


def _operands_of(kind):
    return lambda plan: _steps_without(plan, lambda step: () if step.kind == kind else step.operands)


_FORGETS = {
    "the_operands_of_a_sum": _operands_of("add"),
    "the_operand_of_a_store": _operands_of("store"),
    "the_order_of_operands": lambda plan: _steps_without(plan, lambda step: sorted(step.operands)),
    "a_third_operand": lambda plan: _steps_without(plan, lambda step: step.operands[:2]),
    "the_last_scalar": lambda plan: changed(plan, scalars=plan.scalars[:-1]),
    "the_sign_of_a_zero": lambda plan: changed(plan, scalars=[each + 0.0 for each in plan.scalars]),
    "the_last_digits": lambda plan: changed(plan, scalars=[f"{each:g}" for each in plan.scalars]),
    "all_but_the_hash_of_a_scalar": lambda plan: changed(plan, scalars=[hash(each) for each in plan.scalars]),
    "the_last_strides": lambda plan: _layout_without(plan, -1, "strides"),
    "the_last_offset": lambda plan: _layout_without(plan, -1, "offset"),
}
_FORGETS_OF_ROWS = {
    "row_axes": lambda plan: changed(plan, row_axes=0),
    "the_operand_of_a_reduction": _operands_of("sum"),
}


def _cached(forget, part=None):
    """The first plan with a key stands for all later ones. `part` names one of a product's two programs."""

    def change(self, plan):
        if part and not getattr(plan, part):
            return plan
        own = getattr(plan, part) if part else plan
        kept = vars(self).setdefault("kept", {}).setdefault((part and plan.product, _key(forget(own))), own)
        return type(plan)(plan.product, **{"after": plan.after, "before": plan.before, part: kept}) if part else kept

    return change


for _what, _forget in (_FORGETS | _FORGETS_OF_ROWS).items():
    with_few_kinds(f"key_lacks_{_what}", "run_program/float32/twins", _cached(_forget))
    for _part in ("before", "after") if _what in _FORGETS else ("before",):
        with_few_kinds(f"key_lacks_{_what}_{_part}", "fused_product/float32/twins", _cached(_forget, _part))


def _key_lacks_the_product(self, plan):
    return vars(self).setdefault("kept", {}).setdefault((type(plan.product), plan.after, plan.before), plan)


with_few_kinds("key_lacks_the_product", "fused_product/float32/twins", _key_lacks_the_product)


def _spelled(spell, part=None):
    def change(self, plan):
        if part:
            return changed(plan, **{part: getattr(plan, part) and _spelled(spell)(self, getattr(plan, part))})
        return ProgramPlan(plan.program, plan.shape, plan.layouts, [*map(spell, plan.scalars)], row_axes=plan.row_axes)

    return change


_SPELLINGS = {
    "loses_a_nan": lambda x: 0.0 if math.isnan(x) else x,
    "spells_infinity_as_the_largest": lambda x: math.copysign(3.4028234e38, x) if math.isinf(x) else x,
    "loses_the_sign_of_a_zero": lambda x: x + 0.0,
    "spells_8_digits": lambda x: float(f"{x:.8g}"),
    "spells_20_decimals": lambda x: float(f"{x:.20f}"),
}
for _what, _spell in _SPELLINGS.items():
    with_few_kinds(_what, "run_program/float32/scalars", _spelled(_spell))
    for _part in ("before", "after"):
        with_few_kinds(f"{_what}_{_part}", "fused_product/float32/scalars", _spelled(_spell, _part))
for _what, _dtype, _spell in (
    ("spells_16_digits", float64, lambda x: float(f"{x:.16g}") if abs(x) < 1e308 else x),
    ("negates_the_least_int32", int32, lambda x: max(x, 1 - 2**31)),
    ("passes_an_integer_as_a_double", int64, lambda x: min(int(float(x)), 2**63 - 1)),
    ("spells_a_uint64_as_signed", uint64, lambda x: min(x, 2**63 - 1)),
):
    with_few_kinds(_what, f"run_program/{_dtype}/scalars", _spelled(_spell), _dtype)


@mutant("fill/float32/scalars")
def fill_spells_8_digits(self, dst, *, value, count):
    Base.fill(self, dst, value=float(f"{value:.8g}"), count=count)


@mutant("scale_add/float32/scalars")
def scale_add_loses_what_is_not_finite(self, dst, src, *, scale, add, count):
    Base.scale_add(self, dst, src, scale=scale, add=add if math.isfinite(add) else 0.0, count=count)


def _axes(layouts):
    return len(coalesce(*layouts)[0].shape)


def _with_7_axes(self, plan):
    return _axes([each.broadcast_to(plan.shape) for each in plan.layouts]) < 8 and plan


with_few_kinds("has_7_axes", "run_program/float32/unmerged", _with_7_axes)
with_few_kinds(
    "has_7_axes_in_rows",
    "run_program/float32/unmerged",
    lambda self, plan: _with_7_axes(self, plan) if plan.row_axes else plan,
)
with_few_kinds(
    "has_7_axes",
    "fused_product/float32/unmerged",
    lambda self, plan: (not plan.before or _with_7_axes(self, plan.before)) and plan,
)


def _has_7_axes(op, layouts_of):
    def has_7_axes(self, *buffers, **options):
        if _axes(layouts_of(**options)) < 8:
            getattr(Base, op)(self, *buffers, **options)

    override(op, f"{op}/float32/unmerged", has_7_axes)


for _op in ("broadcast_binary", "compare", "where", "copy_strided"):
    _has_7_axes(_op, lambda **options: [each for each in options.values() if isinstance(each, Layout)])
for _op in ("gather_strided", "scatter_strided"):
    _has_7_axes(_op, lambda plan, **_: [plan.picked, plan.ids])
_has_7_axes("assemble", lambda plan: plan.copies()[0])
