"""cuBLASLt's products, of one-byte operands or with a bias or a residual, through ctypes."""

import ctypes
import enum
import functools
import threading
import weakref
from ctypes import byref, c_char_p, c_float, c_int32, c_int64, c_size_t, c_uint32, c_uint64, c_void_p
from typing import Any, Final, NamedTuple

from xnpy.backends.cuda import driver
from xnpy.backends.cuda.cublas import DATA_TYPES, WORKSPACE_BYTES, error_for, precision_for
from xnpy.backends.cuda.device import Device
from xnpy.core.dtypes import DType, float32, int32
from xnpy.core.layout import CACHE_SIZE

ALIGNMENT: Final = 16
"""In bytes, of every operand, of their rows and of the scales."""

_COMPUTE_32I, _WORKSPACE_SIZE = 72, c_size_t(WORKSPACE_BYTES)
_EPILOGUE, _BIAS_POINTER = 7, 8
_PLAIN, _BIAS = 1, 4
_TRANSPOSE_A, _A_SCALES, _B_SCALES, _A_SCALE_MODE, _B_SCALE_MODE = 3, 17, 18, 31, 32
_MOST_WORKSPACE, _REDUCTIONS, _ALIGNMENTS = 1, 3, (5, 6, 7, 8)
_REDUCE_IN_COMPUTE_TYPE: Final = 2
_INVALID_VALUE, _ARCH_MISMATCH, _NOT_SUPPORTED = 7, 8, 15


class Scaling(enum.Enum):
    """Which float32 scales the library applies. The values are its modes for the weight's and for the input's."""

    none = ()
    rows = (3, 3)
    """One for each row of both operands."""
    squares = (5, 4)
    """The weight's are (n / 128, k / 128) with that width rounded up to 4, and the input's (k / 128, m)."""


class Problem(NamedTuple):
    """dst (m, n) = src (m, k) @ weight (n, k) transposed, all dense."""

    m: int
    n: int
    k: int
    dst: DType
    src: DType
    weight: DType
    scaling: Scaling
    has_bias: bool = False
    allows_tf32: bool = False
    is_weight_transposed: bool = False
    """Whether it lies as (k, n)."""
    src_pitch: int = 0
    """The elements from one row of src to the next, or 0 if it is dense."""


class _Choice(ctypes.Structure):
    _fields_ = (("algorithm", c_uint64 * 8), ("workspace", c_size_t), ("state_waves_and_reserved", c_int32 * 6))


class _DeclinedError(Exception):
    """This version of the library has no kernel for the problem on this card."""


@functools.cache
def _library() -> ctypes.CDLL:
    library = driver.library("cublasLt")
    library.cublasLtGetStatusString.restype = c_char_p
    return library


def _error(function: str, status: int) -> Exception:
    return error_for(f"cublasLt{function}", status, _library().cublasLtGetStatusString(status))


def _call(function: str, *arguments: object) -> None:
    """Pointers and 64-bit numbers must come as ctypes' types, as a bare int would be cut to 32 bits."""
    if status := getattr(_library(), f"cublasLt{function}")(*arguments):
        if status in (_INVALID_VALUE, _ARCH_MISMATCH, _NOT_SUPPORTED):
            raise _DeclinedError
        raise _error(function, status)


@functools.cache
def _handle(device: Device) -> c_void_p:
    """One for all streams and threads. It is never destroyed, which would ruin any graph capture in progress."""
    handle = c_void_p()
    _call("Create", byref(handle))
    return handle


class _Descriptor:
    def __init__(self, kind: str, *arguments: object) -> None:
        self._kind, self._as_parameter_ = kind, c_void_p()
        _call(f"{kind}Create", byref(self._as_parameter_), *arguments)
        weakref.finalize(self, getattr(_library(), f"cublasLt{kind}Destroy"), self._as_parameter_).atexit = False

    def set(self, attribute: int, value: Any) -> None:
        _call(f"{self._kind}SetAttribute", self, attribute, byref(value), c_size_t(ctypes.sizeof(value)))


def _matrix(dtype: DType, rows: int, columns: int, pitch: int = 0) -> _Descriptor:
    """The library's matrices are column-major, so it sees this one transposed."""
    return _Descriptor("MatrixLayout", DATA_TYPES[dtype], c_uint64(columns), c_uint64(rows), c_int64(pitch or columns))


class Product:
    """A problem with its kernel chosen. Fast accumulation stays off, as its error grows with k."""

    def __init__(self, device: Device, problem: Problem) -> None:
        m, n, k, dst, src, weight, self._scaling, self._has_bias, allows_tf32, is_transposed, pitch = problem
        compute, factor = (
            (_COMPUTE_32I, int32) if dst is int32 else (precision_for(src, dst, allows_tf32).compute, float32)
        )
        self._one, self._zero = (byref(c_int32(x) if dst is int32 else c_float(x)) for x in (1, 0))
        self._handle, self._lock = _handle(device), threading.Lock()
        of_weight = _matrix(weight, k, n) if is_transposed else _matrix(weight, n, k)
        self._matrices = of_weight, _matrix(src, m, k, pitch), _matrix(dst, m, n)
        self._operation = _Descriptor("MatmulDesc", compute, DATA_TYPES[factor])
        self._operation.set(_TRANSPOSE_A, c_int32(not is_transposed))
        for attribute, mode in zip((_A_SCALE_MODE, _B_SCALE_MODE), self._scaling.value, strict=False):
            self._operation.set(attribute, c_int32(mode))
        self._operation.set(_EPILOGUE, c_uint32(_BIAS if self._has_bias else _PLAIN))
        # A small product spends most of its time on the host, so the fixed arguments of two calls are bound here.
        self._bias, self._layouts = c_void_p(), [each._as_parameter_ for each in self._matrices]
        operation, bias = self._operation._as_parameter_, (byref(self._bias), c_size_t(ctypes.sizeof(c_void_p)))
        self._set_bias = functools.partial(_library().cublasLtMatmulDescSetAttribute, operation, _BIAS_POINTER, *bias)
        self._multiply = functools.partial(_library().cublasLtMatmul, self._handle, operation, self._one)
        # The choice of a kernel looks at whether there are scales and a bias, but does not read them.
        self._point_to(ALIGNMENT, ALIGNMENT, ALIGNMENT)
        self._choice = byref(self._choose())

    def _point_to(self, weight_scales: int, src_scales: int, bias: int) -> None:
        if self._has_bias:
            self._bias.value = bias
            if status := self._set_bias():
                raise _error("MatmulDescSetAttribute", status)
        if self._scaling is not Scaling.none:
            self._operation.set(_A_SCALES, c_void_p(weight_scales))
            self._operation.set(_B_SCALES, c_void_p(src_scales))

    def _choose(self) -> _Choice:
        wishes, choice, found = _Descriptor("MatmulPreference"), _Choice(), c_int32()
        wishes.set(_MOST_WORKSPACE, c_uint64(WORKSPACE_BYTES))
        wishes.set(_REDUCTIONS, c_uint32(_REDUCE_IN_COMPUTE_TYPE))
        for attribute in _ALIGNMENTS:
            wishes.set(attribute, c_uint32(ALIGNMENT))
        problem = self._handle, self._operation, *self._matrices, self._matrices[2]
        _call("MatmulAlgoGetHeuristic", *problem, wishes, 1, byref(choice), byref(found))
        if not found.value:
            raise _DeclinedError
        return choice

    def run(
        self,
        stream: c_void_p,
        workspace: c_void_p,
        dst: int,
        src: int,
        weight: int,
        src_scales: int,
        weight_scales: int,
        bias: int = 0,
        residual: int = 0,
    ) -> None:
        """The numbers are addresses. A residual lies as dst does, and may be dst."""
        (of_weight, of_src, of_dst), result = self._layouts, c_void_p(dst)
        factor, added = (self._one, c_void_p(residual)) if residual else (self._zero, result)
        with self._lock:
            self._point_to(weight_scales, src_scales, bias)
            if status := self._multiply(
                c_void_p(weight), of_weight, c_void_p(src), of_src, factor, added, of_dst, result, of_dst,
                self._choice, workspace, _WORKSPACE_SIZE, stream,
            ):  # fmt: skip
                raise _error("Matmul", status)


@functools.lru_cache(maxsize=CACHE_SIZE)
def product_for(device: Device, problem: Problem) -> Product | None:
    """None if the library cannot do it on this card."""
    try:
        with device.current():
            return Product(device, problem)
    except _DeclinedError:
        return None
