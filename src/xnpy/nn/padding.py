"""Padding. Each part of the result is copied from x once, however many axes grow."""

import functools
import itertools
from collections.abc import Sequence
from typing import Literal, NamedTuple

from xnpy.core.errors import ArgumentError, needs
from xnpy.core.layout import CACHE_SIZE, Layout, Shape, dense
from xnpy.core.plans import Assembly
from xnpy.core.rules.checks import one_of
from xnpy.core.scalars import as_element
from xnpy.core.storage import S
from xnpy.tensor import Tensor, arguments
from xnpy.tensor.assembling import assemble, plans_for
from xnpy.tensor.memory_order import laid_out_like
from xnpy.tensor.tensor import wrap


class _Stretch(NamedTuple):
    """`length` entries of the result's axis from `start` on, which are x's from `source` on in steps of `step`."""

    start: int
    length: int
    source: int
    step: int


def _stretches(axis: int, extent: int, before: int, after: int, mode: str) -> list[_Stretch]:
    """The middle, and then the sides that have entries."""
    most, kept = max(before, after), extent + min(before, 0) + min(after, 0)
    if kept < 0 or (most > 0 and mode != "constant" and extent <= (most if mode == "reflect" else 0)):
        raise ArgumentError(needs("pad", f"axis {axis}", f"long enough for {mode} padding by {before, after}", extent))
    (first, last), step = ((before, extent - 2), -1) if mode == "reflect" else ((0, extent - 1), 0)
    sides = _Stretch(0, before, first, step), _Stretch(max(before, 0) + kept, after, last, step)
    return [_Stretch(max(before, 0), kept, max(-before, 0), 1), *(side for side in sides if side.length > 0)]


class _Parts(NamedTuple):
    result: Layout
    plans: list[Assembly]
    copies: int
    fills: int
    """So many of the plans' parts come from x, and then so many repeat the constant."""
    is_framed: bool
    """Whether several axes get the constant. That is many short pieces, so filling everything first is faster."""


@functools.lru_cache(maxsize=CACHE_SIZE)
def _parts(x: Layout, amounts: Shape, mode: str) -> _Parts:
    axes = range(len(x.shape) - 1, len(x.shape) - 1 - len(amounts) // 2, -1)
    by_axis = [
        _stretches(axis, x.shape[axis], before, after, mode)
        for axis, before, after in zip(axes, amounts[0::2], amounts[1::2], strict=True)
    ]
    grown = [sum(each.length for each in stretches) for stretches in reversed(by_axis)]
    result = laid_out_like(x, (*x.shape[: len(x.shape) - len(grown)], *grown))
    copies, sides, rank = [], {}, len(x.shape)
    if mode == "constant":
        sides = {axis: stretches[1:] for axis, stretches in zip(axes, by_axis, strict=True) if stretches[1:]}
        by_axis = [stretches[:1] for stretches in by_axis]
    for chosen in itertools.product(*by_axis):
        src = x
        for axis, (_, length, source, step) in zip(axes, chosen, strict=True):
            src = src.narrow(axis, source, length, step)
        copies.append(((*[0] * (rank - len(chosen)), *(each.start for each in reversed(chosen))), src))
    fills = [
        (
            tuple([side.start * (each == axis) for each in range(rank)]),
            dense(()).broadcast_to(result.narrow(axis, side.start, side.length).shape),
        )
        for axis in (sides if len(sides) == 1 else ())
        for side in sides[axis]
    ]
    return _Parts(result, plans_for(result, copies + fills), len(copies), len(fills), is_framed=len(sides) > 1)


def pad(
    x: Tensor[S],
    /,
    pad: Sequence[int],
    *,
    mode: Literal["constant", "replicate", "reflect"] = "constant",
    value: float = 0,
) -> Tensor[S]:
    """Pad by (before, after) for the last axis, then the one before it, and so on. A negative amount cuts.

    "constant" pads with `value`, "replicate" with the outermost entry, and "reflect" mirrors about it.
    """
    arguments.tensor("pad", "x", x)
    one_of("pad", "mode", mode, ("constant", "replicate", "reflect"))
    backend, dtype = x.storage.owner, x.storage.dtype
    value, amounts = as_element("pad", "value", value, dtype), arguments.ints("pad", "pad", pad)
    if len(amounts) % 2 or len(amounts) > 2 * x.ndim:
        raise ArgumentError(needs("pad", "pad", f"a pair for each of up to {x.ndim} axes", pad))
    layout, plans, copies, fills, is_framed = _parts(x.layout, amounts, mode)
    dst = backend.alloc_uninit(dtype, count=layout.size)
    if is_framed:
        backend.fill(dst, value=value, count=layout.size)
    constants = [backend.cst(dtype, value=value, count=1)] * fills if fills else []
    assemble(dst, [x.storage] * copies + constants, plans)
    return wrap(dst, layout)
