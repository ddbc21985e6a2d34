"""Attention and the causal mask."""

import dataclasses
import math
from collections.abc import Iterator

import numpy as np

from xnpy.conformance import data
from xnpy.conformance.case import Buffer, Call, Case, call, label, ordered, out
from xnpy.conformance.cases.choices import Grown, pairs
from xnpy.conformance.cases.draws import Draws
from xnpy.conformance.cases.layouts import VIEWS, heads_view, holding, view
from xnpy.core.dtypes import (
    FLOATS,
    INTEGERS,
    Array,
    DType,
    bfloat16,
    bool_,
    float16,
    float32,
    int32,
    int64,
    uint8,
    uint32,
)
from xnpy.core.layout import Layout, Shape
from xnpy.core.plans import Attention
from xnpy.core.scalars import largest

# batch, heads, kv_heads, queries, keys, dim, value_dim
_SIZES = (
    (1, 1, 1, 1, 1, 1, 1), (2, 3, 3, 5, 7, 6, 10), (2, 9, 3, 1, 70, 64, 64), (2, 4, 1, 9, 4, 32, 32),
    (2, 4, 2, 67, 131, 64, 64), (1, 2, 2, 130, 130, 128, 128), (3, 2, 1, 3, 33, 80, 80),
)  # fmt: skip
_MODELS = (
    (1, 8, 2, 1, 4099, 128, 128), (2, 32, 8, 1, 300, 64, 64), (1, 9, 3, 260, 260, 64, 64), (1, 2, 2, 20, 1500, 64, 64),
    (1, 1, 1, 3, 70, 300, 260), (1, 2, 1, 1, 70_001, 2, 2), (1, 12, 1, 2, 90, 256, 256),
    (1, 2, 1, 70, 150, 256, 256), (1, 2, 2, 20, 70, 136, 200), (1, 3, 1, 50, 300, 100, 90),
)  # fmt: skip
_MERGED = ((2, 3, 3, 5, 7, 6, 10), (2, 4, 2, 67, 131, 64, 64), (2, 4, 2, 2, 40, 64, 64), (1, 4, 2, 3, 1500, 64, 64))
_EMPTY = ((0, 2, 1, 3, 4, 8, 8), (2, 2, 1, 0, 4, 8, 8), (2, 2, 1, 3, 0, 8, 8))
_MASKS = ("none", "bool", "additive", "bool-keys", "additive-shared")


def _mask(dtype: DType, kind: str, shape: Shape) -> tuple[Buffer | None, Layout | None]:
    if kind == "none":
        return None, None
    values, _, form = kind.partition("-")
    by_key = shape[0], 1, 1, shape[3]
    extents = {"keys": by_key, "padding": by_key, "shared": shape[2:], "queries": (shape[2], 1)}.get(form, shape)
    layout = view(extents, form if form in VIEWS else "dense")
    if form == "padding":
        kept, hidden = (True, False) if values == "bool" else (0, -largest(dtype))
        # Entry b keeps b halves of its keys, so the first has none.
        entries = data.computed(kind, lambda i: np.where(2 * (i % shape[3]) < i // shape[3] * shape[3], kept, hidden))
    else:
        entries = data.TYPICAL if values == "bool" else data.sprinkled(data.TYPICAL, 0.4, -math.inf)
    return holding({"bool": bool_, "float32": float32}.get(values, dtype), layout, entries), layout


def attend(
    dtype: DType,
    sizes: Shape,
    *,
    causal: bool = False,
    mask: str = "none",
    kv_len: DType | None = None,
    views: str = "dense",
    scale: float | None = None,
    positive: bool = False,
    merge_heads: bool = False,
) -> Call:
    batch, heads, kv_heads, queries, keys, dim, value_dim = sizes
    shapes = (batch, heads, queries, dim), (batch, kv_heads, keys, dim), (batch, kv_heads, keys, value_dim)
    q, k, v = (heads_view(shape, views) for shape in shapes)
    mask_buffer, mask_layout = _mask(dtype, mask, (batch, heads, queries, keys))
    plan = Attention(q, k, v, mask_layout, causal=causal, scale=scale, merge_heads=merge_heads)
    lengths = kv_len and Buffer(
        kv_len, batch, data.values(*(min(n, kv_len.integer_range[-1]) for n in (keys * 2 // 3, keys, 0)))
    )
    name = label(sizes, causal=causal, mask=mask, kv_len=kv_len, views=views, scale=scale)
    operands = [holding(dtype, layout, data.normal()) for layout in (q, k, v)]
    name = f"merged-heads,{name}" if merge_heads else name
    if positive:
        name, operands[2] = f"positive,{name}", holding(dtype, v, data.uniform(0.5, 1))
    return call("attention", dtype, name, out(dtype, plan.dst.size), *operands, mask_buffer, lengths, plan=plan)


def with_lengths(case: Call, lengths: data.Data) -> Call:
    """The case with these values for its kv_len."""
    kv_len = Buffer(int64, case.options["plan"].q.shape[0], lengths)
    return dataclasses.replace(case, arguments=(*case.arguments[:5], kv_len))


def _with_nan_past(case: Call, used: int) -> Call:
    """Dense k and v with NaN in every key from `used` on, which is also every entry's kv_len."""
    _, _, keys, dim = case.options["plan"].k.shape

    def draw(random: data.Random, dtype: DType, count: int) -> Array:
        return np.where(np.arange(count) // dim % keys < used, random.normal(size=count), np.nan)

    dst, q, _, _, mask, _ = case.arguments
    cache = holding(case.dtype, case.options["plan"].k, data.Data(f"normal, NaN from key {used} on", draw))
    lengths = Buffer(int64, case.options["plan"].q.shape[0], data.values(used))
    return dataclasses.replace(case, id=f"{case.id},nan-past-{used}", arguments=(dst, q, cache, cache, mask, lengths))


def _tiled(dtype: DType) -> Iterator[Case]:
    """Kernels for many queries have a tile for each of a few head widths, and a path for each kind of mask."""
    for turn, dim in enumerate((8, 72, 96, 104, 136, 192, 200)):
        for mask in ("none", "additive-keys", "bool"):
            yield attend(dtype, (2, 2, 1, 129, 257 + turn, dim, dim), causal=turn % 2 == 0, mask=mask, views="by-step")
    yield attend(dtype, (1, 2, 2, 140, 140, 192, 128), causal=True)
    for turn, values in enumerate(("bool", "additive", "float32")):
        for form in ("keys", "padding", "queries", "offset", "transposed"):
            for keys, dim in ((256, 64), (301, 128 + 128 * (turn % 2))):
                yield attend(dtype, (3, 1, 1, 70, keys, dim, dim), mask=f"{values}-{form}")
    for views in ("repeat-first", "padded"):
        yield attend(dtype, (2, 2, 2, 30, 128, 64, 64), views=views)
    # Scores so large that rounding their peak matters.
    yield attend(dtype, (1, 2, 2, 70, 300, 64, 64), scale=1e9)
    # More tiles of queries than a card has processors, for a few rounds or for many.
    for heads, keys in ((23, 300), (50, 256), (50, 257), (67, 256), (67, 257)):
        yield attend(dtype, (3, heads, 1, 129, keys, 8, 8), causal=True, kv_len=int32)
    yield _with_nan_past(attend(dtype, (1, 2, 2, 140, 400, 64, 64)), 300)


def _drawn() -> Iterator[Case]:
    """q, k and v each have a layout of their own."""
    for number in range(40):
        draws = Draws("attention", number)
        batch, kv_heads, group = (draws.one_of(1, 2) for _ in range(3))
        queries, keys = draws.one_of(1, 1, 4, 5, 20), draws.one_of(2, 19)
        dim, value_dim = (draws.one_of(2, 8, 24) for _ in range(2))
        shapes = (kv_heads * group, queries, dim), (kv_heads, keys, dim), (kv_heads, keys, value_dim)
        q, k, v = (draws.layout((batch, *shape), may_repeat=True) for shape in shapes)
        plan = Attention(q, k, v, None, causal=draws.one_in(2))
        operands = [holding(float32, layout, data.normal()) for layout in (q, k, v)]
        dst = out(float32, plan.dst.size)
        yield call("attention", float32, label("drawn", number), dst, *operands, None, None, plan=plan)


def cases() -> Iterator[Case]:
    for dtype in ordered(FLOATS):
        for each in pairs(
            shape=((0, 3, 4), (1, 1, 1), (3, 5, 9), (2, 33, 65), (1, 70_001, 2)), offset=(0, 4, -2, 2**62)
        ):
            (batch, queries, keys), name = each["shape"], label(each["shape"], offset=each["offset"])
            scores = Buffer(dtype, batch * queries * keys + 1, data.MIXED, 1)
            yield call(
                "apply_causality_mask",
                dtype,
                name,
                scores,
                batch=batch,
                queries=queries,
                keys=keys,
                offset=each["offset"],
            )
        for each in pairs(
            sizes=_SIZES,
            causal=(False, True),
            mask=_MASKS,
            kv_len=Grown((None, uint8, int32, uint32, int64), (None, *ordered(INTEGERS))),
            views=("dense", "cache", "by-step", "offset", "transposed", "flipped"),
            scale=(None, 0.7, -0.2),
        ):
            yield attend(dtype, **each)
        for sizes in (*_MODELS, *_EMPTY):
            yield attend(dtype, sizes, causal=True, views="cache")
            yield attend(dtype, sizes, kv_len=int64)
        yield attend(dtype, (1, 2, 2, 70, 200, 64, 64), scale=30.0)
        for sizes in _MERGED:
            yield attend(dtype, sizes, causal=True, views="by-step", merge_heads=True)
        for queries in (1, 20):
            # A repeated element must not also fill the lanes past the end of a row.
            yield attend(dtype, (2, 2, 1, queries, 9, 5, 3), views="repeat-last")
        for queries in (1, 20):
            # Positive terms, whose sum stalls if it is kept in a half type.
            yield attend(dtype, (1, 1, 1, queries, 4099, 32, 32), positive=True)
        for queries in (1, 70):
            for used in (0, 37, 128):
                yield _with_nan_past(attend(dtype, (2, 4, 2, queries, 200, 64, 64), causal=True), used)
    for dtype in (float16, bfloat16):
        yield from _tiled(dtype)
    # More keys and values than a cache holds, so that a backend may take the heads in sections.
    yield attend(bfloat16, (7, 1, 1, 17, 11_000, 128, 128), causal=True, views="repeat-first")
    yield attend(float32, (1, 1, 1, 70_001, 3, 2, 2))
    many = Buffer(float32, 70_001 * 4)
    yield call("apply_causality_mask", float32, "many-batches", many, batch=70_001, queries=2, keys=2)
    for queries in (1, 70):
        good = attend(float32, (2, 2, 1, queries, 5, 8, 8))
        for bad in (6, -1, 2**32 + 1):
            arguments = (*good.arguments[:5], Buffer(int64, 2, data.values(5, bad)))
            name = f"attention/float32/{label('bad-kv-len', bad, queries=queries)}"
            yield dataclasses.replace(good, id=name, arguments=arguments, raises=IndexError)
    for queries in (1, 20):
        # Only the keys, or only the values, are wider than a tile may be.
        for dim, value_dim in ((257, 8), (8, 257), (520, 8), (8, 520)):
            yield attend(float32, (1, 2, 1, queries, 19, dim, value_dim))
    yield from _drawn()
