"""From a program and its layouts to launches.

Where a tile holds whole rows, one launch does every stage, and temporaries stay in the cache. Longer rows take a launch
for each reduction, in which every tile leaves a partial result; so threads share even a single row.
"""

import functools
import math
import operator
import struct
from collections.abc import Callable, Sequence
from typing import Any, Final, NamedTuple, TypeAlias

from xnpy.backends.cpu.entry import int64s
from xnpy.backends.cpu.launch import kernel
from xnpy.backends.cpu.memory import CpuStorage
from xnpy.backends.cpu.programs.calls import Place, Table, stage_kernel
from xnpy.backends.cpu.programs.stages import Map, Reduction, Stage, Staged, cut
from xnpy.backends.cpu.programs.tiling import Axis, Tiling, merged_axes, padded, tiling_of
from xnpy.core.dtypes import DType, Scalar
from xnpy.core.layout import CACHE_SIZE, Layout, Shape
from xnpy.core.programs.program import Program
from xnpy.core.scalars import as_signed
from xnpy.kernels.cpu.geometry import TiledAxis
from xnpy.kernels.cpu.target import SCRATCH_BYTES

Operands: TypeAlias = list[tuple[int, DType]]
"""The name and dtype of each scalar and then of each buffer, which is the order of a table's bases."""
Run: TypeAlias = Callable[[bytes, Sequence[CpuStorage]], None]
"""Takes the packed scalars and the buffers."""
_Start: TypeAlias = Callable[[bytes, Sequence[CpuStorage]], None]
"""Takes a table's bases, and the buffers."""

_TILE_CYCLES: Final = 6000
"""The work on a tile: enough to hide the calls, and little enough that threads can share a small job evenly."""
_CACHED_BYTES: Final = 32 << 10
"""What the stages on one tile should touch, so that each finds its operands in the first-level cache."""
_LONGEST_ROW: Final = 1 << 16
"""Past this, a row and its temporaries leave the second-level cache."""
_ROWS_TO_SHARE: Final = 32
"""This many long rows keep the threads busy without being split."""
_SCRATCH_FOR_TILES: Final = SCRATCH_BYTES * 15 // 16
"""The rest of scratch is for the reductions' running results."""
_MANY_TILES: Final = 128
"""Elementwise work with more than this many tiles takes larger ones."""
_STREAMED_BYTES: Final = 16 << 20
"""A result this large would not stay in the cache, so it is written past it."""
_STREAMED_WIDTH: Final = 256
"""Narrower rows are not streamed, as they fill too many cache lines only in part."""
_address: Final = operator.attrgetter("byte_offset")


class _Cut(NamedTuple):
    """What all the launches of one program share."""

    staged: Staged
    operands: Operands
    usual: int
    most: int
    """How many elements a tile should have, and may have."""


def operands_of(program: Program) -> Operands:
    kinds = ("scalar", "store", "load")
    return [(i, step.dtype) for kind in kinds for i, step in enumerate(program.steps) if step.kind == kind]


@functools.lru_cache(maxsize=CACHE_SIZE)
def _cut_of(program: Program, per_row: tuple[int, ...]) -> _Cut:
    """`per_row` numbers the destinations that take one value for each row."""
    operands = operands_of(program)
    staged = cut(program.steps, [operands[len(program.scalars) + i][0] for i in per_row])
    cycles = sum(stage_kernel(each.steps).cycles for each in staged.stages if isinstance(each, Map))
    usual = int(_TILE_CYCLES / max(cycles, 0.3))
    if program.has_reductions:
        full = [dtype for dtype, is_per_row in staged.temporaries.values() if not is_per_row]
        usual = _CACHED_BYTES // sum(dtype.itemsize for dtype in (*full, program.destinations[0], *program.sources[:1]))
    # Each operand may need a tile of scratch, and a copy for its first values or for a reduction.
    dtypes = [*program.destinations, *program.sources, *(dtype for dtype, _ in staged.temporaries.values())]
    most = min(_LONGEST_ROW, _SCRATCH_FOR_TILES // sum(2 * dtype.compute.itemsize for dtype in dtypes))
    return _Cut(staged, operands, max(usual, 256), most)


def packed_scalars(scalars: Sequence[Scalar]) -> bytes:
    return b"".join([struct.pack("d", x) if isinstance(x, float) else int64s(as_signed(int(x))) for x in scalars])


def places_of(operands: Operands, tiling: Tiling, sizes: Sequence[int]) -> dict[int, Place]:
    """Where the scalars and the buffers lie. One step of the position along an axis moves by its entry in `sizes`."""
    scalars, still = len(operands) - len(tiling.axes[0].strides), [0] * len(sizes)
    places = {name: Place(base, 0, dtype, 0, 0, still) for base, (name, dtype) in enumerate(operands[:scalars])}
    for buffer, (name, dtype) in enumerate(operands[scalars:]):
        places[name] = _place(tiling, sizes, scalars + buffer, dtype, [axis.strides[buffer] for axis in tiling.axes])
    return places


def _place(tiling: Tiling, sizes: Sequence[int], base: int, dtype: DType, strides: Sequence[int]) -> Place:
    moves = [stride * size * dtype.itemsize for stride, size in zip(strides, sizes, strict=True)]
    return Place(base, 0, dtype, strides[tiling.down], strides[tiling.across], moves)


def _walk(tiling: Tiling, table: Table, stages: Sequence[Stage]) -> Callable[[bytes], None]:
    """A launch that needs only the table's bases."""
    (axes, down, across, height, width), counts = tiling, tiling.counts
    grid = int64s(len(axes), *counts) + table.packed(stages)
    return kernel("walks.walk").prepare(
        math.prod(counts),
        table.cycles,
        down=TiledAxis(down, axes[down].extent, height),
        across=TiledAxis(across, axes[across].extent, width),
        grid=grid,
    )


@functools.lru_cache(maxsize=CACHE_SIZE)
def launcher(program: Program, shape: Shape, layouts: tuple[Layout, ...], row_axes: int) -> Run:
    per_row = tuple([i for i in range(len(program.destinations)) if layouts[i].shape != shape])
    strides = tuple([(each.broadcast_to(shape) if i in per_row else each).strides for i, each in enumerate(layouts)])
    start, pack = _planned(program, shape, strides, per_row, row_axes), struct.Struct(f"{len(layouts)}q").pack
    dtypes = (*program.destinations, *program.sources)
    offsets = [layout.offset * dtype.itemsize for layout, dtype in zip(layouts, dtypes, strict=True)]
    return lambda scalars, buffers: start(scalars + pack(*map(operator.add, map(_address, buffers), offsets)), buffers)


def _in_long_rows(parts: _Cut, axes: list[Axis]) -> Tiling | None:
    """Tiles of whole rows that are longer than `parts.most`, if these layouts need little enough scratch for that."""
    tiling = tiling_of(axes, min(parts.usual, parts.most), _LONGEST_ROW)
    if tiling.tiles_in_a_row > 1 or math.prod(tiling.counts) < _ROWS_TO_SHARE:
        return None
    table = Table(tiling, places_of(parts.operands, tiling, tiling.sizes), parts.staged.temporaries)
    table.packed(parts.staged.stages)
    return tiling if table.scratch_bytes <= _SCRATCH_FOR_TILES else None


@functools.lru_cache(maxsize=CACHE_SIZE)
def _planned(program: Program, shape: Shape, strides: tuple[Shape, ...], per_row: Shape, row_axes: int) -> _Start:
    """The launch for these strides. Offsets go into the table's bases, so a window that moves is planned once."""
    parts, size = _cut_of(program, per_row), math.prod(shape)
    axes = padded(merged_axes(shape, strides, row_axes), len(strides), reduces=row_axes > 0)
    usual = parts.usual if row_axes else max(parts.usual, min(size // _MANY_TILES, _CACHED_BYTES // 4))
    tiling = tiling_of(axes, usual, parts.most)
    if tiling.tiles_in_a_row > 1:
        if not (roomy := _in_long_rows(parts, axes)):
            return _InPasses(parts, tiling)
        tiling = roomy
    is_large = size * program.destinations[0].itemsize >= _STREAMED_BYTES and tiling.width >= _STREAMED_WIDTH
    table = Table(
        tiling,
        places_of(parts.operands, tiling, tiling.sizes),
        parts.staged.temporaries,
        streams=is_large and not row_axes,
    )
    walk = _walk(tiling, table, parts.staged.stages)
    return lambda bases, _: walk(bases)


def _dense_strides(extents: Sequence[int], first: int, stride: int = 1) -> list[int]:
    """Strides without gaps, with axis `first` innermost, and 0 for an axis of length 1."""
    strides = [0] * len(extents)
    for axis in sorted(range(len(extents)), key=lambda axis: axis != first):
        strides[axis], stride = stride if extents[axis] > 1 else 0, stride * extents[axis]
    return strides


class _Pass(NamedTuple):
    walk: Callable[[bytes], None]
    kind: Any
    """The kind of reduction whose partial results the walk leaves, or None."""
    partials: int
    result: int
    """Which of the temporary buffers hold those, and their reduction."""


class _InPasses:
    """The launches for rows that span several tiles."""

    def __init__(self, parts: _Cut, tiling: Tiling) -> None:
        self._parts, self._tiling = parts, tiling
        self._row_extents = [1 if axis.is_reduced else axis.extent for axis in tiling.axes]
        self._rows, self._pieces = math.prod(self._row_extents), tiling.tiles_in_a_row
        self._buffers: list[tuple[DType, int]] = []
        self._in_memory: dict[int, tuple[int, list[int]]] = {}
        """For each temporary that outlives its launch, its buffer and its strides."""
        groups: list[list[Stage]] = []
        for stage in parts.staged.stages:
            last = groups[-1][-1] if groups else None
            if isinstance(stage, Reduction) and isinstance(last, Map) and not last.is_per_row:
                groups[-1].append(stage)
            else:
                groups.append([stage])
        for group in groups:
            made_here = group[0].writes if isinstance(group[0], Map) else ()
            for stage in group:
                for name in stage.reads if isinstance(stage, Map) else (*stage.reads, stage.result):
                    if name not in made_here:
                        self._keep(name)
        self._passes = list(map(self._pass, groups))

    def _new_buffer(self, dtype: DType, count: int) -> int:
        self._buffers.append((dtype, count))
        return len(self._buffers) - 1

    def _keep(self, name: int) -> None:
        if name < 0 and name not in self._in_memory:
            dtype, is_per_row = self._parts.staged.temporaries[name]
            extents = self._row_extents if is_per_row else [axis.extent for axis in self._tiling.axes]
            buffer = self._new_buffer(dtype, math.prod(extents))
            self._in_memory[name] = buffer, _dense_strides(extents, self._tiling.across)

    def _pass(self, stages: list[Stage]) -> _Pass:
        parts, tiling, last, first_base = self._parts, self._tiling, stages[-1], len(self._parts.operands)
        if isinstance(last, Map) and last.is_per_row:
            axes = [Axis(n, False, axis.strides) for n, axis in zip(self._row_extents, tiling.axes, strict=True)]
            tiling = tiling_of(axes, parts.usual, parts.most)
        sizes, temporaries = tiling.sizes, parts.staged.temporaries
        places = places_of(parts.operands, tiling, sizes)
        for name, (buffer, strides) in self._in_memory.items():
            places[name] = _place(tiling, sizes, first_base + buffer, temporaries[name].dtype, strides)
        if isinstance(last, Map):
            return _Pass(_walk(tiling, Table(tiling, places, temporaries), stages), None, 0, 0)
        # The partial results are (pieces, rows), and a tile's position along a row picks the piece.
        (result, of_rows), dtype = self._in_memory[last.result], temporaries[last.result].dtype
        pieces = [count if axis.is_reduced else 1 for axis, count in zip(tiling.axes, tiling.counts, strict=True)]
        strides = [a + b for a, b in zip(of_rows, _dense_strides(pieces, 0, self._rows), strict=True)]
        sizes = [1 if axis.is_reduced else size for axis, size in zip(tiling.axes, sizes, strict=True)]
        partials = self._new_buffer(dtype, self._pieces * self._rows)
        places[last.result] = _place(tiling, sizes, first_base + partials, dtype, strides)
        return _Pass(_walk(tiling, Table(tiling, places, temporaries), stages), last.kind, partials, result)

    def __call__(self, bases: bytes, buffers: Sequence[CpuStorage]) -> None:
        backend = buffers[0].owner
        own = [backend.alloc_uninit(dtype, count=count) for dtype, count in self._buffers]
        bases += int64s(*map(_address, own))
        for walk, kind, partials, result in self._passes:
            walk(bases)
            if kind:
                backend.reduce(own[result], own[partials], kind=kind, outer=1, dim=self._pieces, inner=self._rows)
