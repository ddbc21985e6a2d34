"""Each composed function is one program, whose cached plan fits the call."""

import math
from functools import partial

import numpy as np
import pytest
from dry_cuda import DryStream, dry_backend

import xnpy
from xnpy import bfloat16, float16, float32, int8, nn
from xnpy.cli.eager_programs import eager_plans
from xnpy.core import hooks


def calls_of(work):
    calls = []
    hooks.with_hook(lambda call: calls.append(call) if call.writes else call.run(), work)
    return calls


@pytest.mark.parametrize(
    "function",
    [
        lambda x, v: nn.batch_norm(x, v, v, v, v), lambda x, v: nn.group_norm(x, 2, v, v),
        lambda x, v: nn.log_softmax(x), lambda x, v: nn.softmax(x, axis=1), lambda x, v: nn.leaky_relu(x),
        lambda x, v: xnpy.clip(x, -1, 1), lambda x, v: xnpy.var(x, axis=1), lambda x, v: xnpy.std(x, axis=-1),
        lambda x, v: xnpy.isinf(x), lambda x, v: xnpy.isfinite(x), lambda x, v: x / 2, lambda x, v: 2 / x,
        lambda x, v: x > 0,
    ],
)  # fmt: skip
def test_one_call_of_a_program_that_can_be_compiled_ahead(function):
    x, vector = xnpy.ones((2, 4, 3), dtype=bfloat16, device="numpy"), xnpy.ones(4, device="numpy")
    (call,) = calls_of(lambda: function(x, vector))
    assert call.keywords["plan"].program in {plan.program for plan in eager_plans([bfloat16])}


@pytest.mark.parametrize(
    ("dtype", "size", "op"),
    [
        (bfloat16, 2**15 - 1, "run_program"),
        (bfloat16, 2**15, "where"),
        (float32, 2**15, "run_program"),
        (int8, 4, "where"),
    ],
)
def test_where_with_a_scalar_is_one_program_if_that_pays(dtype, size, op):
    x, mask = xnpy.ones(size, dtype=dtype), xnpy.ones(size, dtype=xnpy.bool)
    for operands in ((x, 3), (3, x)):
        calls = calls_of(partial(xnpy.where, mask, *operands))
        assert calls[-1].method.op.name == op
        ahead = {plan.program for plan in eager_plans([dtype])}
        assert all(call.keywords["plan"].program in ahead for call in calls if "plan" in call.keywords)


def test_where_with_a_scalar_is_one_launch_on_a_gpu():
    stream, launches = DryStream(), []
    stream.launch = lambda *launch: launches.append(launch)
    backend = dry_backend(stream)
    x, mask = (xnpy.empty(2**20, dtype=dtype, device=backend) for dtype in (bfloat16, xnpy.bool))
    xnpy.where(mask, 0.5, x)
    assert len(launches) == 1


@pytest.mark.parametrize("dtype", [float16, bfloat16, float32, xnpy.float64])
@pytest.mark.parametrize("size", [6, 6 << 13])
@pytest.mark.parametrize("scalar", [-0.0, 0, 0.1, 1 + 2**-11 + 2**-40, -1e9, -math.inf, math.nan])
def test_where_rounds_its_scalar_as_full_does(device, dtype, size, scalar):
    values = np.resize([-0.0, 1.5, math.inf, math.nan, 6e-8, -3], size).astype(dtype.numpy)
    chosen = np.arange(size) % 7 < 3
    x, mask = xnpy.asarray(values, device=device), xnpy.asarray(chosen, device=device)
    element = xnpy.full(1, scalar, dtype=dtype, device=device).numpy()
    for ours, theirs in (((x, scalar), (values, element)), ((scalar, x), (element, values))):
        result, wanted = xnpy.where(mask, *ours).numpy().astype(float), np.where(chosen, *theirs).astype(float)
        np.testing.assert_array_equal(result, wanted)
        assert np.array_equal(np.signbit(result[wanted == 0]), np.signbit(wanted[wanted == 0]))


def test_each_call_has_its_own_numbers(device):
    x = xnpy.ones(3, dtype=float16, device=device)
    assert [(x / each).tolist()[0] for each in (0.0, -0.0, 0, 2, 4.0, 2)] == [
        math.inf,
        -math.inf,
        math.inf,
        0.5,
        0.25,
        0.5,
    ]
    assert np.isnan((x / math.nan).numpy()).all()
    assert (x > 1 - 2**-14).tolist() == (x < 1 + 2**-14).tolist() == [True] * 3


@pytest.mark.parametrize("dtype", [int8, xnpy.uint8])
def test_integer_formulas_on_every_pair(device, dtype):
    values = np.array(dtype.integer_range, dtype.numpy)
    x = xnpy.asarray(values, device=device)
    with np.errstate(all="ignore"):
        np.testing.assert_array_equal((x[:, None] // x).numpy(), values[:, None] // values)
        np.testing.assert_array_equal((x[:, None] % x).numpy(), values[:, None] % values)
        np.testing.assert_array_equal((100 // x).numpy(), 100 // values)
    for exponent in (0, 1, 2, 3, 6, 2**62 + 5):
        assert (x**exponent).numpy().view(np.uint8).tolist() == [pow(each, exponent, 256) for each in values.tolist()]


@pytest.mark.parametrize(("shape", "axis"), [((), None), ((2,) * 8, ()), ((3, 0), 1), ((0, 3), 1), ((3, 4, 5), (2, 0))])
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_variance_of_few_or_scattered_values(device, shape, axis):
    values = np.asarray(np.random.default_rng(0).normal(size=shape), np.float32)
    for keepdims in (False, True):
        result = xnpy.var(xnpy.asarray(values, device=device), axis=axis, keepdims=keepdims)
        np.testing.assert_allclose(result.numpy(), values.var(axis=axis, keepdims=keepdims), 1e-5, strict=True)


def test_norms_read_views_of_their_parameters(device):
    random = np.random.default_rng(0)
    x, table = (
        xnpy.asarray(random.uniform(1, 2, shape), dtype=float32, device=device) for shape in ((2, 5, 6), (6, 4))
    )
    x, columns = x.mT, [table[::-1, i] for i in range(4)]
    copies = [each.copy() for each in columns]
    for norm in (lambda x, each: nn.batch_norm(x, *each), lambda x, each: nn.group_norm(x, 3, *each[:2])):
        np.testing.assert_allclose(norm(x, columns).numpy(), norm(x.copy(), copies).numpy(), 1e-5, 1e-6)


def test_a_constant_group_gives_its_bias(device):
    x, bias = xnpy.full((2, 4, 7), 1e6 + 0.1, device=device), xnpy.full(4, 3.0, device=device)
    assert np.all(nn.group_norm(x, 2, bias, bias).numpy() == 3)


@pytest.mark.parametrize("dtype", [xnpy.float32, xnpy.bfloat16])
@pytest.mark.parametrize(("rows", "columns"), [(1024, 32), (2, 32), (2048, 31), (5, 2)])
def test_a_function_reads_long_rows_where_they_lie(device, dtype, rows, columns):
    copies = columns < 32 and not device.name.startswith("cuda")
    x = xnpy.randn((rows, 70), seed=0, dtype=dtype, device=device)[:, 3 : 3 + columns]
    x[0, 0], x[0, 1] = 0.0, -0.0
    functions = [xnpy.negative, xnpy.exp, nn.gelu, nn.elu, lambda x: x**3, lambda x: x * 0.1, lambda x: 1 - x]
    for function in functions:
        ops = []
        got = hooks.with_hook(lambda call, ops=ops: ops.append(call.method.op.name) or call.run(), partial(function, x))
        assert ("copy_strided" in ops) == bool(copies or not device.step_kinds)
        assert got.layout.is_contiguous and got.numpy().tobytes() == function(x.copy()).numpy().tobytes()
