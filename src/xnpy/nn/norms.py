"""softmax and the norms. Beside a half x, weights, biases and statistics may be float32."""

import functools
import math

from xnpy.core.dtypes import FLOATS, DType
from xnpy.core.errors import ArgumentError, needs
from xnpy.core.layout import CACHE_SIZE, Layout, Shape, dense
from xnpy.core.programs import formulas
from xnpy.core.rules.norms import check_eps
from xnpy.core.rules.parameters import PARAMETER_DTYPES
from xnpy.core.scalars import as_flag, as_float, as_int
from xnpy.core.storage import S
from xnpy.tensor import Tensor, arguments
from xnpy.tensor.arguments import Ints
from xnpy.tensor.casts import widened
from xnpy.tensor.composed import evaluate, first_along
from xnpy.tensor.manipulation import reshape
from xnpy.tensor.tensor import flat, wrap


def rows_of(op: str, x: Tensor[S], name: str = "x") -> tuple[Tensor[S], int, int]:
    """Check x, and give an unwritten result like it, with the numbers of its rows and columns."""
    arguments.tensor(op, name, x, FLOATS)
    if not (shape := x.layout.shape):
        arguments.least_rank(op, name, x, 1)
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
    """`exp(x) / sum(exp(x))` along `axis`, without overflow. Where every entry is `-inf`, the result is NaN."""
    if type(axis) is not int or axis != -1:
        arguments.tensor("softmax", "x", x, FLOATS)
        if (axis := arguments.axis_of("softmax", axis, x.ndim)) != x.ndim - 1:
            return evaluate("softmax", formulas.softmax, x, along=(axis,))
    result, rows, cols = rows_of("softmax", x)
    x.storage.owner.softmax(result.storage, flat(x), rows=rows, cols=cols)
    return result


def log_softmax(x: Tensor[S], /, *, axis: int = -1) -> Tensor[S]:
    """`log(softmax(x))` along `axis`, without underflow on the way."""
    arguments.tensor("log_softmax", "x", x, FLOATS)
    axis = arguments.axis_of("log_softmax", axis, len(x.layout.shape))
    return evaluate("log_softmax", formulas.log_softmax, x, along=(axis,))


def rms_norm(x: Tensor[S], /, weight: Tensor[S] | None = None, *, eps: float = 1e-5) -> Tensor[S]:
    """`x / sqrt(mean(x**2) + eps) * weight` along the last axis.

    `weight` is a vector of that axis' length. Beside a half `x` it may be float32.
    """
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
    """`(x - mean(x)) / sqrt(var(x) + eps) * weight + bias` along the last axis.

    `weight` and `bias` are vectors of that axis' length, and beside a half `x` may be float32. With
    `remove_mean=False`, the numerator is `x`.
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


@functools.lru_cache(maxsize=CACHE_SIZE)
def _unflattened(vector: Layout, shape: Shape) -> Layout:
    return Layout(shape, [stride * vector.strides[0] for stride in dense(shape).strides], vector.offset)


def _per_channel(op: str, name: str, vector: Tensor[S], x: Tensor[S], shape: Shape) -> Tensor[S]:
    """A vector with an entry for each of x's channels, as a view of `shape`."""
    like = x.storage
    if type(vector) is not Tensor or vector.storage.owner is not like.owner or vector.storage.dtype is not like.dtype:
        arguments.beside(op, name, vector, x, PARAMETER_DTYPES[like.dtype])
    if vector.layout.shape != x.layout.shape[1:2]:
        arguments.shaped(op, name, vector, x.layout.shape[1:2])
    return wrap(vector.storage, _unflattened(vector.layout, shape))


def _affine(
    op: str, weight: Tensor[S] | None, bias: Tensor[S] | None, x: Tensor[S], shape: Shape
) -> tuple[Tensor[S] | None, Tensor[S] | None]:
    gain = None if weight is None else _per_channel(op, "weight", weight, x, shape)
    return gain, None if bias is None else _per_channel(op, "bias", bias, x, shape)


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
    """`(x - running_mean) / sqrt(running_var + eps) * weight + bias`, for `x` of shape `(batch, channels, ...)`.

    The other tensors are `(channels,)`, and beside a half `x` may be float32. The statistics are never updated.
    """
    op = "batch_norm"
    arguments.tensor(op, "x", x, FLOATS)
    arguments.least_rank(op, "x", x, 2)
    shape = x.layout.shape[1:2] + (1,) * (len(x.layout.shape) - 2)
    mean = _per_channel(op, "running_mean", running_mean, x, shape)
    variance = _per_channel(op, "running_var", running_var, x, shape)
    affine = _affine(op, weight, bias, x, shape)
    return evaluate(op, formulas.batch_norm, x, mean, variance, *affine, as_float(op, "eps", eps))


def group_norm(
    x: Tensor[S],
    /,
    num_groups: int,
    weight: Tensor[S] | None = None,
    bias: Tensor[S] | None = None,
    *,
    eps: float = 1e-5,
) -> Tensor[S]:
    """Bring each group of channels in each entry of `x`, of shape `(batch, channels, ...)`, to mean 0 and variance 1.

    `num_groups` divides the channels, and `eps` is added to the variance. The result is then multiplied by `weight`,
    and `bias` is added. Those are `(channels,)`, and beside a half `x` may be float32.
    """
    return _in_groups("group_norm", x, num_groups, weight, bias, eps)


def instance_norm(
    x: Tensor[S],
    /,
    running_mean: Tensor[S] | None = None,
    running_var: Tensor[S] | None = None,
    weight: Tensor[S] | None = None,
    bias: Tensor[S] | None = None,
    *,
    use_input_stats: bool = True,
    eps: float = 1e-5,
) -> Tensor[S]:
    """Bring each channel in each entry of `x`, of shape `(batch, channels, ...)`, to mean 0 and variance 1.

    `eps`, `weight` and `bias` are those of `group_norm`. With `use_input_stats=False` it is `batch_norm`, and only then
    does it read `running_mean` and `running_var`.
    """
    op = "instance_norm"
    arguments.tensor(op, "x", x, FLOATS)
    arguments.least_rank(op, "x", x, 3)
    if as_flag(op, "use_input_stats", use_input_stats):
        return _in_groups(op, x, x.shape[1] or 1, weight, bias, eps)
    if running_mean is None or running_var is None:
        raise ArgumentError(needs(op, "running_mean and running_var", "given without use_input_stats", None))
    return batch_norm(x, running_mean, running_var, weight, bias, eps=eps)


def normalize(x: Tensor[S], /, *, p: float = 2.0, axis: Ints = 1, eps: float = 1e-12) -> Tensor[S]:
    """`x` divided by its `p`-norm along one axis or several, or by `eps` where that is larger."""
    op = "normalize"
    arguments.tensor(op, "x", x, FLOATS)
    if not (p := as_float(op, "p", p)) > 0:
        raise ArgumentError(needs(op, "p", "above 0", p))
    axes, power = arguments.axes_of(op, axis, len(x.layout.shape)), {1: "1", 2: "2", math.inf: "inf"}.get(p, p)
    if not axes:
        raise ArgumentError(needs(op, "axis", "at least one axis", axis))
    return evaluate(op, formulas.normalize, x, as_float(op, "eps", eps), power, along=axes)


def _in_groups(
    op: str, x: Tensor[S], num_groups: int, weight: Tensor[S] | None, bias: Tensor[S] | None, eps: float
) -> Tensor[S]:
    arguments.tensor(op, "x", x, FLOATS)
    arguments.least_rank(op, "x", x, 2)
    batch, channels, *others = x.layout.shape
    if channels % (num_groups := as_int(op, "num_groups", num_groups, 1)):
        raise ArgumentError(needs(op, "num_groups", f"a divisor of the {channels} channels", num_groups))
    check_eps(op, eps := as_float(op, "eps", eps))
    members, places, along = channels // num_groups, math.prod(others), (2, 3)
    groups = reshape(x, (batch, num_groups, members, places))
    operands = groups, first_along(groups, along), *_affine(op, weight, bias, x, (num_groups, members, 1))
    return wrap(
        evaluate(op, formulas.layer_norm, *operands, members * places, eps, along=along).storage, dense(x.shape)
    )
