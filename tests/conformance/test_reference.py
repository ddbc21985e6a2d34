"""The reference against peers that share no code with it."""

import math

import numpy as np
import pytest

from xnpy import float32, float64, uint8
from xnpy.conformance import select_cases
from xnpy.conformance.case import Buffer, Call, Within
from xnpy.conformance.reference import REFERENCE
from xnpy.conformance.reference.random import philox
from xnpy.conformance.tolerance import narrow, widen
from xnpy.core.formats import PACKABLE_FORMATS, QUANT_FORMATS, packed_bytes
from xnpy.plugin import UNARY_KINDS


@pytest.fixture(scope="module")
def torch():
    return pytest.importorskip("torch")


def calls(op):
    """The arguments of the op's small float64 cases, with the reference's result for each."""
    found = []
    for case in select_cases(f"{op}/float64/"):
        if not isinstance(case, Call) or case.op != op or case.raises:
            continue
        counts = [each.count for each in case.by_key.values() if isinstance(each, Buffer)]
        if min(counts) == 0 or max(counts) > 30_000:
            continue
        random, drawn = np.random.default_rng(0), {}
        with np.errstate(all="ignore"):
            for key, each in case.by_key.items():
                if isinstance(each, Buffer):
                    values = each.data.draw(random, each.dtype, each.count) if each.data else np.zeros(each.count)
                    drawn[key] = widen(narrow(values, each.dtype))
            for key, each in case.by_key.items():
                drawn.setdefault(key, drawn[each.argument][each.offset :] if isinstance(each, Within) else each)
            arguments = [drawn[index] for index in range(len(case.arguments))]
            options = {name: drawn[name] for name in case.options}
            found.append((case.id, arguments, options, REFERENCE[op](float64, *arguments, **options)))
    assert len(found) >= 5
    return found


def operand(torch, flat, layout):
    strides = [stride * flat.itemsize for stride in layout.strides]
    return torch.tensor(np.lib.stride_tricks.as_strided(flat[layout.offset :], layout.shape, strides).flatten()).view(
        layout.shape
    )


def dense(torch, flat, *shape):
    return torch.tensor(flat[: math.prod(shape)]).view(shape)


def agree(expected, peer, id):
    np.testing.assert_allclose(expected.values.ravel(), peer.numpy().ravel(), rtol=1e-9, atol=1e-11, err_msg=id)


@pytest.mark.parametrize("op", ["conv1d", "conv2d", "conv_transpose1d", "conv_transpose2d"])
def test_convolutions(torch, op):
    for id, (_, src, weight, bias), options, expected in calls(op):
        plan = options["plan"]
        x, w = operand(torch, src, plan.src), operand(torch, weight, plan.weight)
        geometry = {name: getattr(plan, name) for name in ("stride", "padding", "dilation", "groups")}
        convolve = getattr(torch.nn.functional, op)
        if "transpose" in op:
            plain = convolve(x, w, **geometry).shape[2:]
            geometry["output_padding"] = [full - n for full, n in zip(plan.dst.shape[2:], plain, strict=True)]
        peer = convolve(x, w, None if bias is None else torch.tensor(bias), **geometry)
        assert peer.shape == plan.dst.shape
        agree(expected, peer, id)


@pytest.mark.parametrize("op", ["avg_pool2d", "max_pool2d"])
def test_pools(torch, op):
    for id, (_, src), options, expected in calls(op):
        plan = options["plan"]
        geometry = {name: getattr(plan, name) for name in ("stride", "padding", "ceil_mode")}
        if op == "avg_pool2d":
            geometry["count_include_pad"] = plan.count_include_pad
        peer = getattr(torch.nn.functional, op)(dense(torch, src, *plan.src.shape), plan.window, **geometry)
        assert peer.shape == plan.dst.shape
        agree(expected, peer, id)


@pytest.mark.parametrize("op", ["softmax", "rms_norm", "layer_norm"])
def test_rows(torch, op):
    for id, (_, src, *weights), options, expected in calls(op):
        x, weights = dense(torch, src, options["rows"], options["cols"]), [torch.tensor(each) for each in weights]
        if op == "softmax":
            peer = x.softmax(1)
        elif options.get("remove_mean", True):
            peer = getattr(torch.nn.functional, op)(x, x.shape[1:], *weights, eps=options["eps"])
        else:
            peer = x / (x.var(1, correction=0, keepdim=True) + options["eps"]).sqrt() * weights[0] + weights[1]
        agree(expected, peer, id)


def test_attention(torch):
    for id, (_, q, k, v, mask, kv_len), options, expected in calls("attention"):
        plan, entries = options["plan"], []
        q, k, v = operand(torch, q, plan.q), operand(torch, k, plan.k), operand(torch, v, plan.v)
        for entry in range(len(q)):
            queries, used = q.shape[2], k.shape[2] if kv_len is None else int(kv_len[entry])
            bias = torch.zeros(q.shape[1], queries, used, dtype=torch.float64)
            if mask is not None:
                given = operand(torch, mask, plan.mask)[entry, :, :, :used]
                bias = given if given.is_floating_point() else bias.masked_fill(given == 0, -math.inf)
            if plan.causal:
                bias = bias.masked_fill(torch.ones(queries, used).tril(used - queries) == 0, -math.inf)
            operands = q[entry], k[entry, :, :used], v[entry, :, :used], bias
            entries.append(
                torch.nn.functional.scaled_dot_product_attention(*operands, scale=plan.scale, enable_gqa=True)
            )
        agree(expected, torch.stack(entries), id)


@pytest.mark.parametrize("op", ["rope", "rope_i"])
def test_rope_is_a_complex_product(torch, op):
    for id, (_, src, cos, sin), options, expected in calls(op):
        plan = options["plan"]
        (batch, _, steps, dim), width = plan.shape, plan.table_width
        x, rest = dense(torch, src, *plan.shape).split([2 * width, dim - 2 * width], 3)
        starts = np.broadcast_to(options["pos"], batch)
        tables = torch.tensor(cos + 1j * sin).as_strided((batch, plan.table_rows, width), (plan.table_stride, width, 1))
        turns = torch.stack([table[start : start + steps] for table, start in zip(tables, starts, strict=True)])[
            :, None
        ]
        if op == "rope":
            turned = torch.complex(*x.chunk(2, 3)) * turns
            agree(expected, torch.cat([turned.real, turned.imag, rest], 3), id)
        else:
            turned = torch.view_as_real(torch.complex(x[..., ::2], x[..., 1::2]) * turns)
            agree(expected, torch.cat([turned.flatten(3), rest], 3), id)


def test_experts(torch):
    plain = [call for call in calls("expert_gemm") if not call[2]["plan"].format]
    assert plain
    for id, (_, src, weight, ids), options, expected in plain:
        plan = options["plan"]
        x, chosen = dense(torch, src, *plan.src.shape), dense(torch, ids.astype(np.int64), *plan.ids.shape)
        formula = "tk,tunk->tun" if x.ndim == 2 else "tuk,tunk->tun"
        agree(expected, torch.einsum(formula, x, operand(torch, weight, plan.weight)[chosen]), id)


@pytest.mark.parametrize("op", ["sum", "prod", "mean", "max", "min", "argmax", "argmin"])
def test_reductions(torch, op):
    for id, (_, src), sizes, expected in calls(f"reduce_{op}"):
        x = dense(torch, src, sizes["outer"], sizes["dim"], sizes["inner"])
        agree(expected, getattr(x, f"a{op}" if op in ("max", "min") else op)(1), id)


def test_top_k_is_a_stable_sort(torch):
    for id, (_, _, src), sizes, expected in calls("top_k"):
        peers = dense(torch, src, sizes["outer"], sizes["dim"], sizes["inner"]).sort(
            dim=1, descending=True, stable=True
        )
        for each, peer in zip(expected, peers, strict=True):
            agree(each, peer[:, : sizes["k"]], id)


@pytest.mark.parametrize("kind", UNARY_KINDS)
def test_unary(torch, kind):
    functional, parameter = torch.nn.functional, {"elu": 0.25, "pow": -1.5}.get(kind, 0.0)
    peer = {
        "sqr": torch.square,
        "recip": torch.reciprocal,
        "silu": functional.silu,
        "gelu_erf": functional.gelu,
        "gelu_tanh": lambda x: functional.gelu(x, approximate="tanh"),
        "elu": lambda x: functional.elu(x, parameter),
        "pow": lambda x: x**parameter,
    }.get(kind) or getattr(torch, kind)
    x = np.concatenate([np.random.default_rng(0).normal(0, 4, 500), np.arange(-8, 8, 0.5), [-100, 100, 1e-9, -1e-9]])
    with np.errstate(all="ignore"):
        agree(
            REFERENCE["unary"](float64, x, x, kind=kind, count=x.size, parameter=parameter), peer(torch.tensor(x)), kind
        )


@pytest.mark.parametrize("format", PACKABLE_FORMATS)
def test_packed_blocks_equal_the_gguf_package_s(format):
    gguf = pytest.importorskip("gguf")
    random, kind = np.random.default_rng(0), gguf.GGMLQuantizationType[format.upper()]
    halves = np.where(np.arange(320) % 32, np.arange(320) % 61 - 30.5, 127)
    parts = random.normal(0, 2, 3200), random.normal(0, 1e-4, 320), random.integers(-16, 17, 640), np.zeros(32), halves
    x = np.concatenate(parts).astype(np.float32)
    packed = gguf.quants.quantize(x, kind)
    ours = REFERENCE["quantize"](uint8, None, widen(x), format=format, count=x.size)
    assert ours.values.tolist() == packed.tolist()


@pytest.mark.parametrize("format", QUANT_FORMATS)
def test_the_values_of_any_bytes_equal_the_gguf_package_s(format):
    gguf = pytest.importorskip("gguf")
    packed = np.random.default_rng(0).integers(0, 256, packed_bytes(format, 2**17), np.uint8)
    with np.errstate(all="ignore"):
        ours = REFERENCE["dequantize"](float32, None, widen(packed), format=format, count=2**17)
        np.testing.assert_array_equal(ours.values, gguf.dequantize(packed, gguf.GGMLQuantizationType[format.upper()]))


# The known-answer vectors of Random123, with the first word lowest.
@pytest.mark.parametrize(
    ("counter", "key", "words"),
    [
        (0, 0, (0x6627E8D5, 0xE169C58D, 0xBC57AC4C, 0x9B00DBD8)),
        (2**128 - 1, 2**64 - 1, (0x408F276D, 0x41C83B0E, 0xA20BC7C6, 0x6D5451FD)),
        (0x03707344_13198A2E_85A308D3_243F6A88, 0x299F31D0_A4093822, (0xD16CFE09, 0x94FDCCEB, 0x5001E420, 0x24126EA1)),
    ],
)
def test_philox(counter, key, words):
    assert philox(counter, key) == words


def test_randn_is_normal():
    z = REFERENCE["randn"](float64, None, count=20_000, mean=0.0, std=1.0, seed=3).values
    assert abs(z.mean()) < 0.03
    assert abs(z.std() - 1) < 0.03
    assert abs(np.mean(np.abs(z) < 1) - math.erf(0.5**0.5)) < 0.015
