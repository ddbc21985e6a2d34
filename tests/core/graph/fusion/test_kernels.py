"""Which kernels each pattern becomes. Each is also run, and compared with the plain function."""

import math

import fusing
import numpy as np
import pytest
from random_functions import host

import xnpy
from xnpy import bfloat16, float16, float32, nn
from xnpy.core.graph import passes
from xnpy.core.plans import Gemm
from xnpy.core.programs.plans import FusedProduct
from xnpy.tensor.capture.recording import record

WILLING, CHANNELS_LAST = fusing.BACKENDS["willing"](), fusing.BACKENDS["channels-last"]()


def operands(shapes, dtype, device):
    return [xnpy.astype(xnpy.randn(shape, seed=i, device=device), dtype) for i, shape in enumerate(shapes)]


def nodes_of(function, *arguments):
    return passes.fuse(record(function, arguments)[0].graph).nodes


def replayed(function, *arguments):
    compiled = xnpy.compile(function)
    results = [compiled(*(x.copy() for x in arguments)) for _ in range(3)]
    assert "1 replayed" in compiled.explain()
    return results[-1]


def fused(function, *shapes, dtype=float32, device=WILLING):
    """The nodes, once a replay has given what the function gives."""
    arguments, tolerance = operands(shapes, dtype, device), 0.1 if dtype.is_half else 1e-4
    actual, expected = replayed(function, *arguments), function(*(x.copy() for x in arguments))
    for x, y in zip(*(each if isinstance(each, tuple) else [each] for each in (actual, expected)), strict=True):
        np.testing.assert_allclose(host(x), host(y), rtol=tolerance, atol=tolerance)
    return nodes_of(function, *arguments)


def name_of(node):
    """A fused node's is its kind and its number of destinations, if that is more than 1."""
    name, plan = node.method.op.name, node.keywords.get("plan")
    if name == "run_program":
        name = "rows" if plan.row_axes else "program"
    elif name == "fused_product":
        name = "before+" * bool(plan.before) + ("gemm+" if isinstance(plan.product, Gemm) else "conv+")
    else:
        return name
    return name + (f":{plan.writes}" if plan.writes > 1 else "")


def kernels(function, *shapes, **options):
    return " ".join(map(name_of, fused(function, *shapes, **options)))


def steps(node):
    return " ".join(step.kind for step in node.keywords["plan"].program.steps)


def rms(x):
    wide = xnpy.astype(x, float32)
    return xnpy.astype(wide * xnpy.rsqrt(xnpy.mean(wide**2, axis=-1, keepdims=True) + 1e-6), x.dtype)


def normalised(x, axis=-1):
    centred = x - xnpy.mean(x, axis=axis, keepdims=True)
    return centred / xnpy.sqrt(xnpy.mean(centred * centred, axis=axis, keepdims=True) + 1e-5)


def softmax(x):
    powers = xnpy.exp(x - xnpy.max(x, axis=-1, keepdims=True))
    return powers / xnpy.sum(powers, axis=-1, keepdims=True)


def rotated(x, cos, sin):
    return x * cos + xnpy.concat([-x[..., 4:], x[..., :4]], axis=-1) * sin


def rotated_pairs(x, cos, sin):
    even, odd = x[..., ::2], x[..., 1::2]
    return xnpy.reshape(xnpy.stack([even * cos - odd * sin, even * sin + odd * cos], axis=-1), x.shape)


def updated(x, y):
    x *= y
    x += 1
    return x


def shifted_in_place(x):
    x[1:] = x[:-1] * 2 + 1
    return x


def overwritten_meanwhile(x):
    doubled = x * 2
    x[...] = xnpy.cumulative_sum(x, axis=0)
    return doubled + x


def residual_norm(x, y, weight):
    total = x + y
    return total, rms(total) * weight


def used_twice(x, w):
    y = xnpy.exp(x)
    return (y @ w) * y


def cast_for_two(x, w):
    wide = xnpy.astype(x, float32)
    return (xnpy.astype(wide * 2, x.dtype) @ w)[::-1, :1] * xnpy.astype(wide + 1, x.dtype)


M, ROW, HEADS, TABLE = (6, 8), (8,), (2, 3, 5, 8), (5, 8)
PATTERNS = {
    "a lone op": (xnpy.exp, [M], "unary"),
    "a lone norm": (nn.layer_norm, [M, ROW, ROW], "layer_norm"),
    "a norm without weights": (nn.layer_norm, [M], "rows"),
    "a chain": (lambda x, y: nn.silu(x) * y / 3 + 1, [M, ROW], "program"),
    "a choice": (lambda x: xnpy.where(x > 0, x, xnpy.zeros_like(x)), [M], "program"),
    "views": (lambda x: xnpy.reshape(xnpy.exp(x).mT, (2, 4, 6))[::-1, 1:3] + 1, [M], "program"),
    "a reshape with a carry": (
        lambda x, y: xnpy.reshape((x + y).mT + 1, (6, 8)) + y,
        [M, ROW],
        "program broadcast_binary",
    ),
    "two results": (lambda x: ((y := xnpy.exp(x)), y + 1), [M], "program:2"),
    "siblings": (lambda x: (xnpy.exp(x), x.mT + 1), [M], "program:2"),
    "a dead value": (lambda x: [xnpy.exp(x) @ x.mT, x + 1][1], [M], "scale_add"),
    "in place": (updated, [M, ROW], "program"),
    "a shift in place": (shifted_in_place, [M], "scale_add program"),
    "an overwritten source": (overwritten_meanwhile, [M], "cumulative_sum program:2"),
    "arithmetic with two users": (used_twice, [M, (8, 8)], "unary gemm+"),
    "a cast with two users": (cast_for_two, [M, (8, 8)], "program gemm program"),
    "overlapping reads": (lambda x: (y := xnpy.exp(x))[1:] - y[:-1], [M], "unary broadcast_binary"),
    "a cheap table": (lambda x, a: x / (a * a + 1), [M, ROW], "program"),
    "a costly table": (lambda x, a: x * (xnpy.exp(a) + 1) + 1, [M, ROW], "program program"),
    "a gate's halves": (lambda x, b: nn.silu((y := x + b)[:, :4]) * y[:, 4:], [M, ROW], "program"),
    "padding": (lambda x: nn.pad(xnpy.exp(x), (2, 0)), [M], "program program"),
    "a rotation": (rotated, [HEADS, TABLE, TABLE], "program:2"),
    "a rotation of pairs": (rotated_pairs, [HEADS, (5, 4), (5, 4)], "program:2"),
    "upsampling": (lambda x, y: nn.upsample_nearest(x, (10, 16)) + y, [HEADS, (10, 16)], "program"),
    "rms norm": (residual_norm, [M, M, ROW], "rows:2"),
    "layer norm": (lambda x, s: normalised(x) * (1 + s), [HEADS, (2, 1, 1, 8)], "rows"),
    "an inner axis": (lambda x: normalised(x, 1), [HEADS], "rows"),
    "axes that lie apart": (lambda x: normalised(x, (0, 2)), [HEADS], "rows"),
    "softmax": (lambda x, mask: softmax(x * 0.5 + mask), [HEADS, TABLE], "rows"),
    "a result for each row": (lambda x: xnpy.log(xnpy.sum(xnpy.exp(x), axis=1)) + 1, [M], "rows"),
    "a norm and its statistic": (lambda x: ((m := xnpy.mean(x, axis=1, keepdims=True)), x - m), [M], "rows:2"),
    "rows and then columns": (lambda x: normalised(normalised(x), 0), [M], "rows:2 rows"),
    "the norm ops": (lambda x, y, w: nn.softmax(nn.layer_norm(x + y, w, w) * y), [M, M, ROW], "rows"),
    "add_rms_norm": (lambda x, y, w: nn.add_rms_norm(x * 2, y, w), [M, M, ROW], "rows:2"),
    "a norm and a rotation": (lambda x, *tables: rotated(rms(x), *tables), [HEADS, TABLE, TABLE], "rows:2"),
    "a norm op and a rotation": (lambda x, *tables: rotated(nn.rms_norm(x), *tables), [HEADS, TABLE, TABLE], "rows:2"),
    "a global pool": (lambda x: nn.avg_pool2d(nn.relu(x), (5, 8)), [HEADS], "rows"),
    "a product's end": (lambda x, w, b: x + nn.gelu(nn.linear(x, w, b)), [M, (8, 8), ROW], "gemm+"),
    "a product's layout": (lambda x, w: xnpy.contiguous((x @ w).mT), [M, (8, 8)], "gemm+"),
    "a product and a norm": (lambda x, w: rms(x + x @ w), [M, (8, 8)], "gemm rows"),
    "part of a product": (lambda x, w: xnpy.exp((x @ w)[:, :4] * 0.1), [M, (8, 8)], "gemm program"),
    "a gathered operand": (lambda x, w: xnpy.contiguous(x[::2]) @ w, [M, (8, 8)], "gemm"),
    "gathered heads": (lambda x: nn.attention(*(x[:, :, i::2].copy() for i in (0, 1, 1))), [HEADS], "attention"),
    "a convolution's end": (
        lambda x, w, b: nn.relu(nn.batch_norm(nn.conv2d(x, w, b), b, b * b, b, b) + x),
        [HEADS, (3, 3, 1, 1), (3,)],
        "conv+",
    ),
    "a 1-D convolution's end": (lambda x, w: xnpy.tanh(nn.conv_transpose1d(x, w)), [(2, 3, 8), (3, 4, 2)], "conv+"),
}


@pytest.mark.parametrize("name", PATTERNS)
def test_kernels_of(name):
    function, shapes, expected = PATTERNS[name]
    assert kernels(function, *shapes, dtype=bfloat16 if "cast" in name else float32) == expected


def test_a_decoding_step_is_mostly_products():
    def layer(x, residual, gain, square, gate_up, down):
        normed, residual = nn.add_rms_norm(x, residual, gain)
        heads = xnpy.reshape(nn.linear(normed, square), (1, 2, 1, 4))
        x = nn.linear(xnpy.reshape(nn.attention(heads, heads, heads), (1, 8)), square)
        residual = residual + x
        both = nn.linear(rms(residual) * gain, gate_up)
        return nn.linear(nn.gated_activation(both[:, :4], both[:, 4:]), down), residual

    shapes = (1, 8), (1, 8), ROW, (8, 8), (8, 8), (8, 4)
    assert kernels(layer, *shapes) == "before+gemm+:3 attention gemm+ before+gemm+:3 before+gemm+:2"


def test_a_program_holds_only_the_steps_that_do_something():
    (node,) = fused(lambda x: (x * 2 + 1) ** 3 * 1, M)
    assert steps(node) == "load scalar mul scalar add mul mul store"


def test_equal_layers_of_any_size_share_a_program():
    def layer(scale):
        return lambda x, y, weight: residual_norm(x * scale, y, weight)

    (first,), (second,) = fused(layer(2), M, M, ROW), fused(layer(3), HEADS, HEADS, ROW)
    assert first.keywords["plan"].program == second.keywords["plan"].program


def test_a_long_chain_is_cut_where_a_program_is_full():
    def chain(x):
        for _ in range(300):
            x = xnpy.sin(x)
        return x

    assert kernels(chain, M) == "program program program"
    assert kernels(lambda *terms: sum(terms), *[M] * 20) == "program program"


def test_a_fused_node_names_its_ops_and_their_lines():
    (node,) = fused(updated, M, ROW)
    first = updated.__code__.co_firstlineno
    assert node.parts == (("broadcast_binary mul", f"{__file__}:{first + 1}"), ("scale_add", f"{__file__}:{first + 2}"))


# Attention


def attended(x, weigh):
    """For x of shape (batch, steps, 3, heads, dim)."""
    q, k, v = (xnpy.permute_dims(x[:, :, i], (0, 2, 1, 3)) for i in range(3))
    return xnpy.reshape(xnpy.permute_dims(weigh(q @ k.mT) @ v, (0, 2, 1, 3)), (*x.shape[:2], -1))


QKV, KEYS = (2, 5, 3, 4, 8), (2, 1, 1, 5)
MASKED, APART = "rows:2 attention program", "copy_strided copy_strided gemm rows copy_strided gemm copy_strided"
WEIGHINGS = {
    "plain": (lambda s, m: nn.softmax(s), "attention"),
    "scaled": (lambda s, m: nn.softmax(0.5 * s / 3), "attention"),
    "by hand, in float32": (lambda s, m: xnpy.astype(softmax(xnpy.astype(s, float32) * 0.3), s.dtype), "attention"),
    "added mask": (lambda s, m: nn.softmax(m * 2 + s * 0.3), MASKED),
    "keeping mask": (lambda s, m: nn.softmax(xnpy.where(m > -1, s * 0.3, -math.inf)), MASKED),
    "hiding mask": (lambda s, m: nn.softmax(xnpy.where(m < -1, -math.inf, s * 0.3)), MASKED),
    "no key at all": (lambda s, m: nn.softmax(xnpy.where(m > 9, s, -math.inf)), MASKED),
    "no key in one entry": (
        lambda s, m: nn.softmax(s + xnpy.where(m[..., :1] == m[:1, ..., :1], m, -math.inf)),
        MASKED,
    ),
    "a finite filling": (lambda s, m: nn.softmax(xnpy.where(m > 9, s * 0.3, -1e4)), APART),
    "a mask before the scale": (lambda s, m: nn.softmax((s + m) * 0.3), APART),
    "a reciprocal": (lambda s, m: nn.softmax(1 / (xnpy.abs(s) + 1)), APART),
    "the other axis": (lambda s, m: nn.softmax(s * 0.3, axis=2), APART),
    "transposed scores": (lambda s, m: nn.softmax(s.mT * 0.3), APART),
}


@pytest.mark.parametrize("dtype", [float32, float16])
@pytest.mark.parametrize("name", WEIGHINGS)
def test_hand_written_attention(name, dtype):
    weigh, expected = WEIGHINGS[name]
    assert kernels(lambda x, m: attended(x, lambda s: weigh(s, m)), QKV, KEYS, dtype=dtype) == expected


@pytest.mark.parametrize("name", ["scaled", "no key in one entry"])
def test_hand_written_attention_on_each_backend(device, name):
    weigh = WEIGHINGS[name][0]
    fused(
        lambda x, m: attended(x, lambda s: weigh(s, m)), (2, 21, 3, 4, 64), (2, 1, 1, 21), dtype=float16, device=device
    )


def test_weights_that_are_returned_are_still_made():
    def function(x):
        return (weights := nn.softmax(x @ x.mT)), weights @ x

    assert kernels(function, HEADS) == "gemm softmax gemm"


def test_queries_that_are_overwritten_are_used_before_that():
    def function(q, k):
        scores = q @ k.mT
        q[...] = xnpy.cumulative_sum(k, axis=0)
        return nn.softmax(scores) @ k

    assert "attention" not in kernels(function, HEADS, HEADS)


def test_attention_merges_its_heads_itself():
    assert kernels(lambda x: xnpy.permute_dims(nn.attention(x, x, x), (0, 2, 1, 3)).copy(), HEADS) == "attention"


# What a host's own code does as fast

ON_THE_CPU = {
    "softmax": (lambda x, y: nn.softmax(x * 0.3 + y) * y + 1, [M, M], "program softmax program"),
    "rms_norm": (lambda x, w: nn.silu(nn.rms_norm(x, w)), [M, ROW], "rms_norm unary"),
    "a residual": (lambda x, w, b: nn.layer_norm(x @ w + b + x, b, b), [(64, 64), (64, 64), (64,)], "gemm+ layer_norm"),
    "a mean down columns": (lambda x: (x - xnpy.mean(x, axis=0)) * 2, [M], "reduce_mean program"),
    "a mean along rows": (lambda x: (x - xnpy.mean(x, axis=1, keepdims=True)) * 2, [M], "rows"),
    "products down columns": (lambda x, y: xnpy.sum(x * y, axis=0), [M, M], "rows"),
    "a hand-written softmax": (softmax, [M], "rows"),
}


@pytest.mark.parametrize("name", ON_THE_CPU)
def test_a_host_keeps_its_own_ops_along_rows(name):
    function, shapes, expected = ON_THE_CPU[name]
    assert kernels(function, *shapes, device=xnpy.backend("cpu")) == expected


@pytest.mark.parametrize("name", [name for name, (_, expected) in WEIGHINGS.items() if expected != APART])
def test_a_hosts_own_softmax_still_becomes_attention(name):
    weigh, expected = WEIGHINGS[name]
    arguments = operands([QKV, KEYS], float32, xnpy.backend("cpu"))
    nodes = nodes_of(lambda x, m: attended(x, lambda s: weigh(s, m)), *arguments)
    assert " ".join(map(name_of, nodes)) == expected


# What a backend declines


def test_nothing_changes_for_a_backend_without_programs():
    assert kernels(lambda x: xnpy.exp(x) * 2, M, device=xnpy.backend("numpy")) == "unary scale_add"


def test_the_ops_around_a_declined_one_still_fuse():
    device = fusing.backend(lambda plan: "erf" not in plan.program.kinds)
    assert kernels(lambda x: xnpy.erf(xnpy.exp(x) * 2) * x + 1, M, device=device) == "program unary program"


def test_a_declined_end_stays_a_program():
    device = fusing.backend(lambda plan: not isinstance(plan, FusedProduct))
    assert kernels(lambda *x: nn.gelu(nn.linear(*x)), M, (8, 8), ROW, device=device) == "gemm program"


# Rounding and special values


def test_a_half_value_is_rounded_only_if_it_is_stored_compared_or_cast():
    def casts(function):
        (node,) = fused(function, M, dtype=bfloat16)
        return steps(node).count("cast")

    assert casts(lambda x: x * x + x) == 0
    assert casts(lambda x: ((y := x * x), y + x)) == 1
    assert casts(lambda x: xnpy.floor(x * x)) == 1
    assert casts(lambda x: xnpy.astype(xnpy.astype(x, float16), float32) + 1) == 1


@pytest.mark.parametrize("square", [lambda x: x * x, lambda x: x @ x])
def test_an_overflow_in_a_half_type_is_seen_by_a_comparison(square):
    x = xnpy.full((2, 2), 300, dtype=float16, device=WILLING)
    (node,) = nodes_of(lambda x: square(x) == math.inf, x)
    assert "cast" in node.keywords["plan"]._programs[0].kinds
    assert replayed(lambda x: square(x) == math.inf, x).numpy().all()


@pytest.mark.parametrize("addend", [0.0, -0.0])
def test_zeros_keep_their_signs(addend):
    x = xnpy.asarray([0.0, -0.0], device=WILLING)
    assert replayed(lambda x: 1 / (x * 2 + addend), x).tolist() == [math.inf, math.copysign(math.inf, addend)]


@pytest.mark.parametrize("value", [0.1, 1e6 + 1, 3e38])
def test_a_fused_layer_norm_of_a_constant_row_is_zero(device, value):
    x = xnpy.full((3, 777), value, dtype=float32, device=device)
    assert not replayed(lambda x: nn.layer_norm(-x) * 2, x).numpy().any()


def test_a_fused_layer_norm_keeps_the_digits_of_a_row_far_off_centre(device):
    values = (1e6 + np.random.default_rng(0).integers(-8, 9, (3, 777))).astype(np.float32)
    centred = values - values.astype(np.float64).mean(-1, keepdims=True)
    result = replayed(lambda x: nn.layer_norm(-x, eps=0), xnpy.asarray(values, device=device))
    np.testing.assert_allclose(result.numpy(), -centred / centred.std(-1, keepdims=True), atol=1e-5)


def test_a_bad_id_is_raised_after_the_writes_before_it_and_none_after():
    def function(x, ids):
        x += 1
        xnpy.take(xnpy.ones(2, device=WILLING), ids)
        x *= 5

    compiled, x = xnpy.compile(function), xnpy.zeros(4, device=WILLING)
    for _ in range(3):
        compiled(x.copy(), xnpy.asarray([0], device=WILLING))
    with pytest.raises(xnpy.IndexRangeError):
        compiled(x, xnpy.asarray([9], device=WILLING))
    assert x.tolist() == [1] * 4


# Channels last


def conv(x, w):
    return nn.conv2d(x, w, padding=1)


def orders(nodes):
    """For each convolution, whether the channels are innermost in its input and in its result."""
    plans = [node.keywords["plan"] for node in nodes if node.method.op.name == "fused_product"]
    return [(plan.product.src.strides[1] == 1, plan.after.layouts[0].strides[1] == 1) for plan in plans]


IMAGES, WEIGHT = (2, 4, 6, 6), (4, 4, 3, 3)
BETWEEN_CONVOLUTIONS = {
    "a residual": (lambda x, w: x + nn.relu(conv(x, w)), "conv+"),
    "a norm": (lambda x, w: nn.silu(nn.group_norm(x, 2)), "rows"),
    "padding": (lambda x, w: nn.pad(x, (1, 0)), "program"),
    "a concat": (lambda x, w: xnpy.concat([x[:, :1], conv(x, w)[:, 1:]], axis=1), "conv+ program program"),
    "upsampling": (lambda x, w: nn.upsample_nearest(x, (12, 12)), "program"),
    "a pool": (lambda x, w: nn.avg_pool2d(x, 2), "program"),
    "a padded pool": (lambda x, w: nn.max_pool2d(x, 3, stride=2, padding=1), "program program program program"),
}


@pytest.mark.parametrize("name", BETWEEN_CONVOLUTIONS)
def test_channels_stay_last_through(name):
    between, expected = BETWEEN_CONVOLUTIONS[name]
    nodes = fused(lambda x, w: conv(between(conv(x, w), w), w), IMAGES, WEIGHT, device=CHANNELS_LAST)
    assert " ".join(map(name_of, nodes)) == f"program conv+ {expected} conv+"
    assert orders(nodes) == [(True, True)] * (1 + expected.count("conv")) + [(True, False)]


def test_a_convolution_that_does_not_prefer_channels_last_gets_them_first():
    device = fusing.backend(channels_last=lambda plan: plan.padding == (1, 1))
    nodes = fused(lambda x, w: conv(nn.conv2d(conv(x, w), w), w), IMAGES, WEIGHT, device=device)
    assert orders(nodes) == [(True, False), (False, True), (True, False)]


def test_an_input_with_its_channels_last_is_not_copied():
    def function(x, w):
        return conv(xnpy.permute_dims(x, (0, 3, 1, 2)), w)

    assert kernels(function, (2, 6, 6, 4), WEIGHT, device=CHANNELS_LAST) == "conv+"
