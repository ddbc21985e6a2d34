"""Sampling. Many short rows test the filters' edges, since a draw shows a wrong edge only if that token wins."""

import math
from collections.abc import Iterator
from typing import Any, Final

import numpy as np

from xnpy.conformance import data
from xnpy.conformance.case import Buffer, Call, Case, Literal, call, label, ordered, out
from xnpy.conformance.cases.choices import dtypes_among, pairs
from xnpy.core.dtypes import FLOATS, DType, bfloat16, float32, int64
from xnpy.core.layout import Shape

_LOGITS: Final = {
    "flat": data.normal(0.5),
    "peaked": data.normal(4.0, -30.0),
    "ties": data.integers(-2, 1),
    "masked": data.Data(
        "normal, with -inf but for every fifth",
        lambda random, _, count: np.where(np.arange(count) % 5, -np.inf, random.normal(size=count)),
    ),
}
_FILTERS: Final[dict[str, dict[str, Any]]] = {
    "none": {},
    "greedy": {"temperature": 0.0, "top_p": 0.5},
    "top-k": {"top_k": 3},
    "top-p": {"top_p": 0.6, "temperature": 1.7},
    "min-p": {"min_p": 0.3, "temperature": 0.6},
    "all": {"temperature": 0.8, "top_k": 40, "top_p": 0.9, "min_p": 0.05},
}
_EACH_ROW: Final = {
    "seed": (int64, data.TYPICAL),
    "offset": (int64, data.TYPICAL),
    "temperature": (float32, data.sprinkled(data.uniform(0.3, 2), 0.1, 0.0)),
    "top_k": (int64, data.sprinkled(data.integers(1, 6), 0.4, 0, 50, 2**40)),
    "top_p": (float32, data.sprinkled(data.uniform(0, 1), 0.3, 0.0, 1.0, 1.0)),
    "min_p": (float32, data.sprinkled(data.uniform(0, 0.6), 0.5, 0.0, 0.0, 0.0, 1.0)),
}


def for_each_row(rows: int, *names: str) -> dict[str, Buffer]:
    """The named options, or all of them, as buffers with a value for each row."""
    return {
        name: Buffer(dtype, rows, values) for name, (dtype, values) in _EACH_ROW.items() if name in names or not names
    }


def draw(dtype: DType, name: str, shape: Shape, logits: data.Data, shift: int = 0, **options: Any) -> Call:
    rows, cols = shape
    buffers = out(int64, rows), Buffer(dtype, rows * cols, logits, shift)
    return call("sample", dtype, label(shape, name), *buffers, rows=rows, cols=cols, **{"seed": 7, **options})


def _edges(dtype: DType) -> Iterator[Call]:
    same = data.values(1.5)
    # Of equal logits the first are kept, and no more than reach top_p exactly.
    yield draw(dtype, "equal,top-k", (64, 40), same, top_k=2)
    yield draw(dtype, "equal,top-p", (64, 8), same, top_p=0.25)
    yield draw(dtype, "equal,top-p-of-top-k", (64, 300), same, top_k=8, top_p=0.5)
    yield draw(dtype, "equal,long", (3, 20_001), same, top_k=9000, top_p=0.125)
    yield draw(dtype, "signed-zeros", (64, 6), data.values(-0.0, 0.0, -1), top_k=1, literal=Literal([0] * 64))
    yield draw(dtype, "infinite", (64, 9), data.values(3, math.inf, -math.inf))
    yield draw(dtype, "cold", (64, 9), data.integers(-2, 1), temperature=1e-30)
    yield draw(dtype, "hot", (64, 10), _LOGITS["masked"], temperature=1e30)
    yield draw(dtype, "far-in-the-stream", (9, 33), _LOGITS["flat"], seed=2**64 - 1, offset=2**63 - 1)
    for name, value in ("top_p", 0.0), ("min_p", 1.0), ("top_k", 1), ("top_k", 32), ("top_k", 33), ("top_k", 2**62):
        yield draw(dtype, label(name, value), (20, 33), _LOGITS["ties"], 0, **{name: value})
    yield draw(dtype, "single", (4, 1), _LOGITS["flat"], top_k=5, top_p=0.5)
    yield draw(dtype, "empty", (0, 5), _LOGITS["flat"])


def _bad_rows() -> Iterator[Call]:
    for cols in (6, 40_001):
        for name, filters in _FILTERS.items():
            last = data.computed("NaN last", lambda i: np.where(i == i.size - 1, np.nan, 1.0 - i % 3))
            yield draw(float32, f"nan,{name}", (2, cols), last, raises=IndexError, **filters)
        yield draw(float32, "nothing-to-draw", (2, cols), data.values(-math.inf), raises=IndexError)
    for name, bad in (
        ("temperature", -1.0), ("temperature", math.nan), ("temperature", math.inf), ("top_k", -1), ("top_p", 1.5),
        ("top_p", math.nan), ("min_p", -0.5), ("min_p", 2.0),
    ):  # fmt: skip
        on_device = {name: Buffer(_EACH_ROW[name][0], 2, data.values(1, bad))}
        yield draw(float32, label("bad", name, bad), (2, 6), data.TYPICAL, 0, raises=IndexError, **on_device)
        yield draw(float32, label("refuses", name, bad), (2, 6), data.TYPICAL, 0, raises=ValueError, **{name: bad})
    yield draw(float32, "no-tokens", (2, 0), data.TYPICAL, raises=ValueError)


def cases() -> Iterator[Case]:
    yield draw(float32, "plain", (5, 20), data.TYPICAL)
    for each in pairs(
        dtype=dtypes_among(FLOATS),
        shape=((70, 7), (40, 67), (12, 1000), (3, 33_001)),
        logits=list(_LOGITS),
        filters=list(_FILTERS),
        shift=(0, 1),
    ):
        dtype, shape = each.pop("dtype"), each.pop("shape")
        yield draw(dtype, label(**each), shape, _LOGITS[each["logits"]], each["shift"], **_FILTERS[each["filters"]])
    for dtype in ordered(FLOATS):
        yield from _edges(dtype)
        for name, logits in _LOGITS.items():
            yield draw(dtype, f"each-row,{name}", (100, 21), logits, 0, **for_each_row(100))
    for name in _EACH_ROW:
        yield draw(float32, f"each-row,{name}", (50, 12), _LOGITS["flat"], 0, **for_each_row(50, name))
    for dtype in (float32, bfloat16):
        for top_k in (0, 50, 1500, 100_000):
            yield draw(dtype, label("vocabulary", top_k), (2, 151_936), data.normal(2.0), top_k=top_k, top_p=0.7)
    rising = data.computed("rising", lambda i: i * 1e-6)
    yield draw(float32, "rising", (1, 300_001), rising, top_k=700, top_p=0.01)
    yield from _bad_rows()
