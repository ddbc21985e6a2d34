"""Device buffers, and the base of the op families."""

from typing import Any, final

from xnpy.backends.cuda.allocator import Hold
from xnpy.backends.cuda.stream import Stream
from xnpy.core.backend import Backend
from xnpy.core.dtypes import DType
from xnpy.core.storage import Storage


@final
class CudaStorage(Storage):
    """Device memory, whose address is `byte_offset`."""

    __slots__ = ("_keeper",)

    def __init__(self, owner: Backend[Any], dtype: DType, length: int, address: int, keeper: Hold | None) -> None:
        self.owner, self.dtype, self.length = owner, dtype, length
        self.space, self.byte_offset, self.readonly = "cuda", address, False
        self._keeper, self._accounted_at, self._is_pending = keeper, 0, False


class CudaOps(Backend[CudaStorage]):
    """The base of each family of ops. `CudaBackend` joins the families and sets the stream."""

    _stream: Stream
