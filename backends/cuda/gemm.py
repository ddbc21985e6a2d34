"""Matrix products through cuBLAS. An operand whose strides it cannot take is copied first."""

import functools

from typing_extensions import override

from xnpy.backends.cuda.cublas import Matrix, precision_for
from xnpy.backends.cuda.memory import CudaOps, CudaStorage
from xnpy.core.defaults.view import View
from xnpy.core.dtypes import DType, float16, float32
from xnpy.core.layout import CACHE_SIZE, Layout
from xnpy.core.plans import Gemm


@functools.lru_cache(maxsize=CACHE_SIZE)
def _as_matrix(layout: Layout) -> Matrix | None:
    """How cuBLAS finds the transpose of each matrix: to it, a row-major matrix is its own transpose."""
    (batch, rows, columns), (batch_stride, row, column) = layout.shape, layout.strides
    # The stride of an axis of length 1 means nothing, but cuBLAS still checks it.
    batch_stride = batch_stride if batch > 1 else 0
    if batch_stride < 0:
        return None
    if (column == 1 or columns == 1) and (row >= columns or rows == 1):
        return Matrix(False, row if rows > 1 else columns, batch_stride)
    if (row == 1 or rows == 1) and (column >= rows or columns == 1):
        return Matrix(True, column if columns > 1 else rows, batch_stride)
    return None


def allows_reduced_precision(backend: CudaOps, dtype: DType) -> bool:
    if dtype.is_half:
        return backend.reduced_precision_f16 if dtype is float16 else backend.reduced_precision_bf16
    return dtype is float32 and backend.reduced_precision_f32


def _usable(x: View) -> tuple[View, Matrix]:
    if matrix := _as_matrix(x.layout):
        return x, matrix
    shared = x.layout.strides[0] == 0
    return _usable(x.narrow(0, 0, 1).contiguous().broadcast_to(x.shape) if shared else x.contiguous())


def multiply(backend: CudaOps, dst: View, lhs: View, rhs: View) -> None:
    """dst = lhs @ rhs on (batch, rows, columns) views. With half operands dst may also be float32."""
    result = _as_matrix(dst.layout)
    if result is None:
        dense = dst.new(dst.shape)
        multiply(backend, dense, lhs, rhs)
        dst.assign(dense)
        return
    (lhs, left), (rhs, right) = _usable(lhs), _usable(rhs)
    batch, m, n = dst.shape
    if result.transposed:
        order, sizes = (lhs, rhs, dst), (batch, m, n, lhs.shape[2])
        matrices = (
            left._replace(transposed=not left.transposed),
            right._replace(transposed=not right.transposed),
            result,
        )
    else:
        order, sizes, matrices = (rhs, lhs, dst), (batch, n, m, lhs.shape[2]), (right, left, result)
    addresses = tuple([view.address for view in order])
    precision = precision_for(lhs.dtype, dst.dtype, allows_reduced_precision(backend, lhs.dtype))
    backend._stream.cublas.gemm(sizes, matrices, addresses, lhs.dtype, dst.dtype, precision)


class GemmOps(CudaOps):
    @override
    def gemm(self, dst: CudaStorage, lhs: CudaStorage, rhs: CudaStorage, /, *, plan: Gemm) -> None:
        multiply(self, View(self, dst, plan.dst), View(self, lhs, plan.lhs), View(self, rhs, plan.rhs))
