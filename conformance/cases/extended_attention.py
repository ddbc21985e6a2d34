"""Attention with a window, a soft cap or sinks, on a batch and on packed and paged sequences."""

import dataclasses
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any, Final

import numpy as np

from xnpy.conformance import data
from xnpy.conformance.case import Buffer, Call, Case, Literal, call, label, ordered, out
from xnpy.conformance.cases.attention import attend
from xnpy.conformance.cases.choices import dtypes_among, pairs
from xnpy.conformance.cases.layouts import holding, view
from xnpy.conformance.reference.arrays import read
from xnpy.core.dtypes import FLOATS, INTEGERS, Array, DType, bfloat16, float16, float32, int32, int64
from xnpy.core.layout import Layout, Shape
from xnpy.core.plans import ExtendedAttention

_OP: Final = "extended_attention"
_POSITIONS: Final = {"kv_len": 5, "q_starts": 7, "kv_starts": 8, "block_table": 9}

# heads, kv_heads, dim, value_dim
_HEADS: Final = (2, 2, 6, 10), (4, 1, 64, 64), (6, 2, 128, 128), (10, 1, 32, 32), (2, 1, 256, 256)
_SEQUENCES: Final[dict[str, tuple[Shape, Shape]]] = {
    "one": ((20,), (20,)),
    "mixed": ((1, 0, 37, 2, 9, 1), (70, 5, 37, 33, 1, 0)),
    "decoding": ((1,) * 5, (17, 1, 300, 64, 0)),
    "drafts": ((4, 3, 5), (40, 129, 5)),
    "tiles": ((130, 3, 70), (130, 40, 270)),
}
"""For each named batch, the number of queries and the number of keys in each of its sequences."""
_SCORING: Final[dict[str, Any]] = {
    "window": (None, 1, 20, 100),
    "softcap": (None, 1.5),
    "sinks": ("none", "own", "wide"),
}


def _sinks(dtype: DType, kind: str, heads: int) -> Buffer | None:
    """Logits that are large enough to take a good share of the softmax. A few are -inf, and take none."""
    logits = data.sprinkled(data.normal(2.0, 2.0), 0.1, -math.inf)
    return None if kind == "none" else Buffer(dtype.compute if kind == "wide" else dtype, heads, logits)


def batched(
    dtype: DType,
    sizes: Shape,
    window: int | None = None,
    softcap: float | None = None,
    sinks: str = "none",
    **rest: Any,
) -> Call:
    plain = attend(dtype, sizes, **rest)
    old = plain.options["plan"]
    settings = {"causal": old.causal, "scale": old.scale, "merge_heads": not old.dst.is_contiguous}
    plan = ExtendedAttention(old.q, old.k, old.v, old.mask, window=window, softcap=softcap, **settings)
    name = label(plain.label, window=window, softcap=softcap, sinks=sinks)
    return call(_OP, dtype, name, *plain.arguments, _sinks(dtype, sinks, sizes[1]), None, None, None, plan=plan)


def _by_head(shape: Shape, kind: str) -> Layout:
    """A buffer of shape (outer, tokens, heads, dim), viewed with the heads before the tokens."""
    outer, tokens, heads, dim = shape
    projected = Layout((outer, tokens, heads + 2, dim)).narrow(2, 1, heads)
    return (projected if kind == "projected" else view(shape, kind)).permute((0, 2, 1, 3))


def _nan_outside(dtype: DType, layout: Layout, is_used: Array) -> Buffer:
    """Normal values, with NaN in each token that `is_used`, of shape (outer, tokens), leaves out."""

    def draw(random: data.Random, dtype: DType, count: int) -> Array:
        values = random.normal(size=count)
        np.moveaxis(read(values, layout), 2, 1)[~is_used] = np.nan
        return values

    return holding(dtype, layout, data.Data("normal, and NaN where it is not in use", draw))


def _end_to_end(
    dtype: DType, counts: Shape, margin: int, heads: int, dim: int, views: str, integers: DType
) -> tuple[Layout, Buffer, Buffer]:
    """The layout, the tokens and the starts of sequences with `margin` unused tokens before and after them."""
    starts = list(itertools.accumulate(counts, initial=margin))
    layout, tokens = _by_head((1, starts[-1] + margin, heads, dim), views), np.arange(starts[-1] + margin)
    is_used = ((tokens >= margin) & (tokens < starts[-1]))[None]
    return layout, _nan_outside(dtype, layout, is_used), Buffer(integers, len(starts), data.values(*starts))


def _counts(sequences: str | tuple[Shape, Shape]) -> tuple[Shape, Shape, str]:
    if isinstance(sequences, str):
        return *_SEQUENCES[sequences], sequences
    return *sequences, label(len(sequences[0]), tuple(map(sum, sequences)))


def packed(
    dtype: DType,
    sequences: str | tuple[Shape, Shape],
    heads: Shape,
    *,
    margin: int = 0,
    views: str = "dense",
    integers: DType = int64,
    sinks: str = "none",
    **settings: Any,
) -> Call:
    (queries, keys, name), (q_heads, kv_heads, dim, value_dim) = _counts(sequences), heads
    layouts, tokens, (q_starts, kv_starts, _) = zip(
        *(
            _end_to_end(dtype, counts, margin, count, width, views, integers)
            for counts, count, width in ((queries, q_heads, dim), (keys, kv_heads, dim), (keys, kv_heads, value_dim))
        ),
        strict=True,
    )
    plan = ExtendedAttention(*layouts, packed_sequences=len(queries), **{"merge_heads": True, **settings})
    name = label("packed", name, heads, views, integers, margin=margin, sinks=sinks, **settings)
    further = None, None, _sinks(dtype, sinks, q_heads), q_starts, kv_starts, None
    return call(_OP, dtype, name, out(dtype, plan.dst.size), *tokens, *further, plan=plan)


def _page_table(queries: Shape, keys: Shape, page_size: int, window: int | None) -> tuple[Array, Array]:
    """The block table, and which slots are in use. Unused entries are out of range, and page 0 is free."""
    counts = [-(-count // page_size) for count in keys]
    free = (np.random.default_rng(0).permutation(sum(counts)) + 1).tolist()
    table, is_used = np.full((len(keys), max(counts) + 1), -7), np.zeros((len(free) + 1, page_size), bool)
    table[::2] = len(free) + 1
    for row, own, count, pages in zip(table, queries, keys, counts, strict=True):
        first = max(count - own - window + 1, 0) // page_size if window else 0
        for i in range(first, pages if own else 0):
            row[i] = free.pop()
            is_used[row[i], : count - i * page_size] = True
    return table, is_used


def paged(
    dtype: DType,
    sequences: str | tuple[Shape, Shape],
    heads: Shape,
    *,
    page_size: int = 16,
    has_starts: bool = True,
    margin: int = 0,
    views: str = "dense",
    integers: DType = int64,
    sinks: str = "none",
    **settings: Any,
) -> Call:
    """Without starts, each sequence has as many queries as the first."""
    (queries, keys, name), (q_heads, kv_heads, dim, value_dim) = _counts(sequences), heads
    q_starts: Buffer | None = None
    if has_starts:
        q, tokens, q_starts = _end_to_end(dtype, queries, margin, q_heads, dim, views, integers)
    else:
        q, queries = _by_head((len(keys), queries[0], q_heads, dim), views), queries[:1] * len(keys)
        tokens = holding(dtype, q, data.normal())
    table, is_used = _page_table(queries, keys, page_size, settings.get("window"))
    k, v = (_by_head((*is_used.shape, kv_heads, width), views) for width in (dim, value_dim))
    sizes = {"packed_sequences": len(keys) if has_starts else None, "most_pages": table.shape[1]}
    plan = ExtendedAttention(q, k, v, **sizes, **{"causal": True, "merge_heads": True, **settings})
    options = {"page_size": page_size, "has_starts": has_starts, "margin": margin, "sinks": sinks, **settings}
    pages = (_nan_outside(dtype, each, is_used) for each in (k, v))
    kv_len = Buffer(integers, len(keys), data.values(*keys))
    block_table = Buffer(integers, table.size, data.computed("pages in any order", lambda _: table.ravel()))
    further = None, kv_len, _sinks(dtype, sinks, q_heads), q_starts, None, block_table
    name = label("paged", name, heads, views, integers, **options)
    return call(_OP, dtype, name, out(dtype, plan.dst.size), tokens, *pages, *further, plan=plan)


def with_integers(case: Call, **drawn: data.Data) -> Call:
    """The case with other starts, lengths or pages. Any token may then be in use, so q, k and v hold no NaN."""
    changes = {**dict.fromkeys((1, 2, 3), data.normal()), **{_POSITIONS[name]: each for name, each in drawn.items()}}
    arguments = (
        dataclasses.replace(each, data=changes[i]) if isinstance(each, Buffer) and i in changes else each
        for i, each in enumerate(case.arguments)
    )
    return dataclasses.replace(case, arguments=tuple(arguments))


def _batches() -> Iterator[Call]:
    sizes = (
        (2, 3, 3, 5, 7, 6, 10), (3, 9, 3, 1, 170, 64, 64), (2, 4, 1, 9, 4, 32, 32), (2, 2, 1, 67, 131, 64, 64),
        (1, 1, 1, 300, 300, 128, 128), (3, 2, 1, 3, 133, 128, 80), (1, 2, 1, 20, 150, 256, 256),
    )  # fmt: skip
    for each in pairs(
        dtype=dtypes_among(FLOATS),
        sizes=sizes,
        causal=(False, True),
        mask=("none", "bool", "additive", "bool-keys"),
        kv_len=(None, int32),
        views=("dense", "by-step", "offset"),
        merge_heads=(False, True),
        **_SCORING,
    ):
        yield batched(**each)
    for dtype in ordered(FLOATS):
        for queries in (1, 20):
            # Keys for many blocks, scores deep in the cap and far below it, and heads too wide for a tile.
            yield batched(dtype, (1, 4, 1, queries, 4099, 64, 64), 3000, None, "own", causal=True)
            yield batched(dtype, (1, 2, 2, queries, 90, 64, 64), None, 50.0, scale=20.0)
            yield batched(dtype, (1, 2, 2, queries, 90, 64, 64), 2**62, 1e6, scale=-0.3)
            yield batched(dtype, (1, 2, 1, queries, 30, 264, 264), 9, 2.0, "wide")
        for empty in (0, 2, 1, 3, 4, 8, 8), (2, 2, 1, 0, 4, 8, 8), (2, 2, 1, 3, 0, 8, 8):
            yield batched(dtype, empty, 2, sinks="own")
    # Each edge of the window at the edges of the tiles.
    for dtype, window, causal in itertools.product((float32, bfloat16), (63, 64, 65, 128, 129, 130), (False, True)):
        yield batched(dtype, (1, 1, 1, 260 + window, 390, 16, 16), window, causal=causal)
    for dtype, dim in itertools.product((float16, bfloat16), (64, 96, 128, 192, 256)):
        yield batched(dtype, (2, 1, 1, 140, 300, dim, dim), 150, 3.0, "wide", mask="float32-padding")


def _sequences() -> Iterator[Call]:
    shared: dict[str, Any] = {
        "dtype": dtypes_among(FLOATS), "sequences": list(_SEQUENCES), "heads": _HEADS, "margin": (0, 3),
        "views": ("dense", "projected", "offset", "transposed"), "integers": (int64, int32), **_SCORING,
    }  # fmt: skip
    yield from (packed(**each) for each in pairs(causal=(False, True), **shared))
    yield from (paged(**each) for each in pairs(page_size=(16, 48, 64, 256), has_starts=(True, False), **shared))
    many = tuple(np.resize((1, 1, 12, 0, 1, 2), 70).tolist()), tuple(np.resize((3, 40, 12, 9, 150), 70).tolist())
    for dtype in ordered(FLOATS):
        for heads in (4, 2, 64, 64), (1, 1, 128, 128):
            # One long sequence among short ones, and more sequences than a warp has lanes.
            yield paged(dtype, ((1,) * 4, (9, 2500, 700, 30)), heads, has_starts=False, sinks="own")
            yield paged(dtype, many, heads, page_size=32)
        yield packed(dtype, many, (2, 1, 16, 16), merge_heads=False, scale=0.7)
        yield paged(dtype, "mixed", (2, 1, 16, 16), causal=False, window=5)
        yield packed(dtype, "mixed", (1, 1, 264, 8))
        # Enough key heads for a thread or a block to take several.
        yield paged(dtype, ((1, 3, 0, 2), (40, 19, 5, 70)), (24, 12, 16, 16))
        for nothing in ((), ()), ((0, 0), (3, 4)), ((2, 3), (0, 0)):
            yield from (packed(dtype, nothing, (2, 1, 8, 8), margin=margin) for margin in (0, 2))
    for dtype, dim in itertools.product((float16, bfloat16), (64, 96, 128, 192, 256)):
        yield paged(dtype, "tiles", (2, 1, dim, dim), page_size=16 if dtype is float16 else 128, window=150)
    # More tiles of queries than a card has processors, and more sequences than a block has threads.
    yield packed(bfloat16, ((150, 20, 260), (150, 300, 260)), (72, 2, 8, 8), causal=True)
    for dtype in (float32, bfloat16):
        yield packed(dtype, ((1, 10, 3) * 400, (2, 10, 0) * 400), (1, 1, 8, 8))
    for integers in ordered(INTEGERS):
        yield packed(float32, "mixed" if integers.itemsize > 1 else "one", (2, 1, 8, 8), integers=integers)
        small = paged(float32, "one", (2, 1, 8, 8), integers=integers)
        yield with_integers(small, block_table=data.values(2, 1, 0))


def _isolated() -> Iterator[Call]:
    """A NaN in one sequence must not reach its neighbours. The middle one here has no queries to show it."""
    for dtype, queries in itertools.product((float32, bfloat16), (1, 20)):
        case = packed(dtype, ((queries, 0, queries), (21, 9, 30)), (2, 1, 64, 64))
        spoilt = _nan_outside(dtype, case.options["plan"].k, ~np.isin(np.arange(60), range(21, 30))[None])
        arguments = *case.arguments[:2], spoilt, spoilt, *case.arguments[4:]
        yield dataclasses.replace(case.prefixed("nan"), arguments=arguments)


def _by_hand() -> Iterator[Call]:
    """With q of zeros all scores are 0, so each result is a mean of the values 0, 1, 2 and 3."""
    x = Layout((1, 1, 4, 1))
    operands = out(float32, 4), Buffer(float32, 4, data.values(0)), *[Buffer(float32, 4, data.ARANGE)] * 2, None, None
    sink, starts = Buffer(float32, 1, data.values(math.log(2))), Buffer(int64, 3, data.values(0, 1, 3))
    forms: Sequence[tuple[str, dict[str, Any], tuple[Buffer | None, ...], list[float]]] = (
        ("window", {"window": 2}, (None,) * 3, [0.5, 1, 2, 2.5]),
        ("causal-window", {"window": 2, "causal": True}, (None,) * 3, [0, 0.5, 1.5, 2.5]),
        ("sink", {}, (sink, None, None), [1] * 4),
        ("packed", {"packed_sequences": 2}, (None, starts, starts), [0, 1.5, 1.5, 0]),
    )
    for name, settings, further, result in forms:
        plan = ExtendedAttention(x, x, x, **settings)
        yield call(_OP, float32, f"by-hand,{name}", *operands, *further, None, plan=plan, literal=Literal(result, 1e-6))


def _bad_integers() -> Iterator[Call]:
    for dtype, queries in itertools.product((float32, bfloat16), (1, 20)):
        sequences, heads, end = ((queries,) * 3, (30,) * 3), (2, 1, 64, 64), 3 * queries
        by_starts, by_pages = packed(dtype, sequences, heads), paged(dtype, sequences, heads)
        decoding = paged(dtype, sequences, heads, has_starts=False)
        starts = (0, end, 0, end), (0, 1, 2, end + 1), (-1, 0, 1, end), (0, 2**32 + 1, 2**32 + 2, end), (end, 2, 1, 0)
        for good, name, wrong in (
            *((case, "q_starts", starts) for case in (by_starts, by_pages)),
            (by_starts, "kv_starts", ((0, 60, 30, 90), (0, 30, 60, 91), (-(2**63), 30, 60, 90))),
            *((case, "kv_len", ((30, 49, 30), (30, 30, -1), (2**32 + 1, 30, 30))) for case in (by_pages, decoding)),
            *((case, "block_table", ((1, 2, 0, 1, 7), (1, -1), (2**32,))) for case in (by_pages, decoding)),
            (batched(dtype, (3, 2, 1, queries, 30, 64, 64), 9, kv_len=int64), "kv_len", ((30, 31, 0), (-1,))),
        ):
            for values in wrong:
                case = with_integers(good, **{name: data.values(*values)}).prefixed(label(f"bad-{name}", values))
                yield dataclasses.replace(case, raises=IndexError)
    good = paged(float32, "one", (2, 1, 8, 8))
    for name, position in _POSITIONS.items():
        toggled = None if good.arguments[position] else good.arguments[7]
        arguments = *good.arguments[:position], toggled, *good.arguments[position + 1 :]
        yield call(_OP, float32, f"refuses-{name}-against-the-plan", *arguments, **good.options, raises=ValueError)


def cases() -> Iterator[Case]:
    yield paged(float32, "drafts", (2, 1, 8, 8), sinks="own")
    for family in (_batches, _sequences, _isolated, _by_hand, _bad_integers):
        yield from family()
