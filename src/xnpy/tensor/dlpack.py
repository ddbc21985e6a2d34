"""DLPack's C structures and capsules, versioned (1.x) and not."""

import ctypes
from ctypes import c_int32, c_int64, c_uint8, c_uint16, c_uint32, c_uint64, c_void_p
from typing import Any, Final, NamedTuple

from xnpy.core.dtypes import Array, DType, bfloat16, float8_e4m3fn, float8_e5m2, int64
from xnpy.core.errors import ExchangeError
from xnpy.core.lifetime import IS_RUNNING, Lease, only_if, out_of_cycles
from xnpy.core.scalars import wrap

VERSION: Final = (1, 1)
"""The first with codes for float8."""

_READ_ONLY, _IS_COPIED = 1, 2
_CATEGORY_CODES: Final = {"signed": 0, "unsigned": 1, "float": 2, "bool": 6}
_OWN_CODES: Final = {bfloat16: 4, float8_e4m3fn: 10, float8_e5m2: 12}
_CODES: Final = {dtype: _OWN_CODES.get(dtype, _CATEGORY_CODES[dtype.category]) for dtype in DType}
_DTYPES: Final = {(code, 8 * dtype.itemsize, 1): dtype for dtype, code in _CODES.items()}


class _Tensor(ctypes.Structure):
    _fields_ = (
        ("data", c_void_p), ("device_type", c_int32), ("device_id", c_int32), ("ndim", c_int32), ("code", c_uint8),
        ("bits", c_uint8), ("lanes", c_uint16), ("shape", ctypes.POINTER(c_int64)),
        ("strides", ctypes.POINTER(c_int64)),
        ("byte_offset", c_uint64),
    )  # fmt: skip


_Deleter: Final = ctypes.CFUNCTYPE(None, c_void_p)


class _Managed(ctypes.Structure):
    _fields_ = (("tensor", _Tensor), ("context", c_void_p), ("deleter", _Deleter))


class _Versioned(ctypes.Structure):
    _fields_ = (
        ("major", c_uint32), ("minor", c_uint32), ("context", c_void_p), ("deleter", _Deleter), ("flags", c_uint64),
        ("tensor", _Tensor),
    )  # fmt: skip


def _python_api(name: str, result: Any) -> Any:
    # A new prototype, as the functions on `ctypes.pythonapi` are shared: setting their types affects others.
    return ctypes.PYFUNCTYPE(result, ctypes.py_object, ctypes.c_char_p)((name, ctypes.pythonapi))


_is_valid, _set_name = _python_api("PyCapsule_IsValid", ctypes.c_int), _python_api("PyCapsule_SetName", ctypes.c_int)
_get_pointer = _python_api("PyCapsule_GetPointer", c_void_p)

# These names are never freed, because a capsule keeps only a pointer to its name, and may outlive this module.
_USED_NAMES: Final = {_Versioned: b"used_dltensor_versioned", _Managed: b"used_dltensor"}
ctypes.PYFUNCTYPE(None, ctypes.py_object)(("Py_IncRef", ctypes.pythonapi))(tuple(_USED_NAMES.values()))


def managed_tensor(capsule: object) -> _Managed | _Versioned:
    """The structure in a capsule that nobody has consumed yet."""
    if _is_valid(capsule, b"dltensor_versioned"):
        return _Versioned.from_address(_get_pointer(capsule, b"dltensor_versioned"))
    if _is_valid(capsule, b"dltensor"):
        return _Managed.from_address(_get_pointer(capsule, b"dltensor"))
    raise ExchangeError(f"from_dlpack: the capsule must be an unused DLPack one, got {capsule!r}")


def capsule_of(words: Array, dtype: DType, device: tuple[int, int], *, versioned: bool, copied: bool) -> Any:
    """A capsule over the memory that an array of unsigned words describes.

    NumPy builds it, because a destructor written with ctypes turns a passing exception into SystemError.
    """
    if not versioned and not words.flags.writeable:
        raise ExchangeError(
            "__dlpack__: the tensor is read-only, which a consumer older than DLPack 1.0 cannot be told"
        )
    capsule = words.__dlpack__(max_version=VERSION if versioned else None)
    managed = managed_tensor(capsule)
    managed.tensor.device_type, managed.tensor.device_id = device
    managed.tensor.code = _CODES[dtype]
    if not words.size:
        managed.tensor.data = None
    if isinstance(managed, _Versioned):
        managed.major, managed.minor = VERSION
        managed.flags |= _IS_COPIED if copied else 0
    return capsule


def _loan(managed: _Managed | _Versioned) -> object:
    """An object that calls the producer's deleter when it is dropped, which gives the memory back."""
    lease = Lease()
    if managed.deleter:
        lease.__del__ = only_if(IS_RUNNING, managed.deleter, ctypes.addressof(managed))
    return out_of_cycles(lease)


class Foreign(NamedTuple):
    """Another library's array. Strides are in bytes, or None for a dense one; `keeper` holds the memory."""

    device: tuple[int, int]
    address: int
    dtype: DType
    shape: tuple[int, ...]
    strides: tuple[int, ...] | None
    readonly: bool
    keeper: object


def consume(capsule: object) -> Foreign:
    """Take over a capsule's tensor."""
    managed = managed_tensor(capsule)
    if isinstance(managed, _Versioned) and managed.major != VERSION[0]:
        raise ExchangeError(f"from_dlpack: the capsule must be of DLPack 1.x, got {managed.major}.{managed.minor}")
    tensor = managed.tensor
    dtype = _DTYPES.get((tensor.code, tensor.bits, tensor.lanes))
    if dtype is None:
        got = f"DLPack's type code {tensor.code} with {tensor.bits} bits and {tensor.lanes} lanes"
        raise ExchangeError(f"from_dlpack: the dtype must be one of xnpy's, got {got}")
    # Strides in bytes wrap around at 64 bits, because CuPy gives a negative stride as a huge positive one.
    strides = (
        tuple(wrap(stride * dtype.itemsize, int64) for stride in tensor.strides[: tensor.ndim])
        if tensor.strides
        else None
    )
    readonly = isinstance(managed, _Versioned) and bool(managed.flags & _READ_ONLY)
    _set_name(capsule, _USED_NAMES[type(managed)])
    device, address = (tensor.device_type, tensor.device_id), (tensor.data or 0) + tensor.byte_offset
    shape = tuple(tensor.shape[: tensor.ndim]) if tensor.ndim else ()
    return Foreign(device, address, dtype, shape, strides, readonly, _loan(managed))
