"""`top_k`, which also sorts: long lines are cut down to their best candidates if k is small, and then put in order."""

from typing import Final

from typing_extensions import override

from xnpy.backends.bits import NAMES
from xnpy.backends.cuda.arguments import Slots, Struct
from xnpy.backends.cuda.declarations import constant
from xnpy.backends.cuda.launch import COMPUTABLE, Template, each, grid_of, grids_of
from xnpy.backends.cuda.memory import CudaOps, CudaStorage
from xnpy.core.dtypes import DType, int64, uint32

_FILE: Final = "sorting.cu"
_SORT_TILE: Final = Template(_FILE, "sort_tile", each(COMPUTABLE), shared_varies=True)
_SELECT: Final = Template(_FILE, "select_in_tiles", each(COMPUTABLE))
_COUNT: Final = Template(_FILE, "count_digits", each(COMPUTABLE))
_MOVE: Final = Template(_FILE, "move_by_digit", each(COMPUTABLE))
_LINES, _PLAN = Struct(_FILE, "Lines"), Struct(_FILE, "Sorting")
_THREADS, _TURNS, _DIGITS = (constant(_FILE, name) for name in ("SORT_THREADS", "TURNS", "DIGITS"))
_TILE: Final = _THREADS * _TURNS
_MOST_SELECTED: Final = _TILE // 4
"""A selection that keeps more of each tile shortens a line too little."""


class _Sorter:
    """The steps for `count` lines. It keeps their scratch memory alive."""

    def __init__(self, backend: CudaOps, dtype: DType, count: int, inner: int) -> None:
        self._backend, self._dtype, self._count, self._inner = backend, dtype, count, inner
        self._stream, self._instance, self._scratch = backend._stream, (NAMES[dtype],), list[CudaStorage]()

    def _new_lines(self, length: int) -> Slots:
        entries = self._count * length
        both = self._backend.alloc_uninit(int64, count=entries + -(-entries * self._dtype.itemsize // 8))
        self._scratch.append(both)
        return _LINES.of(positions=both.byte_offset, values=both.byte_offset + 8 * entries, length=length)

    def select(self, src: Slots, length: int, k: int) -> tuple[Slots, int]:
        """The best k of each tile, and how many those are."""
        tiles = -(-length // _TILE)
        kept = (tiles - 1) * k + min(length - (tiles - 1) * _TILE, k)
        dst = self._new_lines(kept)
        plan = _PLAN.of(src=src, dst=dst, counts=0, inner=self._inner, parts=tiles, part_size=_TILE)
        _SELECT.launch(self._stream, self._instance, grid_of(self._count * tiles, _THREADS), k=k, plan=plan)
        return dst, kept

    def sort_short(self, dst: Slots, src: Slots, length: int) -> None:
        # With lines enough to fill the card, fewer warps have fewer counters to add up.
        turns = _TURNS if self._count > 2 * self._stream.device.processors else 2
        warps = min(-(-length // (32 * turns)), _THREADS // 32)
        shared = warps * (2 * _DIGITS + 32 * _TURNS * (self._dtype.itemsize + 2))
        plan = _PLAN.of(src=src, dst=dst, counts=0, inner=self._inner, parts=1, part_size=length)
        for first, grid in grids_of(self._count, 32 * warps, shared=shared):
            _SORT_TILE.launch(self._stream, self._instance, grid, first_block=first, plan=plan)

    def sort_long(self, dst: Slots, src: Slots, length: int) -> None:
        # Each block reads the counts of all its line's parts, so there are no more than fill the card once.
        room, passes = max(2 * self._stream.device.processors // self._count, 1), self._dtype.itemsize
        part_size = _TILE * -(-length // (_TILE * room))
        parts = -(-length // part_size)
        counts = self._backend.alloc_uninit(uint32, count=self._count * parts * _DIGITS)
        between = [self._new_lines(length) for _ in range(min(passes - 1, 2))]
        grid = grid_of(self._count * parts, _THREADS)
        for byte in range(passes):
            moved = dst if byte == passes - 1 else between[byte % 2]
            plan = _PLAN.of(
                src=src, dst=moved, counts=counts.byte_offset, inner=self._inner, parts=parts, part_size=part_size
            )
            _COUNT.launch(self._stream, self._instance, grid, shift=8 * byte, plan=plan)
            _MOVE.launch(self._stream, self._instance, grid, shift=8 * byte, plan=plan)
            src = moved


class SortingOps(CudaOps):
    @override
    def top_k(
        self,
        values: CudaStorage,
        indices: CudaStorage,
        src: CudaStorage,
        /,
        *,
        outer: int,
        dim: int,
        inner: int,
        k: int,
    ) -> None:
        sorter, length = _Sorter(self, src.dtype, outer * inner, inner), dim
        lines = _LINES.of(values=src.byte_offset, positions=0, length=length)
        while length > _TILE and k <= _MOST_SELECTED:
            lines, length = sorter.select(lines, length, k)
        result = _LINES.of(values=values.byte_offset, positions=indices.byte_offset, length=k)
        (sorter.sort_long if length > _TILE else sorter.sort_short)(result, lines, length)
