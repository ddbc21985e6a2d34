"""The indexing ops that take layouts."""

from collections.abc import Iterator
from typing import Any, Final

from xnpy.conformance import data
from xnpy.conformance.case import Call, Case, call, label, ordered
from xnpy.conformance.cases.choices import dtypes_among, pairs
from xnpy.conformance.cases.draws import Draws
from xnpy.conformance.cases.layouts import VIEWS, WRITABLE_VIEWS, holding, view
from xnpy.core.dtypes import ALL, INTEGERS, NUMBERS, DType, bfloat16, float16, float32, int32, int64, uint8, uint64
from xnpy.core.layout import Layout, Shape
from xnpy.core.plans import Indexing

_KINDS: Final = ("gather", "set", "add")

# The table's shape, the axis, and the number of ids along it
_SIZES: Final = (
    ((9,), 0, 20), ((40, 33), 0, 9), ((5, 70), 1, 7), ((37, 70), 1, 8), ((3, 7, 5), 1, 11), ((6, 2, 3, 20), 2, 1),
    ((20, 1030), 0, 3), ((4, 5, 6), 0, 0),
)  # fmt: skip


def indexing_plan(shape: Shape, axis: int, count: int, table: str, picked: str, ids: str) -> Indexing:
    """`ids` is a view, or "shared" for a vector that serves every line."""
    other = (*shape[:axis], count, *shape[axis + 1 :])
    shared = Layout((count, *[1] * (len(shape) - 1 - axis)), None, 2)
    return Indexing(view(shape, table), view(other, picked), shared if ids == "shared" else view(other, ids), axis=axis)


def strided_call(
    kind: str,
    dtype: DType,
    name: str,
    plan: Indexing,
    id_dtype: DType = int64,
    ids: data.Data | None = None,
    *,
    values: data.Data = data.TYPICAL,
    start: data.Data = data.TYPICAL,
    **verdict: Any,
) -> Call:
    dim = plan.table.shape[plan.axis]
    id_buffer = holding(id_dtype, plan.ids, ids or data.integers(-dim, dim - 1))
    if kind == "gather":
        buffers = holding(dtype, plan.picked, None), holding(dtype, plan.table, values), id_buffer
        return call("gather_strided", dtype, name, *buffers, plan=plan, **verdict)
    buffers = holding(dtype, plan.table, start), holding(dtype, plan.picked, values), id_buffer
    return call("scatter_strided", dtype, label(kind, name), *buffers, plan=plan, add=kind == "add", **verdict)


def _views(kind: str) -> Iterator[Case]:
    yield strided_call(kind, float32, "plain", indexing_plan((6, 5), 0, 4, "dense", "dense", "dense"))
    tables, others = (VIEWS, WRITABLE_VIEWS) if kind == "gather" else (WRITABLE_VIEWS, VIEWS)
    dtypes, values = (NUMBERS, data.TYPICAL) if kind == "add" else (ALL, data.MIXED)
    for each in pairs(dtype=dtypes_among(dtypes), sizes=_SIZES, table=tables, picked=others, ids=("shared", *VIEWS)):
        dtype, (shape, axis, count) = each.pop("dtype"), each.pop("sizes")
        name = label(shape, axis=axis, count=count, **each)
        yield strided_call(kind, dtype, name, indexing_plan(shape, axis, count, **each), values=values)
    for dtype in (uint8, bfloat16, float32):
        for each in pairs(table=tables, picked=others, columns=(3, 15, 16, 67)):
            plan = indexing_plan((3, 50, each["columns"]), 1, 10, each["table"], each["picked"], "shared")
            yield strided_call(kind, dtype, label("rows", **each), plan)
    for id_dtype in ordered(INTEGERS):
        plan = indexing_plan((100, 40), 0, 12, "padded", "dense", "shared")
        yield strided_call(kind, float16, label("ids", id_dtype), plan, id_dtype)
    # No two of these axes can merge.
    table = Layout((2, 3, 2, 2, 5, 2, 3, 2)).permute((7, 5, 3, 1, 4, 6, 2, 0))
    picked = Layout((*table.shape[:4], 6, *table.shape[5:]))
    yield strided_call(kind, float16, "rank-8", Indexing(table, picked, picked, axis=4))


def _duplicates(kind: str) -> Iterator[Case]:
    """A backend finds duplicate ids in ways that depend on their number and the table's size. Sums must round once."""
    for shape, count, ids in (
        ((600, 40), 256, "shared"), ((600, 40), 257, "shared"), ((600, 40), 600, "shared"), ((9, 70), 900, "shared"),
        ((300, 2048), 64, "shared"), ((300, 2049), 64, "shared"), ((600, 5), 257, "dense"), ((300, 20), 300, "dense"),
        ((32_768, 16), 300, "dense"), ((32_769, 16), 300, "dense"), ((32_776, 16), 4097, "dense"),
        ((32_777, 16), 4097, "dense"), ((600_000,), 300, "dense"), ((300, 1024), 256, "shared"),
        ((300, 1025), 256, "shared"), ((600, 40), 512, "shared"), ((600, 40), 513, "shared"),
        ((9, 1024), 512, "shared"), ((9, 1025), 512, "shared"),
    ):  # fmt: skip
        dim = shape[0]
        rows = data.values(7, -1, 7 - dim, dim - 1, 0, 3, 7)
        small = {"values": data.values(0.01), "start": data.values(32)}
        for dtype, table in (float16, "dense"), (bfloat16, "padded" if dim > 600 else "transposed"):
            plan = indexing_plan(shape, 0, count, table, "dense", ids)
            name = label(shape, count=count, table=table, ids=ids)
            yield strided_call(kind, dtype, label("scattered", name), plan)
            yield strided_call(
                kind, dtype, label("duplicates", name), plan, int32, rows, **small if kind == "add" else {}
            )
    for count in (4, 5):
        plan = indexing_plan((530_000, 6), 1, count, "dense", "dense", "dense")
        yield strided_call(kind, float16, label("many-lines", count=count), plan)


def _many_rows() -> Iterator[Case]:
    """From some size on, a backend may first settle which id writes each row."""
    for dtype, shape, count, table in (uint8, (1, 900, 2049), 2050, "padded"), (float16, (3, 99, 8192), 171, "dense"):
        plan = indexing_plan(shape, 1, count, table, "dense", "shared")
        yield strided_call("set", dtype, label("many-rows", shape), plan, int32)
    yield strided_call("set", uint8, "many-rows,bad-id", plan, int64, data.values(1, 0, 99), raises=IndexError)


def _shared_by_many_lines() -> Iterator[Case]:
    """From some size on, a backend may look an id up once for several lines."""
    for dtype, shape, count, table, picked in (
        (float16, (1027, 70), 257, "dense", "dense"), (uint8, (3, 60_001, 3), 30_001, "padded", "padded"),
        (float32, (45, 23, 70), 257, "transposed", "padded"),
    ):  # fmt: skip
        plan = indexing_plan(shape, shape.index(max(shape[1:])), count, table, picked, "shared")
        yield strided_call("gather", dtype, label("many-lines", shape), plan, int32)
    yield strided_call("gather", uint8, "many-lines,bad-id", plan, int64, data.values(1, 0, 70), raises=IndexError)


def _bad_ids(kind: str) -> Iterator[Case]:
    for id_dtype, bad in (int32, 500), (int64, -501), (int64, 2**32 + 1), (uint64, 2**64 - 1):
        for each in pairs(
            dtype=(float32, float16), count=(3, 300), table=("padded", "transposed"), ids=("shared", "dense")
        ):
            dtype, name = each.pop("dtype"), label("bad-id", id_dtype, bad, **each)
            plan = indexing_plan((500, 32), 0, picked="dense", **each)
            yield strided_call(kind, dtype, name, plan, id_dtype, data.values(1, 0, bad), raises=IndexError)
    plan = indexing_plan((0, 3), 0, 1, "dense", "dense", "shared")
    yield strided_call(kind, float32, "bad-id,empty-axis", plan, int64, data.values(0), raises=IndexError)


def _drawn(kind: str) -> Iterator[Case]:
    for number in range(30):
        draws = Draws(kind, number)
        shape = [draws.one_of(1, 2, 3, 9, 17) for _ in range(draws.one_of(2, 3))]
        axis, picked = draws.one_of(*range(len(shape))), shape.copy()
        shape[axis], picked[axis] = draws.one_of(1, 9, 40, 300), draws.one_of(1, 3, 8, 20)
        ids = draws.layout(tuple([n if i == axis or draws.one_in(3) else 1 for i, n in enumerate(picked)]))
        plan = Indexing(draws.layout(tuple(shape)), draws.layout(tuple(picked)), ids, axis=axis)
        yield strided_call(kind, draws.one_of(float16, float32), label("drawn", number), plan)


def cases() -> Iterator[Case]:
    for kind in _KINDS:
        yield from _views(kind)
        yield from _bad_ids(kind)
        if kind != "gather":
            yield from _duplicates(kind)
    for kind in _KINDS:
        yield from _drawn(kind)
    yield from _many_rows()
    yield from _shared_by_many_lines()
