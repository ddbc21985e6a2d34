"""How each dtype lies in memory, and how it gets from there to the type that it computes in, and back."""

import math
from collections.abc import Callable
from functools import partial
from typing import Final, NamedTuple

from xnpy.kernels.cpu.language import dtypes, ir
from xnpy.kernels.cpu.language.control import choose
from xnpy.kernels.cpu.language.vectors import Vec, any_lane, constant, joined, select

_NAN_OR_SUBNORMAL: Final = 0xA1
"""The bits for those classes in x86's vfpclass instruction."""


class Encoding(NamedTuple):
    stored: str
    """The type of its bits in memory."""
    compute: str
    decode: Callable[[Vec], Vec]
    encode: Callable[[Vec], Vec]
    """Takes a value of any type, and rounds it once."""


def _plain(dtype: str) -> Encoding:
    def encode(x: Vec) -> Vec:
        return x.saturated(dtype) if x.is_float and not dtypes.is_float(dtype) else x.to(dtype)

    return Encoding(dtype, dtype, lambda bits: bits, encode)


def _to_odd_float32(x: Vec) -> Vec:
    """Inexact values go to their odd neighbour, so that rounding to fewer bits is as good as rounding once."""
    if x.dtype == "float32" or x.bits <= 16:
        return x.to("float32")
    if x.dtype in ("int64", "uint64"):
        # The same rule first makes a large integer exact in float64.
        is_large = (x >= 2**53) | (x <= -(2**53)) if x.is_signed else x >= 2**53
        x = select(is_large, ((x >> 11) | (x & 0x7FF).differs(0)) << 11, x)
    wide = x.to("float64")
    nearest = wide.to("float32")
    back = nearest.to("float64")
    truncated = nearest.bitcast("uint32") - (abs(back) > abs(wide))
    return (truncated | back.differs(wide)).bitcast("float32")


def _from_bfloat16(bits: Vec) -> Vec:
    return (bits.to("uint32") << 16).bitcast("float32")


def _to_bfloat16(x: Vec) -> Vec:
    x = _to_odd_float32(x)
    if not ir.target().has("avx512bf16") or x.lanes % 16:
        return _rounded_to_bfloat16(x)
    if x.lanes > 16:
        return joined(list(map(_to_bfloat16, x.halves())))

    def by_instruction() -> Vec:
        rounded = ir.call_external("<16 x bfloat>", "llvm.x86.avx512bf16.cvtneps2bf16.512", x)
        return Vec(ir.compute(f"bitcast <16 x bfloat> {rounded} to <16 x i16>"), "uint16", 16)

    # The instruction would flush a subnormal, and keep a NaN's own bits.
    classes = ir.call_external("<16 x i1>", "llvm.x86.avx512.fpclass.ps.512", x, constant(_NAN_OR_SUBNORMAL, "int32"))
    is_usual = any_lane(Vec(classes, "mask", 16)).equals(0)
    bits: Vec = choose(is_usual, by_instruction, partial(_rounded_to_bfloat16, x))
    return bits


def _rounded_to_bfloat16(x: Vec) -> Vec:
    word = x.bitcast("uint32")
    rounded = word + 0x7FFF + ((word >> 16) & 1)
    return _low_halves(select(x.differs(x), 0x7FC00000, rounded) >> 16)


def _low_halves(words: Vec) -> Vec:
    """uint32 whose high halves are 0, as uint16."""
    if not ir.target().has("avx2") or ir.target().has("avx512f") or words.lanes < 16:
        return words.to("uint16")
    if words.lanes > 16:
        first, second = map(_low_halves, words.halves())
        return first.shuffle(range(words.lanes), second)
    # Left to itself, LLVM would narrow the operands of each earlier step, at twice the cost.
    packed = Vec(ir.call_external("<16 x i16>", "llvm.x86.avx2.packusdw", *words.halves()), "uint16", 16)
    return packed.bitcast("uint64").shuffle([0, 2, 1, 3]).bitcast("uint16")


def _converts_float16() -> bool:
    return ir.target().has("f16c") or ir.target().architecture == "arm64"


def _from_float16(bits: Vec) -> Vec:
    if _converts_float16():
        return bits.bitcast("float16").to("float32")
    word = bits.to("uint32")
    unsigned, sign = word & 0x7FFF, (word & 0x8000) << 16
    # Moved into a float32's fields, the value is too small by 2**112, subnormals included.
    magnitude = ((unsigned << 13).bitcast("float32") * 2.0**112).bitcast("uint32")
    return (select(unsigned >= 0x7C00, magnitude | 0x7F800000, magnitude) | sign).bitcast("float32")


def _to_float16(x: Vec) -> Vec:
    x = _to_odd_float32(x)
    if _converts_float16():
        return x.to("float16").bitcast("uint16")
    magnitude = select(abs(x) < 65520.0, _rounded_bits(abs(x), fraction_bits=10, bias=15), 0x7C00)
    sign = (x.bitcast("uint32") >> 16) & 0x8000
    return (select(x.differs(x), 0x7E00, magnitude) | sign).to("uint16")


def _rounded_bits(magnitude: Vec, *, fraction_bits: int, bias: int) -> Vec:
    """The bits, as uint32, of the value nearest to a float32 in a narrower float whose range it lies within."""
    word, dropped = magnitude.bitcast("uint32"), 23 - fraction_bits
    # Adding this power of two leaves a subnormal's rounded bits at the bottom of the significand.
    power = 1 - bias + dropped
    subnormal = (magnitude + 2.0**power).bitcast("uint32") - ((127 + power) << 23)
    normal = (word - ((127 - bias) << 23) + ((1 << (dropped - 1)) - 1) + ((word >> dropped) & 1)) >> dropped
    return select(magnitude < 2.0 ** (1 - bias), subnormal, normal)


def _from_e4m3(bits: Vec) -> Vec:
    # Moved into a float16's fields, the value is too small by 2**8, subnormals included.
    moved = (bits.bitcast("int8").to("int16") << 7).bitcast("uint16") & 0xBF80
    # Only NaN, whose seven bits are all set, carries into the top bit of that exponent.
    return _from_float16(moved | ((moved + 0x80) & 0x4000)) * 256.0


def _to_float8(x: Vec, *, fraction_bits: int, bias: int, largest: float, for_infinity: int) -> Vec:
    x = _to_odd_float32(x)
    finite = _rounded_bits(select(abs(x) < largest, abs(x), largest), fraction_bits=fraction_bits, bias=bias)
    magnitude = select(x.differs(x), 0x7F, select(abs(x).equals(math.inf), for_infinity, finite))
    return _low_halves(magnitude | ((x.bitcast("uint32") >> 24) & 0x80)).to("uint8")


ENCODINGS: Final = {
    **{dtype: _plain(dtype) for dtype in dtypes.BITS if dtype not in ("mask", "float16")},
    "bool": Encoding("uint8", "uint8", lambda bits: bits, lambda x: x.to("mask").to("uint8")),
    "bfloat16": Encoding("uint16", "float32", _from_bfloat16, _to_bfloat16),
    "float16": Encoding("uint16", "float32", _from_float16, _to_float16),
    "float8_e4m3fn": Encoding(
        "uint8", "float32", _from_e4m3, partial(_to_float8, fraction_bits=3, bias=7, largest=448.0, for_infinity=0x7F)
    ),
    "float8_e5m2": Encoding(
        "uint8",
        "float32",
        lambda bits: _from_float16(bits.to("uint16") << 8),
        partial(_to_float8, fraction_bits=2, bias=15, largest=57344.0, for_infinity=0x7C),
    ),
}


def converted(x: Vec, dtype: str) -> Vec:
    """What loading would give after storing x as `dtype`."""
    return ENCODINGS[dtype].decode(ENCODINGS[dtype].encode(x))
