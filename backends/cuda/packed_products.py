"""Choosing the kernel, and its grid, for a product that reads a packed weight as it lies."""

import functools
import math
from collections.abc import Callable
from typing import Final, NamedTuple

from xnpy.backends.bits import NAMES
from xnpy.backends.cuda.arguments import Struct
from xnpy.backends.cuda.declarations import constant
from xnpy.backends.cuda.device import Device
from xnpy.backends.cuda.launch import FLOATS, PACK_BYTES, Instance, Template, each, grid_for, grid_of
from xnpy.backends.cuda.stream import Grid, Stream
from xnpy.core.dtypes import DType
from xnpy.core.formats import BLOCK_FORMATS, QUANT_FORMATS, QuantFormat, packed_bytes
from xnpy.core.layout import CACHE_SIZE

_SLAB: Final = constant("slabs.cuh", "SLAB")
_ROUNDED_SLAB_BYTES: Final = constant("rounding.cuh", "ROUNDED_BYTES")
_HALF_ROWS: Final = constant("quantized_half.cu", "HALF_ROWS")


def _alignments(format: QuantFormat) -> tuple[int, int]:
    """Where a slab may start, if rows are whole slabs and if they are any number of blocks."""
    return math.gcd(packed_bytes(format, _SLAB), PACK_BYTES), math.gcd(BLOCK_FORMATS[format].block_bytes, PACK_BYTES)


def _row_pitch(format: QuantFormat, alignment: int) -> int:
    """`Slabs::PITCH`"""
    return (-(-(packed_bytes(format, _SLAB) + PACK_BYTES - alignment) // PACK_BYTES) | 1) * PACK_BYTES


def _stages(format: QuantFormat, alignment: int, tokens: int) -> int:
    return max((9600 if tokens < 8 else 0) // (16 * _row_pitch(format, alignment)), 2)


_PLACED: Final = [(format, alignment) for format in QUANT_FORMATS for alignment in sorted({*_alignments(format)})]
_ROUND: Final = Template("quantized_int8.cu", "round_activations", each((32, 256), FLOATS))
_INT8: Final = Template(
    "quantized_int8.cu",
    "int8_product",
    [(*placed, _stages(*placed, tokens), tokens) for placed in _PLACED for tokens in (4, 8, 16, 32)],
    scope="Format",
    shared_varies=True,
)
_TILE: Final = Template("quantized_half.cu", "tile_activations", [("uint16",)])
_HALF: Final = Template(
    "quantized_half.cu", "half_product", each(_PLACED, ("float16", "bfloat16"), (128, 256)), scope="Format"
)


_ONE: Final = Template("quantized_int8.cu", "one_token", each(QUANT_FORMATS), scope="Format", shared_varies=True)
_STREAM: Final = Struct("quantized_int8.cu", "Stream")


class Product(NamedTuple):
    """`arrange` prepares the activations in scratch memory, if `multiply` wants that."""

    multiply: Callable[..., None]
    arrange: Callable[..., None]
    scratch_bytes: int
    needs_aligned_weight: bool = False


def _bound(template: Template, instance: Instance, grid: Grid, **sizes: int) -> Callable[..., None]:
    def launch(stream: Stream, **rest: int) -> None:
        template.launch(stream, instance, grid, **sizes, **rest)

    return launch


def in_int8(device, format, alignment, dtype, m, n, k, tokens, stages=0, tag=(), most=16, slots=1, height=0):
    slabs, tiles, strips = -(-k // _SLAB), -(-m // tokens), -(-n // 16)
    stages = stages or _stages(format, alignment, tokens)
    warp_bytes = stages * 16 * _row_pitch(format, alignment)
    height = height or -(-strips // max(slots * device.processors // tiles, 1))
    if height > most:
        height = -(-height // -(-height // most))

    def shared(width: int) -> int:
        rounded = slabs * (m + (m == 3)) if tokens < 8 else 2 * width * tokens
        return height * width * warp_bytes + rounded * _ROUNDED_SLAB_BYTES

    while shared(1) > device.shared_memory - 1024:
        height = -(-height // 2)
    widths = [each for each in range(1, min(most // height, slabs) + 1) if shared(each) <= device.shared_memory - 1024]
    width = min(widths, key=lambda each: (-(-height * each // 4) + 1.5) * -(-slabs // each))
    grid = grid_of(tiles * -(-strips // height), 32 * height, width, shared=shared(width))
    return Product(
        _bound(_INT8, (format, alignment, stages, tokens, *tag), grid, m=m, n=n, k=k, precision=dtype.precision),
        _bound(
            _ROUND,
            (BLOCK_FORMATS[format].block_values, NAMES[dtype]),
            grid_for(tiles * tokens * slabs * 32),
            m=m,
            k=k,
            tile_tokens=tokens,
        ),
        0 if tokens < 8 else tiles * tokens * slabs * _ROUNDED_SLAB_BYTES,
    )


def one_token(device, format, dtype, n, k, tag=(), threads=256, early=1, late=2, room=220_000, blocks=0):
    row_quads = -(-k // 1024)
    rows = -(-n // (blocks or device.processors))
    chunk_rows = min(threads // 4 // row_quads, rows)
    stage_bytes = chunk_rows * packed_bytes(format, k) + 32 + 127 & -128
    rest = k // _SLAB * _ROUNDED_SLAB_BYTES + (rows + chunk_rows) * row_quads * 4
    stages = min((room - rest) // stage_bytes, 16)
    plan = _STREAM.of(row_quads=row_quads, chunk_rows=chunk_rows, stages=stages, stage_bytes=stage_bytes, early_window=min(early, stages), late_window=min(late, stages), rows_each=rows)
    grid = grid_of(-(-n // rows), threads + 32, shared=stages * stage_bytes + rest)
    return Product(_bound(_ONE, (format, *tag), grid, n=n, k=k, precision=dtype.precision, plan=plan), None, 0)


def in_half(device, format, alignment, dtype, m, n, k, tokens, tag=()):
    tiles, padded = -(-m // tokens), k + -k % _SLAB
    shared = 2 * _HALF_ROWS * _row_pitch(format, alignment) + 1024 + 256 * _SLAB * 2
    grid = grid_of(tiles * -(-n // _HALF_ROWS), 32, _HALF_ROWS // 16, shared=shared)
    return Product(
        _bound(_HALF, (format, alignment, NAMES[dtype], tokens, *tag), grid, m=m, n=n, k=k),
        _bound(_TILE, ("uint16",), grid_for(tiles * tokens * padded // 16), m=m, k=k, tile_tokens=tokens),
        tiles * tokens * padded * 2,
    )


@functools.lru_cache(maxsize=CACHE_SIZE)
def choose(device: Device, format: QuantFormat, dtype: DType, skew: int, m: int, n: int, k: int) -> Product | None:
    """For a weight that starts `skew` bytes into a pack. None if it is better unpacked for cuBLAS."""
    best, least = _alignments(format)
    is_misaligned = skew % least > 0
    alignment = least if k % _SLAB or skew % best else best
    if dtype.is_half and m > 64:
        product = in_half(device, format, alignment, dtype, m, n, k, 128 if m <= 128 else 256)
    else:
        tokens = 4 if m <= 4 and m * k <= 32768 else 8 if m <= 8 else 16 if m <= 16 else 32
        product = in_int8(device, format, alignment, dtype, m, n, k, tokens)
    return product._replace(needs_aligned_weight=is_misaligned)
