"""Device buffers, and the base of the op families."""

from typing import Any, final

from xnpy.backends.cuda.stream import Stream
from xnpy.core.backend import Backend
from xnpy.core.dtypes import DType
from xnpy.core.storage import Storage


class Allocation:
    """Frees its memory, in stream order, when the last storage that views it goes."""

    __slots__ = ("address", "is_shared", "size", "stream")

    def __init__(self, stream: Stream, address: int, size: int) -> None:
        self.stream, self.address, self.size, self.is_shared = stream, address, size, False

    def __del__(self) -> None:
        self.stream.free(self.address, self.size, self.is_shared)

    def __reduce__(self) -> str:
        # A copy would free the memory twice, and an address means nothing in another process.
        raise TypeError("a storage cannot be copied or pickled; use its tensor")


class Loan:
    """Another library's memory, which goes back when the kernels that use it have run."""

    def __init__(self, stream: Stream, keeper: object) -> None:
        self.stream, self.keeper, self.is_shared = stream, keeper, False

    def __del__(self) -> None:
        self.stream.give_back(self.keeper, self.is_shared)


@final
class CudaStorage(Storage):
    """Device memory, whose address is `byte_offset`."""

    __slots__ = ("_keeper",)

    def __init__(
        self, owner: Backend[Any], dtype: DType, length: int, address: int, keeper: Allocation | Loan | None
    ) -> None:
        self.owner, self.dtype, self.length = owner, dtype, length
        self.space, self.byte_offset, self.readonly = "cuda", address, False
        self._keeper = keeper


class CudaOps(Backend[CudaStorage]):
    """What each family of ops can count on."""

    _stream: Stream
