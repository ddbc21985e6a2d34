"""The CUDA backend: kernels compiled by NVRTC, launched through the driver API, with cuBLAS for products."""

from typing import final

from typing_extensions import override

from xnpy.backends.cuda import driver
from xnpy.backends.cuda.attention import AttentionOps
from xnpy.backends.cuda.convolution import ConvolutionOps
from xnpy.backends.cuda.copies import CopyOps
from xnpy.backends.cuda.cudnn import ConvAlgorithm
from xnpy.backends.cuda.device import open_device
from xnpy.backends.cuda.elementwise import ElementwiseOps
from xnpy.backends.cuda.gemm import GemmOps
from xnpy.backends.cuda.indexing import IndexingOps
from xnpy.backends.cuda.memory import CudaStorage
from xnpy.backends.cuda.norms import NormOps
from xnpy.backends.cuda.quantized import QuantizedOps
from xnpy.backends.cuda.random import RandomOps
from xnpy.backends.cuda.reductions import ReductionOps
from xnpy.backends.cuda.resampling import ResamplingOps
from xnpy.backends.cuda.rope import RopeOps
from xnpy.backends.cuda.storage import StorageOps
from xnpy.backends.cuda.stream import shared_stream
from xnpy.core.dtypes import ALL
from xnpy.core.errors import XnpyError
from xnpy.core.kinds import QUANT_FORMATS, UNARY_KINDS
from xnpy.core.scalars import as_size

__all__ = ["ConvAlgorithm", "CudaBackend", "CudaStorage"]


@final
class CudaBackend(
    StorageOps,
    RandomOps,
    ElementwiseOps,
    CopyOps,
    IndexingOps,
    GemmOps,
    QuantizedOps,
    NormOps,
    RopeOps,
    AttentionOps,
    ReductionOps,
    ConvolutionOps,
    ResamplingOps,
):
    """One NVIDIA GPU. Ops are queued on a stream that all instances for the device share."""

    dtypes = ALL
    unary_kinds = frozenset(UNARY_KINDS)
    quantized_formats = frozenset(QUANT_FORMATS)

    def __init__(self, ordinal: int = 0) -> None:
        self._stream = shared_stream(open_device(as_size("CudaBackend", "ordinal", ordinal)))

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
            driver.require_usable()
        except XnpyError:
            return False
        return True

    @override
    def synchronize(self) -> None:
        self._stream.synchronize()
