"""The indexing ops."""

from collections.abc import Iterator
from typing import Any, Final

from xnpy.conformance import data
from xnpy.conformance.case import Buffer, Call, Case, call, label, ordered, out
from xnpy.conformance.cases.choices import dtypes_among, pairs
from xnpy.core.dtypes import (
    ALL,
    INTEGERS,
    NUMBERS,
    DType,
    bfloat16,
    float16,
    float32,
    int8,
    int32,
    int64,
    uint8,
    uint16,
    uint32,
    uint64,
)

OPS: Final = ("gather", "index_select", "scatter_set", "scatter_add", "index_add")

# outer, dim, inner, id_count
_SIZES = (
    (1, 1, 1, 1), (3, 7, 5, 0), (1, 300, 1, 1025), (3, 7, 5, 11), (2, 40, 33, 9), (1, 200, 576, 17), (65, 130, 1, 3),
    (2, 3, 1025, 4), (70_001, 2, 1, 2), (1, 9, 2, 70_001),
)  # fmt: skip
_BAD_IDS = (
    (uint8, 5), (uint8, 255), (int32, 5), (int32, -6), (int32, -(2**31)), (uint32, 2**32 - 1), (int64, 2**32 + 1),
    (int64, -(2**32)), (int64, 2**63 - 1), (int64, -(2**63)), (int8, -6), (uint16, 2**16 - 1), (uint64, 2**32 + 1),
    (uint64, 2**63), (uint64, 2**64 - 1),
)  # fmt: skip


def indexed(
    op: str,
    dtype: DType,
    name: str,
    sizes: tuple[int, ...],
    id_dtype: DType,
    ids: data.Data,
    *,
    values: data.Data = data.TYPICAL,
    start: data.Data = data.TYPICAL,
    shift: int = 0,
    **verdict: Any,
) -> Call:
    """A call of any of `OPS`. `start` fills the dst of those that write by id. `verdict` is `literal` or `raises`."""
    outer, dim, inner, id_count = sizes
    whole, picked = outer * dim * inner, outer * id_count * inner
    if op in ("gather", "index_select"):
        buffers = out(dtype, picked, shift), Buffer(dtype, whole, values)
    else:
        buffers = Buffer(dtype, whole, start, shift), Buffer(dtype, picked, values)
    id_buffer = Buffer(id_dtype, id_count if op.startswith("index") else picked, ids, shift)
    return call(op, dtype, name, *buffers, id_buffer, outer=outer, dim=dim, inner=inner, id_count=id_count, **verdict)


def _few_rows_of_a_half_table(op: str) -> Iterator[Case]:
    """A backend may widen only the rows that are named. Their many small terms must still be rounded once."""
    for dtype in (float16, bfloat16):
        for id_dtype in ordered(INTEGERS):
            yield indexed(op, dtype, label("few-rows", id_dtype), (2, 5000, 3, 40), id_dtype, data.integers(-30, 30))
        for sizes in ((1, 30_000, 1, 300), (1, 30_001, 1, 300), (2, 120, 1030, 100)):
            ids, terms = data.values(7, -1, 7 - sizes[1], sizes[1] - 1, 0), data.values(0.01)
            yield indexed(
                op, dtype, label(sizes, "small-terms"), sizes, int64, ids, values=terms, start=data.values(32)
            )
        yield indexed(op, dtype, "bad-id,few-rows", (1, 900, 2, 3), int64, data.values(1, 900, 1), raises=IndexError)


def cases() -> Iterator[Case]:
    for op in OPS:
        adds = op.endswith("_add")
        dtypes = dtypes_among(NUMBERS if adds else ALL)
        for each in pairs(dtype=dtypes, sizes=_SIZES, ids=dtypes_among(INTEGERS), shift=(0, 1)):
            dtype, sizes = each.pop("dtype"), each.pop("sizes")
            ids, values = data.integers(-sizes[1], sizes[1] - 1), data.TYPICAL if adds else data.MIXED
            yield indexed(op, dtype, label(sizes, **each), sizes, each["ids"], ids, values=values, shift=each["shift"])
        for id_dtype, bad in _BAD_IDS:
            for inner in (1, 32):
                name = label("bad-id", id_dtype, bad, inner=inner)
                yield indexed(op, float32, name, (2, 5, inner, 3), id_dtype, data.values(1, 0, bad), raises=IndexError)
        last_is_bad = data.computed("0, then a last 9", lambda i: 9 * (i == i[-1]))
        yield indexed(op, float32, "bad-id,last-of-many", (1, 9, 2, 70_001), int64, last_is_bad, raises=IndexError)
        yield indexed(op, float32, "bad-id,empty-axis", (2, 0, 3, 1), int64, data.values(0), raises=IndexError)
        if adds:
            yield from _few_rows_of_a_half_table(op)
            # One row is more than a backend's working memory may hold.
            yield indexed(op, bfloat16, "long-rows", (1, 2, 530_000, 1), int64, data.values(1))
