"""Activation functions."""

from typing import Literal

from xnpy.core.dtypes import FLOATS
from xnpy.core.programs import formulas
from xnpy.core.rules.checks import one_of
from xnpy.core.scalars import as_float
from xnpy.core.storage import S
from xnpy.tensor import Tensor, arguments
from xnpy.tensor.composed import evaluate
from xnpy.tensor.elementwise import apply


def relu(x: Tensor[S], /) -> Tensor[S]:
    """max(x, 0). NaN stays."""
    return apply("relu", "relu", x)


def leaky_relu(x: Tensor[S], /, *, negative_slope: float = 0.01) -> Tensor[S]:
    """x where it is positive, else x * negative_slope."""
    arguments.tensor("leaky_relu", "x", x, FLOATS)
    return evaluate("leaky_relu", formulas.leaky_relu, x, as_float("leaky_relu", "negative_slope", negative_slope))


def sigmoid(x: Tensor[S], /) -> Tensor[S]:
    """1 / (1 + exp(-x))"""
    return apply("sigmoid", "sigmoid", x)


def silu(x: Tensor[S], /) -> Tensor[S]:
    """x * sigmoid(x)"""
    return apply("silu", "silu", x)


def gelu(x: Tensor[S], /, *, approximate: Literal["none", "tanh"] = "none") -> Tensor[S]:
    """x times the normal distribution function at x, or its approximation by tanh."""
    one_of("gelu", "approximate", approximate, ("none", "tanh"))
    return apply("gelu", "gelu_erf" if approximate == "none" else "gelu_tanh", x)


def elu(x: Tensor[S], /, *, alpha: float = 1.0) -> Tensor[S]:
    """x where it is positive, else alpha * (exp(x) - 1)."""
    return apply("elu", "elu", x, as_float("elu", "alpha", alpha))
