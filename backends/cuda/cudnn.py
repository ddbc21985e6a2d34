"""Convolutions through cuDNN 9, with ctypes. It is optional: without it the backend's own kernels run."""

import contextlib
import ctypes
import functools
import threading
import weakref
from collections.abc import Callable
from ctypes import byref, c_double, c_float, c_size_t, c_void_p
from typing import Final, Literal, TypeAlias

from xnpy.backends.cuda import driver
from xnpy.backends.cuda.device import Device
from xnpy.core.dtypes import DType, bfloat16, float16, float32, float64
from xnpy.core.errors import BackendUnavailableError, DriverError
from xnpy.core.plans import Conv, ConvTranspose
from xnpy.core.storage import Storage

# fmt: off
ConvAlgorithm: TypeAlias = Literal[
    "auto", "own", "cudnn", "implicit_gemm", "implicit_precomp_gemm", "gemm", "direct", "fft", "fft_tiling", "winograd",
    "winograd_nonfused",
]
# fmt: on

_FORWARD: Final = {
    "implicit_gemm": 0, "implicit_precomp_gemm": 1, "gemm": 2, "direct": 3, "fft": 4, "fft_tiling": 5, "winograd": 6,
    "winograd_nonfused": 7,
}  # fmt: skip
_TRANSPOSED: Final = {
    "implicit_gemm": 0,
    "implicit_precomp_gemm": 1,
    "fft": 2,
    "fft_tiling": 3,
    "winograd": 4,
    "winograd_nonfused": 5,
}

_DATA_TYPES: Final = {float32: 0, float64: 1, float16: 2, bfloat16: 9}
_NCHW, _CROSS_CORRELATION = 0, 1
_DEFAULT_MATH, _TENSOR_OP_MATH, _FMA_MATH = 0, 1, 3
_REFUSALS: Final = range(2000, 4000)
"""The statuses for a bad parameter and for what is not supported."""

_LARGEST: Final = 2**31 - 1
_SHAPES_KEPT: Final = 512

HINT: Final = 'install xnpy with its "cudnn" extra, or "cudnn12" beside "cuda12"'


@functools.cache
def library() -> ctypes.CDLL | None:
    """cuDNN 9, if it is installed."""
    try:
        found = driver.library("cudnn")
    except BackendUnavailableError:
        return None
    found.cudnnGetErrorString.restype, found.cudnnGetVersion.restype = ctypes.c_char_p, c_size_t
    return found if found.cudnnGetVersion() // 10_000 == 9 else None


class _RefusedError(DriverError):
    """cuDNN has no kernel for these arguments."""


def _call(function: str, *arguments: object) -> None:
    loaded = library()
    if loaded is None:
        raise BackendUnavailableError(f"this convolution algorithm needs cuDNN 9: {HINT}")
    if status := getattr(loaded, function)(*arguments):
        error = _RefusedError if status in _REFUSALS else DriverError
        raise error(f"{function} failed with {loaded.cudnnGetErrorString(status).decode()}")


def _destroy(device: Device, kind: str, pointer: c_void_p) -> None:
    with contextlib.suppress(DriverError), device.current():
        _call(f"cudnnDestroy{kind}", pointer)


class _Object:
    """A handle or a descriptor, destroyed with this object. ctypes passes it as its pointer."""

    def __init__(self, device: Device, kind: str) -> None:
        self._as_parameter_ = c_void_p()
        _call(f"cudnnCreate{kind}", byref(self._as_parameter_))
        weakref.finalize(self, _destroy, device, kind, self._as_parameter_).atexit = False


class _Problem:
    """The descriptors of one convolution, and the algorithm that will run it."""

    def __init__(
        self,
        device: Device,
        handle: _Object,
        plan: Conv | ConvTranspose,
        dtype: DType,
        tf32: bool,
        names: tuple[str, ...],
    ) -> None:
        self.transposed, kind = isinstance(plan, ConvTranspose), _DATA_TYPES[dtype]
        self.src, self.dst = _Object(device, "TensorDescriptor"), _Object(device, "TensorDescriptor")
        self.weight, self.convolution = _Object(device, "FilterDescriptor"), _Object(device, "ConvolutionDescriptor")
        for descriptor, layout in ((self.src, plan.src), (self.dst, plan.dst)):
            # cuDNN reads the format from the strides, so an axis of length 1 gets the stride that it would have if
            # dense.
            strides, inner = [], 1
            for extent, stride in zip(layout.shape[::-1], layout.strides[::-1], strict=True):
                strides.append(stride if extent > 1 else inner)
                inner = strides[-1] * extent
            _call("cudnnSetTensor4dDescriptorEx", descriptor, kind, *layout.shape, *strides[::-1])
        _call("cudnnSetFilter4dDescriptor", self.weight, kind, _NCHW, *plan.weight.shape)
        geometry = *plan.padding, *plan.stride, *plan.dilation
        _call(
            "cudnnSetConvolution2dDescriptor",
            self.convolution,
            *geometry,
            _CROSS_CORRELATION,
            _DATA_TYPES[dtype.compute],
        )
        _call("cudnnSetConvolutionGroupCount", self.convolution, plan.groups)
        # cuDNN's default allows TF32.
        _call(
            "cudnnSetConvolutionMathType",
            self.convolution,
            _TENSOR_OP_MATH if dtype.is_half else _DEFAULT_MATH if tf32 else _FMA_MATH,
        )
        self.algorithm, self.workspace_bytes = self._choose(handle, names)

    def _choose(self, handle: _Object, names: tuple[str, ...]) -> tuple[int, int]:
        known, size = _TRANSPOSED if self.transposed else _FORWARD, c_size_t()
        query = f"cudnnGetConvolution{'BackwardData' if self.transposed else 'Forward'}WorkspaceSize"
        operands = (self.weight, self.src) if self.transposed else (self.src, self.weight)
        for algorithm in (known[name] for name in names if name in known):
            try:
                _call(query, handle, *operands, self.convolution, self.dst, algorithm, byref(size))
            except _RefusedError:
                continue
            return algorithm, size.value
        raise _RefusedError("no algorithm fits")


def _fits(plan: Conv | ConvTranspose) -> bool:
    """cuDNN counts in 32 bits, and takes only positive strides."""
    sizes = (
        2 * (plan.src.stop - plan.src.start),
        plan.dst.size,
        plan.weight.size,
        *plan.padding,
        *plan.stride,
        *plan.dilation,
    )
    return max(sizes) <= _LARGEST and all(
        stride > 0 or n == 1 for n, stride in zip(plan.src.shape, plan.src.strides, strict=True)
    )


class Cudnn:
    """cuDNN on one stream.

    A handle serves one thread; the descriptors and the choice of algorithm are kept by shape.
    """

    def __init__(self, device: Device, stream: int) -> None:
        self._device, self._stream, self._local = device, stream, threading.local()
        self._problem = functools.lru_cache(_SHAPES_KEPT)(self._describe)

    def _handle(self) -> _Object:
        if not hasattr(self._local, "handle"):
            handle = _Object(self._device, "")
            _call("cudnnSetStream", handle, c_void_p(self._stream))
            self._local.handle = handle
        found: _Object = self._local.handle
        return found

    def _describe(
        self, plan: Conv | ConvTranspose, dtype: DType, tf32: bool, names: tuple[str, ...]
    ) -> _Problem | None:
        try:
            return _Problem(self._device, self._handle(), plan, dtype, tf32, names) if _fits(plan) else None
        except _RefusedError:
            return None

    def convolve(
        self,
        plan: Conv | ConvTranspose,
        dtype: DType,
        tf32: bool,
        names: tuple[str, ...],
        addresses: tuple[int, int, int],
        allocate: Callable[[int], Storage],
    ) -> bool:
        """Run the first of the named algorithms that fits on (dst, src, dense weight), and say whether one did."""
        with self._device.current():
            problem = self._problem(plan, dtype, tf32, names)
            if problem is None:
                return False
            workspace, number = allocate(problem.workspace_bytes), c_double if dtype is float64 else c_float
            dst, src, weight = map(c_void_p, addresses)
            x, w = (problem.src, src), (problem.weight, weight)
            try:
                _call(
                    "cudnnConvolutionBackwardData" if problem.transposed else "cudnnConvolutionForward",
                    self._handle(),
                    byref(number(1)),
                    *(w + x if problem.transposed else x + w),
                    problem.convolution,
                    problem.algorithm,
                    c_void_p(workspace.byte_offset),
                    c_size_t(problem.workspace_bytes),
                    byref(number(0)),
                    problem.dst,
                    dst,
                )
            except _RefusedError:
                return False
        return True
