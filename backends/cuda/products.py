"""`fused_product`: which library or kernel takes a product together with its programs."""

import functools
from collections.abc import Callable
from typing import TypeAlias, cast

from typing_extensions import override

from xnpy.backends.cuda import channels_last, cublas_lt
from xnpy.backends.cuda.convolution import ConvolutionOps, uses_cudnn
from xnpy.backends.cuda.generated import addresses_of, aligned_among
from xnpy.backends.cuda.linear_epilogue import LinearEpilogue, as_linear
from xnpy.backends.cuda.memory import CudaStorage
from xnpy.core.accepting import accepts
from xnpy.core.defaults import programs as by_parts
from xnpy.core.defaults.view import View
from xnpy.core.dtypes import DType, float32
from xnpy.core.layout import CACHE_SIZE, Layout, dense
from xnpy.core.plans import Conv, ConvTranspose, Gemm
from xnpy.core.programs.plans import FusedProduct, ProgramPlan

TUNE = dict(conv_depth=1152, gemm_depth=512)

Way: TypeAlias = Callable[["ProductOps", tuple[CudaStorage, ...], FusedProduct], None]


def _is_linear(plan: Gemm) -> bool:
    """Whether it is dense rows times the transpose of a dense weight."""
    return plan.batch == 1 and plan.lhs.is_contiguous and plan.rhs.permute((0, 2, 1)).is_contiguous


def _with_cublas_lt(
    epilogue: LinearEpilogue, backend: "ProductOps", buffers: tuple[CudaStorage, ...], plan: FusedProduct
) -> None:
    gemm, dtype, stream = cast(Gemm, plan.product), plan.dtype, backend._stream
    dst, src, weight, *others = addresses = addresses_of(buffers, plan.layouts)
    bias, residual = (0 if b is None else others[b - 2] for b in (epilogue.bias, epilogue.residual))
    problem = cublas_lt.Problem(gemm.m, gemm.n, gemm.k, dtype, dtype, dtype, cublas_lt.Scaling.none)._replace(
        has_bias=bias > 0, has_relu=epilogue.has_relu, allows_tf32=dtype is float32 and backend.reduced_precision_f32
    )
    if aligned_among(addresses) == -1 and (product := cublas_lt.product_for(stream.device, problem)):
        stream.submit(stream.cublas.with_workspace, product.run, dst, src, weight, 0, 0, bias, residual)
    else:
        by_parts.fused_product(backend, buffers, plan)


def _with_own_kernel(
    convolution: Conv | ConvTranspose,
    after: ProgramPlan,
    backend: "ProductOps",
    buffers: tuple[CudaStorage, ...],
    plan: FusedProduct,
) -> None:
    _, src, weight, destinations, sources = plan.split(buffers)
    channels_last.convolve(backend, convolution, after, src, weight, (*destinations, destinations[0], *sources))


def _as_convolution(gemm: Gemm, after: ProgramPlan) -> tuple[Conv, ProgramPlan]:
    """The rows become the pixels of one image."""

    def as_image(matrix: Layout) -> Layout:
        (_, rows, columns), (_, row, column) = matrix.shape, matrix.strides
        return Layout((1, columns, 1, rows), (0, column, 0, row), matrix.offset)

    plan = Conv(as_image(gemm.lhs), as_image(gemm.rhs).permute((1, 3, 0, 2)))
    return plan, ProgramPlan(after.program, plan.dst.shape, list(map(as_image, after.layouts)), after.scalars)


def _channels_innermost(shape: tuple[int, ...]) -> Layout:
    images, channels, height, width = shape
    return dense((images, height, width, channels)).permute((0, 3, 1, 2))


@functools.lru_cache(maxsize=CACHE_SIZE)
def _reading(after: ProgramPlan, result: Layout) -> ProgramPlan:
    """The same program, for a product that lies otherwise."""
    layouts = (*after.layouts[: after.writes], result, *after.layouts[after.writes + 1 :])
    return ProgramPlan(after.program, after.shape, layouts, after.scalars)


def _with_cudnn(backend: "ProductOps", buffers: tuple[CudaStorage, ...], plan: FusedProduct) -> None:
    (_, src, weight, destinations, sources), convolution = plan.split(buffers), cast(Conv, plan.product)
    x, w = (
        channels_last.in_packs(View(backend, *each).permute(0, 2, 3, 1), is_dense=True).permute(0, 3, 1, 2)
        for each in zip((src, weight), plan.operands, strict=True)
    )
    y = x.new(convolution.dst.shape).through(_channels_innermost(convolution.dst.shape))
    if backend._through_cudnn("cudnn", y, x, w, convolution):
        backend.run_program(*destinations, y.storage, *sources, plan=_reading(plan.after, y.layout))
    else:
        by_parts.fused_product(backend, buffers, plan)


def _is_for_cudnn(backend: "ProductOps", plan: Conv | ConvTranspose, dtype: DType) -> bool:
    """Whether its tensor cores can take the channels as they are."""
    is_plain = plan.groups == 1 and dtype.is_half and not plan._is_far_flung
    return is_plain and plan.src.shape[1] % 8 == plan.dst.shape[1] % 8 == 0 and uses_cudnn(backend.conv_algorithm)


def _is_for_own_kernel(backend: "ProductOps", plan: Conv | ConvTranspose, dtype: DType) -> bool:
    return backend.conv_algorithm in ("auto", "own") and channels_last.suits(backend._stream.device, plan, dtype)


def _way_of_gemm(backend: "ProductOps", gemm: Gemm, after: ProgramPlan, dtype: DType) -> Way | None:
    if gemm.m == 1 or not _is_linear(gemm) or gemm.k % 8 or gemm.n % 8:
        return None
    if dtype.compute is float32 and (epilogue := as_linear(after)):
        return functools.partial(_with_cublas_lt, epilogue)
    if gemm.k <= TUNE["gemm_depth"] and channels_last.holds(after):
        convolution, after = _as_convolution(gemm, after)
        if channels_last.suits(backend._stream.device, convolution, dtype):
            return functools.partial(_with_own_kernel, convolution, after)
    return None


def _way(backend: "ProductOps", plan: FusedProduct) -> Way | None:
    product, after, dtype = plan.product, plan.after, plan.dtype
    if plan.before:
        return None
    if isinstance(product, Gemm):
        return _way_of_gemm(backend, product, after, dtype)
    has_cudnn = _is_for_cudnn(backend, product, dtype)
    # cuDNN's longer products are faster by more than the time of a second pass over the result.
    is_short = not has_cudnn or channels_last.depth_of(product) <= TUNE["conv_depth"]
    if is_short and channels_last.holds(after) and _is_for_own_kernel(backend, product, dtype):
        return functools.partial(_with_own_kernel, product, after)
    return _with_cudnn if has_cudnn else None


class ProductOps(ConvolutionOps):
    @override
    @accepts(when=lambda backend, plan: _way(backend, plan) is not None)
    def fused_product(self, /, *buffers: CudaStorage, plan: FusedProduct) -> None:
        cast(Way, _way(self, plan))(self, buffers, plan)

    @override
    def prefers_channels_last(self, plan: Conv | ConvTranspose, dtype: DType, /) -> bool:
        return _is_for_own_kernel(self, plan, dtype) or _is_for_cudnn(self, plan, dtype)
