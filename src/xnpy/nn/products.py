"""Products with a weight, and lookups in one. Either weight may be quantized."""

import functools
import math
from typing import TypeAlias

from xnpy.core.dtypes import ALL, FLOATS, INTEGERS, UNSIGNED, DType, describe, float32, int64, uint8
from xnpy.core.errors import ArgumentError, DTypeError, needs
from xnpy.core.formats import QuantFormat
from xnpy.core.layout import CACHE_SIZE, Layout, Shape, dense, permuted_layout
from xnpy.core.plans import ExpertGemm
from xnpy.core.programs import formulas
from xnpy.core.rules.checks import not_empty
from xnpy.core.rules.parameters import PARAMETER_DTYPES
from xnpy.core.rules.scaled import CODES, WEIGHT_DTYPES
from xnpy.core.scalars import as_flag, as_int
from xnpy.core.storage import S
from xnpy.nn.scales import check_scale, product_by_blocks, scaled_product
from xnpy.tensor import Tensor, arguments, reductions
from xnpy.tensor.casts import astype, widened
from xnpy.tensor.composed import evaluate
from xnpy.tensor.creation import ones, zeros
from xnpy.tensor.gemm import product, with_bias
from xnpy.tensor.indexing import scatter_set, take
from xnpy.tensor.manipulation import broadcast_to, reshape
from xnpy.tensor.quantized import QuantizedTensor
from xnpy.tensor.tensor import allocate, flat

Weight: TypeAlias = Tensor[S] | QuantizedTensor[S]
"""The type of a weight that may be quantized: a `Tensor` or a `QuantizedTensor`."""

_BYTES = frozenset({uint8})


def _quantized_product(x: Tensor[S], weight: QuantizedTensor[S], scale: Tensor[S] | None) -> Tensor[S]:
    backend, shape, (n, k) = x.storage.owner, x.layout.shape, weight.shape
    if scale is None:
        result = allocate(backend, x.storage.dtype, dense((*shape[:-1], n)))
        backend.quantized_gemm(
            result.storage, flat(x), flat(weight.packed), format=weight.format, m=math.prod(shape[:-1]), n=n, k=k
        )
        return result
    # In a half type the product could overflow before it is scaled.
    wide = widened(x)
    if scale.shape in ((), (1,), (n,), (n, 1)):
        result = _quantized_product(wide, weight, None)
        result *= reshape(astype(scale, wide.dtype, copy=False), (scale.size,))
    else:
        result = product_by_blocks(wide, weight, scale)
    return astype(result, x.dtype, copy=False)


def _bias_dtypes(dtype: DType, weight: Weight[S]) -> frozenset[DType]:
    """The dtypes that a bias may have: x's, float32 beside a half x, and a half type beside a narrower weight."""
    if type(weight) is Tensor and weight.storage.dtype is dtype:
        return PARAMETER_DTYPES[dtype]
    return PARAMETER_DTYPES[dtype] | (WEIGHT_DTYPES[dtype] - CODES)


def linear(
    x: Tensor[S],
    /,
    weight: Weight[S],
    bias: Tensor[S] | None = None,
    *,
    scale: Tensor[S] | None = None,
    round_input: bool = False,
) -> Tensor[S]:
    """`x @ (weight * scale).T + bias` in the dtype of `x`, for `x` of shape `(..., in)` and `weight` of `(out, in)`.

    - `weight` has the dtype of `x`, or a half type beside a float32 `x`. Or it is quantized, and the backend may then
      round `x` to int8, in blocks. Or it is int8 or a float8, and then needs a `scale`.
    - `bias` is `(out,)`. Beside a half `x` it may be float32.
    - `scale` is a float tensor: `()` or `(1,)` for the whole weight, `(out,)` or `(out, 1)` for each row, or a matrix
      with an entry for each block of 128 by 128.
    - `round_input` lets the backend round `x` to the dtype of an int8 or float8 weight, which is faster on a GPU and
      less exact.
    """
    op = "linear"
    arguments.tensor(op, "x", x, FLOATS)
    dtype, round_input = x.storage.dtype, round_input is not False and as_flag(op, "round_input", round_input)
    if isinstance(weight, QuantizedTensor):
        arguments.beside(op, "weight", weight.packed, x, _BYTES)
    else:
        arguments.beside(op, "weight", weight, x, ALL)
        if weight.storage.dtype not in WEIGHT_DTYPES[dtype]:
            floats = f"{describe(WEIGHT_DTYPES[dtype] - CODES)} (xnpy.astype converts)"
            raise DTypeError(needs(op, "weight", f"{floats}, or int8 or a float8 with a scale", weight.dtype))
    shape, sizes = x.layout.shape, weight.shape
    if not shape or sizes[1:] != shape[-1:]:
        raise ArgumentError(needs(op, "the shapes", "(..., in) for x and (out, in) for weight", f"{shape} and {sizes}"))
    if bias is not None:
        arguments.beside(op, "bias", bias, x, _bias_dtypes(dtype, weight))
        arguments.shaped(op, "bias", bias, sizes[:1])
    if scale is not None:
        check_scale(op, "scale", scale, weight)
    if isinstance(weight, QuantizedTensor):
        result = _quantized_product(x, weight, scale)
    elif scale is None and weight.storage.dtype is dtype:
        return product(x, weight.storage, permuted_layout(weight.layout, (1, 0)), bias)
    elif scale is None and weight.storage.dtype in CODES:
        raise ArgumentError(needs(op, "scale", f"given for a weight of {weight.dtype}", None))
    else:
        result = scaled_product(x, weight, scale, round_input)
    return result if bias is None else with_bias(result, bias)


@functools.lru_cache(maxsize=CACHE_SIZE)
def _expert_plan(x: Shape, ids: Shape, weight: Layout, format: QuantFormat | None) -> ExpertGemm:
    return ExpertGemm(x, ids, weight, format=format)


def expert_linear(x: Tensor[S], /, weight: Weight[S], ids: Tensor[S]) -> Tensor[S]:
    """For each token, its product with each of the experts that `ids` names, as `(tokens, used, out)`.

    `weight` is `(experts, out, in)`, and the integers `ids` are `(tokens, used)`. `x` is `(tokens, in)`, or
    `(tokens, used, in)` to give each expert an input of its own. The weight has the dtype of `x`, or it is quantized,
    and the backend may then round `x` to int8. An id that is negative or too large raises by the next read-back.
    """
    op = "expert_linear"
    arguments.tensor(op, "x", x, FLOATS)
    stored, format = (weight.packed, weight.format) if isinstance(weight, QuantizedTensor) else (weight, None)
    arguments.beside(op, "weight", stored, x, _BYTES if format else None)
    arguments.beside(op, "ids", ids, x, INTEGERS)
    plan = _expert_plan(x.layout.shape, ids.layout.shape, stored.layout, format)
    result = allocate(x.storage.owner, x.storage.dtype, plan.dst)
    x.storage.owner.expert_gemm(result.storage, flat(x), stored.storage, flat(ids), plan=plan)
    return result


def embedding(ids: Tensor[S], /, weight: Weight[S], *, dtype: DType | None = None) -> Tensor[S]:
    """The rows of `weight` that the integers `ids` name: `(..., dim)` for ids of any shape and `(rows, dim)`.

    `dtype` is by default the weight's, or float32 if the weight is quantized. A negative id counts from the end, and
    one that is out of range raises `IndexRangeError` by the next read-back.
    """
    arguments.tensor("embedding", "ids", ids, INTEGERS)
    if isinstance(weight, QuantizedTensor):
        arguments.least_rank("embedding", "weight", weight.packed, 2)
        return QuantizedTensor(take(weight.packed, ids, axis=0), weight.format).dequantize(dtype or float32)
    arguments.tensor("embedding", "weight", weight)
    return astype(take(weight, ids, axis=0), dtype or weight.dtype, copy=False)


def one_hot(ids: Tensor[S], /, num_classes: int = -1) -> Tensor[S]:
    """An int64 tensor with one more axis than `ids`, of length `num_classes`, which is 1 at each id and else 0.

    With `num_classes=-1`, the largest id is read back to count the classes. An id that is negative or too large raises
    `IndexRangeError` by the next read-back, whose message shows a negative one as `num_classes`.
    """
    arguments.tensor("one_hot", "ids", ids, INTEGERS)
    if (count := as_int("one_hot", "num_classes", num_classes, -1)) < 0:
        not_empty("one_hot", "the length of ids without num_classes", ids.shape)
        count = max(int(reductions.max(ids)), 0) + 1
    result, places = zeros((*ids.shape, count), dtype=int64, device=ids.device), ids[..., None]
    if ids.dtype not in UNSIGNED:
        # A scatter would count a negative id from the end.
        places = evaluate("one_hot", formulas.from_zero, astype(places, int64, copy=False), count)
    scatter_set(result, places, broadcast_to(ones((), dtype=int64, device=ids.device), places.shape), axis=-1)
    return result
