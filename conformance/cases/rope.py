"""Rotary embeddings."""

import math
from collections.abc import Iterator
from typing import Final

from xnpy.conformance import data
from xnpy.conformance.case import Buffer, Call, Case, Within, call, label, ordered, out
from xnpy.conformance.cases.choices import Grown, dtypes_among, pairs
from xnpy.core.dtypes import FLOATS, INTEGERS, DType, float32, int64
from xnpy.core.layout import Shape
from xnpy.core.plans import Rope

_SHAPES = (
    (2, 0, 3, 4), (1, 1, 1, 2), (3, 2, 1, 6), (2, 3, 5, 34), (1, 9, 1, 64), (2, 4, 33, 128), (2, 2, 7, 80),
    (1, 2, 35_001, 2),
)  # fmt: skip
_ANGLES = data.uniform(-1, 1)

POSITIONS: Final = {"zero": 0, "five": 5, **{dtype.name: dtype for dtype in ordered(INTEGERS)}}
"""A position on the host, or the dtype of positions on the device."""
POSITION_CHOICES: Final = Grown(("zero", "five", "uint8", "int32", "uint32", "int64"), list(POSITIONS))


def rotation(
    op: str, dtype: DType, shape: Shape, *, pos: str, tables: str, place: str, width: int | None = None
) -> Call:
    rows, shift, position = shape[2] + 5, place == "misaligned", POSITIONS[pos]
    stride = {"shared": 0, "per-batch": rows * shape[3] // 2, "spaced": rows * shape[3] + 1}[tables]
    plan = Rope(shape, table_rows=rows, table_stride=stride, table_width=width)
    x, table = Buffer(dtype, plan.size, shift=shift), Buffer(dtype, plan.table_size, _ANGLES, shift)
    buffers = (x, Within(0)) if place == "in-place" else (out(dtype, plan.size), x)
    start = Buffer(position, shape[0], data.values(5, 0, 2)) if isinstance(position, DType) else position
    name = label(shape, pos=pos, tables=tables, place=place, **({"width": width} if width else {}))
    return call(op, dtype, name, *buffers, table, table, plan=plan, pos=start)


def cases() -> Iterator[Case]:
    for op in ("rope", "rope_i"):
        for each in pairs(
            dtype=dtypes_among(FLOATS),
            shape=_SHAPES,
            pos=POSITION_CHOICES,
            tables=("shared", "per-batch", "spaced"),
            place=("aligned", "misaligned", "in-place"),
        ):
            yield rotation(op, **each)
        plan = Rope((2, 2, 3, 16), table_rows=8)
        table = Buffer(float32, plan.table_size, _ANGLES)
        operands = out(float32, plan.size), Buffer(float32, plan.size), table, table
        specials = Buffer(float32, plan.size, data.sprinkled(data.TYPICAL, 0.1, math.nan, math.inf, -math.inf))
        yield call(op, float32, "specials", operands[0], specials, table, table, plan=plan)
        many = Rope((70_001, 1, 1, 2), table_rows=8)
        buffers = out(float32, many.size), Buffer(float32, many.size)
        starts = Buffer(int64, 70_001, data.integers(0, 7))
        yield call(op, float32, "many-batches", *buffers, table, table, plan=many, pos=starts)
        yield call(op, float32, "pos-past-the-table", *operands, plan=plan, pos=6, raises=ValueError)
        for bad in (6, -1, -8, 2**32, 2**63 - 1):
            on_device = Buffer(int64, 2, data.values(0, bad))
            yield call(op, float32, label("bad-pos", bad), *operands, plan=plan, pos=on_device, raises=IndexError)
        for each in pairs(
            dtype=dtypes_among(FLOATS),
            shape=((2, 3, 5, 34), (1, 4, 1, 80), (2, 2, 7, 256)),
            width=(1, 5, 8, 16),
            pos=("five", "int32"),
            tables=("shared", "per-batch"),
            place=("aligned", "misaligned", "in-place"),
        ):
            yield rotation(op, **each)
