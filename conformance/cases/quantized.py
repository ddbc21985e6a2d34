"""The block formats."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from xnpy.conformance import data
from xnpy.conformance.case import Buffer, Case, call, label, ordered, out, require, scenario
from xnpy.conformance.tolerance import narrow
from xnpy.core.backend import Backend
from xnpy.core.dtypes import FLOATS, Array, DType, float32, uint8
from xnpy.core.formats import BLOCK_FORMATS, QUANT_FORMATS, QuantFormat, packed_bytes

_PRODUCTS = (
    (0, 3, 32),
    (2, 3, 0),
    (1, 1, 32),
    (1, 67, 96),
    (1, 1536, 576),
    (3, 33, 1056),
    (9, 130, 64),
    (70, 193, 576),
    (2, 19, 8352),
    (1, 40, 4096),
    (8, 17, 160),
)


def _whole_blocks(format: QuantFormat, count: int) -> int:
    return count + -count % BLOCK_FORMATS[format].block_values


def _blocks(format: QuantFormat, count: int, scales: data.Data, shift: int = 0) -> Buffer:
    """Packed blocks with every code there is, and the given scales."""

    record = BLOCK_FORMATS[format]

    def draw(random: data.Random, dtype: DType, size: int) -> Array:
        blocks = random.integers(0, 256, (size // record.block_bytes, record.block_bytes), np.uint8)
        for offset in record.scale_offsets:
            drawn = scales.draw(random, DType.float16, len(blocks))
            blocks[:, offset : offset + 2] = drawn.astype("<f2").reshape(-1, 1).view(np.uint8)
        return blocks.ravel()

    return Buffer(uint8, packed_bytes(format, count), data.Data(f"{format} with scales {scales.label}", draw), shift)


_VALUES = {
    "typical": data.TYPICAL,
    "small": data.normal(1e-4),
    "zeros": data.values(0.0),
    # Peaks of both signs in one block, and values that land on half a step.
    "ties": data.integers(-16, 16),
    "half-steps": data.computed("127, then halves", lambda i: np.where(i % 32 == 0, 127, i % 61 - 30.5)),
}


def _on_the_steps(random: data.Random, dtype: DType, count: int) -> Array:
    """Values a hair short of an int8 step. Rounding moves them too little to hide a lost term or a truncation."""
    codes = random.integers(-127, 128, (count // 32, 32)) * (1 - 2.0**-13)
    codes[np.arange(len(codes)), random.integers(0, 32, len(codes))] = 127
    return np.ravel(codes * 2.0 ** random.integers(-7, -4, (len(codes), 1)))


def _exact_product(format: QuantFormat, dtype: DType, m: int, n: int, k: int) -> Case:
    k = _whole_blocks(format, k)
    x = Buffer(dtype, m * k, data.Data("nearly whole int8 steps", _on_the_steps))
    buffers = out(dtype, m * n), x, _blocks(format, n * k, data.normal(0.01))
    return call(
        "quantized_gemm", dtype, label(format, "whole-steps", (m, n, k)), *buffers, format=format, m=m, n=n, k=k
    )


def _keeps_what_is_not_finite(backend: Backend[Any], dtype: DType, random: data.Random) -> None:
    """The codes of such a block are unspecified, so its scale must show it."""
    values = random.normal(0, 2, (4, 32, 32))
    for blocks, value in zip(values, (np.nan, np.inf, -np.inf), strict=False):
        np.fill_diagonal(blocks, value)
    src = backend.from_numpy(narrow(values, dtype))
    for format in QUANT_FORMATS:
        dst = backend.alloc_uninit(uint8, count=packed_bytes(format, values.size))
        backend.quantize(dst, src, format=format, count=values.size)
        scales = backend.to_numpy(dst).reshape(4, 32, -1)[..., :2].copy().view("<f2")
        require(np.isnan(scales[0]).all(), f"a {format} block with a NaN has a scale that is a number")
        require(not np.isfinite(scales[1:3]).any(), f"a {format} block with an infinity has a finite scale")
        require(np.isfinite(scales[3]).all(), f"a {format} block of finite values has a scale that is not finite")


def cases() -> Iterator[Case]:
    for dtype in ordered(FLOATS):
        yield scenario("quantize", dtype, _keeps_what_is_not_finite)
    for format in QUANT_FORMATS:
        block = BLOCK_FORMATS[format].block_values
        yield _exact_product(format, float32, 1, 70_001, 32)
        for dtype in ordered(FLOATS):
            sized = [("typical", count) for count in (0, block, block * 2049)]
            for turn, (name, count) in enumerate([*((name, block * 65) for name in _VALUES), *sized]):
                buffers = (
                    out(uint8, packed_bytes(format, count) + 1, turn % 2),
                    Buffer(dtype, count, _VALUES[name], turn % 3),
                )
                yield call("quantize", dtype, label(format, name, count=count), *buffers, format=format, count=count)
            for turn, count in enumerate((0, block, block * 65, block * 4097)):
                buffers = out(dtype, count + 1, turn // 2), _blocks(format, count, data.MIXED, turn % 2)
                yield call("dequantize", dtype, label(format, count=count), *buffers, format=format, count=count)
            for turn, (m, n, depth) in enumerate(_PRODUCTS):
                k = _whole_blocks(format, depth)
                x = Buffer(dtype, m * k, data.sprinkled(data.TYPICAL, 0.3, 0.0), turn % 2)
                weight = _blocks(format, n * k, data.normal(0.01), turn % 4)
                yield call(
                    "quantized_gemm",
                    dtype,
                    label(format, (m, n, k)),
                    out(dtype, m * n),
                    x,
                    weight,
                    format=format,
                    m=m,
                    n=n,
                    k=k,
                )
            for sizes in ((1, 35, 4128), (3, 33, 1056), (40, 35, 1056)):
                yield _exact_product(format, dtype, *sizes)
            for name, values in (
                ("zeros", data.values(0.0)),
                ("nan", data.computed("a NaN among ones", lambda i: np.where(i == 70, np.nan, 1.0))),
            ):
                operands = Buffer(dtype, 2 * 2 * block, values), _blocks(format, 5 * 2 * block, data.normal(0.01))
                yield call(
                    "quantized_gemm",
                    dtype,
                    label(format, name),
                    out(dtype, 10),
                    *operands,
                    format=format,
                    m=2,
                    n=5,
                    k=2 * block,
                )
