"""Kernels that find positions."""

from typing import Annotated, Any

from xnpy.kernels.cpu.lanes import splat
from xnpy.kernels.cpu.language import Data, Int64s, Pointer, Vec, joined, kernel, select, trailing_zeros
from xnpy.kernels.cpu.target import LANES


def _true_bits(mask: Pointer, count: int) -> Any:
    """A bit for each of up to 64 bools."""
    return joined([(mask + i).load_part(count - i) for i in range(0, 64, LANES)]).differs(0).bitcast("uint64")


def _without_lowest(bits: Vec) -> Vec:
    return bits & (bits - 1)


@kernel
def nonzero(
    start: int,
    stop: int,
    scratch: Pointer,
    dst: Int64s,
    mask: Annotated[Pointer, "uint8"],
    trues: Int64s,
    count: int,
    found: int,
    length: int,
) -> None:
    """A work item is `length` bools. `trues` has the number of trues in each item but the last."""
    at, last = 0, min(stop * length, count)
    for item in range(start):
        at += trues[item]
    for first in range(start * length, last, 64):
        bits = _true_bits(mask + first, last - first)
        while bits.differs(0) and at < found:
            dst[at] = first + trailing_zeros(bits).to("int64")
            at, bits = at + 1, _without_lowest(bits)
    for j in range(at, found if last == count else 0):
        dst[j] = count


def _comes_before(right: bool, entry: Vec, value: Vec) -> Vec:
    if right:
        return (entry <= value) | value.differs(value)
    return (entry < value) | (value.differs(value) & entry.equals(entry))


@kernel
def search_sorted(
    start: int, stop: int, scratch: Pointer, side: str, dst: Int64s, table: Data, src: Data, dim: int
) -> None:
    """A work item is a value. Each lane searches for one, without a branch, so that their loads overlap."""
    for i in range(start, stop, LANES):
        values, first, left = (src + i).load_part(stop - i), splat(dst, 0), dim
        while left > 1:
            half = left >> 1
            is_later = _comes_before(side == "right", (table + (half - 1)).gather(first), values)
            first, left = select(is_later, first + half, first), left - half
        (dst + i).store_part(
            stop - i, select(_comes_before(side == "right", table.gather(first), values), first + 1, first)
        )
