"""What the bytes of a quantized block mean: one unpacker for each format, which dequantizing and all products share."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Annotated, Final, NamedTuple, Protocol, TypeAlias

from xnpy.kernels.cpu.block_reader import RUN, BlockReader
from xnpy.kernels.cpu.language import Pointer, Vec, constant, look_up, select

Bytes: TypeAlias = Annotated[Pointer, "uint8"]


class Format(Protocol):
    """What kernels read of a format's record in `core.formats`."""

    name: str
    block_values: int
    block_bytes: int


def count_of(values: int, size: int) -> int:
    """values // size, for a power of two. A plain function cannot divide run-time integers."""
    return values >> size.bit_length() - 1


def packed_bytes(format: Format, values: int) -> int:
    return count_of(values, format.block_values) * format.block_bytes


class Group(NamedTuple):
    """Adjacent values of a block that share a scale. Each is (code - the codec's zero) * scale + offset."""

    start: int
    """The first one's place in the block."""
    runs: tuple[Vec, ...]
    """The codes, one in each byte."""
    scale: Vec
    offset: Vec | None = None


@dataclass(frozen=True)
class Codec:
    unpack: Callable[[BlockReader], Iterator[Group]]
    """Gives the groups in any order. Those that share bytes come together, so that few registers are needed."""
    largest: int
    """No code is above this."""
    zero: int = 0
    has_offset: bool = False
    group_values: int = 32


def _bit_field(x: Vec, first: int, count: int, to: int = 0) -> Vec:
    """`count` bits of each lane from bit `first` on, moved to bit `to`."""
    return (x >> first - to if first >= to else x << to - first) & ((1 << count) - 1 << to)


def _nibbles(run: Vec) -> tuple[Vec, ...]:
    return run & 15, run >> 4


def _q4_0(block: BlockReader) -> Iterator[Group]:
    yield Group(0, _nibbles(block.run(2)), block.half(0))


def _q4_1(block: BlockReader) -> Iterator[Group]:
    yield Group(0, _nibbles(block.run(4)), block.half(0), block.half(2))


def _five_bit_codes(block: BlockReader, offset: int) -> tuple[Vec, ...]:
    """32 fifth bits, then the nibbles."""
    lows = _nibbles(block.run(offset + 4))
    return tuple(select(block.bits(offset + 2 * i), low + 16, low) for i, low in enumerate(lows))


def _q5_0(block: BlockReader) -> Iterator[Group]:
    yield Group(0, _five_bit_codes(block, 2), block.half(0))


def _q5_1(block: BlockReader) -> Iterator[Group]:
    yield Group(0, _five_bit_codes(block, 4), block.half(0), block.half(2))


def _q8_0(block: BlockReader) -> Iterator[Group]:
    yield Group(0, (block.run(2) ^ 128, block.run(18) ^ 128), block.half(0))


def _two_bit_codes(block: BlockReader, offset: int) -> Iterator[tuple[int, Vec]]:
    """Each run of 16 values, with its number. 32 bytes hold 128 values, the first 32 in their lowest bits."""
    for run in range(4):
        for pair in range(4):
            yield run // 2 * 8 + 2 * pair + run % 2, _bit_field(block.run(offset + RUN * run), 2 * pair, 2)


def _q2_k(block: BlockReader) -> Iterator[Group]:
    scale, offset = block.half(80), -block.half(82)
    for i, codes in _two_bit_codes(block, 16):
        both = block.byte(i)
        yield Group(16 * i, (codes,), scale * (both & 15), offset * (both >> 4))


def _q3_k(block: BlockReader) -> Iterator[Group]:
    scale = block.half(108)
    for i, low in _two_bit_codes(block, 32):
        codes = low | _bit_field(block.run(i % 2 * RUN), i // 2, 1, to=2)
        steps = _bit_field(block.byte(96 + i % 8), i // 8 * 4, 4)
        steps |= _bit_field(block.byte(104 + i % 4), i // 4 * 2, 2, to=4)
        yield Group(16 * i, (codes,), scale * (steps - 32))


def _six_bit_steps(block: BlockReader, i: int) -> tuple[Vec, Vec]:
    """Group i's multiples of the block's scale and of its offset. The last four groups' are in two pieces."""
    if i < 4:
        return block.byte(4 + i) & 63, block.byte(8 + i) & 63
    of_scale, of_offset = _nibbles(block.byte(8 + i))
    return of_scale | _bit_field(block.byte(i), 6, 2, to=4), of_offset | _bit_field(block.byte(4 + i), 6, 2, to=4)


def _nibble_groups(block: BlockReader, first_byte: int) -> Iterator[Group]:
    """32 bytes hold two groups, the first in their low nibbles."""
    scale, offset = block.half(0), -block.half(2)
    for i in range(8):
        runs = tuple(_nibbles(block.run(first_byte + i // 2 * 32 + half))[i % 2] for half in (0, RUN))
        of_scale, of_offset = _six_bit_steps(block, i)
        yield Group(32 * i, runs, scale * of_scale, offset * of_offset)


def _q4_k(block: BlockReader) -> Iterator[Group]:
    return _nibble_groups(block, 16)


def _q5_k(block: BlockReader) -> Iterator[Group]:
    for i, group in enumerate(_nibble_groups(block, 48)):
        runs = (low | _bit_field(block.run(16 + RUN * half), i, 1, to=4) for half, low in enumerate(group.runs))
        yield group._replace(runs=tuple(runs))


def _q6_k(block: BlockReader) -> Iterator[Group]:
    scale = block.half(208)
    for i, high in _two_bit_codes(block, 128):
        low = _nibbles(block.run(i // 8 * 64 + i % 4 * RUN))[i // 4 % 2]
        steps = block.byte(192 + i) << 24 >> 24
        yield Group(16 * i, (low | high << 4,), scale * steps)


_IQ4_LEVELS: Final = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)
MXFP4_LEVELS: Final = (0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12)


def _levels(run: Vec, levels: tuple[int, ...], zero: int) -> tuple[Vec, ...]:
    return tuple(look_up([level + zero for level in levels], nibbles) for nibbles in _nibbles(run))


def _iq4_nl(block: BlockReader) -> Iterator[Group]:
    yield Group(0, _levels(block.run(2), _IQ4_LEVELS, 128), block.half(0))


def _iq4_xs(block: BlockReader) -> Iterator[Group]:
    scale = block.half(0)
    for i in range(8):
        steps = _nibbles(block.byte(4 + i // 2))[i % 2] | _bit_field(block.byte(2 + i // 4), i % 4 * 2, 2, to=4)
        yield Group(32 * i, _levels(block.run(8 + RUN * i), _IQ4_LEVELS, 128), scale * (steps - 32))


def mxfp4_scale(exponent: Vec) -> Vec:
    """2 ** (exponent - 128), of which the lowest two are subnormal."""
    subnormal = constant(1 << 21, "int32", exponent.lanes) + (exponent << 21)
    return select(exponent < 2, subnormal, exponent - 1 << 23).bitcast("float32")


def _mxfp4(block: BlockReader) -> Iterator[Group]:
    yield Group(0, _levels(block.run(1), MXFP4_LEVELS, 12), mxfp4_scale(block.byte(0)))


_CODECS: Final = {
    "q4_0": Codec(_q4_0, largest=15, zero=8),
    "q4_1": Codec(_q4_1, largest=15, has_offset=True),
    "q5_0": Codec(_q5_0, largest=31, zero=16),
    "q5_1": Codec(_q5_1, largest=31, has_offset=True),
    "q8_0": Codec(_q8_0, largest=255, zero=128),
    "q2_k": Codec(_q2_k, largest=3, has_offset=True, group_values=16),
    "q3_k": Codec(_q3_k, largest=7, zero=4, group_values=16),
    "q4_k": Codec(_q4_k, largest=15, has_offset=True),
    "q5_k": Codec(_q5_k, largest=31, has_offset=True),
    "q6_k": Codec(_q6_k, largest=63, zero=32, group_values=16),
    "iq4_nl": Codec(_iq4_nl, largest=241, zero=128),
    "iq4_xs": Codec(_iq4_xs, largest=241, zero=128),
    "mxfp4": Codec(_mxfp4, largest=24, zero=12),
}


def codec_of(format: Format) -> Codec:
    return _CODECS[format.name]
