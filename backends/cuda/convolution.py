"""Convolutions, through cuDNN or one of the backend's own ways."""

import functools
from typing import get_args

from typing_extensions import override

from xnpy.backends.bits import NAMES
from xnpy.backends.cuda import cudnn, direct_convolution, im2col
from xnpy.backends.cuda.convolution_ways import ways_of
from xnpy.backends.cuda.cudnn import ConvAlgorithm
from xnpy.backends.cuda.elementwise import map_strided
from xnpy.backends.cuda.gemm import allows_reduced_precision, multiply_by_plan
from xnpy.backends.cuda.launch import PACK_BYTES
from xnpy.backends.cuda.memory import CudaOps, CudaStorage
from xnpy.backends.settings import whole_number
from xnpy.core.defaults.view import View
from xnpy.core.dtypes import uint8
from xnpy.core.errors import ArgumentError, BackendUnavailableError, UnsupportedError, needs
from xnpy.core.layout import CACHE_SIZE, Layout
from xnpy.core.plans import Conv, ConvTranspose


def _aligned(x: View) -> View:
    """cuDNN picks kernels that assume 16-byte alignment."""
    return x.copy() if x.address % PACK_BYTES else x


@functools.lru_cache(maxsize=CACHE_SIZE)
def _by_channel(result: Layout) -> Layout:
    return Layout(result.shape, (0, 1, 0, 0))


class ConvolutionOps(CudaOps):
    _conv_algorithm: ConvAlgorithm = "auto"

    @property
    def conv_algorithm(self) -> ConvAlgorithm:
        """How convolutions run.

        "own" is the backend's kernels with cuBLAS. "cudnn" is cuDNN's fastest engine that keeps the contract, if it has
        one. "auto" is "cudnn" if that is installed and XNPY_CUDNN is not 0, but for small ones, very few channels,
        pointwise ones of a half type, and transposed ones in full float32 or float64. Any other name forces that
        algorithm of cuDNN's, whose results the contract does not cover.
        """
        return self._conv_algorithm

    @conv_algorithm.setter
    def conv_algorithm(self, name: ConvAlgorithm) -> None:
        if name not in get_args(ConvAlgorithm):
            raise ArgumentError(
                needs("CudaBackend", "conv_algorithm", f"one of {', '.join(get_args(ConvAlgorithm))}", repr(name))
            )
        if name not in ("auto", "own") and cudnn.library() is None:
            raise BackendUnavailableError(f"conv_algorithm {name!r} needs cuDNN 9: {cudnn.HINT}")
        self._conv_algorithm = name

    @override
    def conv1d(
        self, dst: CudaStorage, src: CudaStorage, weight: CudaStorage, bias: CudaStorage | None = None, /, *, plan: Conv
    ) -> None:
        self._convolve(dst, src, weight, bias, plan.as_2d())

    @override
    def conv2d(
        self, dst: CudaStorage, src: CudaStorage, weight: CudaStorage, bias: CudaStorage | None = None, /, *, plan: Conv
    ) -> None:
        self._convolve(dst, src, weight, bias, plan)

    @override
    def conv_transpose1d(
        self,
        dst: CudaStorage,
        src: CudaStorage,
        weight: CudaStorage,
        bias: CudaStorage | None = None,
        /,
        *,
        plan: ConvTranspose,
    ) -> None:
        self._convolve(dst, src, weight, bias, plan.as_2d())

    @override
    def conv_transpose2d(
        self,
        dst: CudaStorage,
        src: CudaStorage,
        weight: CudaStorage,
        bias: CudaStorage | None = None,
        /,
        *,
        plan: ConvTranspose,
    ) -> None:
        self._convolve(dst, src, weight, bias, plan)

    def _convolve(
        self,
        dst: CudaStorage,
        src: CudaStorage,
        weight: CudaStorage,
        bias: CudaStorage | None,
        plan: Conv | ConvTranspose,
    ) -> None:
        y, x, w = View(self, dst, plan.dst), View(self, src, plan.src), View(self, weight, plan.weight)
        w = w if plan.weight.is_contiguous else w.contiguous()
        choice, stream, reduced = self._conv_algorithm, self._stream, allows_reduced_precision(self, dst.dtype)
        direct, in_one_launch, as_product, in_rows = ways_of(stream.device, plan, dst.dtype, reduced, bias is not None)
        if choice == "auto":
            # Off the tensor cores, cuDNN's repeatable transposed engines are up to 60 times slower than a product.
            is_slow = isinstance(plan, ConvTranspose) and not (dst.dtype.is_half or reduced)
            choice = "own" if direct or in_one_launch or as_product or is_slow or not uses_cudnn(choice) else "cudnn"
        if choice == "own" or not self._through_cudnn(choice, y, x, w, plan):
            if in_one_launch:
                return in_one_launch.launch(stream, y.address, x.address, w.address, bias.byte_offset if bias else 0)
            if direct:
                return direct_convolution.convolve(stream, y, x, w, bias, plan, in_rows)
            if isinstance(plan, ConvTranspose):
                if as_product:
                    return im2col.multiply_and_fold(self, y, x, w, bias, plan, as_product)
                return im2col.convolve_transposed(self, y, x, w, bias, plan)
            if as_product:
                multiply_by_plan(self, dst, weight, src, as_product)
            else:
                im2col.convolve(self, y, x, w, plan)
        if bias is not None:
            name = NAMES[dst.dtype]
            map_strided(stream, ("add", name, name), (dst, dst, bias, bias), y.layout, y.layout, _by_channel(y.layout))
        return None

    def _through_cudnn(self, choice: str, y: View, x: View, w: View, plan: Conv | ConvTranspose) -> bool:
        stream, reduced = self._stream, allows_reduced_precision(self, y.dtype)
        result, w = y if y.address % PACK_BYTES == 0 else y.new(y.shape), _aligned(w)
        for dense in (False, True)[: 1 if x.layout.is_contiguous else 2]:
            image = _aligned(x.contiguous() if dense else x)
            laid_out = plan._with_layouts(image.layout, w.layout, y.layout)
            if problem := stream.cudnn.prepare(laid_out, y.dtype, reduced, choice):
                workspace = self.alloc_uninit(uint8, count=problem.workspace_bytes)
                if choice != "cudnn":
                    # A named algorithm refuses some calls only when they are made, so those cannot be put off.
                    stream.backlog.flush()
                try:
                    stream.submit(
                        stream.cudnn.run, problem, result.address, image.address, w.address, workspace.byte_offset
                    )
                except cudnn.RefusedError:
                    continue
                if result is not y:
                    y.assign(result)
                return True
        if choice != "cudnn":
            raise UnsupportedError(f"cuDNN's {choice} algorithm cannot run {plan} in {y.dtype}")
        return False


@functools.cache
def _cudnn_by_default() -> bool:
    return whole_number("XNPY_CUDNN", 1) != 0 and cudnn.library() is not None


def uses_cudnn(algorithm: ConvAlgorithm) -> bool:
    """Whether this setting lets cuDNN choose its own engine."""
    return algorithm == "cudnn" or (algorithm == "auto" and _cudnn_by_default())
