"""softmax and the norms. Beside a half x, weights, biases and statistics may be float32."""

import math

from xnpy.core.dtypes import FLOATS, DType
from xnpy.core.errors import ArgumentError, needs
from xnpy.core.layout import dense
from xnpy.core.rules.parameters import PARAMETER_DTYPES
from xnpy.core.scalars import as_int
from xnpy.core.storage import S
from xnpy.tensor import Tensor, arguments, reductions
from xnpy.tensor.casts import astype, widened
from xnpy.tensor.elementwise import exp, log, rsqrt
from xnpy.tensor.manipulation import contiguous, moveaxis, reshape
from xnpy.tensor.tensor import flat, wrap


def rows_of(op: str, x: Tensor[S]) -> tuple[Tensor[S], int, int]:
    """A result like x, and its rows and columns."""
    arguments.tensor(op, "x", x, FLOATS)
    if not (shape := x.layout.shape):
        arguments.least_rank(op, "x", x, 1)
    layout, cols = dense(shape), shape[-1]
    rows = layout.size // cols if cols else math.prod(shape[:-1])
    return wrap(x.storage.owner.alloc_uninit(x.storage.dtype, count=layout.size), layout), rows, cols


def per_column(
    op: str, name: str, vector: Tensor[S] | None, x: Tensor[S], default: float, dtype: DType | None = None
) -> S:
    """The vector's storage, or else one of `default`s in `dtype` or x's."""
    if vector is None:
        return x.device.cst(dtype or x.dtype, value=default, count=x.shape[-1])
    if type(vector) is Tensor and vector.storage.owner is x.storage.owner and vector.storage.dtype is x.storage.dtype:
        layout = vector.layout
        if layout.is_contiguous and not layout.start and layout.shape == x.layout.shape[-1:]:
            return vector.storage
    arguments.beside(op, name, vector, x, PARAMETER_DTYPES[x.storage.dtype])
    arguments.shaped(op, name, vector, x.layout.shape[-1:])
    return flat(vector)


def softmax(x: Tensor[S], /, *, axis: int = -1) -> Tensor[S]:
    """exp(x) / sum(exp(x)) along an axis. If every entry is -inf the result is NaN."""
    if type(axis) is not int or axis != -1:
        arguments.tensor("softmax", "x", x, FLOATS)
        if arguments.axis_of("softmax", axis, x.ndim) != x.ndim - 1:
            return contiguous(moveaxis(softmax(moveaxis(x, axis, -1)), -1, axis))
    result, rows, cols = rows_of("softmax", x)
    x.storage.owner.softmax(result.storage, flat(x), rows=rows, cols=cols)
    return result


def log_softmax(x: Tensor[S], /, *, axis: int = -1) -> Tensor[S]:
    """log(softmax(x)), without underflow."""
    arguments.tensor("log_softmax", "x", x, FLOATS)
    if not x.shape[arguments.axis_of("log_softmax", axis, x.ndim)]:
        return x.copy()
    shifted = widened(x) - widened(reductions.max(x, axis=axis, keepdims=True))
    return astype(shifted - log(reductions.sum(exp(shifted), axis=axis, keepdims=True)), x.dtype, copy=False)


def rms_norm(x: Tensor[S], /, weight: Tensor[S] | None = None, *, eps: float = 1e-5) -> Tensor[S]:
    """x / sqrt(mean(x**2) + eps) * weight along the last axis."""
    result, rows, cols = rows_of("rms_norm", x)
    gain = per_column("rms_norm", "weight", weight, x, 1)
    x.storage.owner.rms_norm(result.storage, flat(x), gain, rows=rows, cols=cols, eps=eps)
    return result


def layer_norm(
    x: Tensor[S],
    /,
    weight: Tensor[S] | None = None,
    bias: Tensor[S] | None = None,
    *,
    eps: float = 1e-5,
    remove_mean: bool = True,
) -> Tensor[S]:
    """(x - mean(x)) / sqrt(var(x) + eps) * weight + bias along the last axis.

    Without `remove_mean` the numerator is x.
    """
    result, rows, cols = rows_of("layer_norm", x)
    gain = per_column("layer_norm", "weight", weight, x, 1)
    shift = per_column("layer_norm", "bias", bias, x, 0, gain.dtype)
    if gain.dtype is not shift.dtype:
        gain, shift = (widened(wrap(each, dense((cols,)))).storage for each in (gain, shift))
    x.storage.owner.layer_norm(
        result.storage, flat(x), gain, shift, rows=rows, cols=cols, eps=eps, remove_mean=remove_mean
    )
    return result


def _per_channel(op: str, name: str, vector: Tensor[S], x: Tensor[S]) -> Tensor[S]:
    arguments.beside(op, name, vector, x, PARAMETER_DTYPES[x.dtype])
    arguments.shaped(op, name, vector, x.shape[1:2])
    return reshape(widened(vector), (x.shape[1], *[1] * (x.ndim - 2)))


def _affine(op: str, normed: Tensor[S], x: Tensor[S], weight: Tensor[S] | None, bias: Tensor[S] | None) -> Tensor[S]:
    if weight is not None:
        normed *= _per_channel(op, "weight", weight, x)
    if bias is not None:
        normed += _per_channel(op, "bias", bias, x)
    return astype(normed, x.dtype, copy=False)


def batch_norm(
    x: Tensor[S],
    /,
    running_mean: Tensor[S],
    running_var: Tensor[S],
    weight: Tensor[S] | None = None,
    bias: Tensor[S] | None = None,
    *,
    eps: float = 1e-5,
) -> Tensor[S]:
    """Normalise each channel of (batch, channels, ...) with stored statistics."""
    op = "batch_norm"
    arguments.tensor(op, "x", x, FLOATS)
    arguments.least_rank(op, "x", x, 2)
    normed = widened(x) - _per_channel(op, "running_mean", running_mean, x)
    normed *= rsqrt(_per_channel(op, "running_var", running_var, x) + eps)
    return _affine(op, normed, x, weight, bias)


def group_norm(
    x: Tensor[S],
    /,
    num_groups: int,
    weight: Tensor[S] | None = None,
    bias: Tensor[S] | None = None,
    *,
    eps: float = 1e-5,
) -> Tensor[S]:
    """Normalise each group of channels of (batch, channels, ...); weight and bias are for each channel."""
    op = "group_norm"
    arguments.tensor(op, "x", x, FLOATS)
    arguments.least_rank(op, "x", x, 2)
    if x.shape[1] % as_int(op, "num_groups", num_groups, 1):
        raise ArgumentError(needs(op, "num_groups", f"a divisor of the {x.shape[1]} channels", num_groups))
    groups = reshape(widened(x), (x.shape[0], num_groups, math.prod(x.shape[1:]) // int(num_groups)))
    return _affine(op, reshape(layer_norm(groups, eps=eps), x.shape), x, weight, bias)
