"""The indexing ops."""

import functools
import math
from typing import Final, NamedTuple

from typing_extensions import override

from xnpy.backends.bits import NAMES, WORDS
from xnpy.backends.cuda.arguments import Slots, Struct
from xnpy.backends.cuda.declarations import constant
from xnpy.backends.cuda.faults import OP_CODES
from xnpy.backends.cuda.launch import (
    HALVES,
    INTEGERS,
    NUMBERS,
    PACK_BYTES,
    WIDTHS,
    Instance,
    Template,
    each,
    grid_for,
    threads_and_turns,
    windows_per_row,
)
from xnpy.backends.cuda.memory import CudaOps, CudaStorage
from xnpy.backends.cuda.stream import Grid
from xnpy.backends.index_walk import IndexWalk, walk_of
from xnpy.backends.indexing_by_plan import IndexingByPlan
from xnpy.core.dtypes import DType, float32, int64
from xnpy.core.layout import CACHE_SIZE
from xnpy.core.plans import Indexing

_GATHER_ROWS: Final = Template("indexing.cu", "gather_rows", each(WIDTHS, INTEGERS))
_GATHER: Final = Template("indexing.cu", "gather", each(WIDTHS, INTEGERS))
_GATHER_ACROSS: Final = Template("indexing.cu", "gather_across", each(WIDTHS, INTEGERS))
_SET_FEW: Final = Template("indexing.cu", "set_few", each(WIDTHS, INTEGERS))
_SCATTER_SET: Final = Template("indexing.cu", "scatter_set", each(WIDTHS, INTEGERS))
_CLAIM_ROWS: Final = Template("indexing.cu", "claim_rows", each(INTEGERS))
_SET_ROWS: Final = Template("indexing.cu", "set_rows", each(WIDTHS, INTEGERS))
_SETTLE_DUPLICATES: Final = Template("indexing.cu", "settle_duplicates", each(WIDTHS, INTEGERS))
_SCATTER_ADD: Final = Template("indexing.cu", "scatter_add", each(NUMBERS, INTEGERS))
_ADD_FEW: Final = Template("indexing.cu", "add_few", each(HALVES, INTEGERS))
_SUM_DUPLICATES: Final = Template("indexing.cu", "sum_duplicates", each(HALVES, INTEGERS))
_ADD_TOTALS: Final = Template("indexing.cu", "add_totals", each(HALVES, INTEGERS))
_PLAN, _AXIS = Struct("indexing.cu", "Indexing"), Struct("indexing.cu", "IndexedAxis")

_ALWAYS_FEW: Final = 4
"""Up to this many ids, comparing each with the others always costs less than a second pass over memory."""
_MOST_FEW: Final = 512
_MOST_COMPARISONS: Final = 1 << 28
"""Within both of these bounds, comparing the ids costs less than the further launches."""
_ROWS_FROM: Final = 1 << 19
"""From this many elements on, a scatter of whole rows repays the two launches that find each row's last id."""
_SHORTEST_ROW_BYTES: Final = 64
_SHARING_LINES: Final = constant("indexing.cu", "SHARING_LINES")
_ACROSS_FROM: Final = 1 << 18
"""From this many elements on, `gather_across` fills the card, though each thread takes several."""
_ACROSS_FROM_IDS, _ACROSS_UP_TO_DIM = 8, 1 << 16
"""With fewer ids a warp's stores lie far apart, and longer lines do not stay in the cache together."""


class _Launch(NamedTuple):
    templates: tuple[Template, ...]
    """The kernels to launch in turn. For a sum of many terms into a half type there are none."""
    instance: Instance
    grid: Grid
    plan: Slots


def _slots(op: str, walk: IndexWalk, total: int) -> Slots:
    axes = *walk.inner, walk.along, *walk.outer
    return _PLAN.of(
        op=OP_CODES[op],
        total=total,
        dim=walk.dim,
        step=walk.step,
        count=walk.along.extent,
        id_step=walk.along.ids,
        picked_step=walk.along.picked,
        along=len(walk.inner),
        rank=len(axes),
        axis=[_AXIS.of(**each._asdict()) for each in axes],
    )


def _row_bytes(walk: IndexWalk, dtype: DType) -> int:
    """The bytes of a row, whose elements share an id and are adjacent in both operands. 0 if there are no such rows."""
    row = walk.inner[0] if walk.inner else None
    return row.extent * dtype.itemsize if row and (row.table, row.picked, row.ids) == (1, 1, 0) else 0


def _by_rows(
    template: Template, instance: Instance, op: str, walk: IndexWalk, total: int, windows: int
) -> tuple[_Launch, dict[str, int]]:
    columns, (threads, turns) = walk.inner[0].extent, threads_and_turns(windows)
    total = total // columns * threads
    launch = _Launch((template,), instance, grid_for(total), _slots(op, walk._replace(inner=walk.inner[1:]), total))
    return launch, {"columns": columns, "threads": threads, "turns": turns}


@functools.lru_cache(maxsize=CACHE_SIZE)
def _gathering(op: str, plan: Indexing, dtype: DType, ids: DType, misalignment: int) -> tuple[_Launch, dict[str, int]]:
    """The launch, and the kernel's further arguments. `misalignment` is that of the first picked element."""
    walk, total, instance = walk_of(plan), plan.picked.size, (WORDS[dtype], NAMES[ids])
    if _row_bytes(walk, dtype) < PACK_BYTES:
        is_worth = total >= _ACROSS_FROM and walk.along.extent >= _ACROSS_FROM_IDS and walk.dim <= _ACROSS_UP_TO_DIM
        if is_worth and walk.outer and not (axis := walk.outer[-1]).ids:
            walk, in_line = walk._replace(outer=walk.outer[:-1]), total // axis.extent
            more = {"each": in_line, "lines": axis.extent, "table_step": axis.table, "picked_step": axis.picked}
            total = in_line * -(-axis.extent // _SHARING_LINES)
            return _Launch((_GATHER_ACROSS,), instance, grid_for(total), _slots(op, walk, total)), more
        return _Launch((_GATHER,), instance, grid_for(total), _slots(op, walk, total)), {}
    row_step = math.gcd(*(axis.picked for axis in (*walk.inner[1:], walk.along, *walk.outer) if axis.extent > 1))
    windows = windows_per_row(misalignment, dtype.itemsize, walk.inner[0].extent, row_step)
    return _by_rows(_GATHER_ROWS, instance, op, walk, total, windows)


@functools.lru_cache(maxsize=CACHE_SIZE)
def _setting_rows(
    op: str, plan: Indexing, dtype: DType, ids: DType, misalignment: int
) -> tuple[_Launch, dict[str, int]] | None:
    """As `_gathering`, if the ids are a vector, and name long rows. `misalignment` is that of the table."""
    walk = walk_of(plan)
    others = [axis for axis in (*walk.inner[1:], *walk.outer) if axis.extent > 1]
    if _row_bytes(walk, dtype) < _SHORTEST_ROW_BYTES or any(axis.ids for axis in others):
        return None
    row_step = math.gcd(walk.step, *(axis.table for axis in others))
    windows = windows_per_row(misalignment, dtype.itemsize, walk.inner[0].extent, row_step)
    return _by_rows(_SET_ROWS, (WORDS[dtype], NAMES[ids]), op, walk, plan.picked.size, windows)


@functools.lru_cache(maxsize=CACHE_SIZE)
def _scattering(op: str, plan: Indexing, dtype: DType, ids: DType, add: bool) -> _Launch:
    total, count = plan.picked.size, plan.picked.shape[plan.axis]
    are_few = count <= _ALWAYS_FEW or (count <= _MOST_FEW and total * count <= _MOST_COMPARISONS)
    templates: tuple[Template, ...]
    if not add:
        templates = (_SET_FEW,) if are_few else (_SCATTER_SET, _SETTLE_DUPLICATES)
    else:
        templates = (_SCATTER_ADD,) if not dtype.is_half else (_ADD_FEW,) if are_few else ()
    instance = (NAMES if add else WORDS)[dtype], NAMES[ids]
    return _Launch(templates, instance, grid_for(total), _slots(op, walk_of(plan), total))


class IndexingOps(CudaOps, IndexingByPlan[CudaStorage]):
    @override
    def _gather(self, op: str, dst: CudaStorage, src: CudaStorage, ids: CudaStorage, plan: Indexing) -> None:
        stream, size = self._stream, dst.dtype.itemsize
        picked = dst.byte_offset + plan.picked.offset * size
        ((template,), instance, grid, slots), more = _gathering(op, plan, dst.dtype, ids.dtype, picked % PACK_BYTES)
        template.launch(
            stream,
            instance,
            grid,
            table=src.byte_offset + plan.table.offset * size,
            picked=picked,
            ids=ids.byte_offset + plan.ids.offset * ids.dtype.itemsize,
            fault=stream.fault_address(),
            plan=slots,
            **more,
        )

    @override
    def _scatter(
        self, op: str, dst: CudaStorage, src: CudaStorage, ids: CudaStorage, plan: Indexing, add: bool
    ) -> None:
        stream, size = self._stream, dst.dtype.itemsize
        templates, instance, grid, slots = launch = _scattering(op, plan, dst.dtype, ids.dtype, add)
        table, picked = dst.byte_offset + plan.table.offset * size, src.byte_offset + plan.picked.offset * size
        first_id, fault = ids.byte_offset + plan.ids.offset * ids.dtype.itemsize, stream.fault_address()
        if (
            not add
            and plan.picked.size >= _ROWS_FROM
            and (rows := _setting_rows(op, plan, dst.dtype, ids.dtype, table % PACK_BYTES))
        ):
            (_, instance, grid, slots), more = rows
            last, count = self.alloc_uninit(int64, count=plan.table.shape[plan.axis]), plan.picked.shape[plan.axis]
            given = {"ids": first_id, "fault": fault, "last": last.byte_offset, "plan": slots}
            for raises in (False, True):
                _CLAIM_ROWS.launch(stream, instance[1:], grid_for(count), **given, raises=raises)
            _SET_ROWS.launch(stream, instance, grid, table=table, picked=picked, **given, **more)
            return
        for template in templates:
            template.launch(stream, instance, grid, table=table, picked=picked, ids=first_id, fault=fault, plan=slots)
        if templates:
            return
        if plan.table.is_contiguous and plan.picked.size >= plan.table.size:
            whole = self.slice(dst, offset=plan.table.offset, count=plan.table.size)
            self._add_to_widened(launch, whole, picked, first_id, fault)
        else:
            self._add_by_leaders(launch, plan, table, picked, first_id, fault)

    def _add_to_widened(self, launch: _Launch, table: CudaStorage, picked: int, ids: int, fault: int) -> None:
        """With a term for each element of the table, widening all of it costs less than finding the duplicates."""
        (_, instance, grid, slots), totals = launch, self.alloc_uninit(float32, count=table.length)
        self.to_dtype(totals, table, count=table.length)
        _SCATTER_ADD.launch(
            self._stream, instance, grid, table=totals.byte_offset, picked=picked, ids=ids, fault=fault, plan=slots
        )
        self.to_dtype(table, totals, count=table.length)

    def _add_by_leaders(self, launch: _Launch, plan: Indexing, table: int, picked: int, ids: int, fault: int) -> None:
        (_, instance, grid, slots), stream = launch, self._stream
        axes = enumerate(zip(plan.ids.shape, plan.ids.strides, strict=True))
        slot_count = 2 * math.prod([extent for axis, (extent, stride) in axes if stride or axis == plan.axis])
        zeros = self.cst(int64, value=0, count=slot_count + -(-plan.picked.size // 2))
        hashed, totals = zeros.byte_offset, zeros.byte_offset + slot_count * int64.itemsize
        _SUM_DUPLICATES.launch(
            stream, instance, grid, picked=picked, ids=ids, fault=fault, slots=hashed, totals=totals, plan=slots
        )
        _ADD_TOTALS.launch(
            stream, instance, grid, table=table, ids=ids, fault=fault, slots=hashed, totals=totals, plan=slots
        )
