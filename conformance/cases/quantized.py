"""The block formats."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from xnpy.conformance import data
from xnpy.conformance.case import Buffer, Call, Case, call, label, ordered, out, require, scenario
from xnpy.conformance.tolerance import narrow
from xnpy.core.backend import Backend
from xnpy.core.dtypes import FLOATS, Array, DType, bfloat16, float16, float32, uint8
from xnpy.core.formats import BLOCK_FORMATS, PACKABLE_FORMATS, QUANT_FORMATS, QuantFormat, packed_bytes

_PRODUCTS = (
    (0, 3, 32), (2, 3, 0), (1, 1, 32), (1, 67, 96), (1, 1536, 576), (3, 33, 1056), (9, 130, 64), (70, 193, 576),
    (2, 19, 8352), (1, 40, 4096), (8, 17, 160),
)  # fmt: skip

_ALIGNED = ((1, 131, 2304), (2, 37, 512), (7, 67, 1024), (16, 35, 2048), (24, 131, 512), (64, 67, 768), (256, 37, 512))
"""(m, n, k) for each range of rows that backends tend to have a kernel for, laid out as in a real model."""

_RAGGED = ((1, 67, 1), (1, 19, 33), (5, 33, 3), (11, 131, 1), (13, 7, 33), (29, 37, 5), (47, 41, 1), (263, 67, 3))
"""(m, n, blocks in a row) for the same ranges, with operands at odd addresses."""

_SMALL_SCALES = data.normal(0.01)


def _whole_blocks(format: QuantFormat, count: int) -> int:
    return count + -count % BLOCK_FORMATS[format].block_values


def packed_blocks(format: QuantFormat, count: int, scales: data.Data, shift: int = 0) -> Buffer:
    return Buffer(uint8, packed_bytes(format, count), data.blocks(format, scales), shift)


_VALUES = {
    "typical": data.TYPICAL,
    "small": data.normal(1e-4),
    "zeros": data.values(0.0),
    # Peaks of both signs in one block, and values that land on half a step.
    "ties": data.integers(-16, 16),
    "half-steps": data.computed("127, then halves", lambda i: np.where(i % 32 == 0, 127, i % 61 - 30.5)),
}


def _on_the_steps(k: int) -> data.Data:
    """Values just short of whole int8 steps. Rounding barely moves them, so the tolerance cannot hide a lost term."""
    blocks_with_one_step = 1 if k % 256 else 8

    def draw(random: data.Random, dtype: DType, count: int) -> Array:
        codes = random.integers(-127, 128, (count // 32, 32)) * (1 - 2.0**-13)
        codes[np.arange(len(codes)), random.integers(0, 32, len(codes))] = 127
        steps = 2.0 ** random.integers(-7, -4, (len(codes) // blocks_with_one_step, 1))
        return np.ravel(codes * steps.repeat(blocks_with_one_step, axis=0))

    return data.Data("nearly whole int8 steps", draw)


def packed_product(
    format: QuantFormat,
    dtype: DType,
    name: str,
    sizes: tuple[int, int, int],
    values: data.Data | None = None,
    *,
    scales: data.Data = _SMALL_SCALES,
    shifts: tuple[int, int] = (0, 0),
) -> Call:
    """k is rounded up to whole blocks, and the sizes fill the name's {}. By default the values lie on int8 steps."""
    m, n, k = sizes[0], sizes[1], _whole_blocks(format, sizes[2])
    operands = (
        Buffer(dtype, m * k, values or _on_the_steps(k), shifts[0]),
        packed_blocks(format, n * k, scales, shifts[1]),
    )
    name = name.format(label((m, n, k)))
    return call(
        "quantized_gemm", dtype, label(format, name), out(dtype, m * n), *operands, format=format, m=m, n=n, k=k
    )


def _keeps_what_is_not_finite(backend: Backend[Any], dtype: DType, random: data.Random) -> None:
    """A block with a NaN or an infinity has unspecified codes, so its scale must show that it is not finite."""
    values = random.normal(0, 2, (4, 32, 32))
    for blocks, value in zip(values, (np.nan, np.inf, -np.inf), strict=False):
        np.fill_diagonal(blocks, value)
    src = backend.from_numpy(narrow(values, dtype))
    for format in PACKABLE_FORMATS:
        dst = backend.alloc_uninit(uint8, count=packed_bytes(format, values.size))
        backend.quantize(dst, src, format=format, count=values.size)
        blocks = backend.to_numpy(dst).reshape(4, 32, -1)
        if format == "mxfp4":
            is_infinite = (blocks == [255, *[0x77] * 16]).all(axis=2)
            require(is_infinite[:3].all(), "an mxfp4 block with a NaN or an infinity is not all infinities")
            require(not is_infinite[3].any(), "an mxfp4 block of finite values is infinite")
            continue
        scales = blocks[..., :2].copy().view("<f2")
        require(np.isnan(scales[0]).all(), f"a {format} block with a NaN has a scale that is a number")
        require(not np.isfinite(scales[1:3]).any(), f"a {format} block with an infinity has a finite scale")
        require(np.isfinite(scales[3]).all(), f"a {format} block of finite values has a scale that is not finite")


def _packing(format: QuantFormat, dtype: DType) -> Iterator[Case]:
    sized = [("typical", count) for count in (0, 32, 32 * 2049)]
    for turn, (name, count) in enumerate([*((name, 32 * 65) for name in _VALUES), *sized]):
        buffers = out(uint8, packed_bytes(format, count) + 1, turn % 2), Buffer(dtype, count, _VALUES[name], turn % 3)
        yield call("quantize", dtype, label(format, name, count=count), *buffers, format=format, count=count)


def _unpacking(format: QuantFormat, dtype: DType) -> Iterator[Case]:
    block = BLOCK_FORMATS[format].block_values
    for turn, count in enumerate((0, block, block * 65, block + 2**17)):
        buffers = out(dtype, count + 1, turn // 2), packed_blocks(format, count, data.MIXED, turn % 2)
        yield call("dequantize", dtype, label(format, count=count), *buffers, format=format, count=count)
    if format == "mxfp4":
        count, scales = block * 256, data.computed("2**-128 to 2**127", lambda i: 2.0 ** (i - 128))
        buffers = out(dtype, count), packed_blocks(format, count, scales)
        yield call("dequantize", dtype, label(format, "every-exponent"), *buffers, format=format, count=count)


def _odd_values(format: QuantFormat, dtype: DType) -> Iterator[Case]:
    sizes = 2, 5, 2 * BLOCK_FORMATS[format].block_values
    yield packed_product(format, dtype, "zeros", sizes, data.values(0.0))
    yield packed_product(
        format, dtype, "nan", sizes, data.computed("a NaN among ones", lambda i: np.where(i == 70, np.nan, 1.0))
    )


def _row_ranges(format: QuantFormat, dtype: DType) -> Iterator[Case]:
    for sizes in _ALIGNED:
        yield packed_product(format, dtype, "aligned,{}", sizes)
    for turn, (m, n, blocks) in enumerate(_RAGGED):
        sizes = m, n, blocks * BLOCK_FORMATS[format].block_values
        yield packed_product(format, dtype, "ragged,{}", sizes, shifts=(turn % 2, 1 + turn % 3))
    # `_on_the_steps` gives eight neighbouring blocks the same step. Here each block has its own.
    swelling = data.Data("uneven blocks", lambda random, _, count: random.normal(0, 1 + np.arange(count) // 32 % 7))
    for m in (1, 6, 40):
        yield packed_product(format, dtype, "uneven,{}", (m, 35, 512), swelling)
    yield packed_product(format, dtype, "long,{}", (3, 19, 14336))


def _tile_loops(format: QuantFormat, dtype: DType) -> Iterator[Case]:
    """More sizes for the loops that all formats share."""
    for turn, sizes in enumerate(_PRODUCTS):
        yield packed_product(
            format, dtype, "{}", sizes, data.sprinkled(data.TYPICAL, 0.3, 0.0), shifts=(turn % 2, turn % 4)
        )
    for sizes in ((1, 35, 4128), (3, 33, 1056), (40, 35, 1056)):
        yield packed_product(format, dtype, "whole-steps,{}", sizes)
    # A half type holds these weights exactly, so rounding them cannot hide a sum that is kept in that type.
    for sizes in ((2, 67, 4128), (40, 35, 4128), (40, 67, 4128)):
        yield packed_product(format, dtype, "whole-weights,{}", sizes, scales=data.values(2.0**-7, -(2.0**-6), 2.0**-8))
    if dtype is float32:
        yield packed_product(format, dtype, "whole-steps,{}", (1, 70_001, 32))


def cases() -> Iterator[Case]:
    for dtype in ordered(FLOATS):
        yield scenario("quantize", dtype, _keeps_what_is_not_finite)
        for turn, format in enumerate(QUANT_FORMATS):
            if format in PACKABLE_FORMATS:
                yield from _packing(format, dtype)
            yield from _unpacking(format, dtype)
            if format in ("q4_0", "q8_0"):
                yield from _tile_loops(format, dtype)
            yield from _odd_values(format, dtype)
            # Each format, dtype and range of rows may be a kernel to compile, so the half types take turns.
            if dtype in (float32, (bfloat16, float16)[turn % 2]) or (dtype.is_half and format in ("q4_0", "q4_k")):
                yield from _row_ranges(format, dtype)
            elif dtype.is_half:
                yield from (packed_product(format, dtype, "aligned,{}", (m, 35, 512)) for m in (1, 40))
                yield packed_product(format, dtype, "aligned,{}", (40, 67, 512))
    # Prompts with enough results to fill a GPU with tiles.
    yield packed_product("q4_1", bfloat16, "prompt,{}", (125, 10_701, 256))
    yield packed_product("q4_k", float16, "prompt,{}", (250, 13_002, 256))
    # Rows too long for a backend to keep a few of them, rounded, in its working memory, and rows that just fill 2 MiB.
    yield from (packed_product("q8_0", float32, "longest,{}", (8, 2, k)) for k in (262_144, 190_624))
