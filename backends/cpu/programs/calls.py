"""The table of calls that does a program's stages on one tile, as `kernels/cpu/walks.py` reads it."""

import functools
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from xnpy.backends.bits import NAMES, WORDS
from xnpy.backends.cpu.entry import int64s
from xnpy.backends.cpu.launch import Kernel, kernel
from xnpy.backends.cpu.programs.stages import Ahead, Map, Reduction, Stage, Steps, Temporary
from xnpy.backends.cpu.programs.tiling import Tiling, pitch_of
from xnpy.core.dtypes import DType
from xnpy.kernels.cpu.target import IN_SCRATCH, LINE_BYTES, Extent


@functools.cache
def stage_kernel(steps: Steps) -> Kernel:
    return Kernel("stages.apply", steps=steps)


class Place(NamedTuple):
    """Where an operand's tile lies."""

    base: int
    """An index into the table's bases, or `IN_SCRATCH`."""
    offset: int
    """In bytes."""
    dtype: DType
    down: int
    across: int
    """The strides within a tile."""
    moves: list[int]
    """The bytes from one position to the next, along each axis."""


class _Block(NamedTuple):
    """The part of a tile that a call covers."""

    rows: Extent
    columns: Extent

    def strides(self, place: Place) -> tuple[int, int]:
        along = {Extent.ONE: 1, Extent.HEIGHT: place.down, Extent.WIDTH: place.across}
        return along[self.rows], along[self.columns]


_TILE = _Block(Extent.HEIGHT, Extent.WIDTH)


def _is_copy(stage: Map) -> bool:
    return [kind for kind, _, _ in stage.steps] == ["load", "store"] and stage.steps[0][1] == stage.steps[1][1]


class Table:
    """Builds the table. An operand without a place in `places` gets one in scratch, from byte `used` on.

    If the table `streams`, its stages may write their results past the cache.
    """

    def __init__(
        self,
        tiling: Tiling,
        places: Mapping[int, Place],
        temporaries: Mapping[int, Temporary],
        used: int = 0,
        *,
        streams: bool = False,
    ) -> None:
        self._streams = streams
        self._tiling, self._places, self._temporaries = tiling, dict(places), temporaries
        self.scratch_bytes = used
        self._reduces_down = tiling.axes[tiling.down].is_reduced
        self._reduces_across = tiling.axes[tiling.across].is_reduced
        self._gathered: dict[tuple[int, _Block], Place] = {}
        self._words: list[int] = []
        self._calls = 0
        self.cycles = 0.0
        """What the calls cost for one tile."""

    def packed(self, stages: Iterable[Stage]) -> bytes:
        """The table for these stages, without the bases that end it."""
        for stage in stages:
            if isinstance(stage, Map):
                self._map(stage)
            else:
                self._reduce(stage)
        return int64s(self._calls, len(self._tiling.axes), 3 + len(self._words), *self._words)

    def _block(self, is_per_row: bool) -> _Block:
        if not is_per_row or not (self._reduces_down or self._reduces_across):
            return _TILE
        unreduced = Extent.HEIGHT if self._reduces_across else Extent.WIDTH
        return _Block(Extent.ONE, Extent.ONE if self._reduces_down and self._reduces_across else unreduced)

    def _length(self, extent: Extent) -> int:
        return (1, self._tiling.height, self._tiling.width)[extent]

    def _in_scratch(self, dtype: DType, block: _Block) -> Place:
        pitch = pitch_of(self._length(block.columns))
        offset, strides = self.scratch_bytes, {block.rows: pitch, block.columns: 1}
        self.scratch_bytes += -(-self._length(block.rows) * pitch * dtype.itemsize // LINE_BYTES) * LINE_BYTES
        down, across = strides.get(Extent.HEIGHT, 0), strides.get(Extent.WIDTH, 0)
        return Place(IN_SCRATCH, offset, dtype, down, across, [0] * len(self._tiling.axes))

    def _place(self, name: int) -> Place:
        if name not in self._places:
            dtype, is_per_row = self._temporaries[name]
            self._places[name] = self._in_scratch(dtype, self._block(is_per_row))
        return self._places[name]

    def _call(self, callee: Kernel, block: _Block, *places: Place, streams: bool = False) -> None:
        words = self._words
        words += callee.address, *block, len(places)
        for place in places:
            words += block.strides(place)
        words.append(streams)
        for place in places:
            words += place.base, place.offset, *place.moves
        self._calls += 1
        self.cycles += 50 + self._length(block.rows) * (10 + self._length(block.columns) * callee.cycles)

    def _move(self, block: _Block, dst: Place, src: Place) -> None:
        self._call(kernel("tiles.move", dtype=WORDS[dst.dtype]), block, dst, src)

    def _source(self, name: int, block: _Block, *, may_repeat: bool) -> Place:
        """The operand itself if it is adjacent along the block's rows, or else a copy that is."""
        place = self._place(name)
        if (step := block.strides(place)[1]) == 1 or (step == 0 and may_repeat):
            return place
        if (name, block) not in self._gathered:
            self._gathered[name, block] = self._in_scratch(place.dtype, block)
            self._move(block, self._gathered[name, block], place)
        return self._gathered[name, block]

    def _ahead(self, name: int, ahead: Ahead) -> Place:
        """The place that a stage prefetches for an operand."""
        place, counts = self._places[name], self._tiling.counts
        if ahead is Ahead.NEXT_TILE:
            fastest = next((axis for axis, count in enumerate(counts) if count > 1), 0)
            return place._replace(offset=place.offset + place.moves[fastest])
        return place._replace(offset=place.offset + ahead.value * place.down * place.dtype.itemsize)

    def _map(self, stage: Map) -> None:
        block, written = self._block(stage.is_per_row), list(map(self._place, stage.writes))
        if _is_copy(stage) and block.strides(src := self._place(stage.reads[0]))[1] and not self._streams:
            self._move(block, written[0], src)
            return
        sources = [self._source(name, block, may_repeat=True) for name in stage.reads]
        is_single = self._length(block.columns) == 1
        adjacent = [
            place if is_single or block.strides(place)[1] == 1 else self._in_scratch(place.dtype, block)
            for place in written
        ]
        wanted = [self._ahead(name, ahead) for name, ahead in stage.prefetches]
        self._call(
            stage_kernel(stage.steps),
            block,
            *sources,
            *adjacent,
            *wanted,
            streams=self._streams and adjacent == written,
        )
        for dst, src in zip(written, adjacent, strict=True):
            if dst is not src:
                self._move(block, dst, src)

    def _terms(self, stage: Reduction) -> tuple[Place, list[Place]]:
        """The tile to reduce, and the centres that the reduction subtracts itself: those with one value for a line."""
        if stage.centring:
            terms, *centres = stage.reads
            if self._reduces_across and not any(self._place(each).across for each in centres):
                return self._source(terms, _TILE, may_repeat=False), list(map(self._place, centres))
            self._map(stage.centring)
        return self._source(stage.source, _TILE, may_repeat=False), []

    def _reduce(self, stage: Reduction) -> None:
        (src, centres), dst = self._terms(stage), self._place(stage.result)

        def reduce(block: _Block, kind: str, into: Place, src: Place, *centres: Place) -> None:
            choices: dict[str, object] = {"kind": kind, "result": NAMES[dst.dtype], "dtype": NAMES[src.dtype]}
            if self._reduces_across:
                choices["centres"] = tuple([NAMES[each.dtype] for each in centres])
            name = "tiles.reduce_rows" if self._reduces_across else "tiles.reduce_columns"
            self._call(kernel(name, **choices), block, into, src, *centres)

        first = "sum_of_squares" if stage.squares else stage.kind
        if self._reduces_down and self._reduces_across:
            lines = _Block(Extent.ONE, Extent.HEIGHT)
            reduce(_TILE, first, of_lines := self._in_scratch(dst.dtype, lines), src, *centres)
            reduce(lines, stage.kind, dst, of_lines)
        else:
            reduce(_TILE, first, dst, src, *centres)
