"""Allocation, transfer, fill, copy and casts."""

from collections.abc import Callable

import numpy as np

from xnpy.core.bystanders import era, report_use, watchers
from xnpy.core.dtypes import ALL, Array, DType, Scalar, bool_, counterpart, describe
from xnpy.core.errors import DTypeError, OutOfMemoryError, UnsupportedError, needs
from xnpy.core.hooks import Method, dispatch, this_thread
from xnpy.core.host import refuse_masked
from xnpy.core.layout import dense
from xnpy.core.op import Op
from xnpy.core.rules.checks import known_dtype, separate_or_same, source, target
from xnpy.core.scalars import INT64_MAX, SMALL, as_element, as_size
from xnpy.core.storage import AnyBackend, Storage


def _allocatable(op: str, backend: AnyBackend, dtype: DType, count: int) -> int:
    if known_dtype(op, dtype) not in backend.dtypes:
        raise UnsupportedError(needs(op, f"dtype on {backend.name}", describe(tuple(backend.dtypes)), dtype))
    count = as_size(op, "count", count)
    if count * dtype.itemsize > INT64_MAX // 2:
        raise OutOfMemoryError(f"{op}: no device holds {count} elements of {dtype}")
    return count


def _flat(op: str, array: Array) -> tuple[Array, DType]:
    if type(array) is not np.ndarray:
        if not isinstance(array, np.ndarray):
            raise DTypeError(needs(op, "array", "a NumPy array", type(array).__name__))
        refuse_masked(op, type(array))
    dtype = counterpart(op, array.dtype)
    flat = np.ascontiguousarray(array, dtype.numpy).ravel()
    # Some libraries store true as 255, and kernels count on 1.
    if dtype is bool_ and flat.view(np.uint8).max(initial=0) > 1:
        flat = flat.view(np.uint8) != 0
    return flat, dtype


def _guard_alloc_uninit(method: Method) -> Callable[..., object]:
    run = method.run

    def alloc_uninit(backend: AnyBackend, dtype: DType, /, *, count: int) -> object:
        if not (type(count) is int and 0 <= count <= SMALL and type(dtype) is DType and dtype in backend.dtypes):
            count = _allocatable("alloc_uninit", backend, dtype, count)
        try:
            if this_thread.hook:
                storage = dispatch(method, backend, (dtype,), {"count": count})
            else:
                storage = run(backend, dtype, count=count)
                if watchers:
                    storage._accounted_at = era[0]
        except OutOfMemoryError:
            raise
        except MemoryError as error:
            raise OutOfMemoryError(
                f"alloc_uninit: {backend.name} has no room for {count * dtype.itemsize} bytes"
            ) from error
        return storage

    return alloc_uninit


def _guard_slice(method: Method) -> Callable[..., object]:
    run = method.run

    def slice_(backend: AnyBackend, storage: Storage, /, *, offset: int, count: int) -> object:
        if not (type(offset) is type(count) is int and 0 <= offset | count <= INT64_MAX):
            offset, count = as_size("slice", "offset", offset), as_size("slice", "count", count)
        source("slice", "storage", backend, storage, ALL, offset + count)
        if this_thread.hook:
            view = dispatch(method, backend, (storage,), {"offset": offset, "count": count})
        else:
            view = run(backend, storage, offset=offset, count=count)
        if watchers:
            report_use(storage, is_written=False)
            view._accounted_at = storage._accounted_at
        if storage.readonly:
            view.readonly = True
        return view

    return slice_


def _upload(op: str, backend: AnyBackend, dst: Storage, array: Array) -> tuple[Array] | None:
    array, dtype = _flat(op, array)
    target(op, "dst", backend, dst, (dtype,), array.size)
    return (array,) if array.size else None


def _from_numpy(op: str, backend: AnyBackend, array: Array) -> tuple[Array]:
    array, dtype = _flat(op, array)
    _allocatable(op, backend, dtype, array.size)
    return (array,)


def _cst(op: str, backend: AnyBackend, dtype: DType, value: Scalar, count: int) -> tuple[Scalar, int]:
    count = _allocatable(op, backend, dtype, count)
    return as_element(op, "value", value, dtype), count


def _query(op: str, backend: AnyBackend, storage: Storage) -> bool:
    source(op, "storage", backend, storage, ALL, 0)
    return True


def _to_numpy(op: str, backend: AnyBackend, src: Storage) -> bool:
    source(op, "src", backend, src, ALL, 0)
    return True


def _fill(op: str, backend: AnyBackend, dst: Storage, value: Scalar, count: int) -> tuple[Scalar] | None:
    value = as_element(op, "value", value, target(op, "dst", backend, dst, ALL, count))
    return (value,) if count else None


def _transfer(op: str, backend: AnyBackend, dst: Storage, src: Storage, count: int) -> bool:
    dtype = target(op, "dst", backend, dst, ALL, count)
    separate_or_same(op, "src", backend, src, (dtype,) if op == "copy" else ALL, count, dst)
    return count > 0 and (dst.byte_offset != src.byte_offset or dst.space != src.space)


OPS = (
    Op("alloc_uninit", writes=0, guard=_guard_alloc_uninit),
    Op("slice", writes=0, guard=_guard_slice),
    Op("upload", _upload, converts=("array",)),
    Op("from_numpy", _from_numpy, writes=0, converts=("array",)),
    Op("cst", _cst, writes=0, converts=("value", "count")),
    Op("to_numpy", _to_numpy, writes=0),
    Op("storage_len", _query, writes=0),
    Op("storage_is_empty", _query, writes=0),
    Op("fill", _fill, lambda count: [dense((count,))], converts=("value",)),
    Op("copy", _transfer, lambda count: [dense((count,))] * 2, hands_to="copy_strided"),
    Op("to_dtype", _transfer, lambda count: [dense((count,))] * 2),
)
