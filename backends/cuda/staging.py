"""Transfers through pinned buffers. The host's copy is the slow half, so a few threads share a large one."""

import ctypes
import threading
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from typing import Any, Final

from xnpy.backends.cuda import driver
from xnpy.backends.cuda.device import Device
from xnpy.backends.cuda.events import NO_TIMING
from xnpy.core.dtypes import Array
from xnpy.core.storage import Storage

_LANES: Final = 4
_SHARED_FROM: Final = 4 << 20
"""A transfer of more bytes is worth the helper threads."""
_WORTH_A_WAIT: Final = 256 << 10
"""Past this many bytes, an idle stream uploads sooner through the driver's own staging, though that needs a wait."""


class _Lane:
    """Pinned buffers that are used in turn, so that the host's copy of one piece overlaps the GPU's of another."""

    def __init__(self, piece_bytes: int, count: int) -> None:
        self.piece_bytes, self._count, self._turn, self._lock = piece_bytes, count, 0, threading.Lock()
        self._buffers: list[tuple[int, Any]] = []

    def _next(self) -> tuple[int, Any]:
        """The next buffer, once the GPU is done with it, and the event that marks the end of its next use."""
        if not self._buffers:
            start = int(driver.call("cuMemHostAlloc", self.piece_bytes * self._count, 0))
            events = [driver.call("cuEventCreate", NO_TIMING) for _ in range(self._count)]
            self._buffers = [(start + i * self.piece_bytes, event) for i, event in enumerate(events)]
        self._turn += 1
        buffer, used = self._buffers[self._turn % self._count]
        driver.call("cuEventSynchronize", used)
        return buffer, used

    def upload(self, device: int, host: int, total: int, stream: Any) -> None:
        with self._lock:
            for start in range(0, total, self.piece_bytes):
                (buffer, used), size = self._next(), min(self.piece_bytes, total - start)
                ctypes.memmove(buffer, host + start, size)
                driver.call("cuMemcpyHtoDAsync", device + start, buffer, size, stream)
                driver.call("cuEventRecord", used, stream)

    def download(self, device: int, host: int, total: int, stream: Any) -> None:
        with self._lock:
            arriving: list[tuple[int, int, int, Any]] = []
            for start in range(0, total + self.piece_bytes, self.piece_bytes):
                if start < total:
                    (buffer, used), size = self._next(), min(self.piece_bytes, total - start)
                    try:
                        driver.call("cuMemcpyDtoHAsync", buffer, device + start, size, stream)
                    finally:
                        # Also after Ctrl-C, or this copy could land on the data of the next transfer.
                        driver.call("cuEventRecord", used, stream)
                    arriving.append((host + start, buffer, size, used))
                if start:
                    destination, buffer, size, used = arriving.pop(0)
                    driver.call("cuEventSynchronize", used)
                    ctypes.memmove(destination, buffer, size)


class Staging:
    """One for each device. Its methods need the context."""

    def __init__(self, device: Device) -> None:
        self._device, self._helpers = device, ThreadPoolExecutor(_LANES - 1, "xnpy-transfer")
        self._tiny, self._small = _Lane(16 << 10, 128), _Lane(1 << 20, 4)
        self._lanes = [_Lane(2 << 20, 2) for _ in range(_LANES)]
        self._is_busy = driver.module("bindings.driver").cuStreamQuery

    def upload(self, dst: Storage, array: Array, stream: Any) -> None:
        """The array is free again on return.

        An asynchronous copy straight from it does not promise that, and cuMemcpyBatchAsync, which does, reads late.
        """
        address, host, size = dst.byte_offset, array.ctypes.data, array.nbytes
        if size > _SHARED_FROM:
            self._share(_Lane.upload, dst, array, stream)
        elif size > _WORTH_A_WAIT and not self._is_busy(stream)[0]:
            driver.call("cuMemcpyHtoDAsync", address, host, size, stream)
            driver.call("cuStreamSynchronize", stream)
        else:
            (self._tiny if size <= self._tiny.piece_bytes else self._small).upload(address, host, size, stream)

    def download(self, array: Array, src: Storage, stream: Any) -> None:
        """The array is complete once the stream has been waited for."""
        if array.nbytes > _SHARED_FROM:
            self._share(_Lane.download, src, array, stream)
        else:
            driver.call("cuMemcpyDtoHAsync", array.ctypes.data, src.byte_offset, array.nbytes, stream)

    def _share(
        self, move: Callable[[_Lane, int, int, int, Any], None], storage: Storage, array: Array, stream: Any
    ) -> None:
        part = -(-array.nbytes // (_LANES * 4096)) * 4096

        # This holds both buffers, as a helper may go on after Ctrl-C has ended the call.
        def run(lane: int) -> None:
            start = lane * part
            size = min(part, array.nbytes - start)
            with self._device.current():
                move(self._lanes[lane], storage.byte_offset + start, array.ctypes.data + start, size, stream)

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
