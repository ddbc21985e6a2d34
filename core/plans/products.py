"""Plans of the matrix products."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Final

from xnpy.core.errors import ArgumentError, needs
from xnpy.core.formats import BLOCK_FORMATS, QuantFormat
from xnpy.core.layout import Layout, dense
from xnpy.core.plans.base import Plan, assign, per_axis, shape_of
from xnpy.core.scalars import as_flag, as_int, as_size

SCALE_BLOCK: Final = 128
"""The side of the square blocks in which checkpoints scale a weight."""
MOST_PAIRS, MOST_EXPERTS = 2**30, 2**16
"""The most ids and experts in an `ExpertGemm`. Kernels count ids in 32 bits, and keep a counter for each expert."""


@dataclass(frozen=True, init=False, repr=False, eq=False)
class Gemm(Plan):
    """A batched product (batch, m, k) @ (batch, k, n). `dst` is dense unless given."""

    lhs: Layout
    rhs: Layout
    dst: Layout
    batch: int
    m: int
    n: int
    k: int

    def __init__(self, lhs: Layout, rhs: Layout, dst: Layout | None = None) -> None:
        batch, m, k = shape_of("gemm", "lhs", lhs, "batch", "m", "k")
        n = shape_of("gemm", "rhs", rhs, "batch", "k", "n")[2]
        if rhs.shape != (batch, k, n):
            raise ArgumentError(needs("gemm", "rhs", f"of shape ({batch}, {k}, n) for lhs {lhs.shape}", rhs.shape))
        if dst is not None and shape_of("gemm", "dst", dst, "batch", "m", "n") != (batch, m, n):
            raise ArgumentError(needs("gemm", "dst", f"of shape {(batch, m, n)}", dst.shape))
        assign(self, lhs=lhs, rhs=rhs, dst=dst or dense((batch, m, n)), batch=batch, m=m, n=n, k=k)

    def transposed(self) -> Gemm:
        """The same product with every matrix transposed. Its lhs is this plan's rhs."""
        return Gemm(*(layout.permute((0, 2, 1)) for layout in (self.rhs, self.lhs, self.dst)))


@dataclass(frozen=True, init=False, repr=False, eq=False)
class ScaledGemm(Plan):
    """A dense (m, k) input times a dense (n, k) weight transposed, whose blocks of rows and columns share one scale.

    A block is the whole weight unless given. One that is narrower than k is a multiple of 128 columns wide.
    """

    m: int
    n: int
    k: int
    block_rows: int
    block_cols: int
    """Both are from 1 to the weight's own extent."""
    scales: Layout
    """Dense, with an entry for each block. The last blocks on each axis may be cut short."""
    round_input: bool

    def __init__(
        self, m: int, n: int, k: int, *, block: Sequence[int] | None = None, round_input: bool = False
    ) -> None:
        op = "scaled_gemm"
        m, n, k = as_size(op, "m", m), as_size(op, "n", n), as_size(op, "k", k)
        whole = max(n, 1), max(k, 1)
        rows, cols = whole if block is None else map(min, per_axis(op, "block", block, 2, 1), whole)
        if cols < k and cols % SCALE_BLOCK:
            raise ArgumentError(needs(op, "block", f"a multiple of {SCALE_BLOCK} columns wide, or all {k}", block))
        round_input = as_flag(op, "round_input", round_input)
        assign(self, m=m, n=n, k=k, block_rows=rows, block_cols=cols, round_input=round_input)
        assign(self, scales=dense((-(-n // rows), -(-k // cols))))


@dataclass(frozen=True, init=False, repr=False, eq=False)
class ExpertGemm(Plan):
    """Dense (tokens, used) ids into a strided (experts, n, k) weight, and a dense (tokens, used, n) result.

    The input is dense, of shape (tokens, used, k), or (tokens, k) if a token's experts share it. With a `format`, the
    weight is contiguous, and its last axis counts the bytes of a packed row.
    """

    src: Layout
    ids: Layout
    weight: Layout
    dst: Layout
    format: QuantFormat | None
    experts: int
    n: int
    k: int
    pairs_per_row: int
    """How many adjacent ids multiply one row of the input."""

    def __init__(
        self, src: Sequence[int], ids: Sequence[int], weight: Layout, *, format: QuantFormat | None = None
    ) -> None:
        op, rows, chosen = "expert_linear", Layout(src), Layout(ids)
        tokens, used = shape_of(op, "ids", chosen, "tokens", "used")
        experts, n, k = shape_of(op, "weight", weight, "experts", "out", "in")
        if format is not None:
            if not isinstance(format, str) or format not in BLOCK_FORMATS:
                raise ArgumentError(needs(op, "format", f"None or one of {', '.join(BLOCK_FORMATS)}", repr(format)))
            blocks, rest = divmod(k, BLOCK_FORMATS[format].block_bytes)
            if rest or not weight.is_contiguous:
                raise ArgumentError(needs(op, "weight", f"contiguous rows of whole {format} blocks", weight))
            k = blocks * BLOCK_FORMATS[format].block_values
        if rows.shape not in ((tokens, k), (tokens, used, k)):
            needed = f"of shape ({tokens}, {k}) or ({tokens}, {used}, {k}) for these ids and this weight"
            raise ArgumentError(needs(op, "x", needed, rows.shape))
        as_int(op, "the number of ids", chosen.size, 0, MOST_PAIRS)
        as_int(op, "the number of experts", experts, 0, MOST_EXPERTS)
        assign(self, src=rows, ids=chosen, weight=weight, dst=dense((tokens, used, n)), format=format)
        assign(self, experts=experts, n=n, k=k, pairs_per_row=used if len(rows.shape) == 2 else 1)
