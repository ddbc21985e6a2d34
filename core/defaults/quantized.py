"""The quantized ops, for any format that has an unpacker."""

import numpy as np

from xnpy.core.defaults.packers import PACKERS
from xnpy.core.defaults.through_host import fetch, warn_once
from xnpy.core.defaults.unpackers import UNPACKERS
from xnpy.core.defaults.view import View, pieces
from xnpy.core.dtypes import float32
from xnpy.core.formats import BLOCK_FORMATS, QuantFormat, packed_bytes
from xnpy.core.storage import AnyBackend, Storage


def quantize(backend: AnyBackend, dst: Storage, src: Storage, format: QuantFormat, count: int) -> None:
    warn_once(backend, "quantize")
    block_values, pack = BLOCK_FORMATS[format].block_values, PACKERS[format]
    with np.errstate(all="ignore"):
        x = fetch(backend, src, count // block_values, block_values).astype(np.float32, copy=False)
        # MXFP4's packer tries 16 codes for each value.
        packed = [pack(x[start : start + size]) for start, size in pieces(len(x), 16 * block_values)]
    backend.upload(dst, np.concatenate(packed))


def dequantize(backend: AnyBackend, dst: Storage, src: Storage, format: QuantFormat, count: int) -> None:
    record, unpack = BLOCK_FORMATS[format], UNPACKERS[format]
    total = count // record.block_values
    values = View.dense(backend, dst, total, record.block_values)
    blocks = View.dense(backend, src, total, record.block_bytes)
    for start, size in pieces(total, record.block_values):
        values.narrow(0, start, size).assign(unpack(blocks.narrow(0, start, size)))


def quantized_gemm(
    backend: AnyBackend, dst: Storage, src: Storage, weight: Storage, format: QuantFormat, m: int, n: int, k: int
) -> None:
    x, result = View.dense(backend, src, 1, m, k).widened(), View.dense(backend, dst, 1, m, n)
    packed = View.dense(backend, weight, n, packed_bytes(format, k))
    for start, rows in pieces(n, k):
        panel = x.new((1, rows, k), float32)
        backend.dequantize(
            panel.storage, packed.narrow(0, start, rows).contiguous().storage, format=format, count=rows * k
        )
        result.narrow(2, start, rows).assign(x @ panel.astype(x.dtype).permute(0, 2, 1))
