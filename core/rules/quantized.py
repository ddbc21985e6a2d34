"""The quantized ops."""

from xnpy.core.dtypes import FLOATS, uint8
from xnpy.core.errors import ArgumentError, needs
from xnpy.core.formats import BLOCK_FORMATS, PACKABLE_FORMATS, QuantFormat, packed_bytes
from xnpy.core.layout import dense
from xnpy.core.op import Op
from xnpy.core.rules.checks import separate, target
from xnpy.core.storage import AnyBackend, Storage


def _check_whole_blocks(op: str, format: QuantFormat, name: str, count: int) -> None:
    if count % (block_values := BLOCK_FORMATS[format].block_values):
        raise ArgumentError(needs(op, name, f"a multiple of {block_values}", count))


def check_packable(op: str, format: QuantFormat) -> None:
    if format not in PACKABLE_FORMATS:
        wanted = needs(op, "format", f"one of {', '.join(PACKABLE_FORMATS)}", repr(format))
        raise ArgumentError(f"{wanted}. For GGUF's other formats, run llama.cpp's llama-quantize and load its file")


def _quantize(op: str, backend: AnyBackend, dst: Storage, src: Storage, format: QuantFormat, count: int) -> bool:
    check_packable(op, format)
    _check_whole_blocks(op, format, "count", count)
    target(op, "dst", backend, dst, (uint8,), packed_bytes(format, count))
    separate(op, "src", backend, src, FLOATS, count, dst, packed_bytes(format, count))
    return count > 0


def _dequantize(op: str, backend: AnyBackend, dst: Storage, src: Storage, format: QuantFormat, count: int) -> bool:
    _check_whole_blocks(op, format, "count", count)
    target(op, "dst", backend, dst, FLOATS, count)
    separate(op, "src", backend, src, (uint8,), packed_bytes(format, count), dst, count)
    return count > 0


def _quantized_gemm(
    op: str,
    backend: AnyBackend,
    dst: Storage,
    src: Storage,
    weight: Storage,
    format: QuantFormat,
    m: int,
    n: int,
    k: int,
) -> bool:
    _check_whole_blocks(op, format, "k", k)
    separate(op, "src", backend, src, (target(op, "dst", backend, dst, FLOATS, m * n),), m * k, dst, m * n)
    separate(op, "weight", backend, weight, (uint8,), packed_bytes(format, n * k), dst, m * n)
    if not k:
        backend.fill(dst, value=0, count=m * n)
    return m * n * k > 0


_BY_FORMAT = {"format": "quantized_formats"}

OPS = (
    Op(
        "quantize",
        _quantize,
        lambda format, count: [dense((packed_bytes(format, count),)), dense((count,))],
        declared_in=_BY_FORMAT,
        runs_on_host=True,
    ),
    Op(
        "dequantize",
        _dequantize,
        lambda format, count: [dense((count,)), dense((packed_bytes(format, count),))],
        declared_in=_BY_FORMAT,
    ),
    Op(
        "quantized_gemm",
        _quantized_gemm,
        lambda format, m, n, k: [dense((m, n)), dense((m, k)), dense((n, packed_bytes(format, k)))],
        declared_in=_BY_FORMAT,
    ),
)
