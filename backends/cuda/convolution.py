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
from xnpy.core.dtypes import DType, uint8
from xnpy.core.errors import ArgumentError, BackendUnavailableError, UnsupportedError, needs
from xnpy.core.layout import CACHE_SIZE, Layout, dense
from xnpy.core.plans import Conv, ConvTranspose


def _aligned(x: View) -> View:
    return x.copy() if x.address % PACK_BYTES else x


@functools.lru_cache(maxsize=CACHE_SIZE)
def _by_channel(result: Layout) -> Layout:
    return Layout(result.shape, (0, 1, 0, 0))


@functools.lru_cache(maxsize=CACHE_SIZE)
def _with_dense_weight(plan: Conv | ConvTranspose) -> Conv | ConvTranspose:
    return plan._with_layouts(plan.src, dense(plan.weight.shape), plan.dst)


@functools.cache
def _cudnn_by_default() -> bool:
    return whole_number("XNPY_CUDNN", 1) != 0 and cudnn.library() is not None


def uses_cudnn(algorithm: ConvAlgorithm) -> bool:
    """Whether this setting lets cuDNN choose its own engine."""
    return algorithm == "cudnn" or (algorithm == "auto" and _cudnn_by_default())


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
        if not plan.weight.is_contiguous:
            copy = self.alloc_uninit(weight.dtype, count=plan.weight.size)
            self.copy_strided(copy, weight, dst_layout=dense(plan.weight.shape), src_layout=plan.weight)
            weight, plan = copy, _with_dense_weight(plan)
        stream, dtype, choice = self._stream, dst.dtype, self._conv_algorithm
        ways = ways_of(stream.device, plan, dtype, allows_reduced_precision(self, dtype), bias is not None)
        if choice == "auto":
            choice = "own" if ways.beat_cudnn or not _cudnn_by_default() else "cudnn"
        size = dtype.itemsize
        x_at, w_at = src.byte_offset + plan.src.offset * size, weight.byte_offset + plan.weight.offset * size
        if choice == "own" or not (
            self._call_cudnn(choice, plan, dtype, dst.byte_offset, x_at, w_at)
            or self._cudnn_on_copies(choice, dst, src, weight, plan)
        ):
            if ways.in_one_launch:
                return ways.in_one_launch.launch(stream, dst.byte_offset, x_at, w_at, bias.byte_offset if bias else 0)
            if ways.direct:
                return direct_convolution.convolve(
                    stream, *self._views(dst, src, weight, plan), bias, plan, ways.in_rows
                )
            if isinstance(plan, ConvTranspose):
                y, x, w = self._views(dst, src, weight, plan)
                if ways.as_product:
                    return im2col.multiply_and_fold(self, y, x, w, bias, plan, ways.as_product)
                return im2col.convolve_transposed(self, y, x, w, bias, plan)
            if ways.as_product:
                multiply_by_plan(self, dst, weight, src, ways.as_product)
            else:
                im2col.convolve(self, *self._views(dst, src, weight, plan), plan)
        if bias is not None:
            name, result = NAMES[dtype], plan.dst
            map_strided(stream, ("add", name, name), (dst, dst, bias, bias), result, result, _by_channel(result))
        return None

    def _views(
        self, dst: CudaStorage, src: CudaStorage, weight: CudaStorage, plan: Conv | ConvTranspose
    ) -> tuple[View, View, View]:
        return View(self, dst, plan.dst), View(self, src, plan.src), View(self, weight, plan.weight)

    def _cudnn_on_copies(
        self, choice: str, dst: CudaStorage, src: CudaStorage, weight: CudaStorage, plan: Conv | ConvTranspose
    ) -> bool:
        """Try aligned copies of the operands, and then a dense input too. False if cuDNN has no engine for either."""
        y, x, w = self._views(dst, src, weight, plan)
        result, w = y.new(y.shape) if y.address % PACK_BYTES else y, _aligned(w)
        for is_dense in (False, True)[: 1 if x.layout.is_contiguous else 2]:
            image = _aligned(x.contiguous() if is_dense else x)
            laid_out = plan._with_layouts(image.layout, w.layout, y.layout)
            if self._call_cudnn(choice, laid_out, y.dtype, result.address, image.address, w.address):
                if result is not y:
                    y.assign(result)
                return True
        if choice != "cudnn":
            raise UnsupportedError(f"cuDNN's {choice} algorithm cannot run {plan} in {y.dtype}")
        return False

    def _call_cudnn(
        self, choice: str, plan: Conv | ConvTranspose, dtype: DType, dst: int, src: int, weight: int
    ) -> bool:
        """False if it cannot take the operands at these addresses. Its kernels assume that they are aligned."""
        stream = self._stream
        if (dst | src | weight) % PACK_BYTES:
            return False
        if not (problem := stream.cudnn.prepare(plan, dtype, allows_reduced_precision(self, dtype), choice)):
            return False
        workspace = self.alloc_uninit(uint8, count=problem.workspace_bytes) if problem.workspace_bytes else None
        if choice != "cudnn":
            # A named algorithm refuses some calls only when they are made, so those cannot be put off.
            stream.backlog.flush()
        try:
            stream.submit(stream.cudnn.run, problem, dst, src, weight, workspace.byte_offset if workspace else 0)
        except cudnn.RefusedError:
            return False
        return True
