"""The tuned CPU backend: vectorised kernels on a small thread pool, and BLAS for large products."""

from collections.abc import Callable
from typing import Self, final

from typing_extensions import override

from xnpy.backends import settings
from xnpy.backends.cpu import tape, targets, threads
from xnpy.backends.cpu.assembly import AssemblyOps
from xnpy.backends.cpu.attention import AttentionOps
from xnpy.backends.cpu.convolution import ConvolutionOps
from xnpy.backends.cpu.copies import CopyOps
from xnpy.backends.cpu.elementwise import ElementwiseOps
from xnpy.backends.cpu.experts import ExpertOps
from xnpy.backends.cpu.fused import FusedOps
from xnpy.backends.cpu.gemm import GemmOps
from xnpy.backends.cpu.indexing import IndexingOps
from xnpy.backends.cpu.memory import CpuStorage, cache
from xnpy.backends.cpu.norms import NormOps
from xnpy.backends.cpu.programs import ProgramOps
from xnpy.backends.cpu.quantized import QuantizedOps
from xnpy.backends.cpu.random import RandomOps
from xnpy.backends.cpu.reductions import ReductionOps
from xnpy.backends.cpu.resampling import ResamplingOps
from xnpy.backends.cpu.rope import RopeOps
from xnpy.backends.cpu.sampling import SamplingOps
from xnpy.backends.cpu.scaled import ScaledOps
from xnpy.backends.cpu.searching import SearchOps
from xnpy.backends.cpu.selection import selected
from xnpy.backends.cpu.storage import StorageOps
from xnpy.core.dtypes import ALL
from xnpy.core.formats import QUANT_FORMATS
from xnpy.core.kinds import UNARY_KINDS
from xnpy.core.memory import MemoryStats
from xnpy.core.programs.program import STEP_KINDS
from xnpy.core.scalars import as_int, as_size

__all__ = ["CpuBackend", "CpuStorage"]


@final
class CpuBackend(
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
    SearchOps,
    SamplingOps,
    ConvolutionOps,
    ResamplingOps,
    FusedOps,
    ProgramOps,
):
    """Host memory. Every op has finished when its call returns."""

    dtypes = ALL
    unary_kinds = frozenset(UNARY_KINDS)
    step_kinds = frozenset(STEP_KINDS)
    quantized_formats = frozenset(QUANT_FORMATS)

    def __init__(self) -> None:
        settings.check("XNPY_CACHE_LIMIT_MB")
        selected()

    @property
    @override
    def name(self) -> str:
        return "cpu"

    @property
    @override
    def description(self) -> str:
        target, reason = selected()
        return f"{target.cpu} ({reason}), {targets.vectors(target)}, {self.threads} thread{'s' * (self.threads > 1)}"

    @override
    def synchronize(self) -> None:
        """Nothing is ever queued."""

    @override
    def capture(self, work: Callable[[Self], None], /) -> Callable[[], None]:
        # A subclass's own code would be missing from the tape.
        return tape.capture(lambda: work(self)) if type(self) is CpuBackend else super().capture(work)

    @property
    def threads(self) -> int:
        """How many threads an op may use, the caller included. All instances share them."""
        return threads.pool.size

    @threads.setter
    def threads(self, count: int) -> None:
        threads.pool.size = as_int("CpuBackend", "threads", count, 1, threads.MOST_THREADS)

    @property
    def cache_limit(self) -> int:
        """How many bytes of freed memory are kept for reuse. All instances share them."""
        return cache.limit

    @cache_limit.setter
    def cache_limit(self, size: int) -> None:
        cache.limit = as_size("CpuBackend", "cache_limit", size)

    @override
    def memory_stats(self) -> MemoryStats:
        with cache.lock:
            cache.settle()
            return MemoryStats(live=cache.reserved - cache.cached, reserved=cache.reserved, peak=cache.peak)

    @override
    def release_memory(self) -> None:
        cache.shrink(0)
