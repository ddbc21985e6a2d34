"""The steps that both products with a quantized weight share.

Each lane of a vector belongs to one row of the weight. An unpacker that reads that many rows at once gives codes that
meet four rounded activations at a time, and scales that fit the sums as they are, so nothing is added across lanes.
"""

from collections.abc import Iterator, Sequence
from typing import Final, NamedTuple

from xnpy.kernels.cpu.block_reader import BlockReader, Span
from xnpy.kernels.cpu.blocks import Codec, Format, codec_of, packed_bytes
from xnpy.kernels.cpu.lanes import Sums, fma, minimum
from xnpy.kernels.cpu.language import (
    ByteDots,
    Pointer,
    Vec,
    as_vec,
    constant,
    helper,
    keep_order,
    target,
    wants_signed_codes,
)
from xnpy.kernels.cpu.rounding import Rounded
from xnpy.kernels.cpu.streams import prefetch_each
from xnpy.kernels.cpu.target import LANES

SPAN: Final = 256
"""Smaller blocks are read this many values at a time, which takes half as many loads as reading each alone."""


class Weights(NamedTuple):
    """A group of values in each of a vector's rows."""

    codes: Sequence[Vec]
    """Each has the next four codes of every row."""
    scale: Vec
    offset: Vec | None = None


def unpacked(
    format: Format, rows: Sequence[Pointer], p: int, count: int, ahead: Sequence[Pointer]
) -> Iterator[tuple[int, Weights]]:
    """The groups of `count` values from p on in each row, and how far from p each starts.

    Meanwhile the lines `ahead` are fetched, a few at a time, as a burst would hold up the other loads.
    """
    codec = codec_of(format)
    span = Span([row + packed_bytes(format, p) for row in rows], packed_bytes(format, count))
    groups = count // codec.group_values
    shares = (ahead[i * len(ahead) // groups : (i + 1) * len(ahead) // groups] for i in range(groups))
    for first in range(0, count, format.block_values):
        for start, runs, scale, offset in codec.unpack(BlockReader(span, packed_bytes(format, first))):
            prefetch_each(next(shares))
            keep_order()
            codes = [quarter for run in runs for half in run.halves() for quarter in half.halves()]
            if wants_signed_codes(codec.largest):
                codes = [(each - codec.zero).to("int8") for each in codes]
            yield first + start, Weights(codes, scale, offset)


def add_group(codec: Codec, sums: Sums, weights: Sequence[Weights], rows: Sequence[Rounded]) -> Sums:
    """Add one group's products. `sums` has a vector for each of `rows` and, within that, for each of `weights`."""
    lanes, has_correction = sums[0].lanes, codec.zero and not weights[0].codes[0].is_signed
    corrections = [row.correction[0] if has_correction else None for row in rows]
    dots = [[ByteDots(lanes, codec.largest, correction) for _ in weights] for correction in corrections]
    for step in range(codec.group_values // 4):
        for row, of_row in zip(rows, dots, strict=True):
            factors = row.codes[step].splat(lanes).bitcast("int8")
            for vector, dot in zip(weights, of_row, strict=True):
                dot.add(vector.codes[step], factors)
    results: list[Vec] = []
    for row, of_row in zip(rows, dots, strict=True):
        for vector, dot in zip(weights, of_row, strict=True):
            term = dot.total().to("float32") * vector.scale
            if vector.offset is not None:
                term = fma(vector.offset, row.total[0], term)
            results.append(fma(term, row.scale[0], sums[len(results)]))
    return tuple(results)


def zeros(count: int) -> Sums:
    return (constant(0, "float32", target().dot_lanes),) * count


def clamped_rows(first: Pointer, pitch: int, count: int, available: int) -> tuple[Pointer, ...]:
    """`count` rows, of which those that are not `available` repeat the last that is."""
    return tuple(first + minimum(as_vec(row), as_vec(available - 1)) * pitch for row in range(count))


@helper
def store_results(dst: Pointer, pitch: int, sums: Pointer, width: int, rows: int, columns: int) -> None:
    for row in range(rows):
        for column in range(0, columns, LANES):
            (dst + (row * pitch + column)).store_part(columns - column, (sums + (row * width + column)).load())
