"""Refusing the finite values that a narrower float type would turn into infinity."""

import functools
import math
from typing import Final

import numpy as np

from xnpy.core.dtypes import Array, DType
from xnpy.core.errors import ArgumentError
from xnpy.core.messages import quoted
from xnpy.core.scalars import largest, spacing
from xnpy.weights.entries import Entry

_ROUNDS_TO_INFINITY: Final = {
    dtype: largest(dtype) + spacing(largest(dtype), dtype) / 2 for dtype in DType if dtype.is_float
}
"""The least magnitude that rounds to infinity in each dtype: the largest finite value and half a step."""


def refuse(name: str, entry: Entry, data: Array, wanted: DType) -> None:
    """Raise if `data`, which is some of the entry's bytes, holds a finite value that is infinite as `wanted`."""
    if (value := first_too_large(data, entry.dtype, wanted)) is not None:
        raise ArgumentError(
            f"load: tensor {quoted(name)} of {entry.source} holds {value:g}, which would be infinite as {wanted}: "
            "ask for a dtype with a wider range, or for none"
        )


def first_too_large(data: Array, stored: DType, wanted: DType) -> float | None:
    if not data.size or _ROUNDS_TO_INFINITY[wanted] >= _ROUNDS_TO_INFINITY[stored]:
        return None
    # Floats of one sign are ordered as their bits are, and NumPy is far faster on integers than on half types.
    signed, unsigned = data.view(f"i{stored.itemsize}"), data.view(f"u{stored.itemsize}")
    sign, too_large = 1 << (8 * stored.itemsize - 1), _bits(_ROUNDS_TO_INFINITY[wanted], stored)
    if signed.max() < too_large and unsigned.max() < sign + too_large:
        return None
    magnitudes = unsigned & (sign - 1)
    found = unsigned[(magnitudes >= too_large) & (magnitudes < _bits(math.inf, stored))]
    return float(found.view(stored.numpy)[0]) if found.size else None


@functools.cache
def _bits(value: float, dtype: DType) -> int:
    return int(np.array(value, dtype.numpy).view(f"u{dtype.itemsize}"))
