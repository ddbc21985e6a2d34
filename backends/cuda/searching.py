"""The ops that find positions."""

from typing import Final

from typing_extensions import override

from xnpy.backends.bits import NAMES
from xnpy.backends.cuda.declarations import constant
from xnpy.backends.cuda.launch import COMPUTABLE, Template, each, grid_for, grid_of
from xnpy.backends.cuda.memory import CudaOps, CudaStorage
from xnpy.core.dtypes import int64

_NONZERO: Final = Template("searching.cu", "nonzero", each(["uint8"]))
_SEARCH: Final = Template("searching.cu", "search_sorted", each(COMPUTABLE))
_TILE: Final = constant("searching.cu", "MASK_TILE")
_SPLIT_FROM: Final = 5
"""A mask of fewer tiles is not worth the kernel that counts its parts."""


class SearchOps(CudaOps):
    @override
    def nonzero(self, dst: CudaStorage, mask: CudaStorage, /, *, count: int, found: int) -> None:
        stream, tiles, trues = self._stream, -(-count // _TILE), dst
        length = _TILE * (tiles if tiles < _SPLIT_FROM else -(-tiles // (8 * stream.device.processors)))
        if (parts := -(-count // length)) > 1:
            trues = self.alloc_uninit(int64, count=parts - 1)
            self.reduce_sum(trues, mask, outer=parts - 1, dim=length, inner=1)
        addresses = {"dst": dst.byte_offset, "mask": mask.byte_offset, "trues": trues.byte_offset}
        _NONZERO.launch(stream, ("uint8",), grid_of(parts), **addresses, count=count, found=found, length=length)

    @override
    def search_sorted(
        self, dst: CudaStorage, table: CudaStorage, src: CudaStorage, /, *, dim: int, count: int, right: bool = False
    ) -> None:
        addresses = {"dst": dst.byte_offset, "table": table.byte_offset, "src": src.byte_offset}
        _SEARCH.launch(
            self._stream, (NAMES[src.dtype],), grid_for(count), **addresses, dim=dim, count=count, right=right
        )
