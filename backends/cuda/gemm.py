"""Matrix products: a kernel for a matrix times a vector, and cuBLAS, for which awkward strides are copied first."""

import functools
from typing import Final, NamedTuple

from typing_extensions import override

from xnpy.backends.bits import NAMES
from xnpy.backends.cuda.cublas import Matrix, Problem, problem_of
from xnpy.backends.cuda.declarations import constant
from xnpy.backends.cuda.launch import (
    BLOCK,
    BOTH,
    MOST_BLOCKS,
    OR_WIDER,
    PACK_BYTES,
    Template,
    each,
    grid_of,
    row_threads,
)
from xnpy.backends.cuda.memory import CudaOps, CudaStorage
from xnpy.backends.cuda.stream import Grid, Stream
from xnpy.core.defaults.view import View
from xnpy.core.dtypes import DType, float16, float32
from xnpy.core.layout import CACHE_SIZE, Layout, dense
from xnpy.core.plans import Gemm

_MATVEC: Final = Template("gemm.cu", "matvec", each(BOTH, OR_WIDER))
_ROWS, _APART, _IN_FLIGHT = (constant("matvec.cuh", name) for name in ("ROWS", "APART", "IN_FLIGHT"))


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


class _Call(NamedTuple):
    """A plan in cuBLAS's terms. It computes dst's transpose from swapped operands, unless dst is column-major."""

    swapped: bool
    problem: Problem

    def run(self, stream: Stream, dst: int, lhs: int, rhs: int) -> None:
        stream.submit(stream.cublas.gemm, self.problem, *((rhs, lhs) if self.swapped else (lhs, rhs)), dst)


@functools.lru_cache(maxsize=CACHE_SIZE)
def _as_call(dst: Layout, lhs: Layout, rhs: Layout, operands: DType, sums: DType, reduced: bool) -> _Call | None:
    (batch, m, n), k, (result, left, right) = dst.shape, lhs.shape[2], map(_as_matrix, (dst, lhs, rhs))
    if result is None or left is None or right is None:
        return None
    if not result.transposed:
        return _Call(True, problem_of((batch, n, m, k), (right, left, result), operands, sums, reduced))
    left, right = (each._replace(transposed=not each.transposed) for each in (left, right))
    return _Call(False, problem_of((batch, m, n, k), (left, right, result), operands, sums, reduced))


def _usable(x: View) -> View:
    if _as_matrix(x.layout):
        return x
    return x.narrow(0, 0, 1).contiguous().broadcast_to(x.shape) if x.layout.strides[0] == 0 else x.contiguous()


def multiply(backend: CudaOps, dst: View, lhs: View, rhs: View) -> None:
    """dst = lhs @ rhs on (batch, rows, columns) views. With half operands dst may also be float32."""
    dtype = lhs.storage.dtype
    reduced = allows_reduced_precision(backend, dtype)
    if call := _as_call(dst.layout, lhs.layout, rhs.layout, dtype, dst.storage.dtype, reduced):
        call.run(backend._stream, dst.address, lhs.address, rhs.address)
        return
    result = dst if _as_matrix(dst.layout) else dst.new(dst.shape)
    multiply(backend, result, _usable(lhs), _usable(rhs))
    if result is not dst:
        dst.assign(result)


@functools.lru_cache(maxsize=CACHE_SIZE)
def matvec_grid(n: int, k: int, itemsize: int, vectors: int = 1) -> Grid | None:
    """For a matrix (n, k) and each of the vectors, if one grid can hold that."""
    lanes = PACK_BYTES // itemsize
    # Each element at the two ends of a row may need a thread.
    width, height = row_threads(max(min(-(-k // (lanes * _IN_FLIGHT)), BLOCK), 2 * lanes))
    groups = _APART * -(-n // (_APART * _ROWS))
    blocks = vectors * -(-groups // height)
    return grid_of(blocks, width, height) if blocks <= MOST_BLOCKS else None


class _Matvec(NamedTuple):
    matrix_is_lhs: bool
    is_aligned: bool
    grid: Grid
    n: int
    k: int
    row_stride: int
    dst_stride: int


@functools.lru_cache(maxsize=CACHE_SIZE)
def _as_matvec(plan: Gemm, itemsize: int) -> _Matvec | None:
    """For one product with a vector, if both operands are adjacent along k and there are enough rows."""
    swapped = plan.m > 1
    plan = plan.transposed() if swapped else plan
    lanes, (_, along, row_stride) = PACK_BYTES // itemsize, plan.rhs.strides
    if plan.batch * plan.m > 1 or along != 1 or plan.lhs.strides[2] != 1 or plan.k > 4096 * plan.n:
        return None
    is_aligned, grid = plan.k % lanes == row_stride % lanes == 0, matvec_grid(plan.n, plan.k, itemsize)
    return grid and _Matvec(swapped, is_aligned, grid, plan.n, plan.k, row_stride, plan.dst.strides[2])


@functools.lru_cache(maxsize=CACHE_SIZE)
def _as_dense_matvec(n: int, k: int, itemsize: int) -> _Matvec | None:
    return _as_matvec(Gemm(dense((1, 1, k)), dense((1, n, k)).permute((0, 2, 1))), itemsize)


def multiply_rows(
    backend: CudaOps, dst: CudaStorage, src: CudaStorage, weight: CudaStorage, m: int, n: int, k: int
) -> bool:
    """Multiply each of src's dense rows by a half weight (n, k), if the kernel suits that shape. src may be float32."""
    if not (matvec := _as_dense_matvec(n, k, weight.dtype.itemsize)):
        return False
    stream, size = backend._stream, src.dtype.itemsize
    is_aligned = matvec.is_aligned and (src.byte_offset | weight.byte_offset) % PACK_BYTES == 0
    for row in range(m):
        _MATVEC.launch(
            stream,
            (is_aligned, NAMES[weight.dtype], NAMES[src.dtype]),
            matvec.grid,
            dst=dst.byte_offset + row * n * size,
            matrix=weight.byte_offset,
            vector=src.byte_offset + row * k * size,
            n=n,
            k=k,
            row_stride=k,
            dst_stride=1,
            is_settled=stream.is_settled(weight),
        )
    return True


def multiply_by_plan(backend: CudaOps, dst: CudaStorage, lhs: CudaStorage, rhs: CudaStorage, plan: Gemm) -> None:
    """`backend.gemm` without its guard, for an op that has passed its own."""
    dtype, size = dst.dtype, dst.dtype.itemsize
    left, right = lhs.byte_offset + plan.lhs.offset * size, rhs.byte_offset + plan.rhs.offset * size
    result = dst.byte_offset + plan.dst.offset * size
    if (plan.m == 1 or plan.n == 1) and (matvec := _as_matvec(plan, size)):
        matrix_is_lhs, is_aligned, grid, n, k, row_stride, dst_stride = matvec
        instance = is_aligned and (left | right) % PACK_BYTES == 0, NAMES[dst.dtype], NAMES[dst.dtype]
        matrix, vector = (left, right) if matrix_is_lhs else (right, left)
        _MATVEC.launch(
            backend._stream,
            instance,
            grid,
            dst=result,
            matrix=matrix,
            vector=vector,
            n=n,
            k=k,
            row_stride=row_stride,
            dst_stride=dst_stride,
            is_settled=backend._stream.is_settled(lhs if matrix_is_lhs else rhs),
        )
    elif call := _as_call(plan.dst, plan.lhs, plan.rhs, dtype, dtype, allows_reduced_precision(backend, dtype)):
        call.run(backend._stream, result, left, right)
    else:
        multiply(backend, View(backend, dst, plan.dst), View(backend, lhs, plan.lhs), View(backend, rhs, plan.rhs))


class GemmOps(CudaOps):
    @override
    def gemm(self, dst: CudaStorage, lhs: CudaStorage, rhs: CudaStorage, /, *, plan: Gemm) -> None:
        multiply_by_plan(self, dst, lhs, rhs, plan)
