"""A kernel's code on one device, from its source to its handle."""

import threading
import weakref
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, TypeAlias

from xnpy.backends.cuda import compiler, driver
from xnpy.backends.cuda.compiler import Cubin, Kernel
from xnpy.backends.cuda.device import Device
from xnpy.core import setup_time

PackInto: TypeAlias = Callable[..., None]
"""Takes a launch's slots, where to start in them, and the kernel's arguments."""


class Function:
    """A kernel that is loaded at its first launch. It is unloaded with this object, or generated ones would pile up."""

    def __init__(self, device: Device, kernel: Kernel, pack_into: PackInto, shared_bytes: int = 0) -> None:
        self.handle: Any = None
        """None until it is loaded."""
        self.kernel, self.pack_into = kernel, pack_into
        self._device, self._shared_bytes, self._loading = device, shared_bytes, threading.RLock()
        self._cubin: Future[Cubin] | None = None

    def start_compiling(self) -> bool:
        """Start compiling in the background if that is needed, and say whether `load` would still have to wait."""
        if self.handle is not None:
            return False
        cubin = self._cubin = self._cubin or compiler.start(self.kernel, self._device.architecture)
        return not cubin.done()

    def load(self) -> Any:
        """The handle."""
        if driver.process.forked:
            raise driver.forked_error()
        with self._loading:
            if self.handle is None:
                self.handle = setup_time.counted(self._load)
        return self.handle

    def _load(self) -> Any:
        device, started = self._device, self._cubin
        try:
            code, symbol = started.result() if started else compiler.cached(self.kernel, device.architecture)
        finally:
            self._cubin = None
        module = device.call("cuModuleLoadData", code)
        weakref.finalize(self, device.unload, module).atexit = False
        handle = device.call("cuModuleGetFunction", module, symbol)
        device.allow_shared_memory(handle, self._shared_bytes)
        return handle
