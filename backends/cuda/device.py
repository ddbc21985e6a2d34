"""One GPU: its primary context, and what it can do."""

import contextlib
import ctypes
import functools
import threading
from collections.abc import Callable
from typing import Any, Final

from xnpy.backends.cuda import compiler, driver
from xnpy.backends.cuda.backlog import Backlog
from xnpy.core.errors import BackendUnavailableError, DriverError, OutOfMemoryError
from xnpy.core.layout import Shape

HALF_PRODUCTS_FROM: Final = 8, 0
"""The first capability with the tensor-core instructions that the kernels use for half types."""
COPY_ENGINE_FROM: Final = 9, 0
"""The first capability with bulk copies to shared memory. Unlike warp-group products, later cards have them too."""


class _Scope:
    """Makes the context current and lets this thread allocate and wait, then puts back whatever the host program had.

    By default CUDA forbids those on every thread while any thread captures a graph, and ends the capture for it.
    """

    __slots__ = ("_device", "_mode")

    def __init__(self, device: "Device") -> None:
        self._device = device

    def __enter__(self) -> None:
        device = self._device
        if driver.process.forked or device.push(device.context)[0]:
            driver.call("cuCtxPushCurrent", device.context)
        self._mode = device.swap_capture_mode(device.relaxed)[1]

    def __exit__(self, *error: object) -> None:
        device = self._device
        if self._mode is not device.relaxed and self._mode is not None:
            device.swap_capture_mode(self._mode)
        device.pop()


class Device:
    """The primary context is shared with other libraries in the process, so it is never reset or released."""

    def __init__(self, ordinal: int) -> None:
        api, attribute = driver.module("bindings.driver"), functools.partial(driver.attribute, ordinal)
        self.ordinal, self.name, handle = ordinal, f"cuda:{ordinal}", driver.call("cuDeviceGet", ordinal)
        self.capability, self.processors = driver.capability(ordinal), attribute("MULTIPROCESSOR_COUNT")
        self.shared_memory = attribute("MAX_SHARED_MEMORY_PER_BLOCK_OPTIN")
        self.memory: int = driver.call("cuDeviceTotalMem", handle)
        model = driver.call("cuDeviceGetName", 128, handle).split(b"\0")[0].decode()
        self.description = "{}, sm_{}{}, {:.0f} GiB".format(model, *self.capability, self.memory / 2**30)
        if self.capability < (7, 5) or not attribute("MEMORY_POOLS_SUPPORTED"):
            raise BackendUnavailableError(
                f"cuda needs compute capability 7.5 and memory pools, which {self.description} lacks"
            )
        if not (architecture := compiler.architecture_for(self.capability)):
            version = ".".join(map(str, compiler.nvrtc_version()))
            raise BackendUnavailableError(
                f"cuda needs a newer NVRTC than {version} to compile for {self.description}: {driver.INSTALL_HINT}"
            )
        self.architecture = architecture
        self.driver_version: int = driver.call("cuDriverGetVersion")
        self.context = driver.call("cuDevicePrimaryCtxRetain", handle)
        self.push, self.pop = api.cuCtxPushCurrent, api.cuCtxPopCurrent
        self.swap_capture_mode = api.cuThreadExchangeStreamCaptureMode
        self.relaxed = api.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED
        self.has_clusters = self.capability >= (9, 0) and bool(attribute("CLUSTER_LAUNCH"))
        self.can_overlap = self.capability >= (9, 0) and self.driver_version >= 12030
        self.backlog, self._raising_limit = Backlog(), threading.Lock()

    def current(self) -> _Scope:
        """For `with`, around calls to the driver or to a library."""
        return _Scope(self)

    def call(self, function: str, *arguments: object) -> Any:
        """`driver.call` within the context."""
        with _Scope(self):
            return driver.call(function, *arguments)

    def wait_for_all_streams(self) -> None:
        """Freeing plain memory waits for the whole context and, unlike cuCtxSynchronize, spares graph captures."""
        try:
            self.call("cuMemFree", self.call("cuMemAlloc", 1))
        except OutOfMemoryError:
            self.call("cuCtxSynchronize")

    def kernel_attribute(self, function: Any, name: str) -> int:
        attributes = driver.module("bindings.driver").CUfunction_attribute
        return int(self.call("cuFuncGetAttribute", getattr(attributes, f"CU_FUNC_ATTRIBUTE_{name}"), function))

    def allow_shared_memory(self, function: Any, size: int) -> None:
        """Raise a kernel's limit on dynamic shared memory. It is never lowered, as a graph may hold a larger launch."""
        limit = driver.module("bindings.driver").CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
        with self._raising_limit:
            if size and size > self.call("cuFuncGetAttribute", limit, function):
                self.call("cuFuncSetAttribute", function, limit, size)

    def largest_cluster(self, load: Callable[[], object], threads: int) -> int:
        """How many blocks of a kernel can form a cluster. Small GPUs and MIG slices allow fewer than the usual 8."""
        configuration = driver.module("bindings.driver").CUlaunchConfig()
        configuration.gridDimX, configuration.gridDimY, configuration.gridDimZ = 8, 1, 1
        configuration.blockDimX, configuration.blockDimY, configuration.blockDimZ = threads, 1, 1
        return int(self.call("cuOccupancyMaxPotentialClusterSize", load(), configuration))

    def tensor_map(self, address: int, extents: Shape, strides: Shape, box: Shape) -> bytes:
        """For the copy engine to swizzle boxes of 2-byte elements. Axes come innermost first, with strides in bytes."""
        api = driver.module("bindings.driver")
        encoded = self.call(
            "cuTensorMapEncodeTiled",
            api.CUtensorMapDataType.CU_TENSOR_MAP_DATA_TYPE_UINT16,
            len(extents),
            address,
            [*map(api.cuuint64_t, extents)],
            [*map(api.cuuint64_t, strides[1:])],
            [*map(api.cuuint32_t, box)],
            [api.cuuint32_t(1)] * len(box),
            api.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE,
            api.CUtensorMapSwizzle.CU_TENSOR_MAP_SWIZZLE_128B,
            api.CUtensorMapL2promotion.CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
            api.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
        )
        return ctypes.string_at(encoded.getPtr(), 128)

    def unload(self, module: object) -> None:
        with contextlib.suppress(DriverError):
            self.wait_for_all_streams()
            self.call("cuModuleUnload", module)


_devices: Final[dict[int, Device]] = {}
_opening: Final = threading.Lock()


def open_device(ordinal: int) -> Device:
    """The one `Device` for an ordinal."""
    count = driver.start()
    if ordinal >= count:
        raise BackendUnavailableError(f"there is no cuda:{ordinal}: this process sees {count} GPU{'s' * (count > 1)}")
    with _opening:
        if ordinal not in _devices:
            _devices[ordinal] = Device(ordinal)
        return _devices[ordinal]
