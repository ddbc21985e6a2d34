"""Plans of the rotary embeddings."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from xnpy.core.errors import ArgumentError, needs
from xnpy.core.layout import Layout, Shape, dense
from xnpy.core.plans.base import Plan, assign, shape_of
from xnpy.core.scalars import as_flag, as_size


@dataclass(frozen=True, init=False, repr=False, eq=False)
class Rope(Plan):
    """A dense (batch, heads, steps, head_dim) input, and tables of `table_rows` rows of `table_width` angles.

    Batch entry b's tables start at element `b * table_stride`, so 0 shares one pair of tables. The width is
    head_dim / 2 unless given. A smaller one is the option "partial_rotation".
    """

    shape: Shape
    table_rows: int
    table_width: int
    table_stride: int
    size: int
    table_size: int
    """The elements that each of cos and sin must hold."""

    def __init__(
        self, shape: Sequence[int], *, table_rows: int, table_stride: int = 0, table_width: int | None = None
    ) -> None:
        layout = Layout(shape)
        batch, _, _, head_dim = shape_of("rope", "x", layout, "batch", "heads", "steps", "head_dim")
        if head_dim % 2:
            raise ArgumentError(needs("rope", "head_dim", "even", head_dim))
        table_rows = as_size("rope", "table_rows", table_rows)
        table_stride = as_size("rope", "table_stride", table_stride)
        width = head_dim // 2 if table_width is None else as_size("rope", "table_width", table_width)
        if not min(head_dim, 1) <= width <= head_dim // 2:
            raise ArgumentError(needs("rope", "table_width", f"from 1 to {head_dim // 2}", width))
        tables = Layout((batch, table_rows, width), (table_stride, width, 1))
        assign(self, shape=layout.shape, size=layout.size, table_size=tables.stop)
        assign(self, table_rows=table_rows, table_stride=tables.strides[0], table_width=width)

    def _for_shape(self, shape: Shape) -> Rope:
        """The plan that uses the same tables on an input of another shape."""
        return Rope(shape, table_rows=self.table_rows, table_stride=self.table_stride, table_width=self.table_width)

    @property
    def _is_partial(self) -> bool:
        return 2 * self.table_width < self.shape[3]


@dataclass(frozen=True, init=False, repr=False, eq=False)
class RopeCache(Plan):
    """Strided q, k and v of shape (batch, heads, steps, dim), and dense caches with `capacity` steps.

    k and v may have other heads than q, and v another dim. `rope` describes q and the tables.
    """

    q: Layout
    k: Layout
    v: Layout
    k_cache: Layout
    v_cache: Layout
    rope: Rope
    interleaved: bool
    last_pos: int
    """The last position from which the steps fit both the tables and the caches."""

    def __init__(
        self,
        q: Layout,
        k: Layout,
        v: Layout,
        *,
        capacity: int,
        table_rows: int,
        table_stride: int = 0,
        table_width: int | None = None,
        interleaved: bool = False,
    ) -> None:
        op = "rope_and_cache"
        batch, _, steps, dim = shape_of(op, "q", q, "batch", "heads", "steps", "dim")
        kv_heads = shape_of(op, "k", k, "batch", "kv_heads", "steps", "dim")[1]
        value_dim = shape_of(op, "v", v, "batch", "kv_heads", "steps", "value_dim")[3]
        if k.shape != (batch, kv_heads, steps, dim):
            raise ArgumentError(needs(op, "k", f"of shape ({batch}, kv_heads, {steps}, {dim}), like q", k.shape))
        if v.shape[:3] != k.shape[:3]:
            raise ArgumentError(needs(op, "v", f"of shape ({batch}, {kv_heads}, {steps}, value_dim), like k", v.shape))
        if 0 in (*q.shape[1::2], *v.shape[1::2]):
            raise ArgumentError(needs(op, "the heads and dims", "at least 1", f"{q.shape} and {v.shape}"))
        rope = Rope(q.shape, table_rows=table_rows, table_stride=table_stride, table_width=table_width)
        capacity = as_size(op, "capacity", capacity)
        assign(self, q=q, k=k, v=v, rope=rope, interleaved=as_flag(op, "interleaved", interleaved))
        assign(self, k_cache=dense((batch, kv_heads, capacity, dim)), last_pos=min(capacity, rope.table_rows) - steps)
        assign(self, v_cache=dense((batch, kv_heads, capacity, value_dim)))
