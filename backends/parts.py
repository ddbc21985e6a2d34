"""The parts of an assembly: those that share one launch, and those that are better copied alone."""

from typing import NamedTuple

from xnpy.backends.transposition import as_transposition
from xnpy.core.layout import MAX_RANK, Layout, in_write_order
from xnpy.core.plans import Assembly


class Part(NamedTuple):
    source: int
    """Its place among the op's buffers."""
    dst: Layout
    src: Layout


def parts_of(
    plan: Assembly, most: int, most_transposed: int, most_axes: int = MAX_RANK
) -> tuple[list[Part], list[Part]]:
    """The small parts, which keep to these limits on elements and axes, and the large ones. Empty ones are left out."""
    small, large = list[Part](), list[Part]()
    for source, layouts in enumerate(plan.copies(), 1):
        if size := layouts[0].size:
            dst, src = in_write_order(*layouts)
            is_large = size > most or (size > most_transposed and as_transposition(dst, src))
            (large if is_large or len(dst.shape) > most_axes else small).append(Part(source, dst, src))
    return small, large
