"""Matrix products with broadcast batch axes."""

from __future__ import annotations

import functools
import math

from xnpy.core.dtypes import FLOATS
from xnpy.core.errors import ArgumentError, needs
from xnpy.core.layout import CACHE_SIZE, Layout, broadcast_shapes, dense
from xnpy.core.plans import Gemm
from xnpy.core.storage import S
from xnpy.tensor import arguments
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


def product(x1: Tensor[S], storage: S, layout: Layout) -> Tensor[S]:
    """x1 @ the tensor that `storage` and `layout` form. The caller has checked their dtypes and devices."""
    result, plan, left, right = _route(x1.layout, layout)
    backend = x1.storage.owner
    lhs = x1.storage if left is None else wrap(x1.storage, left).copy().storage
    rhs = storage if right is None else wrap(storage, right).copy().storage
    dst = backend.alloc_uninit(lhs.dtype, count=result.size)
    backend.gemm(dst, lhs, rhs, plan=plan)
    return wrap(dst, result)


def matmul(x1: Tensor[S], x2: Tensor[S], /) -> Tensor[S]:
    """x1 @ x2 on floats, as in NumPy: a vector counts as one row or column, and the batch axes broadcast."""
    arguments.tensor("matmul", "x1", x1, FLOATS)
    if type(x2) is Tensor and x2.storage.dtype is x1.storage.dtype:
        arguments.beside("matmul", "x2", x2, x1)
    else:
        x1, x2 = promote("matmul", "x2", (x1, x2))
    return product(x1, x2.storage, x2.layout)
