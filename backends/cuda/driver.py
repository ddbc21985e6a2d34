"""cuda-python's bindings, loaded on first use, and the reasons why CUDA may be out of reach."""

import ctypes
import functools
import importlib
import os
import sys
from typing import Any, Final

from xnpy.core.errors import BackendUnavailableError, DriverError, OutOfMemoryError

INSTALL_HINT: Final = (
    'install xnpy with its "cuda" extra (pip install ".[cuda]" in a clone), or "cuda12" for a driver before 580'
)

_OUT_OF_MEMORY, _NOT_INITIALIZED = 2, 3
# After one of these the context is lost for good.
_FATAL: Final = frozenset({214, 700, 702, 710, 714, 715, 716, 717, 718, 719})

_DRIVER_LIBRARY: Final = "nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1"


class _Process:
    """Whether this process has initialised the driver, or is a fork of one that had."""

    started = False
    forked = False

    def __init__(self) -> None:
        self.may_call = [True]
        """Emptied when `forked` is set, for finalizers, which run no Python."""

    def after_fork(self) -> None:
        self.forked = self.started
        if self.forked:
            self.may_call.clear()


process: Final = _Process()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=process.after_fork)


def forked_error() -> DriverError:
    return DriverError(
        "CUDA cannot be used in a process that was forked after its parent used it; "
        'start workers with multiprocessing\'s "spawn" or "forkserver" method'
    )


@functools.cache
def module(name: str) -> Any:
    """One of cuda-python's modules, such as "bindings.driver"."""
    try:
        return importlib.import_module(f"cuda.{name}")
    except ImportError as error:
        raise BackendUnavailableError(f"cuda needs NVIDIA's Python packages ({error}): {INSTALL_HINT}") from error


def library(name: str) -> ctypes.CDLL:
    """One of NVIDIA's libraries, from its wheel or else from the system."""
    finder = module("pathfinder")
    try:
        return ctypes.CDLL(finder.load_nvidia_dynamic_lib(name).abs_path)
    except (RuntimeError, OSError) as error:
        message = f"cuda needs NVIDIA's {name} library, which was not found: {INSTALL_HINT}"
        raise BackendUnavailableError(message) from error


def require_installed() -> None:
    problems = []
    try:
        module("bindings.driver")
    except BackendUnavailableError as error:
        problems.append(str(error))
    try:
        ctypes.CDLL(_DRIVER_LIBRARY)
    except OSError:
        problems.append(
            f"cuda needs an NVIDIA GPU and its driver, and {_DRIVER_LIBRARY} was not found: "
            "install the driver from nvidia.com/drivers"
        )
    if problems:
        raise BackendUnavailableError("; and ".join(problems))
    needed, offered = module("bindings.driver").CUDA_VERSION // 1000, call("cuDriverGetVersion") // 1000
    if offered < needed:
        raise BackendUnavailableError(
            f"cuda-python {needed} needs a newer driver than this CUDA {offered} one: update it, or {INSTALL_HINT}"
        )
    library("nvrtc")


def start() -> int:
    """Initialise the driver, and return the number of GPUs."""
    if process.forked:
        raise BackendUnavailableError(str(forked_error()))
    require_installed()
    (status,) = module("bindings.driver").cuInit(0)
    if status == _NOT_INITIALIZED:
        # This is how the driver answers a fork of a process in which some other library had initialised it.
        raise BackendUnavailableError(f"{forked_error()} (the driver says {_status_name(status)})")
    process.started |= not status
    count: int = 0 if status else call("cuDeviceGetCount")
    if not count:
        reason = _status_name(status) if status else "no device"
        raise BackendUnavailableError(
            f"cuda found a driver but no usable GPU ({reason}): check nvidia-smi and CUDA_VISIBLE_DEVICES"
        )
    return count


def attribute(ordinal: int, name: str) -> int:
    """A device's attribute, such as "MULTIPROCESSOR_COUNT"."""
    which = getattr(module("bindings.driver").CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}")
    return int(call("cuDeviceGetAttribute", which, call("cuDeviceGet", ordinal)))


def capability(ordinal: int) -> tuple[int, int]:
    return attribute(ordinal, "COMPUTE_CAPABILITY_MAJOR"), attribute(ordinal, "COMPUTE_CAPABILITY_MINOR")


def _status_name(status: int) -> str:
    return str(module("bindings.driver").CUresult(status).name)


def error_for(what: str, status: int) -> Exception:
    """The exception for a driver call that failed."""
    message = f"{what} failed with {_status_name(status)}"
    if status == _OUT_OF_MEMORY:
        return OutOfMemoryError(message)
    return DriverError(
        f"{message}; this error is fatal, and CUDA is unusable until the process restarts"
        if status in _FATAL
        else message
    )


def call(function: str, *arguments: object) -> Any:
    """Call the driver, and return its one result, or a list if it has more or none."""
    if process.forked:
        raise forked_error()
    status, *results = getattr(module("bindings.driver"), function)(*arguments)
    if status:
        raise error_for(function, status)
    return results[0] if len(results) == 1 else results
