"""The few cuBLAS calls that products need, through ctypes."""

import contextlib
import ctypes
import struct
import threading
import weakref
from collections.abc import Callable
from ctypes import c_char_p, c_int64, c_size_t, c_void_p
from typing import Final, NamedTuple

from xnpy.backends.cuda import driver
from xnpy.backends.cuda.device import Device
from xnpy.core.dtypes import DType, bfloat16, float8_e4m3fn, float8_e5m2, float16, float32, float64, int8, int32
from xnpy.core.errors import DriverError, OutOfMemoryError

DATA_TYPES: Final = {
    float32: 0,
    float64: 1,
    float16: 2,
    int8: 3,
    int32: 10,
    bfloat16: 14,
    float8_e4m3fn: 28,
    float8_e5m2: 29,
}
_COMPUTE_16F, _COMPUTE_32F, _COMPUTE_32F_PEDANTIC, _COMPUTE_64F, _COMPUTE_32F_FAST_TF32 = 64, 68, 69, 70, 77
_DEFAULT_MATH, _DISALLOW_REDUCED_PRECISION_REDUCTION = 0, 16
_DEFAULT_ALGORITHM, _ALLOC_FAILED = -1, 3
WORKSPACE_BYTES: Final = 32 << 20


class Precision(NamedTuple):
    """A compute type, a math mode, and 1 and 0 in the compute type."""

    compute: int
    math: int
    one: bytes
    zero: bytes


def _precision(compute: int, math: int, format: str) -> Precision:
    return Precision(compute, math, struct.pack(format, 1), struct.pack(format, 0))


_FULL: Final = _precision(_COMPUTE_32F, _DISALLOW_REDUCED_PRECISION_REDUCTION, "f")
# With the plain compute type, NVIDIA_TF32_OVERRIDE=1 would turn TF32 on.
_SINGLE: Final = _precision(_COMPUTE_32F_PEDANTIC, _DISALLOW_REDUCED_PRECISION_REDUCTION, "f")
_DOUBLE: Final = _precision(_COMPUTE_64F, _DISALLOW_REDUCED_PRECISION_REDUCTION, "d")
_REDUCED: Final = {
    float32: _precision(_COMPUTE_32F_FAST_TF32, _DEFAULT_MATH, "f"),
    float16: _precision(_COMPUTE_16F, _DEFAULT_MATH, "e"),
    bfloat16: _precision(_COMPUTE_32F, _DEFAULT_MATH, "f"),
}


def precision_for(operands: DType, result: DType, reduced: bool) -> Precision:
    """`reduced` is the user's switch for the operands' dtype."""
    if operands is float64:
        return _DOUBLE
    if reduced and result is operands:
        return _REDUCED[operands]
    return _SINGLE if operands is float32 else _FULL


class Matrix(NamedTuple):
    """An operand in cuBLAS's column-major terms."""

    transposed: bool
    leading: int
    batch_stride: int


class Problem(NamedTuple):
    """A product's arguments around its three addresses, in C's types: converting them takes longer than a launch."""

    operands: DType
    math: int
    before_a: tuple[object, ...]
    before_b: tuple[object, ...]
    before_c: tuple[object, ...]
    last: tuple[object, ...]


def problem_of(
    sizes: tuple[int, ...], matrices: tuple[Matrix, ...], operands: DType, result: DType, reduced: bool
) -> Problem:
    """For sizes (batch, m, n, k), and `matrices` in the order a, b, c."""
    (batch, m, n, k), (a, b, c) = map(c_int64, sizes), matrices
    compute, math, one, zero = precision_for(operands, result, reduced)

    def described(matrix: Matrix, dtype: DType) -> tuple[object, ...]:
        return DATA_TYPES[dtype], c_int64(matrix.leading), c_int64(matrix.batch_stride)

    first = a.transposed, b.transposed, m, n, k, one
    last = *described(c, result), batch, compute, _DEFAULT_ALGORITHM
    return Problem(operands, math, first, described(a, operands), (*described(b, operands), zero), last)


def error_for(what: str, status: int, text: bytes) -> Exception:
    return (OutOfMemoryError if status == _ALLOC_FAILED else DriverError)(f"{what} failed: {text.decode()}")


_idle_handles: Final[dict[Device, list[c_void_p]]] = {}
"""Handles are reused, because destroying one would ruin any graph capture that is in progress."""


def _close(device: Device, handle: c_void_p, workspace: int) -> None:
    with contextlib.suppress(DriverError):
        # This also waits for the handle's last product.
        device.call("cuMemFree", workspace)
        _idle_handles.setdefault(device, []).append(handle)


class Cublas:
    """One handle for a stream. A lock keeps one product's kernels together, as they share the workspace."""

    def __init__(self, device: Device, stream: int) -> None:
        self._device, self._stream = device, c_void_p(stream)
        self._lock = threading.Lock()
        self._handle, self._math = c_void_p(), -1

    def open(self) -> None:
        """Create the handle now, which a capture could not do."""
        with self._device.current(), self._lock:
            if not self._handle:
                self._open()

    def open_for(self, call: object) -> None:
        """Create the handle if `call` would."""
        if call in (self.gemm, self.with_workspace):
            self.open()

    def _open(self) -> None:
        self._library = driver.library("cublas")
        self._library.cublasGetStatusString.restype = c_char_p
        self._gemm = self._library.cublasGemmStridedBatchedEx_64
        handle, workspace = c_void_p(), int(driver.call("cuMemAlloc", WORKSPACE_BYTES))
        try:
            handle = _idle_handles.get(self._device, []).pop()
        except IndexError:
            self._check("cublasCreate", self._library.cublasCreate_v2(ctypes.byref(handle)))
        # In this order, because setting the stream drops the workspace.
        self._check("cublasSetStream", self._library.cublasSetStream_v2(handle, self._stream))
        self._check(
            "cublasSetWorkspace",
            self._library.cublasSetWorkspace_v2(handle, c_void_p(workspace), c_size_t(WORKSPACE_BYTES)),
        )
        self._workspace, self._handle = c_void_p(workspace), handle
        weakref.finalize(self, _close, self._device, handle, workspace).atexit = False

    def _check(self, what: str, status: int) -> None:
        if status:
            raise error_for(what, status, self._library.cublasGetStatusString(status))

    def with_workspace(self, product: Callable[..., None], *arguments: object) -> None:
        """Call product(stream, workspace, *arguments), for cuBLASLt, which has neither of its own."""
        with self._device.current(), self._lock:
            if not self._handle:
                self._open()
            product(self._stream, self._workspace, *arguments)

    def gemm(self, problem: Problem, a: int, b: int, c: int) -> None:
        """c = a @ b at these addresses."""
        _, math, before_a, before_b, before_c, last = problem
        with self._device.current(), self._lock:
            if not self._handle:
                self._open()
            if math != self._math:
                self._check("cublasSetMathMode", self._library.cublasSetMathMode(self._handle, math))
                self._math = math
            status = self._gemm(
                self._handle, *before_a, c_void_p(a), *before_b, c_void_p(b), *before_c, c_void_p(c), *last
            )
        self._check("gemm in cuBLAS", status)
