"""Copying several parts into one buffer."""

import functools
import itertools
from collections.abc import Callable
from typing import Final

from typing_extensions import override

from xnpy.backends.bits import WORDS
from xnpy.backends.cpu.entry import int64s
from xnpy.backends.cpu.launch import kernel
from xnpy.backends.cpu.memory import CpuStorage
from xnpy.backends.parts import Part, parts_of
from xnpy.core.backend import Backend
from xnpy.core.dtypes import DType
from xnpy.core.layout import CACHE_SIZE
from xnpy.core.plans import Assembly

_MOST_BYTES: Final = 4 << 20
_MOST_TRANSPOSED_BYTES: Final = 16 << 10
"""A part above these sizes gets its own `copy_strided`, which writes past the cache and transposes in tiles."""
_SHARE_BYTES: Final = 32 << 10
"""What one work item writes, and the longest piece of a row."""


def _described(part: Part, size: int) -> list[int]:
    """The part's words in the table of the kernel `assembly.assemble`."""
    axes = list(zip(part.dst.shape, part.dst.strides, part.src.strides, strict=True))[::-1]
    axes += [(1, 0, 0)] * (3 - len(axes))
    columns = axes[0][0]
    width = min(columns, _SHARE_BYTES // size)
    pieces = part.dst.size // columns * -(-columns // width)
    return [pieces, width, part.source, part.dst.offset, part.src.offset, len(axes), *itertools.chain(*axes)]


def _cycles(part: Part, size: int) -> float:
    is_adjacent = part.dst.strides[-1] == part.src.strides[-1] == 1
    return part.dst.size * (size / 8 if is_adjacent else 2) + 5 * part.dst.size / part.dst.shape[-1]


@functools.lru_cache(maxsize=CACHE_SIZE)
def _prepared(plan: Assembly, dtype: DType) -> tuple[Callable[..., None] | None, list[Part]]:
    """The launch for the small parts, and the large ones."""
    size = dtype.itemsize
    small, large = parts_of(plan, _MOST_BYTES // size, _MOST_TRANSPOSED_BYTES // size)
    if not small:
        return None, large
    words = [word for part in small for word in _described(part, size)]
    shares = -(-sum(part.dst.size for part in small) * size // _SHARE_BYTES)
    cycles, table = sum(_cycles(part, size) for part in small) / shares, int64s(1 + len(words), *words)
    return kernel("assembly.assemble", dtype=WORDS[dtype]).prepare(shares, cycles, shares=shares, table=table), large


class AssemblyOps(Backend[CpuStorage]):
    @override
    def assemble(self, /, *buffers: CpuStorage, plan: Assembly) -> None:
        dst = buffers[0]
        run, large = _prepared(plan, dst.dtype)
        for source, dst_layout, src_layout in large:
            self.copy_strided(dst, buffers[source], dst_layout=dst_layout, src_layout=src_layout)
        if run:
            run(int64s(*[each.byte_offset for each in buffers]), dst=dst.byte_offset)
