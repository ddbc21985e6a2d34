"""Python numbers as op arguments: checked, and rounded exactly once."""

import functools
import math
import operator
import struct
from collections.abc import Iterable
from typing import Any, Final

import numpy as np

from xnpy.core.dtypes import (
    FLOAT8S,
    DType,
    Scalar,
    bfloat16,
    bool_,
    float8_e4m3fn,
    float8_e5m2,
    float16,
    float32,
    float64,
)
from xnpy.core.errors import ArgumentError, DTypeError, needs

INT64_MAX: Final = 2**63 - 1
SMALL: Final = 2**30 - 1
"""CPython compares integers up to this much faster, so the quick tests of an op's sizes stop here."""

# Normal numbers have `math.frexp` exponents in these ranges.
_EXPONENTS: Final = {
    float8_e4m3fn: (-5, 9), float8_e5m2: (-13, 16), float16: (-13, 16), bfloat16: (-125, 128), float32: (-125, 128),
    float64: (-1021, 1024),
}  # fmt: skip
_FLOAT_NAMES: Final = frozenset(dtype.name for dtype in _EXPONENTS)


def as_int(op: str, name: str, value: Any, low: int = -INT64_MAX, high: int = INT64_MAX) -> int:
    """`value` as a Python int, so that no later arithmetic on it can wrap."""
    if type(value) is not int:
        try:
            if isinstance(value, bool):
                raise TypeError
            value = operator.index(value)
        except TypeError:
            raise DTypeError(needs(op, name, "an integer", repr(value))) from None
    if not low <= value <= high:
        got = value if value.bit_length() < 256 else f"an integer of {value.bit_length()} bits"
        raise ArgumentError(needs(op, name, f"at least {low}" if value < low else f"at most {high}", got))
    result: int = value
    return result


def as_size(op: str, name: str, value: Any) -> int:
    """A count of elements."""
    if type(value) is int and 0 <= value <= INT64_MAX:
        return value
    return as_int(op, name, value, 0)


def as_ints(op: str, name: str, values: Any, low: int = -INT64_MAX) -> tuple[int, ...]:
    """A sequence of integers as a tuple."""
    if type(values) is tuple:
        for value in values:
            if type(value) is not int or not low <= value <= INT64_MAX:
                break
        else:
            return values
    if type(values) is not tuple and (not isinstance(values, Iterable) or getattr(values, "ndim", 1) == 0):
        raise DTypeError(needs(op, name, "a sequence of integers", repr(values)))
    return tuple([as_int(op, name, value, low) for value in values])


def is_float_scalar(value: object) -> bool:
    """Whether it is a float of Python, of NumPy or of ml_dtypes, whose types do not derive from `np.floating`."""
    return isinstance(value, float | np.floating) or (
        isinstance(value, np.generic) and value.dtype.name in _FLOAT_NAMES
    )


def as_float(op: str, name: str, value: Any) -> float:
    """Any real number as a Python float."""
    if type(value) is float:
        return value
    if not (type(value) is int or isinstance(value, int | np.integer) or is_float_scalar(value)):
        raise DTypeError(needs(op, name, "a real number", repr(value)))
    try:
        return float(value)
    except OverflowError:
        raise ArgumentError(needs(op, name, "within the range of float64", "a larger integer")) from None


def as_flag(op: str, name: str, value: Any) -> bool:
    """A bool, and nothing that is merely truthy."""
    if type(value) is bool or isinstance(value, np.bool_):
        return bool(value)
    raise DTypeError(needs(op, name, "True or False", repr(value)))


def as_element(op: str, name: str, value: Any, dtype: DType) -> Scalar:
    """`value` as the Python number that equals its nearest element of `dtype`."""
    if isinstance(value, bool | np.bool_):
        value = int(value)
    if dtype.is_float:
        return nearest(as_float(op, name, value), dtype)
    values = dtype.integer_range
    integer = as_int(op, f"{name} for {dtype}", value, values[0], values[-1])
    return bool(integer) if dtype is bool_ else integer


def wrap(value: int, dtype: DType) -> int:
    """`value` modulo the range of an integer dtype."""
    values = dtype.integer_range
    return (value - values.start) % (values.stop - values.start) + values.start


def as_signed(value: int) -> int:
    """The int64 with the bits of an int64 or a uint64, as kernels are given it."""
    return value - 2**64 if value > INT64_MAX else value


def spacing(value: float, dtype: DType) -> float:
    """The gap from `abs(value)` to the next larger value of a float dtype."""
    lowest = _EXPONENTS[dtype][0]
    return math.ldexp(1.0, (max(math.frexp(value)[1], lowest) if value else lowest) - dtype.precision)


@functools.cache
def largest(dtype: DType) -> float:
    """The largest finite value of a float dtype."""
    # float8_e4m3fn has no exponent set aside for NaN, which takes the last code of the highest one.
    steps_below = 2 if dtype is float8_e4m3fn else 1
    return math.ldexp(1 - steps_below * 2.0**-dtype.precision, _EXPONENTS[dtype][1])


def nearest(value: float, dtype: DType) -> float:
    """`value` rounded to a float dtype, as `to_dtype` does it."""
    if not value:
        return value
    if dtype is float64 or not math.isfinite(value):
        return math.nan if dtype is float8_e4m3fn else value
    if dtype in FLOAT8S:
        value = math.copysign(min(abs(value), largest(dtype)), value)
    elif abs(value) > 2 * largest(dtype):
        return math.copysign(math.inf, value)
    step = spacing(value, dtype)
    rounded = abs(round(value / step) * step)
    return math.copysign(rounded if rounded <= largest(dtype) else math.inf, value)


def bit_pattern(value: Scalar, dtype: DType) -> int:
    """The bits of a value that `fill` gets, as a signed 64-bit integer whose low bytes hold them."""
    if not dtype.is_float:
        return as_signed(int(value))
    if dtype in FLOAT8S:
        return int(np.array(value, dtype.numpy).view(np.uint8))
    packed = struct.pack("<e" if dtype is float16 else "<d" if dtype is float64 else "<f", value)
    return int.from_bytes(packed[-dtype.itemsize :], "little", signed=True)
