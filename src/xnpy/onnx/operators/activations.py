"""The activations that models use most. The others come from their functions."""

from typing import Any, Literal

import xnpy
from xnpy import Tensor, nn
from xnpy.onnx.table import operator


@operator("Relu")
def relu(x: Tensor[Any]) -> Tensor[Any]:
    return nn.relu(x) if x.dtype.is_float else xnpy.maximum(x, 0)


@operator("LeakyRelu")
def leaky_relu(x: Tensor[Any], *, alpha: float = 0.01) -> Tensor[Any]:
    return nn.leaky_relu(x, negative_slope=alpha)


@operator("Elu")
def elu(x: Tensor[Any], *, alpha: float = 1.0) -> Tensor[Any]:
    return nn.elu(x, alpha=alpha)


@operator("Gelu")
def gelu(x: Tensor[Any], *, approximate: Literal["none", "tanh"] = "none") -> Tensor[Any]:
    return nn.gelu(x, approximate=approximate)


@operator("Sigmoid")
def sigmoid(x: Tensor[Any]) -> Tensor[Any]:
    return nn.sigmoid(x)


@operator("HardSigmoid")
def hard_sigmoid(x: Tensor[Any], *, alpha: float = 0.2, beta: float = 0.5) -> Tensor[Any]:
    return xnpy.clip(x * alpha + beta, 0, 1)


@operator("HardSwish")
def hard_swish(x: Tensor[Any]) -> Tensor[Any]:
    return nn.hardswish(x)


@operator("Softplus")
def softplus(x: Tensor[Any]) -> Tensor[Any]:
    # Past this, even float64 cannot tell the result from x.
    return nn.softplus(x, threshold=40)


@operator("Mish")
def mish(x: Tensor[Any]) -> Tensor[Any]:
    return nn.mish(x)
