"""The steps of a program that no op has."""

import operator
from collections.abc import Callable
from typing import Final

import numpy as np

from xnpy.conformance.tolerance import ROUNDINGS_PER_FUNCTION, Expected, smallest_normal, unit
from xnpy.core.dtypes import Array, DType

_ON_FLOATS: Final = {"atan2": np.arctan2, "copysign": np.copysign, "fmod": np.fmod, "power": np.power}


def _shift(count: int) -> int:
    return count if 0 <= count < 64 else 64


def _power(base: int, exponent: int) -> int:
    return pow(base, abs(exponent), 2**64) if exponent >= 0 or abs(base) == 1 else 0


_ON_INTEGERS: Final[dict[str, Callable[[int, int], int]]] = {
    "bitwise_and": operator.and_,
    "bitwise_or": operator.or_,
    "bitwise_xor": operator.xor,
    "shift_left": lambda x, count: x << _shift(count),
    "shift_right": lambda x, count: x >> _shift(count),
    "power": _power,
}


def combine(dtype: DType, kind: str, lhs: Array, rhs: Array) -> Expected:
    if not dtype.is_float:
        results = map(_ON_INTEGERS[kind], lhs.ravel().tolist(), rhs.ravel().tolist())
        return Expected(np.array([each % 2**64 for each in results], np.uint64).astype(lhs.dtype))
    y = _ON_FLOATS[kind](lhs.ravel(), rhs.ravel())
    if kind in ("copysign", "fmod"):
        return Expected(y)
    return Expected(y, unit(dtype) * 2 * ROUNDINGS_PER_FUNCTION * np.abs(y) + 4 * smallest_normal(dtype) * (y != 0))
