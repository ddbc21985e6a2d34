"""The strided copy, which also serves transpose and copy2d."""

import math
from typing import Final

from typing_extensions import override

from xnpy.backends.bits import WORDS
from xnpy.backends.cuda.elementwise import map_strided
from xnpy.backends.cuda.launch import WIDTHS, Template, each
from xnpy.backends.cuda.memory import CudaOps, CudaStorage
from xnpy.backends.transposition import as_transposition
from xnpy.core.layout import MAX_RANK, Layout

_TILE_SIDE: Final = 64
_TRANSPOSE: Final = Template("copies.cu", "transpose", "2q25q", each(WIDTHS))


class CopyOps(CudaOps):
    @override
    def copy_strided(self, dst: CudaStorage, src: CudaStorage, /, *, dst_layout: Layout, src_layout: Layout) -> None:
        word, size = WORDS[dst.dtype], dst.dtype.itemsize
        transposition = as_transposition(dst_layout, src_layout)
        if transposition is None:
            map_strided(self._stream, ("copy", word, word), (dst, src, src, src), dst_layout, src_layout)
            return
        to, source = transposition
        columns, rows, *outer = to.shape
        tiles = -(-columns // _TILE_SIDE) * -(-rows // _TILE_SIDE) * math.prod(outer)
        axes = [number for axis in zip(to.shape, to.strides, source.strides, strict=True) for number in axis]
        addresses = dst.byte_offset + to.offset * size, src.byte_offset + source.offset * size
        _TRANSPOSE.launch(
            self._stream, (word,), tiles, *addresses, len(to.shape), *axes, *[0] * (3 * MAX_RANK - len(axes))
        )
