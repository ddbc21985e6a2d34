"""Shapes, and the operators that only move elements about."""

import itertools
import math
from collections.abc import Sequence
from typing import Any, Literal

import numpy as np

import xnpy
from xnpy import Tensor
from xnpy.onnx.table import operator
from xnpy.onnx.values import Array, Host, Value, along, axis_in, namespace


@operator("Shape")
def shape_of(x: Value, *, start: int = 0, end: int | None = None) -> Host:
    return np.array(x.shape[start:end], np.int64)


@operator("Size")
def size_of(x: Value) -> Host:
    return np.array(x.size, np.int64)


def broadcasts_to(shape: Sequence[int], whole: Sequence[int]) -> bool:
    return len(shape) <= len(whole) and all(a in (1, b) for a, b in zip(shape[::-1], whole[::-1], strict=False))


def shape_for(old: Sequence[int], new: list[int]) -> tuple[int, ...]:
    """Where `new` has 0 the extent stays, and where it has -1 the rest goes."""
    new = [old[i] if n == 0 and i < len(old) else n for i, n in enumerate(new)]
    known = -math.prod(new)
    return tuple([math.prod(old) // known if n == -1 and known > 0 else n for n in new])


@operator("Reshape")
def reshape(x: Array, shape: list[int], *, allowzero: int = 0) -> Array:
    return x.reshape(shape_for(x.shape, shape) if 0 in shape and not allowzero else tuple(shape))


@operator("Flatten")
def flatten(x: Array, *, axis: int = 1) -> Array:
    return x.reshape((math.prod(x.shape[:axis]), math.prod(x.shape[axis:])))


@operator("Squeeze")
def squeeze(x: Array, axes: list[int] | None = None) -> Array:
    return x.squeeze(tuple(axes or [i for i, n in enumerate(x.shape) if n == 1]))


@operator("Unsqueeze")
def unsqueeze(x: Array, axes: list[int]) -> Array:
    shape = list(x.shape)
    for axis in sorted([axis_in(x.ndim + len(axes), each) for each in axes]):
        shape.insert(axis, 1)
    return x.reshape(tuple(shape))


@operator("Transpose")
def transpose(x: Array, *, perm: list[int] | None = None) -> Array:
    return x.transpose(tuple(perm or reversed(range(x.ndim))))


@operator("Expand")
def expand(x: Array, shape: list[int]) -> Array:
    pairs = itertools.zip_longest(reversed(x.shape), reversed(shape), fillvalue=1)
    whole = tuple([own if wanted == 1 else wanted for own, wanted in pairs][::-1])
    return x if whole == x.shape else namespace(x).broadcast_to(x, whole)


@operator("Tile", since=6)
def tile(x: Array, repeats: list[int]) -> Array:
    return namespace(x).tile(x, repeats)


@operator("Concat")
def concat(*inputs: Array, axis: int) -> Array:
    # PyTorch joins an empty vector to tensors of any rank.
    parts = [x for x in inputs if x.shape != (0,)] or inputs
    return parts[0] if len(parts) == 1 else namespace(*parts).concat(parts, axis=axis)


def parts_of(x: Array, axis: int, lengths: list[int]) -> list[Array]:
    if sum(lengths) != x.shape[axis] or min(lengths, default=0) < 0:
        raise xnpy.ArgumentError(f"the parts must add up to the axis's {x.shape[axis]}, got {lengths}")
    return [along(x, axis, slice(*ends)) for ends in itertools.pairwise([0, *itertools.accumulate(lengths)])]


@operator("Split", most_outputs=None)
def split(
    x: Array, split: list[int] | None = None, *, axis: int = 0, num_outputs: int = 0, outputs: int
) -> tuple[Array, ...]:
    if not split:
        whole, count = x.shape[axis], num_outputs or outputs
        each = -(-whole // count)
        split = [max(min(each, whole - i * each), 0) for i in range(count)]
    if len(split) < outputs:
        raise xnpy.ArgumentError(f"there must be {outputs} parts, got {split}")
    return tuple(parts_of(x, axis, split))


def padded(x: Tensor[Any], amounts: Sequence[tuple[int, int]], mode: Any = "constant", value: float = 0) -> Tensor[Any]:
    """For the last axes. A negative amount cuts."""
    amounts = [*[(0, 0)] * (x.ndim - len(amounts)), *amounts]
    growth = [(max(before, 0), max(after, 0)) for before, after in amounts]
    if growth != amounts:
        # A cut that passes the whole axis goes on into the other side's padding.
        growth = [
            (max(a + min(n + b, 0), 0), max(b + min(n + a, 0), 0)) for n, (a, b) in zip(x.shape, amounts, strict=True)
        ]
        x = x[tuple(slice(max(-a, 0), max(n + min(b, 0), 0)) for n, (a, b) in zip(x.shape, amounts, strict=True))]
    if not any(map(any, growth)):
        return x
    return xnpy.pad(x, growth, constant_values=value) if mode == "constant" else xnpy.pad(x, growth, mode)


@operator("Pad", since=2)
def pad(
    x: Tensor[Any],
    pads: list[int],
    constant_value: Host | None = None,
    axes: list[int] | None = None,
    *,
    mode: Literal["constant", "reflect", "edge", "wrap"] = "constant",
    value: float = 0,
) -> Tensor[Any]:
    amounts, half = [(0, 0)] * x.ndim, len(pads) // 2
    for axis, before, after in zip(range(x.ndim) if axes is None else axes, pads[:half], pads[half:], strict=True):
        amounts[axis] = before, after
    return padded(
        x, amounts, mode, value if constant_value is None or not constant_value.size else constant_value.item()
    )


@operator("Trilu")
def triangle(x: Array, k: int | None = None, *, upper: int = 1) -> Array:
    return getattr(namespace(x), "triu" if upper else "tril")(x, k=k or 0)


@operator("DepthToSpace")
def depth_to_space(x: Array, *, blocksize: int, mode: Literal["DCR", "CRD"] = "DCR") -> Array:
    (batch, depth, height, width), side = x.shape, blocksize
    depth //= side * side
    if mode == "DCR":
        blocks = x.reshape((batch, side, side, depth, height, width)).transpose((0, 3, 4, 1, 5, 2))
    else:
        blocks = x.reshape((batch, depth, side, side, height, width)).transpose((0, 1, 4, 2, 5, 3))
    return blocks.reshape((batch, depth, height * side, width * side))


@operator("SpaceToDepth")
def space_to_depth(x: Array, *, blocksize: int, mode: Literal["DCR", "CRD"] = "DCR") -> Array:
    (batch, depth, height, width), side = x.shape, blocksize
    blocks = x.reshape((batch, depth, height // side, side, width // side, side))
    blocks = blocks.transpose((0, 3, 5, 1, 2, 4) if mode == "DCR" else (0, 1, 3, 5, 2, 4))
    return blocks.reshape((batch, depth * side * side, height // side, width // side))
