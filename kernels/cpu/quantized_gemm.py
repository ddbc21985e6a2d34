"""Products with a quantized weight, in int8.

Each lane of a vector belongs to one row of the weight, so a `BlockReader` on that many rows gives codes that meet four
activations at a time, and no sum ever crosses lanes. A few rows of activations meet the codes as they are unpacked.
For more rows, a panel of codes is first unpacked into scratch.
"""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, TypeAlias

from xnpy.kernels.cpu.block_reader import RUN, BlockReader
from xnpy.kernels.cpu.blocks import CODECS, Codec, Format
from xnpy.kernels.cpu.lanes import fma, lane_sum, larger, minimum
from xnpy.kernels.cpu.language import (
    ByteDots,
    Data,
    Pointer,
    Vec,
    as_vec,
    constant,
    helper,
    keep_order,
    kernel,
    select,
    target,
    wants_signed_codes,
)
from xnpy.kernels.cpu.quantized import Bytes, reciprocal
from xnpy.kernels.cpu.target import LANES, LINE_BYTES, PANEL_ROWS, PANEL_VECTORS, ROUNDED_BLOCK, ROUNDED_BYTES

_Sums: TypeAlias = tuple[Vec, ...]
"""For each row of activations, a vector for each vector of weight rows."""

_PANEL_DEPTH = 512
"""A panel this deep stays in the L1 cache."""


def _codec(format: Format) -> Codec:
    return CODECS[format.name]


# Rounded activations


class _Rounded(NamedTuple):
    """Where a group of activations is, in a block of `ROUNDED_BYTES`: the int8 codes, the scale, and two sums."""

    codes: Pointer
    scale: Pointer
    correction: Pointer
    """The int32 that a dot product starts from, to allow for the weight's zero."""
    total: Pointer
    """In its place if the weight has offsets: the sum of the codes, in float32."""


def _rounded_group(rounded: Pointer, start: int) -> _Rounded:
    block, place = rounded + start // ROUNDED_BLOCK * ROUNDED_BYTES, start % ROUNDED_BLOCK
    floats = (block + ROUNDED_BLOCK).viewed("float32")
    total = floats + (1 + place // RUN)
    return _Rounded((block + place).viewed("int32"), floats, total.viewed("int32"), total)


def _round_block(codec: Codec, rounded: Pointer, src: Pointer) -> None:
    x = src.load(ROUNDED_BLOCK).to("float32")
    # As integers, magnitudes keep their order and NaN is the largest.
    scale = abs(x).bitcast("int32").fold(larger).bitcast("float32") / 127.0
    # A NaN or an infinity reaches the result through the scale.
    scaled = x * reciprocal(scale)
    steps = select(abs(scaled) < 128.0, scaled, 0.0).intrinsic("rint")
    rounded.write(steps.to("int32").to("int8"))
    _rounded_group(rounded, 0).scale.write(scale)
    for start in range(0, ROUNDED_BLOCK, codec.group_values):
        group, total = _rounded_group(rounded, start), lane_sum(steps.shuffle(range(start, start + codec.group_values)))
        group.total.write(total if codec.has_offset else total.to("int32") * -codec.zero)


@helper
def _round_blocks(format: Format, rounded: Pointer, src: Pointer, start: int, stop: int) -> None:
    for block in range(start, stop):
        _round_block(_codec(format), rounded + block * ROUNDED_BYTES, src + block * ROUNDED_BLOCK)


@kernel
def round_activations(start: int, stop: int, scratch: Pointer, format: Format, dst: Bytes, src: Data) -> None:
    """A work item is a block."""
    _round_blocks(format, dst, src, start, stop)


# The step that both products share


class _Weights(NamedTuple):
    """A group of values in each of a vector's rows."""

    codes: Sequence[Vec]
    """Each has the next four codes of every row."""
    scale: Vec
    offset: Vec | None


def _unpacked(format: Format, rows: Sequence[Pointer], at: int, ahead: Pointer) -> Iterator[tuple[int, _Weights]]:
    """The groups of the block that is `at` so many bytes in each row, and where each starts.

    Meanwhile as many bytes are fetched from `ahead` on, a few at a time, as a burst would hold up the other loads.
    """
    codec = _codec(format)
    lines, groups = range(0, len(rows) * format.block_bytes, LINE_BYTES), format.block_values // codec.group_values
    reader = BlockReader([row + at for row in rows], format.block_bytes)
    for i, (start, runs, scale, offset) in enumerate(codec.unpack(reader)):
        for line in lines[i * len(lines) // groups : (i + 1) * len(lines) // groups]:
            (ahead + line).prefetch()
        keep_order()
        codes = [quarter for run in runs for half in run.halves() for quarter in half.halves()]
        if wants_signed_codes(codec.largest):
            codes = [(each - codec.zero).to("int8") for each in codes]
        yield start, _Weights(codes, scale, offset)


def _add_group(codec: Codec, sums: _Sums, weights: Sequence[_Weights], rows: Sequence[_Rounded]) -> _Sums:
    lanes, has_correction = sums[0].lanes, codec.zero and not weights[0].codes[0].is_signed
    firsts = [row.correction[0].splat(lanes) if has_correction else constant(0, "int32", lanes) for row in rows]
    dots = [[ByteDots(first, codec.largest) for _ in weights] for first in firsts]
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


def _zeros(count: int) -> _Sums:
    return (constant(0, "float32", target().dot_lanes),) * count


def _rows(first: Pointer, pitch: int, count: int, available: int) -> tuple[Pointer, ...]:
    """`count` rows, of which those that are not `available` repeat the last that is."""
    return tuple(first + minimum(as_vec(row), as_vec(available - 1)) * pitch for row in range(count))


@helper
def _store(dst: Pointer, pitch: int, sums: Pointer, width: int, rows: int, columns: int) -> None:
    for row in range(rows):
        for column in range(0, columns, LANES):
            (dst + (row * pitch + column)).store_part((sums + (row * width + column)).load(), columns - column)


def _write_sums(dst: Pointer, sums: _Sums) -> None:
    for i, vector in enumerate(sums):
        (dst + i * vector.lanes).store(vector)


# Few rows


def _add_block(
    format: Format,
    sums: _Sums,
    weight_rows: Sequence[Pointer],
    rounded_rows: Sequence[Pointer],
    block: int,
    ahead: Pointer,
) -> _Sums:
    rounded = [row + block * (format.block_values // ROUNDED_BLOCK * ROUNDED_BYTES) for row in rounded_rows]
    for start, weights in _unpacked(format, weight_rows, block * format.block_bytes, ahead):
        sums = _add_group(_codec(format), sums, [weights], [_rounded_group(row, start) for row in rounded])
    return sums


@kernel
def dots(
    start: int,
    stop: int,
    scratch: Pointer,
    format: Format,
    height: Any,
    dst: Data,
    src: Data,
    weight: Bytes,
    length: int,
    m: int,
    n: int,
    k: int,
) -> None:
    """For up to `height` rows of src. A work item is `length` rows of the weight, which are read once."""
    lanes, blocks = target().dot_lanes, k // format.block_values
    pitch, step = blocks * format.block_bytes, lanes * format.block_bytes
    start, stop = start * length, min(stop * length, n)
    results, rounded = scratch.viewed("float32"), scratch + 4 * LANES * (height + 1)
    _round_blocks(format, rounded, src, 0, m * k // ROUNDED_BLOCK)
    rounded_rows = _rows(rounded, k // ROUNDED_BLOCK * ROUNDED_BYTES, height, m)
    for j in range(start, stop, lanes):
        weight_rows, following = _rows(weight + j * pitch, pitch, lanes, stop - j), weight + (j + lanes) * pitch
        sums = _zeros(height)
        for block in range(blocks):
            sums = _add_block(format, sums, weight_rows, rounded_rows, block, following + block * step)
        _write_sums(results, sums)
        _store(dst + j, n, results, lanes, m, min(lanes, stop - j))


# Many rows


def _panel_vectors(codec: Codec) -> int:
    """How many vectors a group takes in a panel, for each vector of rows: codes, a scale, and perhaps an offset."""
    return codec.group_values // 4 + 1 + codec.has_offset


def _panel_slots(codec: Codec, panel: Pointer, group: int, vector: int) -> list[Pointer]:
    count, size = _panel_vectors(codec), 4 * target().dot_lanes
    first = panel + (group * PANEL_VECTORS + vector) * (count * size)
    return [first + slot * size for slot in range(count)]


def _unpack_block(
    format: Format, panel: Pointer, vector: int, rows: Sequence[Pointer], at: int, group: int, ahead: Pointer
) -> None:
    codec = _codec(format)
    for start, (codes, scale, offset) in _unpacked(format, rows, at, ahead):
        slots = _panel_slots(codec, panel, group + start // codec.group_values, vector)
        for slot, part in zip(slots, [*codes, scale, *([] if offset is None else [offset])], strict=True):
            slot.write(part)


def _read_panel(codec: Codec, panel: Pointer, group: int, vector: int) -> _Weights:
    slots, steps, lanes = _panel_slots(codec, panel, group, vector), codec.group_values // 4, target().dot_lanes
    dtype = "int8" if wants_signed_codes(codec.largest) else "uint8"
    scale, *offset = (slot.viewed("float32").read(lanes) for slot in slots[steps:])
    return _Weights([slot.viewed(dtype).read(4 * lanes) for slot in slots[:steps]], scale, *offset or [None])


def _add_panel_block(codec: Codec, sums: _Sums, panel: Pointer, rounded_rows: Sequence[Pointer], block: int) -> _Sums:
    groups = ROUNDED_BLOCK // codec.group_values
    for group in range(groups):
        weights = [_read_panel(codec, panel, block * groups + group, vector) for vector in range(PANEL_VECTORS)]
        rows = [_rounded_group(row + block * ROUNDED_BYTES, group * codec.group_values) for row in rounded_rows]
        sums = _add_group(codec, sums, weights, rows)
    return sums


def _read_sums(src: Pointer, count: int) -> _Sums:
    lanes = target().dot_lanes
    return tuple((src + i * lanes).load(lanes) for i in range(count))


def _prefetch_each(rows: Sequence[Pointer], at: int) -> None:
    for row in rows:
        (row + at).prefetch()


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
    """A work item is `height` rows of activations, times the rows of the weight that one panel holds."""
    codec, lanes = _codec(format), target().dot_lanes
    width, groups = PANEL_VECTORS * lanes, format.block_values // codec.group_values
    blocks, across = k // format.block_values, (n + width - 1) // width
    pitch, rounded_pitch = blocks * format.block_bytes, k // ROUNDED_BLOCK * ROUNDED_BYTES
    depth, step = _PANEL_DEPTH // format.block_values, lanes * format.block_bytes
    panel, results = scratch, (scratch + 2 * width * _PANEL_DEPTH).viewed("float32")
    for item in range(start, stop):
        i, j = item // across * height, item % across * width
        rows, following = min(height, m - i), weight + (j + width) * pitch
        for first in range(0, blocks, depth):
            count = min(depth, blocks - first)
            for vector in range(PANEL_VECTORS):
                top = min(j + vector * lanes, n - 1)
                weight_rows = _rows(weight + top * pitch, pitch, lanes, n - top)
                for block in range(count):
                    at = (first + block) * format.block_bytes
                    _unpack_block(format, panel, vector, weight_rows, at, block * groups, following)
                    following += step
            corner = rounded + (i * rounded_pitch + first * format.block_values // ROUNDED_BLOCK * ROUNDED_BYTES)
            for row in range(0, rows, PANEL_ROWS):
                rounded_rows = _rows(corner + row * rounded_pitch, rounded_pitch, PANEL_ROWS, rows - row)
                size = PANEL_ROWS * PANEL_VECTORS
                sums = _read_sums(results + row * width, size) if first else _zeros(size)
                for block in range(count * format.block_values // ROUNDED_BLOCK):
                    _prefetch_each(rounded_rows, PANEL_ROWS * rounded_pitch + block * ROUNDED_BYTES)
                    sums = _add_panel_block(codec, sums, panel, rounded_rows, block)
                _write_sums(results + row * width, sums)
        _store(dst + (i * n + j), n, results, width, rows, min(width, n - j))
