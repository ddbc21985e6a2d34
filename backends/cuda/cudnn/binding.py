"""cuDNN 9 through ctypes: loading it, calling it, and what both of its interfaces share."""

import contextlib
import ctypes
import functools
import weakref
from ctypes import byref, c_size_t, c_void_p
from typing import Final

from xnpy.backends.cuda import driver
from xnpy.backends.cuda.device import Device
from xnpy.core.dtypes import bfloat16, float16, float32, float64
from xnpy.core.errors import BackendUnavailableError, DriverError
from xnpy.core.layout import Layout

DATA_TYPES: Final = {float32: 0, float64: 1, float16: 2, bfloat16: 9}
CROSS_CORRELATION: Final = 1
_REFUSALS: Final = range(2000, 4000)
"""The statuses for a bad parameter and for what is not supported."""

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


class RefusedError(DriverError):
    """cuDNN has no kernel for these arguments."""


def call(function: str, *arguments: object) -> None:
    loaded = library()
    if loaded is None:
        raise BackendUnavailableError(f"this convolution algorithm needs cuDNN 9: {HINT}")
    if status := getattr(loaded, function)(*arguments):
        error = RefusedError if status in _REFUSALS else DriverError
        raise error(f"{function} failed with {loaded.cudnnGetErrorString(status).decode()}")


def _destroy(device: Device, kind: str, pointer: c_void_p) -> None:
    with contextlib.suppress(DriverError), device.current():
        call(f"cudnnDestroy{kind}", pointer)


class Object:
    """A handle or a descriptor, destroyed with this object. ctypes passes it as its pointer."""

    def __init__(self, device: Device, kind: str) -> None:
        self._as_parameter_ = c_void_p()
        call(f"cudnnCreate{kind}", byref(self._as_parameter_))
        weakref.finalize(self, _destroy, device, kind, self._as_parameter_).atexit = False


def strides_of(layout: Layout, *, is_channels_last: bool = False) -> list[int]:
    """cuDNN reads the format from the strides, so an axis of length 1 gets the stride that it would have if dense."""
    strides, inner = list(layout.strides), 1
    for axis in (1, 3, 2, 0) if is_channels_last else (3, 2, 1, 0):
        strides[axis] = strides[axis] if layout.shape[axis] > 1 else inner
        inner = strides[axis] * layout.shape[axis]
    return strides
