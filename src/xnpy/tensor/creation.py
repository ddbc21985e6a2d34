"""New tensors. `device` is a backend or its name; left out, it is the input's device, else cpu."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, Final

import numpy as np

from xnpy.core import registry
from xnpy.core.backend import Backend
from xnpy.core.dtypes import Array, DType, Scalar, bool_, counterpart, float32, int64, uint64
from xnpy.core.errors import ArgumentError, OutOfMemoryError, needs
from xnpy.core.graph.current import current_tracer
from xnpy.core.layout import dense
from xnpy.core.rules.checks import known_dtype
from xnpy.core.scalars import INT64_MAX, as_element, as_float, as_int, as_size
from xnpy.core.storage import S, same_device
from xnpy.tensor import arguments
from xnpy.tensor.arguments import Ints
from xnpy.tensor.casts import astype
from xnpy.tensor.host_data import host_array
from xnpy.tensor.tensor import Tensor, allocate, wrap

_PLAIN_DATA: Final = (list, tuple, range, int, float, np.generic)
"""What NumPy makes a new array of."""


def resolve(device: Backend[S] | str | None) -> Backend[S]:
    return registry.backend("cpu" if device is None else device)


def _checked_dtype(op: str, dtype: DType | None, default: DType) -> DType:
    return default if dtype is None else known_dtype(op, dtype)


def natural_dtype(*values: Scalar) -> DType:
    """The dtype that Python scalars get together if none is asked for."""
    if all(isinstance(value, bool | np.bool_) for value in values):
        return bool_
    return int64 if all(isinstance(value, int | np.integer) for value in values) else float32


def _upload(array: Array, device: Backend[S] | str | None, *, is_ours: bool) -> Tensor[S]:
    """The array as a tensor. `is_ours` says that xnpy made it of plain values, so that nobody else holds it.

    While a function is recorded, such an array is made read-only, which tells the recording that it may keep it.
    """
    owner = array if is_ours and current_tracer() else None
    while isinstance(owner, np.ndarray):
        owner.flags.writeable, owner = False, owner.base
    layout = dense(array.shape)
    return wrap(resolve(device).from_numpy(array), layout)


def table(array: Array, device: Backend[S]) -> Tensor[S]:
    """Upload a new array that depends only on plain values, such as sizes. A recording may keep such a one."""
    return _upload(array, device, is_ours=True)


def asarray(
    obj: Any, /, *, dtype: DType | None = None, device: Backend[S] | str | None = None, copy: bool | None = None
) -> Tensor[S]:
    """A tensor with a copy of a number, of nested lists, or of an array.

    Without `dtype`, Python floats become float32 and ints int64, and an array keeps its dtype. With it, an integer in a
    list must fit, while an array is converted as by `astype`. `device` is a backend or its name, by default `"cpu"`.

    If `obj` is a tensor, it keeps its device by default, and is copied only if `dtype`, `device` or `copy=True` asks
    for that. `copy=False` refuses whatever needs a copy, which host data always does.
    """
    if isinstance(obj, Tensor):
        result = astype(obj, _checked_dtype("asarray", dtype, obj.dtype), copy=False)
        result = result if device is None else result.to_device(device)
        is_view = result.dtype is obj.dtype and same_device(result.device, obj.device)
        if copy is False and not is_view:
            raise ArgumentError(needs("asarray", "copy", "True or None for another dtype or device", copy))
        return result.copy() if copy and is_view else result
    if copy is False:
        raise ArgumentError(needs("asarray", "copy", "True or None for host data (xnpy.from_dlpack shares)", copy))
    array = host_array(obj, None if dtype is None else known_dtype("asarray", dtype))
    counterpart("asarray", array.dtype)
    return _upload(array, device, is_ours=isinstance(obj, _PLAIN_DATA))


def empty(shape: Ints, *, dtype: DType | None = None, device: Backend[S] | str | None = None) -> Tensor[S]:
    """A tensor whose values are not set, by default float32 on `"cpu"`."""
    return allocate(
        resolve(device), _checked_dtype("empty", dtype, float32), dense(arguments.ints("empty", "shape", shape, 0))
    )


def full(
    shape: Ints, fill_value: Scalar, *, dtype: DType | None = None, device: Backend[S] | str | None = None
) -> Tensor[S]:
    """A tensor filled with `fill_value`, by default on `"cpu"`.

    Without `dtype`, a float gives float32, an int gives int64 and a bool gives bool.
    """
    layout = dense(arguments.ints("full", "shape", shape, 0))
    dtype = natural_dtype(fill_value) if dtype is None else known_dtype("full", dtype)
    return wrap(
        resolve(device).cst(dtype, value=as_element("full", "fill_value", fill_value, dtype), count=layout.size), layout
    )


def zeros(shape: Ints, *, dtype: DType | None = None, device: Backend[S] | str | None = None) -> Tensor[S]:
    """A tensor of zeros, by default float32 on `"cpu"`."""
    return full(shape, 0, dtype=_checked_dtype("zeros", dtype, float32), device=device)


def ones(shape: Ints, *, dtype: DType | None = None, device: Backend[S] | str | None = None) -> Tensor[S]:
    """A tensor of ones, by default float32 on `"cpu"`."""
    return full(shape, 1, dtype=_checked_dtype("ones", dtype, float32), device=device)


def empty_like(x: Tensor[S], /, *, dtype: DType | None = None, device: Backend[S] | str | None = None) -> Tensor[S]:
    """A tensor whose values are not set, with the shape of `x`, and by default its dtype and device."""
    arguments.tensor("empty_like", "x", x)
    return empty(x.shape, dtype=_checked_dtype("empty_like", dtype, x.dtype), device=device or x.device)


def full_like(
    x: Tensor[S], /, fill_value: Scalar, *, dtype: DType | None = None, device: Backend[S] | str | None = None
) -> Tensor[S]:
    """A tensor filled with `fill_value`, with the shape of `x`, and by default its dtype and device."""
    arguments.tensor("full_like", "x", x)
    return full(x.shape, fill_value, dtype=_checked_dtype("full_like", dtype, x.dtype), device=device or x.device)


def zeros_like(x: Tensor[S], /, *, dtype: DType | None = None, device: Backend[S] | str | None = None) -> Tensor[S]:
    """A tensor of zeros with the shape of `x`, and by default its dtype and device."""
    return full_like(x, 0, dtype=dtype, device=device)


def ones_like(x: Tensor[S], /, *, dtype: DType | None = None, device: Backend[S] | str | None = None) -> Tensor[S]:
    """A tensor of ones with the shape of `x`, and by default its dtype and device."""
    return full_like(x, 1, dtype=dtype, device=device)


def _made_on_host(op: str, make: Callable[[], Array], dtype: DType, device: Backend[S] | str | None) -> Tensor[S]:
    try:
        values = make()
    except (MemoryError, ValueError, OverflowError) as error:
        raise OutOfMemoryError(f"{op}: the host has no room for so many values: {error}") from None
    return _upload(host_array(values, dtype), device, is_ours=True)


def _as_array(values: range, dtype: DType) -> Array:
    """The range in a 64-bit dtype. The arithmetic wraps, since that dtype holds each value but perhaps not the step."""
    return (np.arange(len(values), dtype=np.uint64) * (values.step % 2**64) + values.start % 2**64).view(dtype.numpy)


def arange(
    start: float,
    /,
    stop: float | None = None,
    step: float = 1,
    *,
    dtype: DType | None = None,
    device: Backend[S] | str | None = None,
) -> Tensor[S]:
    """A vector of the values from `start` up to but without `stop`, `step` apart. `arange(n)` counts from 0.

    By default it is int64 if all three are integers and else float32, on `"cpu"`. The values are made on the host.
    """
    start, stop = (0, start) if stop is None else (start, stop)
    bounds = {"start": start, "stop": stop, "step": step}
    if step == 0 or not all(math.isfinite(as_float("arange", name, value)) for name, value in bounds.items()):
        raise ArgumentError(
            needs("arange", "start, stop and step", "finite, with a step other than 0", (start, stop, step))
        )
    integers = natural_dtype(start, stop, step) is not float32
    dtype = _checked_dtype("arange", dtype, int64 if integers else float32)
    if integers:
        limit = 2**64 if dtype is uint64 else INT64_MAX
        values = range(*(as_int("arange", name, value, -limit - 1, limit) for name, value in bounds.items()))
        for end in (*values[:1], *values[-1:]):
            as_element("arange", "each value", end, dtype)
        return _made_on_host("arange", lambda: _as_array(values, uint64 if dtype is uint64 else int64), dtype, device)
    return _made_on_host("arange", lambda: np.arange(start, stop, step, dtype=np.float64), dtype, device)


def linspace(
    start: float,
    stop: float,
    /,
    num: int,
    *,
    dtype: DType | None = None,
    device: Backend[S] | str | None = None,
    endpoint: bool = True,
) -> Tensor[S]:
    """A vector of `num` evenly spaced values from `start` to `stop`, which `endpoint=False` leaves out.

    By default it is float32 on `"cpu"`. The values are made on the host.
    """
    ends = as_float("linspace", "start", start), as_float("linspace", "stop", stop)
    num, dtype = as_size("linspace", "num", num), _checked_dtype("linspace", dtype, float32)
    return _made_on_host("linspace", lambda: np.linspace(*ends, num, endpoint=endpoint), dtype, device)


def eye(
    n_rows: int,
    n_cols: int | None = None,
    /,
    *,
    k: int = 0,
    dtype: DType | None = None,
    device: Backend[S] | str | None = None,
) -> Tensor[S]:
    """A matrix with ones on diagonal `k` and zeros elsewhere, by default square and float32 on `"cpu"`.

    `k` is 0 for the main diagonal, and positive above it.
    """
    rows = arange(as_size("eye", "n_rows", n_rows), device=device)[:, None] + as_int("eye", "k", k)
    columns = arange(as_size("eye", "n_cols", n_rows if n_cols is None else n_cols), device=device)
    return astype(rows == columns, _checked_dtype("eye", dtype, float32))
