"""The block formats: packing, unpacking, and products with packed weights."""

from typing import Final

from typing_extensions import override

from xnpy.backends.bits import NAMES
from xnpy.backends.cuda import packed_products
from xnpy.backends.cuda.arguments import Slots
from xnpy.backends.cuda.gemm import multiply
from xnpy.backends.cuda.launch import FLOATS, PACK_BYTES, Template, each, grid_for
from xnpy.backends.cuda.memory import CudaOps, CudaStorage
from xnpy.backends.cuda.packed_products import BLOCK_ALIGNMENTS, Product, no_experts
from xnpy.core.defaults.view import View
from xnpy.core.dtypes import uint8
from xnpy.core.formats import PACKABLE_FORMATS, QUANT_FORMATS, QuantFormat, packed_bytes

_QUANTIZE: Final = Template("quantized.cu", "quantize", each(PACKABLE_FORMATS, FLOATS), scope="Format")
_DEQUANTIZE: Final = Template("quantized.cu", "dequantize", each(QUANT_FORMATS, FLOATS), scope="Format")

_LEAST_PANEL, _LARGEST_PANEL = 1 << 23, 1 << 25
"""The elements that are unpacked for cuBLAS at a time: as many as the activations have, within these bounds."""


def multiply_packed(
    backend: CudaOps, product: Product, dst: CudaStorage, src: View, weight: int, is_settled: bool, experts: Slots
) -> None:
    """src is dense, and `weight` is an address."""
    stream, (template, instance, grid, plan, m, arrangement) = backend._stream, product
    rows = (src.copy() if src.storage.byte_offset % PACK_BYTES else src).storage
    if arrangement:
        tiles = backend.alloc_uninit(uint8, count=arrangement.scratch_bytes)
        arrangement.template.launch(
            stream,
            arrangement.instance,
            arrangement.grid,
            dst=tiles.byte_offset,
            src=rows.byte_offset,
            m=m,
            k=src.shape[-1],
            tile_tokens=arrangement.tile_tokens,
            experts=experts,
        )
        rows = tiles
    template.launch(
        stream,
        instance,
        grid,
        dst=dst.byte_offset,
        src=rows.byte_offset,
        weight=weight,
        is_settled=is_settled,
        plan=plan(experts),
    )


class QuantizedOps(CudaOps):
    @override
    def quantize(self, dst: CudaStorage, src: CudaStorage, /, *, format: QuantFormat, count: int) -> None:
        _QUANTIZE.launch(
            self._stream,
            (format, NAMES[src.dtype]),
            grid_for(count),
            dst=dst.byte_offset,
            src=src.byte_offset,
            count=count,
        )

    @override
    def dequantize(self, dst: CudaStorage, src: CudaStorage, /, *, format: QuantFormat, count: int) -> None:
        if src.byte_offset % BLOCK_ALIGNMENTS[format]:
            src = self._copy_of(src, packed_bytes(format, count))
        grid = grid_for(count * dst.dtype.itemsize // PACK_BYTES)
        _DEQUANTIZE.launch(
            self._stream, (format, NAMES[dst.dtype]), grid, dst=dst.byte_offset, src=src.byte_offset, count=count
        )

    @override
    def quantized_gemm(
        self, dst: CudaStorage, src: CudaStorage, weight: CudaStorage, /, *, format: QuantFormat, m: int, n: int, k: int
    ) -> None:
        if weight.byte_offset % BLOCK_ALIGNMENTS[format]:
            weight = self._copy_of(weight, packed_bytes(format, n * k))
        stream = self._stream
        product = packed_products.choose(stream.device, format, dst.dtype, weight.byte_offset % PACK_BYTES, m, n, k)
        if product is None:
            self._multiply_unpacked(dst, src, weight, format, m, n, k)
            return
        x = View.dense(self, src, m, k)
        multiply_packed(self, product, dst, x, weight.byte_offset, stream.is_settled(weight), no_experts())

    def _copy_of(self, storage: CudaStorage, count: int) -> CudaStorage:
        copy = self.alloc_uninit(storage.dtype, count=count)
        self.copy(copy, storage, count=count)
        return copy

    def _multiply_unpacked(
        self, dst: CudaStorage, src: CudaStorage, weight: CudaStorage, format: QuantFormat, m: int, n: int, k: int
    ) -> None:
        x, result = View.dense(self, src, 1, m, k), View.dense(self, dst, 1, m, n)
        step = min(n, max(min(max(_LEAST_PANEL, m * k), _LARGEST_PANEL) // k & -128, 8))
        panel = self.alloc_uninit(dst.dtype, count=step * k)
        for start in range(0, n, step):
            rows = min(step, n - start)
            packed = self.slice(weight, offset=packed_bytes(format, start * k), count=packed_bytes(format, rows * k))
            self.dequantize(panel, packed, format=format, count=rows * k)
            multiply(self, result.narrow(2, start, rows), x, View.dense(self, panel, 1, rows, k).permute(0, 2, 1))
