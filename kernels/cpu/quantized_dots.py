"""A quantized weight times a few rows at a time, which meet its codes while they are in registers."""

from collections.abc import Sequence
from typing import Literal

from xnpy.kernels.cpu.blocks import Bytes, Format, codec_of, packed_bytes
from xnpy.kernels.cpu.lanes import Sums, minimum, store_each
from xnpy.kernels.cpu.language import Data, Pointer, as_vec, helper, kernel, target
from xnpy.kernels.cpu.quantized_sums import SPAN, add_group, clamped_rows, store_results, unpacked, zeros
from xnpy.kernels.cpu.rounding import round_blocks, rounded_bytes, rounded_group
from xnpy.kernels.cpu.target import LANES, LINE_BYTES, ROUNDED_BLOCK


def _stream_rows(weight: Pointer, pitch: int, first: int, apart: int, last: int) -> tuple[Pointer, ...]:
    """The weight's row for each lane: a few adjacent ones from each stream. The streams lie `apart`."""
    streams = target().dot_streams
    rows = (first + stream * apart + row for stream in range(streams) for row in range(target().dot_lanes // streams))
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
    """Add `count` terms from p on, and prefetch as many bytes of each stream's next rows, in the order of memory."""
    adjacent, rounded = len(weight_rows) // target().dot_streams, [row + rounded_bytes(p) for row in rounded_rows]
    streams = [row + adjacent * (pitch + packed_bytes(format, p)) for row in weight_rows[::adjacent]]
    lines = range(0, adjacent * packed_bytes(format, count), LINE_BYTES)
    # A busy processor drops some prefetches, which stalls a lone stream, so its lines are asked for twice.
    leads = (0, 4096) if len(streams) == 1 else (0,)
    ahead = [stream + (line + lead) for line in lines for stream in streams for lead in leads]
    for start, weights in unpacked(format, weight_rows, p, count, ahead):
        sums = add_group(codec_of(format), sums, [weights], [rounded_group(row, start) for row in rounded])
    return sums


@helper
def _store_streams(dst: Pointer, pitch: int, sums: Pointer, rows: int, apart: int, columns: int) -> None:
    """Each stream's sums go `apart` columns after those of the one before."""
    lanes, adjacent = target().dot_lanes, target().dot_lanes // target().dot_streams
    for stream in range(target().dot_streams):
        to, first, left = dst + stream * apart, sums + stream * adjacent, columns - stream * apart
        if left < adjacent:
            store_results(to, pitch, first, lanes, rows, left)
        else:
            for row in range(rows):
                (to + row * pitch).store((first + row * lanes).load(adjacent))


@kernel
def dots(
    start: int,
    stop: int,
    scratch: Pointer,
    format: Format,
    height: Literal[1, 2, 4, 6, 8],
    dst: Data,
    src: Data,
    weight: Bytes,
    length: int,
    m: int,
    n: int,
    k: int,
) -> None:
    """A work item is `height` rows of src, times `length` rows of the weight, which are shared out among streams."""
    lanes, adjacent = target().dot_lanes, target().dot_lanes // target().dot_streams
    pitch, whole, across = packed_bytes(format, k), k - k % SPAN, (n + length - 1) // length
    results, rounded = scratch.viewed("float32"), scratch + 4 * LANES * (height + 1)
    if target().dot_streams == 1:
        for line in range(0, min(lanes, n) * pitch, LINE_BYTES):
            (weight + (start % across * length * pitch + line)).prefetch()
    for band in range(start // across, (stop + across - 1) // across):
        i, rows = band * height, min(height, m - band * height)
        first, end = max(start - band * across, 0) * length, min((stop - band * across) * length, n)
        apart = (end - first + lanes - 1) // lanes * adjacent
        round_blocks(format, rounded, src + i * k, 0, rows * k // ROUNDED_BLOCK)
        rounded_rows = clamped_rows(rounded, rounded_bytes(k), height, rows)
        for j in range(first, first + apart, adjacent):
            weight_rows, sums = _stream_rows(weight, pitch, j, apart, end - 1), zeros(height)
            for p in range(0, whole, SPAN):
                sums = _add_span(format, sums, weight_rows, pitch, rounded_rows, p, SPAN)
            if format.block_values < SPAN:
                for p in range(whole, k, format.block_values):
                    sums = _add_span(format, sums, weight_rows, pitch, rounded_rows, p, format.block_values)
            store_each(results, sums)
            _store_streams(dst + (i * n + j), n, results, rows, apart, end - j)
