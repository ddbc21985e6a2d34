"""Allocation, transfer, fill, copy and casts."""

import numpy as np
from typing_extensions import override

from xnpy.backends.bits import NAMES, WORDS
from xnpy.backends.cuda.elementwise import map_dense
from xnpy.backends.cuda.memory import CudaOps, CudaStorage
from xnpy.core.dtypes import Array, DType, Scalar
from xnpy.core.scalars import bit_pattern


class StorageOps(CudaOps):
    @override
    def alloc_uninit(self, dtype: DType, /, *, count: int) -> CudaStorage:
        if not count:
            return CudaStorage(self, dtype, 0, 0, None)
        # Kernels may read the whole aligned 16 bytes around an element.
        stream, size = self._stream, count * dtype.itemsize + 15 & -16
        if (rounded := 1 << (size - 1 | 511).bit_length()) in stream.spares:
            size = rounded
        hold = stream.allocate(size)
        return CudaStorage(self, dtype, count, hold.memory[0], hold)

    @override
    def slice(self, storage: CudaStorage, /, *, offset: int, count: int) -> CudaStorage:
        return CudaStorage(
            self, storage.dtype, count, storage.byte_offset + offset * storage.dtype.itemsize, storage._keeper
        )

    @override
    def upload(self, dst: CudaStorage, array: Array, /) -> None:
        stream = self._stream
        with stream.device.current():
            stream.staging.upload(dst, array, stream.ready())

    @override
    def to_numpy(self, src: CudaStorage, /) -> Array:
        stream, array = self._stream, np.empty(src.length, src.dtype.numpy)
        with stream.device.current():
            if src.length:
                stream.staging.download(array, src, stream.ready())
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
