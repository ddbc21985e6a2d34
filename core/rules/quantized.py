"""Rules for the quantized ops. A format that the backend does not declare goes to the default."""

from typing import Any

from xnpy.core.defaults import quantized as default
from xnpy.core.dtypes import FLOATS, uint8
from xnpy.core.errors import ArgumentError, needs
from xnpy.core.formats import BLOCK_FORMATS, QUANT_FORMATS, QuantFormat, packed_bytes
from xnpy.core.rules.checks import AnyBackend, Method, Rule, one_of, separate, target
from xnpy.core.scalars import as_size
from xnpy.core.storage import Storage


def _whole_blocks(op: str, format: QuantFormat, name: str, count: int) -> int:
    one_of(op, "format", format, QUANT_FORMATS)
    count = as_size(op, name, count)
    if count % (block_values := BLOCK_FORMATS[format].block_values):
        raise ArgumentError(needs(op, name, f"a multiple of {block_values}", count))
    return count


def _for_declared_formats(own: Method, otherwise: Method) -> Method:
    def run(backend: AnyBackend, /, *buffers: Storage, **options: Any) -> None:
        (own if options["format"] in backend.quantized_formats else otherwise)(backend, *buffers, **options)

    return run


def quantize(own: Method) -> Method:
    run = _for_declared_formats(own, default.quantize)

    def checked(backend: AnyBackend, dst: Storage, src: Storage, /, *, format: QuantFormat, count: int) -> None:
        count = _whole_blocks("quantize", format, "count", count)
        target("quantize", "dst", backend, dst, (uint8,), packed_bytes(format, count))
        separate("quantize", "src", backend, src, FLOATS, count, dst, packed_bytes(format, count))
        if count:
            run(backend, dst, src, format=format, count=count)

    return checked


def dequantize(own: Method) -> Method:
    run = _for_declared_formats(own, default.dequantize)

    def checked(backend: AnyBackend, dst: Storage, src: Storage, /, *, format: QuantFormat, count: int) -> None:
        count = _whole_blocks("dequantize", format, "count", count)
        target("dequantize", "dst", backend, dst, FLOATS, count)
        separate("dequantize", "src", backend, src, (uint8,), packed_bytes(format, count), dst, count)
        if count:
            run(backend, dst, src, format=format, count=count)

    return checked


def quantized_gemm(own: Method) -> Method:
    run = _for_declared_formats(own, default.quantized_gemm)

    def checked(
        backend: AnyBackend,
        dst: Storage,
        src: Storage,
        weight: Storage,
        /,
        *,
        format: QuantFormat,
        m: int,
        n: int,
        k: int,
    ) -> None:
        op = "quantized_gemm"
        m, n, k = as_size(op, "m", m), as_size(op, "n", n), _whole_blocks(op, format, "k", k)
        separate(op, "src", backend, src, (target(op, "dst", backend, dst, FLOATS, m * n),), m * k, dst, m * n)
        separate(op, "weight", backend, weight, (uint8,), packed_bytes(format, n * k), dst, m * n)
        if m * n * k:
            run(backend, dst, src, weight, format=format, m=m, n=n, k=k)
        else:
            backend.fill(dst, value=0, count=m * n)

    return checked


RULES: dict[str, Rule] = {"quantize": quantize, "dequantize": dequantize, "quantized_gemm": quantized_gemm}
