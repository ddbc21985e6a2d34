"""A quantized weight times a few rows, which meet its codes while they are in registers."""

from collections.abc import Sequence
from typing import Literal

from xnpy.kernels.cpu.blocks import Bytes, Format, codec_of, packed_bytes
from xnpy.kernels.cpu.lanes import minimum
from xnpy.kernels.cpu.language import Data, Pointer, as_vec, kernel, target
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


def _stream_rows(weight: Pointer, pitch: int, first: int, apart: int, last: int) -> tuple[Pointer, ...]:
    """A vector of rows: some adjacent ones from each of four streams."""
    rows = (first + stream * apart + row for stream in range(4) for row in range(target().dot_lanes // 4))
    return tuple(weight + minimum(as_vec(row), as_vec(last)) * pitch for row in rows)


def _add_span(
    format: Format,
    sums: Sums,
    weight_rows: Sequence[Pointer],
    pitch: int,
    rounded_rows: Sequence[Pointer],
    p: int,
    count: int,
) -> Sums:
    """Add `count` terms from p on. As large a part of each stream's next rows is fetched, in the order of memory."""
    adjacent, rounded = len(weight_rows) // 4, [row + rounded_bytes(p) for row in rounded_rows]
    streams = [row + adjacent * (pitch + packed_bytes(format, p)) for row in weight_rows[::adjacent]]
    lines = range(0, adjacent * packed_bytes(format, count), LINE_BYTES)
    # A processor may drop a prefetch when it is busy, so each line gets a second chance.
    ahead = [stream + (line + lead) for line in lines for stream in streams for lead in (0, 1024)]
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
    """A work item is `length` rows of the weight, times all of src, `height` rows at a time.

    The weight is read as four streams, far apart, since one core reads memory faster along several than along one.
    """
    lanes, pitch, whole = target().dot_lanes, packed_bytes(format, k), k - k % SPAN
    start, stop = start * length, min(stop * length, n)
    results, rounded = scratch.viewed("float32"), scratch + 4 * LANES * (height + 1)
    round_blocks(format, rounded, src, 0, m * k // ROUNDED_BLOCK)
    adjacent = lanes // 4
    quarter = (stop - start + lanes - 1) // lanes * adjacent
    for i in range(0, m, height):
        rounded_rows = clamped_rows(rounded + rounded_bytes(i * k), rounded_bytes(k), height, m - i)
        for j in range(start, start + quarter, adjacent):
            weight_rows, sums = _stream_rows(weight, pitch, j, quarter, stop - 1), zeros(height)
            for p in range(0, whole, SPAN):
                sums = _add_span(format, sums, weight_rows, pitch, rounded_rows, p, SPAN)
            if format.block_values < SPAN:
                for p in range(whole, k, format.block_values):
                    sums = _add_span(format, sums, weight_rows, pitch, rounded_rows, p, format.block_values)
            write_sums(results, sums)
            for stream in range(4):
                column, rows = j + stream * quarter, min(height, m - i)
                store_results(
                    dst + (i * n + column), n, results + stream * adjacent, lanes, rows, min(adjacent, stop - column)
                )
