"""Bringing tensors of different dtypes to one, by the array API standard's rules.

Integers promote with integers, and float32 with float64. A half type never does, since a hidden float32 would double a
model's traffic.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence

from xnpy.core.dtypes import ALL, BY_WIDTH, INTEGERS, DType, float32, float64
from xnpy.core.errors import DTypeError, needs
from xnpy.core.storage import S
from xnpy.tensor import arguments
from xnpy.tensor.casts import astype
from xnpy.tensor.tensor import Tensor


@functools.cache
def promoted(first: DType, second: DType) -> DType | None:
    """The narrowest dtype of their kind that holds every value of both, if the two promote."""
    if first is second:
        return first
    if {first, second} == {float32, float64}:
        return float64
    if not {first, second} <= INTEGERS:
        return None
    ends = [dtype.integer_range[end] for dtype in (first, second) for end in (0, -1)]
    integers = (dtype for dtype in BY_WIDTH if dtype in INTEGERS)
    return next((dtype for dtype in integers if all(end in dtype.integer_range for end in ends)), None)


def promote(op: str, name: str, tensors: Sequence[Tensor[S]]) -> list[Tensor[S]]:
    """Tensors of one device in their common dtype. An error calls the one that does not fit `name`."""
    arguments.tensor(op, name, tensors[0])
    dtype = tensors[0].dtype
    for x in tensors:
        arguments.beside(op, name, x, tensors[0], ALL)
        if (common := promoted(dtype, x.dtype)) is None:
            raise DTypeError(needs(op, name, f"{dtype} too (xnpy.astype converts)", x.dtype))
        dtype = common
    return [astype(x, dtype, copy=False) for x in tensors]


def fitted(op: str, name: str, x: Tensor[S], target: Tensor[S]) -> Tensor[S]:
    """x in the dtype of a tensor that an op keeps or writes to, and so cannot widen."""
    arguments.beside(op, name, x, target, ALL)
    dtype = target.storage.dtype
    if x.storage.dtype is dtype:
        return x
    if (common := promoted(dtype, x.dtype)) is not dtype:
        wanted = f"{dtype} too" if common is None else f"within {dtype}, which the result keeps"
        raise DTypeError(needs(op, name, f"{wanted} (xnpy.astype converts)", x.dtype))
    return astype(x, dtype)
