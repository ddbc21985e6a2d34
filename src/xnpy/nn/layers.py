"""Weights and options, bundled with the function that uses them. Each layer is a frozen value: call it on a tensor."""

from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass
from typing import Any, Generic, Self, cast

from xnpy.core.dtypes import DType
from xnpy.core.errors import ArgumentError, needs
from xnpy.core.rules.scaled import CODES
from xnpy.core.storage import S
from xnpy.nn import convolution, norms, products
from xnpy.nn.products import Weight
from xnpy.nn.scales import check_scale
from xnpy.tensor import Tensor, arguments
from xnpy.tensor.arguments import Ints
from xnpy.tensor.quantized import QuantizedTensor


def _parameters(
    layer: type, weights: Mapping[str, Weight[S]], prefix: str, *, has_bias: bool = True, may_be_quantized: bool = False
) -> list[Any]:
    """The weight `prefix.weight`, and the bias `prefix.bias` if there is one."""
    op, weight, bias = f"{layer.__name__}.load", f"{prefix}.weight", f"{prefix}.bias"
    if weight not in weights:
        raise ArgumentError(needs(op, "weights", f"a mapping with {weight}", "one without"))
    if bias in weights and not has_bias:
        raise ArgumentError(needs(op, "weights", f"without {bias}, which it cannot use", "one"))
    found = {name: weights[name] for name in (weight, bias) if name in weights}
    for name, value in found.items():
        if not (name == weight and may_be_quantized and isinstance(value, QuantizedTensor)):
            arguments.tensor(op, name, value)
    return list(found.values())


def _scale_names(weights: Mapping[str, Weight[S]], prefix: str) -> list[str]:
    """The scales that are stored for a weight. Despite its name, `weight_scale_inv` multiplies too."""
    return [name for name in (f"{prefix}.weight_scale", f"{prefix}.weight_scale_inv") if name in weights]


def _scale(weights: Mapping[str, Weight[S]], prefix: str) -> Tensor[S] | None:
    op, name = "Linear.load", f"{prefix}.weight"
    weight, found = weights[name], _scale_names(weights, prefix)
    if len(found) > 1:
        raise ArgumentError(needs(op, "weights", f"a mapping with one scale for {name}", " and ".join(found)))
    if not found:
        if isinstance(weight, Tensor) and weight.dtype in CODES:
            needed = f"a mapping with {name}_scale or {name}_scale_inv, since {name} is {weight.dtype}"
            raise ArgumentError(needs(op, "weights", needed, "one without"))
        return None
    if len(weight.shape) != 2:
        raise ArgumentError(needs(op, name, "of shape (out, in)", weight.shape))
    zeros = weights.get(f"{name}_zero_point")
    if isinstance(zeros, Tensor) and zeros.numpy().any():
        raise ArgumentError(needs(op, f"{name}_zero_point", "all 0, as a weight is only code * scale", "other values"))
    scale = cast(Tensor[S], weights[found[0]])
    check_scale(op, found[0], scale, weight)
    return scale


@dataclass(frozen=True, eq=False)
class Linear(Generic[S]):
    """`nn.linear`"""

    weight: Weight[S]
    bias: Tensor[S] | None = None
    _: KW_ONLY
    scale: Tensor[S] | None = None
    round_input: bool = False

    @classmethod
    def load(cls, weights: Mapping[str, Weight[S]], prefix: str, *, round_input: bool = False) -> Self:
        """With `prefix.weight`, and if they are there `prefix.bias` and `prefix.weight_scale` or `weight_scale_inv`."""
        parameters = _parameters(cls, weights, prefix, may_be_quantized=True)
        return cls(*parameters, scale=_scale(weights, prefix), round_input=round_input)

    def __call__(self, x: Tensor[S]) -> Tensor[S]:
        return products.linear(x, self.weight, self.bias, scale=self.scale, round_input=self.round_input)


@dataclass(frozen=True, eq=False)
class Embedding(Generic[S]):
    """`nn.embedding`"""

    weight: Weight[S]
    _: KW_ONLY
    dtype: DType | None = None

    @classmethod
    def load(cls, weights: Mapping[str, Weight[S]], prefix: str, *, dtype: DType | None = None) -> Self:
        """With the weight `prefix.weight`."""
        (weight,) = _parameters(cls, weights, prefix, has_bias=False, may_be_quantized=True)
        if scales := _scale_names(weights, prefix):
            raise ArgumentError(needs("Embedding.load", "weights", f"without {scales[0]}, which it cannot use", "one"))
        return cls(weight, dtype=dtype)

    def __call__(self, ids: Tensor[S]) -> Tensor[S]:
        return products.embedding(ids, self.weight, dtype=self.dtype)


@dataclass(frozen=True, eq=False)
class RMSNorm(Generic[S]):
    """`nn.rms_norm`"""

    weight: Tensor[S]
    _: KW_ONLY
    eps: float = 1e-5

    @classmethod
    def load(cls, weights: Mapping[str, Weight[S]], prefix: str, *, eps: float = 1e-5) -> Self:
        """With the weight `prefix.weight`."""
        return cls(*_parameters(cls, weights, prefix, has_bias=False), eps=eps)

    def __call__(self, x: Tensor[S]) -> Tensor[S]:
        return norms.rms_norm(x, self.weight, eps=self.eps)


@dataclass(frozen=True, eq=False)
class LayerNorm(Generic[S]):
    """`nn.layer_norm`"""

    weight: Tensor[S]
    bias: Tensor[S] | None = None
    _: KW_ONLY
    eps: float = 1e-5
    remove_mean: bool = True

    @classmethod
    def load(
        cls, weights: Mapping[str, Weight[S]], prefix: str, *, eps: float = 1e-5, remove_mean: bool = True
    ) -> Self:
        """With the weight `prefix.weight`, and the bias `prefix.bias` if there is one."""
        return cls(*_parameters(cls, weights, prefix), eps=eps, remove_mean=remove_mean)

    def __call__(self, x: Tensor[S]) -> Tensor[S]:
        return norms.layer_norm(x, self.weight, self.bias, eps=self.eps, remove_mean=self.remove_mean)


@dataclass(frozen=True, eq=False)
class _Convolution(Generic[S]):
    weight: Tensor[S]
    bias: Tensor[S] | None = None
    _: KW_ONLY
    stride: Ints = 1
    padding: Ints = 0
    dilation: Ints = 1
    groups: int = 1

    @classmethod
    def load(
        cls,
        weights: Mapping[str, Weight[S]],
        prefix: str,
        *,
        stride: Ints = 1,
        padding: Ints = 0,
        dilation: Ints = 1,
        groups: int = 1,
    ) -> Self:
        """With the weight `prefix.weight`, and the bias `prefix.bias` if there is one."""
        return cls(*_parameters(cls, weights, prefix), stride=stride, padding=padding, dilation=dilation, groups=groups)


@dataclass(frozen=True, eq=False)
class _TransposedConvolution(_Convolution[S]):
    _: KW_ONLY
    output_padding: Ints = 0

    @classmethod
    def load(
        cls,
        weights: Mapping[str, Weight[S]],
        prefix: str,
        *,
        stride: Ints = 1,
        padding: Ints = 0,
        dilation: Ints = 1,
        groups: int = 1,
        output_padding: Ints = 0,
    ) -> Self:
        """With the weight `prefix.weight`, and the bias `prefix.bias` if there is one."""
        return cls(
            *_parameters(cls, weights, prefix),
            stride=stride,
            padding=padding,
            dilation=dilation,
            groups=groups,
            output_padding=output_padding,
        )


class Conv1d(_Convolution[S]):
    """`nn.conv1d`"""

    def __call__(self, x: Tensor[S]) -> Tensor[S]:
        return convolution.conv1d(x, **vars(self))


class Conv2d(_Convolution[S]):
    """`nn.conv2d`"""

    def __call__(self, x: Tensor[S]) -> Tensor[S]:
        return convolution.conv2d(x, **vars(self))


class ConvTranspose1d(_TransposedConvolution[S]):
    """`nn.conv_transpose1d`"""

    def __call__(self, x: Tensor[S]) -> Tensor[S]:
        return convolution.conv_transpose1d(x, **vars(self))


class ConvTranspose2d(_TransposedConvolution[S]):
    """`nn.conv_transpose2d`"""

    def __call__(self, x: Tensor[S]) -> Tensor[S]:
        return convolution.conv_transpose2d(x, **vars(self))
