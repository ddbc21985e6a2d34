"""Matrix products."""

from typing import Any

import xnpy
from xnpy import Tensor, nn
from xnpy.onnx.table import operator
from xnpy.onnx.values import widened


@operator("MatMul")
def matmul(a: Tensor[Any], b: Tensor[Any]) -> Tensor[Any]:
    return a @ b


def _times(x: Tensor[Any], factor: float) -> Tensor[Any]:
    if factor == 1:
        return x
    if x.dtype.is_float:
        return x * factor
    return x * int(factor) if factor.is_integer() else xnpy.astype(widened(x) * factor, x.dtype)


@operator("Gemm")
def gemm(
    a: Tensor[Any],
    b: Tensor[Any],
    c: Tensor[Any] | None = None,
    *,
    alpha: float = 1.0,
    beta: float = 1.0,
    transA: int = 0,
    transB: int = 0,
) -> Tensor[Any]:
    a, weight = a.mT if transA and a.ndim > 1 else a, b if transB else b.mT
    if c is not None and c.shape == weight.shape[:1] and alpha == beta == 1 and a.dtype.is_float:
        return nn.linear(a, weight, c)
    product = _times(a @ weight.mT, alpha)
    return product if c is None or not beta else product + _times(c, beta)


@operator("Einsum")
def einsum(*inputs: Tensor[Any], equation: str) -> Tensor[Any]:
    return xnpy.einsum(equation, *inputs)
