"""The CUDA backend: kernels compiled by NVRTC, launched through the driver API, with cuBLAS for products."""

import copy
from collections.abc import Callable
from typing import Any, Self, final

from typing_extensions import override

from xnpy.backends import settings
from xnpy.backends.cuda import availability, graphs
from xnpy.backends.cuda.assembly import AssemblyOps
from xnpy.backends.cuda.attention import AttentionOps
from xnpy.backends.cuda.copies import CopyOps
from xnpy.backends.cuda.cudnn import ConvAlgorithm
from xnpy.backends.cuda.custom import CudaKernel, Reads, Writes
from xnpy.backends.cuda.device import open_device
from xnpy.backends.cuda.elementwise import ElementwiseOps
from xnpy.backends.cuda.events import Event
from xnpy.backends.cuda.experts import ExpertOps
from xnpy.backends.cuda.fused import FusedOps
from xnpy.backends.cuda.gemm import GemmOps
from xnpy.backends.cuda.indexing import IndexingOps
from xnpy.backends.cuda.memory import CudaStorage
from xnpy.backends.cuda.norms import NormOps
from xnpy.backends.cuda.products import ProductOps
from xnpy.backends.cuda.programs import ProgramOps
from xnpy.backends.cuda.quantized import QuantizedOps
from xnpy.backends.cuda.random import RandomOps
from xnpy.backends.cuda.reductions import ReductionOps
from xnpy.backends.cuda.resampling import ResamplingOps
from xnpy.backends.cuda.rope import RopeOps
from xnpy.backends.cuda.sampling import SamplingOps
from xnpy.backends.cuda.scaled import ScaledOps
from xnpy.backends.cuda.scans import ScanOps
from xnpy.backends.cuda.searching import SearchOps
from xnpy.backends.cuda.sharing import SharingOps
from xnpy.backends.cuda.sorting import SortingOps
from xnpy.backends.cuda.storage import StorageOps
from xnpy.backends.cuda.stream import stream_for
from xnpy.backends.cuda.timing import time_launches
from xnpy.core.dtypes import ALL
from xnpy.core.errors import XnpyError
from xnpy.core.formats import QUANT_FORMATS
from xnpy.core.kinds import UNARY_KINDS
from xnpy.core.memory import MemoryStats
from xnpy.core.programs.program import STEP_KINDS
from xnpy.core.scalars import as_size

__all__ = ["ConvAlgorithm", "CudaBackend", "CudaKernel", "CudaStorage", "Event", "Reads", "Writes"]


def _stream_handle(stream: Any) -> int:
    if hasattr(stream, "__cuda_stream__"):
        return int(stream.__cuda_stream__()[1])
    return as_size("CudaBackend", "stream", getattr(stream, "cuda_stream", getattr(stream, "ptr", stream)))


@final
class CudaBackend(
    SharingOps,
    StorageOps,
    RandomOps,
    ElementwiseOps,
    CopyOps,
    AssemblyOps,
    IndexingOps,
    GemmOps,
    ScaledOps,
    QuantizedOps,
    ExpertOps,
    NormOps,
    RopeOps,
    AttentionOps,
    ReductionOps,
    ScanOps,
    SortingOps,
    SearchOps,
    SamplingOps,
    ProductOps,
    ResamplingOps,
    FusedOps,
    ProgramOps,
):
    """One NVIDIA GPU. Ops are queued on a stream that all instances for the device share, unless one is given its own.

    `stream` is a CUstream as an int, which must outlive the backend's tensors, or a stream object of PyTorch, CuPy or
    another library with `__cuda_stream__`, which is kept alive.
    """

    dtypes = ALL
    unary_kinds = frozenset(UNARY_KINDS)
    step_kinds = frozenset(STEP_KINDS)
    quantized_formats = frozenset(QUANT_FORMATS)

    def __init__(self, ordinal: int = 0, *, stream: object = None) -> None:
        settings.check("XNPY_CACHE_LIMIT_MB", "XNPY_CUDNN")
        handle = None if stream is None else _stream_handle(stream)
        self._stream = stream_for(open_device(as_size("CudaBackend", "ordinal", ordinal)), handle, stream)

    @property
    @override
    def name(self) -> str:
        return self._stream.device.name

    @property
    @override
    def description(self) -> str:
        return self._stream.device.description

    @classmethod
    @override
    def is_available(cls) -> bool:
        try:
            return availability.has_usable_gpu()
        except XnpyError:
            return False

    @override
    def synchronize(self) -> None:
        self._stream.synchronize()

    @override
    def capture(self, work: Callable[[Self], None], /) -> Callable[[], None]:
        # A subclass's own code could be missing from the graph.
        return graphs.capture(self, work) if type(self) is CudaBackend else super().capture(work)

    @override
    def with_settings_frozen(self) -> Self:
        return copy.copy(self) if type(self) is CudaBackend else self

    @property
    def stream(self) -> int:
        """The CUstream that ops are queued on."""
        self._stream.may_be_captured = self._stream.knows_context
        return self.dlpack_stream

    def record_event(self, *, timing: bool = False) -> Event:
        """An event after the work queued so far."""
        return self._stream.record(timing=timing)

    def _time_launches(self, work: Callable[[], object]) -> Callable[[], float]:
        """For `xnpy.profile`."""
        return time_launches(self._stream, work)

    def wait_event(self, event: Event | int) -> None:
        """Make later ops wait on the GPU for an event, which may be another library's CUevent."""
        handle = event.handle if isinstance(event, Event) else as_size("wait_event", "event", event)
        self._stream.device.call("cuStreamWaitEvent", self._stream.ready(), handle, 0)
        # An event from a capture draws the stream into that graph.
        self._stream.refuse_capture()

    @property
    def cache_limit(self) -> int:
        """How many bytes of freed memory the device's pool keeps past a wait."""
        return self._stream.pool.cache_limit

    @cache_limit.setter
    def cache_limit(self, size: int) -> None:
        self._stream.pool.cache_limit = as_size("CudaBackend", "cache_limit", size)

    @override
    def memory_stats(self) -> MemoryStats:
        self._stream.settle_fully(self.cache_limit)
        return self._stream.pool.stats()

    @override
    def release_memory(self) -> None:
        self._stream.settle_fully(0)
