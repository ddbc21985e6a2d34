"""A quantized weight times many rows. A panel of it is unpacked into scratch, as int8 codes and float32 scales."""

from collections.abc import Sequence
from typing import Final

from xnpy.kernels.cpu.blocks import Bytes, Codec, Format, codec_of, count_of, packed_bytes
from xnpy.kernels.cpu.lanes import Sums, store_each
from xnpy.kernels.cpu.language import Data, Pointer, helper, kernel, target, wants_signed_codes
from xnpy.kernels.cpu.quantized_sums import SPAN, Weights, add_group, clamped_rows, store_results, unpacked, zeros
from xnpy.kernels.cpu.rounding import rounded_bytes, rounded_group
from xnpy.kernels.cpu.streams import prefetch_each
from xnpy.kernels.cpu.target import LINE_BYTES, PANEL_VECTORS, ROUNDED_BLOCK, ROUNDED_BYTES

_PANEL_DEPTH: Final = 512
"""A panel this deep stays in the L1 cache."""
_FEWEST_ROWS: Final = 8
"""The prefetches of a panel's product are spread over at least this many rows."""


def _lines(first: Pointer, size: int) -> tuple[Pointer, ...]:
    return tuple(first + line for line in range(0, size, LINE_BYTES))


def _panel_vectors(codec: Codec) -> int:
    """How many vectors a group takes in a panel, for each vector of rows: codes, a scale, and perhaps an offset."""
    return codec.group_values // 4 + 1 + codec.has_offset


def _panel_slots(codec: Codec, panel: Pointer, group: int, vector: int) -> list[Pointer]:
    count, size = _panel_vectors(codec), 4 * target().dot_lanes
    first = panel + (group * PANEL_VECTORS + vector) * (count * size)
    return [first + slot * size for slot in range(count)]


def _unpack_span(
    format: Format, panel: Pointer, vector: int, rows: Sequence[Pointer], p: int, count: int, ahead: Pointer
) -> None:
    codec, quarter = codec_of(format), len(rows) // 4
    lines = _lines(ahead + quarter * packed_bytes(format, p), quarter * packed_bytes(format, count))
    for start, (codes, scale, offset) in unpacked(format, rows, p, count, lines):
        slots = _panel_slots(codec, panel, count_of(p, codec.group_values) + start // codec.group_values, vector)
        for slot, part in zip(slots, [*codes, scale, *([] if offset is None else [offset])], strict=True):
            slot.write(part)


def _read_panel(codec: Codec, panel: Pointer, group: int, vector: int) -> Weights:
    slots, steps, lanes = _panel_slots(codec, panel, group, vector), codec.group_values // 4, target().dot_lanes
    dtype = "int8" if wants_signed_codes(codec.largest) else "uint8"
    scale, *offset = (slot.viewed("float32").read(lanes) for slot in slots[steps:])
    return Weights([slot.viewed(dtype).read(4 * lanes) for slot in slots[:steps]], scale, *offset)


def _add_panel_block(codec: Codec, sums: Sums, panel: Pointer, rounded_rows: Sequence[Pointer], block: int) -> Sums:
    groups = ROUNDED_BLOCK // codec.group_values
    for group in range(groups):
        weights = [_read_panel(codec, panel, block * groups + group, vector) for vector in range(PANEL_VECTORS)]
        rows = [rounded_group(row + block * ROUNDED_BYTES, group * codec.group_values) for row in rounded_rows]
        sums = add_group(codec, sums, weights, rows)
    return sums


def _read_sums(src: Pointer, count: int) -> Sums:
    lanes = target().dot_lanes
    return tuple((src + i * lanes).load(lanes) for i in range(count))


@helper
def _unpack_panel(
    format: Format, panel: Pointer, weight: Pointer, pitch: int, rows: int, depth: int, ahead: Pointer
) -> None:
    """Unpack `rows` rows of the weight, and prefetch a quarter as many bytes from `ahead` on."""
    lanes, whole = target().dot_lanes, depth - depth % SPAN
    for vector in range(PANEL_VECTORS):
        top = min(vector * lanes, rows - 1)
        weight_rows = clamped_rows(weight + top * pitch, pitch, lanes, rows - top)
        for p in range(0, whole, SPAN):
            _unpack_span(format, panel, vector, weight_rows, p, SPAN, ahead)
        if format.block_values < SPAN:
            for p in range(whole, depth, format.block_values):
                _unpack_span(format, panel, vector, weight_rows, p, format.block_values, ahead)
        ahead += lanes // 4 * packed_bytes(format, depth)


@helper
def _multiply_panel(
    format: Format,
    results: Pointer,
    panel: Pointer,
    rounded: Pointer,
    pitch: int,
    rows: int,
    blocks: int,
    fresh: bool,
    ahead: Pointer,
) -> None:
    """results += rounded @ panel, or = if `fresh`. It prefetches the three quarters that `_unpack_panel` left."""
    at_once, width = target().dot_rows, PANEL_VECTORS * target().dot_lanes
    for_each_block = 3 * width * packed_bytes(format, SPAN) * ROUNDED_BLOCK // SPAN // 4
    step = for_each_block // ((max(rows, _FEWEST_ROWS) + at_once - 1) // at_once)
    for row in range(0, rows, at_once):
        rounded_rows = clamped_rows(rounded + row * pitch, pitch, at_once, rows - row)
        sums = zeros(at_once * PANEL_VECTORS) if fresh else _read_sums(results + row * width, at_once * PANEL_VECTORS)
        for block in range(blocks):
            prefetch_each(_lines(ahead, for_each_block * at_once // _FEWEST_ROWS))
            prefetch_each(rounded_rows, at_once * pitch + block * ROUNDED_BYTES)
            sums = _add_panel_block(codec_of(format), sums, panel, rounded_rows, block)
            ahead += step
        store_each(results + row * width, sums)


@kernel
def tiled(
    start: int,
    stop: int,
    scratch: Pointer,
    format: Format,
    dst: Data,
    rounded: Bytes,
    weight: Bytes,
    height: int,
    m: int,
    n: int,
    k: int,
) -> None:
    """A work item is `height` rows of activations, times as many rows of the weight as a panel holds.

    The next item's weights are fetched all the while, so that memory is busy during the multiplications too.
    """
    width = PANEL_VECTORS * target().dot_lanes
    pitch, rounded_pitch, across = packed_bytes(format, k), rounded_bytes(k), (n + width - 1) // width
    # With its scales and offsets, a panel takes at most two bytes for each value.
    panel, results = scratch, (scratch + 2 * width * _PANEL_DEPTH).viewed("float32")
    for item in range(start, stop):
        i, j = item // across * height, item % across * width
        rows, columns = min(height, m - i), min(width, n - j)
        for p in range(0, k, _PANEL_DEPTH):
            depth, at = min(_PANEL_DEPTH, k - p), packed_bytes(format, p)
            ahead = weight + ((j + width) * pitch + width * at)
            _unpack_panel(format, panel, weight + (j * pitch + at), pitch, columns, depth, ahead)
            ahead += width // 4 * packed_bytes(format, depth)
            corner = rounded + (i * rounded_pitch + rounded_bytes(p))
            _multiply_panel(format, results, panel, corner, rounded_pitch, rows, depth // ROUNDED_BLOCK, p == 0, ahead)
        store_results(dst + (i * n + j), n, results, width, rows, columns)
