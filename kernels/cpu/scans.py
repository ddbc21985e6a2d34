"""Running sums and products along the middle axis of (outer, dim, inner). A work item is a strip of `width` columns."""

from typing import Any

from xnpy.kernels.cpu.lanes import splat
from xnpy.kernels.cpu.language import Data, Pointer, Result, constant, helper, kernel
from xnpy.kernels.cpu.reductions import RUN
from xnpy.kernels.cpu.target import LANES


def _running(scratch: Pointer, src: Pointer) -> Pointer:
    return scratch.viewed("float64" if "float" in src.dtype else "int64")


def _first(kind: str) -> int:
    return 0 if kind == "sum" else 1


def _joined(kind: str, total: Any, x: Any) -> Any:
    return total + x if kind == "sum" else total * x


@helper
def _scan_row(kind: str, dst: Pointer, src: Pointer, totals: Pointer, dim: int) -> None:
    # Rounding to a half type is far cheaper for a vector, so those totals wait in scratch.
    total, whole = constant(_first(kind), totals.dtype), dim & -LANES if dst.itemsize == 2 else 0
    for run in range(0, whole, RUN):
        length = min(RUN, whole - run)
        for i in range(length):
            total = _joined(kind, total, src[run + i])
            totals[i] = total
        for i in range(0, length, LANES):
            (dst + (run + i)).store((totals + i).load())
    for i in range(whole, dim):
        total = _joined(kind, total, src[i])
        dst[i] = total


@kernel
def scan(
    start: int, stop: int, scratch: Pointer, kind: str, dst: Result, src: Data, dim: int, inner: int, width: int
) -> None:
    """Floats run in float64, which is as good as pairwise for the narrower types."""
    strips, totals = (inner + width - 1) // width, _running(scratch, src)
    for item in range(start, stop):
        first, count = item // strips * dim * inner + item % strips * width, min(width, inner - item % strips * width)
        if inner == 1:
            _scan_row(kind, dst + first, src + first, totals, dim)
            continue
        for j in range(0, count, LANES):
            (totals + j).store(splat(totals, _first(kind)))
        for row in range(dim):
            i = first + row * inner
            for j in range(0, count, LANES):
                running = _joined(kind, (totals + j).load(), (src + (i + j)).load_part(count - j))
                (totals + j).store(running)
                (dst + (i + j)).store_part(count - j, running)
