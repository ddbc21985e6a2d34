"""The strided copy, which also serves transpose and copy2d."""

import math
from typing import Final

from typing_extensions import override

from xnpy.backends.bits import WORDS
from xnpy.backends.cpu.elementwise import strided
from xnpy.backends.cpu.entry import int64s
from xnpy.backends.cpu.launch import kernel
from xnpy.backends.cpu.memory import CpuStorage
from xnpy.backends.transposition import as_transposition
from xnpy.core.backend import Backend
from xnpy.core.layout import Layout

_TILE_SIDE: Final = 128


class CopyOps(Backend[CpuStorage]):
    @override
    def copy_strided(self, dst: CpuStorage, src: CpuStorage, /, *, dst_layout: Layout, src_layout: Layout) -> None:
        transposition = as_transposition(dst_layout, src_layout)
        if transposition is None:
            strided(None, dst.dtype, dst_layout, src_layout)(b"", (dst, src))
            return
        (to, source), size = transposition, dst.dtype.itemsize
        columns, rows, *outer = to.shape
        tiles = -(-columns // _TILE_SIDE) * -(-rows // _TILE_SIDE) * math.prod(outer)
        axes = int64s(*(number for axis in zip(to.shape, to.strides, source.strides, strict=True) for number in axis))
        kernel("copies.transpose", dtype=WORDS[dst.dtype]).run(
            tiles,
            to.size / tiles,
            dst=dst.byte_offset + to.offset * size,
            src=src.byte_offset + source.offset * size,
            side=_TILE_SIDE,
            rank=len(to.shape),
            axes=axes,
        )
