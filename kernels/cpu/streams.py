"""Reading memory in streams: prefetches, and dot products with four rows at once.

One core reads memory faster along several long streams than along one, so those rows may lie far apart.
"""

from collections.abc import Sequence
from typing import Any

from xnpy.kernels.cpu.lanes import Sums, fma, lane_sums, minimum
from xnpy.kernels.cpu.language import Pointer, Vec, as_vec
from xnpy.kernels.cpu.target import LANES, LINE_BYTES

_AHEAD_BYTES = 512
_REDUCING_AHEAD_BYTES = 2048
"""How far ahead each stream of a dot product is prefetched, and that of a reduction."""


def four_apart(first: int, step: int, last: int) -> tuple[Any, ...]:
    """first, and three more at each `step`, but none past `last`."""
    return tuple(minimum(as_vec(first + i * step), as_vec(last)) for i in range(4))


def at_each(base: Pointer, indices: tuple[int, ...], stride: int) -> tuple[Pointer, ...]:
    return tuple(base + index * stride for index in indices)


def start_streams(streams: tuple[Pointer, ...]) -> None:
    """Fetch what lies before the first line that a loop's own prefetches reach."""
    for line in range(0, _AHEAD_BYTES, LINE_BYTES):
        for stream in streams:
            (stream.viewed("uint8") + line).prefetch()


def prefetch_each(places: Sequence[Pointer], offset: int = 0) -> None:
    for place in places:
        (place + offset).prefetch()


def fetch_ahead(x: Pointer, count: int) -> None:
    """Prefetch for a loop that reduces `count` elements at a time."""
    for line in range(0, count * x.itemsize, LINE_BYTES):
        (x.viewed("uint8") + (_REDUCING_AHEAD_BYTES + line)).prefetch()


def four_vectors(x: Pointer) -> tuple[Vec, ...]:
    fetch_ahead(x, 4 * LANES)
    return tuple((x + i * LANES).load() for i in range(4))


def add_dots(totals: Sums, x: Pointer, columns: tuple[Pointer, ...], p: int) -> Sums:
    """Add a vector of terms from p on to x's dot product with each column."""
    terms = (x + p).load()
    return tuple(fma(terms, (column + p).load(), total) for column, total in zip(columns, totals, strict=True))


def add_last_dots(totals: Sums, x: Pointer, columns: tuple[Pointer, ...], p: int, count: int) -> Sums:
    """`add_dots` for only `count` terms."""
    terms = (x + p).load_part(count)
    return tuple(
        fma(terms, (column + p).load_part(count), total) for column, total in zip(columns, totals, strict=True)
    )


def _two_vectors(src: Pointer, partner: Pointer) -> tuple[Vec, Vec]:
    """Two vectors whose lanes match the partner's. bfloat16 widens fastest as the even elements and the odd ones."""
    if src.itemsize == 1:
        return src.load(2 * LANES).halves()
    if src.dtype != "bfloat16" or partner.dtype != "bfloat16":
        return src.load(), (src + LANES).load()
    pairs = src.viewed("uint32").read(LANES)
    return (pairs << 16).bitcast("float32"), (pairs & 0xFFFF0000).bitcast("float32")


def add_double_dots(totals: Sums, x: Pointer, columns: tuple[Pointer, ...], p: int) -> Sums:
    """`add_dots` for two vectors of terms. It also prefetches along each column."""
    (first, second), results = _two_vectors(x + p, columns[0]), []
    for column, total in zip(columns, totals, strict=True):
        for line in range(0, 2 * LANES * column.itemsize, LINE_BYTES):
            ((column + p).viewed("uint8") + (_AHEAD_BYTES + line)).prefetch()
        low, high = _two_vectors(column + p, x)
        results.append(fma(second, high, fma(first, low, total)))
    return tuple(results)


def store_sums(places: tuple[Pointer, ...], totals: Sums) -> None:
    sums = lane_sums(totals)
    for lane, place in enumerate(places):
        place[0] = sums.shuffle([lane])
