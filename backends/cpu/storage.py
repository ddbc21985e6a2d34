"""Allocation, transfer, fill, copy and casts."""

import ctypes

from typing_extensions import override

from xnpy.backends.bits import NAMES, WORDS
from xnpy.backends.cpu.elementwise import dense_kernel
from xnpy.backends.cpu.launch import kernel
from xnpy.backends.cpu.memory import CpuStorage, cache
from xnpy.core.backend import Backend
from xnpy.core.dlpack_codes import HOST
from xnpy.core.dtypes import Array, DType, Scalar
from xnpy.core.scalars import bit_pattern


class StorageOps(Backend[CpuStorage]):
    @override
    def alloc_uninit(self, dtype: DType, /, *, count: int) -> CpuStorage:
        address, lease = cache.take(count * dtype.itemsize)
        return CpuStorage(self, dtype, count, address, lease)

    @override
    def slice(self, storage: CpuStorage, /, *, offset: int, count: int) -> CpuStorage:
        return CpuStorage(
            self, storage.dtype, count, storage.byte_offset + offset * storage.dtype.itemsize, storage._keeper
        )

    @property
    @override
    def dlpack_device(self) -> tuple[int, int]:
        return HOST

    @override
    def lend(self, storage: CpuStorage, /, *, stream: int | None) -> int:
        return storage.byte_offset

    @override
    def borrow(self, dtype: DType, /, *, address: int, count: int, keeper: object, stream: int | None) -> CpuStorage:
        # An empty array may have no address, which NumPy would not view.
        return CpuStorage(self, dtype, count, address, keeper) if count else self.alloc_uninit(dtype, count=0)

    @override
    def upload(self, dst: CpuStorage, array: Array, /) -> None:
        ctypes.memmove(dst.byte_offset, array.ctypes.data, array.nbytes)

    @override
    def to_numpy(self, src: CpuStorage, /) -> Array:
        return src.array.copy()

    @override
    def fill(self, dst: CpuStorage, /, *, value: Scalar, count: int) -> None:
        fill = kernel("elementwise.fill", dtype=WORDS[dst.dtype])
        fill.run(count, fill.cycles, dst=dst.byte_offset, bits=bit_pattern(value, dst.dtype))

    @override
    def copy(self, dst: CpuStorage, src: CpuStorage, /, *, count: int) -> None:
        copy = dense_kernel("copy", WORDS[dst.dtype], WORDS[dst.dtype])
        copy.run(count, copy.cycles, dst=dst.byte_offset, lhs=src.byte_offset, rhs=0, first=0, second=0)

    @override
    def to_dtype(self, dst: CpuStorage, src: CpuStorage, /, *, count: int) -> None:
        if dst.dtype is src.dtype:
            self.copy(dst, src, count=count)
            return
        cast = dense_kernel("copy", NAMES[dst.dtype], NAMES[src.dtype])
        cast.run(count, cast.cycles, dst=dst.byte_offset, lhs=src.byte_offset, rhs=0, first=0, second=0)
