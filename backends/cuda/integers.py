"""Ids, starts and lengths, as the kernels' `Integers`."""

from typing import Final

from xnpy.backends.cuda.arguments import Slots, Struct
from xnpy.backends.cuda.memory import CudaOps, CudaStorage
from xnpy.backends.integers import as_int64
from xnpy.core.dtypes import int32, int64

_INTEGERS: Final = Struct("integers.cuh", "Integers")
NO_INTEGERS: Final = 0, False


def readable(backend: CudaOps, integers: CudaStorage | None, count: int) -> CudaStorage | None:
    """In one of the two dtypes that kernels take."""
    return integers if integers is None or integers.dtype is int32 else as_int64(backend, integers, count)


def integers_at(storage: CudaStorage | None) -> Slots:
    """For a storage that is `readable`, and that the caller keeps until the launch."""
    return _INTEGERS.of(start=storage.byte_offset, are_wide=storage.dtype is int64) if storage else NO_INTEGERS
