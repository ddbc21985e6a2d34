"""Activation functions."""

from typing import Literal

from xnpy.core.dtypes import FLOATS
from xnpy.core.errors import ArgumentError, needs
from xnpy.core.programs import formulas
from xnpy.core.rules.checks import one_of
from xnpy.core.rules.parameters import PARAMETER_DTYPES
from xnpy.core.scalars import as_float
from xnpy.core.storage import S
from xnpy.tensor import Tensor, arguments
from xnpy.tensor.composed import evaluate
from xnpy.tensor.dispatch import apply
from xnpy.tensor.elementary import of_floats
from xnpy.tensor.manipulation import reshape, split


def relu(x: Tensor[S], /) -> Tensor[S]:
    """`max(x, 0)` for each float. NaN stays."""
    return apply("relu", "relu", x)


def leaky_relu(x: Tensor[S], /, *, negative_slope: float = 0.01) -> Tensor[S]:
    """Each float that is positive, and `x * negative_slope` for the others."""
    return of_floats("leaky_relu", formulas.leaky_relu, x, as_float("leaky_relu", "negative_slope", negative_slope))


def sigmoid(x: Tensor[S], /) -> Tensor[S]:
    """`1 / (1 + exp(-x))` for each float."""
    return apply("sigmoid", "sigmoid", x)


def silu(x: Tensor[S], /) -> Tensor[S]:
    """`x * sigmoid(x)` for each float."""
    return apply("silu", "silu", x)


def gelu(x: Tensor[S], /, *, approximate: Literal["none", "tanh"] = "none") -> Tensor[S]:
    """Each float times the standard normal distribution function at it: `x * (1 + erf(x / sqrt(2))) / 2`.

    `approximate="tanh"` takes the usual approximation of that by `tanh`.
    """
    one_of("gelu", "approximate", approximate, ("none", "tanh"))
    return apply("gelu", "gelu_erf" if approximate == "none" else "gelu_tanh", x)


def elu(x: Tensor[S], /, *, alpha: float = 1.0) -> Tensor[S]:
    """Each float that is positive, and `alpha * (exp(x) - 1)` for the others."""
    return apply("elu", "elu", x, as_float("elu", "alpha", alpha))


def prelu(x: Tensor[S], /, weight: Tensor[S]) -> Tensor[S]:
    """Each float of `x` that is positive, and the others times a slope from `weight`.

    `weight` has one slope, or for `x` of shape `(batch, channels, ...)` one for each channel.
    """
    arguments.tensor("prelu", "x", x, FLOATS)
    arguments.beside("prelu", "weight", weight, x, PARAMETER_DTYPES[x.dtype])
    if weight.shape in ((), (1,)):
        return evaluate("prelu", formulas.leaky_relu, x, reshape(weight, ()))
    arguments.shaped("prelu", "weight", weight, x.shape[1:2] or (1,))
    return evaluate("prelu", formulas.leaky_relu, x, reshape(weight, (*weight.shape, *[1] * (x.ndim - 2))))


def softplus(x: Tensor[S], /, *, beta: float = 1.0, threshold: float = 20.0) -> Tensor[S]:
    """`log(1 + exp(beta * x)) / beta` for each float, or `x` itself where `beta * x` is above `threshold`."""
    op = "softplus"
    return of_floats(op, formulas.softplus, x, as_float(op, "beta", beta), as_float(op, "threshold", threshold))


def hardsigmoid(x: Tensor[S], /) -> Tensor[S]:
    """`x / 6 + 1 / 2` for each float, clipped to lie from 0 to 1."""
    return of_floats("hardsigmoid", formulas.hardsigmoid, x)


def hardswish(x: Tensor[S], /) -> Tensor[S]:
    """`x * hardsigmoid(x)` for each float."""
    return of_floats("hardswish", formulas.hardswish, x)


def mish(x: Tensor[S], /) -> Tensor[S]:
    """`x * tanh(softplus(x))` for each float."""
    return of_floats("mish", formulas.mish, x)


def glu(x: Tensor[S], /, *, axis: int = -1) -> Tensor[S]:
    """The first half of `x` along `axis` times the sigmoid of its second half. That axis must have an even length."""
    arguments.tensor("glu", "x", x, FLOATS)
    if x.shape[arguments.axis_of("glu", axis, x.ndim)] % 2:
        raise ArgumentError(needs("glu", f"axis {axis}", "of even length", f"shape {x.shape}"))
    values, gates = split(x, 2, axis)
    return evaluate("glu", formulas.gated_activation, gates, values, "sigmoid")
