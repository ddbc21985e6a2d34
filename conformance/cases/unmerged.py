"""Layouts of seven and eight axes of which no two merge, so that a kernel has to walk them all."""

from collections.abc import Iterator

from xnpy.conformance import data
from xnpy.conformance.case import Call, Case, call, label
from xnpy.conformance.cases import formulas
from xnpy.conformance.cases.fused_products import following, product_call
from xnpy.conformance.cases.layouts import binary_layouts, holding, where_layouts
from xnpy.conformance.cases.programs import planned, program_call
from xnpy.conformance.cases.strided_indexing import strided_call
from xnpy.core.dtypes import bool_, float32
from xnpy.core.layout import Layout, Shape
from xnpy.core.plans import Assembly, Indexing


def _backwards(shape: Shape) -> Layout:
    """The first axis is the innermost."""
    return Layout(shape[::-1]).permute(range(len(shape))[::-1])


def _with_gaps(shape: Shape) -> Layout:
    """Each axis is followed by a gap, so that no order of the axes merges them."""
    return Layout(shape, Layout([extent + 1 for extent in shape]).strides)


def _programs(name: str, dst: Layout, x: Layout, y: Layout) -> Iterator[Call]:
    shape, (added, summed) = dst.shape, (formulas.apart(float32, (kind,)) for kind in ("add", "sum"))
    yield program_call(added, name, shape, dst, x, y)
    for row_axes, result in (1, dst), (4, "per-row"), (len(shape), dst):
        rows = label(name, row_axes=row_axes)
        yield program_call(summed, rows, shape, result, x, y, values=(data.uniform(0, 2),), row_axes=row_axes)
    yield product_call(label(name, shape), following(planned(added, shape, ["dense", x, y])))


def _ops(name: str, dst: Layout, x: Layout, y: Layout) -> Iterator[Call]:
    result, sources = holding(float32, dst, None), (holding(float32, x), holding(float32, y))
    layouts, shape = binary_layouts(dst, x, y), dst.shape
    yield call("broadcast_binary", float32, name, result, *sources, kind="sub", **layouts)
    yield call("compare", float32, name, holding(bool_, dst, None), *sources, kind="lt", **layouts)
    yield call("where", float32, name, result, holding(bool_, y), *sources, **where_layouts(dst, y, x, y))
    yield call("copy_strided", float32, name, result, sources[0], dst_layout=dst, src_layout=x)
    yield call("assemble", float32, name, result, sources[0], plan=Assembly(dst, [((0,) * len(shape), x)]))
    plan = Indexing(dst, x, y, axis=3)
    yield from (strided_call(kind, float32, name, plan, ids=data.integers(-2, 1)) for kind in ("gather", "add"))


def cases() -> Iterator[Case]:
    for shape in (2, 3, 2, 2, 3, 2, 2), (2, 3, 2, 2, 2, 3, 2, 2):
        dense, backwards, gaps = Layout(shape), _backwards(shape), _with_gaps(shape)
        # A source that repeats along every other axis keeps them apart too.
        repeating = Layout([extent if i % 2 else 1 for i, extent in enumerate(shape)]).broadcast_to(shape)
        for name, layouts in ("backwards", (dense, backwards, repeating)), ("gaps", (backwards, gaps, dense)):
            for case in (*_programs(name, *layouts), *_ops(label(name, shape), *layouts)):
                yield case.prefixed("unmerged")
