"""Programs on the cpu backend: each way of tiling against the default, and what shapes and threads must not change."""

import numpy as np
import pytest

import xnpy
from xnpy.backends.cpu import CpuBackend, compiler, programs
from xnpy.backends.cpu.programs import launches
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


def centred(b):
    x, y, z = b.load(F32), b.load(F32), b.load(F32)
    near = x - y
    deviations = near - near.apply("sum") / 1e5
    (deviations / (deviations.apply("sqr").apply("sum") + 1).apply("sqrt") * z).store(F32)
    (((x * z - y - z - x.apply("max")) * 1e-6).apply("sum") + (x * z - y).apply("sum") * 1e-6).store(F32)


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
    ((32, 3, 11000), 2),
]  # fmt: skip


@pytest.mark.parametrize(("shape", "row_axes"), SHAPES, ids=str)
@pytest.mark.parametrize("formula", [scaled, normalised, centred])
def test_any_layouts_give_what_the_default_gives(formula, shape, row_axes):
    backend, rng = CpuBackend(), np.random.default_rng(shape)
    for _ in range(8):
        plan = plan_of(formula, shape, row_axes * (formula is not scaled), lambda s, **k: layout_like(s, rng, **k))
        expected = results(backend, plan, defaults.programs.run_program)
        np.testing.assert_allclose(results(backend, plan, own), expected, rtol=2e-6, atol=2e-6, err_msg=repr(plan))


@pytest.mark.parametrize("shape", [(4, 64), (5, 79), (10, 3001), (17, 500), (64, 65), (65, 70)], ids=str)
def test_few_columns_are_reduced_several_lines_at_a_time(shape):
    def by_columns(shape, **_):
        return Layout(shape, (1, shape[0]))

    backend, plan = CpuBackend(), plan_of(normalised, shape, 1, by_columns)
    expected = results(backend, plan, defaults.programs.run_program)
    np.testing.assert_allclose(results(backend, plan, own), expected, rtol=2e-6, atol=2e-6)


@pytest.mark.parametrize("shape", [(1, 300000), (64, 3000), (32, 33000)], ids=str)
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


@pytest.mark.parametrize("dtype", [xnpy.uint8, xnpy.float16, F32, xnpy.int64])
@pytest.mark.parametrize("width", [256, 301])
def test_results_that_are_written_past_the_cache_at_any_alignment(monkeypatch, dtype, width):
    monkeypatch.setattr(launches, "_STREAMED_BYTES", 0)
    data = np.random.default_rng(0).integers(0, 100, (37, width + 5)).astype(dtype.numpy)
    x, target = xnpy.asarray(data), xnpy.zeros(data.shape, dtype=dtype)
    for left in range(3):
        part = np.s_[:, left : left + width]
        target[...] = 0
        target[part] = x[:, 5:]
        target[part] += x[0, 5:]
        expected = np.zeros_like(data)
        expected[part] = data[:, 5:] + data[0, 5:]
        np.testing.assert_array_equal(target.numpy(), expected)
        np.testing.assert_array_equal((x[part] + x[:, :1]).numpy(), data[part] + data[:, :1])


@pytest.mark.parametrize("width", [1, 15, 16, 17, 31, 32, 33, 49])
def test_a_rows_last_elements_are_done_once_in_place(width):
    def moved(b):
        (b.load(F32) * b.load(F32) + b.load(F32)).store(F32)

    backend, (program, _) = CpuBackend(), written(moved)
    rows, per_row = dense((5, width)), dense((5, 1))
    x, step = backend.cst(F32, value=1, count=rows.size), backend.cst(F32, value=3, count=5)
    backend.run_program(x, x, step, step, plan=ProgramPlan(program, rows.shape, [rows, rows, per_row, per_row]))
    assert backend.to_numpy(x).tolist() == [6] * rows.size


def test_a_window_that_moves_is_planned_once():
    cache, row = xnpy.zeros((4, 50, 24)), xnpy.ones((4, 24))
    cache[:, 0] = row
    plans = launches._planned.cache_info().misses
    for position in range(1, 50):
        cache[:, position] = row
    assert launches._planned.cache_info().misses == plans
    assert (cache.numpy() == 1).all()
