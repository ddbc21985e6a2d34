"""Padding and rolling. Each part of the result is copied from x once, however many axes grow."""

import functools
import itertools
import math
from collections.abc import Sequence
from typing import Any, Literal, NamedTuple, TypeAlias, get_args

import numpy as np

from xnpy.core.dtypes import Scalar
from xnpy.core.errors import ArgumentError, needs
from xnpy.core.layout import CACHE_SIZE, Layout, dense
from xnpy.core.plans import Assembly
from xnpy.core.rules.checks import one_of
from xnpy.core.scalars import as_element, as_size
from xnpy.core.storage import S
from xnpy.tensor import arguments
from xnpy.tensor.arguments import Ints
from xnpy.tensor.assembling import assemble, plans_for
from xnpy.tensor.creation import table
from xnpy.tensor.indexing import take
from xnpy.tensor.manipulation import reshape
from xnpy.tensor.memory_order import laid_out_like
from xnpy.tensor.tensor import Tensor, wrap

Mode: TypeAlias = Literal["constant", "edge", "reflect", "symmetric", "wrap"]
Amounts: TypeAlias = tuple[tuple[int, int], ...]
"""Before and after, for each of the last axes."""


class _Stretch(NamedTuple):
    """`length` entries of the result's axis from `start` on, which are x's from `source` on in steps of `step`."""

    start: int
    length: int
    source: int
    step: int


def reach(mode: Mode, extent: int) -> float:
    """How far a mode can pad an axis without repeating it."""
    if mode == "constant" or (mode == "edge" and extent):
        return math.inf
    return max(extent - (mode == "reflect"), 0)


def _stretches(extent: int, before: int, after: int, mode: Mode) -> list[_Stretch]:
    """The middle, and then the sides that have entries."""
    kept = extent + min(before, 0) + min(after, 0)
    first, last, step = {
        "reflect": (before, extent - 2, -1), "symmetric": (before - 1, extent - 1, -1), "wrap": (extent - before, 0, 1),
    }.get(mode, (0, extent - 1, 0))  # fmt: skip
    sides = _Stretch(0, before, first, step), _Stretch(max(before, 0) + kept, after, last, step)
    return [_Stretch(max(before, 0), kept, max(-before, 0), 1), *(side for side in sides if side.length > 0)]


class _Parts(NamedTuple):
    result: Layout
    plans: list[Assembly]
    copies: int
    fills: int
    """The plans' parts are `copies` pieces of x, and then `fills` that repeat the constant."""
    is_framed: bool
    """Whether several axes get the constant. That is many short pieces, so filling everything first is faster."""


@functools.lru_cache(maxsize=CACHE_SIZE)
def _parts(x: Layout, amounts: Amounts, mode: Mode) -> _Parts:
    axes = range(len(x.shape) - 1, len(x.shape) - 1 - len(amounts), -1)
    by_axis = [_stretches(x.shape[axis], *pair, mode) for axis, pair in zip(axes, reversed(amounts), strict=True)]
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


def padded(x: Tensor[S], amounts: Amounts, mode: Mode = "constant", value: Scalar = 0) -> Tensor[S]:
    """x padded by amounts that are within the mode's `reach`. A negative amount cuts."""
    backend, dtype = x.storage.owner, x.storage.dtype
    layout, plans, copies, fills, is_framed = _parts(x.layout, amounts, mode)
    dst = backend.alloc_uninit(dtype, count=layout.size)
    if is_framed:
        backend.fill(dst, value=value, count=layout.size)
    constants = [backend.cst(dtype, value=value, count=1)] * fills if fills else []
    assemble(dst, [x.storage] * copies + constants, plans)
    return wrap(dst, layout)


def _for_each_side(name: str, given: Any, rank: int) -> list[list[Any]]:
    try:
        sides: list[list[Any]] = np.broadcast_to(np.array(given, object), (rank, 2)).tolist()
    except ValueError:
        raise ArgumentError(needs("pad", name, f"a number, a pair, or {rank} pairs", given)) from None
    return sides


def pad(
    x: Tensor[S],
    /,
    pad_width: int | Sequence[int] | Sequence[Sequence[int]],
    mode: Mode = "constant",
    *,
    constant_values: float | Sequence[float] | Sequence[Sequence[float]] = 0,
) -> Tensor[S]:
    """A copy of `x` with entries added at the ends of its axes, as NumPy's `pad` makes it.

    `pad_width` is one amount, a pair `(before, after)` for every axis, or a pair for each axis in order. `mode` says
    what the new entries hold:

    - `"constant"`: `constant_values`, which takes the same three forms as `pad_width`.
    - `"edge"`: the outermost entry.
    - `"reflect"` and `"symmetric"`: a mirror image, without the outermost entry or with it.
    - `"wrap"`: the entries from the other end.
    """
    arguments.tensor("pad", "x", x)
    one_of("pad", "mode", mode, get_args(Mode))
    amounts = [
        (as_size("pad", "pad_width", a), as_size("pad", "pad_width", b))
        for a, b in _for_each_side("pad_width", pad_width, x.ndim)
    ]
    given = (
        [constant_values]
        if np.isscalar(constant_values)
        else itertools.chain(*_for_each_side("constant_values", constant_values, x.ndim))
    )
    values = [as_element("pad", "constant_values", each, x.dtype) for each in given]
    if mode == "constant" and len(values) > 1:
        for (axis, side), value in zip(np.ndindex(x.ndim, 2), values, strict=True):
            pair = (0, amounts[axis][1]) if side else (amounts[axis][0], 0)
            x = padded(x, (pair, *[(0, 0)] * (x.ndim - 1 - axis)), mode, value)
        return x
    for axis, extent in enumerate(x.shape):
        if max(amounts[axis]) > reach(mode, extent):
            if not extent:
                raise ArgumentError(needs("pad", f"axis {axis}", f"not empty for {mode} padding", f"shape {x.shape}"))
            x = take(x, table(np.pad(np.arange(extent), amounts[axis], mode), x.device), axis=axis)
            amounts[axis] = (0, 0)
    return padded(x, tuple(amounts), mode, *values[:1])


def roll(x: Tensor[S], /, shift: Ints, *, axis: Ints | None = None) -> Tensor[S]:
    """A copy of `x` with its entries moved `shift` places along `axis`. Those that pass one end enter at the other.

    `axis` may name several axes, with one `shift` for all or one for each. With `None`, the elements move as in the
    flattened tensor.
    """
    arguments.tensor("roll", "x", x)
    shifts = arguments.ints("roll", "shift", shift)
    if axis is None:
        return reshape(roll(reshape(x, x.size), sum(shifts), axis=0), x.shape)
    axes, moves = (
        [arguments.axis_of("roll", each, x.ndim) for each in arguments.ints("roll", "axis", axis)],
        [0] * x.ndim,
    )
    if len(shifts) not in (1, len(axes)):
        raise ArgumentError(needs("roll", "shift", f"a number, or one for each of the axes {axis}", shift))
    for each, move in zip(axes, itertools.cycle(shifts), strict=False):
        moves[each] = (moves[each] + move) % max(x.shape[each], 1)
    return padded(x, tuple([(move, -move) for move in moves]), "wrap")
