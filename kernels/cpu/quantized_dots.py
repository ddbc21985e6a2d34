"""A quantized weight times a few rows, which meet its codes while they are in registers."""

from collections.abc import Sequence
from typing import Final, Literal

from xnpy.kernels.cpu.blocks import Bytes, Format, codec_of, packed_bytes
from xnpy.kernels.cpu.language import Data, Pointer, kernel, target
from xnpy.kernels.cpu.quantized_sums import (
    SPAN,
    Sums,
    add_group,
    clamped_rows,
    store_results,
    unpacked,
    write_sums,
    zeros,
)
from xnpy.kernels.cpu.rounding import round_blocks, rounded_bytes, rounded_group
from xnpy.kernels.cpu.target import LANES, LINE_BYTES, ROUNDED_BLOCK

_LEAD_BYTES: Final = 4096
"""A busy processor drops some prefetches, so each line is asked for twice, this far apart."""


def _add_span(
    format: Format,
    sums: Sums,
    weight_rows: Sequence[Pointer],
    pitch: int,
    rounded_rows: Sequence[Pointer],
    p: int,
    count: int,
) -> Sums:
    """Add `count` terms from p on. As large a part of the next rows is fetched, in the order of memory."""
    lanes, rounded = len(weight_rows), [row + rounded_bytes(p) for row in rounded_rows]
    following = weight_rows[0] + lanes * (pitch + packed_bytes(format, p))
    lines = range(0, lanes * packed_bytes(format, count), LINE_BYTES)
    ahead = [following + (line + lead) for line in lines for lead in (0, _LEAD_BYTES)]
    for start, weights in unpacked(format, weight_rows, p, count, ahead):
        sums = add_group(codec_of(format), sums, [weights], [rounded_group(row, start) for row in rounded])
    return sums


@kernel
def dots(
    start: int,
    stop: int,
    scratch: Pointer,
    format: Format,
    height: Literal[1, 2, 4],
    dst: Data,
    src: Data,
    weight: Bytes,
    length: int,
    m: int,
    n: int,
    k: int,
) -> None:
    """A work item is `length` rows of the weight, times all of src, `height` rows at a time."""
    lanes, pitch, whole = target().dot_lanes, packed_bytes(format, k), k - k % SPAN
    start, stop = start * length, min(stop * length, n)
    results, rounded = scratch.viewed("float32"), scratch + 4 * LANES * (height + 1)
    for line in range(0, min(lanes, stop - start) * pitch, LINE_BYTES):
        (weight + (start * pitch + line)).prefetch()
    round_blocks(format, rounded, src, 0, m * k // ROUNDED_BLOCK)
    for i in range(0, m, height):
        rounded_rows = clamped_rows(rounded + rounded_bytes(i * k), rounded_bytes(k), height, m - i)
        for j in range(start, stop, lanes):
            weight_rows, sums = clamped_rows(weight + j * pitch, pitch, lanes, stop - j), zeros(height)
            for p in range(0, whole, SPAN):
                sums = _add_span(format, sums, weight_rows, pitch, rounded_rows, p, SPAN)
            if format.block_values < SPAN:
                for p in range(whole, k, format.block_values):
                    sums = _add_span(format, sums, weight_rows, pitch, rounded_rows, p, format.block_values)
            write_sums(results, sums)
            store_results(dst + (i * n + j), n, results, lanes, min(height, m - i), min(lanes, stop - j))
