"""The parameters of the larger ops. Each plan is frozen, checks itself, and works out the shape of its result."""

from __future__ import annotations

import copy
import functools
import itertools
import math
from collections.abc import Sequence
from dataclasses import FrozenInstanceError, dataclass
from typing import Any, ClassVar, Final, Self, cast

from xnpy.core.errors import ArgumentError, DTypeError, needs
from xnpy.core.layout import CACHE_SIZE, Layout, Shape, broadcast_argument, dense
from xnpy.core.scalars import as_flag, as_float, as_int, as_ints, as_size

MOST_PADDING: Final = 2**61
"""So that every position in a padded axis is a 64-bit integer."""
SMALL_PADDING: Final = 128
"""Padding or a step up to this is cheap to store or to walk through, however small the input."""
SCALE_BLOCK: Final = 128
"""The side of the square blocks in which checkpoints scale a weight."""
MOST_PARTS: Final = 16
"""In one `Assembly`."""


def _assign(plan: object, **fields: object) -> None:
    vars(plan).update(fields)


class _Plan:
    """Compares by its fields. The methods that a dataclass generates would slow the import, and hash anew each time."""

    __slots__ = ("__dict__", "_hash")
    _hash: int

    def __repr__(self) -> str:
        return f"{type(self).__name__}({', '.join(f'{name}={value!r}' for name, value in vars(self).items())})"

    def __eq__(self, other: object) -> bool:
        return type(other) is type(self) and vars(other) == vars(self)

    def __hash__(self) -> int:
        try:
            return self._hash
        except AttributeError:
            object.__setattr__(self, "_hash", hash(frozenset(vars(self).items())))
            return self._hash

    def __setattr__(self, name: str, value: object) -> None:
        raise FrozenInstanceError(f"cannot assign to {name!r}: a plan is frozen")

    def __getstate__(self) -> dict[str, Any]:
        return vars(self)


def _shape_of(op: str, name: str, layout: Any, *axes: str) -> Shape:
    if not isinstance(layout, Layout):
        raise DTypeError(needs(op, name, "a Layout", type(layout).__name__))
    if len(layout.shape) != len(axes):
        raise ArgumentError(needs(op, name, f"of shape ({', '.join(axes)})", layout.shape))
    return layout.shape


def per_axis(op: str, name: str, value: int | Sequence[int], rank: int, low: int) -> Shape:
    """One integer for all spatial axes, or one for each, as a tuple."""
    if type(value) is int and low <= value <= MOST_PADDING:
        return (value,) * rank
    if type(value) is tuple and len(value) == rank:
        for each in value:
            if type(each) is not int or not low <= each <= MOST_PADDING:
                break
        else:
            return value
    is_sequence = type(value) is tuple or (isinstance(value, Sequence) and not isinstance(value, str))
    values = as_ints(op, name, value if is_sequence else (value,) * rank, low)
    if len(values) != rank:
        raise ArgumentError(needs(op, name, f"one integer, or a sequence of {rank}", value))
    return values


@dataclass(frozen=True, init=False, repr=False, eq=False)
class Assembly(_Plan):
    """Up to 16 parts of dst that share no element. Each is given as its corner in dst, and its source's layout."""

    layouts: tuple[Layout, ...]
    """Of dst, and then of the sources."""
    corners: tuple[Shape, ...]
    writes: ClassVar[int] = 1

    def __init__(self, dst: Layout, parts: Sequence[tuple[Sequence[int], Layout]]) -> None:
        op = "assemble"
        are_pairs = isinstance(parts, tuple | list) and all(type(each) is tuple and len(each) == 2 for each in parts)
        if not are_pairs or not all(isinstance(each, Layout) for each in (dst, *(part[1] for part in parts))):
            raise DTypeError(needs(op, "the arguments", "a Layout and a list of (corner, Layout)", (dst, parts)))
        as_int(op, "the number of parts", len(parts), 1, MOST_PARTS)
        corners, boxes = tuple([as_ints(op, "a corner", corner, 0) for corner, _ in parts]), []
        for corner, (_, layout) in zip(corners, parts, strict=True):
            box = [(start, start + extent) for start, extent in zip(corner, layout.shape, strict=False)]
            has_rank = len(corner) == len(layout.shape) == len(dst.shape)
            if not has_rank or any(stop > extent for (_, stop), extent in zip(box, dst.shape, strict=True)):
                raise ArgumentError(needs(op, "each part", f"within {dst.shape}", f"{layout.shape} at {corner}"))
            boxes += [box] * (layout.size > 0)
        for one, other in itertools.combinations(boxes, 2):
            if all(a[0] < b[1] and b[0] < a[1] for a, b in zip(one, other, strict=True)):
                raise ArgumentError(needs(op, "the parts", "apart", f"the ranges {one} and {other}"))
        _assign(self, layouts=(dst, *(layout for _, layout in parts)), corners=corners)

    def copies(self) -> tuple[tuple[Layout, Layout], ...]:
        """The layouts of each part in dst, and in its source."""
        return _copies_of(self)


@functools.lru_cache(maxsize=CACHE_SIZE)
def _copies_of(plan: Assembly) -> tuple[tuple[Layout, Layout], ...]:
    def placed(corner: Shape, src: Layout) -> Layout:
        distance = sum(start * stride for start, stride in zip(corner, dst.strides, strict=True))
        return Layout(src.shape, dst.strides, dst.offset + distance if src.size else 0)

    dst, *sources = plan.layouts
    return tuple([(placed(corner, src), src) for corner, src in zip(plan.corners, sources, strict=True)])


@dataclass(frozen=True, init=False, repr=False, eq=False)
class Indexing(_Plan):
    """Elements of a table that ids pick along `axis`. On every other axis, `picked` is as long as the table.

    `ids` is stored broadcast to the shape of `picked`.
    """

    table: Layout
    picked: Layout
    ids: Layout
    axis: int

    def __init__(self, table: Layout, picked: Layout, ids: Layout, *, axis: int) -> None:
        op = "Indexing"
        for name, layout in ("table", table), ("picked", picked), ("ids", ids):
            if not isinstance(layout, Layout):
                raise DTypeError(needs(op, name, "a Layout", type(layout).__name__))
        shape, other, axis = table.shape, picked.shape, as_int(op, "axis", axis, 0, len(table.shape) - 1)
        if len(other) != len(shape) or (other[:axis], other[axis + 1 :]) != (shape[:axis], shape[axis + 1 :]):
            raise ArgumentError(needs(op, "picked", f"of shape {shape} but for axis {axis}", other))
        _assign(self, table=table, picked=picked, ids=broadcast_argument(op, "ids", ids, other), axis=axis)


@dataclass(frozen=True, init=False, repr=False, eq=False)
class Gemm(_Plan):
    """A batched product (batch, m, k) @ (batch, k, n). `dst` is dense unless given."""

    lhs: Layout
    rhs: Layout
    dst: Layout
    batch: int
    m: int
    n: int
    k: int

    def __init__(self, lhs: Layout, rhs: Layout, dst: Layout | None = None) -> None:
        batch, m, k = _shape_of("gemm", "lhs", lhs, "batch", "m", "k")
        n = _shape_of("gemm", "rhs", rhs, "batch", "k", "n")[2]
        if rhs.shape != (batch, k, n):
            raise ArgumentError(needs("gemm", "rhs", f"of shape ({batch}, {k}, n) for lhs {lhs.shape}", rhs.shape))
        if dst is not None and _shape_of("gemm", "dst", dst, "batch", "m", "n") != (batch, m, n):
            raise ArgumentError(needs("gemm", "dst", f"of shape {(batch, m, n)}", dst.shape))
        _assign(self, lhs=lhs, rhs=rhs, dst=dst or dense((batch, m, n)), batch=batch, m=m, n=n, k=k)

    def transposed(self) -> Gemm:
        """The same product with every matrix transposed. Its lhs is this plan's rhs."""
        return Gemm(*(layout.permute((0, 2, 1)) for layout in (self.rhs, self.lhs, self.dst)))


@dataclass(frozen=True, init=False, repr=False, eq=False)
class ScaledGemm(_Plan):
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
        _assign(
            self, m=m, n=n, k=k, block_rows=rows, block_cols=cols, round_input=as_flag(op, "round_input", round_input)
        )
        _assign(self, scales=dense((-(-n // rows), -(-k // cols))))


@dataclass(frozen=True, init=False, repr=False, eq=False)
class Rope(_Plan):
    """A dense (batch, heads, steps, head_dim) input, and tables of `table_rows` rows of head_dim / 2.

    Batch entry b's tables start at element `b * table_stride`, so 0 shares one pair of tables.
    """

    shape: Shape
    table_rows: int
    table_stride: int
    size: int
    table_size: int
    """The elements that each of cos and sin must hold."""

    def __init__(self, shape: Sequence[int], *, table_rows: int, table_stride: int = 0) -> None:
        layout = Layout(shape)
        batch, _, _, head_dim = _shape_of("rope", "x", layout, "batch", "heads", "steps", "head_dim")
        if head_dim % 2:
            raise ArgumentError(needs("rope", "head_dim", "even", head_dim))
        table_rows = as_size("rope", "table_rows", table_rows)
        table_stride = as_size("rope", "table_stride", table_stride)
        tables = Layout((batch, table_rows, head_dim // 2), (table_stride, head_dim // 2, 1))
        _assign(self, shape=layout.shape, size=layout.size, table_size=tables.stop)
        _assign(self, table_rows=table_rows, table_stride=tables.strides[0])


@dataclass(frozen=True, init=False, repr=False, eq=False)
class RopeCache(_Plan):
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
        interleaved: bool = False,
    ) -> None:
        op = "rope_and_cache"
        batch, _, steps, dim = _shape_of(op, "q", q, "batch", "heads", "steps", "dim")
        kv_heads = _shape_of(op, "k", k, "batch", "kv_heads", "steps", "dim")[1]
        value_dim = _shape_of(op, "v", v, "batch", "kv_heads", "steps", "value_dim")[3]
        if k.shape != (batch, kv_heads, steps, dim):
            raise ArgumentError(needs(op, "k", f"of shape ({batch}, kv_heads, {steps}, {dim}), like q", k.shape))
        if v.shape[:3] != k.shape[:3]:
            raise ArgumentError(needs(op, "v", f"of shape ({batch}, {kv_heads}, {steps}, value_dim), like k", v.shape))
        if 0 in (*q.shape[1::2], *v.shape[1::2]):
            raise ArgumentError(needs(op, "the heads and dims", "at least 1", f"{q.shape} and {v.shape}"))
        rope = Rope(q.shape, table_rows=table_rows, table_stride=table_stride)
        capacity = as_size(op, "capacity", capacity)
        _assign(self, q=q, k=k, v=v, rope=rope, interleaved=as_flag(op, "interleaved", interleaved))
        _assign(self, k_cache=dense((batch, kv_heads, capacity, dim)), last_pos=min(capacity, rope.table_rows) - steps)
        _assign(self, v_cache=dense((batch, kv_heads, capacity, value_dim)))


@dataclass(frozen=True, init=False, repr=False, eq=False)
class Attention(_Plan):
    """Strided q, k and v of shape (batch, heads, steps, dim), and a dense result.

    With `merge_heads` the result lies as (batch, queries, heads, value_dim), which is the option "merged_heads".
    k and v may have fewer heads than q. `mask` is stored broadcast to (batch, heads, queries, keys).
    """

    q: Layout
    k: Layout
    v: Layout
    mask: Layout | None
    causal: bool
    scale: float
    dst: Layout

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
        op = "attention"
        batch, heads, queries, dim = _shape_of(op, "q", q, "batch", "heads", "queries", "dim")
        _, kv_heads, keys, _ = _shape_of(op, "k", k, "batch", "kv_heads", "keys", "dim")
        value_dim = _shape_of(op, "v", v, "batch", "kv_heads", "keys", "value_dim")[3]
        if k.shape != (batch, kv_heads, keys, dim):
            raise ArgumentError(needs(op, "k", f"of shape ({batch}, kv_heads, keys, {dim}) for q {q.shape}", k.shape))
        if v.shape[:3] != k.shape[:3]:
            raise ArgumentError(needs(op, "v", f"of shape ({batch}, {kv_heads}, {keys}, value_dim), like k", v.shape))
        if heads and (not kv_heads or heads % kv_heads):
            raise ArgumentError(needs(op, "the heads of k", f"a divisor of q's {heads}", kv_heads))
        if mask is not None:
            if not isinstance(mask, Layout):
                raise DTypeError(needs(op, "mask", "a Layout or None", type(mask).__name__))
            mask = broadcast_argument(op, "mask", mask, (batch, heads, queries, keys))
        scale = 1 / math.sqrt(max(dim, 1)) if scale is None else as_float(op, "scale", scale)
        if not math.isfinite(scale):
            raise ArgumentError(needs(op, "scale", "finite", scale))
        _assign(self, q=q, k=k, v=v, mask=mask, causal=as_flag(op, "causal", causal), scale=scale)
        dst = dense((batch, heads, queries, value_dim))
        if as_flag(op, "merge_heads", merge_heads) and heads > 1 < queries:
            dst = dense((batch, queries, heads, value_dim)).permute((0, 2, 1, 3))
        _assign(self, dst=dst)


@dataclass(frozen=True, init=False, repr=False, eq=False)
class _Convolution(_Plan):
    """What both directions share."""

    src: Layout
    weight: Layout
    stride: Shape
    padding: Shape
    dilation: Shape
    groups: int
    dst: Layout
    _is_far_flung: bool
    """Whether the steps or the padding dwarf the operands, which is the option "far_flung" of the convolutions."""

    def _read(
        self,
        family: str,
        src: Layout,
        weight: Layout,
        stride: int | Sequence[int],
        padding: int | Sequence[int],
        dilation: int | Sequence[int],
        groups: int,
    ) -> str:
        """Check and store what both directions share, and return the op's name."""
        axes = ("height", "width") if isinstance(src, Layout) and len(src.shape) > 3 else ("length",)
        op = f"{family}{len(axes)}d"
        channels = _shape_of(op, "x", src, "batch", "channels", *axes)[1]
        kernel = _shape_of(op, "weight", weight, "channels", "channels / groups", *axes)[2:]
        groups = as_int(op, "groups", groups, 1)
        if channels % groups or weight.shape[0] % groups:
            needed = f"a divisor of x's {channels} channels and weight's {weight.shape[0]}"
            raise ArgumentError(needs(op, "groups", needed, groups))
        if 0 in kernel:
            raise ArgumentError(needs(op, "weight", "at least 1 long on each spatial axis", weight.shape))
        _assign(self, src=src, weight=weight, groups=groups, stride=per_axis(op, "stride", stride, len(axes), 1))
        _assign(self, padding=per_axis(op, "padding", padding, len(axes), 0))
        _assign(self, dilation=per_axis(op, "dilation", dilation, len(axes), 1))
        if max(self.padding) > MOST_PADDING:
            raise ArgumentError(needs(op, "padding", "at most 2**61", self.padding))
        return op

    def _set_result(self, op: str, channels: int, extents: Sequence[int]) -> None:
        if min(extents) < 1:
            got = f"{tuple(extents)} from x {self.src.shape} and weight {self.weight.shape}"
            raise ArgumentError(needs(op, "the output", "at least 1 long on each spatial axis", got))
        _assign(self, dst=dense((self.src.shape[0], channels, *extents)))
        plane = [max(pair) for pair in zip(self.src.shape[2:], extents, strict=True)]
        axes = zip(plane, self.stride, self.padding, self.dilation, strict=True)
        _assign(self, _is_far_flung=any(max(steps) > max(n, SMALL_PADDING) for n, *steps in axes))

    def _axes(self) -> list[tuple[int, int, int, int, int]]:
        """The input extent, kernel extent, stride, padding and dilation of each spatial axis."""
        return list(
            zip(self.src.shape[2:], self.weight.shape[2:], self.stride, self.padding, self.dilation, strict=True)
        )

    def _with_layouts(self, src: Layout, weight: Layout, dst: Layout) -> Self:
        """The same convolution of operands that have the same shapes and lie otherwise."""
        if src is self.src and weight is self.weight and dst is self.dst:
            return self
        plan = copy.copy(self)
        _assign(plan, src=src, weight=weight, dst=dst)
        return plan

    def as_2d(self) -> Self:
        """A 1-D plan as a 2-D one of height 1; a 2-D plan as it is."""
        return self if len(self.stride) == 2 else cast(Self, self._with_height())

    @functools.lru_cache(maxsize=CACHE_SIZE)  # noqa: B019 (plans are small values)
    def _with_height(self) -> _Convolution:
        plan = object.__new__(type(self))
        for name, layout in (("src", self.src), ("weight", self.weight), ("dst", self.dst)):
            (*outer, width), (*outer_strides, step) = layout.shape, layout.strides
            _assign(plan, **{name: Layout((*outer, 1, width), (*outer_strides, 0, step), layout.offset)})
        _assign(plan, stride=(1, *self.stride), padding=(0, *self.padding), dilation=(1, *self.dilation))
        _assign(plan, groups=self.groups, _is_far_flung=self._is_far_flung)
        return plan


class Conv(_Convolution):
    """A 1-D or 2-D convolution of a strided (batch, in, ...) input with a strided (out, in / groups, ...) weight."""

    def __init__(
        self,
        src: Layout,
        weight: Layout,
        *,
        stride: int | Sequence[int] = 1,
        padding: int | Sequence[int] = 0,
        dilation: int | Sequence[int] = 1,
        groups: int = 1,
    ) -> None:
        op = self._read("conv", src, weight, stride, padding, dilation, groups)
        if weight.shape[1] * self.groups != src.shape[1]:
            needed = f"of shape (out, {src.shape[1] // self.groups}, ...) for x {src.shape} in {groups} groups"
            raise ArgumentError(needs(op, "weight", needed, weight.shape))
        self._set_result(
            op, weight.shape[0], [(n + 2 * p - d * (k - 1) - 1) // s + 1 for n, k, s, p, d in self._axes()]
        )


class ConvTranspose(_Convolution):
    """A transposed convolution with an (in, out / groups, ...) weight."""

    @property
    def output_padding(self) -> Shape:
        """What `dst` has beyond the plain length of each axis."""
        return tuple(actual - plain for actual, plain in zip(self.dst.shape[2:], self._plain_lengths(), strict=True))

    def _plain_lengths(self) -> list[int]:
        return [(n - 1) * s - 2 * p + d * (k - 1) + 1 for n, k, s, p, d in self._axes()]

    def __init__(
        self,
        src: Layout,
        weight: Layout,
        *,
        stride: int | Sequence[int] = 1,
        padding: int | Sequence[int] = 0,
        output_padding: int | Sequence[int] = 0,
        dilation: int | Sequence[int] = 1,
        groups: int = 1,
    ) -> None:
        op = self._read("conv_transpose", src, weight, stride, padding, dilation, groups)
        if weight.shape[0] != src.shape[1]:
            needed = f"of shape ({src.shape[1]}, out / groups, ...) for x {src.shape}"
            raise ArgumentError(needs(op, "weight", needed, weight.shape))
        if 0 in src.shape[2:]:
            raise ArgumentError(needs(op, "x", "at least 1 long on each spatial axis", src.shape))
        extras = per_axis(op, "output_padding", output_padding, len(self.stride), 0)
        for s, d, extra in zip(self.stride, self.dilation, extras, strict=True):
            if extra >= max(s, d):
                raise ArgumentError(needs(op, "output_padding", f"less than stride {s} or dilation {d}", extra))
        extents = [plain + extra for plain, extra in zip(self._plain_lengths(), extras, strict=True)]
        self._set_result(op, weight.shape[1] * self.groups, extents)


@dataclass(frozen=True, init=False, repr=False, eq=False)
class Pool(_Plan):
    """Windows over a dense (batch, channels, height, width) input. The stride is the window unless given.

    With `ceil_mode`, a last window that passes the padding counts too, if it starts within the input. A mean divides by
    the window's entries within the padding, or without `count_include_pad` by those within the input. Each of the two
    is an option, and is kept only if it changes the result.
    """

    src: Layout
    window: Shape
    stride: Shape
    padding: Shape
    dst: Layout
    ceil_mode: bool
    count_include_pad: bool

    def __init__(
        self,
        shape: Sequence[int],
        window: int | Sequence[int],
        *,
        stride: int | Sequence[int] | None = None,
        padding: int | Sequence[int] = 0,
        ceil_mode: bool = False,
        count_include_pad: bool = True,
    ) -> None:
        op, src = "pool2d", Layout(shape)
        batch, channels, *extents = _shape_of(op, "x", src, "batch", "channels", "height", "width")
        window = per_axis(op, "window", window, 2, 1)
        stride = window if stride is None else per_axis(op, "stride", stride, 2, 1)
        padding = per_axis(op, "padding", padding, 2, 0)
        # So that every window holds a real element.
        if any(2 * p > w for p, w in zip(padding, window, strict=True)):
            raise ArgumentError(needs(op, "padding", f"at most half of the window {window}", padding))
        axes = list(zip(extents, window, stride, padding, strict=True))
        result = whole = [(n + 2 * p - w) // s + 1 for n, w, s, p in axes]
        if as_flag(op, "ceil_mode", ceil_mode):
            result = [min(-((w - n - 2 * p) // s), (n + p - 1) // s) + 1 for n, w, s, p in axes]
        if min(*result, *extents) < 1:
            raise ArgumentError(needs(op, "x", f"no smaller than the window {window} with its padding", src.shape))
        # A window's cost grows with its padding, which no buffer bounds.
        if any(p > max(n, SMALL_PADDING) for n, p in zip(extents, padding, strict=True)):
            raise ArgumentError(needs(op, "padding", f"at most {SMALL_PADDING} or the size of x {src.shape}", padding))
        if any(w > 2 * max(n + 2 * p, SMALL_PADDING) for n, w, _, p in axes):
            raise ArgumentError(needs(op, "window", f"at most {2 * SMALL_PADDING} or twice the padded x", window))
        # Any stride past the padded input gives the same single window.
        stride = tuple([min(s, n + 2 * p) for n, s, p in zip(extents, stride, padding, strict=True)])
        _assign(self, src=src, window=window, stride=stride, padding=padding, dst=dense((batch, channels, *result)))
        counts_padding = as_flag(op, "count_include_pad", count_include_pad) or not any(padding)
        _assign(self, ceil_mode=result != whole, count_include_pad=counts_padding)

    @property
    def is_global(self) -> bool:
        """Whether the one window is the whole plane, which makes this a plain reduction."""
        return self.window == self.src.shape[2:] and not any(self.padding)
