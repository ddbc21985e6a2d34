"""The memory that ops allocate for themselves while a backend captures them."""

from xnpy.core.dtypes import Array, DType
from xnpy.core.graph.interceptor import Interceptor
from xnpy.core.hooks import Call
from xnpy.core.lifetime import WeakMap
from xnpy.core.storage import AnyBackend, Storage


class Scratch(Interceptor):
    """A hook that keeps each buffer, as the backend has noted its address, and reuses it once an op has dropped it."""

    def __init__(self, backend: AnyBackend, buffers: list[Storage]) -> None:
        """`buffers` may be shared with schedules that never run at the same time."""
        super().__init__()
        self._backend, self._buffers = backend, buffers
        self._buffer_of = WeakMap[Storage, Storage]()

    def constant(self, backend: AnyBackend, array: Array) -> Storage:
        storage: Storage = self._backend.from_numpy(array)
        return storage

    def allocate(self, backend: AnyBackend, dtype: DType, count: int) -> Storage:
        in_use = set(self._buffer_of.values())
        free = [each for each in self._buffers if each.dtype is dtype and each not in in_use]
        # A buffer is longer than its views, so that `slice` never returns the buffer itself.
        buffer = min((each for each in free if each.length > count), key=len, default=None)
        if buffer is None:
            # It is half as large again as any free one, so that growing requests do not each leave a buffer behind.
            length = max([count + 1, *(each.length * 3 // 2 for each in free)])
            self._buffers.append(buffer := self._backend.alloc_uninit(dtype, count=length))
        view: Storage = backend.slice(buffer, offset=0, count=count)
        self._buffer_of[view] = buffer
        return view

    def sliced(self, storage: Storage, view: Storage, offset: int) -> None:
        if buffer := self._buffer_of.get(storage):
            self._buffer_of[view] = buffer

    def compute(self, call: Call) -> None:
        call.run()
