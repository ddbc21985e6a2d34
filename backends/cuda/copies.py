"""The strided copy, which also serves transpose and copy2d."""

import functools
import math
from typing import Final

from typing_extensions import override

from xnpy.backends.bits import WORDS
from xnpy.backends.cuda import programs
from xnpy.backends.cuda.arguments import Slots, Struct
from xnpy.backends.cuda.declarations import constant
from xnpy.backends.cuda.elementwise import PROGRAM_FROM, as_program, map_strided
from xnpy.backends.cuda.launch import BOTH, MOST_BLOCKS, PACK_BYTES, WIDTHS, Template, each, grid_of
from xnpy.backends.cuda.memory import CudaOps, CudaStorage
from xnpy.backends.transposition import as_transposition
from xnpy.core.layout import CACHE_SIZE, Layout

_TILE_BYTES: Final = constant("copies.cu", "SQUARES") * PACK_BYTES
_TRANSPOSE: Final = Template("copies.cu", "transpose", each(BOTH, WIDTHS))
_PLAN, _AXIS = Struct("copies.cu", "Transposition"), Struct("copies.cu", "TranspositionAxis")


@functools.lru_cache(maxsize=CACHE_SIZE)
def _plan(dst: Layout, src: Layout) -> Slots:
    axes = [
        _AXIS.of(extent=extent, dst_stride=dst_stride, src_stride=src_stride)
        for extent, dst_stride, src_stride in zip(dst.shape, dst.strides, src.strides, strict=True)
    ]
    return _PLAN.of(rank=len(axes), axis=axes)


class CopyOps(CudaOps):
    @override
    def copy_strided(self, dst: CudaStorage, src: CudaStorage, /, *, dst_layout: Layout, src_layout: Layout) -> None:
        word, transposition = WORDS[dst.dtype], as_transposition(dst_layout, src_layout)
        if transposition and self._transpose(dst, src, *transposition):
            return
        if dst_layout.size >= PROGRAM_FROM and (plan := as_program(None, dst.dtype, dst_layout, src_layout)):
            programs.run(self, (dst, src), plan)
        else:
            map_strided(self._stream, ("copy", word, word), (dst, src, src, src), dst_layout, src_layout)

    def _transpose(self, dst: CudaStorage, src: CudaStorage, to: Layout, source: Layout) -> bool:
        """False if one grid cannot hold the tiles."""
        word, size = WORDS[dst.dtype], dst.dtype.itemsize
        dst_address, src_address = dst.byte_offset + to.offset * size, src.byte_offset + source.offset * size
        is_aligned = (dst_address | math.gcd(*to.strides[1:]) * size) % PACK_BYTES == 0
        (columns, rows, *outer), side = to.shape, _TILE_BYTES // size
        columns += 0 if is_aligned else PACK_BYTES // size
        tiles = -(-columns // side) * -(-rows // side) * math.prod(outer)
        if tiles > MOST_BLOCKS:
            return False
        _TRANSPOSE.launch(
            self._stream, (is_aligned, word), grid_of(tiles), dst=dst_address, src=src_address, plan=_plan(to, source)
        )
        return True
