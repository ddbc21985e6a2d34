"""Activations rounded to int8 in blocks, for a product with a quantized weight."""

from collections.abc import Sequence
from typing import Final, NamedTuple

from xnpy.kernels.cpu.block_reader import RUN
from xnpy.kernels.cpu.blocks import Bytes, Codec, Format, codec_of, count_of
from xnpy.kernels.cpu.lanes import lane_folds, lane_sums, larger, reciprocal
from xnpy.kernels.cpu.language import Data, Pointer, Vec, helper, kernel, listed, select, target
from xnpy.kernels.cpu.streams import at_each, four_apart
from xnpy.kernels.cpu.target import LANES, ROUNDED_BLOCK, ROUNDED_BYTES

_AHEAD_VALUES: Final = 1024


def rounded_bytes(values: int) -> int:
    return count_of(values, ROUNDED_BLOCK) * ROUNDED_BYTES


class Rounded(NamedTuple):
    """Where a group of activations is, in a block of `ROUNDED_BYTES`: the int8 codes, the scale, and two sums."""

    codes: Pointer
    scale: Pointer
    correction: Pointer
    """What `ByteDots` starts from, to allow for the weight's zero."""
    total: Pointer
    """The sum of the codes, in float32. If the weight has offsets, it is stored in place of the correction."""


def rounded_group(rounded: Pointer, start: int) -> Rounded:
    block, place = rounded + start // ROUNDED_BLOCK * ROUNDED_BYTES, start % ROUNDED_BLOCK
    floats = (block + ROUNDED_BLOCK).viewed("float32")
    total = floats + (1 + place // RUN)
    return Rounded((block + place).viewed("int32"), floats, total.viewed("int32"), total)


def _corrections(groups: Sequence[Vec], zero: int) -> Vec:
    if target().has_byte_dots:
        return lane_sums(groups) * -zero
    # Two int16 are summed as one int32. The 0x8000 returns what a negative lower one has borrowed from the upper.
    shifts = listed([16 * (i % 4 // 2) for i in range(groups[0].lanes)], "int32")
    return (lane_sums([group << shifts for group in groups]) * -zero + 0x8000) ^ 0x8000


def _round_four(codec: Codec, rounded: Sequence[Pointer], sources: Sequence[Pointer]) -> None:
    """Round four blocks at once, so that they share the steps across lanes, and the divisions."""
    blocks = [src.load(ROUNDED_BLOCK).to("float32") for src in sources]
    # As integers, magnitudes keep their order and NaN is the largest.
    scales = lane_folds([abs(x).bitcast("int32") for x in blocks], larger).bitcast("float32") / 127.0
    factors, codes = reciprocal(scales), []
    for i, (x, block) in enumerate(zip(blocks, rounded, strict=True)):
        scaled = x * factors.shuffle([i])
        # A NaN or an infinity reaches the result through the scale.
        codes.append(select(abs(scaled) < 128.0, scaled, 0.0).intrinsic("rint").to("int32"))
        block.write(codes[i].to("int8"))
        rounded_group(block, 0).scale.write(scales.shuffle([i]))
    for start in range(0, ROUNDED_BLOCK, codec.group_values):
        groups = [each.shuffle(range(start, start + codec.group_values)) for each in codes]
        totals = lane_sums(groups).to("float32") if codec.has_offset else _corrections(groups, codec.zero)
        for i, block in enumerate(rounded):
            rounded_group(block, start).total.write(totals.shuffle([i]))


@helper
def round_blocks(format: Format, rounded: Pointer, src: Pointer, start: int, stop: int) -> None:
    for first in range(start, stop, 4):
        for line in range(0, 4 * ROUNDED_BLOCK, LANES):
            (src + (first * ROUNDED_BLOCK + _AHEAD_VALUES + line)).prefetch()
        blocks = four_apart(first, 1, stop - 1)
        _round_four(codec_of(format), at_each(rounded, blocks, ROUNDED_BYTES), at_each(src, blocks, ROUNDED_BLOCK))


@kernel
def round_activations(start: int, stop: int, scratch: Pointer, format: Format, dst: Bytes, src: Data) -> None:
    """A work item is a block."""
    round_blocks(format, dst, src, start, stop)
