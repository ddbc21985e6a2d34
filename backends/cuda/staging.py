"""Large transfers through pinned buffers. The host's copy is the slow half, so a few threads share it."""

import ctypes
import threading
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from typing import Any, Final

from xnpy.backends.cuda import driver
from xnpy.backends.cuda.device import Device
from xnpy.backends.cuda.events import NO_TIMING
from xnpy.core.dtypes import Array

_PIECE_BYTES: Final = 2 << 20
_LANES: Final = 4

_DIRECT_BYTES: Final = 4 << 20
"""Up to here the driver's own pinned staging is quicker."""


class _Lane:
    """Two buffers, so that the host's copy of one piece overlaps the GPU's of another."""

    def __init__(self) -> None:
        self._buffers = [
            (int(driver.call("cuMemHostAlloc", _PIECE_BYTES, 0)), driver.call("cuEventCreate", NO_TIMING))
            for _ in range(2)
        ]

    def _buffer(self, start: int) -> tuple[int, Any]:
        """The buffer for the piece at `start`, once the GPU is done with it, and the event that marks its next use."""
        buffer, used = self._buffers[start // _PIECE_BYTES % 2]
        driver.call("cuEventSynchronize", used)
        return buffer, used

    def upload(self, device: int, host: int, total: int, stream: Any) -> None:
        for start in range(0, total, _PIECE_BYTES):
            (buffer, used), size = self._buffer(start), min(_PIECE_BYTES, total - start)
            ctypes.memmove(buffer, host + start, size)
            driver.call("cuMemcpyHtoDAsync", device + start, buffer, size, stream)
            driver.call("cuEventRecord", used, stream)

    def download(self, device: int, host: int, total: int, stream: Any) -> None:
        for start in range(0, total + _PIECE_BYTES, _PIECE_BYTES):
            if start < total:
                buffer, used = self._buffer(start)
                driver.call("cuMemcpyDtoHAsync", buffer, device + start, min(_PIECE_BYTES, total - start), stream)
                driver.call("cuEventRecord", used, stream)
            if start:
                earlier = start - _PIECE_BYTES
                ctypes.memmove(host + earlier, self._buffer(earlier)[0], min(_PIECE_BYTES, total - earlier))


class Staging:
    """One for each device. Its methods need the context."""

    def __init__(self, device: Device) -> None:
        api = driver.module("bindings.driver")
        self._device, self._lock = device, threading.Lock()
        self._lanes: list[_Lane] = []
        self._helpers = ThreadPoolExecutor(_LANES - 1, "xnpy-transfer")
        self._attribute_of, self._memory_type = (
            api.cuPointerGetAttribute,
            api.CUpointer_attribute.CU_POINTER_ATTRIBUTE_MEMORY_TYPE,
        )

    def upload(self, address: int, array: Array, stream: Any) -> None:
        """The array is free again on return."""
        if array.nbytes > _DIRECT_BYTES:
            self._share(_Lane.upload, address, array, stream)
            return
        host = array.ctypes.data
        driver.call("cuMemcpyHtoDAsync", address, host, array.nbytes, stream)
        # The driver is done with pageable memory by now. Memory that it knows of is pinned, and read only later.
        if not self._attribute_of(self._memory_type, host)[0]:
            driver.call("cuStreamSynchronize", stream)

    def download(self, array: Array, address: int, stream: Any) -> None:
        """The array is complete once the stream has been waited for."""
        if array.nbytes > _DIRECT_BYTES:
            self._share(_Lane.download, address, array, stream)
        else:
            driver.call("cuMemcpyDtoHAsync", array.ctypes.data, address, array.nbytes, stream)

    def _share(
        self, move: Callable[[_Lane, int, int, int, Any], None], address: int, array: Array, stream: Any
    ) -> None:
        part = -(-array.nbytes // (_LANES * 4096)) * 4096

        def run(lane: int) -> None:
            start = lane * part
            with self._device.current():
                move(
                    self._lanes[lane],
                    address + start,
                    array.ctypes.data + start,
                    min(part, array.nbytes - start),
                    stream,
                )

        with self._lock:
            self._lanes += [_Lane() for _ in range(_LANES - len(self._lanes))]
            jobs: list[Future[None]] = []
            try:
                for lane in range(1, _LANES):
                    try:
                        jobs.append(self._helpers.submit(run, lane))
                    except RuntimeError:
                        # The interpreter is shutting down, and starts no more work on other threads.
                        run(lane)
                run(0)
            finally:
                wait(jobs)
            for job in jobs:
                job.result()
