"""Choosing the kernel, and its grid, for a product that reads a packed weight as it lies."""

import functools
import math
from collections.abc import Callable
from typing import Final, NamedTuple

from xnpy.backends.bits import NAMES
from xnpy.backends.cuda.declarations import constant
from xnpy.backends.cuda.device import Device
from xnpy.backends.cuda.launch import FLOATS, PACK_BYTES, Instance, Template, each, grid_for, grid_of
from xnpy.backends.cuda.stream import Grid, Stream
from xnpy.core.dtypes import DType
from xnpy.core.formats import BLOCK_FORMATS, QUANT_FORMATS, QuantFormat, packed_bytes
from xnpy.core.layout import CACHE_SIZE

_SLAB: Final = constant("slabs.cuh", "SLAB")
_ROUNDED_SLAB_BYTES: Final = constant("rounding.cuh", "PIECE_BYTES") * constant("rounding.cuh", "SLAB_PIECES")
_HALF_ROWS: Final = constant("quantized_half.cu", "HALF_ROWS")


def _alignments(format: QuantFormat) -> tuple[int, int]:
    """Where a slab may start, if rows are whole slabs and if they are any number of blocks."""
    return math.gcd(packed_bytes(format, _SLAB), PACK_BYTES), math.gcd(BLOCK_FORMATS[format].block_bytes, PACK_BYTES)


def _for_every_format(*choices: tuple[str | int, ...]) -> list[Instance]:
    return [rest for format in QUANT_FORMATS for rest in each([format], sorted({*_alignments(format)}), *choices)]


_ROUND: Final = Template("quantized_int8.cu", "round_activations", each(FLOATS))
_INT8: Final = Template(
    "quantized_int8.cu", "int8_product", _for_every_format((32,), (4, 8, 16, 32)), scope="Format", shared_varies=True
)
_TILE: Final = Template("quantized_half.cu", "tile_activations", [("uint16",)])
_HALF: Final = Template(
    "quantized_half.cu", "half_product", _for_every_format(("float16", "bfloat16"), (64, 128, 256)), scope="Format"
)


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


def _row_pitch(format: QuantFormat, alignment: int) -> int:
    """`Slabs::PITCH`"""
    return (-(-(packed_bytes(format, _SLAB) + PACK_BYTES - alignment) // PACK_BYTES) | 1) * PACK_BYTES


def in_int8(device, format, alignment, dtype, m, n, k, tokens, warps, rows=32, stages=2, tag=(), slots=0):
    slabs, tiles = -(-k // _SLAB), -(-m // tokens)
    rounded = slabs * _ROUNDED_SLAB_BYTES
    own = m * rounded if tokens < 8 else 0
    warp_bytes = stages * rows * _row_pitch(format, alignment)
    warps = min(warps, slabs, (device.shared_memory - own) // warp_bytes)
    warps = -(-slabs // -(-slabs // warps))
    grid = grid_of(tiles * -(-n // rows), 32, warps, shared=max(warps * warp_bytes + own, 228 * 1024 // (slots + 1) if slots else 0))
    return Product(
        _bound(_INT8, (format, alignment, rows, tokens, *tag), grid, m=m, n=n, k=k, precision=dtype.precision),
        _bound(
            _ROUND,
            (NAMES[dtype],),
            grid_for(tiles * tokens * slabs * 32),
            m=m,
            k=k,
            block_values=BLOCK_FORMATS[format].block_values,
            tile_tokens=tokens,
        ),
        0 if own else tiles * tokens * rounded,
    )


def in_half(device, format, alignment, dtype, m, n, k, tokens, tag=()):
    tiles, padded = -(-m // tokens), k + -k % _SLAB
    shared = 2 * _HALF_ROWS * _row_pitch(format, alignment) + 1024 + max(tokens, 128) * _SLAB * 2
    if tiles * -(-n // _HALF_ROWS) <= device.processors:
        shared = max(shared, device.shared_memory // 2 + 1024)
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
    alignment = least if math.gcd(0 if is_misaligned else skew, packed_bytes(format, k)) % best else best
    if dtype.is_half and m > 32:
        product = in_half(device, format, alignment, dtype, m, n, k, 64 if m <= 64 else 128 if m <= 128 else 256)
    else:
        tokens = 4 if m <= 2 and m * k <= 32768 else 8 if m <= 8 else 16 if m <= 16 else 32
        blocks = -(-m // tokens) * -(-n // 32)
        most = 12 if tokens > 16 else 16
        product = in_int8(device, format, alignment, dtype, m, n, k, tokens, max(most // -(-blocks // device.processors), 2))
    return product._replace(needs_aligned_weight=is_misaligned)
