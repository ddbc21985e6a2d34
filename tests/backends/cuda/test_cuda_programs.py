"""Generated kernels: how threads are laid over a program's buffers, and the routes that small cases do not take."""

import gc
import itertools
import math
import operator
import weakref

import numpy as np
import pytest
from dry_cuda import DryStream, dry_backend

import xnpy
from xnpy import conformance, nn
from xnpy.backends.cuda import generated, launch, programs
from xnpy.backends.cuda.program_walk import odd_among, size_of, walk_of
from xnpy.core.programs.builder import Builder
from xnpy.core.programs.plans import ProgramPlan
from xnpy.plugin import Layout


def offsets_along(axes, pick):
    """What `pick` gives each axis as a step, summed for every entry of those axes."""
    total = np.zeros(1, np.int64)
    for axis in axes:
        total = np.add.outer(np.arange(axis.extent) * pick(axis), total).ravel()
    return total


def visited(walk, buffer):
    """The byte offsets that the kernels' lanes reach, as (rows, elements)."""
    columns = np.add.outer(
        offsets_along(walk.windows, lambda x: x.column), np.arange(walk.lanes.length) * walk.lane_step
    )
    lanes = np.arange(walk.lanes.length) * walk.lane_step * walk.along.strides[buffer]
    assert (columns[:, 0] < walk.along.extent).all()
    row = np.add.outer(offsets_along(walk.windows, lambda x: x.strides[buffer]), lanes)[columns < walk.along.extent]
    return np.add.outer(offsets_along(walk.rows, lambda x: x.strides[buffer]), row)


@pytest.mark.parametrize("aligned", [-1, 0, 0b101])
def test_a_walk_visits_each_element_once_and_in_step_in_all_buffers(aligned):
    cases = [case for case in conformance.select_cases("run_program/") if hasattr(case, "options") and not case.raises]
    plans = [plan for case in cases if 0 < math.prod((plan := case.options["plan"]).shape) <= 2500]
    assert len(plans) > 100
    for plan in plans:
        walk, outer = walk_of(plan, aligned), len(plan.shape) - plan.row_axes if plan.row_axes else 0
        index = np.indices(plan.shape).reshape(len(plan.shape), math.prod(plan.shape))
        strides = [np.array(x.broadcast_to(plan.shape).strides, np.int64) for x in plan.layouts]
        wanted = np.stack([x @ index * dtype.itemsize for x, dtype in zip(strides, plan.dtypes, strict=True)], axis=-1)
        got = np.stack([visited(walk, b) for b in range(len(plan.layouts))], axis=-1)
        as_sets = [
            sorted(sorted(row) for row in x.reshape(math.prod(plan.shape[:outer]), -1, len(strides)).tolist())
            for x in (got, wanted)
        ]
        assert as_sets[0] == as_sets[1], plan
        for b, dtype in enumerate(plan.dtypes):
            if walk.lanes.packed >> b & 1:
                starts = visited(walk, b)[:, :: walk.lanes.length]
                assert aligned >> b & 1 and not (starts % min(16, walk.lanes.length * dtype.itemsize)).any(), plan
        assert size_of(walk.rows) == math.prod(plan.shape[:outer])


@pytest.mark.parametrize("value", [1, 2, 3, 7, 641, 65_535, 2**20 + 1, 2**30, 2**30 + 1, 2**31 - 1])
def test_a_divisor_is_exact_up_to_its_limit(value):
    _, factor, shift = launch.divisor(value)
    last = 2**31 - 1
    dividends = [0, value - 1, value, last, last - last % value, last - last % value - 1]
    assert factor < 2**32 and [n * factor >> shift for n in dividends] == [n // value for n in dividends]


def test_new_shapes_and_numbers_come_to_a_few_kernels():
    stream, kernels = DryStream(), set()
    stream.launch = lambda kernel, *_: kernels.add(kernel)
    backend = dry_backend(stream)
    for rows, cols in itertools.product((2, 33, 4000), (*range(2, 300, 7), 1024, 5001, 40_000, 151_936)):
        x = xnpy.empty((rows, cols), dtype=xnpy.bfloat16, device=backend)
        nn.log_softmax(x / cols)
    assert len(kernels) <= 9


def test_code_that_nothing_uses_is_unloaded_but_a_graph_keeps_its_own(cuda):
    builder, layout = Builder(), Layout((64,))
    (builder.load(xnpy.float32).apply("floor") * 3.0 - 5.0).store(xnpy.float32)
    plan = ProgramPlan(builder.program(), layout.shape, [layout] * 2, builder.scalars)
    x = xnpy.full(64, 2.5, device=cuda)
    replay = xnpy.capture(lambda: cuda.run_program(x.storage, x.storage, plan=plan))
    kernel = weakref.ref(programs._prepared(cuda._stream.device, plan, -1, 0)[0].function)
    for cache in (programs._prepared, programs._laid_out, generated._function_for):
        cache.cache_clear()
    gc.collect()
    replay()
    assert kernel() and x.tolist() == [1.0] * 64
    del replay
    gc.collect()
    assert kernel() is None


# images, channels, filters, height, width, kernel, options
CONVOLUTIONS = [
    (9, 64, 200, 56, 55, (3, 3), {"padding": 1}),
    (3, 72, 136, 31, 40, (3, 5), {"stride": (2, 3), "padding": (4, 1), "dilation": (2, 1)}),
    (2, 520, 264, 9, 7, (3, 3), {"padding": 1}),
    (1, 512, 512, 1, 1, (1, 1), {}),
    (5, 3, 96, 64, 64, (4, 4), {"stride": 4}),
    (2, 96, 96, 1, 9001, (1, 7), {"padding": (0, 27), "dilation": (1, 9)}),
    (4, 100, 100, 23, 29, (7, 7), {"padding": 3, "groups": 100}),
    (3, 18, 18, 30, 17, (5, 3), {"stride": 2, "padding": 2, "dilation": (1, 2), "groups": 18}),
    (2, 256, 72, 1, 700, (1, 16), {"stride": (1, 8), "padding": (0, 4), "output_padding": (0, 7)}),
    (2, 1024, 64, 6, 5, (4, 6), {"stride": (2, 3), "padding": (3, 1), "output_padding": 1}),
    (2, 24, 16, 10, 12, (3, 3), {"dilation": 2, "padding": 1, "output_padding": 1}),
    (2, 64, 32, 10, 12, (3, 3), {"stride": 2, "padding": 1, "output_padding": 1}),
]


def assert_compiled_is_near_float32(function, *tensors):
    fast, wanted = xnpy.compile(function), function(*(xnpy.astype(x, xnpy.float32) for x in tensors)).numpy()
    for _ in range(3):
        got = xnpy.astype(fast(*tensors), xnpy.float32).numpy()
    np.testing.assert_allclose(got, wanted, rtol=2**-6, atol=2**-4)
    return fast.explain()


def normal(device, dtype, *shape, std=1.0):
    return xnpy.astype(xnpy.randn(shape, seed=sum(shape), device=device) * std, dtype)


@pytest.mark.parametrize("algorithm", ["auto", "own"])
@pytest.mark.parametrize("layer", CONVOLUTIONS, ids=str)
def test_a_compiled_convolution_with_its_epilogue(cuda, layer, algorithm):
    images, channels, filters, height, width, kernel, options = layer
    device, dtype = type(cuda)(), xnpy.float16 if channels % 16 else xnpy.bfloat16
    device.conv_algorithm, inputs = algorithm, channels // options.get("groups", 1)
    convolve, sides = (
        (nn.conv_transpose2d, (inputs, filters)) if "output_padding" in options else (nn.conv2d, (filters, inputs))
    )

    def block(x, weight, bias):
        y = convolve(nn.relu(x), weight, bias, **options)
        return nn.silu(y) - y * bias[:, None, None]

    weight = normal(device, dtype, *sides, *kernel, std=(inputs * math.prod(kernel)) ** -0.5)
    x, bias = normal(device, dtype, images, channels, height, width), normal(device, dtype, filters, std=0.3)
    assert_compiled_is_near_float32(block, x, weight, bias)


@pytest.mark.parametrize(("m", "n", "k"), [(2, 8, 8), (27, 768, 3072), (9001, 392, 104), (4100, 264, 520)])
@pytest.mark.parametrize("after", ["bias", "residual", "gelu"])
def test_a_compiled_linear_with_its_epilogue(cuda, m, n, k, after):
    def block(x, weight, bias, residual):
        y = nn.linear(x, weight, None if after == "residual" else bias)
        return y if after == "bias" else y + residual if after == "residual" else nn.gelu(y) + residual

    shapes = (m, k), (n, k), (n,), (m, n)
    tensors = [normal(cuda, xnpy.bfloat16, *shape, std=k**-0.5 if shape == (n, k) else 1.0) for shape in shapes]
    assert_compiled_is_near_float32(block, *tensors)


@pytest.mark.parametrize(("m", "n", "k"), [(8, 64, 256), (128, 192, 256), (5, 256, 8192)])
@pytest.mark.parametrize("add", [operator.add, operator.iadd])
def test_a_residual_is_added_to_the_exact_or_the_rounded_product(cuda, m, n, k, add):
    generator = np.random.default_rng(0)
    x, weight, residual = (generator.integers(-8, 9, shape).astype(np.float32) for shape in ((m, k), (n, k), (m, n)))
    fast = xnpy.compile(lambda x, weight, residual: add(residual, nn.linear(x, weight)))
    for _ in range(3):
        got = fast(*(xnpy.asarray(each, dtype=xnpy.bfloat16, device=cuda) for each in (x, weight, residual))).numpy()
    exact, half = x @ weight.T, xnpy.bfloat16.numpy
    once, twice = (exact + residual).astype(half), (exact.astype(half).astype(np.float32) + residual).astype(half)
    assert ((got == once) | (got == twice)).all()


def rotated(x, cos, sin, order):
    x = x * xnpy.rsqrt(xnpy.mean(x * x, axis=-1, keepdims=True)) if "norm" in order else x
    a, b = x[..., 0::2], x[..., 1::2]
    pair = [a * cos - b * sin, a * sin + b * cos]
    if "in place" in order:
        x[..., 1::2], x[..., 0::2] = pair
        return x
    return xnpy.stack(pair, axis=-1) if "both" in order else xnpy.stack([pair[0], b, pair[1]], axis=-1)


@pytest.mark.parametrize("dtype", [xnpy.bfloat16, xnpy.float32])
@pytest.mark.parametrize("order", ["both", "norm, both", "in place", "three"])
def test_pairs_are_rotated_through_whole_packs(cuda, dtype, order):
    x, cos, sin = normal(cuda, dtype, 3, 50, 64), normal(cuda, dtype, 50, 32), normal(cuda, dtype, 1, 32)
    assert_compiled_is_near_float32(lambda x, cos, sin: rotated(nn.relu(x) - 0.5, cos, sin, order), x, cos, sin)


def test_destinations_are_written_as_pairs_only_if_they_interleave():
    builder, stepped = Builder(), Layout((4, 32), (64, 2))
    for _ in range(2):
        builder.load(xnpy.float16).store(xnpy.float16)
    plan = ProgramPlan(builder.program(), stepped.shape, [stepped] * 4)

    def lanes(*addresses):
        return walk_of(plan, generated.aligned_among(list(addresses)), odd_among(plan, addresses)).lanes[3:]

    assert lanes(1024, 1026, 4096, 8194) == (0b0101, 0b1010) and lanes(1026, 1024, 4098, 4100) == (0b0010, 0b0101)
    assert lanes(1024, 2050, 4096, 4098) == lanes(1026, 1028, 4096, 4098) == (0, 0)


@pytest.mark.parametrize("width", [3, 7, 63])
@pytest.mark.parametrize("dtype", [np.uint8, np.float16, np.int64])
def test_many_short_rows_run_as_a_program(cuda, dtype, width):
    array = np.random.default_rng(0).integers(0, 99, (2**21 // width + 1, width + 3)).astype(dtype)
    x = xnpy.asarray(array, device=cuda)
    (a, b), (host_a, host_b) = ((each[:, :width], each[:, 3:]) for each in (x, array))
    for found, wanted in (
        (a.copy(), host_a),
        (a + b, host_a + host_b),
        (xnpy.where(a < b, a, 7), np.where(host_a < host_b, host_a, 7)),
    ):
        np.testing.assert_array_equal(found.numpy(), wanted, strict=True)
