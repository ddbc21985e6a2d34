"""One GPU: its primary context and the kernels that are loaded on it."""

import threading
from typing import Any, Final

from xnpy.backends.cuda import compiler, driver
from xnpy.core.errors import BackendUnavailableError


class Device:
    """The primary context is shared with other libraries in the process, so it is never reset or released."""

    def __init__(self, ordinal: int) -> None:
        api = driver.module("bindings.driver")
        self.ordinal, self.name, self._handle = ordinal, f"cuda:{ordinal}", driver.call("cuDeviceGet", ordinal)
        self.capability = self._attribute("COMPUTE_CAPABILITY_MAJOR"), self._attribute("COMPUTE_CAPABILITY_MINOR")
        self.architecture = "sm_{}{}".format(*self.capability)
        self.processors = self._attribute("MULTIPROCESSOR_COUNT")
        self.shared_memory = self._attribute("MAX_SHARED_MEMORY_PER_BLOCK_OPTIN")
        self.memory: int = driver.call("cuDeviceTotalMem", self._handle)
        model = driver.call("cuDeviceGetName", 128, self._handle).split(b"\0")[0].decode()
        self.description = f"{model}, {self.architecture}, {self.memory / 2**30:.0f} GiB"
        if self.capability < (7, 5) or not self._attribute("MEMORY_POOLS_SUPPORTED"):
            raise BackendUnavailableError(
                f"cuda needs compute capability 7.5 and memory pools, which {self.description} lacks"
            )
        self.driver_version: int = driver.call("cuDriverGetVersion")
        self.context = driver.call("cuDevicePrimaryCtxRetain", self._handle)
        self._push, self._pop = api.cuCtxPushCurrent, api.cuCtxPopCurrent
        self.has_clusters = self.capability >= (9, 0)
        self.can_overlap = self.capability >= (9, 0) and self.driver_version >= 12030
        self._functions: dict[tuple[str, str], Any] = {}
        self._loading, self._whole = threading.Lock(), threading.RLock()

    def _attribute(self, name: str) -> int:
        attribute = getattr(driver.module("bindings.driver").CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}")
        return int(driver.call("cuDeviceGetAttribute", attribute, self._handle))

    def current(self) -> "Device":
        """For `with`: makes the context current, and then puts back whatever the host program had."""
        return self

    def __enter__(self) -> None:
        if driver.process.forked or self._push(self.context)[0]:
            driver.call("cuCtxPushCurrent", self.context)

    def __exit__(self, *error: object) -> None:
        self._pop()

    def call(self, function: str, *arguments: object) -> Any:
        """`driver.call` within the context."""
        with self.current():
            return driver.call(function, *arguments)

    def whole(self) -> threading.RLock:
        """For `with`, around a graph's capture and around calls that concern every stream, which would spoil one."""
        if driver.process.forked:
            raise driver.forked_error()
        return self._whole

    def synchronize(self) -> None:
        """Wait for every stream in the context."""
        with self.whole():
            self.call("cuCtxSynchronize")

    def allow_shared_memory(self, function: Any, size: int) -> None:
        """A kernel gets more than 48 KiB only on request."""
        if size > 48 << 10:
            attributes = driver.module("bindings.driver").CUfunction_attribute
            self.call("cuFuncSetAttribute", function, attributes.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES, size)

    def load(self, file: str, instance: str, source: bytes | None = None) -> tuple[Any, Any]:
        """A new module with one kernel, and that kernel's handle."""
        cubin, symbol = compiler.cached_instance(file, instance, self.architecture, source)
        with self.whole():
            module = self.call("cuModuleLoadData", cubin)
            return module, self.call("cuModuleGetFunction", module, symbol)

    def function(self, file: str, instance: str) -> Any:
        """The handle of one of the backend's kernels, compiled and loaded on first use."""
        if driver.process.forked:
            raise driver.forked_error()
        with self._loading:
            if (file, instance) not in self._functions:
                self._functions[file, instance] = self.load(file, instance)[1]
            return self._functions[file, instance]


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
