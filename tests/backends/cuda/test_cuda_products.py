"""The kernels for packed and scaled weights, which the conformance cases are too small to send down every route."""

import copy
import itertools

import numpy as np
import other_cards
import pytest
from dry_cuda import DryDevice

import xnpy
from xnpy import conformance, nn
from xnpy.backends.cuda import packed_products, quantized
from xnpy.conformance import data
from xnpy.core.formats import BLOCK_FORMATS, QUANT_FORMATS, packed_bytes

ROUTES = {
    "narrow": lambda problem: packed_products._in_half(problem, 128),
    "wide": lambda problem: packed_products._in_half(problem, 256),
    "int8": packed_products._in_int8,
    "panels": lambda problem: None,
}


def products(wanted):
    cases = [case for case in conformance.select_cases("quantized_gemm/") if hasattr(case, "by_key")]
    return [case for case in cases if not case.raises and wanted(case)]


def failures(backend, cases):
    results = [conformance.run_case(backend, case) for case in cases]
    assert len(results) > 50
    return [f"{result.id}: {result.detail}" for result in results if result.outcome != "passed"]


@pytest.fixture(params=ROUTES)
def each_route(request, cuda, monkeypatch):
    """For more than 32 tokens of a half type."""
    if request.param in ("narrow", "wide") and cuda._stream.device.architecture != "sm_90":
        pytest.skip("only Hopper has warp-group products")
    monkeypatch.setattr(packed_products, "_for_many_half_tokens", ROUTES[request.param])
    monkeypatch.setattr(packed_products, "choose", packed_products.choose.__wrapped__)


def test_many_half_tokens_conform_by_each_route(cuda, each_route, monkeypatch):
    monkeypatch.setattr(quantized, "_LARGEST_PANEL", 1 << 16)
    assert failures(cuda, products(lambda case: case.dtype.is_half and case.by_key["m"] > 32)) == []


def test_few_tokens_conform_when_one_small_sm_takes_all_rows(cuda, monkeypatch):
    """Rings then wrap around, and blocks come in several waves."""
    small, choose = copy.copy(cuda._stream.device), packed_products.choose
    small.processors, small.shared_memory = 1, min(small.shared_memory, 150_000)
    monkeypatch.setattr(packed_products, "choose", lambda _, *rest: choose(small, *rest))
    assert failures(cuda, products(lambda case: case.dtype is xnpy.float32)) == []


@pytest.mark.parametrize("format", QUANT_FORMATS)
def test_a_models_products_are_right_and_repeatable_in_a_graph(cuda, format):
    n, k = 9001, 9472 if BLOCK_FORMATS[format].block_values == 256 else 9504
    packed = data.blocks(format, data.normal(1e-4)).draw(
        np.random.default_rng(0), xnpy.uint8, packed_bytes(format, n * k)
    )
    weight = xnpy.QuantizedTensor(xnpy.asarray(packed.reshape(n, -1), device=cuda), format)
    values = weight.dequantize()
    for m in (1, 3, 16, 200):
        x = xnpy.randn((m, k), seed=m, dtype=xnpy.bfloat16, device=cuda)
        first, second = xnpy.capture(lambda x=x: xnpy.stack([nn.linear(x + 0, weight), nn.linear(x * 1, weight)]))()
        wanted = xnpy.astype(x, xnpy.float32) @ values.mT
        assert xnpy.max(abs(xnpy.astype(first, xnpy.float32) - wanted)) < 0.07 * xnpy.std(wanted)
        assert xnpy.all(first == second) and xnpy.all(first == nn.linear(x, weight))


@pytest.mark.parametrize("m", [1, 3, 8])
def test_tiny_activations_keep_their_size(cuda, m):
    weight = xnpy.quantize(xnpy.full((5, 256), 127 * 512.0, device=cuda), "q8_0")
    result = nn.linear(xnpy.full((m, 256), 2.0**-123, device=cuda), weight)
    np.testing.assert_allclose(result.numpy(), np.full((m, 5), 127 * 2.0**-106), 1e-3)


def test_the_largest_weights_of_mxfp4_stay_finite(cuda, each_route):
    weight = xnpy.quantize(xnpy.full((5, 256), 2.0**120, device=cuda), "mxfp4")
    result = nn.linear(xnpy.full((40, 256), 2.0**-20, dtype=xnpy.bfloat16, device=cuda), weight)
    assert result.tolist() == [[2.0**108] * 5] * 40


@pytest.mark.parametrize(
    "keyword",
    [
        "quantized_gemm/float32/q6_k",
        "quantized_gemm/float32/mxfp4",
        "quantized_gemm/float32/q4_1",
        "scaled_gemm/bfloat16/exact",
    ],
)
def test_the_code_for_cards_with_tensor_cores_but_no_float8_conforms(cuda, keyword):
    """`.ci/gpu` runs the whole suite as the other kinds of card."""
    if not other_cards.Sm86.runs_on(cuda):
        pytest.skip("this card or its driver cannot run that code")
    report = conformance.run("other_cards:Sm86", keyword=keyword)
    assert {result.outcome for result in report.results} == {"passed"}


@pytest.mark.parametrize(
    ("capability", "processors", "shared_memory"),
    [((7, 5), 40, 64 << 10), ((8, 0), 108, 163 << 10), ((9, 0), 132, 227 << 10), ((12, 0), 170, 99 << 10)],
)
def test_every_product_fits_the_card(capability, processors, shared_memory):
    device = DryDevice()
    device.capability, device.processors, device.shared_memory = capability, processors, shared_memory
    device.architecture = "sm_{}{}".format(*capability)
    sizes = (1, 3, 8, 16, 33, 300, 9000), (1, 203, 14336, 300_000), (32, 576, 4096, 14336, 65536, 1 << 20)
    for format, skew, m, n, k in itertools.product(QUANT_FORMATS, (0, 8), *sizes):
        if k % BLOCK_FORMATS[format].block_values == skew % packed_products.BLOCK_ALIGNMENTS[format] == 0:
            product = packed_products.choose.__wrapped__(device, format, xnpy.bfloat16, skew, m, n, k)
            if product:
                _, width, height, shared, _ = product.grid
                assert product.instance in product.template.instances
                assert shared <= shared_memory - 512 and width * height <= 512
