"""The elementwise ops."""

from collections.abc import Iterator
from typing import Any

from xnpy.conformance import data
from xnpy.conformance.case import Buffer, Case, Within, call, label, ordered, out
from xnpy.conformance.cases.choices import dtypes_among, first_pairs, later_pairs, stable_hash
from xnpy.conformance.cases.layouts import (
    COUNTS,
    LONG,
    VIEWS,
    WRITABLE_VIEWS,
    binary_layouts,
    holding,
    view,
    where_layouts,
)
from xnpy.core.dtypes import COMPUTABLE, FLOATS, NUMBERS, DType, bool_, uint64
from xnpy.core.kinds import BINARY_KINDS, BOOL_BINARY_KINDS, COMPARE_KINDS, INTEGER_UNARY_KINDS, UNARY_KINDS
from xnpy.core.layout import Layout

_PARAMETERS = {"elu": (1.0, 0.3), "pow": (2.0, 3.0, 0.5, -1.5, 0.0)}
_SHAPES = ((), (0, 5), (67,), (5, 33), (3, 1, 4, 16), (2, 3, 2, 1, 2, 3, 2, 3))
_EDGE_PAIRS = 1000


def _unary(dtype: DType) -> Iterator[Case]:
    for kind in UNARY_KINDS if dtype.is_float else INTEGER_UNARY_KINDS:
        for parameter in _PARAMETERS.get(kind, (0.0,)):
            name = label(kind, parameter) if kind in _PARAMETERS else kind
            # 65,536 patterns are all the values of a half type.
            patterns = 65536 if dtype.is_half and parameter in (0.0, 1.0, 3.0) else 2049
            for shift, (contents, recipe, count) in enumerate(
                (("bits", data.BITS, patterns), ("edges", data.EDGES, 37), ("typical", data.TYPICAL, 2049))
            ):
                buffers = out(dtype, count + 1, shift), Buffer(dtype, count + 1, recipe, shift % 2)
                yield call("unary", dtype, f"{name},{contents}", *buffers, kind=kind, count=count, parameter=parameter)
            yield call(
                "inplace_unary", dtype, name, Buffer(dtype, 70, data.MIXED, 1), kind=kind, count=67, parameter=parameter
            )
    for count in (*COUNTS, LONG):
        yield call(
            "unary", dtype, label("neg", count=count), out(dtype, count), Buffer(dtype, count), kind="neg", count=count
        )
    yield call("unary", dtype, "sqr,in-place", Buffer(dtype, 1025), Within(0), kind="sqr", count=1025)


def _powers_with_shortcuts(dtype: DType) -> Iterator[Case]:
    """A root or a reciprocal differs from the power at -0.0 and at -inf."""
    for parameter in (1.0, -1.0, -0.5, -2.0, 4.0, 1.5, 1 / 3):
        for name, values in (("edges", data.EDGES), ("typical", data.TYPICAL)):
            buffers = out(dtype, 67), Buffer(dtype, 67, values)
            name = label("pow", round(parameter, 2), name)
            yield call("unary", dtype, name, *buffers, kind="pow", count=67, parameter=parameter)


def _binary(dtype: DType) -> Iterator[Case]:
    kinds = BOOL_BINARY_KINDS if dtype is bool_ else BINARY_KINDS
    edges = Buffer(dtype, _EDGE_PAIRS, data.EDGES), Buffer(dtype, _EDGE_PAIRS, data.EDGES_SLOWLY)
    for kind in kinds:
        yield call("binary", dtype, f"{kind},edges", out(dtype, _EDGE_PAIRS), *edges, kind=kind, count=_EDGE_PAIRS)
        typical = out(dtype, 1030, 1), Buffer(dtype, 1030, shift=2), Buffer(dtype, 1030, shift=3)
        yield call("binary", dtype, f"{kind},misaligned", *typical, kind=kind, count=1025)
        yield call(
            "binary", dtype, f"{kind},into-rhs", Buffer(dtype, 67), Buffer(dtype, 67), Within(0), kind=kind, count=67
        )
        yield call("bin_assign", dtype, f"{kind},edges", *edges, kind=kind, count=_EDGE_PAIRS - 1)
        yield call("bin_assign", dtype, f"{kind},with-itself", Buffer(dtype, 67), Within(0), kind=kind, count=67)
        flat = Layout((_EDGE_PAIRS,))
        layouts = binary_layouts(flat, flat, flat)
        yield call("broadcast_binary", dtype, f"{kind},edges", out(dtype, flat.size), *edges, kind=kind, **layouts)
    for count in (*COUNTS, LONG):
        buffers = out(dtype, count), Buffer(dtype, count), Buffer(dtype, count)
        yield call("binary", dtype, label(kinds[1], count=count), *buffers, kind=kinds[1], count=count)
    padded, row = view((5, 33), "padded"), view((5, 33), "repeat-first")
    in_place = holding(dtype, padded), Within(0), holding(dtype, row)
    yield call("broadcast_binary", dtype, "in-place", *in_place, kind=kinds[1], **binary_layouts(padded, padded, row))


def _scale_add(dtype: DType) -> Iterator[Case]:
    # The first float pair is lost if the scalars are rounded to a half type; the second overflows float16 midway.
    floats = ((1.0003, -0.9997), (40000.0, -60000.0), (0.0, 2.5), (-1.0, 0.0))
    integers = [(3, -7), (-1, 0), (2**31 + 1, 2**40 + 3)] + [(2**63 + 5, 2**64 - 1)] * (dtype is uint64)
    for scale, add in floats if dtype.is_float else integers:
        buffers = out(dtype, 1030, 1), Buffer(dtype, 1030)
        yield call("scale_add", dtype, label(scale=scale, add=add), *buffers, scale=scale, add=add, count=1025)
    yield call("scale_add", dtype, "in-place", Buffer(dtype, LONG), Within(0), scale=2, add=1, count=LONG)
    yield call("scale_add", dtype, "edges", out(dtype, 40), Buffer(dtype, 40, data.EDGES), scale=-1, add=1, count=40)


def _compare_edges(dtype: DType) -> Iterator[Case]:
    flat = Layout((_EDGE_PAIRS,))
    buffers = out(bool_, flat.size), Buffer(dtype, flat.size, data.EDGES), Buffer(dtype, flat.size, data.EDGES_SLOWLY)
    for kind in COMPARE_KINDS:
        yield call("compare", dtype, f"{kind},edges", *buffers, kind=kind, **binary_layouts(flat, flat, flat))


def _strided() -> Iterator[Case]:
    choices: dict[str, Any] = {
        "dtype": dtypes_among(COMPUTABLE), "shape": _SHAPES, "dst": WRITABLE_VIEWS, "lhs": VIEWS, "rhs": VIEWS,
    }  # fmt: skip
    settings = list(first_pairs(**choices))
    settings += [
        {"dtype": dtype, "shape": shape, "dst": "dense", "lhs": lhs, "rhs": rhs}
        for dtype in (DType.uint8, DType.bfloat16, DType.float32)
        for shape, lhs, rhs in (((70_001, 3), "dense", "repeat-first"), ((65, 4097), "transposed", "repeat-last"))
    ]
    # From some size on, a backend may take operands that lie across dst in tiles.
    settings += [
        {"dtype": dtype, "shape": shape, "dst": "dense", "lhs": "transposed", "rhs": "transposed"}
        for dtype in (bool_, DType.int16, DType.float16, DType.float64)
        for shape in ((255, 257), (2, 128, 256))
    ]
    # `turn` picks among the kinds that these cases started with. A later setting has no fixed place in the list, so
    # its turn comes from its values.
    for turn, each in [*enumerate(settings), *((stable_hash(each), each) for each in later_pairs(**choices))]:
        dtype, shape = each.pop("dtype"), each.pop("shape")
        name = label(shape, **each)
        dst, lhs, rhs = (view(shape, kind) for kind in each.values())
        layouts = binary_layouts(dst, lhs, rhs)
        kinds = BOOL_BINARY_KINDS[:2] if dtype is bool_ else BINARY_KINDS[:6]
        values = holding(dtype, lhs, data.MIXED), holding(dtype, rhs, data.MIXED)
        yield call(
            "broadcast_binary",
            dtype,
            name,
            holding(dtype, dst, None),
            *values,
            kind=kinds[turn % len(kinds)],
            **layouts,
        )
        close = holding(dtype, lhs, data.integers(-2, 2)), holding(dtype, rhs, data.integers(-2, 2))
        yield call("compare", dtype, name, holding(bool_, dst, None), *close, kind=COMPARE_KINDS[turn % 6], **layouts)
        condition = view(shape, VIEWS[turn % len(VIEWS)])
        yield call(
            "where",
            dtype,
            name,
            holding(dtype, dst, None),
            holding(bool_, condition),
            *values,
            **where_layouts(dst, condition, lhs, rhs),
        )


def _broadcasts(dtype: DType) -> Iterator[Case]:
    """Every kind on the broadcasts that tend to have code of their own, with the small operand on either side."""
    whole = Layout((5, 40))
    for name, shape in (("scalar", ()), ("row", (40,)), ("column", (5, 1))):
        small = Layout(shape).broadcast_to(whole.shape)
        for side, lhs, rhs in (("lhs", small, whole), ("rhs", whole, small)):
            layouts = binary_layouts(whole, lhs, rhs)
            for op, kinds, result, values in (
                ("broadcast_binary", BINARY_KINDS, dtype, data.TYPICAL),
                ("compare", COMPARE_KINDS, bool_, data.integers(-2, 2)),
            ):
                buffers = out(result, whole.size), holding(dtype, lhs, values), holding(dtype, rhs, values)
                for kind in kinds:
                    yield call(op, dtype, f"{kind},{name}-{side}", *buffers, kind=kind, **layouts)


def _where_in_place(dtype: DType) -> Case:
    flat, buffers = Layout((67,)), (Buffer(dtype, 67), Buffer(bool_, 67), Buffer(dtype, 67), Within(0))
    return call("where", dtype, "in-place", *buffers, **where_layouts(flat, flat, flat, flat))


def _masked_fill(dtype: DType, shape: tuple[int, int]) -> Case:
    """What `x[mask] = number` calls."""
    whole, number = Layout(shape), Layout(shape, (0, 0))
    buffers = Buffer(dtype, whole.size, data.MIXED), Buffer(bool_, whole.size), Buffer(dtype, 1), Within(0)
    return call("where", dtype, label("masked-fill", shape), *buffers, **where_layouts(whole, whole, number, whole))


def cases() -> Iterator[Case]:
    for dtype in (DType.uint8, DType.bfloat16, DType.int64):
        yield from (_masked_fill(dtype, shape) for shape in ((255, 257), (256, 257)))
    for dtype in ordered(NUMBERS):
        yield from _unary(dtype)
        yield from _scale_add(dtype)
    for dtype in DType:
        if dtype in COMPUTABLE:
            yield from _binary(dtype)
            yield from _compare_edges(dtype)
        yield _where_in_place(dtype)
    yield from _strided()
    for dtype in (DType.int64, DType.bfloat16, DType.float32):
        yield from _broadcasts(dtype)
    for parameter in (2.0, 0.5, -1.0):
        # pow has shortcuts for these parameters, which elu must not take.
        buffers = out(DType.float32, 67), Buffer(DType.float32, 67)
        yield call("unary", DType.float32, label("elu", parameter), *buffers, kind="elu", count=67, parameter=parameter)
    for dtype in ordered(FLOATS):
        yield from _powers_with_shortcuts(dtype)
