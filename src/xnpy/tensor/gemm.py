"""Matrix products with broadcast batch axes."""

from __future__ import annotations

import functools
import math

from xnpy.core.defaults.view import pieces
from xnpy.core.definition import takes
from xnpy.core.dtypes import NUMBERS, DType
from xnpy.core.errors import ArgumentError, needs
from xnpy.core.layout import CACHE_SIZE, Layout, broadcast_shapes, dense
from xnpy.core.plans import Gemm
from xnpy.core.programs import formulas
from xnpy.core.programs.plans import FusedProduct, ProgramPlan
from xnpy.core.storage import S
from xnpy.tensor import arguments, reductions
from xnpy.tensor.casts import astype
from xnpy.tensor.composed import evaluate, program_of
from xnpy.tensor.creation import zeros
from xnpy.tensor.memory_order import broadcast
from xnpy.tensor.promotion import promote
from xnpy.tensor.tensor import Tensor, wrap


@functools.lru_cache(maxsize=CACHE_SIZE)
def _route(lhs: Layout, rhs: Layout) -> tuple[Layout, Gemm, Layout | None, Layout | None]:
    """The result's layout, the plan, and for each operand either None or the layout to copy it through first.

    An operand needs that copy if its batch axes cannot be merged into the one that a plan has.
    """
    if not lhs.shape or not rhs.shape or lhs.shape[-1] != rhs.shape[max(len(rhs.shape) - 2, 0)]:
        raise ArgumentError(
            needs("matmul", "the shapes", "(..., m, k) and (..., k, n)", f"{lhs.shape} and {rhs.shape}")
        )
    batch = broadcast_shapes("matmul", lhs.shape[:-2], rhs.shape[:-2])
    result = dense((*batch, *lhs.shape[-2:-1], *(rhs.shape[-1:] if len(rhs.shape) > 1 else ())))
    if len(rhs.shape) == 1:
        rhs = Layout((*rhs.shape, 1), (*rhs.strides, 0), rhs.offset)
    count, m, (k, n) = math.prod(batch), math.prod(lhs.shape[-2:-1]), rhs.shape[-2:]
    if math.prod(rhs.shape[:-2]) == 1:
        # The whole batch shares one rhs, so one product with the rows of every lhs does it all.
        shapes, operands = ((1, count * m, k), (1, k, n)), (lhs, rhs)
    else:
        shapes = (count, m, k), (count, k, n)
        operands = lhs.broadcast_to((*batch, m, k)), rhs.broadcast_to((*batch, k, n))
    left, right = (layout.reshape(shape) for layout, shape in zip(operands, shapes, strict=True))
    plan = Gemm(left or dense(shapes[0]), right or dense(shapes[1]))
    return result, plan, None if left else operands[0], None if right else operands[1]


@functools.lru_cache(maxsize=CACHE_SIZE)
def _biased(plan: Gemm, dtype: DType, bias_dtype: DType, bias: Layout) -> tuple[FusedProduct, dict[type, bool]]:
    """The product fused with its bias, and a cache of whether each class of backend has code of its own for that."""
    program, _ = program_of(formulas.applied, dtype, bias_dtype, "add")
    return FusedProduct(plan, ProgramPlan(program, plan.dst.shape, (plan.dst, plan.dst, bias))), {}


def with_bias(result: Tensor[S], bias: Tensor[S]) -> Tensor[S]:
    """result + bias in the dtype of the result, which must be a fresh tensor, as it may be overwritten."""
    sums = result.storage
    if bias.storage.dtype is not sums.dtype:
        return evaluate("linear", formulas.applied, result, bias, "add")
    # This spares the checks of `+=`, which cost as much as a small product.
    _, whole, _, rows = broadcast("linear", result.layout, bias.layout)
    sums.owner.broadcast_binary(
        sums, sums, bias.storage, kind="add", dst_layout=whole, lhs_layout=whole, rhs_layout=rows
    )
    return result


def product(x1: Tensor[S], storage: S, layout: Layout, bias: Tensor[S] | None = None) -> Tensor[S]:
    """x1 @ the tensor that `storage` and `layout` form, plus a row. The caller has checked their dtypes and devices."""
    result, plan, left, right = _route(x1.layout, layout)
    backend = x1.storage.owner
    lhs = x1.storage if left is None else wrap(x1.storage, left).copy().storage
    rhs = storage if right is None else wrap(storage, right).copy().storage
    dst = backend.alloc_uninit(lhs.dtype, count=result.size)
    if bias is not None:
        fused, taken = _biased(plan, lhs.dtype, bias.storage.dtype, bias.layout)
        if (is_taken := taken.get(type(backend))) is None:
            is_taken = taken[type(backend)] = takes(backend, "fused_product", fused)
        if is_taken:
            backend.fused_product(dst, lhs, rhs, bias.storage, plan=fused)
            return wrap(dst, result)
    backend.gemm(dst, lhs, rhs, plan=plan)
    return wrap(dst, result) if bias is None else with_bias(wrap(dst, result), bias)


def _of_integers(x1: Tensor[S], x2: Tensor[S]) -> Tensor[S]:
    """The product of integers, which no op has: sums of elementwise products, a few rows and terms at a time."""
    layout, plan, left, right = _route(x1.layout, x2.layout)
    lhs = wrap((x1 if left is None else wrap(x1.storage, left).copy()).storage, plan.lhs)
    rhs = wrap((x2 if right is None else wrap(x2.storage, right).copy()).storage, plan.rhs).mT.copy()
    result = zeros(plan.dst.shape, dtype=x1.dtype, device=x1.device)
    for first, depth in pieces(plan.k, plan.batch * plan.n) if result.size else ():
        terms = slice(first, first + depth)
        for top, height in pieces(plan.m, plan.batch * plan.n * depth):
            rows = slice(top, top + height)
            products = lhs[:, rows, None, terms] * rhs[:, None, :, terms]
            result[:, rows] += astype(reductions.sum(products, axis=-1), x1.dtype, copy=False)
    return wrap(result.storage, layout)


def matmul(x1: Tensor[S], x2: Tensor[S], /) -> Tensor[S]:
    """The matrix product `x1 @ x2`, of shapes `(..., m, k)` and `(..., k, n)`. The leading axes broadcast.

    As in NumPy, a vector counts as one row on the left and as one column on the right, and the result lacks that axis.
    Products of integers wrap, and are not tuned.
    """
    arguments.tensor("matmul", "x1", x1, NUMBERS)
    if type(x2) is Tensor and x2.storage.dtype is x1.storage.dtype:
        arguments.beside("matmul", "x2", x2, x1)
    else:
        x1, x2 = promote("matmul", "x2", (x1, x2))
    return product(x1, x2.storage, x2.layout) if x1.storage.dtype.is_float else _of_integers(x1, x2)
