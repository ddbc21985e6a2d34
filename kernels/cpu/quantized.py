"""Quantizing, and products with a quantized weight. `blocks` says what each format's bytes mean."""

from typing import Annotated, TypeAlias

from xnpy.kernels.cpu.blocks import CODECS, Format, pack, reciprocal, scale_of, unpack
from xnpy.kernels.cpu.copies import copy_block
from xnpy.kernels.cpu.gemm import LHS_PITCH, SUMS_PITCH, Sums, multiply_tile, pad_rows, tile_spaces
from xnpy.kernels.cpu.lanes import fma, larger, store_all
from xnpy.kernels.cpu.language import Data, Pointer, byte_products, constant, kernel, select, times_sign
from xnpy.kernels.cpu.streams import at_each, four_apart, start_streams, store_sums
from xnpy.kernels.cpu.target import AHEAD_BYTES, TILE_DEPTH

_Blocks: TypeAlias = Annotated[Pointer, "uint8"]
_Table: TypeAlias = Annotated[Pointer, "float32"]


@kernel
def quantize(start: int, stop: int, scratch: Pointer, format: Format, dst: _Blocks, src: Data) -> None:
    """A work item is a block."""
    for block in range(start, stop):
        pack(format, dst + block * format.block_bytes, src + block * format.block_values)


@kernel
def dequantize(start: int, stop: int, scratch: Pointer, format: Format, dst: Data, src: _Blocks) -> None:
    """A work item is a block."""
    for block in range(start, stop):
        store_all(dst + block * format.block_values, unpack(format, src + block * format.block_bytes))


def _rounded_parts(format: Format, rounded: Pointer) -> tuple[Pointer, Pointer, Pointer]:
    """A block of rounded activations is three vectors of one size, with a lane of the last two for every four codes.

    They are the int8 codes, their scale, and what to add to their products to allow for the weight's zero.
    """
    size = format.block_values
    return rounded.viewed("int8"), (rounded + size).viewed("float32"), (rounded + 2 * size).viewed("int32")


def _round_activations(format: Format, rounded: Pointer, src: Pointer) -> None:
    x = src.load(format.block_values).to("float32")
    # As integers, magnitudes keep their order and NaN is the largest.
    scale = abs(x).bitcast("int32").fold(larger).bitcast("float32") / 127.0
    # A NaN or an infinity reaches the result through the scale.
    scaled = x * reciprocal(scale)
    codes = select(abs(scaled) < 128.0, scaled, 0.0).intrinsic("rint").to("int32").to("int8")
    to_codes, to_scales, to_corrections = _rounded_parts(format, rounded)
    to_codes.write(codes)
    to_scales.write(scale.splat(x.lanes // 4))
    if zero := CODECS[format.name].zero:
        to_corrections.write(-byte_products(constant(zero, "uint8", x.lanes), codes))


def _no_dots(format: Format) -> Sums:
    return (constant(0, "float32", format.block_values // 4),) * 4


def _add_dots(
    format: Format, totals: Sums, rounded: Pointer, rows: tuple[Pointer, ...], offset: int, halves: Pointer
) -> Sums:
    codec, lanes = CODECS[format.name], totals[0].lanes
    at_codes, at_scales, at_corrections = _rounded_parts(format, rounded)
    codes, scale = at_codes.read(format.block_values), at_scales.read(lanes)
    results = []
    for row, total in zip(rows, totals, strict=True):
        block = row + offset
        (block + AHEAD_BYTES).prefetch()
        weights = codec.codes(block)
        if weights.is_signed:
            # The instruction wants one unsigned factor, so the weights' signs move to the activations.
            products = byte_products(abs(weights).to("uint8"), times_sign(codes, weights))
        else:
            products = byte_products(weights, codes)
        if codec.zero:
            products += at_corrections.read(lanes)
        weight_scale = halves[scale_of(format, block).read(1)]
        results.append(fma(products.to("float32"), weight_scale * scale, total))
    return tuple(results)


@kernel
def dots(
    start: int,
    stop: int,
    scratch: Pointer,
    format: Format,
    dst: Data,
    src: Data,
    weight: _Blocks,
    halves: _Table,
    length: int,
    m: int,
    n: int,
    k: int,
) -> None:
    """A work item is `length` rows of the weight, which go four at a time and are multiplied in int8 as they lie."""
    start, stop = start * length, min(stop * length, n)
    block_values, block_bytes, rounded_bytes = format.block_values, format.block_bytes, 3 * format.block_values
    blocks, last, quarter = k // block_values, stop - 1, (stop - start + 3) // 4
    pitch = blocks * block_bytes
    start_streams(at_each(weight, four_apart(start, quarter, last), pitch))
    for block in range(m * blocks):
        _round_activations(format, scratch + block * rounded_bytes, src + block * block_values)
    for j in range(start, start + quarter):
        js = four_apart(j, quarter, last)
        rows = at_each(weight, js, pitch)
        for i in range(m):
            totals, rounded = _no_dots(format), scratch + i * blocks * rounded_bytes
            for block in range(blocks):
                totals = _add_dots(format, totals, rounded + block * rounded_bytes, rows, block * block_bytes, halves)
            store_sums(at_each(dst + i * n, js, 1), totals)


@kernel
def tiled(
    start: int,
    stop: int,
    scratch: Pointer,
    format: Format,
    dst: Data,
    src: Data,
    weight: _Blocks,
    height: int,
    width: int,
    m: int,
    n: int,
    k: int,
) -> None:
    """`gemm.tiled` of weight @ src.T, so that a tile of the weight unpacks along its rows.

    dst is written transposed.
    """
    sums, packed, panel = tile_spaces(scratch, dst)
    block_values, block_bytes = format.block_values, format.block_bytes
    across = (m + width - 1) // width
    for item in range(start, stop):
        i, j = item // across * height, item % across * width
        rows, columns = min(height, n - i), min(width, m - j)
        pad_rows(packed, rows)
        for p in range(0, k, TILE_DEPTH):
            depth = min(TILE_DEPTH, k - p)
            for row in range(rows):
                blocks = weight + ((i + row) * k + p) // block_values * block_bytes
                for block in range(depth // block_values):
                    values = unpack(format, blocks + block * block_bytes)
                    store_all(packed + (row * LHS_PITCH + block * block_values), values)
            multiply_tile(sums, packed, panel, src + (j * k + p), 1, k, rows, columns, depth, p == 0)
        copy_block(dst + (j * n + i), 1, n, sums, SUMS_PITCH, 1, rows, columns)
