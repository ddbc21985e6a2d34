"""Moving a tensor between a file and its device a window at a time, so that the host never holds a second copy."""

import math
from collections.abc import Iterator
from typing import Any, Final, Generic

import numpy as np

from xnpy.core import diversion
from xnpy.core.backend import Backend
from xnpy.core.dtypes import Array, DType, bool_
from xnpy.core.layout import dense
from xnpy.core.storage import S, Storage
from xnpy.tensor import Tensor
from xnpy.tensor.dlpack import CPU
from xnpy.tensor.manipulation import contiguous
from xnpy.tensor.tensor import allocate, wrap
from xnpy.weights import overflow
from xnpy.weights.entries import Entry

_WINDOW_BYTES: Final = 4 << 20
_CACHED_WINDOW_BYTES: Final = 512 << 10
"""A window that is read, checked and converted while it stays in the processor's cache."""
_WORTH_SHARING: Final = 1 << 14
"""Fewer elements are copied sooner than they are shared with NumPy."""


class TensorReader(Generic[S]):
    """Reads entries onto a backend. With `dtype`, it converts the floats."""

    def __init__(self, backend: Backend[S], dtype: DType | None) -> None:
        self._backend, self._dtype = backend, dtype
        is_gpu = backend.dlpack_device not in (None, (CPU, 0))
        self._window = np.empty(_WINDOW_BYTES if is_gpu else _CACHED_WINDOW_BYTES, np.uint8)
        # A capture has to record an upload, and would not see a read straight into a tensor's memory.
        self._reads_in_place = backend.dlpack_device == (CPU, 0) and not diversion.this_thread.handler

    def read(self, name: str, entry: Entry) -> Tensor[S]:
        wanted = self._dtype if self._dtype and entry.dtype.is_float else entry.dtype
        result = allocate(self._backend, wanted, entry.layout)
        # Bool needs an upload, which turns every true byte into 1.
        if self._reads_in_place and wanted is entry.dtype and wanted is not bool_:
            entry.source.read_into(entry.offset, _bytes_of(result.storage))
        else:
            self._read_in_windows(name, entry, result.storage)
        return result

    def _read_in_windows(self, name: str, entry: Entry, result: S) -> None:
        backend, stored, wanted = self._backend, entry.dtype, result.dtype
        step = self._window.size // stored.itemsize
        unconverted = None if wanted is stored else backend.alloc_uninit(stored, count=min(step, result.length))
        window = _bytes_of(unconverted) if unconverted and self._reads_in_place else self._window
        for start in range(0, result.length, step):
            count = min(step, result.length - start)
            part, data = backend.slice(result, offset=start, count=count), window[: count * stored.itemsize]
            entry.source.read_into(entry.offset + start * stored.itemsize, data)
            if window is self._window:
                backend.upload(unconverted or part, data.view(stored.numpy))
            if unconverted is not None:
                overflow.refuse(name, entry, data, wanted)
                backend.to_dtype(part, unconverted, count=count)
                if self._reads_in_place:
                    # The next read overwrites what a queued conversion has yet to see.
                    backend.synchronize()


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
