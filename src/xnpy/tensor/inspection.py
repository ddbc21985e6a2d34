"""What the array API standard lets a library ask about dtypes and devices."""

from __future__ import annotations

import contextlib
import functools
import sys
from typing import Any, Final, NamedTuple, TypeAlias, final

from xnpy.core import registry
from xnpy.core.backend import Backend
from xnpy.core.dtypes import ALL, BY_WIDTH, INTEGERS, UNSIGNED, DType, bool_, describe, float32, int64
from xnpy.core.errors import ArgumentError, BackendUnavailableError, DTypeError, needs
from xnpy.core.layout import MAX_RANK
from xnpy.core.rules.checks import one_of
from xnpy.core.scalars import largest, spacing
from xnpy.tensor.creation import resolve
from xnpy.tensor.operands import number
from xnpy.tensor.promotion import promoted
from xnpy.tensor.tensor import Tensor

VERSIONS: Final = ("2021.12", "2022.12", "2023.12", "2024.12")

Kind: TypeAlias = DType | str | tuple[DType | str, ...]

_REAL: Final = frozenset(dtype for dtype in DType if dtype.is_float)
_KINDS: Final = {
    "bool": {bool_}, "signed integer": INTEGERS - UNSIGNED, "unsigned integer": UNSIGNED, "integral": INTEGERS,
    "real floating": _REAL, "complex floating": set(), "numeric": INTEGERS | _REAL,
}  # fmt: skip


def _dtype_of(op: str, name: str, given: DType | Tensor[Any], dtypes: frozenset[DType] = ALL) -> DType:
    dtype = given.dtype if isinstance(given, Tensor) else given
    if type(dtype) is not DType or dtype not in dtypes:
        raise DTypeError(needs(op, name, "a DType or a Tensor" if dtypes is ALL else describe(dtypes), repr(dtype)))
    return dtype


class FloatInfo(NamedTuple):
    bits: int
    eps: float
    max: float
    min: float
    smallest_normal: float
    dtype: DType


class IntegerInfo(NamedTuple):
    bits: int
    max: int
    min: int
    dtype: DType


def finfo(type: DType | Tensor[Any], /) -> FloatInfo:
    """The limits of a float dtype, or of a tensor's: `bits`, `eps`, `max`, `min`, `smallest_normal` and `dtype`."""
    dtype = _dtype_of("finfo", "type", type, _REAL)
    eps, most = spacing(1.0, dtype), largest(dtype)
    return FloatInfo(8 * dtype.itemsize, eps, most, -most, spacing(0.0, dtype) / eps, dtype)


def iinfo(type: DType | Tensor[Any], /) -> IntegerInfo:
    """The limits of an integer dtype, or of a tensor's: `bits`, `max`, `min` and `dtype`."""
    dtype = _dtype_of("iinfo", "type", type, INTEGERS)
    return IntegerInfo(8 * dtype.itemsize, dtype.integer_range[-1], dtype.integer_range[0], dtype)


def isdtype(dtype: DType, kind: Kind) -> bool:
    """Whether `dtype` is of `kind`, which is a dtype, the name of a kind, or a tuple of those.

    The names are `"bool"`, `"signed integer"`, `"unsigned integer"`, `"integral"`, `"real floating"`,
    `"complex floating"` and `"numeric"`.
    """
    if type(dtype) is not DType:
        raise DTypeError(needs("isdtype", "dtype", "a DType", repr(dtype)))
    kinds = kind if isinstance(kind, tuple) else (kind,)
    for each in kinds:
        if not isinstance(each, DType):
            one_of("isdtype", "kind", each, tuple(_KINDS))
    return any(dtype is each if isinstance(each, DType) else dtype in _KINDS[each] for each in kinds)


def can_cast(from_: DType | Tensor[Any], to: DType, /) -> bool:
    """Whether the dtype of `from_` promotes to `to`. `astype` converts between any two dtypes all the same."""
    return promoted(_dtype_of("can_cast", "from_", from_), _dtype_of("can_cast", "to", to)) is to


def result_type(*arrays_and_dtypes: Tensor[Any] | DType | float) -> DType:
    """The dtype that these tensors and dtypes promote to. A Python scalar among them only has to suit it."""
    op = "result_type"

    def common(first: DType, second: DType) -> DType:
        if (dtype := promoted(first, second)) is None:
            raise DTypeError(needs(op, "the dtypes", "ones that promote", f"{first} and {second}"))
        return dtype

    dtypes = [_dtype_of(op, "each argument", x) for x in arrays_and_dtypes if not isinstance(x, int | float)]
    if not dtypes:
        raise ArgumentError(needs(op, "the arguments", "at least one tensor or dtype", "none"))
    result = functools.reduce(common, dtypes)
    for scalar in arrays_and_dtypes:
        if isinstance(scalar, int | float):
            number(op, scalar, result)
    return result


@final
class NamespaceInfo:
    """The array API standard's facts about xnpy, which `xnpy.__array_namespace_info__()` returns."""

    def capabilities(self) -> dict[str, bool | int]:
        """Which optional parts of the standard xnpy has, and the most axes that a tensor may have."""
        return {"boolean indexing": True, "data-dependent shapes": True, "max dimensions": MAX_RANK}

    def default_device(self) -> Backend[Any]:
        """The backend that a new tensor is on unless `device` names another, which is `"cpu"`."""
        return resolve(None)

    def devices(self) -> list[Backend[Any]]:
        """The first device of each backend that works here."""
        found = []
        for name in registry.backend_names():
            with contextlib.suppress(BackendUnavailableError):
                found.append(registry.backend(name))
        return found

    def default_dtypes(self, *, device: Backend[Any] | str | None = None) -> dict[str, DType]:
        """The dtypes that Python floats, Python ints and positions get. They are alike on every device."""
        return {"real floating": float32, "integral": int64, "indexing": int64}

    def dtypes(self, *, device: Backend[Any] | str | None = None, kind: Kind | None = None) -> dict[str, DType]:
        """The standard's dtypes of `kind` that `device` has, by name. They include no float narrower than float32."""
        standard = (dtype for dtype in BY_WIDTH if dtype in resolve(device).dtypes and dtype.compute is dtype)
        return {dtype.name: dtype for dtype in standard if kind is None or isdtype(dtype, kind)}


def namespace(x: Tensor[Any], /, *, api_version: str | None = None) -> Any:
    if api_version is not None:
        one_of("__array_namespace__", "api_version", api_version, VERSIONS)
    # Importing the package by name would make a circle.
    return sys.modules["xnpy"]
