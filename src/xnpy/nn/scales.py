"""The product of `nn.linear` for a weight that has a scale, or a narrower dtype than x."""

import functools
import math

from xnpy.core.defaults.view import pieces
from xnpy.core.dtypes import FLOATS
from xnpy.core.errors import ArgumentError, needs
from xnpy.core.layout import CACHE_SIZE, Layout, Shape, dense
from xnpy.core.plans import SCALE_BLOCK, ScaledGemm
from xnpy.core.storage import S
from xnpy.tensor import Tensor, arguments
from xnpy.tensor.quantized import QuantizedTensor
from xnpy.tensor.tensor import allocate, flat


def _blocks(weight: Shape) -> dict[Shape, Shape | None]:
    """For each shape that a scale may have, the rows and columns that share one of its entries."""
    n, k = weight
    squares, rows = (-(-n // SCALE_BLOCK), -(-k // SCALE_BLOCK)), (1, max(k, 1))
    return {(): None, (1,): None, (n,): rows, (n, 1): rows, squares: (SCALE_BLOCK, SCALE_BLOCK)}


def check_scale(op: str, name: str, scale: Tensor[S], weight: Tensor[S] | QuantizedTensor[S]) -> None:
    """Check a scale against a weight of rank 2."""
    arguments.beside(op, name, scale, weight.packed if isinstance(weight, QuantizedTensor) else weight, FLOATS)
    if scale.layout.shape not in (shapes := _blocks(weight.shape)):
        *rest, last = map(str, shapes)
        needed = f"of shape {', '.join(rest)} or {last} for a weight of {weight.shape}"
        raise ArgumentError(needs(op, name, needed, scale.shape))


@functools.lru_cache(maxsize=CACHE_SIZE)
def _plan(x: Shape, weight: Shape, scale: Shape, round_input: bool) -> tuple[ScaledGemm, Layout]:
    n, k = weight
    plan = ScaledGemm(math.prod(x[:-1]), n, k, block=_blocks(weight)[scale], round_input=round_input)
    return plan, dense((*x[:-1], n))


def scaled_product(x: Tensor[S], weight: Tensor[S], scale: Tensor[S] | None, round_input: bool) -> Tensor[S]:
    """x @ (weight * scale).T, of operands that have been checked."""
    plan, layout = _plan(x.layout.shape, weight.layout.shape, () if scale is None else scale.layout.shape, round_input)
    result = allocate(x.storage.owner, x.storage.dtype, layout)
    x.storage.owner.scaled_gemm(
        result.storage, flat(x), flat(weight), None if scale is None else flat(scale), plan=plan
    )
    return result


def product_by_blocks(x: Tensor[S], weight: QuantizedTensor[S], scale: Tensor[S]) -> Tensor[S]:
    """`scaled_product` with a scale for each square, for which a quantized weight is unpacked a piece at a time."""
    n, k = weight.shape
    result = allocate(x.device, x.dtype, dense((*x.shape[:-1], n)))
    for first, count in pieces(scale.shape[0], SCALE_BLOCK * max(k, 1)):
        rows = slice(first * SCALE_BLOCK, (first + count) * SCALE_BLOCK)
        piece = QuantizedTensor(weight.packed[rows], weight.format).dequantize(x.dtype)
        result[..., rows] = scaled_product(x, piece, scale[first : first + count], False)
    return result
