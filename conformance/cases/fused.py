"""The fused ops."""

import math
from collections.abc import Iterator
from typing import Any

from xnpy.conformance import data
from xnpy.conformance.case import Buffer, Call, Case, Within, call, label, ordered, out
from xnpy.conformance.cases.choices import Grown, dtypes_among, pairs
from xnpy.conformance.cases.layouts import heads_view, holding
from xnpy.conformance.cases.rope import POSITION_CHOICES, POSITIONS
from xnpy.core.dtypes import FLOATS, DType, float32, int64
from xnpy.core.kinds import GATE_KINDS
from xnpy.core.layout import Layout, Shape
from xnpy.core.plans import RopeCache

_ROWS = ((0, 5), (5, 0), (3, 1), (5, 33), (33, 128), (1, 576), (3, 2048), (3, 3583), (2, 40_001), (70_001, 2))
# batch, heads, kv_heads, steps, dim, value_dim
_HEADS = (
    (2, 2, 1, 0, 4, 4), (1, 1, 1, 1, 2, 1), (3, 2, 2, 1, 6, 11), (2, 3, 1, 5, 34, 34), (1, 9, 3, 1, 64, 64),
    (2, 4, 2, 33, 128, 128), (2, 1, 2, 7, 16, 80),
)  # fmt: skip
_GATES = Grown(("silu", "gelu_erf", "gelu_tanh", "relu", "sigmoid"), GATE_KINDS)
_SPECIALS = data.sprinkled(data.normal(4.0), 0.02, math.nan, math.inf, -math.inf, 0.0)


def add_rms_norm(dtype: DType, shape: Shape, total: str, shifts: Shape, values: data.Data = data.TYPICAL) -> Call:
    rows, cols = shape
    x = Buffer(dtype, rows * cols, values, shifts[2])
    buffers: dict[str, tuple[Buffer | Within, ...]] = {
        "apart": (out(dtype, rows * cols, shifts[1]), x, x), "lhs": (x, Within(1), x), "rhs": (x, x, Within(1)),
    }  # fmt: skip
    name = label(*["specials"] * (values is _SPECIALS), shape, total=total, shifts=shifts)
    operands = out(dtype, rows * cols, shifts[0]), *buffers[total], Buffer(dtype, cols, shift=shifts[1])
    return call("add_rms_norm", dtype, name, *operands, rows=rows, cols=cols, eps=1e-5)


def gated(dtype: DType, kind: str, shape: Shape, lie: str, values: data.Data = data.TYPICAL) -> Call:
    rows, cols = shape
    strides = {"dense": (cols, cols), "halves": (2 * cols, 2 * cols), "odd": (cols + 3, 0)}[lie]
    sources = [Buffer(dtype, Layout(shape, (stride, 1)).stop, values, int(lie == "odd")) for stride in strides]
    if values is _SPECIALS:
        # An infinite factor has no one right product with an activation that may be 0 within its tolerance.
        sources[1] = Buffer(dtype, sources[1].count, data.sprinkled(data.normal(4.0), 0.02, math.nan, 0.0))
    name = label(kind, *["specials"] * (values is _SPECIALS), shape, lie)
    options = {"kind": kind, "rows": rows, "cols": cols, "gate_stride": strides[0], "up_stride": strides[1]}
    return call("gated_activation", dtype, name, out(dtype, rows * cols), *sources, **options)


def rope_and_cache(
    dtype: DType,
    name: str,
    sizes: Shape,
    start: Any,
    views: str,
    interleaved: bool,
    tables: str,
    room: int = 5,
    width: int | None = None,
    **options: Any,
) -> Call:
    """`start` is the op's `pos`, or a dtype for it on the device. `room` is the last `pos` at which the steps fit."""
    batch, heads, kv_heads, steps, dim, value_dim = sizes
    shapes = (batch, heads, steps, dim), (batch, kv_heads, steps, dim), (batch, kv_heads, steps, value_dim)
    layouts, rows, shift = [heads_view(shape, views) for shape in shapes], steps + room + 2, int(views == "offset")
    stride = 0 if tables == "shared" else rows * dim // 2
    plan = RopeCache(
        *layouts,
        capacity=steps + room,
        table_rows=rows,
        table_stride=stride,
        table_width=width,
        interleaved=interleaved,
    )
    table = Buffer(dtype, plan.rope.table_size, data.uniform(-1, 1), shift)
    written = (out(dtype, layout.size, shift) for layout in (plan.q, plan.k_cache, plan.v_cache))
    pos = Buffer(start, batch, data.values(5, 0, 2)) if isinstance(start, DType) else start
    sources = (holding(dtype, layout) for layout in layouts)
    return call("rope_and_cache", dtype, name, *written, *sources, table, table, plan=plan, pos=pos, **options)


def cases() -> Iterator[Case]:
    for dtype in ordered(FLOATS):
        yield add_rms_norm(dtype, (1, 2**19 + 9), "lhs", (0, 0, 0))
    floats = dtypes_among(FLOATS)
    shifts = (0, 0, 0), (1, 0, 0), (0, 1, 0), (3, 3, 3)
    for each in pairs(dtype=floats, shape=_ROWS, total=("apart", "lhs", "rhs"), shifts=shifts):
        yield add_rms_norm(**each)
    for each in pairs(dtype=floats, kind=_GATES, shape=_ROWS, lie=("dense", "halves", "odd")):
        yield gated(**each)
    for dtype in ordered(FLOATS):
        yield add_rms_norm(dtype, (20, 24), "apart", (0, 0, 0), _SPECIALS)
        for kind in GATE_KINDS:
            yield gated(dtype, kind, (9, 70), "halves", _SPECIALS)
    for each in pairs(
        dtype=floats,
        sizes=_HEADS,
        pos=POSITION_CHOICES,
        views=("dense", "projected", "offset", "transposed", "flipped"),
        interleaved=(False, True),
        tables=("shared", "per-batch"),
    ):
        dtype, sizes = each.pop("dtype"), each.pop("sizes")
        name = label(sizes, **each)
        yield rope_and_cache(dtype, name, sizes, POSITIONS[each.pop("pos")], **each)
    small, plain = (2, 2, 1, 3, 8, 8), ("dense", False, "shared")
    many = Buffer(int64, 70_001, data.integers(0, 5))
    yield rope_and_cache(float32, "many-batches", (70_001, 1, 1, 1, 2, 1), many, *plain)
    yield rope_and_cache(float32, "pos-past-the-cache", small, 6, *plain, raises=ValueError)
    for bad in (6, -1, 2**32, 2**63 - 1):
        on_device = Buffer(int64, 2, data.values(0, bad))
        yield rope_and_cache(float32, label("bad-pos", bad), small, on_device, *plain, raises=IndexError)
    for each in pairs(
        dtype=floats,
        sizes=((2, 3, 1, 5, 34, 6), (1, 4, 2, 1, 80, 80), (2, 2, 2, 3, 128, 200)),
        width=(1, 5, 8, 16),
        start=(5, int64),
        views=("dense", "projected", "transposed"),
        interleaved=(False, True),
        tables=("shared", "per-batch"),
    ):
        yield rope_and_cache(each.pop("dtype"), label(**each), **each)
