"""Plans of the two attention ops."""

from __future__ import annotations

import copy
import math
from dataclasses import dataclass
from typing import Final, Self

from xnpy.core.errors import ArgumentError, DTypeError, needs
from xnpy.core.layout import Layout, broadcast_argument, dense
from xnpy.core.plans.base import Plan, assign, shape_of
from xnpy.core.scalars import as_flag, as_float, as_int, as_size

PAGE_MULTIPLE: Final = 16
"""A page's size is a multiple of this, so that a kernel can copy so many adjacent keys at once."""
_SOFTCAPS: Final = 1e-30, 1e30
"""The range of a soft cap. Within it, the cap and its reciprocal are normal in float32."""


@dataclass(frozen=True, init=False, repr=False, eq=False)
class AnyAttention(Plan):
    """What both plans share, so that one kernel can serve both ops."""

    q: Layout
    k: Layout
    v: Layout
    mask: Layout | None
    causal: bool
    scale: float
    dst: Layout
    window: int | None = None
    softcap: float | None = None
    packed_sequences: int | None = None
    most_pages: int | None = None

    def _read(
        self, q: Layout, k: Layout, v: Layout, mask: Layout | None, causal: bool, scale: float | None, merges: bool
    ) -> None:
        op = "attention"
        batch, heads, queries, dim = shape_of(op, "q", q, "batch", "heads", "queries", "dim")
        pages, kv_heads, keys, _ = shape_of(op, "k", k, "batch", "kv_heads", "keys", "dim")
        shape_of(op, "v", v, "batch", "kv_heads", "keys", "value_dim")
        outer = batch if self.most_pages is None else pages
        if k.shape != (outer, kv_heads, keys, dim):
            raise ArgumentError(needs(op, "k", f"of shape ({outer}, kv_heads, keys, {dim}) for q {q.shape}", k.shape))
        if v.shape[:3] != k.shape[:3]:
            raise ArgumentError(needs(op, "v", f"of shape ({outer}, {kv_heads}, {keys}, value_dim), like k", v.shape))
        if heads and (not kv_heads or heads % kv_heads):
            raise ArgumentError(needs(op, "the heads of k", f"a divisor of q's {heads}", kv_heads))
        if mask is not None:
            if not isinstance(mask, Layout):
                raise DTypeError(needs(op, "mask", "a Layout or None", type(mask).__name__))
            mask = broadcast_argument(op, "mask", mask, (batch, heads, queries, keys))
        scale = 1 / math.sqrt(max(dim, 1)) if scale is None else as_float(op, "scale", scale)
        if not math.isfinite(scale):
            raise ArgumentError(needs(op, "scale", "finite", scale))
        assign(self, q=q, k=k, v=v, mask=mask, causal=as_flag(op, "causal", causal), scale=scale)
        assign(self, dst=self._result(as_flag(op, "merge_heads", merges)))

    def _result(self, merges_heads: bool) -> Layout:
        (batch, heads, queries, _), value_dim = self.q.shape, self.v.shape[3]
        if merges_heads and heads > 1 < queries:
            return dense((batch, queries, heads, value_dim)).permute((0, 2, 1, 3))
        return dense((batch, heads, queries, value_dim))

    def _with_layouts(self, q: Layout, k: Layout, v: Layout, *, merge_heads: bool = False) -> Self:
        """The same attention on other layouts of the same shapes. Heads that are merged stay merged."""
        plan = copy.copy(self)
        assign(plan, q=q, k=k, v=v, dst=self._result(True) if merge_heads else self.dst)
        return plan

    @property
    def is_batched(self) -> bool:
        """Whether it is neither packed nor paged."""
        return self.packed_sequences is None and self.most_pages is None

    @property
    def sequences(self) -> int:
        """How many there are: the batch, or else those that are packed into it."""
        return self.q.shape[0] if self.packed_sequences is None else self.packed_sequences

    @property
    def most_keys(self) -> int:
        """The most keys that one sequence can have."""
        return self.k.shape[2] * (1 if self.most_pages is None else self.most_pages)

    @property
    def reach(self) -> tuple[int, int]:
        """How many keys before its own position a query sees, and how many after it."""
        everything = self.most_keys + self.q.shape[2]
        each_side = everything if self.window is None else min(self.window - 1, everything)
        return each_side, 0 if self.causal else each_side


class Attention(AnyAttention):
    """Strided q, k and v of shape (batch, heads, steps, dim), and a dense result.

    With `merge_heads` the result lies as (batch, queries, heads, value_dim), which is the option "merged_heads".
    k and v may have fewer heads than q. `mask` is stored broadcast to (batch, heads, queries, keys).
    """

    def __init__(
        self,
        q: Layout,
        k: Layout,
        v: Layout,
        mask: Layout | None = None,
        *,
        causal: bool = False,
        scale: float | None = None,
        merge_heads: bool = False,
    ) -> None:
        self._read(q, k, v, mask, causal, scale, merge_heads)


class ExtendedAttention(AnyAttention):
    """`Attention` with a window or a soft cap, or on sequences of different lengths, which take no mask.

    With `packed_sequences`, the option "packed", the batch is 1 and so many sequences share its queries. They share its
    keys too, unless those are paged. With `most_pages`, the option "paged", k and v are (pages, kv_heads, page_size,
    dim), and each sequence has so many entries in a dense table of pages.
    """

    def __init__(
        self,
        q: Layout,
        k: Layout,
        v: Layout,
        mask: Layout | None = None,
        *,
        causal: bool = False,
        scale: float | None = None,
        merge_heads: bool = False,
        window: int | None = None,
        softcap: float | None = None,
        packed_sequences: int | None = None,
        most_pages: int | None = None,
    ) -> None:
        op, (low, high) = "attention", _SOFTCAPS
        if window is not None:
            assign(self, window=as_int(op, "window", window, 1))
        if softcap is not None:
            if not low <= (softcap := as_float(op, "softcap", softcap)) <= high:
                raise ArgumentError(needs(op, "softcap", f"from {low} to {high}, or None for no cap", softcap))
            assign(self, softcap=softcap)
        counts = {"packed_sequences": packed_sequences, "most_pages": most_pages}
        assign(self, **{name: as_size(op, name, count) for name, count in counts.items() if count is not None})
        if mask is not None and not self.is_batched:
            raise ArgumentError(needs(op, "mask", "None for packed or paged sequences", mask))
        self._read(q, k, v, mask, causal, scale, merge_heads)
        if packed_sequences is not None and q.shape[0] != 1:
            raise ArgumentError(needs(op, "the batch of packed sequences", 1, q.shape[0]))
        if most_pages is not None:
            if not k.shape[2] or k.shape[2] % PAGE_MULTIPLE:
                raise ArgumentError(needs(op, "the page size", f"a multiple of {PAGE_MULTIPLE}", k.shape[2]))
            as_int(op, "the slots in a row of the table", self.most_keys, 0, 2**31 - 1)

    @property
    def _bound_counts(self) -> tuple[int, int, int, int]:
        """How many integers kv_len, q_starts, kv_starts and block_table have, where they are given."""
        return self.sequences, self.sequences + 1, self.sequences + 1, self.sequences * (self.most_pages or 0)
