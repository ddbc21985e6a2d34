"""Moving tensors between a file and their device a window at a time, so that the host never holds a second copy."""

import collections
import contextlib
import math
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor, wait
from typing import Any, Final, Generic

import numpy as np

from xnpy.core.backend import Backend
from xnpy.core.dlpack_codes import HOST
from xnpy.core.dtypes import FLOATS, Array, DType, bool_
from xnpy.core.graph.current import current_tracer
from xnpy.core.layout import dense
from xnpy.core.rules.scaled import SCALE_NAMES
from xnpy.core.storage import S, Storage
from xnpy.tensor import Tensor
from xnpy.tensor.manipulation import contiguous
from xnpy.tensor.tensor import allocate, wrap
from xnpy.weights import overflow
from xnpy.weights.entries import Entry
from xnpy.weights.source import READERS

_WINDOW_BYTES, _GPU_WINDOW_BYTES = 4 << 20, 2 << 20
_CACHED_WINDOW_BYTES: Final = 512 << 10
"""A window that is read, checked and converted while it stays in the processor's cache."""
_WORTH_SHARING: Final = 1 << 14
"""Fewer elements are copied sooner than they are shared with NumPy."""
_SMALL_BYTES: Final = 32 << 10
"""A tensor up to this size costs less to copy than to allocate and upload, so several share an allocation."""
_ALIGNMENT: Final = 64
"""A cache line. Converted from float64 to a half type it is 16 bytes, which a GPU's widest loads need."""


class _Batch:
    """The bytes of small tensors of one dtype, each at an aligned start."""

    def __init__(self) -> None:
        self.data, self.names, self.entries, self.starts = bytearray(), list[str](), list[Entry](), list[int]()

    def add(self, name: str, entry: Entry) -> int:
        """Read one more, and give the bytes so far."""
        self.names.append(name)
        self.entries.append(entry)
        self.starts.append(len(self.data))
        size = entry.end - entry.offset
        self.data += entry.source.read(entry.offset, size).ljust(size + -size % _ALIGNMENT, b"\0")
        return len(self.data)


class TensorReader(Generic[S]):
    """Reads entries onto a backend. With `dtype`, it converts the floats."""

    def __init__(self, backend: Backend[S], dtype: DType | None) -> None:
        self._backend, self._dtype = backend, dtype
        is_gpu = backend.dlpack_device not in (None, HOST)
        shape = (READERS + 1, _GPU_WINDOW_BYTES) if is_gpu and READERS > 1 else (1, _CACHED_WINDOW_BYTES)
        self._windows, self._readers = list(np.empty(shape, np.uint8)), ThreadPoolExecutor(READERS, "xnpy-read")
        # A capture has to record an upload, and would not see a read straight into a tensor's memory.
        self._reads_in_place = backend.dlpack_device == HOST and not current_tracer()

    def read(self, entries: Iterable[tuple[str, Entry]]) -> Iterator[tuple[str, Tensor[S]]]:
        """The tensors, in any order."""
        waiting = collections.defaultdict[tuple[DType, DType], _Batch](_Batch)
        for name, entry in entries:
            stored = wanted = entry.dtype
            if self._dtype and stored in FLOATS and name.rpartition(".")[2] not in SCALE_NAMES:
                wanted = self._dtype
            if entry.end - entry.offset > _SMALL_BYTES:
                yield name, self._read_large(name, entry, wanted)
            elif waiting[stored, wanted].add(name, entry) > _CACHED_WINDOW_BYTES - _SMALL_BYTES:
                yield from self._upload(waiting.pop((stored, wanted)), stored, wanted)
        for (stored, wanted), batch in waiting.items():
            yield from self._upload(batch, stored, wanted)

    def _upload(self, batch: _Batch, stored: DType, wanted: DType) -> Iterator[tuple[str, Tensor[S]]]:
        backend, data = self._backend, np.frombuffer(batch.data, np.uint8)
        whole = backend.from_numpy(data.view(stored.numpy))
        if wanted is not stored:
            if overflow.first_too_large(data, stored, wanted) is not None:
                for name, entry, start in zip(batch.names, batch.entries, batch.starts, strict=True):
                    overflow.refuse(name, entry, data[start : start + entry.end - entry.offset], wanted)
            unconverted, whole = whole, backend.alloc_uninit(wanted, count=whole.length)
            backend.to_dtype(whole, unconverted, count=whole.length)
        part, itemsize = backend.slice, stored.itemsize
        for name, entry, start in zip(batch.names, batch.entries, batch.starts, strict=True):
            yield name, wrap(part(whole, offset=start // itemsize, count=entry.layout.size), entry.layout)

    def _read_large(self, name: str, entry: Entry, wanted: DType) -> Tensor[S]:
        result = allocate(self._backend, wanted, entry.layout)
        # Bool needs an upload, which turns every true byte into 1.
        if self._reads_in_place and wanted is entry.dtype and wanted is not bool_:
            entry.source.read_into(entry.offset, _bytes_of(result.storage))
        else:
            self._read_in_windows(name, entry, result.storage)
        return result

    def _read_in_windows(self, name: str, entry: Entry, result: S) -> None:
        backend, stored, wanted = self._backend, entry.dtype, result.dtype
        step = self._windows[0].size // stored.itemsize
        unconverted = None if wanted is stored else backend.alloc_uninit(stored, count=min(step, result.length))
        windows = [_bytes_of(unconverted)] if unconverted and self._reads_in_place else self._windows
        for i, data in enumerate(self._pieces(entry, windows)):
            count = data.size // stored.itemsize
            part = backend.slice(result, offset=i * step, count=count)
            if windows is self._windows:
                backend.upload(unconverted or part, data.view(stored.numpy))
            if unconverted is not None:
                overflow.refuse(name, entry, data, wanted)
                backend.to_dtype(part, unconverted, count=count)
                if self._reads_in_place:
                    # The next read overwrites what a queued conversion has yet to see.
                    backend.synchronize()

    def _pieces(self, entry: Entry, windows: list[Array]) -> Iterator[Array]:
        """The entry's bytes, in each of the windows in turn. Threads read ahead into those that are not in use."""

        def read(i: int) -> Array:
            data = windows[i % len(windows)][: entry.end - starts[i]]
            entry.source.read_into(starts[i], data)
            return data

        starts, ahead = range(entry.offset, entry.end, windows[0].size), dict[int, Future[Array]]()
        try:
            for i in range(len(starts)):
                # Once the main thread has ended, Python starts no more work on others.
                with contextlib.suppress(RuntimeError):
                    for later in range(i + 1, min(i + len(windows), len(starts))):
                        ahead[later] = ahead.get(later) or self._readers.submit(read, later)
                yield ahead.pop(i).result() if i in ahead else read(i)
        finally:
            if ahead:
                wait(ahead.values())


def _bytes_of(storage: Storage) -> Array:
    """A view of a storage in host memory."""
    return np.asarray(wrap(storage, dense((storage.length,)))).view(np.uint8)


def host_windows(x: Tensor[Any]) -> Iterator[Array]:
    """The bytes of x in row-major order, as arrays that may share its memory."""
    room = _WINDOW_BYTES // x.dtype.itemsize
    if x.size <= _WORTH_SHARING:
        yield x.numpy().reshape(-1).view(np.uint8)
    elif x.size <= room:
        yield np.asarray(contiguous(x)).reshape(-1).view(np.uint8)
    elif rows := room // math.prod(x.shape[1:]):
        for start in range(0, x.shape[0], rows):
            yield from host_windows(x[start : start + rows])
    else:
        for row in x:
            yield from host_windows(row)
