"""`top_k` and `sort`. Long lines are cut down to their best candidates if k is small, and then put in order."""

import functools
from collections.abc import Iterator
from typing import Final, NamedTuple

from typing_extensions import override

from xnpy.backends.bits import NAMES
from xnpy.backends.cuda.arguments import Struct
from xnpy.backends.cuda.declarations import constant
from xnpy.backends.cuda.device import Device
from xnpy.backends.cuda.launch import COMPUTABLE, Template, each, grid_of, grids_of
from xnpy.backends.cuda.memory import CudaOps, CudaStorage
from xnpy.backends.cuda.stream import Grid
from xnpy.core.dtypes import int64, uint64
from xnpy.core.layout import CACHE_SIZE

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
_MOST_SELECTED_OF_MANY, _MANY_LINES = _TILE // 2, 16
"""From this many lines on, sorting them whole is slow enough that keeping half of each tile pays too."""


class _Step(NamedTuple):
    """Turns lines into others of `length`. A step before the last puts those at `offset` in the scratch memory."""

    launches: list[tuple[Template, Grid, dict[str, int]]]
    parts: int
    part_size: int
    length: int
    offset: int = 0


def _in_one_tile(device: Device, lines: int, length: int, itemsize: int, k: int) -> _Step:
    # With lines enough to fill the card, fewer warps have fewer counters to add up.
    turns = _TURNS if lines > 2 * device.processors else 2
    warps = min(-(-length // (32 * turns)), _THREADS // 32)
    grids = grids_of(lines, 32 * warps, shared=warps * (2 * _DIGITS + 32 * _TURNS * (itemsize + 2)))
    return _Step([(_SORT_TILE, grid, {"first_block": first}) for first, grid in grids], 1, length, k)


def _by_bytes(device: Device, lines: int, length: int, itemsize: int, k: int) -> Iterator[_Step]:
    # Each block reads the counts of all its line's parts, so there are no more than fill the card once.
    part_size = _TILE * -(-length // (_TILE * max(2 * device.processors // lines, 1)))
    parts = -(-length // part_size)
    for byte in range(itemsize):
        launches = [(each, grid_of(lines * parts, _THREADS), {"byte": byte}) for each in (_COUNT, _MOVE)]
        yield _Step(launches, parts, part_size, length if byte < itemsize - 1 else k)


@functools.lru_cache(maxsize=CACHE_SIZE)
def _steps(device: Device, lines: int, length: int, itemsize: int, k: int) -> tuple[list[_Step], int]:
    """The steps, and their int64s of scratch memory: the counts of digits, then two buffers that they use in turn."""
    steps, most = [], _MOST_SELECTED_OF_MANY if lines >= _MANY_LINES else _MOST_SELECTED
    while length > _TILE and k <= most:
        tiles = -(-length // _TILE)
        length = (tiles - 1) * k + min(length - (tiles - 1) * _TILE, k)
        steps.append(_Step([(_SELECT, grid_of(lines * tiles, _THREADS), {"k": k})], tiles, _TILE, length))
    sizes = device, lines, length, itemsize, k
    steps += _by_bytes(*sizes) if length > _TILE else [_in_one_tile(*sizes)]
    counts = lines * steps[-1].parts * _DIGITS // 2 if length > _TILE else 0
    places = [-(-lines * step.length * (8 + itemsize) // 8) for step in steps[:-1][:2]]
    offsets = counts, counts + sum(places[:1])
    return [step._replace(offset=8 * offsets[i % 2]) for i, step in enumerate(steps)], counts + sum(places)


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
        self._rank(values, indices, src, outer, dim, inner, k, is_ascending=False)

    @override
    def sort(
        self, values: CudaStorage, indices: CudaStorage, src: CudaStorage, /, *, outer: int, dim: int, inner: int
    ) -> None:
        self._rank(values, indices, src, outer, dim, inner, dim, is_ascending=True)

    def _rank(
        self,
        values: CudaStorage,
        indices: CudaStorage,
        src: CudaStorage,
        outer: int,
        dim: int,
        inner: int,
        k: int,
        is_ascending: bool,
    ) -> None:
        stream, instance = self._stream, (NAMES[src.dtype],)
        steps, words = _steps(stream.device, outer * inner, dim, src.dtype.itemsize, k)
        scratch = self.alloc_uninit(int64, count=words) if words else indices
        varying = scratch
        if src.dtype in (int64, uint64) and steps[-1].launches[0][0] is _COUNT:
            self.fill(varying := self.alloc_uninit(uint64, count=1), value=0, count=1)
        read = _LINES.of(values=src.byte_offset, positions=0, length=dim)
        for step in steps:
            launches, parts, part_size, length, offset = step
            if step is steps[-1]:
                written = _LINES.of(values=values.byte_offset, positions=indices.byte_offset, length=length)
            else:
                start = scratch.byte_offset + offset
                written = _LINES.of(positions=start, values=start + 8 * outer * inner * length, length=length)
            plan = _PLAN.of(
                src=read,
                dst=written,
                counts=scratch.byte_offset,
                varying=varying.byte_offset,
                inner=inner,
                parts=parts,
                part_size=part_size,
                is_ascending=is_ascending,
            )
            for template, grid, more in launches:
                template.launch(stream, instance, grid, plan=plan, **more)
            read = written
