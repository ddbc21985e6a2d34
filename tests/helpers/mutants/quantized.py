"""Faults in the quantized ops."""

import numpy as np

from mutants.making import Base, load, mutant, store, sum_in_order
from xnpy import float32
from xnpy.core.formats import BLOCK_FORMATS, QUANT_FORMATS, packed_bytes

FORMATS = frozenset(QUANT_FORMATS)


@mutant("quantize/float32/q8_0", quantized_formats=FORMATS)
def q8_0_rounds_halves_to_even(self, dst, src, *, format, count):
    Base.quantize(self, dst, src, format=format, count=count)
    x = load(src, count // 32, 32)
    scale = np.abs(x).max(axis=1, keepdims=True) / 127
    dst.dense(count // 32, 34)[:, 2:] = np.rint(x * np.where(scale, 1 / scale, 0)).astype(np.int8).view(np.uint8)


@mutant("quantize/float32/q4_0", quantized_formats=FORMATS)
def q4_0_takes_the_last_of_two_peaks(self, dst, src, *, format, count):
    backward = self.from_numpy(src.dense(count // 32, 32)[:, ::-1])
    Base.quantize(self, dst, backward, format=format, count=count)
    codes = dst.dense(count // 32, 18)[:, 2:]
    codes[...] = (codes >> 4 | codes << 4)[:, ::-1]


@mutant("quantize/float32/keeps", complaint="with a NaN", quantized_formats=FORMATS)
def quantize_passes_over_a_nan(self, dst, src, *, format, count):
    x = load(src, count)
    Base.quantize(self, dst, self.from_numpy(np.where(np.isnan(x), 0, x)), format=format, count=count)


@mutant("dequantize/float32/q4_0", quantized_formats=FORMATS)
def dequantize_flushes_subnormal_scales(self, dst, src, *, format, count):
    blocks = load(src, count // 32, BLOCK_FORMATS[format].block_bytes)
    blocks[(blocks[:, 1] & 0x7C) == 0, :2] = 0
    Base.dequantize(self, dst, self.from_numpy(blocks), format=format, count=count)


@mutant("quantized_gemm/float32/q4_0", quantized_formats=FORMATS)
def quantized_gemm_drops_one_term_of_a_long_row(self, dst, src, weight, *, m, k, **options):
    x = load(src, m, k)
    x[:, 1024:1025] = 0
    Base.quantized_gemm(self, dst, self.from_numpy(x), weight, m=m, k=k, **options)


@mutant("quantized_gemm/bfloat16/q4_0", quantized_formats=FORMATS)
def quantized_gemm_adds_its_blocks_in_half(self, dst, src, weight, *, format, m, n, k):
    w = self.alloc_uninit(float32, count=n * k)
    self.dequantize(w, weight, format=format, count=n * k)
    blocks = np.einsum("mbi,nbi->mnb", load(src, m, k // 32, 32), w.dense(n, k // 32, 32))
    store(dst, sum_in_order(blocks, 2, dst.dtype.numpy))


@mutant("quantized_gemm/float32/q4_0", quantized_formats=FORMATS)
def quantized_gemm_truncates_its_activations(self, dst, src, weight, *, m, k, **options):
    x = load(src, m * k // 32, 32)
    step = np.abs(x).max(axis=1, keepdims=True) / 127
    truncated = np.where(step, np.trunc(x / step) * step, 0)
    Base.quantized_gemm(self, dst, self.from_numpy(truncated), weight, m=m, k=k, **options)


@mutant("quantize/float32/q5_1", quantized_formats=FORMATS)
def q5_1_packs_its_fifth_bits_from_the_top(self, dst, src, *, format, count):
    Base.quantize(self, dst, src, format=format, count=count)
    bits = dst.dense(count // 32, 24)[:, 4:8]
    bits[...] = np.packbits(np.unpackbits(bits, axis=1), axis=1, bitorder="little")


@mutant("dequantize/float32/mxfp4,every", quantized_formats=FORMATS)
def mxfp4_takes_the_largest_exponent_for_the_next(self, dst, src, *, format, count):
    blocks = load(src, count // 32, 17)
    blocks[blocks[:, 0] == 255, 0] = 254
    Base.dequantize(self, dst, self.from_numpy(blocks), format=format, count=count)


@mutant("quantized_gemm/float32/q4_k", quantized_formats=FORMATS)
def quantized_gemm_gives_eight_blocks_the_first_one_s_step(self, dst, src, weight, *, m, k, **options):
    x = load(src, m * k // 256, 8, 32)
    step = np.abs(x).max(axis=2, keepdims=True) / 127
    Base.quantized_gemm(
        self, dst, self.from_numpy(np.where(step, x / step, 0) * step[:, :1]), weight, m=m, k=k, **options
    )


def _cleared(byte, mask):
    def misread(blocks):
        blocks[:, byte] &= 255 - mask

    return misread


def _swapped(first, second):
    def misread(blocks):
        blocks[:, [first, second]] = blocks[:, [second, first]]

    return misread


def _low_nibble_as(start, code, other):
    def misread(blocks):
        blocks[:, start:][blocks[:, start:] & 15 == code] ^= code ^ other

    return misread


_MISREADINGS = {
    ("q4_1", "loses its minimum"): _cleared(slice(2, 4), 255),
    ("q5_0", "loses the last fifth bit"): _cleared(5, 0x80),
    ("q5_1", "loses the sign of its minimum"): _cleared(3, 0x80),
    ("q2_k", "loses one minimum"): _cleared(15, 0xF0),
    ("q3_k", "loses one scale's top bits"): _cleared(107, 0xC0),
    ("q4_k", "swaps two scales"): _swapped(6, 7),
    ("q4_k", "loses the last minimum's top bits"): _cleared(11, 0xC0),
    ("q5_k", "loses one fifth bit"): _cleared(47, 0x80),
    ("q6_k", "loses one scale's sign"): _cleared(207, 0x80),
    ("iq4_nl", "has a wrong table entry"): _low_nibble_as(2, 8, 7),
    ("iq4_xs", "swaps its scales' top bits"): _swapped(2, 3),
    ("mxfp4", "has a wrong table entry"): _low_nibble_as(1, 9, 8),
}


def _misreading(format, name, misread):
    """The fault is in the product alone, whose tolerance has to be tight enough to show it."""

    def product(self, dst, src, weight, *, format, m, n, k):
        blocks = load(weight, packed_bytes(format, n * k)).reshape(-1, BLOCK_FORMATS[format].block_bytes)
        misread(blocks)
        Base.quantized_gemm(self, dst, src, self.from_numpy(blocks), format=format, m=m, n=n, k=k)

    product.__name__ = f"{format} {name}".replace(" ", "_")
    mutant(f"quantized_gemm/float32/{format},aligned", quantized_formats=FORMATS)(product)


for fault, misread in _MISREADINGS.items():
    _misreading(*fault, misread)
