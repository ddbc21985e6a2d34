"""The elementwise ops."""

import functools
import math
from collections.abc import Iterable
from typing import Final

from typing_extensions import override

from xnpy.backends.as_programs import one_step
from xnpy.backends.bits import NAMES, WORDS
from xnpy.backends.cuda import programs
from xnpy.backends.cuda.arguments import Slots, Struct
from xnpy.backends.cuda.declarations import constant
from xnpy.backends.cuda.launch import (
    ALL,
    BLOCK,
    COMPUTABLE,
    FLOATS,
    INTEGERS,
    NUMBERS,
    PACK_BYTES,
    WIDTHS,
    Instance,
    Template,
    each,
    grid_for,
    grid_of,
    threads_and_turns,
    windows_per_row,
)
from xnpy.backends.cuda.memory import CudaOps, CudaStorage
from xnpy.backends.cuda.stream import Grid, Stream
from xnpy.backends.cuda.strided_walk import Walk, walk_of
from xnpy.backends.transposition import as_transposition
from xnpy.core.dtypes import DType
from xnpy.core.kinds import (
    BINARY_KINDS,
    BOOL_BINARY_KINDS,
    COMPARE_KINDS,
    INTEGER_UNARY_KINDS,
    MIRRORED,
    UNARY_KINDS,
    BinaryKind,
    CompareKind,
    UnaryKind,
)
from xnpy.core.layout import CACHE_SIZE, Layout
from xnpy.core.programs.plans import ProgramPlan
from xnpy.core.programs.program import StepKind
from xnpy.core.scalars import as_signed

_WINDOWS_PER_BLOCK: Final = constant("elementwise.cu", "WINDOWS") * BLOCK
_ONE_BLOCK, _ALWAYS_ONE_BLOCK = grid_of(1), 2 * _WINDOWS_PER_BLOCK - 1
"""This many elements fit one block in any dtype: a window holds two or more, but the first may hold only one."""


def _same_type(kinds: Iterable[str], dtypes: Iterable[str]) -> list[Instance]:
    return [(kind, dtype, dtype) for kind, dtype in each(kinds, dtypes)]


_BINARY: Final = [*_same_type(BINARY_KINDS, NUMBERS), *_same_type(BOOL_BINARY_KINDS, ["bool"])]
_COMPARISONS: Final = [kind for kind in COMPARE_KINDS if kind not in MIRRORED]
_DENSE_INSTANCES: Final = [
    *_same_type(["fill", "copy"], WIDTHS), *(cast for cast in each(["copy"], ALL, ALL) if cast[1] != cast[2]),
    *_same_type([*UNARY_KINDS, "scale_add"], FLOATS), *_same_type([*INTEGER_UNARY_KINDS, "scale_add"], INTEGERS),
    *_BINARY,
]  # fmt: skip
_DENSE: Final = Template("elementwise.cu", "dense", _DENSE_INSTANCES, scope="Op")
_STRIDED: Final = Template(
    "elementwise.cu",
    "strided",
    [*_same_type(["copy", "where"], WIDTHS), *_BINARY, *each(_COMPARISONS, ["bool"], COMPUTABLE)],
    scope="Op",
)
PROGRAM_FROM: Final = 1 << 16
"""Fewer elements than this take no longer than a launch in any order, so they are not worth compiling a program."""
_SHORT_ROW, _SHORT_ROWS_FROM = 64, 1 << 21
"""Rows below the first length count as short, in a result of at least the second size."""
_WALK, _WALK_AXIS = Struct("elementwise.cu", "Walk"), Struct("elementwise.cu", "WalkAxis")


def map_dense(
    stream: Stream,
    instance: Instance,
    count: int,
    dst: CudaStorage,
    lhs: CudaStorage,
    rhs: CudaStorage,
    first: float = 0,
    second: float = 0,
) -> None:
    """`instance` is the kind, then the dtypes that the kernel sees for the result and the operands."""
    # A small op spends most of its time on the host, so it skips the arithmetic of the grid.
    if count <= _ALWAYS_ONE_BLOCK:
        grid = _ONE_BLOCK
    else:
        size, operand_size = dst.dtype.itemsize, lhs.dtype.itemsize
        lanes = PACK_BYTES // (size if size > operand_size else operand_size)
        grid = -(-(dst.byte_offset // size % lanes + count) // (lanes * _WINDOWS_PER_BLOCK)), BLOCK, 1, 0, 1
    _DENSE.launch(
        stream,
        instance,
        grid,
        dst=dst.byte_offset,
        lhs=lhs.byte_offset,
        rhs=rhs.byte_offset,
        count=count,
        first=first,
        second=second,
    )


@functools.lru_cache(maxsize=CACHE_SIZE)
def _rows(misalignment: int, size: int, operand_size: int, *layouts: Layout) -> tuple[Walk, Grid, int, int, int, Slots]:
    """The walk and the grid, then the kernel's `threads`, `turns`, `total` and `walk`. The sizes are in bytes."""
    walk = walk_of(*layouts)
    (width, *_), *outer = walk.axes
    first, row_step = misalignment + walk.offsets[0] * size, math.gcd(*(axis[1] for axis in outer))
    threads, turns = threads_and_turns(windows_per_row(first, size, width, row_step, PACK_BYTES // operand_size))
    total = layouts[0].size // width * threads
    axes = [_WALK_AXIS.of(extent=extent, stride=strides) for extent, *strides in walk.axes]
    return walk, grid_for(total), threads, turns, total, _WALK.of(rank=len(axes), axis=axes)


def map_strided(stream: Stream, instance: Instance, buffers: tuple[CudaStorage, ...], *layouts: Layout) -> None:
    """`buffers` has four entries, of which a kind ignores those that it has no layout for."""
    result, operand_size = buffers[0], buffers[2].dtype.itemsize
    misalignment = result.byte_offset % PACK_BYTES
    walk, grid, threads, turns, total, axes = _rows(misalignment, result.dtype.itemsize, operand_size, *layouts)
    dst, a, b, c = walk.addresses(buffers)
    _STRIDED.launch(
        stream, instance, grid, dst=dst, a=a, b=b, c=c, threads=threads, turns=turns, total=total, walk=axes
    )


@functools.lru_cache(maxsize=CACHE_SIZE)
def as_program(kind: StepKind | None, dtype: DType, dst: Layout, *sources: Layout) -> ProgramPlan | None:
    """The op as a program, where `strided` is slow: for a transposed source, or short rows that end within a pack."""
    row = walk_of(dst, *sources).axes[0][0]
    has_short_rows = dst.size >= _SHORT_ROWS_FROM and row < _SHORT_ROW and row * dtype.itemsize % PACK_BYTES
    if not (has_short_rows or any(as_transposition(dst, each) for each in sources)):
        return None
    plan = ProgramPlan(one_step(kind, dtype), dst.shape, (dst, *sources))
    return plan if programs.fits(plan) else None


class ElementwiseOps(CudaOps):
    @override
    def unary(
        self, dst: CudaStorage, src: CudaStorage, /, *, kind: UnaryKind, count: int, parameter: float = 0.0
    ) -> None:
        dtype = NAMES[dst.dtype]
        map_dense(self._stream, (kind, dtype, dtype), count, dst, src, src, parameter if dst.dtype.is_float else 0)

    @override
    def binary(self, dst: CudaStorage, lhs: CudaStorage, rhs: CudaStorage, /, *, kind: BinaryKind, count: int) -> None:
        dtype = NAMES[dst.dtype]
        map_dense(self._stream, (kind, dtype, dtype), count, dst, lhs, rhs)

    @override
    def scale_add(self, dst: CudaStorage, src: CudaStorage, /, *, scale: float, add: float, count: int) -> None:
        dtype = NAMES[dst.dtype]
        if dtype == "uint64":
            scale, add = as_signed(int(scale)), as_signed(int(add))
        map_dense(self._stream, ("scale_add", dtype, dtype), count, dst, src, src, scale, add)

    @override
    def broadcast_binary(
        self,
        dst: CudaStorage,
        lhs: CudaStorage,
        rhs: CudaStorage,
        /,
        *,
        kind: BinaryKind,
        dst_layout: Layout,
        lhs_layout: Layout,
        rhs_layout: Layout,
    ) -> None:
        if dst_layout.size >= PROGRAM_FROM and (
            plan := as_program(kind, dst.dtype, dst_layout, lhs_layout, rhs_layout)
        ):
            programs.run(self, (dst, lhs, rhs), plan)
            return
        dtype = NAMES[dst.dtype]
        map_strided(self._stream, (kind, dtype, dtype), (dst, lhs, rhs, rhs), dst_layout, lhs_layout, rhs_layout)

    @override
    def compare(
        self,
        dst: CudaStorage,
        lhs: CudaStorage,
        rhs: CudaStorage,
        /,
        *,
        kind: CompareKind,
        dst_layout: Layout,
        lhs_layout: Layout,
        rhs_layout: Layout,
    ) -> None:
        if dst_layout.size >= PROGRAM_FROM and (
            plan := as_program(kind, lhs.dtype, dst_layout, lhs_layout, rhs_layout)
        ):
            programs.run(self, (dst, lhs, rhs), plan)
            return
        if kind in MIRRORED:
            kind, lhs, rhs, lhs_layout, rhs_layout = MIRRORED[kind], rhs, lhs, rhs_layout, lhs_layout
        map_strided(
            self._stream, (kind, "bool", NAMES[lhs.dtype]), (dst, lhs, rhs, rhs), dst_layout, lhs_layout, rhs_layout
        )

    @override
    def where(
        self,
        dst: CudaStorage,
        condition: CudaStorage,
        on_true: CudaStorage,
        on_false: CudaStorage,
        /,
        *,
        dst_layout: Layout,
        condition_layout: Layout,
        true_layout: Layout,
        false_layout: Layout,
    ) -> None:
        word, buffers = WORDS[dst.dtype], (dst, condition, on_true, on_false)
        layouts = dst_layout, condition_layout, true_layout, false_layout
        if dst_layout.size >= PROGRAM_FROM and (plan := as_program("where", dst.dtype, *layouts)):
            programs.run(self, buffers, plan)
            return
        map_strided(self._stream, ("where", word, word), buffers, *layouts)
