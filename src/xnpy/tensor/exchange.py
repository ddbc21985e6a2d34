"""Sharing memory with other libraries: DLPack, NumPy's interface and CUDA's array interface."""

from __future__ import annotations

import functools
from types import SimpleNamespace
from typing import Any

import numpy as np

from xnpy.core import hooks, host, registry
from xnpy.core.backend import Backend
from xnpy.core.dlpack_codes import CPU, CUDA, CUDA_HOST, HOST, NO_WAIT, UNKNOWN_STREAM
from xnpy.core.dtypes import FLOAT8S, Array, bfloat16, bool_, counterpart, uint8
from xnpy.core.errors import ArgumentError, BackendUnavailableError, DTypeError, ExchangeError, needs
from xnpy.core.graph.current import check_read_back
from xnpy.core.layout import Layout
from xnpy.core.scalars import as_int
from xnpy.core.storage import S, Storage
from xnpy.tensor import dlpack
from xnpy.tensor.dlpack import Foreign
from xnpy.tensor.tensor import Tensor, flat, wrap


def _interface(x: Tensor[Any], typestr: str, stream: int | None) -> dict[str, Any]:
    """The entries that `__array_interface__` and `__cuda_array_interface__` have in common."""
    check_read_back(x.storage)
    address, size = x.device.lend(x.storage, stream=stream) + x.layout.offset * x.dtype.itemsize, x.dtype.itemsize
    strides = tuple(stride * size if n > 1 else 0 for n, stride in zip(x.shape, x.layout.strides, strict=True))
    return {
        "version": 3, "shape": x.shape, "strides": None if x.layout.is_contiguous else strides, "typestr": typestr,
        "data": (address if x.size else 0, x.storage.readonly),
    }  # fmt: skip


def _words(x: Tensor[Any], stream: int | None = None) -> Array:
    """x's memory as an array of unsigned integers of x's width, which keeps the storage alive.

    For device memory, the array only carries the address and the strides, and must never be read.
    """
    interface = _interface(x, f"<u{x.dtype.itemsize}", stream)
    if not x.size:
        return np.empty(x.shape, interface["typestr"])
    return np.asarray(SimpleNamespace(__array_interface__=interface, storage=x.storage))


def to_array(x: Tensor[Any], dtype: Any = None, copy: bool | None = None) -> Array:
    shares = x.device.dlpack_device == HOST
    if copy is False and not shares:
        raise ArgumentError(needs("__array__", "copy", f"True or None for a tensor on {x.device.name}", copy))
    array = _words(x).view(x.dtype.numpy) if shares else x.numpy()
    return np.array(array, dtype, copy=copy if shares else None)


def numpy_function(x: Tensor[Any], /, function: Any, types: Any, args: Any, kwargs: Any) -> Any:
    """NumPy's functions take a tensor as its array. Left alone, some would call a method with options that it lacks."""

    def converted(value: Any) -> Any:
        needs_values = isinstance(value, Tensor) and function not in (np.shape, np.ndim, np.size)
        return to_array(value) if needs_values else value

    # An array's own hook runs the function without asking the arguments again.
    named = {name: converted(value) for name, value in kwargs.items()}
    return np.empty(0).__array_function__(function, (np.ndarray,), tuple(map(converted, args)), named)


def _refuse_flipped(op: str, x: Tensor[Any], remedy: str) -> None:
    if x.size and any(stride < 0 and n > 1 for n, stride in zip(x.shape, x.layout.strides, strict=True)):
        raise ExchangeError(f"{op}: the tensor has negative strides, on which PyTorch aborts the process; {remedy}")


def cuda_array_interface(x: Tensor[Any]) -> dict[str, Any]:
    if (x.device.dlpack_device or HOST)[0] != CUDA:
        raise AttributeError(f"a tensor on {x.device.name} has no __cuda_array_interface__")
    if x.dtype in FLOAT8S:
        raise ExchangeError(f"__cuda_array_interface__: the interface has no name for {x.dtype}; use DLPack")
    typestr = "<V2" if x.dtype is bfloat16 else x.dtype.numpy.str
    _refuse_flipped("__cuda_array_interface__", x, "export xnpy.contiguous of it")
    interface = _interface(x, typestr, NO_WAIT)
    # Wait here, because PyTorch ignores the interface's "stream", and does not say which stream it will read on.
    x.device.synchronize()
    return {**interface, "stream": x.device.dlpack_stream}


def dlpack_device(x: Tensor[Any]) -> tuple[int, int]:
    return x.device.dlpack_device or HOST


def to_dlpack(
    x: Tensor[Any],
    *,
    stream: int | None = None,
    max_version: tuple[int, int] | None = None,
    dl_device: tuple[int, int] | None = None,
    copy: bool | None = None,
) -> Any:
    wanted = (int(dl_device[0]), dl_device[1]) if dl_device else dlpack_device(x)
    moves = wanted != x.device.dlpack_device
    if moves and (wanted != HOST or copy is False):
        raise ExchangeError(f"__dlpack__: a tensor on {x.device.name} cannot be shared as DLPack's device {wanted}")
    if stream is not None:
        stream = as_int("__dlpack__", "stream", stream, NO_WAIT)
    if not (moves or copy):
        _refuse_flipped("__dlpack__", x, "pass copy=True, or export xnpy.contiguous of it")
    words = x.numpy().view(f"u{x.dtype.itemsize}") if moves else _words(x.copy() if copy else x, stream)
    return dlpack.capsule_of(
        words, x.dtype, wanted, versioned=bool(max_version and max_version[0] >= 1), copied=bool(moves or copy)
    )


def _backend_for(place: tuple[int, int], wanted: Backend[Any] | None) -> Backend[Any]:
    """A backend that can use the memory of DLPack's device `place` without a copy: `wanted`, if it can."""
    place = HOST if place[0] in (CPU, CUDA_HOST) else (int(place[0]), place[1])
    if wanted is not None and wanted.dlpack_device == place:
        return wanted
    if place[0] not in (CPU, CUDA):
        raise ExchangeError(
            f"from_dlpack: no backend can share the memory of DLPack's device {place}; pass a device to copy it to"
        )
    return registry.backend("cpu" if place == HOST else f"cuda:{place[1]}")


def _from_interface(
    interface: dict[str, Any], dtype: np.dtype[Any], device: tuple[int, int], keeper: object
) -> Foreign:
    if not dtype.isnative or interface.get("mask") is not None:
        raise ExchangeError("from_dlpack: the array must be in native byte order and have no mask; xnpy.asarray copies")
    (address, readonly), ours = (interface["data"], bfloat16 if dtype == "V2" else counterpart("from_dlpack", dtype))
    return Foreign(device, address, ours, tuple(interface["shape"]), interface.get("strides"), readonly, keeper)


def _capsule_from(x: Any, wanted: Backend[Any] | None, may_copy: bool) -> Any:
    try:
        stream = _backend_for(x.__dlpack_device__(), wanted).dlpack_stream
    except (ExchangeError, BackendUnavailableError) as unreachable:
        if wanted is None or not may_copy:
            raise
        try:
            return x.__dlpack__(max_version=dlpack.VERSION, dl_device=HOST)
        except TypeError:
            raise ExchangeError(f"{unreachable}, which needs a producer of DLPack 1.0 or later") from None
    try:
        return x.__dlpack__(stream=stream, max_version=dlpack.VERSION)
    except TypeError:
        return x.__dlpack__(stream=stream)


def _describe(x: Any, wanted: Backend[Any] | None, may_copy: bool) -> tuple[Foreign, int | None]:
    """Another library's array, and the stream whose work on it is still to be waited for."""
    # A NumPy array is read through its interface, because its `__dlpack__` refuses ml_dtypes' floats.
    if isinstance(x, np.ndarray):
        host.refuse_masked("from_dlpack", type(x))
        return _from_interface(x.__array_interface__, x.dtype, HOST, x), None
    if hasattr(x, "__dlpack__"):
        return dlpack.consume(_capsule_from(x, wanted, may_copy)), None
    if (interface := getattr(x, "__cuda_array_interface__", None)) is not None:
        place = wanted.dlpack_device if wanted else None
        device = place if place and place[0] == CUDA else (CUDA, 0)
        # From version 3 of the interface on, no stream means no pending work. Before that, it means unknown.
        stream = interface.get("stream", None if interface.get("version", 0) >= 3 else UNKNOWN_STREAM)
        return _from_interface(interface, np.dtype(interface["typestr"]), device, x), stream
    if type(x).__name__ == "PyCapsule":
        return dlpack.consume(x), UNKNOWN_STREAM
    raise DTypeError(
        needs("from_dlpack", "x", "an array with __dlpack__ or __cuda_array_interface__", type(x).__name__)
    )


def _largest(storage: Storage, layout: Layout) -> int:
    """The largest of the bytes that `layout` selects from a uint8 storage."""
    distinct = [n if stride else 1 for n, stride in zip(layout.shape, layout.strides, strict=True)]
    x, backend = wrap(storage, Layout(distinct, layout.strides, layout.offset)), storage.owner
    if backend.dlpack_device == HOST:
        return int(_words(x).max())
    largest = backend.alloc_uninit(uint8, count=1)
    backend.reduce_max(largest, flat(x), outer=1, dim=x.size, inner=1)
    return int(backend.to_numpy(largest)[0])


def _borrow(foreign: Foreign, wanted: Backend[Any] | None, after: int | None) -> Tensor[Any]:
    backend, size = _backend_for(foreign.device, wanted), foreign.dtype.itemsize
    used = [stride if n > 1 else 0 for n, stride in zip(foreign.shape, foreign.strides or (), strict=False)]
    if 0 not in foreign.shape and any(number % size for number in (foreign.address, *used)):
        raise ExchangeError(f"from_dlpack: the array must be aligned to its {size}-byte elements; xnpy.asarray copies")
    span = Layout(foreign.shape, None if foreign.strides is None else [stride // size for stride in used])
    address, count = foreign.address + span.start * size, span.stop - span.start
    layout = Layout(span.shape, span.strides, -span.start)
    borrow = functools.partial(backend.borrow, address=address, count=count, keeper=foreign.keeper, stream=after)
    if (
        foreign.dtype is bool_
        and count
        and hooks.with_hook(hooks.Call.run, lambda: _largest(borrow(uint8), layout)) > 1
    ):
        raise ExchangeError("from_dlpack: a bool array must store true as 1; xnpy.asarray converts one on the host")
    storage = borrow(foreign.dtype)
    storage.readonly = foreign.readonly
    return wrap(storage, layout)


def from_dlpack(x: Any, /, *, device: Backend[S] | str | None = None, copy: bool | None = None) -> Tensor[S]:
    """A tensor that shares the memory of another library's array, which may be read-only.

    `x` has `__dlpack__` or `__cuda_array_interface__`. xnpy's ops run after the work that is already queued on it. The
    memory is copied only for `copy=True`, or to reach a `device` that cannot share it, which `copy=False` refuses.
    """
    wanted = None if device is None else registry.backend(device)
    if isinstance(x, Tensor):
        shared = x
    else:
        foreign, after = _describe(x, wanted, copy is not False)
        shared = _borrow(foreign, wanted, after)
    if copy is False and wanted is not None and wanted.name != shared.device.name:
        raise ExchangeError(f"from_dlpack: memory on {shared.device.name} reaches {wanted.name} only by a copy")
    result = shared if wanted is None else shared.to_device(wanted)
    return result.copy() if copy else result
