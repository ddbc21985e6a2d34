"""The indexing ops."""

import functools
import math
from collections.abc import Callable
from typing import Final, NamedTuple

from typing_extensions import override

from xnpy.backends.bits import NAMES, WORDS
from xnpy.backends.cpu.entry import int64s, this_thread
from xnpy.backends.cpu.launch import kernel, raise_if_faulted
from xnpy.backends.cpu.memory import CpuStorage
from xnpy.backends.index_walk import IndexedAxis, walk_of
from xnpy.backends.indexing_by_plan import IndexingByPlan
from xnpy.backends.transposition import as_transposition
from xnpy.core.dtypes import DType, int64
from xnpy.core.layout import CACHE_SIZE, dense_in
from xnpy.core.plans import Indexing
from xnpy.kernels.cpu.target import LANES, SCRATCH_BYTES, STRIP_COLUMNS

_FEW_IDS: Final = 8
"""With fewer ids along the axis, finding a block costs more than its work, so it takes an outer axis as columns."""
_CHAINED_ID: Final = 100
"""Finding the duplicates of an id costs as much as widening and rounding this many elements."""
_ROWS_FOR_AN_ID: Final = 8
"""Totals that do not fit in scratch are allocated only if the table has at most this many rows for each id."""
_CACHED_TOTALS: Final = 1 << 17
"""This many float32 totals stay in a core's own cache."""
_ROWS_WORTH_TURNING: Final = 2
"""A table whose rows are strided is transposed first, if there is an id for every so many rows. The ids would reach
most of its cache lines anyway, and move one element at a time."""
_HALF_ROWS_WORTH_TURNING: Final = {"gather": 6, "set": 3, "add": 10}
"""The same for half types, which are cheaper to transpose, and dearer to add one at a time."""


class _Blocks(NamedTuple):
    """The kernels' `IndexedBlocks`, and the axes that number them."""

    dim: int
    step: int
    along: IndexedAxis
    columns: IndexedAxis
    width: int
    outer: list[IndexedAxis]

    @property
    def rank(self) -> int:
        return len(self.outer)

    @property
    def strips(self) -> int:
        return -(-self.columns.extent // self.width)

    @property
    def number(self) -> int:
        return self.strips * math.prod(axis.extent for axis in self.outer)


def _blocks_of(plan: Indexing, widest: int) -> _Blocks:
    dim, step, along, inner, outer = walk_of(plan)
    has_columns = inner or (outer and along.extent < _FEW_IDS)
    columns, *others = (*inner, *outer) if has_columns else (IndexedAxis(1, 1, 1, 0), *outer)
    # Where each column has its own cache lines, a narrow strip finds them still cached for the next id.
    is_spread = abs(columns.table) > abs(step) or not inner
    width = LANES if is_spread and along.extent > 1 else widest
    return _Blocks(dim, step, along, columns, min(width, columns.extent), others)


def _for_halves(blocks: _Blocks) -> tuple[str, _Blocks, int]:
    """The kernel that adds into a half type, its blocks, and the int64s of memory that it needs."""
    dim, count, shares_ids = blocks.dim, blocks.along.extent, not blocks.columns.ids
    is_wide = shares_ids and blocks.width >= LANES
    if not is_wide or count * _CHAINED_ID >= dim * (blocks.width + _CHAINED_ID):
        # Wide blocks read the picked operand fastest, as long as their totals stay cached.
        widest = max(_CACHED_TOTALS // dim // LANES, 4 if shares_ids else 1) * LANES
        narrow = blocks._replace(width=min(blocks.width, widest))
        if 4 * dim * narrow.width <= SCRATCH_BYTES:
            return "indexing_halves.add_through_totals", narrow, 0
        if dim <= _ROWS_FOR_AN_ID * count:
            return "indexing_halves.add_through_totals", narrow, -(-narrow.number * dim * narrow.width // 2)
    blocks = blocks if shares_ids else blocks._replace(width=1)
    return "indexing_halves.add_by_chains", blocks, 3 * count * blocks.number


@functools.lru_cache(maxsize=CACHE_SIZE)
def _prepared(kind: str, plan: Indexing, dtype: DType, ids: DType) -> tuple[Callable[..., None], int | None]:
    """The launch for "gather", "set" or "add", and the int64s of its `memory` if it takes that."""
    blocks, memory = _blocks_of(plan, 8 * STRIP_COLUMNS if kind == "gather" else STRIP_COLUMNS), None
    choices = {"dtype": (NAMES if kind == "add" else WORDS)[dtype], "ids": NAMES[ids]}
    if kind == "add" and dtype.is_half:
        name, blocks, memory = _for_halves(blocks)
    elif kind == "gather":
        name = "indexing.gather"
    else:
        name, choices["kind"] = "indexing.scatter", kind
    _, table_stride, picked_stride, ids_stride = blocks.columns
    cycles = 10 + blocks.width * (0.3 if (table_stride, picked_stride, ids_stride) == (1, 1, 0) else 4)
    cycles += _CHAINED_ID * (name == "indexing_halves.add_by_chains")
    items, count = blocks.number, blocks.along.extent
    items, cycles = (items * count, cycles) if kind == "gather" else (items, cycles * count)
    outer = int64s(*(number for axis in blocks.outer for number in axis))
    return kernel(name, **choices).prepare(items, cycles, walk=blocks, outer=outer), memory


@functools.lru_cache(maxsize=CACHE_SIZE)
def _turned(kind: str, plan: Indexing, dtype: DType) -> Indexing | None:
    """The plan for a copy of the table whose axes lie as those of the picked operand do, if that copy pays."""
    dim, step, along, inner, _ = walk_of(plan)
    rows = _HALF_ROWS_WORTH_TURNING[kind] if dtype.is_half else _ROWS_WORTH_TURNING
    if not inner or abs(inner[0].table) <= abs(step) or dim > along.extent * rows:
        return None
    shape = plan.table.shape
    order = sorted(range(len(shape)), key=lambda axis: -abs(plan.picked.strides[axis]))
    table = dense_in(order, shape)
    return Indexing(table, plan.picked, plan.ids, axis=plan.axis) if as_transposition(table, plan.table) else None


def _launch(kind: str, table: CpuStorage, picked: CpuStorage, ids: CpuStorage, plan: Indexing) -> None:
    (run, words), size = _prepared(kind, plan, table.dtype, ids.dtype), table.dtype.itemsize
    memory = table.owner.alloc_uninit(int64, count=words) if words else None
    if words is not None:
        run = functools.partial(run, memory=memory.byte_offset if memory else 0)
    run(
        table=table.byte_offset + plan.table.offset * size,
        picked=picked.byte_offset + plan.picked.offset * size,
        ids=ids.byte_offset + plan.ids.offset * ids.dtype.itemsize,
        fault=this_thread.fault.address,
    )


def _run(op: str, kind: str, table: CpuStorage, picked: CpuStorage, ids: CpuStorage, plan: Indexing) -> None:
    if turned := _turned(kind, plan, table.dtype):
        backend = table.owner
        copy = backend.alloc_uninit(table.dtype, count=turned.table.size)
        backend.copy_strided(copy, table, dst_layout=turned.table, src_layout=plan.table)
        _launch(kind, copy, picked, ids, turned)
        if kind != "gather":
            backend.copy_strided(table, copy, dst_layout=plan.table, src_layout=turned.table)
    else:
        _launch(kind, table, picked, ids, plan)
    dim = plan.table.shape[plan.axis]
    raise_if_faulted(op, "ids", ids.dtype, -dim, dim - 1)


class IndexingOps(IndexingByPlan[CpuStorage]):
    @override
    def _gather(self, op: str, dst: CpuStorage, src: CpuStorage, ids: CpuStorage, plan: Indexing) -> None:
        _run(op, "gather", src, dst, ids, plan)

    @override
    def _scatter(self, op: str, dst: CpuStorage, src: CpuStorage, ids: CpuStorage, plan: Indexing, add: bool) -> None:
        _run(op, "add" if add else "set", dst, src, ids, plan)
