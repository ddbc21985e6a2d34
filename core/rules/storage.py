"""Rules for allocation, transfer, fill, copy and casts."""

import functools
import math

import numpy as np

from xnpy.core.dtypes import ALL, Array, DType, Scalar, bool_, counterpart, describe
from xnpy.core.errors import DTypeError, OutOfMemoryError, UnsupportedError, needs
from xnpy.core.host import refuse_masked
from xnpy.core.rules.checks import AnyBackend, Method, Rule, separate_or_same, source, target
from xnpy.core.scalars import INT64_MAX, as_element, as_size
from xnpy.core.storage import Storage


def _allocatable(op: str, backend: AnyBackend, dtype: DType, count: int) -> int:
    if type(dtype) is not DType:
        raise DTypeError(needs(op, "dtype", "a DType such as xnpy.float32", repr(dtype)))
    if dtype not in backend.dtypes:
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
    flat = np.ascontiguousarray(array, dtype.numpy).reshape(math.prod(array.shape))
    # Some libraries store true as 255, and kernels count on 1.
    return flat.view(np.uint8) != 0 if dtype is bool_ else flat, dtype


def alloc_uninit(run: Method) -> Method:
    def checked(backend: AnyBackend, dtype: DType, /, *, count: int) -> object:
        if not (type(count) is int and 0 <= count < 2**58 and type(dtype) is DType and dtype in backend.dtypes):
            count = _allocatable("alloc_uninit", backend, dtype, count)
        try:
            return run(backend, dtype, count=count)
        except OutOfMemoryError:
            raise
        except MemoryError as error:
            raise OutOfMemoryError(
                f"alloc_uninit: {backend.name} has no room for {count * dtype.itemsize} bytes"
            ) from error

    return checked


def slice_(run: Method) -> Method:
    def checked(backend: AnyBackend, storage: Storage, /, *, offset: int, count: int) -> object:
        offset, count = as_size("slice", "offset", offset), as_size("slice", "count", count)
        source("slice", "storage", backend, storage, ALL, offset + count)
        view = run(backend, storage, offset=offset, count=count)
        if storage.readonly:
            view.readonly = True
        return view

    return checked


def upload(run: Method) -> Method:
    def checked(backend: AnyBackend, dst: Storage, array: Array, /) -> None:
        array, dtype = _flat("upload", array)
        target("upload", "dst", backend, dst, (dtype,), array.size)
        if array.size:
            run(backend, dst, array)

    return checked


def from_numpy(run: Method) -> Method:
    def checked(backend: AnyBackend, array: Array, /) -> object:
        array, dtype = _flat("from_numpy", array)
        _allocatable("from_numpy", backend, dtype, array.size)
        return run(backend, array)

    return checked


def cst(run: Method) -> Method:
    def checked(backend: AnyBackend, dtype: DType, /, *, value: Scalar, count: int) -> object:
        count = _allocatable("cst", backend, dtype, count)
        return run(backend, dtype, value=as_element("cst", "value", value, dtype), count=count)

    return checked


def query(op: str, run: Method) -> Method:
    def checked(backend: AnyBackend, src: Storage, /) -> object:
        source(op, "storage", backend, src, ALL, 0)
        return run(backend, src)

    return checked


def fill(run: Method) -> Method:
    def checked(backend: AnyBackend, dst: Storage, /, *, value: Scalar, count: int) -> None:
        count = as_size("fill", "count", count)
        value = as_element("fill", "value", value, target("fill", "dst", backend, dst, ALL, count))
        if count:
            run(backend, dst, value=value, count=count)

    return checked


def transfer(op: str, run: Method) -> Method:
    def checked(backend: AnyBackend, dst: Storage, src: Storage, /, *, count: int) -> None:
        count = as_size(op, "count", count)
        dtype = target(op, "dst", backend, dst, ALL, count)
        separate_or_same(op, "src", backend, src, (dtype,) if op == "copy" else ALL, count, dst)
        if count and (dst.byte_offset != src.byte_offset or dst.space != src.space):
            run(backend, dst, src, count=count)

    return checked


RULES: dict[str, Rule] = {
    "alloc_uninit": alloc_uninit,
    "slice": slice_,
    "upload": upload,
    "from_numpy": from_numpy,
    "cst": cst,
    **{op: functools.partial(query, op) for op in ("to_numpy", "storage_len", "storage_is_empty")},
    "fill": fill,
    **{op: functools.partial(transfer, op) for op in ("copy", "to_dtype")},
}
