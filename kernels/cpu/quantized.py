"""Quantizing and dequantizing. `blocks` says what each format's bytes mean."""

import functools
import math
from collections.abc import Callable
from typing import Final

from xnpy.kernels.cpu.block_reader import RUN, BlockReader, Span
from xnpy.kernels.cpu.blocks import MXFP4_LEVELS, Bytes, Format, codec_of, mxfp4_scale
from xnpy.kernels.cpu.lanes import maximum, minimum, reciprocal
from xnpy.kernels.cpu.language import Data, Pointer, Vec, constant, kernel, lane_numbers, select


def _write_nibbles(dst: Pointer, codes: Vec) -> None:
    low, high = (codes & 15).halves()
    dst.write((low | high << 4).to("uint8"))


def _write_codes(dst: Pointer, steps: Vec, bits: int) -> None:
    """Truncate the steps to codes of four bits or five, or to 0 if they are not finite. Fifth bits come first."""
    largest = (1 << bits) - 1
    steps = select((steps > 0.0) & (steps < math.inf), steps, 0.0)
    codes = select(steps < largest, steps, largest).to("int32")
    if bits == 5:
        dst.write((codes > 15).bitcast("uint32"))
        dst += 4
    _write_nibbles(dst, codes)


def _pack_around_zero(block: Pointer, src: Pointer, bits: int) -> None:
    x, zero = src.load(32), 1 << bits - 1
    # A NaN counts as the largest value, so that it reaches every value of the block through the scale.
    is_largest = abs(x).equals(abs(x).fold(maximum)) | x.differs(x)
    first = select(is_largest, lane_numbers("int32", x.lanes), x.lanes - 1).fold(minimum)
    block.viewed("float16")[0] = scale = src[first].to("float32") / -zero
    _write_codes(block + 2, x.to("float32") * reciprocal(scale) + (zero + 0.5), bits)


def _pack_from_lowest(block: Pointer, src: Pointer, bits: int) -> None:
    x, halves = src.load(32).to("float32"), block.viewed("float16")
    halves[1] = lowest = x.fold(minimum)
    halves[0] = scale = (x.fold(maximum) - lowest) / ((1 << bits) - 1)
    _write_codes(block + 4, (x - lowest) * reciprocal(scale) + 0.5, bits)


def _pack_q8_0(block: Pointer, src: Pointer) -> None:
    x = src.load(32).to("float32")
    block.viewed("float16")[0] = scale = abs(x).fold(maximum) / 127.0
    scaled = x * reciprocal(scale)
    # Just under a half, so that 0.49999997 does not round up in the sum; exact halves still do.
    rounded = scaled + constant(0.49999997, "float32", x.lanes).intrinsic("copysign", scaled)
    (block + 2).write(select(abs(rounded) < 128.0, rounded, 0.0).to("int32").to("int8"))


def _floor_of_rounded_log2(x: Vec) -> Vec:
    """floor(log2(x)) in float32, where the logarithm of a value just below a power of two rounds up to a whole one."""
    bits = x.to("float64").bitcast("int64")
    above, significand = ((bits >> 52) - 1022).to("int32"), (bits & (1 << 52) - 1 | 1022 << 52).bitcast("float64")
    # This close to 1, the significand's logarithm is as good as a straight line.
    logarithm = ((significand - 1.0) * math.log2(math.e) + above).to("float32")
    return select(logarithm.equals(above), above, above - 1)


def _pack_mxfp4(block: Pointer, src: Pointer) -> None:
    x = src.load(32).to("float32")
    peak = abs(x).fold(maximum)
    exponent = select(peak > 0.0, _floor_of_rounded_log2(peak) + 125 & 255, 0)
    scale, codes, least = mxfp4_scale(exponent), constant(0, "int32", x.lanes), abs(x)
    for code, level in enumerate(MXFP4_LEVELS):
        error = abs(scale * level - x)
        codes, least = select(error < least, code, codes), select(error < least, error, least)
    # The format has no NaN, so a block that is not finite becomes infinities: the largest exponent and level.
    block[0] = select(peak < math.inf, exponent, 255)
    _write_nibbles(block + 1, select(peak < math.inf, codes, 7))


_PACKERS: Final[dict[str, Callable[[Pointer, Pointer], None]]] = {
    "q4_0": functools.partial(_pack_around_zero, bits=4),
    "q5_0": functools.partial(_pack_around_zero, bits=5),
    "q4_1": functools.partial(_pack_from_lowest, bits=4),
    "q5_1": functools.partial(_pack_from_lowest, bits=5),
    "q8_0": _pack_q8_0,
    "mxfp4": _pack_mxfp4,
}


def _pack(format: Format, block: Pointer, src: Pointer) -> None:
    _PACKERS[format.name](block, src)


@kernel
def quantize(start: int, stop: int, scratch: Pointer, format: Format, dst: Bytes, src: Data) -> None:
    """A work item is a block."""
    for block in range(start, stop):
        _pack(format, dst + block * format.block_bytes, src + block * format.block_values)


def _unpack(format: Format, dst: Pointer, block: Pointer) -> None:
    codec = codec_of(format)
    for group in codec.unpack(BlockReader(Span([block], format.block_bytes))):
        for i, codes in enumerate(group.runs):
            values = (codes.to("int32") - codec.zero).to("float32") * group.scale
            (dst + (group.start + RUN * i)).store(values if group.offset is None else values + group.offset)


@kernel
def dequantize(start: int, stop: int, scratch: Pointer, format: Format, dst: Data, src: Bytes) -> None:
    """A work item is a block."""
    for block in range(start, stop):
        _unpack(format, dst + block * format.block_values, src + block * format.block_bytes)
