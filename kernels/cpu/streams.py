"""Reading four rows at once, far apart. One core reads memory faster along several long streams than along one."""

from typing import Any

from xnpy.kernels.cpu.lanes import lane_sums, minimum
from xnpy.kernels.cpu.language import Pointer, Vec, as_vec
from xnpy.kernels.cpu.target import AHEAD_BYTES, LINE_BYTES


def four_apart(first: int, step: int, last: int) -> tuple[Any, ...]:
    """first, and three more at each `step`, but none past `last`."""
    return tuple(minimum(as_vec(first + i * step), as_vec(last)) for i in range(4))


def at_each(base: Pointer, indices: tuple[int, ...], stride: int) -> tuple[Pointer, ...]:
    return tuple(base + index * stride for index in indices)


def store_sums(places: tuple[Pointer, ...], totals: tuple[Vec, ...]) -> None:
    sums = lane_sums(totals)
    for lane, place in enumerate(places):
        place[0] = sums.shuffle([lane])


def start_streams(streams: tuple[Pointer, ...]) -> None:
    """Fetch what lies before the first line that a loop's own prefetches reach."""
    for line in range(0, AHEAD_BYTES, LINE_BYTES):
        for stream in streams:
            (stream.viewed("uint8") + line).prefetch()
