"""The ops that find positions."""

from typing import Final

from typing_extensions import override

from xnpy.backends.bits import NAMES
from xnpy.backends.cpu.launch import kernel
from xnpy.backends.cpu.memory import CpuStorage
from xnpy.backends.cpu.threads import pool
from xnpy.core.backend import Backend
from xnpy.core.dtypes import int64

_LEAST_PART: Final = 1 << 16
"""The fewest bools for one thread. Sharing a mask takes an extra pass, which counts the trues in each part."""


class SearchOps(Backend[CpuStorage]):
    @override
    def nonzero(self, dst: CpuStorage, mask: CpuStorage, /, *, count: int, found: int) -> None:
        length = max(-(-count // (4 * pool.size)), _LEAST_PART) if pool.size > 1 else count
        parts, trues = -(-count // length), dst
        if parts > 1:
            trues = self.alloc_uninit(int64, count=parts - 1)
            self.reduce_sum(trues, mask, outer=parts - 1, dim=length, inner=1)
        addresses = {"dst": dst.byte_offset, "mask": mask.byte_offset, "trues": trues.byte_offset}
        kernel("searching.nonzero").run(parts, length, **addresses, count=count, found=found, length=length)

    @override
    def search_sorted(
        self, dst: CpuStorage, table: CpuStorage, src: CpuStorage, /, *, dim: int, count: int, right: bool = False
    ) -> None:
        search = kernel("searching.search_sorted", side="right" if right else "left", dtype=NAMES[src.dtype])
        search.run(
            count, 3 * dim.bit_length(), dst=dst.byte_offset, table=table.byte_offset, src=src.byte_offset, dim=dim
        )
