"""A small array notation over the protocol, in which the defaults read like their formulas."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Final, TypeAlias, cast

import numpy as np

from xnpy.core.dtypes import Array, DType, Scalar, bool_, int64
from xnpy.core.kinds import BinaryKind, CompareKind, ReduceKind, UnaryKind
from xnpy.core.layout import CACHE_SIZE, Layout, Shape, broadcast_shapes, dense, permuted_layout, split_at
from xnpy.core.plans import Gemm
from xnpy.core.storage import AnyBackend, Storage

Operand: TypeAlias = "View | Scalar"

SCRATCH_ELEMENTS: Final = 1 << 22
"""Defaults whose temporaries could dwarf their operands work in pieces of about this size."""


_narrowed, _broadcast, _reshaped = (
    cast(Callable[..., Layout], functools.lru_cache(maxsize=CACHE_SIZE)(method))
    for method in (Layout.narrow, Layout.broadcast_to, Layout.reshape)
)


def pieces(total: int, cost: int) -> Iterator[tuple[int, int]]:
    """The (start, count) pieces of `total` entries, each entry needing `cost` elements of scratch."""
    step = max(1, SCRATCH_ELEMENTS // cost)
    for start in range(0, total, step):
        yield start, min(step, total - start)


@dataclass(slots=True, eq=False)
class View:
    """A storage seen through a layout. Arithmetic broadcasts and allocates its result."""

    backend: AnyBackend
    storage: Storage
    layout: Layout

    @staticmethod
    def dense(backend: AnyBackend, storage: Storage, *shape: int) -> View:
        return View(backend, storage, dense(shape))

    @staticmethod
    def of(backend: AnyBackend, constants: Array) -> View:
        return View(backend, backend.from_numpy(constants), dense(constants.shape))

    @property
    def shape(self) -> Shape:
        return self.layout.shape

    @property
    def dtype(self) -> DType:
        return self.storage.dtype

    @property
    def address(self) -> int:
        """The first element's byte offset in the storage's space."""
        return self.storage.byte_offset + self.layout.offset * self.storage.dtype.itemsize

    # Allocation

    def new(self, shape: Shape, dtype: DType | None = None) -> View:
        storage = self.backend.alloc_uninit(dtype or self.dtype, count=math.prod(shape))
        return View(self.backend, storage, dense(shape))

    def full(self, shape: Shape, value: Scalar) -> View:
        return View(self.backend, self.backend.cst(self.dtype, value=value, count=math.prod(shape)), dense(shape))

    def arange(self, start: int, count: int) -> View:
        return View.of(self.backend, np.arange(start, start + count, dtype=np.int64))

    # Views

    def through(self, layout: Layout) -> View:
        return View(self.backend, self.storage, layout)

    def permute(self, *axes: int) -> View:
        return self.through(permuted_layout(self.layout, axes))

    def narrow(self, axis: int, start: int, count: int, step: int = 1) -> View:
        return self.through(_narrowed(self.layout, axis, start, count, step))

    def broadcast_to(self, shape: Shape) -> View:
        return self.through(_broadcast(self.layout, shape))

    def reshape(self, *shape: int) -> View:
        layout = _reshaped(self.layout, shape)
        return self.through(layout) if layout else self.contiguous().through(dense(shape))

    def windows(self, window: Shape, stride: Shape, dilation: Shape, counts: Shape) -> View:
        """The last two axes as (*counts, *window)."""
        *outer, row, column = self.layout.strides
        extents = (*counts, *window)
        steps = (row * stride[0], column * stride[1], row * dilation[0], column * dilation[1])
        strides = [step if extent > 1 else 0 for extent, step in zip(extents, steps, strict=True)]
        return self.through(Layout((*self.shape[:-2], *extents), (*outer, *strides), self.layout.offset))

    # Copies

    def contiguous(self) -> View:
        """A dense view from element 0 on, as the dense ops need."""
        if self.layout is dense(self.layout.shape):
            return self
        if self.layout.is_contiguous:
            offset = self.layout.start
            storage = (
                self.backend.slice(self.storage, offset=offset, count=self.layout.size) if offset else self.storage
            )
            return View(self.backend, storage, dense(self.shape))
        return self.copy()

    def copy(self, dtype: DType | None = None) -> View:
        result = self.new(self.shape, dtype)
        result.assign(self)
        return result

    def astype(self, dtype: DType) -> View:
        return self if dtype is self.dtype else self.copy(dtype)

    def widened(self) -> View:
        return self.astype(self.dtype.compute)

    def padded(self, padding: Shape, value: Scalar) -> View:
        """A copy with `value` on both sides of the last two axes."""
        if not any(padding):
            return self
        *outer, height, width = self.shape
        result = self.full((*outer, height + 2 * padding[0], width + 2 * padding[1]), value)
        result.narrow(-2, padding[0], height).narrow(-1, padding[1], width).assign(self)
        return result

    def assign(self, value: Operand) -> None:
        """Write `value`, broadcast, and rounded if its dtype differs."""
        src = self._operand(value)
        if src.dtype is not self.dtype:
            if src.shape == self.shape and self.layout.is_contiguous:
                self.backend.to_dtype(self.contiguous().storage, src.contiguous().storage, count=self.layout.size)
                return
            src = src.astype(self.dtype)
        layout = src.layout.broadcast_to(self.shape)
        self.backend.copy_strided(self.storage, src.storage, dst_layout=self.layout, src_layout=layout)

    # Arithmetic

    def _operand(self, value: Operand) -> View:
        return value if isinstance(value, View) else self.full((), value)

    def _aligned(self, op: str, other: Operand, dtype: DType, into: View | None) -> tuple[View, View, View]:
        rhs = self._operand(other)
        result = into or self.new(broadcast_shapes(op, self.shape, rhs.shape), dtype)
        return result, self.broadcast_to(result.shape), rhs.broadcast_to(result.shape)

    def binary(self, kind: BinaryKind, other: Operand, into: View | None = None) -> View:
        dst, lhs, rhs = self._aligned(kind, other, self.dtype, into)
        layouts = {"dst_layout": dst.layout, "lhs_layout": lhs.layout, "rhs_layout": rhs.layout}
        self.backend.broadcast_binary(dst.storage, lhs.storage, rhs.storage, kind=kind, **layouts)
        return dst

    def compare(self, kind: CompareKind, other: Operand) -> View:
        dst, lhs, rhs = self._aligned(kind, other, bool_, None)
        layouts = {"dst_layout": dst.layout, "lhs_layout": lhs.layout, "rhs_layout": rhs.layout}
        self.backend.compare(dst.storage, lhs.storage, rhs.storage, kind=kind, **layouts)
        return dst

    def keep(self, condition: View, otherwise: Operand) -> View:
        """This view where `condition` holds, else `otherwise`."""
        other = self._operand(otherwise)
        dst = self.new(broadcast_shapes("where", condition.shape, self.shape, other.shape))
        condition, kept, other = (view.broadcast_to(dst.shape) for view in (condition, self, other))
        self.backend.where(
            dst.storage,
            condition.storage,
            kept.storage,
            other.storage,
            dst_layout=dst.layout,
            condition_layout=condition.layout,
            true_layout=kept.layout,
            false_layout=other.layout,
        )
        return dst

    def unary(self, kind: UnaryKind) -> View:
        result = self.new(self.shape)
        self.backend.unary(result.storage, self.contiguous().storage, kind=kind, count=self.layout.size)
        return result

    def reduce(self, kind: ReduceKind, axis: int) -> View:
        """Reduce floats along `axis`, which stays with length 1."""
        outer, dim, inner = split_at(self.shape, axis)
        result = self.new((*self.shape[:axis], 1, *self.shape[axis + 1 :]))
        self.backend.reduce(result.storage, self.contiguous().storage, kind=kind, outer=outer, dim=dim, inner=inner)
        return result

    def take(self, axis: int, ids: View) -> View:
        outer, dim, inner = split_at(self.shape, axis)
        result = self.new((*self.shape[:axis], *ids.shape, *self.shape[axis + 1 :]))
        buffers = result.storage, self.contiguous().storage, ids.contiguous().storage
        self.backend.index_select(*buffers, outer=outer, dim=dim, inner=inner, id_count=ids.layout.size)
        return result

    def from_zero(self, limit: int) -> View:
        """These integers as int64. A lookup checks on the device that each is from 0 to `limit`."""
        values = self.astype(int64)
        return self.arange(0, limit + 1).take(0, values.keep(values >= 0, limit + 1))

    def __matmul__(self, other: View) -> View:
        plan = Gemm(self.layout, other.layout)
        result = self.new(plan.dst.shape)
        self.backend.gemm(result.storage, self.storage, other.storage, plan=plan)
        return result

    def __add__(self, other: Operand) -> View:
        return self.binary("add", other)

    def __sub__(self, other: Operand) -> View:
        return self.binary("sub", other)

    def __rsub__(self, other: Scalar) -> View:
        return self._operand(other) - self

    def __mul__(self, other: Operand) -> View:
        return self.binary("mul", other)

    def __truediv__(self, other: Operand) -> View:
        return self.binary("div", other)

    def __rtruediv__(self, other: Scalar) -> View:
        return self._operand(other) / self

    def __lt__(self, other: Operand) -> View:
        return self.compare("lt", other)

    def __le__(self, other: Operand) -> View:
        return self.compare("le", other)

    def __ge__(self, other: Operand) -> View:
        return self.compare("ge", other)
