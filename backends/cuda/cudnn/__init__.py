"""Convolutions through cuDNN 9. It is optional: without it the backend's own kernels run."""

import functools
import threading
from ctypes import c_void_p
from typing import Final, Literal, TypeAlias

from xnpy.backends.cuda.cudnn import binding
from xnpy.backends.cuda.cudnn.binding import HINT, Object, RefusedError, library
from xnpy.backends.cuda.cudnn.engines import Engine
from xnpy.backends.cuda.cudnn.named import Named
from xnpy.backends.cuda.device import Device
from xnpy.core.dtypes import DType
from xnpy.core.plans import Conv, ConvTranspose

__all__ = ["HINT", "ConvAlgorithm", "Cudnn", "RefusedError", "library"]

# fmt: off
ConvAlgorithm: TypeAlias = Literal[
    "auto", "own", "cudnn", "implicit_gemm", "implicit_precomp_gemm", "gemm", "direct", "fft", "fft_tiling", "winograd",
    "winograd_nonfused",
]
# fmt: on

_LARGEST: Final = 2**31 - 1
_SHAPES_KEPT: Final = 512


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
    """cuDNN on one stream. A handle serves one thread; descriptors and the choice of algorithm are kept by shape."""

    def __init__(self, device: Device, stream: int) -> None:
        self._device, self._stream, self._local, self._lock = device, stream, threading.local(), threading.Lock()
        self._problem = functools.lru_cache(_SHAPES_KEPT)(self._describe)

    def _handle(self) -> Object:
        if not hasattr(self._local, "handle"):
            with self._device.current():
                handle = Object(self._device, "")
                binding.call("cudnnSetStream", handle, c_void_p(self._stream))
            self._local.handle = handle
        found: Object = self._local.handle
        return found

    def _describe(self, plan: Conv | ConvTranspose, dtype: DType, reduced: bool, name: str) -> Engine | Named | None:
        # cuDNN's engines multiply small groups as one matrix, which would spread a NaN from one group to others.
        if not _fits(plan) or (name == "cudnn" and plan.groups > 1):
            return None
        try:
            with self._device.current():
                if name == "cudnn":
                    return Engine(self._handle(), plan, dtype, reduced)
                return Named(self._device, self._handle(), plan, dtype, reduced, name)
        except RefusedError:
            return None

    def prepare(self, plan: Conv | ConvTranspose, dtype: DType, reduced: bool, name: str) -> Engine | Named | None:
        """What `run` needs for a dense weight, or None if cuDNN cannot take the convolution."""
        self._handle()
        return self._problem(plan, dtype, reduced, name)

    def run(self, problem: Engine | Named, dst: int, src: int, weight: int, workspace: int) -> None:
        # cuDNN does not promise that two threads can run one plan at once.
        with self._device.current(), self._lock:
            problem.run(self._handle(), dst, src, weight, workspace)
