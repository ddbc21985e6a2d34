"""Programs on the cpu backend: each way of tiling against the default, and what shapes and threads must not change."""

import numpy as np
import pytest

import xnpy
from xnpy.backends.cpu import CpuBackend, compiler, programs
from xnpy.core import defaults
from xnpy.core.layout import Layout, dense
from xnpy.core.programs.builder import Builder
from xnpy.core.programs.plans import ProgramPlan

F32 = xnpy.float32


def scaled(b):
    x, y, z = b.load(F32), b.load(F32), b.load(F32)
    ((x * (y.apply("abs") + 0.5).apply("rsqrt")).apply("silu") + z).store(F32)


def normalised(b):
    x, y, z = b.load(F32), b.load(F32), b.load(F32)
    grown = (x + y - (x + y).apply("max")).apply("exp")
    total = grown.apply("sum") + y.apply("min").apply("abs")
    (grown / total * z).store(F32)
    (total + z).store(F32)


def written(formula):
    builder = Builder()
    formula(builder)
    return builder.program(), builder.scalars


def layout_like(shape, rng, *, may_repeat):
    """Dense, broadcast, stepped, reversed or with its axes in another order."""
    order = rng.permutation(len(shape)) if rng.random() < 0.5 else np.arange(len(shape))
    strides, stride, offset = [0] * len(shape), 1, int(rng.integers(3))
    for axis in order[::-1]:
        step = int(rng.choice([1, 1, 1, 1, 2, -1, 0 if may_repeat else 1]))
        strides[axis], stride = stride * step, stride * (shape[axis] * abs(step) or 1)
        offset += max(0, -strides[axis] * (shape[axis] - 1))
    return Layout(shape, strides, offset)


def plan_of(formula, shape, row_axes, layout_of):
    program, scalars = written(formula)
    shapes = [shape, (*shape[: len(shape) - row_axes], *[1] * row_axes)][: len(program.destinations)]
    layouts = [layout_of(each, may_repeat=False) for each in shapes] + [
        layout_of(shape, may_repeat=True) for _ in "xyz"
    ]
    return ProgramPlan(program, shape, layouts, scalars, row_axes=row_axes)


def results(backend, plan, run):
    rng = np.random.default_rng(0)
    buffers = [backend.from_numpy(rng.standard_normal(each.stop, np.float32)) for each in plan.layouts]
    run(backend, buffers, plan)
    return np.concatenate([backend.to_numpy(each) for each in buffers[: plan.writes]])


def own(backend, buffers, plan):
    backend.run_program(*buffers, plan=plan)


SHAPES = [
    ((1,), 1), ((1, 1), 1), ((37, 1), 1), ((5, 3), 1), ((300, 2), 1), ((40, 49), 1), ((130, 70), 1), ((3, 9000), 1),
    ((2, 70001), 1), ((140000,), 1), ((700, 150), 1), ((150, 700), 1), ((3, 5, 7), 2), ((4, 10, 300), 2),
    ((2, 90, 800), 2), ((90, 2, 2), 2), ((3, 20, 9, 17), 1), ((3, 20, 9, 17), 3), ((6, 7, 8), 3),
]  # fmt: skip


@pytest.mark.parametrize(("shape", "row_axes"), SHAPES, ids=str)
@pytest.mark.parametrize("formula", [scaled, normalised])
def test_any_layouts_give_what_the_default_gives(formula, shape, row_axes):
    backend, rng = CpuBackend(), np.random.default_rng(shape)
    for _ in range(8):
        plan = plan_of(formula, shape, row_axes * (formula is normalised), lambda s, **k: layout_like(s, rng, **k))
        expected = results(backend, plan, defaults.programs.run_program)
        np.testing.assert_allclose(results(backend, plan, own), expected, rtol=2e-6, atol=2e-6, err_msg=repr(plan))


@pytest.mark.parametrize("shape", [(4, 64), (5, 79), (10, 3001), (17, 500), (64, 65), (65, 70)], ids=str)
def test_few_columns_are_reduced_several_lines_at_a_time(shape):
    def by_columns(shape, **_):
        return Layout(shape, (1, shape[0]))

    backend, plan = CpuBackend(), plan_of(normalised, shape, 1, by_columns)
    expected = results(backend, plan, defaults.programs.run_program)
    np.testing.assert_allclose(results(backend, plan, own), expected, rtol=2e-6, atol=2e-6)


@pytest.mark.parametrize("shape", [(1, 300000), (64, 3000)], ids=str)
def test_sums_do_not_depend_on_the_threads(shape, monkeypatch):
    backend, plan = CpuBackend(), plan_of(normalised, shape, 1, lambda s, **_: dense(s))
    seen = set()
    for threads in (1, 2, 5):
        monkeypatch.setattr(backend, "threads", threads)
        seen.add(results(backend, plan, own).tobytes())
    assert len(seen) == 1


def test_a_new_shape_compiles_nothing():
    backend = CpuBackend()
    results(backend, plan_of(normalised, (8, 64), 1, lambda s, **_: dense(s)), own)
    loaded = compiler.loaded_instances()
    for shape in [(1, 7), (300, 1000), (2, 3, 50)]:
        results(backend, plan_of(normalised, shape, 1, lambda s, **_: dense(s)), own)
    assert compiler.loaded_instances() == loaded


def test_past_the_limit_new_programs_run_op_by_op(monkeypatch):
    def novel(b):
        (b.load(F32) - b.load(F32) - b.load(F32) - 7.0).store(F32)

    backend, plan = CpuBackend(), plan_of(novel, (50,), 0, lambda s, **_: dense(s))
    monkeypatch.setattr(programs, "MOST_STAGES", 0)
    stages = programs.stage_kernel.cache_info().currsize
    expected = results(backend, plan, defaults.programs.run_program)
    np.testing.assert_array_equal(results(backend, plan, own), expected)
    assert programs.stage_kernel.cache_info().currsize == stages
