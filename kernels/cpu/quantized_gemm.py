"""Products with a quantized weight, in int8.

Each lane of a vector belongs to one row of the weight, so a `BlockReader` on that many rows gives codes that meet four
activations at a time, and no sum ever crosses lanes. A few rows of activations meet the codes as they are unpacked.
For more rows, a panel of codes is first unpacked into scratch.
"""

from collections.abc import Iterator, Sequence
from typing import Final, Literal, NamedTuple, TypeAlias

from xnpy.kernels.cpu.block_reader import RUN, BlockReader, Span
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
from xnpy.kernels.cpu.target import LANES, LINE_BYTES, PANEL_VECTORS, ROUNDED_BLOCK, ROUNDED_BYTES

_Sums: TypeAlias = tuple[Vec, ...]
"""For each row of activations, a vector for each vector of weight rows."""

_SPAN: Final = 256
"""Smaller blocks are read this many values at a time, which takes half as many loads as reading each alone."""
_PANEL_DEPTH: Final = 512
"""A panel this deep stays in the L1 cache."""
_FEWEST_ROWS: Final = 8
"""The prefetches of a panel's product are spread over at least this many rows."""


def _codec(format: Format) -> Codec:
    return CODECS[format.name]


def _bytes(format: Format, values: int) -> int:
    return _blocks_before(values, format.block_values) * format.block_bytes


def _rounded_bytes(values: int) -> int:
    return _blocks_before(values, ROUNDED_BLOCK) * ROUNDED_BYTES


def _blocks_before(values: int, size: int) -> int:
    """A shift, as a plain function cannot divide run-time integers."""
    return values >> size.bit_length() - 1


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


def _lines(first: Pointer, size: int) -> tuple[Pointer, ...]:
    return tuple(first + line for line in range(0, size, LINE_BYTES))


def _prefetch(places: Sequence[Pointer], offset: int = 0) -> None:
    for place in places:
        (place + offset).prefetch()


def _unpacked(
    format: Format, rows: Sequence[Pointer], p: int, count: int, ahead: Sequence[Pointer]
) -> Iterator[tuple[int, _Weights]]:
    """The groups of `count` values from p on in each row, and how far from p each starts.

    Meanwhile the lines `ahead` are fetched, a few at a time, as a burst would hold up the other loads.
    """
    codec = _codec(format)
    span, groups = Span([row + _bytes(format, p) for row in rows], _bytes(format, count)), count // codec.group_values
    shares = (ahead[i * len(ahead) // groups : (i + 1) * len(ahead) // groups] for i in range(groups))
    for first in range(0, count, format.block_values):
        for start, runs, scale, offset in codec.unpack(BlockReader(span, _bytes(format, first))):
            _prefetch(next(shares))
            keep_order()
            codes = [quarter for run in runs for half in run.halves() for quarter in half.halves()]
            if wants_signed_codes(codec.largest):
                codes = [(each - codec.zero).to("int8") for each in codes]
            yield first + start, _Weights(codes, scale, offset)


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


def _stream_rows(weight: Pointer, pitch: int, first: int, apart: int, last: int) -> tuple[Pointer, ...]:
    """A vector of rows: some adjacent ones from each of four streams."""
    rows = (first + stream * apart + row for stream in range(4) for row in range(target().dot_lanes // 4))
    return tuple(weight + minimum(as_vec(row), as_vec(last)) * pitch for row in rows)


def _add_span(
    format: Format,
    sums: _Sums,
    weight_rows: Sequence[Pointer],
    pitch: int,
    rounded_rows: Sequence[Pointer],
    p: int,
    count: int,
) -> _Sums:
    """Add `count` terms from p on. As large a part of each stream's next rows is fetched, in the order of memory."""
    adjacent, rounded = len(weight_rows) // 4, [row + _rounded_bytes(p) for row in rounded_rows]
    streams = [row + adjacent * (pitch + _bytes(format, p)) for row in weight_rows[::adjacent]]
    lines = range(0, adjacent * _bytes(format, count), LINE_BYTES)
    # A processor may drop a prefetch when it is busy, so each line gets a second chance.
    ahead = [stream + (line + lead) for line in lines for stream in streams for lead in (0, 1024)]
    for start, weights in _unpacked(format, weight_rows, p, count, ahead):
        sums = _add_group(_codec(format), sums, [weights], [_rounded_group(row, start) for row in rounded])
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
    """For up to `height` rows of src. A work item is `length` rows of the weight.

    They are read as four streams, far apart, since one core reads memory faster along several than along one.
    """
    lanes, pitch, whole = target().dot_lanes, _bytes(format, k), k - k % _SPAN
    start, stop = start * length, min(stop * length, n)
    results, rounded = scratch.viewed("float32"), scratch + 4 * LANES * (height + 1)
    _round_blocks(format, rounded, src, 0, m * k // ROUNDED_BLOCK)
    rounded_rows = _rows(rounded, _rounded_bytes(k), height, m)
    adjacent = lanes // 4
    quarter = (stop - start + lanes - 1) // lanes * adjacent
    for j in range(start, start + quarter, adjacent):
        weight_rows, sums = _stream_rows(weight, pitch, j, quarter, stop - 1), _zeros(height)
        for p in range(0, whole, _SPAN):
            sums = _add_span(format, sums, weight_rows, pitch, rounded_rows, p, _SPAN)
        if format.block_values < _SPAN:
            for p in range(whole, k, format.block_values):
                sums = _add_span(format, sums, weight_rows, pitch, rounded_rows, p, format.block_values)
        _write_sums(results, sums)
        for stream in range(4):
            column = j + stream * quarter
            _store(dst + column, n, results + stream * adjacent, lanes, m, min(adjacent, stop - column))


# Many rows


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
    codec, quarter = _codec(format), len(rows) // 4
    lines = _lines(ahead + quarter * _bytes(format, p), quarter * _bytes(format, count))
    for start, (codes, scale, offset) in _unpacked(format, rows, p, count, lines):
        slots = _panel_slots(codec, panel, _blocks_before(p, codec.group_values) + start // codec.group_values, vector)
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


@helper
def _unpack_panel(
    format: Format, panel: Pointer, weight: Pointer, pitch: int, rows: int, depth: int, ahead: Pointer
) -> None:
    """Meanwhile a quarter as many bytes are fetched from `ahead` on."""
    lanes, whole = target().dot_lanes, depth - depth % _SPAN
    for vector in range(PANEL_VECTORS):
        top = min(vector * lanes, rows - 1)
        weight_rows = _rows(weight + top * pitch, pitch, lanes, rows - top)
        for p in range(0, whole, _SPAN):
            _unpack_span(format, panel, vector, weight_rows, p, _SPAN, ahead)
        if format.block_values < _SPAN:
            for p in range(whole, depth, format.block_values):
                _unpack_span(format, panel, vector, weight_rows, p, format.block_values, ahead)
        ahead += lanes // 4 * _bytes(format, depth)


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
    """results += rounded @ panel, or = if `fresh`. Meanwhile the other three quarters are fetched from `ahead` on."""
    at_once, width = target().dot_rows, PANEL_VECTORS * target().dot_lanes
    for_each_block = 3 * width * _bytes(format, _SPAN) * ROUNDED_BLOCK // _SPAN // 4
    step = for_each_block // ((max(rows, _FEWEST_ROWS) + at_once - 1) // at_once)
    for row in range(0, rows, at_once):
        rounded_rows = _rows(rounded + row * pitch, pitch, at_once, rows - row)
        sums = _zeros(at_once * PANEL_VECTORS) if fresh else _read_sums(results + row * width, at_once * PANEL_VECTORS)
        for block in range(blocks):
            _prefetch(_lines(ahead, for_each_block * at_once // _FEWEST_ROWS))
            _prefetch(rounded_rows, at_once * pitch + block * ROUNDED_BYTES)
            sums = _add_panel_block(_codec(format), sums, panel, rounded_rows, block)
            ahead += step
        _write_sums(results + row * width, sums)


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
    pitch, rounded_pitch, across = _bytes(format, k), _rounded_bytes(k), (n + width - 1) // width
    # With its scales and offsets, a panel takes at most two bytes for each value.
    panel, results = scratch, (scratch + 2 * width * _PANEL_DEPTH).viewed("float32")
    for item in range(start, stop):
        i, j = item // across * height, item % across * width
        rows, columns = min(height, m - i), min(width, n - j)
        for p in range(0, k, _PANEL_DEPTH):
            depth, at = min(_PANEL_DEPTH, k - p), _bytes(format, p)
            ahead = weight + ((j + width) * pitch + width * at)
            _unpack_panel(format, panel, weight + (j * pitch + at), pitch, columns, depth, ahead)
            ahead += width // 4 * _bytes(format, depth)
            corner = rounded + (i * rounded_pitch + _rounded_bytes(p))
            _multiply_panel(format, results, panel, corner, rounded_pitch, rows, depth // ROUNDED_BLOCK, p == 0, ahead)
        _store(dst + (i * n + j), n, results, width, rows, columns)
