"""The strided copy, which also serves transpose and copy2d."""

import math
from typing import Final

from typing_extensions import override

from xnpy.backends.bits import WORDS
from xnpy.backends.cuda.elementwise import map_strided
from xnpy.backends.cuda.launch import BOTH, MOST_BLOCKS, PACK_BYTES, WIDTHS, Template, each
from xnpy.backends.cuda.memory import CudaOps, CudaStorage
from xnpy.backends.transposition import as_transposition
from xnpy.core.layout import MAX_RANK, Layout

_TILE_BYTES: Final = 256
_TRANSPOSE: Final = Template("copies.cu", "transpose", "2q25q", each(BOTH, WIDTHS))


class CopyOps(CudaOps):
    @override
    def copy_strided(self, dst: CudaStorage, src: CudaStorage, /, *, dst_layout: Layout, src_layout: Layout) -> None:
        word, transposition = WORDS[dst.dtype], as_transposition(dst_layout, src_layout)
        if transposition is None or not self._transpose(dst, src, *transposition):
            map_strided(self._stream, ("copy", word, word), (dst, src, src, src), dst_layout, src_layout)

    def _transpose(self, dst: CudaStorage, src: CudaStorage, to: Layout, source: Layout) -> bool:
        """False if one grid cannot hold the tiles."""
        word, size = WORDS[dst.dtype], dst.dtype.itemsize
        addresses = dst.byte_offset + to.offset * size, src.byte_offset + source.offset * size
        is_aligned = (addresses[0] | math.gcd(*to.strides[1:]) * size) % PACK_BYTES == 0
        (columns, rows, *outer), side = to.shape, _TILE_BYTES // size
        columns += 0 if is_aligned else PACK_BYTES // size
        tiles = -(-columns // side) * -(-rows // side) * math.prod(outer)
        if tiles > MOST_BLOCKS:
            return False
        axes = [number for axis in zip(to.shape, to.strides, source.strides, strict=True) for number in axis]
        axes += [0] * (3 * MAX_RANK - len(axes))
        _TRANSPOSE.launch(self._stream, (is_aligned, word), tiles, *addresses, len(to.shape), *axes)
        return True
