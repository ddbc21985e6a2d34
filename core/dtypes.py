"""The element types. Each is one row of `DType`, from which the sets below and most tables elsewhere are derived."""

from __future__ import annotations

import builtins
import enum
import functools
import importlib
from typing import Any, Final, Literal, TypeAlias

import numpy as np
import numpy.typing as npt

from xnpy.core.errors import DTypeError, needs
from xnpy.core.interrupts import shielded

Array: TypeAlias = npt.NDArray[Any]
Scalar: TypeAlias = bool | int | float
Category: TypeAlias = Literal["bool", "unsigned", "signed", "float"]


class DType(enum.Enum):
    """An element type. `precision` counts the bits of a float's significand, or of an integer's magnitude."""

    # category, itemsize, precision. New rows go last, since a plugin may number the dtypes.
    bool = ("bool", 1, 1)
    uint8 = ("unsigned", 1, 8)
    int32 = ("signed", 4, 31)
    uint32 = ("unsigned", 4, 32)
    int64 = ("signed", 8, 63)
    float16 = ("float", 2, 11)
    bfloat16 = ("float", 2, 8)
    float32 = ("float", 4, 24)
    float64 = ("float", 8, 53)
    int8 = ("signed", 1, 7)
    int16 = ("signed", 2, 15)
    uint16 = ("unsigned", 2, 16)
    uint64 = ("unsigned", 8, 64)
    float8_e4m3fn = ("float", 1, 4)
    float8_e5m2 = ("float", 1, 3)

    # Enum's own hash is slow Python code, and every op looks dtypes up in sets.
    __hash__ = object.__hash__

    def __init__(self, category: Category, itemsize: int, precision: int) -> None:
        self.category = category
        self.itemsize = itemsize
        self.precision = precision
        self.is_float = category == "float"
        self.is_half = self.is_float and itemsize == 2

    def __eq__(self, other: object) -> builtins.bool:
        """A dtype equals its name and its NumPy counterpart, so that `x.dtype == np.float32` means what it says."""
        if type(other) is DType:
            return self is other
        if isinstance(other, str) and other in DType.__members__:
            return other == self.name
        try:
            return other is not None and _counterpart(np.dtype(other)) is self  # type: ignore[call-overload]
        except (TypeError, ValueError, SyntaxError):
            return NotImplemented

    def __repr__(self) -> str:
        return f"xnpy.{self.name}"

    def __str__(self) -> str:
        return self.name

    def __reduce_ex__(self, protocol: object) -> tuple[Any, ...]:
        # By name, so that stored pickles outlive a change to the values.
        return getattr, (DType, self.name)

    @functools.cached_property
    def numpy(self) -> np.dtype[Any]:
        """The NumPy dtype. One that NumPy lacks, such as bfloat16, comes from ml_dtypes, which is slow to import."""
        if not hasattr(np, self.name):
            # The import registers the name.
            shielded(lambda: importlib.import_module("ml_dtypes"))
        return np.dtype(self.name)

    @functools.cached_property
    def compute(self) -> DType:
        """The type that arithmetic runs in: float32 for the narrower floats, else this one."""
        return DType.float32 if self.is_float and self.itemsize < 4 else self

    @functools.cached_property
    def summed(self) -> DType:
        """The type of an op's sum: int64 for bool and for the integers that it holds, else this one."""
        return self if self.is_float or self is DType.uint64 else DType.int64

    @functools.cached_property
    def integer_range(self) -> range:
        """The values of an integer type or bool."""
        return range(-(1 << self.precision) if self.category == "signed" else 0, 1 << self.precision)

    @classmethod
    def from_numpy(cls, dtype: np.dtype[Any]) -> DType:
        """The counterpart of a NumPy dtype, in either byte order."""
        return counterpart("DType.from_numpy", dtype)


def counterpart(op: str, dtype: np.dtype[Any]) -> DType:
    """`DType.from_numpy`, with an error that names an op."""
    found = _counterpart(dtype)
    if found is None:
        raise DTypeError(needs(op, "the array's dtype", describe(ALL), dtype))
    return found


bool_: Final = DType.bool
int8: Final = DType.int8
uint8: Final = DType.uint8
int16: Final = DType.int16
uint16: Final = DType.uint16
int32: Final = DType.int32
uint32: Final = DType.uint32
int64: Final = DType.int64
uint64: Final = DType.uint64
float8_e4m3fn: Final = DType.float8_e4m3fn
float8_e5m2: Final = DType.float8_e5m2
float16: Final = DType.float16
bfloat16: Final = DType.bfloat16
float32: Final = DType.float32
float64: Final = DType.float64

ALL: Final = frozenset(DType)
BY_WIDTH: Final = tuple(sorted(DType, key=lambda dtype: (dtype.is_float, dtype.itemsize)))
"""The dtypes in the order for messages and tables: bool and the integers, then the floats."""
FLOAT8S: Final = frozenset(dtype for dtype in DType if dtype.is_float and dtype.itemsize == 1)
FLOATS: Final = frozenset(dtype for dtype in DType if dtype.is_float) - FLOAT8S
"""The floats that have arithmetic. `is_float` holds for a float8 too, which can only be moved and cast.

So ask `dtype in FLOATS` before computing, and `is_float` only to learn how a value is encoded.
"""
UNSIGNED: Final = frozenset(dtype for dtype in DType if dtype.category == "unsigned")
INTEGERS: Final = frozenset(dtype for dtype in DType if dtype.category == "signed") | UNSIGNED
NUMBERS: Final = FLOATS | INTEGERS
COMPUTABLE: Final = NUMBERS | {bool_}
"""What can be compared, ordered and summed. `ALL` is for ops that only move or cast values."""
REQUIRED: Final = frozenset({bool_, uint8, int64, float32})
"""What every backend implements, and all that the default ops allocate beside their operands' dtypes."""


@functools.lru_cache(maxsize=64)
def _counterpart(dtype: np.dtype[Any]) -> DType | None:
    return DType.__members__.get(dtype.name)


def describe(dtypes: frozenset[DType] | tuple[DType, ...]) -> str:
    """`dtypes` for a message, such as "int32 or int64"."""
    *rest, last = (dtype.name for dtype in BY_WIDTH if dtype in dtypes)
    return f"{', '.join(rest)} or {last}" if rest else last
