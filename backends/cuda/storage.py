"""Allocation, transfer, fill, copy and casts."""

from typing import Final

import numpy as np
from typing_extensions import override

from xnpy.backends.bits import NAMES, WORDS
from xnpy.backends.cuda.elementwise import map_dense
from xnpy.backends.cuda.memory import Allocation, CudaOps, CudaStorage
from xnpy.core.dtypes import Array, DType, Scalar
from xnpy.core.scalars import bit_pattern

_SMALL_UPLOAD: Final = 1 << 16


class StorageOps(CudaOps):
    @override
    def alloc_uninit(self, dtype: DType, /, *, count: int) -> CudaStorage:
        if not count:
            return CudaStorage(self, dtype, 0, 0, None)
        # Kernels may read the whole aligned 16 bytes around an element.
        address = self._stream.allocate(count * dtype.itemsize + 15 & -16)
        return CudaStorage(self, dtype, count, address, Allocation(self._stream, address))

    @override
    def slice(self, storage: CudaStorage, /, *, offset: int, count: int) -> CudaStorage:
        return CudaStorage(
            self, storage.dtype, count, storage.byte_offset + offset * storage.dtype.itemsize, storage.keeper
        )

    @override
    def upload(self, dst: CudaStorage, array: Array, /) -> None:
        # The driver is done with pageable memory when the call returns, but the caller's array could be pinned.
        stream, small = self._stream, array.nbytes <= _SMALL_UPLOAD
        source = array.copy() if small else array
        stream.device.call("cuMemcpyHtoDAsync", dst.byte_offset, source.ctypes.data, array.nbytes, stream.handle)
        if not small:
            stream.device.call("cuStreamSynchronize", stream.handle)

    @override
    def to_numpy(self, src: CudaStorage, /) -> Array:
        stream, array = self._stream, np.empty(src.length, src.dtype.numpy)
        if src.length:
            stream.device.call("cuMemcpyDtoHAsync", array.ctypes.data, src.byte_offset, array.nbytes, stream.handle)
        stream.synchronize()
        return array

    @override
    def fill(self, dst: CudaStorage, /, *, value: Scalar, count: int) -> None:
        word = WORDS[dst.dtype]
        map_dense(self._stream, ("fill", word, word), count, dst, dst, dst, bit_pattern(value, dst.dtype))

    @override
    def copy(self, dst: CudaStorage, src: CudaStorage, /, *, count: int) -> None:
        map_dense(self._stream, ("copy", WORDS[dst.dtype], WORDS[dst.dtype]), count, dst, src, src)

    @override
    def to_dtype(self, dst: CudaStorage, src: CudaStorage, /, *, count: int) -> None:
        if dst.dtype is src.dtype:
            self.copy(dst, src, count=count)
        else:
            map_dense(self._stream, ("copy", NAMES[dst.dtype], NAMES[src.dtype]), count, dst, src, src)
