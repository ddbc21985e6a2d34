"""Transfers. A large one goes through pinned buffers, and a few threads share the host's copy, its slow half."""

import ctypes
import threading
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from typing import Any, Final

from xnpy.backends.cuda import driver
from xnpy.backends.cuda.device import Device
from xnpy.backends.cuda.events import NO_TIMING
from xnpy.backends.cuda.order import LEGACY_STREAM
from xnpy.core.dtypes import Array
from xnpy.core.storage import Storage

_PIECE_BYTES: Final = 2 << 20
_LANES: Final = 4
_SHARED_FROM: Final = 4 << 20
"""Up to here the driver's own pinned staging is quicker."""


class _Lane:
    """Two buffers that are used in turn, so that the host's copy of one piece overlaps the GPU's of another."""

    def __init__(self) -> None:
        self._buffers: list[tuple[int, Any]] = []
        self._lock = threading.Lock()

    def _buffer(self, start: int) -> tuple[int, Any]:
        """The buffer for the piece at `start`, once the GPU is done with it, and the event that marks its next use."""
        while len(self._buffers) < 2:
            address = int(driver.call("cuMemHostAlloc", _PIECE_BYTES, 0))
            self._buffers.append((address, driver.call("cuEventCreate", NO_TIMING)))
        buffer, used = self._buffers[start // _PIECE_BYTES % 2]
        driver.call("cuEventSynchronize", used)
        return buffer, used

    def upload(self, device: int, host: int, total: int, stream: Any) -> None:
        with self._lock:
            for start in range(0, total, _PIECE_BYTES):
                (buffer, used), size = self._buffer(start), min(_PIECE_BYTES, total - start)
                ctypes.memmove(buffer, host + start, size)
                driver.call("cuMemcpyHtoDAsync", device + start, buffer, size, stream)
                driver.call("cuEventRecord", used, stream)

    def download(self, device: int, host: int, total: int, stream: Any) -> None:
        with self._lock:
            for start in range(0, total + _PIECE_BYTES, _PIECE_BYTES):
                if start < total:
                    (buffer, used), size = self._buffer(start), min(_PIECE_BYTES, total - start)
                    try:
                        driver.call("cuMemcpyDtoHAsync", buffer, device + start, size, stream)
                    finally:
                        # Also after Ctrl-C, or this copy could land on the data of the next transfer.
                        driver.call("cuEventRecord", used, stream)
                if start:
                    earlier = start - _PIECE_BYTES
                    ctypes.memmove(host + earlier, self._buffer(earlier)[0], min(_PIECE_BYTES, total - earlier))


class Staging:
    """One for each device. Its methods need the context."""

    def __init__(self, device: Device) -> None:
        api = driver.module("bindings.driver")
        self._device, self._helpers = device, ThreadPoolExecutor(_LANES - 1, "xnpy-transfer")
        self._lanes, self._pointer = [_Lane() for _ in range(_LANES)], api.CUdeviceptr
        self._read_at_once = api.CUmemcpyAttributes()
        self._read_at_once.srcAccessOrder = api.CUmemcpySrcAccessOrder.CU_MEMCPY_SRC_ACCESS_ORDER_DURING_API_CALL

    def upload(self, dst: Storage, array: Array, stream: Any) -> None:
        """The array is free again on return, which a plain asynchronous copy does not promise."""
        if array.nbytes > _SHARED_FROM:
            self._share(_Lane.upload, dst, array, stream)
        elif self._device.driver_version >= 12080 and int(stream) != LEGACY_STREAM:
            copies = [self._pointer(dst.byte_offset)], [self._pointer(array.ctypes.data)], [array.nbytes], 1
            driver.call("cuMemcpyBatchAsync", *copies, [self._read_at_once], [0], 1, stream)
        else:
            driver.call("cuMemcpyHtoDAsync", dst.byte_offset, array.ctypes.data, array.nbytes, stream)
            driver.call("cuStreamSynchronize", stream)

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
