"""Q4_0 and Q8_0. A block is a float16 scale and the codes of 32 values; `format` is fixed at compile time."""

from typing import Any

from xnpy.kernels.cpu.copies import copy_block
from xnpy.kernels.cpu.gemm import LHS_PITCH, SUMS_PITCH, Sums, multiply_tile, pad_rows, tile_spaces
from xnpy.kernels.cpu.inline import inline
from xnpy.kernels.cpu.lanes import fma, larger, maximum, minimum
from xnpy.kernels.cpu.simd import Pointer, Vec, byte_products, constant, lane_numbers, select, times_sign
from xnpy.kernels.cpu.streams import at_each, four_apart, start_streams, store_sums
from xnpy.kernels.cpu.target import AHEAD_BYTES, LANES, TILE_DEPTH

_VALUES = 32
_ROUNDED_BYTES = 96
"""A block of activations in scratch: 32 int8 codes, their scale in 8 lanes, and the sums of their fours times -8."""


@inline
def _block_bytes(format: str) -> int:
    return 18 if format == "q4_0" else 34


def _reciprocal(scale: Vec) -> Vec:
    return select(scale.equals(0), 0.0, 1.0 / scale)


@inline
def _pack(format: str, block: Pointer, src: Pointer) -> None:
    x = src.load(_VALUES).to("float32")
    magnitude = abs(x).fold(maximum)
    if format == "q8_0":
        scale = magnitude / 127.0
        scaled = x * _reciprocal(scale)
        # Just under a half, so that 0.49999997 does not round up in the sum; exact halves still do.
        rounded = scaled + constant(0.49999997, "float32", _VALUES).intrinsic("copysign", scaled)
        (block + 2).write(select(abs(rounded) < 128.0, rounded, 0.0).to("int32").to("int8"))
    else:
        numbers = lane_numbers("int32").shuffle(range(_VALUES), lane_numbers("int32") + LANES)
        # A NaN is the largest, so that it reaches every value of the block through the scale.
        first = select(abs(x).equals(magnitude) | x.differs(x), numbers, _VALUES - 1).fold(minimum)
        scale = src[first].to("float32") / -8.0
        shifted = x * _reciprocal(scale) + 8.5
        low, high = select(shifted < 15.0, select(shifted > 0.0, shifted, 0.0), 15.0).to("int32").halves()
        (block + 2).write((low | high << 4).to("uint8"))
    block.viewed("float16")[0] = scale


def _nibbles(block: Pointer) -> Vec:
    """The 32 unsigned codes of a Q4_0 block."""
    words = (block + 2).viewed("uint64").read(2).shuffle([0, 1, 0, 1])
    shifts = constant(0, "uint64", 4).shuffle([0, 1, 4, 5], constant(4, "uint64", 4))
    return (words >> shifts).bitcast("uint8") & 15


@inline
def _unpack(format: str, dst: Pointer, block: Pointer) -> None:
    codes = (
        _nibbles(block).to("int32") - 8 if format == "q4_0" else (block + 2).viewed("int8").read(_VALUES).to("int32")
    )
    dst.store(codes.to("float32") * block.viewed("float16")[0])


def quantize(start: int, stop: int, scratch: Pointer, format: str, dst: Pointer, src: Pointer) -> None:
    """A work item is a block."""
    for block in range(start, stop):
        _pack(format, dst + block * _block_bytes(format), src + block * _VALUES)


def dequantize(start: int, stop: int, scratch: Pointer, format: str, dst: Pointer, src: Pointer) -> None:
    """A work item is a block."""
    for block in range(start, stop):
        _unpack(format, dst + block * _VALUES, src + block * _block_bytes(format))


@inline
def _round_activations(rounded: Pointer, src: Pointer) -> None:
    x = src.load(_VALUES).to("float32")
    # As integers, magnitudes keep their order and NaN is the largest.
    scale = abs(x).bitcast("int32").fold(larger).bitcast("float32") / 127.0
    # A NaN or an infinity reaches the result through the scale.
    scaled = x * _reciprocal(scale)
    codes = select(abs(scaled) < 128.0, scaled, 0.0).intrinsic("rint").to("int32").to("int8")
    rounded.write(codes)
    (rounded + 32).write(scale.splat(8))
    (rounded + 64).write(-byte_products(constant(8, "uint8", _VALUES), codes))


@inline
def _no_dots() -> Sums:
    return (constant(0, "float32", 8),) * 4


@inline
def _add_dots(
    format: str, totals: Sums, rounded: Pointer, rows: tuple[Pointer, ...], offset: int, halves: Pointer
) -> Any:
    codes, scale = rounded.viewed("int8").read(_VALUES), (rounded + 32).viewed("float32").read(8)
    results = []
    for row, total in zip(rows, totals, strict=True):
        block = row + offset
        (block + AHEAD_BYTES).prefetch()
        if format == "q4_0":
            products = byte_products(_nibbles(block), codes) + (rounded + 64).viewed("int32").read(8)
        else:
            weights = (block + 2).viewed("int8").read(_VALUES)
            products = byte_products(abs(weights).to("uint8"), times_sign(codes, weights))
        results.append(fma(products.to("float32"), halves[block.viewed("uint16")[0]] * scale, total))
    return tuple(results)


def dots(
    start: int,
    stop: int,
    scratch: Pointer,
    format: str,
    dst: Pointer,
    src: Pointer,
    weight: Pointer,
    halves: Pointer,
    length: int,
    m: int,
    n: int,
    k: int,
) -> None:
    """A work item is `length` rows of the weight, which go four at a time and are multiplied in int8 as they lie."""
    start, stop = start * length, min(stop * length, n)
    blocks, last, quarter = k // _VALUES, stop - 1, (stop - start + 3) // 4
    pitch = blocks * _block_bytes(format)
    start_streams(at_each(weight, four_apart(start, quarter, last), pitch))
    for block in range(m * blocks):
        _round_activations(scratch + block * _ROUNDED_BYTES, src + block * _VALUES)
    for j in range(start, start + quarter):
        js = four_apart(j, quarter, last)
        rows = at_each(weight, js, pitch)
        for i in range(m):
            totals, rounded = _no_dots(), scratch + i * blocks * _ROUNDED_BYTES
            for block in range(blocks):
                totals = _add_dots(
                    format, totals, rounded + block * _ROUNDED_BYTES, rows, block * _block_bytes(format), halves
                )
            store_sums(at_each(dst + i * n, js, 1), totals)


def tiled(
    start: int,
    stop: int,
    scratch: Pointer,
    format: str,
    dst: Pointer,
    src: Pointer,
    weight: Pointer,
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
    across = (m + width - 1) // width
    for item in range(start, stop):
        i, j = item // across * height, item % across * width
        rows, columns = min(height, n - i), min(width, m - j)
        pad_rows(packed, rows)
        for p in range(0, k, TILE_DEPTH):
            depth = min(TILE_DEPTH, k - p)
            for row in range(rows):
                blocks = weight + ((i + row) * k + p) // _VALUES * _block_bytes(format)
                for block in range(depth // _VALUES):
                    _unpack(format, packed + (row * LHS_PITCH + block * _VALUES), blocks + block * _block_bytes(format))
            multiply_tile(sums, packed, panel, src + (j * k + p), 1, k, rows, columns, depth, p == 0)
        copy_block(dst + (j * n + i), 1, n, sums, SUMS_PITCH, 1, rows, columns)
