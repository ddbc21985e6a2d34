"""Several copies into one buffer."""

import itertools
from collections.abc import Iterator, Sequence
from typing import Final

from xnpy.conformance import data
from xnpy.conformance.case import Call, Case, Within, call, label
from xnpy.conformance.cases.choices import dtypes_among, pairs
from xnpy.conformance.cases.layouts import VIEWS, WRITABLE_VIEWS, holding, view
from xnpy.core.dtypes import ALL, DType, float16, float32, float64, uint8
from xnpy.core.layout import Layout, Shape
from xnpy.core.plans import Assembly

# dst's shape, the axis along which it is cut, and the length of each part there
_JOINS: Final = (
    ((9,), 0, (9,)), ((3, 0), 1, (0, 0)), ((70_001,), 0, (1, 65_536, 0, 4464)), ((5, 136), 1, tuple(range(1, 17))),
    ((2, 3, 40, 33), 1, (1, 2)), ((3, 700, 32), 2, (7, 8, 17)), ((2, 3, 2, 3, 2, 3, 2, 3), 4, (1, 1)),
    ((3, 4, 5, 6, 7), 2, (2, 2)),
)  # fmt: skip


def _case(dtype: DType, name: str, dst: Layout, parts: Sequence[tuple[Shape, Layout]]) -> Call:
    sources = (holding(dtype, layout, data.MIXED) for _, layout in parts)
    return call("assemble", dtype, name, holding(dtype, dst, None), *sources, plan=Assembly(dst, parts))


def _joined(dst: Layout, axis: int, lengths: Shape, views: Sequence[str]) -> list[tuple[Shape, Layout]]:
    """The parts take the views in turn."""
    shape, starts = dst.shape, itertools.accumulate(lengths, initial=0)
    return [
        (tuple([start * (i == axis) for i in range(len(shape))]), view((*shape[:axis], n, *shape[axis + 1 :]), kind))
        for start, n, kind in zip(starts, lengths, itertools.cycle(views))
    ]


def _reflected(dtype: DType, kind: str) -> Call:
    """The nine parts of a padding by 2, all from one buffer."""
    src, dst, parts = view((2, 3, 9, 20), kind), Layout((2, 3, 13, 24)), []
    stretches = [((0, 2, 2, -1), (2, 0, n, 1), (2 + n, n - 2, 2, -1)) for n in src.shape[2:]]
    for (top, *rows), (left, *columns) in itertools.product(*stretches):
        parts.append(((0, 0, top, left), src.narrow(2, *rows).narrow(3, *columns)))
    buffers, again = (holding(dtype, dst, None), holding(dtype, src, data.MIXED)), [Within(1)] * 8
    return call("assemble", dtype, label("reflected", kind), *buffers, *again, plan=Assembly(dst, parts))


def cases() -> Iterator[Case]:
    yield _case(float32, "plain", Layout((4, 5)), _joined(Layout((4, 5)), 1, (2, 3), ["dense"]))
    yield _case(float32, "scalar", Layout((), None, 2), [((), Layout((), None, 1))])
    for each in pairs(dtype=dtypes_among(ALL), join=_JOINS, dst=WRITABLE_VIEWS, src=(*VIEWS, "mixed")):
        dtype, (shape, axis, lengths) = each.pop("dtype"), each.pop("join")
        dst, views = view(shape, each["dst"]), VIEWS if each["src"] == "mixed" else [each["src"]]
        yield _case(dtype, label(shape, axis=axis, **each), dst, _joined(dst, axis, lengths, views))
    for dtype, kind in itertools.product((uint8, float16, float32, float64), VIEWS):
        yield _reflected(dtype, kind)
    # A backend may copy a large part by itself. Each case has one part at some backend's limit, and one just past it.
    for rows, columns, kind in (
        (32, 64, "transposed"),
        (128, 1024, "transposed"),
        (512, 1024, "padded"),
        (1024, 1024, "dense"),
    ):
        dst = Layout((rows, 2 * columns + 9))
        yield _case(
            float64,
            label("large-parts", (rows, columns), kind),
            dst,
            _joined(dst, 1, (columns, columns + 1, 3), [kind]),
        )
