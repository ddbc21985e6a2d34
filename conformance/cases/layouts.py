"""The sizes and the kinds of view that the families share."""

from typing import Final

from xnpy.conformance.case import Buffer
from xnpy.conformance.data import TYPICAL, Data
from xnpy.core.dtypes import DType
from xnpy.core.layout import Layout, Shape

COUNTS: Final = (0, 1, 7, 33, 65, 1025)
"""Empty and tiny counts, and counts just past a vector, a warp or a block."""

LONG: Final = 300_001
"""Past a grid's 65,535, and enough to be split among threads."""

WRITABLE_VIEWS: Final = ("dense", "offset", "padded", "transposed", "stepped", "flipped")
VIEWS: Final = (*WRITABLE_VIEWS, "repeat-first", "repeat-last")


def view(shape: Shape, kind: str) -> Layout:
    """A layout of `shape` in one of the `VIEWS`; "padded" leaves a gap after each row."""
    if kind == "dense" or not shape:
        return Layout(shape, None, 0 if kind == "dense" else 3)
    *outer, last = shape
    if kind == "offset":
        return Layout(shape, None, 1)
    if kind == "padded":
        return Layout((*outer, last + 8)).narrow(-1, 0, last)
    if kind == "stepped":
        return Layout((*outer, 2 * last + 1)).narrow(-1, 1, last, 2)
    if kind == "transposed":
        axes = [*range(len(shape) - 2), len(shape) - 1, len(shape) - 2] if outer else [0]
        return Layout([shape[axis] for axis in axes]).permute(axes)
    if kind == "flipped":
        flipped = Layout(shape).narrow(-1, last - 1, last, -1)
        return flipped.narrow(0, shape[0] - 1, shape[0], -1) if outer else flipped
    return Layout((1, *shape[1:]) if kind == "repeat-first" else (*outer, 1)).broadcast_to(shape)


def heads_view(shape: Shape, kind: str) -> Layout:
    """A layout of (batch, heads, steps, dim): one of the `VIEWS`, or one of the ways in which a model stores heads."""
    batch, heads, steps, dim = shape
    if kind == "cache":
        return Layout((batch, heads, steps + 9, dim)).narrow(2, 0, steps)
    if kind == "by-step":
        return Layout((batch, steps, heads, dim)).permute((0, 2, 1, 3))
    if kind == "projected":
        return Layout((batch, steps, heads + 2, dim)).narrow(2, 1, heads).permute((0, 2, 1, 3))
    return view(shape, kind)


def binary_layouts(dst: Layout, lhs: Layout, rhs: Layout) -> dict[str, Layout]:
    """The keywords of `broadcast_binary` and `compare`."""
    return {"dst_layout": dst, "lhs_layout": lhs, "rhs_layout": rhs}


def where_layouts(dst: Layout, condition: Layout, on_true: Layout, on_false: Layout) -> dict[str, Layout]:
    """The keywords of `where`."""
    return {"dst_layout": dst, "condition_layout": condition, "true_layout": on_true, "false_layout": on_false}


def holding(dtype: DType, layout: Layout, data: Data | None = TYPICAL) -> Buffer:
    """A buffer that is just long enough for `layout`."""
    return Buffer(dtype, layout.stop, data)
