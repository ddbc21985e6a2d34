"""The elementwise ops."""

import functools
import math
from collections.abc import Iterable
from typing import Final

from typing_extensions import override

from xnpy.backends.bits import NAMES, WORDS
from xnpy.backends.cuda.launch import (
    ALL,
    BLOCK,
    FLOATS,
    INTEGERS,
    NUMBERS,
    PACK_BYTES,
    WIDTHS,
    Instance,
    Template,
    blocks_for,
    each,
    threads_and_turns,
    windows_per_row,
)
from xnpy.backends.cuda.memory import CudaOps, CudaStorage
from xnpy.backends.cuda.stream import Stream
from xnpy.backends.strided_walk import MIRRORED, Walk, walk_of
from xnpy.core.kinds import (
    BINARY_KINDS,
    BOOL_BINARY_KINDS,
    INTEGER_UNARY_KINDS,
    UNARY_KINDS,
    BinaryKind,
    CompareKind,
    UnaryKind,
)
from xnpy.core.layout import CACHE_SIZE, MAX_RANK, Layout

_WINDOWS_PER_BLOCK: Final = 2 * BLOCK


def _same_type(kinds: Iterable[str], dtypes: Iterable[str]) -> list[Instance]:
    return [(kind, dtype, dtype) for kind, dtype in each(kinds, dtypes)]


_BINARY: Final = [*_same_type(BINARY_KINDS, NUMBERS), *_same_type(BOOL_BINARY_KINDS, ["bool"])]
_DENSE_INSTANCES: Final = [
    *_same_type(["fill", "copy"], WIDTHS), *(cast for cast in each(["copy"], ALL, ALL) if cast[1] != cast[2]),
    *_same_type([*UNARY_KINDS, "scale_add"], FLOATS), *_same_type([*INTEGER_UNARY_KINDS, "scale_add"], INTEGERS),
    *_BINARY,
]  # fmt: skip
# The two scalars are of the operands' kind.
_ON_FLOATS: Final = Template(
    "elementwise.cu", "dense", "4q2d", [i for i in _DENSE_INSTANCES if i[2] in FLOATS], enum="Op"
)
_ON_INTEGERS: Final = Template(
    "elementwise.cu", "dense", "6q", [i for i in _DENSE_INSTANCES if i[2] not in FLOATS], enum="Op"
)
_DENSE: Final = {name: _ON_FLOATS if name in FLOATS else _ON_INTEGERS for _, _, name in _DENSE_INSTANCES}
_STRIDED: Final = Template(
    "elementwise.cu",
    "strided",
    "7q41q",
    [*_same_type(["copy", "where"], WIDTHS), *_BINARY, *each(["eq", "ne", "lt", "le"], ["bool"], ALL)],
    enum="Op",
)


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
    address, size, operand_size = dst.byte_offset, dst.dtype.itemsize, lhs.dtype.itemsize
    lanes = PACK_BYTES // (size if size > operand_size else operand_size)
    blocks = -(-(address // size % lanes + count) // (lanes * _WINDOWS_PER_BLOCK))
    template = _DENSE[instance[2]]
    arguments = address, lhs.byte_offset, rhs.byte_offset, count, first, second
    # The smallest ops come this way, so they skip a call.
    if (function := template.loaded.get((stream.device, instance))) is not None:
        stream.launch(function, template.pack_into, arguments, (blocks, BLOCK, 1, 0, 1))
    else:
        template.launch(stream, instance, blocks, *arguments)


@functools.lru_cache(maxsize=CACHE_SIZE)
def _rows(*layouts: Layout) -> tuple[Walk, int, int, tuple[int, ...]]:
    """The walk, the width of a row, the step between dst's rows, and the kernel's `Walk`."""
    walk = walk_of(*layouts)
    (width, *_), *outer = walk.axes
    numbers = (
        len(walk.axes),
        *(number for axis in walk.axes for number in axis),
        *[0] * 5 * (MAX_RANK - len(walk.axes)),
    )
    return walk, width, math.gcd(*(axis[1] for axis in outer)), numbers


def map_strided(stream: Stream, instance: Instance, buffers: tuple[CudaStorage, ...], *layouts: Layout) -> None:
    """`buffers` has four entries, of which a kind ignores those that it has no layout for."""
    walk, width, row_step, numbers = _rows(*layouts)
    addresses = walk.addresses(buffers)
    windows = windows_per_row(
        addresses[0], buffers[0].dtype.itemsize, width, row_step, PACK_BYTES // buffers[2].dtype.itemsize
    )
    threads, turns = threads_and_turns(windows)
    total = layouts[0].size // width * threads
    _STRIDED.launch(stream, instance, blocks_for(total), *addresses, threads, turns, total, *numbers)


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
        map_strided(
            self._stream, ("where", word, word), buffers, dst_layout, condition_layout, true_layout, false_layout
        )
