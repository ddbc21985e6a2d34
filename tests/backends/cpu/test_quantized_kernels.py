"""The quantized products on each set of instructions that has code of its own."""

import platform
import sys

import numpy as np
import pytest
from support import output_of

import xnpy
from xnpy import nn
from xnpy.backends.cpu import targets
from xnpy.conformance import data
from xnpy.core.formats import QUANT_FORMATS, packed_bytes

pytestmark = pytest.mark.slow

# Between them: every size of code that x86 sums differently, both sizes of group, offsets, loose bits and a table.
SAMPLE = ("q4_0", "q5_1", "q6_k", "q8_0", "iq4_nl")

PRODUCTS = """
    import llvmlite.binding as llvm
    features = llvm.get_host_cpu_features()
    features.update({{name: False for name in features if name.startswith({hidden})}})
    llvm.get_host_cpu_features = lambda: features

    import numpy as np, xnpy
    from xnpy.conformance import data
    from xnpy.core.formats import BLOCK_FORMATS, packed_bytes

    random, n = np.random.default_rng(0), 75
    for format in {formats}:
        record = BLOCK_FORMATS[format]
        k = 768 + record.block_values
        packed = data.blocks(format, data.normal(0.01)).draw(random, xnpy.uint8, packed_bytes(format, n * k))
        blocks = packed.reshape(n, -1, record.block_bytes)
        # The extreme codes times the extreme activations are what would overflow a sum of 16 bits.
        codes = [i for i in range(record.block_bytes) if i - i % 2 not in record.scale_offsets]
        for row, byte in enumerate((0x00, 0x7F, 0x80, 0xFF)):
            blocks[row][:, codes] = byte
        weight = xnpy.QuantizedTensor(xnpy.asarray(packed.reshape(n, -1), device="cpu"), format)
        values = xnpy.QuantizedTensor(xnpy.asarray(packed.reshape(n, -1), device="numpy"), format).dequantize().numpy()
        assert np.array_equal(weight.dequantize().numpy(), values), format
        for m in (2, 5, 21):
            # Whole numbers with a 127 in every block are not changed by rounding.
            x = random.integers(-127, 128, (m, k)).astype(np.float32)
            x[0], x[1], x[:, ::32] = 127, -127, 127
            error = xnpy.nn.linear(xnpy.asarray(x, device="cpu"), weight).numpy() - x.astype(float) @ values.T
            assert (abs(error) <= 1e-5 * abs(x) @ abs(values).T).all(), (format, m)
"""


@pytest.mark.skipif(platform.machine().lower() not in ("x86_64", "amd64"), reason="these are x86-64's instructions")
@pytest.mark.parametrize(
    ("target", "needs", "hidden"),
    [
        ("generic", "sse2", ()),
        ("x86-64-v2", "ssse3", ()),
        ("x86-64-v3", "avx2", ()),
        ("native", "avxvnni", ("avx512", "avx10", "amx")),
        ("x86-64-v4", "avx512bw", ()),
        ("native", "avx512vnni", ()),
    ],
)
def test_products_are_exact_where_rounding_changes_nothing(target, needs, hidden):
    if not targets.native().has(needs):
        pytest.skip(f"this processor has no {needs}")
    output_of(PRODUCTS.format(formats=SAMPLE, hidden=hidden), XNPY_CPU_TARGET=target)


@pytest.mark.skipif(sys.platform == "win32", reason="it needs mprotect")
def test_nothing_outside_a_weight_is_read():
    """A weight in a mapped file may begin or end at a page that is not there."""
    program = """
        import ctypes, mmap, numpy as np, xnpy
        from xnpy.core.formats import BLOCK_FORMATS, QUANT_FORMATS, packed_bytes

        room, page = 1 << 18, mmap.PAGESIZE
        memory = np.frombuffer(mmap.mmap(-1, room + 2 * page), np.uint8)
        for fence in (memory[:page], memory[-page:]):
            assert ctypes.CDLL(None).mprotect(ctypes.c_void_p(fence.ctypes.data), ctypes.c_size_t(page), 0) == 0
        for format in QUANT_FORMATS:
            for n, k in ((1, 256), (37, 512), (69, 512), (69, 256 + BLOCK_FORMATS[format].block_values)):
                size = packed_bytes(format, n * k)
                for packed in (memory[page : page + size], memory[-page - size : -page]):
                    weight = xnpy.QuantizedTensor(xnpy.from_dlpack(packed.reshape(n, -1)), format)
                    assert np.from_dlpack(weight.packed).ctypes.data == packed.ctypes.data
                    assert np.isfinite(weight.dequantize().numpy()).all()
                    for m in (1, 4096):
                        assert np.isfinite(xnpy.nn.linear(xnpy.ones((m, k), device="cpu"), weight).numpy()).all()
    """
    output_of(program)


@pytest.mark.parametrize("format", QUANT_FORMATS)
def test_a_row_is_rounded_alike_in_any_batch(format):
    random, n, k = np.random.default_rng(0), 200, 1280
    packed = data.blocks(format, data.normal(0.01)).draw(random, xnpy.uint8, packed_bytes(format, n * k))
    weight = xnpy.QuantizedTensor(xnpy.asarray(packed.reshape(n, -1), device="cpu"), format)
    x = random.normal(size=(133, k)).astype(np.float32)
    x[1, 700], x[2, 5] = np.nan, -np.inf
    whole = nn.linear(xnpy.asarray(x, device="cpu"), weight).numpy()
    assert np.isfinite(whole).any(axis=1).tolist() == np.isfinite(x).all(axis=1).tolist()
    for rows in (slice(1), slice(2), slice(3), slice(4), slice(5), slice(8), slice(9), slice(132, 133)):
        # Only the order of the float32 sums may differ.
        part = nn.linear(xnpy.asarray(x[rows], device="cpu"), weight).numpy()
        np.testing.assert_allclose(part, whole[rows], rtol=0, atol=1e-5 * abs(whole[0]).max())


@pytest.mark.parametrize("threads", [1, 2, 3, 7])
@pytest.mark.parametrize(
    ("m", "n", "k"),
    [(1, 1001, 512), (19, 61, 1024), (2051, 3, 96), (8, 5, 95_296), (8, 5, 95_328), (1, 3, 762_592), (1, 3, 762_624)],
)
def test_any_sharing_of_thin_products_and_rows_that_fill_scratch(monkeypatch, threads, m, n, k):
    monkeypatch.setattr(xnpy.backend("cpu"), "threads", threads)
    random = np.random.default_rng(0)
    # With a 127 in every block, neither side is changed by rounding.
    x, w = (random.integers(-1, 2, (rows, k)).astype(np.float32) for rows in (m, n))
    x[:, ::32], w[:, 1::32] = 127, 127
    weight = xnpy.quantize(xnpy.asarray(w, device="cpu"), "q8_0")
    np.testing.assert_array_equal(nn.linear(xnpy.asarray(x, device="cpu"), weight).numpy(), x.astype(float) @ w.T)
