"""Sums of products over any axes. Each axis gets a label, and operands are joined two at a time."""

from __future__ import annotations

import collections
import functools
import math
import re
import string
from collections.abc import Sequence
from typing import Final, NamedTuple, TypeAlias

import numpy as np

from xnpy.core.dtypes import NUMBERS
from xnpy.core.errors import ArgumentError, DTypeError, needs
from xnpy.core.layout import CACHE_SIZE, Layout, Shape, dense
from xnpy.core.programs import formulas
from xnpy.core.scalars import as_int
from xnpy.core.storage import S
from xnpy.tensor import arguments, reductions
from xnpy.tensor.arguments import Ints
from xnpy.tensor.casts import astype
from xnpy.tensor.composed import evaluate
from xnpy.tensor.gemm import matmul
from xnpy.tensor.manipulation import Shared, joinable, moveaxis, reshape
from xnpy.tensor.tensor import Tensor, wrap

Labels: TypeAlias = str
"""A letter for each axis."""

_TERM: Final = re.compile(r"[a-zA-Z]*(\.\.\.)?[a-zA-Z]*")


@functools.lru_cache(maxsize=CACHE_SIZE)
def _viewed(layout: Layout, labels: Labels, wanted: Labels) -> Layout:
    """The layout with the axes `wanted`. A label that x repeats takes the diagonal, and a new one has length 1."""
    extents, strides = dict(zip(labels, layout.shape, strict=True)), collections.Counter[str]()
    for label, stride in zip(labels, layout.strides, strict=True):
        strides[label] += stride
    return Layout([extents.get(each, 1) for each in wanted], [strides[each] for each in wanted], layout.offset)


def _as(x: Tensor[S], labels: Labels, wanted: Labels) -> Tensor[S]:
    return wrap(x.storage, _viewed(x.layout, labels, wanted))


def _summed(x: Tensor[S], count: int) -> Tensor[S]:
    """The sum over the last `count` axes, in x's dtype."""
    return astype(reductions.sum(x, axis=tuple(range(-count, 0))), x.dtype, copy=False)


def _dots(op: str, x1: Tensor[S], x2: Tensor[S], count: int) -> Tensor[S]:
    """The sum of x1 * x2 over their last axes."""
    if not (x1.dtype.is_float and x1.size and x2.size):
        return _summed(x1 * x2, count)
    rank = max(x1.ndim, x2.ndim)
    dots = evaluate(op, formulas.dot, x1, x2, along=tuple(range(rank - count, rank)), per_row=True)
    return wrap(dots.storage, dense(dots.shape[:-count]))


class _Join(NamedTuple):
    """Two operands' labels, by their part in a batched matrix product."""

    batch: Labels
    rows: Labels
    terms: Labels
    columns: Labels


@functools.lru_cache(maxsize=CACHE_SIZE)
def _as_matrices(lhs: Shape, rhs: Shape, batch_axes: int, term_axes: int) -> tuple[Shape, Shape, Layout]:
    """The shapes of a join's operands as batches of matrices, and its result's layout."""
    batch, rows, columns = lhs[:batch_axes], lhs[batch_axes:-term_axes], rhs[batch_axes + term_axes :]
    count, m, k, n = map(math.prod, (batch, rows, lhs[-term_axes:], columns))
    return (count, m, k), (count, k, n), dense(batch + rows + columns)


def _joined(op: str, x1: Tensor[S], first: Labels, x2: Tensor[S], second: Labels, join: _Join) -> Tensor[S]:
    batch, rows, terms, columns = join
    if not terms:
        return _as(x1, first, batch + rows + columns) * _as(x2, second, batch + rows + columns)
    lhs, rhs = _as(x1, first, batch + rows + terms), _as(x2, second, batch + terms + columns)
    if not rows and not columns:
        return _dots(op, lhs, rhs, len(terms))
    first_shape, second_shape, layout = _as_matrices(lhs.layout.shape, rhs.layout.shape, len(batch), len(terms))
    return wrap(matmul(reshape(lhs, first_shape), reshape(rhs, second_shape)).storage, layout)


class _Plan(NamedTuple):
    operands: list[tuple[Labels, Labels, Labels]]
    """For each operand: its labels, those that it keeps, and those that only it has, which are summed first."""
    joins: list[tuple[int, int, _Join]]
    """Each takes two operands out of the list, and puts its result at the end."""


def _order(inputs: list[Labels], result: Labels, extents: dict[str, int]) -> list[tuple[int, int]]:
    """Which two operands to join in each step, by NumPy's estimate of the cost."""
    if len(inputs) < 3:
        return [(0, 1)] * (len(inputs) - 1)
    stand_ins = [np.broadcast_to(0, [max(extents[each], 1) for each in labels]) for labels in inputs]
    path = np.einsum_path(f"{','.join(inputs)}->{result}", *stand_ins, optimize=("greedy", 2**62))[0]
    pairs: list[tuple[int, int]] = [(min(step), max(step)) for step in path[1:] if len(step) == 2]
    # NumPy leaves the operands in one step if no order is better than another.
    return pairs + [(0, 1)] * (len(inputs) - 1 - len(pairs))


@functools.lru_cache(maxsize=CACHE_SIZE)
def _plan(op: str, inputs: tuple[Labels, ...], result: Labels, shapes: tuple[Shape, ...]) -> _Plan:
    extents: dict[str, int] = {}
    for labels, shape in zip(inputs, shapes, strict=True):
        own = dict(zip(labels, shape, strict=True))
        for label, extent in zip(labels, shape, strict=True):
            if extent != own[label] or (extent != 1 and extents.setdefault(label, extent) != extent):
                raise ArgumentError(
                    needs(op, "the axes with one label", "of one length", f"shapes {shapes} for {inputs}")
                )
    # An axis of length 1 broadcasts, so it needs no label.
    live = [
        "".join({label: 0 for label, n in zip(*each, strict=True) if n != 1})
        for each in zip(inputs, shapes, strict=True)
    ]

    def needed(*without: int) -> Labels:
        return result + "".join(labels for i, labels in enumerate(live) if i not in without)

    def among(labels: Labels, others: Labels, is_wanted: bool = True) -> Labels:
        return "".join(each for each in labels if (each in others) is is_wanted)

    operands = [(inputs[i], among(own, needed(i)), among(own, needed(i), False)) for i, own in enumerate(live)]
    live, joins = [kept for _, kept, _ in operands], []
    for i, j in _order(live, among(result, "".join(live)), extents):
        shared, kept = among(live[i], live[j]), needed(i, j)
        join = _Join(
            among(shared, kept),
            among(live[i], shared, False),
            among(shared, kept, False),
            among(live[j], shared, False),
        )
        live = [*(labels for n, labels in enumerate(live) if n not in (i, j)), join.batch + join.rows + join.columns]
        joins.append((i, j, join))
    return _Plan(operands, joins)


def _contract(op: str, tensors: Sequence[Tensor[S]], inputs: tuple[Labels, ...], result: Labels) -> Tensor[S]:
    plan, live = _plan(op, inputs, result, tuple([x.layout.shape for x in tensors])), []
    for x, (labels, kept, alone) in zip(tensors, plan.operands, strict=True):
        x = _as(x, labels, kept + alone)
        live.append((_summed(x, len(alone)) if alone else x, kept))
    for i, j, join in plan.joins:
        second, first = live.pop(j), live.pop(i)
        live.append((_joined(op, *first, *second, join), join.batch + join.rows + join.columns))
    return _as(*live[0], result)


@functools.lru_cache(maxsize=CACHE_SIZE)
def _parsed(subscripts: str, ranks: Shape) -> tuple[tuple[Labels, ...], Labels]:
    """The labels of the operands and the result, with unused letters for the axes of `...`."""

    def refused(needed: str) -> ArgumentError:
        return ArgumentError(needs("einsum", "subscripts", needed, repr(subscripts)))

    given, arrow, result = subscripts.replace(" ", "").partition("->")
    terms = given.split(",")
    if not all(map(_TERM.fullmatch, (*terms, result))) or len(terms) != len(ranks):
        raise refused(f"letters and ... for each of {len(ranks)} operands, as in 'ij,jk->ik'")
    hidden = [rank - len(term.replace("...", "")) for term, rank in zip(terms, ranks, strict=True)]
    if any(count < 0 or (count and "..." not in term) for term, count in zip(terms, hidden, strict=True)):
        raise refused(f"a letter for each axis of operands of ranks {ranks}")
    spare = "".join(each for each in string.ascii_letters if each not in subscripts)[: max(hidden)]
    if not arrow:
        result = "..." + "".join(sorted(each for each in given if each.isalpha() and given.count(each) == 1))
    if len(spare) < max(hidden) or (spare and "..." not in result):
        raise refused("with ... in the result, and a spare letter for each of its axes")
    inputs = tuple(
        [term.replace("...", spare[len(spare) - count :]) for term, count in zip(terms, hidden, strict=True)]
    )
    result = result.replace("...", spare)
    if len(set(result)) < len(result) or not set(result) <= set("".join(inputs)):
        raise refused("with distinct letters in the result, each from an operand")
    return inputs, result


def _numbers(op: str, *tensors: Tensor[S]) -> Sequence[Tensor[S]]:
    joined = joinable(op, tensors)
    arguments.tensor(op, "each array", joined[0], NUMBERS)
    return joined


def einsum(subscripts: str, /, *operands: Tensor[Shared]) -> Tensor[Shared]:
    """A sum of products in NumPy's notation, such as `"bij,bjk->bik"` for a batched matrix product.

    Each letter names an axis. Axes with one letter are multiplied, and summed if the result lacks that letter. `...`
    stands for further axes, which broadcast. Three operands or more are joined in a cheap order. If nothing is
    multiplied or summed, the result is a view.
    """
    if not isinstance(subscripts, str):
        raise DTypeError(needs("einsum", "subscripts", "a string", type(subscripts).__name__))
    tensors = _numbers("einsum", *operands)
    return _contract("einsum", tensors, *_parsed(subscripts, tuple([x.ndim for x in tensors])))


@functools.lru_cache(maxsize=CACHE_SIZE)
def _paired(first: Shape, second: Shape, left: Shape, right: Shape) -> tuple[tuple[Labels, Labels], Labels]:
    """The labels of `tensordot`'s operands and its result."""
    if [first[each] for each in left] != [second[each] for each in right]:
        raise ArgumentError(
            needs("tensordot", "the axes", "of equal lengths", f"{left} of {first} and {right} of {second}")
        )
    lower, upper = string.ascii_lowercase[: len(first)], string.ascii_uppercase[: len(second)]
    other = "".join(lower[left[right.index(i)]] if i in right else each for i, each in enumerate(upper))
    return (lower, other), "".join(each for each in lower + other if (each in lower) != (each in other))


def tensordot(x1: Tensor[S], x2: Tensor[S], /, *, axes: int | Sequence[Ints] = 2) -> Tensor[S]:
    """The sum of products over the last `axes` axes of `x1` and the first of `x2`.

    `axes` may also be a pair, which lists the axes of `x1` and those of `x2`. The result has the other axes of `x1`,
    and then those of `x2`.
    """
    op = "tensordot"
    x1, x2 = _numbers(op, x1, x2)
    first, second = x1.layout.shape, x2.layout.shape
    if type(axes) is int or not isinstance(axes, Sequence):
        count = as_int(op, "axes", axes, 0, min(len(first), len(second)))
        left, right = tuple(range(len(first) - count, len(first))), tuple(range(count))
    elif len(axes) == 2:
        left, right = arguments.axes_of(op, axes[0], len(first)), arguments.axes_of(op, axes[1], len(second))
    else:
        raise ArgumentError(needs(op, "axes", "a number or a pair", axes))
    return _contract(op, (x1, x2), *_paired(first, second, left, right))


def vecdot(x1: Tensor[S], x2: Tensor[S], /, *, axis: int = -1) -> Tensor[S]:
    """The sum of `x1 * x2` along `axis`, which has one length in both. The other axes broadcast."""
    op = "vecdot"
    x1, x2 = (
        moveaxis(x, arguments.axis_of(op, axis, x.ndim), -1) if axis != -1 or not x.ndim else x
        for x in _numbers(op, x1, x2)
    )
    if x1.shape[-1] != x2.shape[-1]:
        raise ArgumentError(needs(op, f"axis {axis}", "of one length in both", f"{x1.shape[-1]} and {x2.shape[-1]}"))
    return _dots(op, x1, x2, 1)
