"""What the bytes of a quantized block mean: one packer and one unpacker for each format."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Final, Protocol

from xnpy.kernels.cpu.lanes import maximum, minimum
from xnpy.kernels.cpu.language import Pointer, Vec, constant, lane_numbers, select


class Format(Protocol):
    """What kernels read of a format's record in `core.formats`."""

    name: str
    block_values: int
    block_bytes: int
    scale_offsets: tuple[int, ...]


@dataclass(frozen=True)
class Codec:
    """A block's values are (codes - zero) * scale."""

    pack: Callable[[Pointer, Pointer], Vec]
    """Writes the codes for the values at the second pointer into the block at the first, and gives their scale."""
    codes: Callable[[Pointer], Vec]
    """The unpacker: a block's codes, one in each lane, as int8 or as uint8 up to 128."""
    zero: int = 0


def reciprocal(scale: Vec) -> Vec:
    """0 for a scale of 0, whose values are all 0."""
    return select(scale.equals(0), 0.0, 1.0 / scale)


def _pack_q8_0(block: Pointer, src: Pointer) -> Vec:
    x = src.load(32).to("float32")
    scale = abs(x).fold(maximum) / 127.0
    scaled = x * reciprocal(scale)
    # Just under a half, so that 0.49999997 does not round up in the sum; exact halves still do.
    rounded = scaled + constant(0.49999997, "float32", x.lanes).intrinsic("copysign", scaled)
    (block + 2).write(select(abs(rounded) < 128.0, rounded, 0.0).to("int32").to("int8"))
    return scale


def _codes_q8_0(block: Pointer) -> Vec:
    return (block + 2).viewed("int8").read(32)


def _pack_q4_0(block: Pointer, src: Pointer) -> Vec:
    x = src.load(32).to("float32")
    # A NaN counts as the largest value, so that it reaches every value of the block through the scale.
    is_largest = abs(x).equals(abs(x).fold(maximum)) | x.differs(x)
    first = select(is_largest, lane_numbers("int32", x.lanes), x.lanes - 1).fold(minimum)
    scale: Vec = src[first].to("float32") / -8.0
    shifted = x * reciprocal(scale) + 8.5
    low, high = select(shifted < 15.0, select(shifted > 0.0, shifted, 0.0), 15.0).to("int32").halves()
    (block + 2).write((low | high << 4).to("uint8"))
    return scale


def _codes_q4_0(block: Pointer) -> Vec:
    """The low nibbles of the 16 bytes, then the high ones."""
    words = (block + 2).viewed("uint64").read(2).shuffle([0, 1, 0, 1])
    shifts = constant(0, "uint64", 4).shuffle([0, 1, 4, 5], constant(4, "uint64", 4))
    return (words >> shifts).bitcast("uint8") & 15


CODECS: Final = {"q4_0": Codec(_pack_q4_0, _codes_q4_0, zero=8), "q8_0": Codec(_pack_q8_0, _codes_q8_0)}


def scale_of(format: Format, block: Pointer) -> Pointer:
    (offset,) = format.scale_offsets
    return (block + offset).viewed("float16")


def pack(format: Format, block: Pointer, src: Pointer) -> None:
    scale_of(format, block)[0] = CODECS[format.name].pack(block, src)


def unpack(format: Format, block: Pointer) -> Vec:
    """The block's values, in float32."""
    codec = CODECS[format.name]
    values: Vec = (codec.codes(block).to("int32") - codec.zero).to("float32") * scale_of(format, block)[0]
    return values
