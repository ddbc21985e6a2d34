"""Conversion between dtypes."""

from __future__ import annotations

from typing import Any, overload

from xnpy.core.backend import Backend
from xnpy.core.dtypes import DType
from xnpy.core.rules.checks import known_dtype
from xnpy.core.storage import S, U
from xnpy.tensor import arguments
from xnpy.tensor.memory_order import lone_operand, unchanged
from xnpy.tensor.tensor import Tensor, allocate


@overload
def astype(x: Tensor[S], dtype: DType, /, *, copy: bool = True, device: None = None) -> Tensor[S]: ...
@overload
def astype(x: Tensor[S], dtype: DType, /, *, copy: bool = True, device: Backend[U] | str) -> Tensor[U]: ...
def astype(x: Tensor[S], dtype: DType, /, *, copy: bool = True, device: Backend[U] | str | None = None) -> Tensor[Any]:
    """`x` converted to `dtype`, and moved to `device` if one is given.

    With `copy=False`, an `x` that has that dtype already is not copied.

    - To a float, values round to the nearest, halves to even.
    - From a float to an integer, they truncate and saturate, and NaN becomes 0. Between integers they wrap.
    - To a float8, finite values saturate. Infinity becomes NaN in `float8_e4m3fn`, which has none.
    """
    arguments.tensor("astype", "x", x)
    if device is not None:
        return astype(x, dtype, copy=copy).to_device(device)
    if dtype is x.storage.dtype:
        return unchanged("astype", x) if copy else x
    src, layout = lone_operand("astype", x)
    result = allocate(src.owner, known_dtype("astype", dtype), layout)
    src.owner.to_dtype(result.storage, src, count=layout.size)
    return result


def widened(x: Tensor[S]) -> Tensor[S]:
    """x as float32 if it is a narrower float, else x itself."""
    return astype(x, x.dtype.compute, copy=False)
