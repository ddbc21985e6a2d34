"""Products with a weight, and lookups in one. Either weight may be quantized."""

import math
from typing import TypeAlias

from xnpy.core.dtypes import FLOATS, DType, float32, uint8
from xnpy.core.errors import ArgumentError, needs
from xnpy.core.layout import dense, permuted_layout
from xnpy.core.storage import S
from xnpy.tensor import Tensor, arguments
from xnpy.tensor.casts import astype
from xnpy.tensor.gemm import product
from xnpy.tensor.indexing import take
from xnpy.tensor.quantized import QuantizedTensor
from xnpy.tensor.tensor import allocate, flat

Weight: TypeAlias = Tensor[S] | QuantizedTensor[S]

_BYTES = frozenset({uint8})


def linear(x: Tensor[S], /, weight: Weight[S], bias: Tensor[S] | None = None) -> Tensor[S]:
    """x @ weight.T + bias, for x of (..., in) and a weight of (out, in)."""
    arguments.tensor("linear", "x", x, FLOATS)
    if isinstance(weight, QuantizedTensor):
        arguments.beside("linear", "weight", weight.packed, x, _BYTES)
    else:
        arguments.beside("linear", "weight", weight, x)
    shape, sizes = x.layout.shape, weight.shape
    if not shape or sizes[1:] != shape[-1:]:
        raise ArgumentError(
            needs("linear", "the shapes", "(..., in) for x and (out, in) for weight", f"{shape} and {sizes}")
        )
    if bias is not None:
        arguments.beside("linear", "bias", bias, x)
        arguments.shaped("linear", "bias", bias, sizes[:1])
    if isinstance(weight, QuantizedTensor):
        backend, (n, k) = x.storage.owner, sizes
        result = allocate(backend, x.storage.dtype, dense((*shape[:-1], n)))
        backend.quantized_gemm(
            result.storage, flat(x), flat(weight.packed), format=weight.format, m=math.prod(shape[:-1]), n=n, k=k
        )
    else:
        result = product(x, weight.storage, permuted_layout(weight.layout, (1, 0)))
    if bias is not None:
        result += bias
    return result


def embedding(ids: Tensor[S], /, weight: Weight[S], *, dtype: DType | None = None) -> Tensor[S]:
    """The rows of `weight` that the ids name: by default in the weight's dtype, or in float32 if it is quantized."""
    if isinstance(weight, QuantizedTensor):
        arguments.least_rank("embedding", "weight", weight.packed, 2)
        return QuantizedTensor(take(weight.packed, ids, axis=0), weight.format).dequantize(dtype or float32)
    arguments.tensor("embedding", "weight", weight)
    return astype(take(weight, ids, axis=0), dtype or weight.dtype, copy=False)
