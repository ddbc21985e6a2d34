"""Layers of published models in which several sizes are large or odd at once, as a kernel of their own may need."""

import itertools
import math
from collections.abc import Iterator
from typing import Any, Final

import numpy as np

from xnpy.conformance import data
from xnpy.conformance.case import Buffer, Call, Case, call, label, out
from xnpy.conformance.cases import formulas, indexing
from xnpy.conformance.cases.attention import attend, with_lengths
from xnpy.conformance.cases.choices import MODEL_DTYPES, fours
from xnpy.conformance.cases.convolution import convolve
from xnpy.conformance.cases.fused import rope_and_cache
from xnpy.conformance.cases.fused_products import conv_plan, fused
from xnpy.conformance.cases.gemm import gemm_plan, product
from xnpy.conformance.cases.layouts import holding
from xnpy.conformance.cases.norms import row_op
from xnpy.conformance.cases.quantized import packed_product
from xnpy.conformance.cases.real_sizes import HEAD_WIDTHS, half_in_turn, rotation_at
from xnpy.conformance.cases.reductions import along_axis
from xnpy.conformance.cases.scaled import scaled_product
from xnpy.core.dtypes import Array, DType, bfloat16, bool_, float32, int8, int64
from xnpy.core.layout import Layout
from xnpy.core.plans import Attention, Pool

_WINDOW: Final = 200
_PRODUCTS: Final = ((4, 50_257, 64), (1, 260, 11_008), (4, 260, 4864), (130, 70, 2880), (70, 1030, 1152))
"""(m, n, k): logits for a small batch, an MLP's down projections, and prompts."""


def _attend_to_split_keys(dtype: DType, queries: int, group: int, keys: int, causal: bool, seen: str) -> Call:
    """The mask leaves the "first" keys or the "last", so whole splits are hidden. The last keys have large values."""
    q, cache = Layout((1, 2 * group, queries, 32)), Layout((1, 2, keys, 32))
    plan = Attention(q, cache, cache, None if seen == "all" else Layout((keys,)), causal=causal)

    def draw(random: data.Random, dtype: DType, count: int) -> Array:
        return random.normal(0, np.where(np.arange(count) // 32 % keys < keys - queries, 1, 100))

    def is_seen(key: Array) -> Array:
        return key < _WINDOW if seen == "first" else key >= keys - _WINDOW

    flags = Buffer(bool_, keys, data.computed(f"true for the {seen} keys", is_seen))
    added = Buffer(dtype, keys, data.computed(f"0 for the {seen} keys", lambda i: np.where(is_seen(i), 0, -np.inf)))
    mask = None if seen == "all" else added if causal else flags
    values = holding(dtype, cache, data.Data("normal, and large for the last keys", draw))
    sources = holding(dtype, q, data.normal()), holding(dtype, cache, data.normal()), values, mask, None
    name = label(queries=queries, group=group, keys=keys, causal=causal, seen=seen)
    return call("attention", dtype, name, out(dtype, plan.dst.size), *sources, plan=plan)


def _attention() -> Iterator[Call]:
    for each in fours(
        dtype=(float32, bfloat16),
        queries=(1, 4, 16),
        group=(1, 4),
        keys=(1100, 4200),
        causal=(False, True),
        seen=("all", "first", "last"),
    ):
        yield _attend_to_split_keys(**each)
    for dtype, (turn, group) in itertools.product(MODEL_DTYPES, enumerate((9, 10, 12, 14, 20, 48, 71))):
        dim = (64, 128)[turn % 2]
        yield from (
            attend(dtype, (1, 2 * group, 2, 1, 70, dim, dim), mask=mask) for mask in ("none", "bool", "additive")
        )
    for dtype, (batch, queries) in itertools.product(MODEL_DTYPES, ((96, 1), (300, 1), (70, 5))):
        yield with_lengths(attend(dtype, (batch, 2, 1, queries, 12, 32, 32)), data.integers(5, 12))


def _heads() -> Iterator[Call]:
    """All the heads of a token, which one block of threads may not cover."""
    for dtype, (heads, kv_heads) in itertools.product(MODEL_DTYPES, ((32, 32), (40, 40), (64, 8), (128, 128))):
        for steps in (1, 3):
            sizes = 1, heads, kv_heads, steps, 128, 128
            yield rope_and_cache(dtype, label(sizes), sizes, 1, "projected", heads == 40, "shared", room=1)
    for dtype, steps, widths in itertools.product(MODEL_DTYPES, (1, 3), ((128, 256), (192, 128), (64, 512))):
        sizes = 1, 4, 2, steps, *widths
        yield rope_and_cache(dtype, label(sizes), sizes, 1, "projected", False, "shared", room=1)
    for dtype, op, (batch, heads) in itertools.product(MODEL_DTYPES, ("rope", "rope_i"), ((1, 128), (96, 2))):
        yield rotation_at(op, dtype, 128, 1, 9, int64, batch, heads)
    for dtype, dim in itertools.product(MODEL_DTYPES, HEAD_WIDTHS):
        by_step = Layout((2, 5, 4, dim))
        buffers, by_head = (out(dtype, by_step.size), holding(dtype, by_step)), by_step.permute((0, 2, 1, 3))
        yield call("transpose", dtype, label(dim), *buffers, shape=by_step.shape, first_axis=1, second_axis=2)
        yield call("copy_strided", dtype, label(dim), *buffers, dst_layout=Layout(by_head.shape), src_layout=by_head)


def _products() -> Iterator[Call]:
    for turn, sizes in enumerate(_PRODUCTS):
        half = half_in_turn(turn)
        yield from (product(dtype, (1, *sizes), "dense", "transposed") for dtype in (float32, half))
        yield scaled_product(half, int8, sizes, "rows")
        yield packed_product("q4_0", float32, "{}", sizes)
    yield from (packed_product(format, bfloat16, "{}", _PRODUCTS[3]) for format in ("q8_0", "q4_k"))
    yield product(float32, (1, 1025, 1027, 1029), "dense", "transposed")
    for dtype, bias in itertools.product((float32, bfloat16), ("per-row", "row", "dense")):
        # An operand of the program has its place in the whole result, not in a tile.
        yield fused(label(bias=bias), gemm_plan((1, 530, 270, 16)), formulas.bias(dtype), parameters=bias)
    # Where all sides are equal, a vector's length does not tell its axis.
    cube = conv_plan("dense", "dense", channels=(8, 8, 1), size=(8, 8), kernel=(3, 3), padding=1, batch=8)
    for dtype, bias in itertools.product((float32, bfloat16), ("per-row", "row", "per-channel")):
        for name, plan in (("cube", cube), ("square", gemm_plan((16, 16, 16, 16)))):
            yield fused(label(name, bias=bias), plan, formulas.bias(dtype), parameters=bias)


def _embeddings() -> Iterator[Call]:
    for (turn, width), op in itertools.product(enumerate((1152, 2560, 2880, 5120, 7168)), indexing.OPS):
        for dtype in (float32, half_in_turn(turn)):
            yield indexing.indexed(op, dtype, label(width), (1, 5, width, 3), int64, data.integers(0, 4))


def _logits() -> Iterator[Call]:
    yield row_op("softmax", float32, "batch", 9, 70_001, data.normal(3.0))
    for op, options in (("reduce_argmax", {}), ("arg_reduce", {"kind": "max"}), ("top_k", {"k": 40})):
        yield along_axis(op, bfloat16, "batch", (9, 70_001, 1), data.normal(3.0), **options)


def _convolutions() -> Iterator[Call]:
    def layer(op: str, dtype: DType, channels: tuple[int, int, int], side: int, taps: int, **geometry: Any) -> Call:
        rank, geometry = int(op[-2]), {"padding": taps // 2, **geometry}
        name, size, kernel = label(channels, side, taps, **geometry), (side,) * rank, (taps,) * rank
        return convolve(op, dtype, name, channels=channels, size=size, kernel=kernel, batch=1, **geometry)

    for turn, (width, taps, stride) in enumerate(itertools.product((96, 144, 200), (3, 5, 7), (1, 2))):
        for dtype in (float32, half_in_turn(turn)):
            yield layer("conv2d", dtype, (width, width, width), 14, taps, stride=stride)
    for turn, (width, groups) in enumerate(((104, 13), (128, 32), (112, 7), (168, 7))):
        for dtype in (float32, half_in_turn(turn)):
            yield layer("conv2d", dtype, (width, width, groups), 7, 3)
    for dtype, (width, side) in itertools.product((float32, bfloat16), ((128, 13), (256, 7), (320, 8))):
        yield layer("conv2d", dtype, (width, width, 1), side, 3)
    for turn, stride in enumerate((2, 3, 4, 5, 6, 8, 10)):
        # Vocoders and codecs change their rate with twice as many taps as the stride.
        for dtype, op in itertools.product((float32, half_in_turn(turn)), ("conv1d", "conv_transpose1d")):
            yield layer(op, dtype, (32, 16, 1), 41, 2 * stride, stride=stride, padding=math.ceil(stride / 2))


def _resampling() -> Iterator[Call]:
    for op, (turn, side) in itertools.product(("max_pool2d", "avg_pool2d"), enumerate((5, 9, 13))):
        plan = Pool((1, 8, 20, 20), side, stride=1, padding=side // 2)
        for dtype in (float32, half_in_turn(turn)):
            yield call(op, dtype, label(side), out(dtype, plan.dst.size), holding(dtype, plan.src), plan=plan)
    # Seconds of sound, where a position times the width passes 32 bits.
    short, long = 48_000, 240_001
    buffers = out(float32, long), Buffer(float32, short)
    yield call("upsample_nearest1d", float32, "sound", *buffers, rows=1, width=short, dst_width=long)
    for name, sides in (("wide", (1, short, 1, long)), ("tall", (short, 1, long, 1))):
        sizes = dict(zip(("height", "width", "dst_height", "dst_width"), sides, strict=True))
        yield call("upsample_nearest2d", float32, name, *buffers, planes=1, **sizes)


def cases() -> Iterator[Case]:
    for family in (_attention, _heads, _products, _embeddings, _logits, _convolutions, _resampling):
        yield from (case.prefixed("real-together") for case in family())
