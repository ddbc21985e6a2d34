"""The order in which the strided elementwise kernel visits elements."""

from typing import Final, NamedTuple

from xnpy.core.layout import Layout, in_write_order
from xnpy.core.storage import Storage

_OPERANDS: Final = 4
"""A strided kernel always takes a destination and three sources. A kind with fewer sources ignores the last ones."""


class Walk(NamedTuple):
    """The operands' layouts, with their axes merged and sorted so that the destination is written in order."""

    offsets: tuple[int, ...]
    """The offset of each operand's first element."""

    axes: tuple[tuple[int, ...], ...]
    """Innermost first. Each is the axis's length, then every operand's stride."""

    def addresses(self, buffers: tuple[Storage, ...]) -> tuple[int, int, int, int]:
        """The address of each operand's first element."""
        (dst, a, b, c), offsets = buffers, self.offsets
        return (
            dst.byte_offset + offsets[0] * dst.dtype.itemsize,
            a.byte_offset + offsets[1] * a.dtype.itemsize,
            b.byte_offset + offsets[2] * b.dtype.itemsize,
            c.byte_offset + offsets[3] * c.dtype.itemsize,
        )


def walk_of(*layouts: Layout) -> Walk:
    """The destination's layout comes first. This is slow, so cache it with whatever is derived from it."""
    ordered = in_write_order(*layouts)
    ordered += ordered[-1:] * (_OPERANDS - len(ordered))
    axes = zip(ordered[0].shape, *(layout.strides for layout in ordered), strict=True)
    return Walk(tuple(layout.offset for layout in ordered), tuple(axes)[::-1])
