"""Programs and their plans check themselves, and reach only a backend that has declared what they use."""

import math
import pickle
import random
import re

import numpy as np
import pytest

import xnpy
from xnpy import bfloat16, float16, float32, int32, int64, plugin
from xnpy.backends.numpy import NumpyBackend
from xnpy.conformance import run_case
from xnpy.conformance.case import call
from xnpy.conformance.cases import formulas
from xnpy.conformance.cases.layouts import VIEWS, WRITABLE_VIEWS
from xnpy.conformance.cases.programs import buffers_for, placed
from xnpy.conformance.data import TYPICAL
from xnpy.core import hooks
from xnpy.core.definition import takes
from xnpy.core.programs.builder import Builder
from xnpy.plugin import Conv, FusedProduct, Gemm, Layout, Program, ProgramPlan, Step

LOAD, INTEGER, STORE = Step("load", float32), Step("load", int64), Step("store", float32, (0,))
COPY, ROW = Program([LOAD, STORE]), Layout((4,))
SUM = Program([LOAD, Step("sum", float32, (0,)), Step("store", float32, (1,))])


@pytest.mark.parametrize(
    ("steps", "error", "message"),
    [
        ([LOAD], ValueError, "a store"),
        ([LOAD, ("store", float32, (0,))], TypeError, "a Step"),
        ([LOAD, Step("tan", float32, (0,))], ValueError, "the kind of step 1"),
        ([LOAD, Step("add", float32, (0,))], ValueError, "2 earlier values"),
        ([LOAD, Step("neg", float32, (1,))], ValueError, "1 earlier values"),
        ([LOAD, Step("neg", float32, (-1,))], ValueError, "1 earlier values"),
        ([LOAD, Step("neg", float32, 0)], ValueError, "1 earlier values"),
        ([LOAD, STORE, Step("neg", float32, (1,))], ValueError, "1 earlier values"),
        ([Step("load", "float32")], TypeError, "the dtype of step 0"),
        ([LOAD, INTEGER, Step("add", float32, (0, 1))], TypeError, "the operands of step 2"),
        ([INTEGER, Step("exp", int64, (0,))], TypeError, "the values of step 1"),
        ([Step("load", float16), Step("neg", float16, (0,))], TypeError, "the values of step 1"),
        ([LOAD, Step("lt", float32, (0, 0))], TypeError, "must be bool"),
        ([LOAD, Step("where", float32, (0, 0, 0))], TypeError, "the operands of step 1"),
        ([LOAD, Step("pow", float32, (0, 0))], ValueError, "a scalar step"),
        ([LOAD, *[STORE] * 16], ValueError, "16 at most"),
        ([LOAD, STORE, *[Step("max", float32, (0,))] * 9], ValueError, "8 at most"),
        (iter(lambda: LOAD, None), ValueError, "128 at most"),
    ],
)
def test_a_bad_program_is_refused(steps, error, message):
    with pytest.raises(error, match=re.escape(message)) as caught:
        Program(steps)
    assert isinstance(caught.value, xnpy.XnpyError)


def test_the_case_at_the_limits_is_at_them():
    program = formulas.at_the_limits(float32).program
    assert (len(program.steps), len(program.sources + program.destinations)) == (128, 16)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: ProgramPlan(COPY.steps, (4,), [ROW, ROW]), "program must be a Program"),
        (lambda: ProgramPlan(COPY, (4,), [ROW]), "layouts must be 2 in number"),
        (lambda: ProgramPlan(COPY, (4,), None), "layouts must be a tuple or a list"),
        (lambda: ProgramPlan(COPY, (4,), [ROW, (4,)]), "layouts must be Layouts"),
        (lambda: ProgramPlan(COPY, (4,), [ROW, ROW], [1.0]), "scalars must be 0 in number"),
        (lambda: ProgramPlan(COPY, (4,), [Layout((1,)), ROW]), "a destination must be of shape"),
        (lambda: ProgramPlan(COPY, (4,), [ROW, Layout((3,))]), "a source must be broadcastable"),
        (lambda: ProgramPlan(COPY, (4,), [ROW, ROW], row_axes=1), "row_axes must be at most 0"),
        (lambda: ProgramPlan(SUM, (4,), [ROW, ROW]), "row_axes must be at least 1"),
        (lambda: ProgramPlan(SUM, (0,), [Layout((1,))] * 2, row_axes=1), "a row must be at least 1 long"),
        (lambda: FusedProduct(ROW, ProgramPlan(COPY, (4,), [ROW, ROW])), "a product's plan"),
        (lambda: fused(Conv(Layout((1, 1, 4)), Layout((1, 1, 1)))), "2-D"),
        (lambda: fused(program=Program([INTEGER, STORE])), "the product's operands"),
        (
            lambda: fused(before=ProgramPlan(formulas.plain(float16).program, (4,), [ROW, ROW])),
            "the product's operands",
        ),
        (lambda: FusedProduct(fused().product, ProgramPlan(COPY, (4,), [ROW, ROW])), "first loads the result"),
    ],
)
def test_a_bad_plan_is_refused(make, message):
    with pytest.raises(xnpy.XnpyError, match=re.escape(message)):
        make()


def fused(product=None, program=COPY, before=None):
    product = product or Gemm(Layout((1, 1, 4)), Layout((1, 4, 4)))
    layouts = [product.dst] * len(program.destinations + program.sources)
    return FusedProduct(product, ProgramPlan(program, product.dst.shape, layouts, [1] * len(program.scalars)), before)


def test_plans_are_values_that_tell_zeros_apart():
    def made(*scalars):
        return ProgramPlan(formulas.constant(float32).program, (4,), [ROW], scalars)

    assert (
        len({made(0.0, 1), made(0, 1.0), made(2, 2)._with_scalars((0, 1)), pickle.loads(pickle.dumps(made(0, 1)))}) == 1
    )
    assert made(0.0, 1) != made(-0.0, 1)
    assert made(0.1, 1e39).scalars == (float(np.float32(0.1)), math.inf)


@pytest.mark.parametrize("before", [None, formulas.add_rms_norm(float32)])
def test_split_undoes_join(before):
    before = before and ProgramPlan(before.program, (4,), [ROW] * 5, before.scalars, row_axes=1)
    plan = fused(program=formulas.bias_snake(float32).program, before=before)
    buffers = tuple(range(len(plan.layouts)))
    parts = plan.split(buffers)
    assert plan._join(parts) == buffers
    assert parts == (((0, 1, 4, 5, 6), 0, 7, (2, 3), (8, 9)) if before else ((), 2, 3, (0, 1), (4, 5)))


class Fusing(NumpyBackend):
    dtypes = frozenset({xnpy.bool, xnpy.uint8, int64, float32})
    step_kinds = frozenset({"load", "store", "cast", "add"})
    reached = 0

    @plugin.accepts(when=lambda plan: plan.shape != (1,))
    def run_program(self, /, *buffers, plan):
        self.reached += 1

    def fused_product(self, /, *buffers, plan):
        self.reached += 1


def through(kind, dtype=float32, length=4):
    steps = [LOAD, Step(kind, dtype, (0,) * (1 + (kind in ("add", "mul")))), Step("store", float32, (1,))]
    return ProgramPlan(Program(steps), (length,), [Layout((length,))] * 2)


@pytest.mark.parametrize(
    ("plan", "is_taken"),
    [
        (through("add"), True),
        (through("cast", int64), True),
        (through("mul"), False),
        (through("add", length=1), False),
        (fused(), True),
        (fused(before=through("add")), True),
        (fused(before=through("neg")), False),
        (fused(program=formulas.bias_activation(float32, "relu").program), False),
        (fused(Conv(Layout((1, 1, 1, 1)), Layout((1, 1, 1, 1)), stride=999, padding=999)), False),
    ],
)
def test_an_override_gets_only_what_is_declared_and_takes_knows(plan, is_taken):
    device, op = Fusing(), "run_program" if isinstance(plan, ProgramPlan) else "fused_product"
    if op == "fused_product":
        # Its default would hand the declared programs on to this override.
        device.run_program = lambda *buffers, plan: None
    getattr(device, op)(*(device.cst(float32, value=1, count=16) for _ in plan.layouts), plan=plan)
    assert takes(device, op, plan) == bool(device.reached) == is_taken
    assert not takes(NumpyBackend(), op, plan)


def test_a_dtype_or_kind_that_a_backend_lacks_is_unsupported():
    device = Fusing()
    device.unary_kinds = frozenset({"exp"})
    for plan in (through("cast", int32), through("erf")):
        with pytest.raises(xnpy.UnsupportedError):
            device.run_program(*(device.cst(float32, value=1, count=4) for _ in range(2)), plan=plan)
    assert not device.reached


@pytest.mark.parametrize(
    ("members", "message"),
    [
        ({"step_kinds": {"tan"}}, "step_kinds must be a set drawn from 'load'"),
        ({"run_program": lambda self, dst, /, *, plan: None}, "takes (self, /, *buffers, plan)"),
        (
            {"run_program": plugin.accepts(when=lambda buffers: True)(lambda self, *buffers, plan: None)},
            "parameters are among backend, plan",
        ),
    ],
)
def test_a_wrong_declaration_fails_at_class_creation(members, message):
    with pytest.raises(xnpy.BackendDefinitionError, match=re.escape(message)):
        type("Device", (NumpyBackend,), members)


def drawn_plan(seed):
    """Any mix of steps, dtypes and layouts, with values that are stored early, twice or never."""
    draw, builder = random.Random(seed), Builder()
    dtypes, rank = draw.choice([[float32], [bfloat16], [float16, float32]]), draw.randint(1, 4)
    shape = tuple(draw.choice([1, 2, 3, 5]) for _ in range(rank))
    values = [builder.load(draw.choice(dtypes)) for _ in range(draw.randint(1, 3))]
    for _ in range(draw.randint(0, 7)):
        x, y = draw.choice(values[-2:]), draw.choice([*values, 0.5, 0.1])
        step = draw.choice(["add", "mul", "maximum", "neg", "tanh", "sum", "max", "where", "cast", "store"])
        if step == "store":
            x.store(draw.choice(dtypes))
        elif step in ("where", "cast"):
            values.append(x.cast(draw.choice(dtypes)) if step == "cast" else draw.choice(values).keep(x > y, y))
        else:
            values.append(x.apply(step, *[y] * (step in ("add", "mul", "maximum"))))
    values[-1].store(draw.choice(dtypes))
    program = builder.program()
    row_axes = draw.randint(1, rank) * program.has_reductions
    views = [draw.choice([*WRITABLE_VIEWS, *["dense", "columns", "per-row"] * 3]) for _ in program.destinations]
    views += [draw.choice([*VIEWS, "dense", "columns", "one", "row", "per-row"]) for _ in program.sources]
    layouts = [placed(shape, each, row_axes) for each in views]
    in_place = {}
    if layouts[0].shape == shape and program.destinations[0] is program.sources[-1] and draw.random() < 0.3:
        layouts[-1], in_place = layouts[0], {len(layouts) - 1: 0}
    return ProgramPlan(program, shape, layouts, builder.scalars, row_axes=row_axes), in_place


def test_the_default_runs_any_program():
    for seed in range(400):
        plan, in_place = drawn_plan(seed)
        case = call("run_program", float32, str(seed), *buffers_for(plan, [TYPICAL], in_place), plan=plan)
        result = run_case("numpy", case)
        assert result.outcome == "passed", result.detail


@pytest.mark.parametrize(("dtype", "wide"), [(float32, 0), (bfloat16, 1)])
def test_the_default_of_batch_norm_needs_at_most_one_temporary_of_full_size(dtype, wide):
    x, vector, counts = xnpy.ones((4, 8, 5), dtype=dtype, device="numpy"), xnpy.ones(8, device="numpy"), []

    def note(call):
        if call.method.op.name == "alloc_uninit":
            counts.append(call.keywords["count"])
        return call.run()

    hooks.with_hook(note, lambda: xnpy.nn.batch_norm(x, *[vector] * 4))
    assert [count for count in counts if count > 8] == [x.size] * (1 + wide)
